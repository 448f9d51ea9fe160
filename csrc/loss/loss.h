// Cross entropy over the rows of [N, V] logits, in steps that the Python layer puts together.
//
// With z = cap * tanh(scale * logits / cap), class weights w, smoothing e and C classes, a row with
// target t has
//   loss = (1 - e) w_t (lse - z_t) + e / C * sum_j w_j (lse - z_j) + s w_t lse^2.
// A scan condenses each row into RowStatistics, from which its loss follows, and so does its
// gradient in a second pass. The logits may be one shard of the classes; merging the shards'
// statistics gives those of the whole row.
#pragma once

#include "core/call.h"

BEGIN_C

// Leaves kernels room to count columns in an int, past the end of a row.
#define MAX_CLASSES (1 << 30)

// Stored as a row of an fp32 tensor. The log-sum-exp is kept in two parts because one float would
// lose small losses beside large logits.
typedef struct {
  float max, sum;      // of z, and of exp(z - max)
  float target;        // z_t, or 0 if another shard has it
  float weighted;      // sum of w_j z_j; this and the next only with smoothing
  float weights;       // sum of w_j
  float moment;        // sum of exp(z - max) (z - max); only with `entropy`
  float top;           // the largest raw logit with l2warp, or the largest z with `entropy`
  int32_t top_class;   // the first class that has it, or MAX_CLASSES
  int32_t shard_size;  // V
} RowStatistics;

#define STATISTICS_FLOATS ((int64_t)(sizeof(RowStatistics) / sizeof(float)))

// The options in the precision of the kernels. A cap of 0 is off.
typedef struct {
  float smoothing, smoothing_per_class, scale, cap, inverse_cap, lse_square_scale, l2warp;
} Formula;

// Each step reads the options and the few tensors that its declaration names.
typedef struct {
  Tensor logits, dlogits;  // [N, V]; they may be the same tensor
  Tensor column_sums;      // fp32 [V], to which the rows of dlogits are added
  Tensor statistics;       // [N, STATISTICS_FLOATS]
  Tensor shards;           // [ranks, N, STATISTICS_FLOATS]
  Tensor loss, z_loss;     // fp32 [] or, for a loss per row, [N]
  Tensor incoming;         // fp32 [] or [N]: the gradient of the loss
  Tensor factors;          // fp32 [2]: what the reduction multiplies losses and l2warp by
  Tensor divisor;          // fp32 []: replaces the row counts of a mean
  bool entropy;            // a scan of fp32 logits also finds what entropy and argmax need
  bool mean;
  bool empty_mean_is_zero;  // rather than NaN

  Tensor target;        // [N]; a scan for linear.h may have none
  Tensor class_weight;  // [classes]
  int64_t first_class, classes, ignore_index;
  double label_smoothing, logit_scale, logit_softcapping, lse_square_scale, l2warp;
  Formula formula;  // set by the checks
} Loss;

// logits -> statistics, followed by loss_reduce if `loss` is given
Status loss_scan(Loss *p, const Call *call);
// shards -> statistics
Status loss_merge(Loss *p, const Call *call);
// statistics, divisor -> loss, z_loss
Status loss_reduce(Loss *p, const Call *call);
// divisor -> factors
Status loss_factors(Loss *p, const Call *call);
// logits, statistics, incoming, factors -> dlogits, column_sums
Status loss_gradient(Loss *p, const Call *call);
// loss_scan, then loss_gradient in place; in one visit to each row where a kernel can do that
Status loss_scan_gradient(Loss *p, const Call *call);

typedef struct {
  Tensor out;
  Tensor x;       // [N, D]
  Tensor factor;  // fp32 [] or [N]; 1 if absent
  Tensor target;  // [N], optional
  int64_t ignore_index;
} ScaleRows;

// out = factor * x, in any floating dtypes and rounded once
Status loss_scale_rows(ScaleRows *p, const Call *call);
// The same, with zeros for the rows whose target is ignore_index, whatever x holds there
Status loss_counted_rows(ScaleRows *p, const Call *call);
// out, fp32 [D], += the sum of the rows of factor * x
Status loss_sum_rows(ScaleRows *p, const Call *call);

// Checks the options, and whichever of target, statistics, incoming and factors are given, for
// logits of this shape.
Status loss_check_rows(Loss *p, int64_t rows, int64_t width);
// Checks the values of `targets`, [N] or [N, n], as check_values allows.
Status loss_check_targets(const Loss *p, const Tensor *targets, const Call *call);

#define ON_PATH(step, p, call) \
  ((call)->path == PATH_CPU ? step##_cpu(p) : ON_CUDA(step##_cuda(p, call)))

// The kernels. *_totals serves loss_reduce and loss_factors, by the tensors that are given.
Status loss_scan_cpu(const Loss *p);
Status loss_merge_cpu(const Loss *p);
Status loss_totals_cpu(const Loss *p);
Status loss_gradient_cpu(const Loss *p);
Status loss_scale_rows_cpu(const ScaleRows *p);
Status loss_sum_rows_cpu(const ScaleRows *p);

Status loss_scan_cuda(const Loss *p, const Call *call);
Status loss_merge_cuda(const Loss *p, const Call *call);
Status loss_totals_cuda(const Loss *p, const Call *call);
Status loss_gradient_cuda(const Loss *p, const Call *call);
Status loss_scale_rows_cuda(const ScaleRows *p, const Call *call);
Status loss_sum_rows_cuda(const ScaleRows *p, const Call *call);

// Leaves `served` false, and does nothing, unless one kernel can do both steps.
Status loss_scan_gradient_cuda(const Loss *p, const Call *call, bool *served);

END_C
