// Selection's passes by KV tile, and its dq, on mma and cp.async.
#include "nsa/select_dkdv.cuh"
#include "nsa/select_dq.cuh"
#include "nsa/select_partials.cuh"

template Status nsa::select_partials<false>(const Plan *, const Call *);
template Status nsa::select_dkdv<false>(const Plan *, const Call *);
template Status nsa::select_dq<false>(const Plan *, const Call *);
