#include "attention/attention.h"

#include "binding/binding.h"

typedef AttentionParams P;

#define INPUTS                                                                                    \
  FIELD(P, q), FIELD(P, k), FIELD(P, v), OPTIONAL(P, mask), LABELLED(P, pattern, "layout", true), \
      LABELLED(P, slopes, "alibi_slopes", true), LABELLED(P, cu_q, "cu_seqlens", true),           \
      LABELLED(P, cu_k, "cu_seqlens of the keys", true), OPTIONAL(P, cu_cmp), OPTIONAL(P, seed),  \
      FIELD(P, block), LABELLED(P, left, "window[0]", false),                                     \
      LABELLED(P, right, "window[1]", false), FIELD(P, scale), FIELD(P, softcap),                 \
      FIELD(P, dropout_p), FIELD(P, pool), FIELD(P, tokens), OPTIONAL(P, lse_correction),         \
      OPTIONAL(P, sinks), OPTIONAL(P, key_lengths), OPTIONAL(P, page_table),                      \
      FIELD(P, pattern_keys)

ENTRY_POINT(attention_fwd, P, INPUTS, FIELD(P, o), OPTIONAL(P, lse))
ENTRY_POINT(attention_bwd, P, INPUTS, FIELD(P, o), FIELD(P, lse), FIELD(P, dout), OPTIONAL(P, dlse),
            FIELD(P, deterministic), OPTIONAL(P, dq), OPTIONAL(P, dk), OPTIONAL(P, dv),
            OPTIONAL(P, dmask), OPTIONAL(P, dsinks), OPTIONAL(P, delta), OPTIONAL(P, gate),
            FIELD(P, accumulate))

PyMethodDef attention_methods[] = {METHOD(attention_fwd), METHOD(attention_bwd), {0}};
