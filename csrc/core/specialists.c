#include "core/specialists.h"

#include <stdatomic.h>
#include <string.h>

static struct {
  const char *name;
  _Atomic Usage usage;
  _Atomic int64_t uses;
} specialists[SPECIALIST_COUNT] = {
    [FUSED_BACKWARD] = {.name = "fused-backward"},
    [SPLIT_SELECTION] = {.name = "split-selection"},
    [UNION_SELECTION] = {.name = "union-selection"},
    [TWO_PASS_SELECTION] = {.name = "two-pass-selection"},

    [SCATTERED_SDD] = {.name = "scattered-sdd"},
    [SMALL_TILES] = {.name = "small-tiles"},
    [WGMMA_TF32] = {.name = "wgmma-tf32"},
    [SHORT_ROWS] = {.name = "short-rows"},
    [FUSED_LOGITS] = {.name = "fused-logits"},
};

bool use_specialist(Specialist specialist, bool faster) {
  const Usage usage = specialists[specialist].usage;
  if (usage == NEVER || (usage == WHERE_FASTER && !faster)) return false;
  specialists[specialist].uses++;
  return true;
}

static Status find_specialist(const char *name, int *found) {
  for (*found = 0; *found < SPECIALIST_COUNT; ++*found) {
    if (strcmp(name, specialists[*found].name) == 0) return OK;
  }
  *found = 0;
  return fail(BAD_VALUE, "no specialist is named '%s'", name);
}

Status set_specialist_usage(const char *name, Usage usage) {
  int found;
  TRY(find_specialist(name, &found));
  specialists[found].usage = usage;
  return OK;
}

Status count_specialist_uses(const char *name, int64_t *uses) {
  int found;
  TRY(find_specialist(name, &found));
  *uses = specialists[found].uses;
  return OK;
}
