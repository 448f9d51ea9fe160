// The loss that trains an indexer toward attention's own weights, with its gradients.
//
// For one token and KV head, over the keys of its slots (nsa.h), or without `indices` over all keys
// up to its position:
//
//   a = the mean over the group of exp(scale * q.k - lse)      the target
//   z = index_scale * q_index.k_index,   r = softmax(z)
//   divergence = sum of a ln(a / r) - a + r,   dz = r - a
//
// That is KL(a || r), in a form whose terms are not negative and from which the rounding of lse
// cancels to first order. The target costs most, so the gradients are formed while it is at hand.
#pragma once

#include "nsa/nsa.h"

BEGIN_C

typedef struct {
  Tensor q, k;  // [B, TQ, H, DI] and [B, TK, 1 or H, DI], in the dtype of attention's
  double scale;
  Tensor target_lse;  // fp32 [B, TQ, HQ], of attention over the same keys
  Tensor lse;         // fp32 [B, TQ, H], of z: given if and only if `indices` is not
  // Contiguous fp32 outputs: [B, TQ, H], and the gradients of its sum, which are optional.
  Tensor divergence, dq, dk;
} Indexer;

typedef struct {
  SelectParams attention;  // q, k, indices, cu_q, cu_k, block, scale and deterministic
  Indexer indexer;
} IndexLossParams;

Status nsa_index_loss(IndexLossParams *p, const Call *call);

// These get checked parameters.
Status index_loss_cpu(const IndexLossParams *p, const Call *call);
Status index_loss_cuda(IndexLossParams *p, const Call *call);

END_C
