// The emulated GPU: what the stand-in headers call.
#pragma once

#include "core/status.h"
#include "cuda/grid.h"
#include "cuda/tensor_map.h"

namespace emulator {

// devices.cpp
struct Gpu {
  int major, minor, multiprocessors;
  int block_shared_bytes;                               // the most that a block may ask for
  int shared_bytes, resident_blocks, resident_threads;  // of a multiprocessor
};
const Gpu &gpu(int device);
// How many clusters, or blocks, of this grid the device holds at once; 0 if it cannot run them.
int resident_clusters(int device, Grid grid);

// threads.cpp
struct Position {
  struct {
    unsigned x;
  } thread, block, threads, blocks;
  unsigned rank, ranks;  // in the cluster
};
extern Position position;

Status run(int device, Grid grid, void (*body)(const void *), const void *params);
[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Blocks the thread while (*word & mask) == value. The word may be another block's to write.
void wait_while(const uint32_t *word, uint32_t mask, uint32_t value, const char *what);

// Each lane offers up to 64 bytes and gets everyone's, valid until the warp's next exchange.
typedef uint32_t Offer[16];
const Offer *exchange(const void *data, int bytes);

// Runs `operation` once, when every lane has made its offer, and holds the lanes until then.
void for_warp(void (*operation)(const Offer *offers), const void *data, int bytes);

// Lets another block run soon, so that each takes its part of a queue in global memory.
void offer_turn();
// There is one copy of static shared memory, so a block that has some runs to its end.
void keep_turn();

// `threads` of 0 means all that have not exited. Returns how many passed a true `vote`.
int barrier(int id, int threads, bool wait, bool vote = false);
void cluster_barrier();

// Addresses carry the owning block's rank + 1 in their top byte, or 0 for the caller's block.
char *shared_base();
char *shared_pointer(uint32_t address, int bytes, int alignment);

// Deferred work. A thread's own queues finish at its waits; the device's when no thread can run.
enum Queue { COPIES, STORES, QUEUE_COUNT };
void commit(Queue queue);
void finish(Queue queue, int pending_groups);

// memory.cpp
void copy_async(uint32_t to, const void *from, int size, int bytes);
void mbarrier_init(uint32_t barrier, int arrivals);
void mbarrier_arrive(uint32_t barrier, int bytes);
void mbarrier_arrive_after_copies(uint32_t barrier);
void mbarrier_wait(uint32_t barrier, uint32_t parity);
void tma_load(uint32_t to, const TensorMap *map, uint32_t barrier, const int *inner_first);
void tma_store(const TensorMap *map, uint32_t from, const int *inner_first);
void bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier);
void bulk_add_floats(void *to, uint32_t from, uint32_t bytes);

// products.cpp
void mma(bool half, float *d, const uint32_t *a, uint32_t b0, uint32_t b1);
void mma_tf32(float *d, const uint32_t *a, uint32_t b0, uint32_t b1);
void load_matrices(uint32_t *out, uint32_t address, bool transpose);
void store_matrices(uint32_t address, const uint32_t *in, bool transpose);
uint32_t transpose_matrix(uint32_t pair);
struct Product {
  bool half, trans_a, trans_b, accumulate;
  int n;
  float *d;
  const uint32_t *a_registers;
  uint64_t a, b;
  bool tf32;
};
void wgmma(const Product &product);  // one with n = 0 ends a group
void finish_products(int pending_groups);

}  // namespace emulator
