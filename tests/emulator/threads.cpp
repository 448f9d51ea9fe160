// Threads as fibers, their scheduler, and the barriers that block them.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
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

constexpr int STACK_BYTES = 128 * 1024 + 320, MAX_RANKS = 8, MAX_THREADS = MAX_RANKS * 1024;
constexpr int SHARED_LIMIT = 227 * 1024;
// Clusters that take turns. More are started only while all of these wait for another.
constexpr size_t INTERLEAVED = 4;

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
  void (*operation)(const Offer *);  // that some lanes have reached
  alignas(64) Offer offers[2][32];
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
  std::vector<Product> products;

  bool can_run() const { return !exited && !(word && (*word & mask) == value); }
};

// The blocks that start together: one, unless the launch has clusters.
struct Cluster {
  char *stacks = (char *)mmap(nullptr, (size_t)STACK_BYTES *MAX_THREADS, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char *shared = (char *)aligned_alloc(1024, MAX_RANKS *SHARED_LIMIT);
  std::vector<Thread> threads;  // never shrinks, so that their queues keep their memory
  std::vector<Warp> warps;
  std::vector<Block> blocks;
  Barrier barrier;
  std::deque<Work> device_queue;
  bool backwards;  // the order of its warps, so that each gets its turn to lead
  bool keeps_turn, stalled;
};

Position position;
static Cluster *cluster;
static Thread *current;
static void *scheduler_stack;
static bool turn_is_over;
static int shared_bytes;
static void (*kernel_body)(const void *);
static const void *kernel_params;
static std::string failure;
static std::mt19937 chance;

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

static void resume(Thread *thread, void **from) {
  thread->word = nullptr;
  current = thread, position = thread->position;
  switch_stack(from, thread->stack);
}

// Goes straight to the warp's next lane that can run, whose calls the CPU then predicts as its own.
static void leave_lane() {
  const int lane = position.thread.x % 32;
  for (int i = 1; i < 32 && !turn_is_over; i++) {
    Thread *next = current - lane + (lane + i) % 32;
    if (next->can_run()) return resume(next, &current->stack);
  }
  switch_stack(&current->stack, scheduler_stack);
}

void wait_while(const uint32_t *word, uint32_t mask, uint32_t value, const char *what) {
  if ((*word & mask) != value) return;
  current->word = word, current->mask = mask, current->value = value, current->waiting_for = what;
  leave_lane();
}

void offer_turn() { turn_is_over = !cluster->keeps_turn; }
void keep_turn() { cluster->keeps_turn = true, turn_is_over = false; }

static int arrive(Barrier *barrier, bool wait, bool vote, const char *what) {
  const uint32_t generation = barrier->generation;
  barrier->arrived++, barrier->votes += vote;
  barrier->release_if_complete();
  if (wait) wait_while(&barrier->generation, ~0U, generation, what);
  return barrier->result;
}

static const Offer *offer(void (*operation)(const Offer *), const void *data, int bytes) {
  Warp *warp = current->warp;
  if (warp->barrier.arrived > 0 && warp->operation != operation)
    fault("the lanes of a warp are at different warp operations");
  warp->operation = operation;
  Offer *offers = warp->offers[warp->barrier.generation & 1];
  uint32_t *mine = offers[position.thread.x % 32];
  bytes == 4 ? memcpy(mine, data, 4) : memcpy(mine, data, bytes);
  if (operation && warp->barrier.arrived == 31) operation(offers), warp->operation = nullptr;
  arrive(&warp->barrier, true, false, "its lanes");
  return offers;
}

const Offer *exchange(const void *data, int bytes) { return offer(nullptr, data, bytes); }

void for_warp(void (*operation)(const Offer *), const void *data, int bytes) {
  if (current->warp->barrier.live < 32) fault("a matrix operation in a warp with exited lanes");
  offer(operation, data, bytes);
}

int barrier(int id, int needed, bool wait, bool vote) {
  if (id < 0 || id > 15) fault("no barrier %d", id);
  current->block->barriers[id].needed = needed;
  return arrive(&current->block->barriers[id], wait, vote, id ? "a named barrier" : "the block");
}

void cluster_barrier() { arrive(&cluster->barrier, true, false, "the cluster"); }

char *shared_base() { return current->block->shared; }

char *shared_pointer(uint32_t address, int bytes, int alignment) {
  const uint32_t owner = address >> 24, offset = address & 0xffffff;
  if (owner > cluster->blocks.size() || (int64_t)offset + bytes > shared_bytes ||
      offset % alignment) {
    fault("bad access of %d bytes at shared address %#x", bytes, address);
  }
  const Block *block = owner ? &cluster->blocks[owner - 1] : current->block;
  if (block->barriers[0].live == 0) fault("access to the shared memory of an exited block");
  return block->shared + offset;
}

void defer(Queue queue, Work work) { current->queues[queue].push_back(std::move(work)); }
void defer_to_device(Work work) { cluster->device_queue.push_back(std::move(work)); }
std::vector<Product> &pending_products() { return current->products; }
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
  for (const Work &work : current->queues[STORES]) {
    if (work) fault("exited without waiting for a bulk store");
  }
  for (const Product &product : current->products) {
    if (product.n) fault("exited without waiting for a wgmma");
  }
  if (current->warp->operation) fault("exited while its warp is at a matrix operation");
  current->exited = true;
  for (Barrier *barrier :
       {&current->warp->barrier, &current->block->barriers[0], &cluster->barrier}) {
    barrier->live--;
    barrier->release_if_complete();
  }
  leave_lane();
}

static void start_cluster(Cluster *c, Grid grid, int ranks, int64_t number) {
  const unsigned count = ranks * grid.threads;
  if (c->threads.size() < count) c->threads.resize(count);
  c->warps.resize(count / 32);
  for (Warp &warp : c->warps) warp.barrier = {.live = 32}, warp.operation = nullptr;
  c->blocks.assign(ranks, Block{{{.live = grid.threads}}});
  c->barrier = {.live = (int)count};
  c->device_queue.clear();
  c->backwards = number % 2, c->keeps_turn = c->stalled = false;
  for (int rank = 0; rank < ranks; rank++)
    c->blocks[rank].shared = (char *)memset(c->shared + rank * SHARED_LIMIT, 0xff, shared_bytes);
  for (unsigned i = 0; i < count; i++) {
    Thread &thread = c->threads[i];
    const unsigned rank = i / grid.threads;
    void **top = (void **)(c->stacks + (size_t)STACK_BYTES * (i + 1));
    top[-2] = (void *)thread_main;
    thread.stack = top - 8;
    thread.position = {{i % grid.threads},
                       {(unsigned)number * ranks + rank},
                       {(unsigned)grid.threads},
                       {(unsigned)grid.blocks},
                       rank,
                       (unsigned)ranks};
    thread.warp = &c->warps[i / 32], thread.block = &c->blocks[rank];
    thread.exited = false, thread.word = nullptr;
    for (std::vector<Work> &queue : thread.queues) queue.clear();
    thread.products.clear();
  }
}

static bool must_stop() { return turn_is_over || !failure.empty(); }

// Runs the warp until all its lanes are blocked. Returns whether any ran.
static bool run_warp(size_t warp) {
  Thread *const first = &cluster->threads[warp * 32], *const end = first + 32;
  for (bool ran = false;; ran = true) {
    Thread *thread = std::find_if(first, end, [](const Thread &t) { return t.can_run(); });
    if (thread == end || must_stop()) return ran;
    resume(thread, &scheduler_stack);
  }
}

// Runs the cluster until it ends, stalls or gives up its turn. Returns whether it did anything.
static bool take_turn(Cluster *c) {
  cluster = c, turn_is_over = false;
  bool moved = false;
  while (c->barrier.live > 0 && !must_stop()) {
    bool ran = false;
    for (size_t w = 0; w < c->warps.size() && !must_stop(); w++)
      ran |= run_warp(c->backwards ? c->warps.size() - 1 - w : w);
    if (!ran && c->device_queue.empty()) break;
    if (!ran) c->device_queue.front()(), c->device_queue.pop_front();
    moved = true;
  }
  return moved;
}

static void report_deadlock(const Cluster *c) {
  failure = "deadlock in block " + std::to_string(c->threads[0].position.block.x);
  for (size_t i = 0, last = SIZE_MAX; i < 32 * c->warps.size(); i++) {
    if (c->threads[i].exited || i / 32 == last) continue;
    last = i / 32;
    failure += "; warp " + std::to_string(last) + " awaits " + c->threads[i].waiting_for;
  }
}

// Starts the clusters in a random order, and at each offer of a turn picks one at random.
static void run_clusters(Grid grid, int ranks, size_t resident) {
  static std::vector<std::unique_ptr<Cluster>> clusters;  // the first `running` have started
  std::vector<int> waiting(grid.blocks / ranks);
  std::iota(waiting.begin(), waiting.end(), 0);
  std::shuffle(waiting.begin(), waiting.end(), chance);
  size_t running = 0, stalled = 0;
  while ((running > 0 || !waiting.empty()) && failure.empty()) {
    const bool room = !waiting.empty() && running < resident;
    if (stalled == running && !room) return report_deadlock(clusters[0].get());
    const size_t next =
        stalled == running ? running : chance() % (running + (room && running < INTERLEAVED));
    if (next == running) {
      if (clusters.size() == running++) clusters.push_back(std::make_unique<Cluster>());
      start_cluster(clusters[next].get(), grid, ranks, waiting.back());
      waiting.pop_back();
    }
    Cluster *c = clusters[next].get();
    if (take_turn(c)) {
      for (size_t i = 0; i < running; i++) clusters[i]->stalled = false;
      stalled = 0;
    } else if (!c->stalled) {
      c->stalled = true, stalled++;
    }
    if (c->barrier.live == 0) {
      std::swap(clusters[next], clusters[--running]);
    } else if (c->keeps_turn && failure.empty()) {
      report_deadlock(c);
    }
  }
}

Status run(int device, Grid grid, void (*body)(const void *), const void *params) {
  static std::mutex machine;
  const std::lock_guard<std::mutex> lock(machine);
  const int ranks = grid.cluster > 1 ? grid.cluster : 1;
  if (grid.threads < 32 || grid.threads > 1024 || grid.threads % 32 || ranks > MAX_RANKS ||
      grid.blocks % ranks || grid.blocks < 0 || grid.blocks > INT32_MAX) {
    return fail(RUNTIME_FAILURE, "emulator: bad grid");
  }
  const int resident = resident_clusters(device, grid);
  if (resident == 0)
    return fail(RUNTIME_FAILURE, "emulator: this GPU has no %d bytes of shared memory for a block",
                grid.shared_bytes);
  kernel_body = body, kernel_params = params, shared_bytes = grid.shared_bytes;
  failure.clear();
  run_clusters(grid, ranks, resident);
  return failure.empty() ? OK : fail(RUNTIME_FAILURE, "emulator: %s", failure.c_str());
}

}  // namespace emulator

extern "C" __attribute__((visibility("default"))) void emulator_seed(unsigned seed) {
  emulator::chance.seed(seed);
}
