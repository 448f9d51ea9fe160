// Selection's two passes, forward and backward, on wgmma and TMA.
#include "nsa/select_dkdv.cuh"
#include "nsa/select_pv.cuh"
#include "nsa/select_qk.cuh"

template Status nsa::select_qk<true>(const Plan *, const Call *);
template Status nsa::select_dkdv<true>(const Plan *, const Call *);
template Status nsa::select_pv<true>(const Plan *, const Call *, bool);
