#include "conv/conv.h"

#include "binding/binding.h"

#define INPUT(Params, member, optional) NAMED_FIELD(Params, in.member, #member, optional)
#define INPUTS(Params)                                                              \
  INPUT(Params, x, false), INPUT(Params, weight, false), INPUT(Params, bias, true), \
      INPUT(Params, initial_state, true), INPUT(Params, cu_seqlens, true),          \
      INPUT(Params, seq_idx, true), INPUT(Params, state_length, false), INPUT(Params, silu, false)

ENTRY_POINT(conv_forward, ConvForward, INPUTS(ConvForward), OPTIONAL(ConvForward, residual),
            FIELD(ConvForward, y), OPTIONAL(ConvForward, final_state))

ENTRY_POINT(conv_final_state, ConvForward, INPUT(ConvForward, x, false),
            INPUT(ConvForward, cu_seqlens, false), FIELD(ConvForward, final_state))

ENTRY_POINT(conv_backward, ConvBackward, INPUTS(ConvBackward), FIELD(ConvBackward, dy),
            OPTIONAL(ConvBackward, dfinal), OPTIONAL(ConvBackward, dx),
            OPTIONAL(ConvBackward, dweight), OPTIONAL(ConvBackward, dbias),
            OPTIONAL(ConvBackward, dinitial), OPTIONAL(ConvBackward, dresidual))

ENTRY_POINT(conv_update, ConvUpdate, FIELD(ConvUpdate, x), FIELD(ConvUpdate, state),
            FIELD(ConvUpdate, weight), OPTIONAL(ConvUpdate, bias), OPTIONAL(ConvUpdate, residual),
            OPTIONAL(ConvUpdate, positions), OPTIONAL(ConvUpdate, state_indices),
            FIELD(ConvUpdate, silu), FIELD(ConvUpdate, y))

ENTRY_POINT(conv_check_split, ConvSplit, FIELD(ConvSplit, lengths), FIELD(ConvSplit, cu_seqlens),
            FIELD(ConvSplit, batch))

PyMethodDef conv_methods[] = {METHOD(conv_forward), METHOD(conv_final_state), METHOD(conv_backward),
                              METHOD(conv_update),  METHOD(conv_check_split), {0}};
