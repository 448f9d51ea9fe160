// Threads as fibers, their scheduler, and the barriers that block them.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "deferred.h"

extern "C" void switch_stack(void **from, void *to);
asm(R"(
.text
.hidden switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace emulator {

constexpr int STACK_BYTES = 128 * 1024 + 320, MAX_THREADS = 16 * 1024;
constexpr int SHARED_LIMIT = 227 * 1024;

struct Barrier {
  uint32_t generation = 0;
  int arrived = 0, live = 0, votes = 0, result = 0;
  int needed = 0;  // 0: every live thread

  void release_if_complete() {
    if (arrived == 0 || arrived < (needed ? needed : live)) return;
    result = votes, arrived = votes = 0, generation++;
  }
};

struct Warp {
  Barrier barrier;
  Offer offers[2][32];
};

struct Block {
  Barrier barriers[16];
  char *shared;
};

struct Thread {
  void *stack;
  Position position;
  Warp *warp;
  Block *block;
  bool exited;
  const uint32_t *word;
  uint32_t mask, value;
  const char *waiting_for;
  std::vector<Work> queues[QUEUE_COUNT];  // an empty Work ends a group
};

Position position;
static std::vector<Thread> threads;
static std::vector<Warp> warps;
static std::vector<Block> blocks;
static Barrier cluster;
static std::deque<Work> device_queue;
static Thread *current;
static void *scheduler_stack;
static int shared_bytes;
static void (*kernel_body)(const void *);
static const void *kernel_params;
static std::string failure;

void fault(const char *format, ...) {
  char text[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  failure = "block " + std::to_string(position.block.x) + ", thread " +
            std::to_string(position.thread.x) + ": " + text;
  switch_stack(&current->stack, scheduler_stack);
  abort();
}

void wait_while(const uint32_t *word, uint32_t mask, uint32_t value, const char *what) {
  if ((*word & mask) != value) return;
  current->word = word, current->mask = mask, current->value = value, current->waiting_for = what;
  switch_stack(&current->stack, scheduler_stack);
}

static int arrive(Barrier *barrier, bool wait, bool vote, const char *what) {
  const uint32_t generation = barrier->generation;
  barrier->arrived++, barrier->votes += vote;
  barrier->release_if_complete();
  if (wait) wait_while(&barrier->generation, ~0U, generation, what);
  return barrier->result;
}

const Offer *exchange(const void *data, int bytes) {
  Warp *warp = current->warp;
  Offer *offers = warp->offers[warp->barrier.generation & 1];
  memcpy(offers[position.thread.x % 32], data, bytes);
  arrive(&warp->barrier, true, false, "its lanes");
  return offers;
}

int barrier(int id, int needed, bool wait, bool vote) {
  if (id < 0 || id > 15) fault("no barrier %d", id);
  current->block->barriers[id].needed = needed;
  return arrive(&current->block->barriers[id], wait, vote, id ? "a named barrier" : "the block");
}

void cluster_barrier() { arrive(&cluster, true, false, "the cluster"); }

char *shared_base() { return current->block->shared; }

char *shared_pointer(uint32_t address, int bytes, int alignment) {
  const uint32_t owner = address >> 24, offset = address & 0xffffff;
  if (owner > blocks.size() || (int64_t)offset + bytes > shared_bytes || offset % alignment) {
    fault("bad access of %d bytes at shared address %#x", bytes, address);
  }
  const Block *block = owner ? &blocks[owner - 1] : current->block;
  if (block->barriers[0].live == 0) fault("access to the shared memory of an exited block");
  return block->shared + offset;
}

void defer(Queue queue, Work work) { current->queues[queue].push_back(std::move(work)); }
void defer_to_device(Work work) { device_queue.push_back(std::move(work)); }
void commit(Queue queue) { defer(queue, nullptr); }

void finish(Queue queue, int pending_groups) {
  std::vector<Work> &works = current->queues[queue];
  int groups = 0, done = 0;
  for (const Work &work : works) groups += !work;
  for (; groups > pending_groups; done++) works[done] ? works[done]() : (void)groups--;
  works.erase(works.begin(), works.begin() + done);
}

void abandon(Queue queue) {
  for (Work &work : current->queues[queue]) {
    if (work) defer_to_device(std::move(work));
  }
  current->queues[queue].clear();
}

static void thread_main() {
  kernel_body(kernel_params);
  for (const Queue queue : {PRODUCTS, STORES}) {
    for (const Work &work : current->queues[queue]) {
      if (work) fault("exited without waiting for a %s", queue == STORES ? "bulk store" : "wgmma");
    }
  }
  current->exited = true;
  for (Barrier *barrier : {&current->warp->barrier, &current->block->barriers[0], &cluster}) {
    barrier->live--;
    barrier->release_if_complete();
  }
  switch_stack(&current->stack, scheduler_stack);
}

static void start_cluster(Grid grid, int ranks, int64_t first_block) {
  static char *stacks =
      (char *)mmap(nullptr, (size_t)STACK_BYTES * MAX_THREADS, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  static char *shared = (char *)aligned_alloc(1024, 16 * SHARED_LIMIT);
  threads.assign(ranks * grid.threads, Thread{});
  warps.assign(threads.size() / 32, Warp{{.live = 32}});
  blocks.assign(ranks, Block{{{.live = grid.threads}}});
  cluster = {.live = (int)threads.size()};
  device_queue.clear();
  for (int rank = 0; rank < ranks; rank++) {
    blocks[rank].shared = (char *)memset(shared + rank * SHARED_LIMIT, 0xff, shared_bytes);
  }
  for (unsigned i = 0; i < threads.size(); i++) {
    const unsigned rank = i / grid.threads;
    void **top = (void **)(stacks + (size_t)STACK_BYTES * (i + 1));
    top[-2] = (void *)thread_main;
    threads[i].stack = top - 8;
    threads[i].position = {{i % grid.threads},
                           {(unsigned)first_block + rank},
                           {(unsigned)grid.threads},
                           {(unsigned)grid.blocks},
                           rank,
                           (unsigned)ranks};
    threads[i].warp = &warps[i / 32];
    threads[i].block = &blocks[rank];
  }
}

// Runs the warp until all its lanes are blocked. Returns whether any ran.
static bool run_warp(size_t warp) {
  bool ran = false;
  for (int lane = 0, idle = 0; idle < 32 && failure.empty(); lane = (lane + 1) % 32) {
    Thread *thread = &threads[warp * 32 + lane];
    if (thread->exited || (thread->word && (*thread->word & thread->mask) == thread->value)) {
      idle++;
      continue;
    }
    thread->word = nullptr;
    current = thread, position = thread->position, ran = true, idle = 0;
    switch_stack(&scheduler_stack, thread->stack);
  }
  return ran;
}

static void report_deadlock() {
  failure = "deadlock in block " + std::to_string(threads[0].position.block.x);
  for (size_t i = 0, last = SIZE_MAX; i < threads.size(); i++) {
    if (threads[i].exited || i / 32 == last) continue;
    last = i / 32;
    failure += "; warp " + std::to_string(last) + " awaits " + threads[i].waiting_for;
  }
}

Status run(Grid grid, void (*body)(const void *), const void *params) {
  static std::mutex device;
  const std::lock_guard<std::mutex> lock(device);
  const int ranks = grid.cluster > 1 ? grid.cluster : 1;
  if (grid.threads < 32 || grid.threads > 1024 || grid.threads % 32 || ranks > 8 ||
      grid.blocks % ranks || grid.blocks < 0) {
    return fail(RUNTIME_FAILURE, "emulator: bad grid");
  }
  kernel_body = body, kernel_params = params, shared_bytes = grid.shared_bytes;
  failure.clear();
  for (int64_t first = 0; first < grid.blocks && failure.empty(); first += ranks) {
    start_cluster(grid, ranks, first);
    const bool backwards = first / ranks % 2;  // so that each warp gets its turn to lead
    while (cluster.live > 0 && failure.empty()) {
      bool ran = false;
      for (size_t w = 0; w < warps.size(); w++)
        ran |= run_warp(backwards ? warps.size() - 1 - w : w);
      if (ran) continue;
      if (device_queue.empty()) {
        report_deadlock();
      } else {
        device_queue.front()();
        device_queue.pop_front();
      }
    }
  }
  return failure.empty() ? OK : fail(RUNTIME_FAILURE, "emulator: %s", failure.c_str());
}

}  // namespace emulator
