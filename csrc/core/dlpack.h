// The part of DLPack 1.3's binary interface that thinops reads. A test compares these
// declarations with the header that torch ships.
#pragma once

#include <stdint.h>

enum { DLPACK_ABI_MAJOR = 1 };
enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_PINNED = 3 };
enum { DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6 };

typedef struct {
  void *data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
} DlpackTensor;

typedef struct {
  uint32_t major, minor;
  void *previous;
  void *unused[3];  // the entries that transfer ownership
  int (*borrow)(void *object, DlpackTensor *out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} DlpackExchange;
