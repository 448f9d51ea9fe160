#include "core/trials.h"

#include <stdatomic.h>
#include <string.h>

static struct {
  const char *name;
  atomic_bool on;
  _Atomic int64_t uses;
} trials[TRIAL_COUNT] = {
    [TRIAL_FUSED_BACKWARD] = {.name = "fused-backward"},
    [TRIAL_LONGEST_KEYS_FIRST] = {.name = "longest-keys-first"},
    [TRIAL_HEADS_AS_ROWS] = {.name = "heads-as-rows"},
    [TRIAL_SPLIT_SELECTION] = {.name = "split-selection"},
    [TRIAL_SCATTERED_SDD] = {.name = "scattered-sdd"},
    [TRIAL_SMALL_SQUARES] = {.name = "small-squares"},
};

bool take_trial(Trial trial) {
  if (!trials[trial].on) return false;
  trials[trial].uses++;
  return true;
}

static Status find_trial(const char *name, int *found) {
  for (*found = 0; *found < TRIAL_COUNT; ++*found) {
    if (strcmp(name, trials[*found].name) == 0) return OK;
  }
  *found = 0;
  return fail(BAD_VALUE, "THINOPS_TRIALS has no trial named '%s'", name);
}

Status switch_trial(const char *name, bool on, bool *was_on) {
  int trial;
  TRY(find_trial(name, &trial));
  *was_on = atomic_exchange(&trials[trial].on, on);
  return OK;
}

Status count_trial_uses(const char *name, int64_t *uses) {
  int trial;
  TRY(find_trial(name, &trial));
  *uses = trials[trial].uses;
  return OK;
}
