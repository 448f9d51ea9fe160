// CPU parallelism on torch's own thread pool, so torch.set_num_threads applies.
#pragma once

#include "core/status.h"

// Finds the pool. Without it, parallel_for runs serially.
void threads_init(void);

// Handles items [begin, end). `buffer` is uninitialised and belongs to this invocation alone.
typedef void (*RangeBody)(const void *context, int64_t begin, int64_t end, float *buffer);

// Splits [0, count) over the threads. `work_per_item`, in rough arithmetic operations, keeps small
// problems on one thread. Where the ranges are cut depends on the thread count, so a result that
// must repeat bit for bit may not depend on it.
Status parallel_for(int64_t count, int64_t work_per_item, int64_t buffer_floats, RangeBody body,
                    const void *context);
