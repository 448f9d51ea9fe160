#include "cuda/tensor_map.h"

#include <cuda.h>

#include "cuda/device.h"

// Innermost first, with strides in bytes.
struct Dimensions {
  int count;
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5];
};

static Dimensions dimensions_of(const Tensor *t, const int box[4]) {
  Dimensions out = {4};
  for (int d = 0; d < 4; d++) {
    out.sizes[3 - d] = t->shape[d];
    out.strides[3 - d] = t->shape[d] == 1 ? 16 : t->stride[d] * dtype_size(t->dtype);
    out.box[3 - d] = box[d];
  }
  return out;
}

static Status encode_map(TensorMap *map, const Tensor *t, const Dimensions &dims, int swizzle) {
  static void *cached;
  void *encode = __atomic_load_n(&cached, __ATOMIC_RELAXED);
  if (!encode) {
    TRY(cuda_driver_function("cuTensorMapEncodeTiled", &encode));
    __atomic_store_n(&cached, encode, __ATOMIC_RELAXED);
  }
  const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  const CUtensorMapDataType type = t->dtype == F32   ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                   : t->dtype == F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                                     : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const CUtensorMapSwizzle mode = swizzle == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                  : swizzle == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                  : swizzle == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                  : CU_TENSOR_MAP_SWIZZLE_NONE;
  const CUresult result = ((decltype(&cuTensorMapEncodeTiled))encode)(
      (CUtensorMap *)map, type, dims.count, t->data, dims.sizes, dims.strides + 1, dims.box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, mode, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS
             ? OK
             : fail(RUNTIME_FAILURE, "the driver refused a tensor map of %s (error %d)", t->name,
                    result);
}

Status make_tensor_map(TensorMap *map, const Tensor *t, const int box[4], int swizzle) {
  return encode_map(map, t, dimensions_of(t, box), swizzle);
}

Status make_packed_tensor_map(TensorMap *map, const Tensor *t, const int box[4], int swizzle) {
  Dimensions dims = dimensions_of(t, box);
  dims.count = 5;
  dims.sizes[2] = PACKED_ROWS;
  dims.sizes[3] = t->shape[1] + 1, dims.strides[3] = dims.strides[2];
  dims.sizes[4] = PACKED_ROWS + 1, dims.strides[4] = MAX_PACKED_ROW_BYTES - dims.strides[2];
  dims.box[4] = 1;
  return encode_map(map, t, dims, swizzle);
}
