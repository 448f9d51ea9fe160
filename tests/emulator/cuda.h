// Stands in for the driver's header: tensor maps only.
#pragma once

#include <stdint.h>

typedef uint64_t cuuint64_t;
typedef uint32_t cuuint32_t;
typedef int CUresult;

enum CUtensorMapDataType {
  CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
  CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT32
};
enum CUtensorMapSwizzle {
  CU_TENSOR_MAP_SWIZZLE_NONE = 0,
  CU_TENSOR_MAP_SWIZZLE_32B = 32,
  CU_TENSOR_MAP_SWIZZLE_64B = 64,
  CU_TENSOR_MAP_SWIZZLE_128B = 128
};
constexpr int CUDA_SUCCESS = 0, CU_TENSOR_MAP_INTERLEAVE_NONE = 0,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 0, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0;

struct CUtensorMap {
  void *data;
  int element_bytes, swizzle;
  int64_t sizes[5], strides[5];  // a map of rank 4 gets a fifth dimension of size 1
  uint32_t box[5];
};

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, int rank, void *data,
                                const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps, int interleave,
                                CUtensorMapSwizzle swizzle, int promotion, int fill);
