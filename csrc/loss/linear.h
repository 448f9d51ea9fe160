// The softmax of an output layer's logits, x weight^T + bias, which are never rounded to 16 bits.
//
// Where linear_is_fused says so, a step takes x, weight and bias, and forms the logits a tile at a
// time in registers. Otherwise it takes them in fp32, from a product that the Python layer makes.
// The classes may be any run of the vocabulary: a rank's shard, or a slice of that.
#pragma once

#include "loss/loss.h"

BEGIN_C

// With d = z_j - max, a row's gradient is
//   dlogits_j = slope_j (exp(d) (softmax + entropy d) - smooth - the hits of the targets that are
//   j)
// where slope is the derivative of the cap. Stored as a row of an fp32 tensor.
typedef struct __attribute__((aligned(16))) {
  float max, softmax, entropy, smooth;
} Coefficients;

typedef struct {
  Loss loss;               // the options, and the tensors that are not listed here
  Tensor x, weight, bias;  // [N, H], [V, H] and [V]
  Tensor targets;          // [N, n], in place of the one target a row that a loss has
  Tensor picked, hits;     // fp32 [N, n]: each target's z, and its term of the gradient
  Tensor coefficients;     // fp32 [N, 4]
  Tensor row_scales;       // fp32 [N]
  bool fused;              // the answer of linear_is_fused
  int64_t rows, width;     // N and V, set by the checks
} Linear;

// x, weight, logit_softcapping -> fused
Status linear_is_fused(Linear *p, const Call *call);
// logits, or x, weight and bias -> statistics, picked; a fused call also fills `logits`, if given.
// Targets outside these classes leave `picked` as it is.
Status linear_scan(Linear *p, const Call *call);
// statistics, incoming, factors -> the coefficients and hits of the cross entropy
Status linear_coefficients(Linear *p, const Call *call);
// logits, or x, weight and bias; coefficients, picked, hits -> dlogits
Status linear_gradient(Linear *p, const Call *call);
// x, weight, bias, incoming, factors -> statistics, and the cross entropy's gradient as the product
// of row_scales and dlogits. It is fused, in bf16, over all classes and without smoothing.
Status linear_scan_gradient(Linear *p, const Call *call);

// What is done for each target of each row, around the steps that visit all logits.
typedef enum { PICK, COEFFICIENTS, HIT, HIT_EXPONENTIALS } TargetStep;

Status linear_targets_cpu(const Linear *p, TargetStep step);
Status linear_gradient_cpu(const Linear *p);

Status linear_targets_cuda(const Linear *p, TargetStep step, const Call *call);
Status linear_gradient_cuda(const Linear *p, const Call *call);

Status linear_scan_sm90(const Linear *p, const Call *call);
Status linear_gradient_sm90(const Linear *p, const Call *call);
// Leaves exp(z - shift) times the cap's slope in dlogits, and each row's shift in row_scales.
Status linear_exponentials_sm90(const Linear *p, const Call *call);

END_C
