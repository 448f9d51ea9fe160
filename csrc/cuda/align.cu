// Copies operands into scratch whose rows start on 16-byte boundaries. A thread gathers the
// elements of one vector, with zeros past the row's end.
#include <string.h>

#include "cuda/divisor.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"

constexpr int THREADS = 256;

// Dimensions are ordered by the source's strides, so that reads are as sequential as they can be.
struct Copy {
  const void *from;
  uint4 *to;
  int64_t from_strides[4], to_strides[3];  // the latter in vectors
  Divisor counts[3];                       // of dimensions 1 and 2, and of vectors in a row
  int width, vectors, element_size;
};

struct AlignParams {
  Copy copies[MAX_COPIES];
  Divisor count;  // block b works on copy b % count
};

template <typename Bits>
DEVICE void copy_vector(const Copy &c, int index) {
  constexpr int LENGTH = 16 / sizeof(Bits);
  int at[4] = {0, 0, 0, index};
#pragma unroll
  for (int d = 3; d > 0; d--) {
    at[d - 1] = divide(at[d], c.counts[d - 1]);
    at[d] -= at[d - 1] * c.counts[d - 1].value;
  }
  const int64_t *strides = c.from_strides;
  const Bits *from = (const Bits *)c.from + at[0] * strides[0] + at[1] * strides[1] +
                     at[2] * strides[2] + at[3] * LENGTH * strides[3];
  const int count = c.width - at[3] * LENGTH;
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < LENGTH; i++, from += strides[3]) {
    words[i * 4 / LENGTH] |= (uint32_t)(i < count ? __ldg(from) : 0) << i % (LENGTH / 4) * 16;
  }
  c.to[at[0] * c.to_strides[0] + at[1] * c.to_strides[1] + at[2] * c.to_strides[2] + at[3]] =
      make_uint4(words[0], words[1], words[2], words[3]);
}

static __global__ void __launch_bounds__(THREADS)
    align_rows(const __grid_constant__ AlignParams p) {
  release_next_kernel();
  const int part = divide(blockIdx.x, p.count), index = part * THREADS + threadIdx.x;
  const Copy &c = p.copies[blockIdx.x - part * p.count.value];
  if (index >= c.vectors) return;
  if (c.element_size == 2) {
    copy_vector<uint16_t>(c, index);
  } else {
    copy_vector<uint32_t>(c, index);
  }
}

// False if the tensor has too many vectors for 32-bit indices.
static bool plan_copy(Copy *c, Tensor to, Tensor from) {
  const int last = from.ndim - 1, size = dtype_size(from.dtype);
  const int64_t per_row = ceil_div(from.shape[last] * size, 16),
                rows = element_count(&from) / from.shape[last];
  if (per_row * rows > INT32_MAX / 8) return false;
  if (last == 3 && from.stride[2] > from.stride[1])
    from = transposed(from, 1, 2), to = transposed(to, 1, 2);
  *c = {from.data,
        (uint4 *)to.data,
        {0, 0, 0, from.stride[last]},
        {},
        {make_divisor(1), make_divisor(1), make_divisor(per_row)},
        (int)from.shape[last],
        (int)(per_row * rows),
        size};
  for (int d = 0; d < last; d++) {
    c->from_strides[d] = from.stride[d];
    c->to_strides[d] = to.stride[d] * size / 16;
    if (d > 0) c->counts[d - 1] = make_divisor(from.shape[d]);
  }
  const int64_t *strides = c->from_strides;
  const bool odd = (c->width | strides[0] | strides[1] | strides[2] | (uintptr_t)from.data / 2) % 2;
  if (size == 2 && strides[3] == 1 && !odd) {  // read pairs
    for (int d = 0; d < 3; d++) c->from_strides[d] /= 2;
    c->width /= 2, c->element_size = 4;
  }
  return true;
}

static bool same_view(const Tensor *a, const Tensor *b) {
  return a->data == b->data && a->dtype == b->dtype && a->ndim == b->ndim &&
         memcmp(a->shape, b->shape, sizeof a->shape) == 0 &&
         memcmp(a->stride, b->stride, sizeof a->stride) == 0;
}

// A heads-first tensor stays so, which keeps the rows of a tile together. Returns the size in
// bytes.
static int64_t plan_like(const Tensor *t, Tensor *out) {
  const bool heads_first = t->ndim == 4 && t->stride[2] > t->stride[1];
  const Tensor ordered = heads_first ? transposed(*t, 1, 2) : *t;
  const int64_t bytes = plan_tensor(t->dtype, t->ndim, ordered.shape, out);
  if (heads_first) *out = transposed(*out, 1, 2);
  return round_up(bytes, 256);
}

Status cuda_align_all_rows(const Call *call, Tensor *const *tensors, int count) {
  Tensor sources[MAX_COPIES], targets[MAX_COPIES];
  int64_t starts[MAX_COPIES + 1] = {0};
  int copy_of[MAX_COPIES], copies = 0;
  for (int i = 0; i < count; i++) {
    const Tensor *t = tensors[i];
    copy_of[i] = -1;
    if (element_count(t) == 0 || lines_aligned(t, t->ndim - 1)) continue;
    int c = 0;
    while (c < copies && !same_view(&sources[c], t)) c++;
    if (c == copies) sources[c] = *t, starts[++copies] = starts[c] + plan_like(t, &targets[c]);
    copy_of[i] = c;
  }
  if (copies == 0) return OK;

  char *memory;  // in one piece, since an allocation costs as much as a launch
  TRY(scratch(call, starts[copies], (void **)&memory));
  AlignParams p = {{}, make_divisor(copies)};
  int64_t blocks = 0;
  for (int c = 0; c < copies; c++) {
    targets[c].data = memory + starts[c];
    if (!plan_copy(&p.copies[c], targets[c], sources[c]))
      TRY(cuda_copy(call, &targets[c], &sources[c]));
    blocks = max64(blocks, ceil_div(p.copies[c].vectors, THREADS));
  }
  for (int i = 0; i < count; i++) {
    if (copy_of[i] >= 0) *tensors[i] = targets[copy_of[i]];
  }
  return launch<align_rows>(call, {blocks * copies, THREADS}, p);
}

Status cuda_align_rows(const Call *call, Tensor *t) { return cuda_align_all_rows(call, &t, 1); }
