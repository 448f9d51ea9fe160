// Kernels that take over from the general ones only where they are faster. Tests and tuning can
// force one on or off for every call that it is able to serve.
#pragma once

#include "core/status.h"

BEGIN_C

typedef enum {
  FUSED_BACKWARD,
  SPLIT_SELECTION,
  UNION_SELECTION,
  TWO_PASS_SELECTION,
  SCATTERED_SDD,
  SMALL_TILES,
  WGMMA_TF32,
  SHORT_ROWS,
  FUSED_LOGITS,
  SPECIALIST_COUNT,
} Specialist;

typedef enum { WHERE_FASTER, ALWAYS, NEVER } Usage;

// A yes counts as a use, so this comes last in a condition.
bool use_specialist(Specialist specialist, bool faster);

Status set_specialist_usage(const char *name, Usage usage);
Status count_specialist_uses(const char *name, int64_t *uses);

END_C
