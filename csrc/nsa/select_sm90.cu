// Selection's passes by KV tile, and its dq, on wgmma and TMA.
#include "nsa/select_dkdv.cuh"
#include "nsa/select_dq.cuh"
#include "nsa/select_partials.cuh"

template Status nsa::select_partials<true>(const Plan *, const Call *);
template Status nsa::select_dkdv<true>(const Plan *, const Call *);
template Status nsa::select_dq<true>(const Plan *, const Call *);
