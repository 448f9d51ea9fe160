// The convolution on the CPU. A task takes a band of channels and walks along time with the last W
// inputs in a ring of fp32 lines, so every loop over channels vectorises. Backward gives a band all
// the sequences, so the order of its sums does not depend on the number of threads.
#include "conv/update.h"
#include "core/threads.h"

#define BAND ((int64_t)64)

typedef float Line[BAND];

typedef struct {
  const ConvInputs *in;
  int64_t channel, count, width;
  float *bias, *line;
  Line *weights, *inputs;  // by tap; by position modulo W
  Sequence sequence;
} Band;

static int64_t band_count(const ConvInputs *in) { return ceil_div(in->x.shape[2], BAND); }
static int64_t band_lines(const ConvInputs *in) { return 2 * in->weight.shape[1] + 2; }

static Band open_band(const ConvInputs *in, int64_t number, Line *lines) {
  const int64_t width = in->weight.shape[1], channel = number * BAND;
  const Band b = {in,        channel,          min64(BAND, in->x.shape[2] - channel),
                  width,     lines[0],         lines[1],
                  lines + 2, lines + 2 + width};
  for (int64_t c = 0; c < b.count; c++) {
    b.bias[c] = bias_at(&in->bias, channel + c);
    for (int64_t k = 0; k < width; k++) b.weights[k][c] = tap_weight(&in->weight, k, channel + c);
  }
  return b;
}

// t is at least -W.
static float *in_ring(const Band *b, Line *ring, int64_t t) {
  return ring[(t + b->width) % b->width];
}

static void load_token(const Band *b, const Tensor *tensor, int64_t t, float *to) {
  load_floats(tensor, token_offset(tensor, &b->sequence, t, b->channel), tensor->stride[2],
              b->count, to);
}

static void store_token(const Band *b, const Tensor *tensor, int64_t t, const float *from) {
  if (!given(tensor)) return;
  store_floats(tensor, token_offset(tensor, &b->sequence, t, b->channel), tensor->stride[2],
               b->count, from);
}

static int64_t state_offset(const Band *b, const Tensor *state, int64_t slot) {
  return offset_of(state, b->sequence.number, b->channel, slot);
}

static void begin_sequence(Band *b, int64_t number) {
  const Tensor *state = &b->in->initial_state;
  b->sequence = conv_sequence(b->in, number);
  for (int64_t t = 1 - b->width; t < 0 && given(state); t++) {
    load_floats(state, state_offset(b, state, b->in->state_length + t), state->stride[1], b->count,
                in_ring(b, b->inputs, t));
  }
}

// Zeroes the rows past the last offset.
static void clear_tail(Band *b, const Tensor *tensor) {
  const Tensor *offsets = &b->in->cu_seqlens;
  if (!given(offsets)) return;
  const int64_t rows = b->in->x.shape[1];
  b->sequence = (Sequence){0};
  fill_floats(b->line, b->count, 0);
  for (int64_t t = sequence_start(offsets, sequence_count(offsets), rows); t < rows; t++)
    store_token(b, tensor, t, b->line);
}

static inline void add_products(float *to, const float *a, const float *b, int64_t count) {
#pragma omp simd
  for (int64_t c = 0; c < count; c++) to[c] += a[c] * b[c];
}

// Takes in token t and leaves its pre-activation in b->line: 0 for padding.
VECTORISED static void filter_token(const Band *b, int64_t t) {
  load_token(b, &b->in->x, t, in_ring(b, b->inputs, t));
  const bool live = tap_counts(b->in, &b->sequence, t, 0);
  for (int64_t c = 0; c < b->count; c++) b->line[c] = live ? b->bias[c] : 0;
  for (int64_t k = 0; k < b->width; k++) {
    if (tap_counts(b->in, &b->sequence, t, k))
      add_products(b->line, b->weights[k], in_ring(b, b->inputs, t - k), b->count);
  }
}

VECTORISED static void forward_token(const ConvForward *p, const Band *b, int64_t t) {
  float *y = b->line;
  filter_token(b, t);
  if (p->in.silu) {
#pragma omp simd
    for (int64_t c = 0; c < b->count; c++) y[c] = silu(y[c]);
  }
  if (given(&p->residual) && tap_counts(b->in, &b->sequence, t, 0)) {
    Line residual;
    load_token(b, &p->residual, t, residual);
    add_scaled(y, 1, residual, b->count);
  }
  store_token(b, &p->y, t, y);
}

// Items are (band, sequence); one more sequence stands for the rows past the last offset.
static void forward_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const ConvForward *p = context;
  const int64_t sequences = conv_sequence_count(&p->in);
  Band b = {0};
  for (int64_t item = begin; item < end; item++) {
    const int64_t n = item % (sequences + 1);
    if (item == begin || n == 0) b = open_band(&p->in, item / (sequences + 1), (Line *)buffer);
    if (n == sequences) {
      clear_tail(&b, &p->y);
      continue;
    }
    begin_sequence(&b, n);
    for (int64_t t = 0; t < b.sequence.length; t++) forward_token(p, &b, t);
  }
}

static void final_state_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const ConvForward *p = context;
  (void)buffer;
  for (int64_t n = begin; n < end; n++) {
    const Sequence s = conv_sequence(&p->in, n);
    for (int64_t d = 0; d < p->in.x.shape[2]; d++) write_final_state(p, &s, d);
  }
}

Status conv_final_state_cpu(const ConvForward *p) {
  const int64_t work = 8 * p->in.x.shape[2] * p->in.state_length;
  return parallel_for(conv_sequence_count(&p->in), work, 0, final_state_range, p);
}

static int64_t band_work(const ConvInputs *in) {
  return in->x.shape[0] * in->x.shape[1] * BAND * in->weight.shape[1];
}

Status conv_fwd_cpu(const ConvForward *p) {
  const int64_t per_band = conv_sequence_count(&p->in) + 1;
  TRY(parallel_for(band_count(&p->in) * per_band, band_work(&p->in) / per_band,
                   band_lines(&p->in) * BAND, forward_range, p));
  return given(&p->final_state) ? conv_final_state_cpu(p) : OK;
}

typedef struct {
  Line *dx;              // by position modulo W
  double (*sums)[BAND];  // dweight by tap, then dbias
} Gradients;

// Spreads the gradient of token t over its taps.
VECTORISED static void backward_token(const ConvBackward *p, const Band *b, const Gradients *g,
                                      int64_t t) {
  Line dpre;
  filter_token(b, t);
  load_token(b, &p->dy, t, dpre);
  if (!tap_counts(b->in, &b->sequence, t, 0)) fill_floats(dpre, b->count, 0);
  store_token(b, &p->dresidual, t, dpre);
  if (p->in.silu) {
#pragma omp simd
    for (int64_t c = 0; c < b->count; c++) dpre[c] *= silu_slope(b->line[c]);
  }
  for (int64_t c = 0; c < b->count; c++) g->sums[b->width][c] += dpre[c];
  for (int64_t k = 0; k < b->width; k++) {
    if (!tap_counts(b->in, &b->sequence, t, k)) continue;
    add_products(in_ring(b, g->dx, t - k), b->weights[k], dpre, b->count);
    if (!given(&p->dweight)) continue;
    const float *x = in_ring(b, b->inputs, t - k);
    for (int64_t c = 0; c < b->count; c++) g->sums[k][c] += dpre[c] * x[c];
  }
}

// Writes the gradient of position t, a token or a slot of the initial state, and clears `dx`.
static void emit_gradient(const ConvBackward *p, const Band *b, int64_t t, float *dx) {
  const int64_t slot = final_slot(b->in, &b->sequence, t);
  if (given(&p->dfinal) && slot >= 0) {
    load_floats(&p->dfinal, state_offset(b, &p->dfinal, slot), p->dfinal.stride[1], b->count,
                b->line);
    add_scaled(dx, 1, b->line, b->count);
  }
  if (t >= 0) {
    store_token(b, &p->dx, t, dx);
  } else if (given(&p->dinitial)) {
    store_floats(&p->dinitial, state_offset(b, &p->dinitial, b->in->state_length + t),
                 p->dinitial.stride[1], b->count, dx);
  }
  fill_floats(dx, b->count, 0);
}

static void backward_sequence(const ConvBackward *p, const Band *b, const Gradients *g) {
  const int64_t lag = b->width - 1;
  Line beyond_taps = {0};
  for (int64_t t = -p->in.state_length; t < -lag; t++) emit_gradient(p, b, t, beyond_taps);
  for (int64_t t = 0; t < b->sequence.length + lag; t++) {
    if (t < b->sequence.length) backward_token(p, b, g, t);
    emit_gradient(p, b, t - lag, in_ring(b, g->dx, t - lag));
  }
}

static void write_filter_gradients(const ConvBackward *p, const Band *b, const Gradients *g) {
  for (int64_t c = 0, d = b->channel; c < b->count; c++, d++) {
    for (int64_t k = 0; k < b->width && given(&p->dweight); k++) {
      store_float(&p->dweight, offset_of(&p->dweight, d, b->width - 1 - k, 0),
                  (float)g->sums[k][c]);
    }
    if (given(&p->dbias))
      store_float(&p->dbias, d * p->dbias.stride[0], (float)g->sums[b->width][c]);
  }
}

static int64_t gradient_lines(const ConvInputs *in) { return 3 * in->weight.shape[1] + 2; }

static void backward_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const ConvBackward *p = context;
  Line *own = (Line *)buffer + band_lines(&p->in);
  const Gradients g = {own, (void *)(own + p->in.weight.shape[1])};
  for (int64_t number = begin; number < end; number++) {
    Band b = open_band(&p->in, number, (Line *)buffer);
    memset(own, 0, (size_t)gradient_lines(&p->in) * sizeof(Line));
    for (int64_t n = 0; n < conv_sequence_count(&p->in); n++) {
      begin_sequence(&b, n);
      backward_sequence(p, &b, &g);
    }
    clear_tail(&b, &p->dx);
    clear_tail(&b, &p->dresidual);
    write_filter_gradients(p, &b, &g);
  }
}

Status conv_bwd_cpu(const ConvBackward *p) {
  return parallel_for(band_count(&p->in), 3 * band_work(&p->in),
                      (band_lines(&p->in) + gradient_lines(&p->in)) * BAND, backward_range, p);
}

static void update_range(const void *context, int64_t begin, int64_t end, float *buffer) {
  const ConvUpdate *p = context;
  (void)buffer;
  for (int64_t i = begin; i < end; i++) step_channel(p, i / p->x.shape[2], i % p->x.shape[2]);
}

Status conv_update_cpu(const ConvUpdate *p) {
  const int64_t work = 8 * (p->x.shape[1] * p->weight.shape[1] + p->state.shape[2]);
  return parallel_for(p->x.shape[0] * p->x.shape[2], work, 0, update_range, p);
}
