// Selection's two passes, forward and backward, on mma and cp.async.
#include "nsa/select_dkdv.cuh"
#include "nsa/select_pv.cuh"
#include "nsa/select_qk.cuh"

template Status nsa::select_qk<false>(const Plan *, const Call *);
template Status nsa::select_dkdv<false>(const Plan *, const Call *);
template Status nsa::select_pv<false>(const Plan *, const Call *, bool);
