#include "core/threads.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define WORK_PER_THREAD 32768

typedef void (*TorchBody)(int64_t begin, int64_t end, void *context);
static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, TorchBody body,
                                     void *context);

void threads_init(void) {
  void *library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void *symbol = dlsym(library ? library : RTLD_DEFAULT, "torch_parallel_for");
  memcpy((void *)&torch_parallel_for, (const void *)&symbol, sizeof symbol);
}

typedef struct {
  RangeBody body;
  const void *context;
  int64_t buffer_floats;
  atomic_bool out_of_memory;
} Job;

static void run_range(int64_t begin, int64_t end, void *context) {
  Job *job = context;
  float *buffer = aligned_alloc(64, (size_t)round_up(job->buffer_floats + 1, 16) * sizeof(float));
  if (buffer) {
    job->body(job->context, begin, end, buffer);
  } else {
    job->out_of_memory = true;
  }
  free(buffer);
}

Status parallel_for(int64_t count, int64_t work_per_item, int64_t buffer_floats, RangeBody body,
                    const void *context) {
  if (count <= 0) return OK;
  Job job = {body, context, buffer_floats, false};
  const int64_t grain = ceil_div(WORK_PER_THREAD, max64(work_per_item, 1));
  if (!torch_parallel_for || count <= grain) {
    run_range(0, count, &job);
  } else if (torch_parallel_for(0, count, grain, run_range, &job) != 0) {
    return fail(RUNTIME_FAILURE, "torch's thread pool failed");
  }
  return job.out_of_memory ? fail(NO_MEMORY, "no memory for a thread's buffer") : OK;
}
