// Decoding: the whole forward for a few query tokens of each sequence, on CUDA and in 16 bits.
#pragma once

#include "core/specialists.h"
#include "nsa/topk.h"

BEGIN_C

#define MAX_DECODE_GROUP 256

typedef struct {
  SelectParams selection;
  // Compression runs if it has keys, and the window if it has a size; a branch's o in `selection`
  // stands in for it. The checks fill in selection's keys and values, and by default the window's.
  Tensor k[BRANCHES], v[BRANCHES];
  int64_t window;
  bool chooses;     // whether top-k writes the selection's indices first
  TopkParams topk;  // for compression: the caller sets cu_cmp, size and stride, and there is no lse
  bool served;      // set if the call suited this operation, and otherwise nothing is written
} DecodeParams;

// Tokens share no keys here. Where a sequence may have several, that pays only for a few of them.
static inline bool suits_decoding(const SelectParams *p) {
  const int64_t rows = p->q.shape[1], sequences = given(&p->cu_q) ? sequence_count(&p->cu_q) : 1;
  const int64_t tokens = p->q.shape[0] * rows * p->k.shape[2];
  return rows <= 4 * sequences &&
         use_specialist(SPLIT_SELECTION, rows <= sequences || tokens <= 2048);
}

// nsa.c: the checks.
Status nsa_decode(DecodeParams *p, const Call *call);

// It gets checked parameters.
Status decode_cuda(DecodeParams *p, const Call *call);

END_C
