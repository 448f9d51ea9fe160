// A record of the kernels that were launched, kept only while a test asks for it.
#pragma once

#include "core/status.h"
#include "cuda/grid.h"

BEGIN_C

typedef struct {
  const char *file;       // the source file that was compiled
  const char *signature;  // of launch<kernel>, which names the kernel and its template arguments
  Grid grid;
} Launch;

#define LOG_LAUNCH(grid) log_launch(__BASE_FILE__, __PRETTY_FUNCTION__, grid)
void log_launch(const char *file, const char *signature, Grid grid);

// Empties the record, and starts or stops keeping it.
void reset_launch_log(bool on);
Status read_launch_log(const Launch **launches, int64_t *count);

END_C
