// The backward pass with a thread for each result. With g[t] = dy[t] * act'(pre[t]):
//   dx[t] = dfinal[t's slot] + sum over k of weight[W - 1 - k] * g[t + k]
//   dweight[W - 1 - k] = sum over t of g[t] * x[t - k]        dbias = sum over t of g[t]
// For a wide filter these kernels do everything, from an fp32 copy of g. After a fast kernel they
// redo what states touch: dx at a sequence's two ends, and the first W - 1 tokens' share of dweight
// and dbias, which the fast kernel leaves out. Either way the last kernel adds up the partial sums.
#include "conv/general.cuh"
#include "cuda/ptx/memory.cuh"

constexpr int THREADS = 256;
constexpr int HEAD_PARTS = 32, WIDE_PARTS = 128;
constexpr int SUM_SLICES = 16;

struct GeneralBackward {
  ConvBackward conv;
  float *g;            // [B, T, D]; without it, g is recomputed
  int64_t head, tail;  // the tokens at each end of a sequence whose dx is redone
  // Part (i, j) sums every `groups`-th sequence from i, and every `phases`-th token from j to
  // `limit`.
  float *partials;
  int64_t groups, phases, limit;
};

DEVICE float compute_g(const ConvBackward *p, const Sequence *s, int64_t t, int64_t d) {
  const float dy = load_float(&p->dy, token_offset(&p->dy, s, t, d));
  return p->in.silu ? dy * silu_slope(pre_activation(&p->in, s, t, d)) : dy;
}

DEVICE float g_at(const GeneralBackward *params, const Sequence *s, int64_t t, int64_t d) {
  const int64_t *shape = params->conv.in.x.shape;
  if (!params->g) return compute_g(&params->conv, s, t, d);
  return params->g[(s->batch * shape[1] + s->start + t) * shape[2] + d];
}

// The gradient of position t: a token, or a slot of the initial state.
DEVICE float input_gradient(const GeneralBackward *params, const Sequence *s, int64_t t,
                            int64_t d) {
  const ConvBackward *p = &params->conv;
  const int64_t slot = final_slot(&p->in, s, t);
  float sum = 0;
  if (given(&p->dfinal) && slot >= 0 && t < s->length)
    sum = load_float(&p->dfinal, offset_of(&p->dfinal, s->number, d, slot));
#pragma unroll 1
  for (int64_t k = max64(-t, 0); k < min64(p->in.weight.shape[1], s->length - t); k++) {
    if (tap_counts(&p->in, s, t + k, k))
      sum += tap_weight(&p->in.weight, k, d) * g_at(params, s, t + k, d);
  }
  return sum;
}

static __global__ void __launch_bounds__(THREADS)
    conv_bwd_activation(const __grid_constant__ GeneralBackward params) {
  const ConvBackward *p = &params.conv;
  if (thread_index() >= element_count(&p->dy)) return;
  const Element e = locate_element(&p->in, thread_index());
  params.g[thread_index()] = e.live ? compute_g(p, &e.sequence, e.t, e.d) : 0;
  if (!given(&p->dresidual)) return;
  store_float(&p->dresidual, token_offset(&p->dresidual, &e.sequence, e.t, e.d),
              e.live ? load_float(&p->dy, token_offset(&p->dy, &e.sequence, e.t, e.d)) : 0);
}

static __global__ void __launch_bounds__(THREADS)
    conv_bwd_tokens(const __grid_constant__ GeneralBackward params) {
  const ConvBackward *p = &params.conv;
  if (thread_index() >= element_count(&p->dx)) return;
  const Element e = locate_element(&p->in, thread_index());
  store_float(&p->dx, token_offset(&p->dx, &e.sequence, e.t, e.d),
              e.live ? input_gradient(&params, &e.sequence, e.t, e.d) : 0);
}

HOST_DEVICE int64_t initial_slots(const ConvBackward *p) {
  return given(&p->dinitial) ? p->in.state_length : 0;
}

static __global__ void __launch_bounds__(THREADS)
    conv_bwd_ends(const __grid_constant__ GeneralBackward params) {
  const ConvBackward *p = &params.conv;
  const int64_t slots = initial_slots(p);
  int64_t index = thread_index();
  const int64_t d = split_off(&index, p->in.x.shape[2]);
  int64_t t = split_off(&index, slots + params.head + params.tail) - slots;
  if (index >= conv_sequence_count(&p->in)) return;
  const Sequence s = conv_sequence(&p->in, index);
  if (t >= params.head) t += max64(s.length - params.tail - params.head, 0);
  if (t >= s.length) return;
  const float gradient = input_gradient(&params, &s, t, d);
  if (t < 0) {
    store_float(&p->dinitial, offset_of(&p->dinitial, s.number, d, slots + t), gradient);
  } else {
    store_float(&p->dx, token_offset(&p->dx, &s, t, d), gradient);
  }
}

static __global__ void __launch_bounds__(THREADS)
    conv_bwd_filter(const __grid_constant__ GeneralBackward params) {
  const ConvInputs *in = &params.conv.in;
  const int64_t width = in->weight.shape[1];
  int64_t group = thread_index();
  const int64_t d = split_off(&group, in->x.shape[2]), k = split_off(&group, width + 1);
  const int64_t phase = split_off(&group, params.phases);
  if (group >= params.groups) return;
  float sum = 0;
  for (int64_t n = group; n < conv_sequence_count(in); n += params.groups) {
    const Sequence s = conv_sequence(in, n);
    for (int64_t t = phase; t < min64(s.length, params.limit); t += params.phases) {
      if (k < width && !tap_counts(in, &s, t, k)) continue;
      sum += g_at(&params, &s, t, d) * (k < width ? input_at(in, &s, t - k, d) : 1);
    }
  }
  params.partials[thread_index()] = sum;
}

struct SumParams {
  Tensor dweight, dbias;
  const float *partials;
  int64_t parts, width, channels;
};

// A block sums 32 columns, each warp a slice of the parts.
static __global__ void __launch_bounds__(32 * SUM_SLICES)
    conv_bwd_sum(const __grid_constant__ SumParams p) {
  __shared__ float slices[SUM_SLICES][32];
  const int lane = threadIdx.x % 32, slice = threadIdx.x / 32;
  const int64_t columns = (p.width + 1) * p.channels, column = (int64_t)blockIdx.x * 32 + lane;
  await_previous_kernel();
  float sum = 0;
  if (column < columns) {
#pragma unroll 8
    for (int64_t part = slice; part < p.parts; part += SUM_SLICES)
      sum += p.partials[part * columns + column];
  }
  slices[slice][lane] = sum;
  __syncthreads();
  if (slice > 0 || column >= columns) return;
  for (int other = 1; other < SUM_SLICES; other++) sum += slices[other][lane];
  int64_t k = column;
  const int64_t d = split_off(&k, p.channels);
  if (k < p.width && given(&p.dweight))
    store_float(&p.dweight, offset_of(&p.dweight, d, p.width - 1 - k, 0), sum);
  if (k == p.width && given(&p.dbias)) store_float(&p.dbias, d * p.dbias.stride[0], sum);
}

static Grid grid_of(int64_t threads) { return {ceil_div(threads, THREADS), THREADS}; }
static int64_t columns_of(const ConvBackward *p) {
  return (p->in.weight.shape[1] + 1) * p->in.x.shape[2];
}

static int64_t head_parts(const ConvBackward *p) {
  return given(&p->in.initial_state) ? min64(conv_sequence_count(&p->in), HEAD_PARTS) : 0;
}

// `parts` partial sums exist already, and params.groups * params.phases more are made here.
static Status finish(GeneralBackward params, const Call *call, int64_t parts, float *partials) {
  const ConvBackward *p = &params.conv;
  const int64_t channels = p->in.x.shape[2], added = params.groups * params.phases;
  const int64_t ends = conv_sequence_count(&p->in) * (initial_slots(p) + params.head + params.tail);
  TRY(launch<conv_bwd_ends>(call, grid_of(ends * channels), params));
  if (!given(&p->dweight) && !given(&p->dbias)) return OK;
  params.partials = partials + parts * columns_of(p);
  TRY(launch<conv_bwd_filter>(call, grid_of(added * columns_of(p)), params));
  const SumParams sum = {p->dweight, p->dbias, partials, parts + added, p->in.weight.shape[1],
                         channels};
  return launch<conv_bwd_sum>(call, {ceil_div(columns_of(p), 32), 32 * SUM_SLICES, 0, 0, true},
                              sum);
}

Status conv_partials_sm80(const ConvBackward *p, const Call *call, int64_t parts,
                          float **partials) {
  *partials = NULL;
  if (!given(&p->dweight) && !given(&p->dbias)) return OK;
  return scratch(call, (parts + head_parts(p)) * columns_of(p) * sizeof(float), (void **)partials);
}

Status conv_bwd_finish_sm80(const ConvBackward *p, const Call *call, int64_t parts,
                            float *partials) {
  GeneralBackward params = {*p};
  params.groups = head_parts(p), params.phases = 1, params.limit = p->in.weight.shape[1] - 1;
  if (given(&p->dx) && given(&p->in.initial_state)) params.head = params.limit;
  if (given(&p->dx) && given(&p->dfinal)) params.tail = p->in.state_length;
  return finish(params, call, parts, partials);
}

Status conv_bwd_general_sm80(const ConvBackward *p, const Call *call) {
  GeneralBackward params = {*p};
  params.groups = clamp64(conv_sequence_count(&p->in), 1, 8);
  params.limit = p->in.x.shape[1];
  params.phases = clamp64(params.limit / 16, 1, WIDE_PARTS / params.groups);
  float *partials;
  TRY(conv_partials_sm80(p, call, params.groups * params.phases, &partials));
  TRY(scratch(call, element_count(&p->dy) * sizeof(float), (void **)&params.g));
  TRY(launch<conv_bwd_activation>(call, grid_of(element_count(&p->dy)), params));
  TRY(launch<conv_bwd_tokens>(call, grid_of(element_count(&p->dx)), params));
  return finish(params, call, 0, partials);
}
