#include "binding/binding.h"

#include "blocksparse/softmax.h"

#define MEMBER(member) FIELD(SoftmaxParams, member)
#define TENSOR(member, name, optional) NAMED_FIELD(SoftmaxParams, member, name, optional)
#define LAYOUT_AND_PLAN \
  LAYOUT_SIZES(SoftmaxParams), MEMBER(rows), MEMBER(columns), MEMBER(warps), MEMBER(longest)

ENTRY_POINT(blocksparse_softmax_fwd, SoftmaxParams, TENSOR(in, "a", false),
            TENSOR(relative, "rel_logits", true), TENSOR(out, "y", false), MEMBER(scale),
            MEMBER(causal), LAYOUT_AND_PLAN)

ENTRY_POINT(blocksparse_softmax_bwd, SoftmaxParams, TENSOR(in, "dy", false), MEMBER(y),
            TENSOR(out, "da", true), TENSOR(relative, "drel_logits", true), MEMBER(scale),
            LAYOUT_AND_PLAN)

PyMethodDef blocksparse_methods[] = {
    METHOD(blocksparse_softmax_fwd), METHOD(blocksparse_softmax_bwd), {0}};
