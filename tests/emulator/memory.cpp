// Asynchronous copies, mbarriers and tensor maps.
#include <cuda.h>
#include <string.h>

#include <vector>

#include "deferred.h"

namespace emulator {

static void check_global(const void *pointer, uint32_t bytes) {
  if ((uintptr_t)pointer % 16 || bytes % 16)
    fault("misaligned copy of %u bytes at %p", bytes, pointer);
}

void copy_async(uint32_t to, const void *from, int size, int bytes) {
  if ((uintptr_t)from % size || bytes < 0 || bytes > size)
    fault("copy of %d bytes at %p", bytes, from);
  char *target = (char *)memset(shared_pointer(to, size, size), 0xff, size);
  // The usual copy gets a closure that is small enough to need no allocation.
  if (bytes == 16) return defer(COPIES, [target, from] { memcpy(target, from, 16); });
  defer(COPIES, [=] { memcpy(memset(target, 0, size), from, bytes); });
}

struct Mbarrier {
  uint32_t phase : 1, arrivals : 15, pending : 16;
  int32_t bytes;

  void update(int arrived, int expected_bytes) {
    pending -= arrived, bytes += expected_bytes;
    if (pending == 0 && bytes == 0) phase ^= 1, pending = arrivals;
  }
};

static Mbarrier *mbarrier(uint32_t address) { return (Mbarrier *)shared_pointer(address, 8, 8); }

void mbarrier_init(uint32_t barrier, int arrivals) {
  *mbarrier(barrier) = {0, (uint32_t)arrivals, (uint32_t)arrivals, 0};
}

void mbarrier_arrive(uint32_t barrier, int bytes) {
  if (mbarrier(barrier)->pending == 0) fault("too many arrivals at mbarrier %#x", barrier);
  mbarrier(barrier)->update(1, bytes);
}

void mbarrier_arrive_after_copies(uint32_t barrier) {
  abandon(COPIES);
  defer_to_device([target = mbarrier(barrier)] { target->update(1, 0); });
}

void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  if (parity > 1) fault("parity %u", parity);
  wait_while((const uint32_t *)mbarrier(barrier), 1, parity, "an mbarrier");
}

// Calls visit(shared, global, bytes) for each 16 bytes of a box; `bytes` of them are in the tensor.
template <typename Visit>
static void for_each_chunk(const CUtensorMap &map, char *box, uint32_t address, const int *at,
                           Visit visit) {
  const int per_chunk = 16 / map.element_bytes;
  const int row_chunks = map.box[0] / per_chunk;
  const int pitch = map.swizzle ? map.swizzle : row_chunks * 16;
  for (uint32_t row = 0; row < map.box[1] * map.box[2] * map.box[3]; row++) {
    uintptr_t line = (uintptr_t)map.data;
    bool inside = true;
    for (uint32_t d = 1, rest = row; d < 5; rest /= map.box[d++]) {
      const int64_t index = (int64_t)at[d] + rest % map.box[d];
      inside &= index >= 0 && index < map.sizes[d];
      line += (uintptr_t)index * map.strides[d];
    }
    for (int chunk = 0; chunk < row_chunks; chunk++) {
      const int64_t column = (int64_t)at[0] + chunk * per_chunk;
      const int64_t count =
          inside && column >= 0 ? clamp64(map.sizes[0] - column, 0, per_chunk) : 0;
      visit(box + (swizzle(address + row * pitch + chunk * 16, map.swizzle) - address),
            (char *)line + column * map.element_bytes, count * map.element_bytes);
    }
  }
}

static int box_bytes(const CUtensorMap &map) {
  return map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.element_bytes;
}

static char *checked_box(const CUtensorMap &map, uint32_t address, const int *at) {
  if ((int64_t)at[0] * map.element_bytes % 16) fault("a box starts at column %d", at[0]);
  return shared_pointer(address, box_bytes(map), 128);
}

void tma_load(uint32_t to, const TensorMap *opaque, uint32_t barrier, const int *inner_first) {
  const CUtensorMap map = *(const CUtensorMap *)opaque;
  const std::vector<int> at(inner_first, inner_first + 5);
  char *box = checked_box(map, to, inner_first);
  for_each_chunk(map, box, to, at.data(),
                 [](char *shared, char *, int) { memset(shared, 0xff, 16); });
  defer_to_device([=, done = mbarrier(barrier)] {
    for_each_chunk(map, box, to, at.data(), [](char *shared, char *global, int bytes) {
      bytes == 16 ? memcpy(shared, global, 16) : memcpy(memset(shared, 0, 16), global, bytes);
    });
    done->update(0, -box_bytes(map));
  });
}

void tma_store(const TensorMap *opaque, uint32_t from, const int *inner_first) {
  const CUtensorMap map = *(const CUtensorMap *)opaque;
  const std::vector<int> at(inner_first, inner_first + 5);
  for (const int index : at) {
    if (index < 0) fault("a store starts at a negative index");
  }
  defer(STORES, [=, box = checked_box(map, from, inner_first)] {
    for_each_chunk(map, box, from, at.data(),
                   [](char *shared, char *global, int bytes) { memcpy(global, shared, bytes); });
  });
}

void bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier) {
  check_global(from, bytes);
  char *target = (char *)memset(shared_pointer(to, bytes, 16), 0xff, bytes);
  defer_to_device([=, done = mbarrier(barrier)] {
    memcpy(target, from, bytes);
    done->update(0, -(int)bytes);
  });
}

void bulk_add_floats(void *to, uint32_t from, uint32_t bytes) {
  check_global(to, bytes);
  defer(STORES, [=, terms = (const float *)shared_pointer(from, bytes, 16)] {
    for (uint32_t i = 0; i < bytes / 4; i++) ((float *)to)[i] += terms[i];
  });
}

}  // namespace emulator

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, int rank, void *data,
                                const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *, int,
                                CUtensorMapSwizzle swizzle, int, int) {
  *map = {data, type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : 2, swizzle};
  const int row_bytes = box[0] * map->element_bytes;
  map->sizes[4] = map->box[4] = 1;
  bool valid = (rank == 4 || rank == 5) && (uintptr_t)map % 64 == 0 && (uintptr_t)data % 16 == 0 &&
               row_bytes % 16 == 0 && (!swizzle || row_bytes <= swizzle);
  for (int d = 0; d < rank; d++) {
    map->sizes[d] = sizes[d], map->box[d] = box[d], map->strides[d] = d ? strides[d - 1] : 0;
    valid &= sizes[d] >= 1 && sizes[d] <= 1ULL << 32 && box[d] >= 1 && box[d] <= 256;
    valid &= map->strides[d] % 16 == 0 && map->strides[d] < 1LL << 40;
  }
  return valid ? CUDA_SUCCESS : 1;
}
