// Kernels that stay off until they have passed their tests, and won their benchmarks, on a GPU.
#pragma once

#include "core/status.h"

BEGIN_C

typedef enum {
  TRIAL_FUSED_BACKWARD,
  TRIAL_LONGEST_KEYS_FIRST,
  TRIAL_HEADS_AS_ROWS,
  TRIAL_SPLIT_SELECTION,
  TRIAL_SCATTERED_SDD,
  TRIAL_SMALL_SQUARES,
  TRIAL_COUNT,
} Trial;

// Whether the trial is switched on. A yes counts as a use, so this comes last in a condition.
bool take_trial(Trial trial);

Status switch_trial(const char *name, bool on, bool *was_on);
Status count_trial_uses(const char *name, int64_t *uses);

END_C
