// A ring of stages in shared memory, between a producer that fills them and consumers that read
// them. Each stage has two mbarriers: `full` ends a phase when its data has arrived, and `empty`
// when every consumer has released it.
//
//   producer                                   consumer
//   full = producer_acquire(pipeline, at)      consumer_wait(pipeline, at)
//   mbarrier_arrive_expect(full, bytes)        ... read stage at.stage ...
//   tma_load(..., full, ...)                   consumer_release(pipeline, at)
//
// Between ordinary loads from a stage and the TMA that overwrites it there must be a
// fence_async_proxy: in the consumers before they release, or in the producer once it has acquired.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/memory.cuh"

template <int STAGES>
struct Pipeline {
  uint64_t full[STAGES], empty[STAGES];
};

// A place in the ring. Both sides start at {0, 0}.
struct PipelineState {
  uint32_t stage, phase;
};

// The ring may use fewer stages than its Pipeline has.
DEVICE void advance(PipelineState &at, uint32_t stages) {
  if (++at.stage == stages) at.stage = 0, at.phase ^= 1;
}

// The place after `count` advances through all STAGES, for kernels that keep only that count.
template <int STAGES>
DEVICE PipelineState state_after(uint32_t count) {
  return {count % STAGES, count / STAGES % 2};
}

// One thread calls this, then fence_mbarrier_init, ahead of a __syncthreads. The counts are the
// arrivals that end a phase.
template <int STAGES>
DEVICE void init_pipeline(Pipeline<STAGES> &pipeline, int producer_arrivals,
                          int consumer_arrivals) {
  for (int stage = 0; stage < STAGES; stage++) {
    mbarrier_init(shared_address(&pipeline.full[stage]), producer_arrivals);
    mbarrier_init(shared_address(&pipeline.empty[stage]), consumer_arrivals);
  }
}

// Waits until the stage is free, and returns the barrier that will announce it full.
template <int STAGES>
DEVICE uint32_t producer_acquire(Pipeline<STAGES> &pipeline, PipelineState at) {
  mbarrier_wait(shared_address(&pipeline.empty[at.stage]), at.phase ^ 1);
  return shared_address(&pipeline.full[at.stage]);
}

template <int STAGES>
DEVICE void consumer_wait(Pipeline<STAGES> &pipeline, PipelineState at) {
  mbarrier_wait(shared_address(&pipeline.full[at.stage]), at.phase);
}

// One arrival for the calling thread. Where a stage holds ordinary stores as well as TMA's, every
// thread that read them arrives itself: one lane could speak for its warp, but racecheck would not
// follow that.
template <int STAGES>
DEVICE void consumer_release(Pipeline<STAGES> &pipeline, PipelineState at) {
  mbarrier_arrive(shared_address(&pipeline.empty[at.stage]));
}

// One arrival for the whole warp.
template <int STAGES>
DEVICE void consumer_release_warp(Pipeline<STAGES> &pipeline, PipelineState at) {
  __syncwarp();
  if (elect_one()) consumer_release(pipeline, at);
}

// One arrival for the warp in each block of the cluster, whose producers all write to this stage.
template <int RANKS, int STAGES>
DEVICE void consumer_release_cluster(Pipeline<STAGES> &pipeline, PipelineState at) {
  if (lane_index() >= RANKS) return;
  mbarrier_arrive_cluster(cluster_address(shared_address(&pipeline.empty[at.stage]), lane_index()));
}
