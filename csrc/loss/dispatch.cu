// The loss on CUDA has one choice of kernel: whether a cluster can take forward and backward at
// once.
#include "loss/rows.cuh"

using namespace loss;

constexpr int MIN_CLUSTER_WIDTH = 8192;  // shorter rows do not repay the exchange

static bool fits_cluster(const Loss *p, int vectors) {
  return vectors_per_row(p) <= MAX_RANKS * MAX_RANK_THREADS * vectors;
}

Status loss_scan_gradient_cuda(const Loss *p, const Call *call, bool *served) {
  const Formula *f = &p->formula;
  const Tensor *logits = &p->logits;
  if (f->cap != 0 || f->l2warp != 0 || (f->smoothing != 0 && given(&p->class_weight))) return OK;
  if (!has_feature(call, FEATURE_CLUSTERS) || logits->dtype == F32 || !lines_aligned(logits, 1) ||
      logits->shape[0] == 0 || logits->shape[1] < MIN_CLUSTER_WIDTH ||
      !fits_cluster(p, VECTORS_ALONE))
    return OK;
  const bool sums = given(&p->column_sums) && fits_cluster(p, VECTORS_WITH_SUMS);
  TRY(ON_SM90(fwd_bwd_sm90(p, call, sums, served)));
  const ScaleRows sum = {p->column_sums, *logits};
  return *served && !sums && given(&p->column_sums) ? loss_sum_rows_cuda(&sum, call) : OK;
}
