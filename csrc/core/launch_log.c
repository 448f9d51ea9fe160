#include "core/launch_log.h"

#include <stdatomic.h>

static Launch entries[1 << 16];
static _Atomic int64_t logged;
static _Atomic bool logging;

void log_launch(const char *file, const char *signature, Grid grid) {
  if (!logging) return;
  const int64_t at = logged++;
  if (at < COUNT_OF(entries)) entries[at] = (Launch){file, signature, grid};
}

void reset_launch_log(bool on) {
  logging = on;
  logged = 0;
}

Status read_launch_log(const Launch **launches, int64_t *count) {
  *launches = entries;
  *count = logged;
  REQUIRE(*count <= COUNT_OF(entries), "the log holds only %d launches", COUNT_OF(entries));
  return OK;
}
