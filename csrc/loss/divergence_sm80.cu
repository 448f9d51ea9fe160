// The divergence in one read of both sets of logits. A block takes a row, and a thread eight
// neighbouring classes at a time.
#include "cuda/launch.cuh"
#include "loss/divergence_formula.h"
#include "loss/rows.cuh"

namespace loss {

constexpr int MAX_THREADS = 256;

struct DivergenceParams {
  Divergence divergence;
  Octets student, teacher, dlogits;
};

static __global__ void __launch_bounds__(MAX_THREADS, 4)
    divergence_kernel(const __grid_constant__ DivergenceParams params) {
  __shared__ float shared[2][32];
  const Divergence *p = &params.divergence;
  const int64_t row = blockIdx.x;
  const int width = (int)p->student.logits.shape[1];
  const DivergenceRow r = divergence_row(p, row);
  float loss = 0, pull = 0;
  for (int column = threadIdx.x * OCTET; column < width; column += blockDim.x * OCTET) {
    float student[OCTET], teacher[OCTET], octet_loss = 0, octet_pull = 0;
    load_octet(params.student, row, column, student);
    load_octet(params.teacher, row, column, teacher);
    transform<OCTET>(&p->student.formula, student);
    transform<OCTET>(&p->teacher.formula, teacher);
#pragma unroll
    for (int i = 0; i < OCTET; i++) {
      const DivergenceTerms terms = divergence_terms(&r, student[i], teacher[i]);
      if (column + i < width) octet_loss += terms.loss, octet_pull += terms.pull;
      student[i] = gradient_of_terms(&p->student.formula, &r, student[i], terms);
    }
    loss += octet_loss, pull += octet_pull;
    if (given(&p->dlogits)) store_octet(params.dlogits, row, column, student);
  }
  if (!given(&p->sums)) return;
  loss = block_sum(loss, shared[0]), pull = block_sum(pull, shared[1]);
  if (threadIdx.x < 2) ((float *)p->sums.data)[2 * row + threadIdx.x] = threadIdx.x ? pull : loss;
}

extern "C" Status divergence_cuda(const Divergence *p, const Call *call) {
  const Tensor *logits = &p->student.logits;
  const DivergenceParams params = {*p, octets_of(logits), octets_of(&p->teacher.logits),
                                   octets_of(&p->dlogits)};
  const int64_t threads = clamp64(round_up(logits->shape[1] / OCTET, 32), 32, MAX_THREADS);
  return launch<divergence_kernel>(call, {logits->shape[0], (int)threads}, params);
}

}  // namespace loss
