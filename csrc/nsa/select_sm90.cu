// Selection's passes by KV tile and by token, on wgmma and TMA.
#include "nsa/select_dkdv.cuh"
#include "nsa/select_partials.cuh"
#include "nsa/select_pv.cuh"

template Status nsa::select_partials<true>(const Plan *, const Call *);
template Status nsa::select_dkdv<true>(const Plan *, const Call *);
template Status nsa::select_pv<true>(const Plan *, const Call *, bool);
