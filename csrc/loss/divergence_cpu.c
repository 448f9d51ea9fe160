// The divergence on the CPU. A thread takes whole rows.
#include "loss/divergence_formula.h"
#include "loss/segments.h"

VECTORISED static void divergence_of_rows(const void *context, int64_t begin, int64_t end,
                                          float *buffer) {
  const Divergence *p = context;
  const Formula f = p->student.formula;
  float *student = buffer, *teacher = buffer + SEGMENT;
  for (int64_t row = begin; row < end; row++) {
    const DivergenceRow r = divergence_row(p, row);
    double loss = 0, pull = 0;
    for (int64_t column = 0; column < p->student.logits.shape[1]; column += SEGMENT) {
      const Segment at = segment_at(&p->student.logits, row, column);
      load_segment(&p->student.logits, at, student);
      load_segment(&p->teacher.logits, at, teacher);
      transform(&f, student, at.count);
      transform(&p->teacher.formula, teacher, at.count);
      for (int64_t i = 0; i < at.count; i++) {
        const DivergenceTerms terms = divergence_terms(&r, student[i], teacher[i]);
        loss += terms.loss, pull += terms.pull;
        student[i] = gradient_of_terms(&f, &r, student[i], terms);
      }
      if (given(&p->dlogits)) store_segment(&p->dlogits, at, student);
    }
    if (!given(&p->sums)) continue;
    float *sums = (float *)p->sums.data + 2 * row;
    sums[0] = (float)loss, sums[1] = (float)pull;
  }
}

Status divergence_cpu(const Divergence *p) {
  return over_rows(&p->student.logits, divergence_of_rows, p);
}
