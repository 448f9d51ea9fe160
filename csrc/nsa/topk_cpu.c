// Top-k on the CPU, one (token, KV head) at a time.
#include "core/floats.h"
#include "core/threads.h"
#include "nsa/nsa.h"

typedef struct {
  float *q, *lse, *key, *weights, *scores;
} Work;

VECTORISED static float score(const Work *w, int64_t group, int64_t width, float scale) {
  for (int64_t g = 0; g < group; g++)
    w->weights[g] = scale * dot(w->q + g * width, w->key, width) - w->lse[g];
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t g = 0; g < group; g++) sum += vector_exp(w->weights[g]);
  return sum;
}

static void choose(Candidates c, const float *scores, int64_t slots, int32_t *out) {
  uint64_t previous = UINT64_MAX;
  for (int64_t slot = 0; slot < slots; slot++) {
    if (slot < c.forced) {
      out[slot] = forced_block(c, (int)slot);
      continue;
    }
    uint64_t best = 0;
    for (int block = 1; block <= c.scored && previous > 0; block++) {
      const uint64_t value = merit(float_bits(scores[block]), block);
      if (value < previous && value > best) best = value;
    }
    out[slot] = block_of_merit(best);
    previous = best;
  }
}

static void topk_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const TopkParams *p = context;
  const int64_t rows = p->q.shape[1], heads = p->k.shape[2], width = p->k.shape[3];
  const int64_t group = group_size(&p->q, &p->k), slots = p->indices.shape[3];
  Work w;
  w.q = buffer, w.lse = w.q + group * width, w.weights = w.lse + group;
  w.key = w.weights + group, w.scores = w.key + width;
  for (int64_t number = begin; number < end; number++) {
    const int64_t batch = number / heads / rows, row = number / heads % rows, head = number % heads;
    const Candidates c = candidates_of(p, row);
    for (int64_t g = 0; g < group; g++) {
      load_floats(&p->q, offset_of(&p->q, batch, row, head * group + g), p->q.stride[3], width,
                  w.q + g * width);
      w.lse[g] = load_float(&p->lse, offset_of(&p->lse, batch, row, head * group + g));
    }
    for (int block = 1; block <= c.scored; block++) {
      load_floats(&p->k, offset_of(&p->k, batch, c.first_key + block, head), p->k.stride[3], width,
                  w.key);
      w.scores[block] = score(&w, group, width, (float)p->scale);
    }
    choose(c, w.scores, slots, (int32_t *)p->indices.data + number * slots);
  }
}

Status topk_cpu(const TopkParams *p) {
  const int64_t group = group_size(&p->q, &p->k), width = p->k.shape[3], blocks = p->k.shape[1];
  return parallel_for(p->q.shape[0] * p->q.shape[1] * p->k.shape[2], (blocks + 1) * group * width,
                      (group + 1) * (width + 2) + blocks, topk_range, p);
}
