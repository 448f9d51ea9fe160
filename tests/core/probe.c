// An extension module that shows the binding and the CPU primitives without any real operation.
#include "binding/binding.h"

#include "core/check.h"
#include "core/floats.h"
#include "core/threads.h"

typedef struct {
  Tensor x, y, offsets;
  int64_t scratch_bytes;
  double scale;
  bool exponentiate;
} MapParams;

static void map_rows(const void *context, int64_t begin, int64_t end, float *row) {
  const MapParams *p = context;
  const int64_t width = p->x.shape[1];
  for (int64_t i = begin; i < end; i++) {
    load_floats(&p->x, offset_of(&p->x, i, 0, 0), p->x.stride[1], width, row);
    for (int64_t j = 0; j < width; j++) {
      row[j] = (float)p->scale * (p->exponentiate ? vector_exp(row[j]) : row[j]);
    }
    store_floats(&p->y, offset_of(&p->y, i, 0, 0), p->y.stride[1], width, row);
  }
}

// y = scale * x or scale * exp(x), in y's dtype.
static Status map(MapParams *p, const Call *call) {
  TRY(CHECK_SHAPE(&p->x, "[N, D]", ANY_SIZE, ANY_SIZE));
  TRY(CHECK_SHAPE(&p->y, "[N, D]", p->x.shape[0], p->x.shape[1]));
  TRY(check_dtype(&p->x, FLOAT_DTYPES));
  TRY(check_dtype(&p->y, FLOAT_DTYPES));
  TRY(check_writable(&p->y));
  TRY(check_offsets(call, &p->offsets, 1, p->x.shape[0]));
  if (p->scratch_bytes > 0) {
    void *data;
    TRY(scratch(call, p->scratch_bytes, &data));
    REQUIRE((uintptr_t)data % 64 == 0, "misaligned scratch");
    memset(data, 0, (size_t)p->scratch_bytes);
  }
  return parallel_for(p->x.shape[0], p->x.shape[1], p->x.shape[1], map_rows, p);
}

ENTRY_POINT(map, MapParams, FIELD(MapParams, x), FIELD(MapParams, y), OPTIONAL(MapParams, offsets),
            FIELD(MapParams, scratch_bytes), FIELD(MapParams, scale),
            FIELD(MapParams, exponentiate))

static PyMethodDef methods[] = {METHOD(map), {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "probe", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit_probe(void) {
  const Status status = tensors_init();
  if (status != OK) return raise_status(status);
  threads_init();
  return PyModule_Create(&definition);
}
