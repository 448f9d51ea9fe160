// Top-k on the CPU, one row of the indices at a time.
#include "core/floats.h"
#include "core/threads.h"
#include "nsa/topk.h"

typedef struct {
  const TopkParams *p;
  int64_t batch, head, group, width;
  Candidates c;
  float *q, *row_max, *row_sum, *logits;  // for each head of the group
  float *key, *probabilities, *scores;
} Work;

VECTORISED static void find_logits(const Work *w, int entry) {
  const Tensor *k = &w->p->k;
  load_floats(k, offset_of(k, w->batch, w->c.first_key + entry, w->head / w->p->sharers),
              k->stride[3], w->width, w->key);
  for (int64_t g = 0; g < w->group; g++)
    w->logits[g] = (float)w->p->scale * dot(w->q + g * w->width, w->key, w->width);
}

VECTORISED static float sum_probabilities(const Work *w) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t g = 0; g < w->group; g++)
    sum += vector_exp(w->logits[g] - w->row_max[g]) / w->row_sum[g];
  return sum;
}

static void find_statistics(const Work *w) {
  fill_floats(w->row_max, w->group, -FLT_MAX);
  fill_floats(w->row_sum, w->group, 0);
  for (int entry = 0; entry < w->c.visible; entry++) {
    find_logits(w, entry);
    for (int64_t g = 0; g < w->group; g++) {
      const float next = fmaxf(w->row_max[g], w->logits[g]);
      w->row_sum[g] = w->row_sum[g] * expf(w->row_max[g] - next) + expf(w->logits[g] - next);
      w->row_max[g] = next;
    }
  }
}

static void score_by_probability(const Work *w, int64_t row) {
  const TopkParams *p = w->p;
  bool coarse = false;
  for (int64_t g = 0; g < w->group; g++) {
    w->row_max[g] = load_float(&p->lse, offset_of(&p->lse, w->batch, row, w->head * w->group + g));
    w->row_sum[g] = 1;
    coarse |= is_coarse(w->row_max[g]);
  }
  if (coarse) find_statistics(w);
  for (int i = 0; i < w->c.entries; i++) {
    find_logits(w, w->c.first_entry + i);
    w->probabilities[i] = sum_probabilities(w);
  }
  for (int j = 0; j < w->c.scored; j++)
    w->scores[j] = block_score(p, w->c, w->probabilities, first_scored(p) + j);
}

static void score_by_max(const Work *w) {
  fill_floats(w->scores, w->c.scored, NAN);  // which fmaxf passes over
  for (int i = 0; i < w->c.entries; i++) {
    find_logits(w, i);
    float *score = w->scores + i / w->p->block_strides;
    *score = fmaxf(*score, w->logits[0]);
  }
}

static void choose(const Work *w, int64_t slots, int32_t *out) {
  uint64_t previous = UINT64_MAX;
  for (int64_t slot = 0; slot < slots; slot++) {
    if (slot < w->c.forced) {
      out[slot] = forced_block(w->p, w->c, (int)slot);
      continue;
    }
    uint64_t best = 0;
    for (int j = 0; j < w->c.scored && previous > 0; j++) {
      const uint64_t value = sort_key(ordinal(float_bits(w->scores[j])), first_scored(w->p) + j);
      if (value < previous && value > best) best = value;
    }
    out[slot] = block_of_sort_key(best);
    previous = best;
  }
}

static void topk_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const TopkParams *p = context;
  const int64_t rows = p->q.shape[1], heads = p->indices.shape[2], width = p->k.shape[3];
  const int64_t group = p->group, slots = p->indices.shape[3];
  Work w = {.p = p, .group = group, .width = width};
  w.q = buffer, w.row_max = w.q + group * width, w.row_sum = w.row_max + group;
  w.logits = w.row_sum + group, w.key = w.logits + group, w.probabilities = w.key + width;
  w.scores = w.probabilities + p->k.shape[1];
  for (int64_t number = begin; number < end; number++) {
    const int64_t row = number / heads % rows;
    w.batch = number / heads / rows, w.head = number % heads, w.c = candidates_of(p, row);
    for (int64_t g = 0; g < group; g++) {
      load_floats(&p->q, offset_of(&p->q, w.batch, row, w.head * group + g), p->q.stride[3], width,
                  w.q + g * width);
    }
    if (p->indexer) {
      score_by_max(&w);
    } else {
      score_by_probability(&w, row);
    }
    choose(&w, slots, (int32_t *)p->indices.data + number * slots);
  }
}

Status topk_cpu(const TopkParams *p) {
  const int64_t group = p->group, width = p->k.shape[3], entries = p->k.shape[1];
  return parallel_for(p->q.shape[0] * p->q.shape[1] * p->indices.shape[2],
                      (entries + 1) * group * width,
                      (group + 1) * (width + 3) + entries + p->tokens / p->block, topk_range, p);
}
