// Causal depthwise convolution. Per channel, with x[t] taken from the initial state (or as zero)
// before a sequence's start:
//   pre[t] = bias + sum over k < W of weight[W - 1 - k] * x[t - k]
//   y[t] = act(pre[t]) + residual[t]
// "Tap k" is the term at distance k. Sums are fp32, and results are rounded once.
#pragma once

#include "core/call.h"

BEGIN_C

// What forward and backward both read. N counts sequences: those of cu_seqlens, or else B.
typedef struct {
  Tensor x;              // [B, T, D]
  Tensor weight;         // [D, W]
  Tensor bias;           // [D], optional like the next three
  Tensor initial_state;  // [N, D, S], oldest first
  Tensor cu_seqlens;     // [N + 1]
  Tensor seq_idx;        // [B, T]: a tap counts where the ids agree; a negative id gives 0
  int64_t state_length;  // S, at least W - 1
  bool silu;
} ConvInputs;

typedef struct {
  ConvInputs in;
  Tensor residual;     // [B, T, D], optional
  Tensor y;            // [B, T, D]
  Tensor final_state;  // [N, D, S], optional
} ConvForward;

// Everything after dy is optional.
typedef struct {
  ConvInputs in;
  Tensor dy, dfinal;
  Tensor dx, dweight, dbias, dinitial;
  Tensor dresidual;  // dy, zeroed for padding
} ConvBackward;

// Decoding: L new tokens for each of N sequences, whose states are rows of a pool.
typedef struct {
  Tensor x;              // [N, L, D], or [N, D]
  Tensor state;          // [P, D, S], S >= W - 1
  Tensor weight;         // [D, W]
  Tensor bias;           // [D], optional like the next three
  Tensor residual;       // shaped like x
  Tensor positions;      // [N]: the state is a ring, written from this position modulo S
  Tensor state_indices;  // [N]: rows of the pool; a negative one gives 0 and touches no state
  Tensor y;              // shaped like x
  bool silu;
} ConvUpdate;

// The offsets of sequences that are split over ranks, and the number of tokens on each rank.
typedef struct {
  Tensor cu_seqlens, lengths;
  int64_t batch;
} ConvSplit;

Status conv_forward(ConvForward *p, const Call *call);
// Fills final_state alone, from x and cu_seqlens.
Status conv_final_state(ConvForward *p, const Call *call);
Status conv_backward(ConvBackward *p, const Call *call);
Status conv_update(ConvUpdate *p, const Call *call);
Status conv_check_split(ConvSplit *p, const Call *call);

Status conv_fwd_cpu(const ConvForward *p);
Status conv_final_state_cpu(const ConvForward *p);
Status conv_bwd_cpu(const ConvBackward *p);
Status conv_update_cpu(const ConvUpdate *p);

Status conv_fwd_cuda(const ConvForward *p, const Call *call);
Status conv_final_state_cuda(const ConvForward *p, const Call *call);
Status conv_bwd_cuda(const ConvBackward *p, const Call *call);
Status conv_update_cuda(const ConvUpdate *p, const Call *call);

HOST_DEVICE int64_t conv_sequence_count(const ConvInputs *in) {
  return given(&in->cu_seqlens) ? in->cu_seqlens.shape[0] - 1 : in->x.shape[0];
}

END_C
