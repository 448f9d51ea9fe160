// The shape of a launch. Grids have one dimension, the only one that reaches 2^31 blocks.
#pragma once

#include "core/language.h"

typedef struct {
  int64_t blocks;
  int threads;
  int shared_bytes;  // dynamic
  int cluster;       // blocks per cluster on the sm90 path; 0 or 1 for none
  bool overlap;      // on the sm90 path, start early: the kernel calls await_previous_kernel()
} Grid;
