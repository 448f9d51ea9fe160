// Selection's passes by KV tile and by token, on mma and cp.async.
#include "nsa/select_dkdv.cuh"
#include "nsa/select_partials.cuh"
#include "nsa/select_pv.cuh"

template Status nsa::select_partials<false>(const Plan *, const Call *);
template Status nsa::select_dkdv<false>(const Plan *, const Call *);
template Status nsa::select_pv<false>(const Plan *, const Call *, bool);
