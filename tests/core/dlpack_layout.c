// Compiles only if csrc/core/dlpack.h agrees with the header that torch ships.
#include <ATen/dlpack.h>
#include <assert.h>
#include <stddef.h>

#include "core/dlpack.h"

#define SAME(ours, theirs) static_assert((long)(ours) == (long)(theirs), #ours)
#define SAME_MEMBER(Ours, ours, Theirs, theirs)         \
  SAME(offsetof(Ours, ours), offsetof(Theirs, theirs)); \
  SAME(sizeof(((Ours *)0)->ours), sizeof(((Theirs *)0)->theirs))

SAME(DLPACK_ABI_MAJOR, DLPACK_MAJOR_VERSION);
SAME(DLPACK_CPU, kDLCPU);
SAME(DLPACK_CUDA, kDLCUDA);
SAME(DLPACK_PINNED, kDLCUDAHost);
SAME(DLPACK_INT, kDLInt);
SAME(DLPACK_UINT, kDLUInt);
SAME(DLPACK_FLOAT, kDLFloat);
SAME(DLPACK_BFLOAT, kDLBfloat);
SAME(DLPACK_BOOL, kDLBool);

SAME(sizeof(DlpackTensor), sizeof(DLTensor));
SAME_MEMBER(DlpackTensor, data, DLTensor, data);
SAME_MEMBER(DlpackTensor, device_type, DLTensor, device.device_type);
SAME_MEMBER(DlpackTensor, device_id, DLTensor, device.device_id);
SAME_MEMBER(DlpackTensor, ndim, DLTensor, ndim);
SAME_MEMBER(DlpackTensor, code, DLTensor, dtype.code);
SAME_MEMBER(DlpackTensor, bits, DLTensor, dtype.bits);
SAME_MEMBER(DlpackTensor, lanes, DLTensor, dtype.lanes);
SAME_MEMBER(DlpackTensor, shape, DLTensor, shape);
SAME_MEMBER(DlpackTensor, strides, DLTensor, strides);
SAME_MEMBER(DlpackTensor, byte_offset, DLTensor, byte_offset);

SAME_MEMBER(DlpackExchange, major, DLPackExchangeAPI, header.version.major);
SAME_MEMBER(DlpackExchange, minor, DLPackExchangeAPI, header.version.minor);
SAME_MEMBER(DlpackExchange, previous, DLPackExchangeAPI, header.prev_api);
SAME_MEMBER(DlpackExchange, borrow, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
SAME_MEMBER(DlpackExchange, current_stream, DLPackExchangeAPI, current_work_stream);
