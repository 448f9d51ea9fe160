// The arithmetic of divergence.h, which the CPU and CUDA kernels share.
#pragma once

#include "loss/divergence.h"
#include "loss/formula.h"

typedef struct {
  float max, log_sum;
} Normaliser;

typedef struct {
  Normaliser student, teacher;
  float teacher_share, student_share;  // beta and 1 - beta, each rounded from the double
  float outer, pulls;                  // of the gradient
} DivergenceRow;

typedef struct {
  float loss, pull, softmax;
} DivergenceTerms;

DEVICE Normaliser normaliser_of(const Distribution *d, int64_t row) {
  const RowStatistics *s = (const RowStatistics *)d->statistics.data + row;
  const Normaliser normaliser = {s->max, logf(s->sum)};
  return normaliser;
}

DEVICE DivergenceRow divergence_row(const Divergence *p, int64_t row) {
  const DivergenceRow r = {normaliser_of(&p->student, row),
                           normaliser_of(&p->teacher, row),
                           (float)p->beta,
                           (float)(1 - p->beta),
                           per_row_or_one(&p->incoming, row) * p->student.formula.scale,
                           given(&p->pulls) ? per_row(&p->pulls, row) : -1};
  return r;
}

// A class that cannot occur adds nothing, whatever its logarithm.
DEVICE float expected(float probability, float value) {
  return probability == 0 ? 0 : probability * value;
}

// From a class's scaled and capped logits.
DEVICE DivergenceTerms divergence_terms(const DivergenceRow *r, float student, float teacher) {
  const float log_p = (student - r->student.max) - r->student.log_sum;
  const float log_t = (teacher - r->teacher.max) - r->teacher.log_sum;
  const float p = exponential(log_p), t = exponential(log_t), gap = log_t - log_p;
  DivergenceTerms terms = {0, 0, p};
  if (r->teacher_share == 0) {
    terms.loss = expected(t, gap), terms.pull = -t;
  } else if (r->student_share == 0) {
    terms.loss = terms.pull = expected(p, -gap);
  } else {  // m is taken relative to the larger probability, so that it cannot underflow
    const float larger = gap > 0 ? r->teacher_share : r->student_share;
    const float smaller = gap > 0 ? r->student_share : r->teacher_share;
    const float excess = logarithm(larger + smaller * exponential(-fabsf(gap)));
    terms.pull = r->student_share * expected(p, -excess - (gap > 0 ? gap : 0));
    terms.loss = terms.pull + r->teacher_share * expected(t, -excess + (gap > 0 ? 0 : gap));
  }
  return terms;
}

// From a class's pull and softmax, both times the slope of the cap.
DEVICE float divergence_gradient(const DivergenceRow *r, float pull, float softmax) {
  return r->outer == 0 ? 0 : r->outer * (pull - softmax * r->pulls);
}

DEVICE float gradient_of_terms(const Formula *f, const DivergenceRow *r, float student,
                               DivergenceTerms terms) {
  const float slope = f->cap == 0 ? 1 : cap_slope(f, student);
  return divergence_gradient(r, slope * terms.pull, slope * terms.softmax);
}
