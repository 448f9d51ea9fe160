// Lets the module load until the CUDA kernels, which override these, exist.
#include "attention/attention.h"

__attribute__((weak)) Status attention_fwd_cuda(const AttentionParams *p, const Call *call) {
  (void)p, (void)call;
  return fail(NOT_BUILT, "attention has no CUDA kernels yet");
}

__attribute__((weak)) Status attention_bwd_cuda(const AttentionParams *p, const Call *call) {
  return attention_fwd_cuda(p, call);
}
