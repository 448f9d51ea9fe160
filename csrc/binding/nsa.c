#include "nsa/nsa.h"

#include "binding/binding.h"
#include "nsa/decode.h"
#include "nsa/index_loss.h"
#include "nsa/topk.h"

#define SELECT_INPUTS                                                     \
  FIELD(SelectParams, q), FIELD(SelectParams, k), FIELD(SelectParams, v), \
      NAMED_FIELD(SelectParams, branches[0].gate, "g_slc", true),         \
      NAMED_FIELD(SelectParams, branches[1].gate, "g_cmp", true),         \
      NAMED_FIELD(SelectParams, branches[2].gate, "g_swa", true),         \
      NAMED_FIELD(SelectParams, branches[1].o, "o_cmp", true),            \
      NAMED_FIELD(SelectParams, branches[2].o, "o_swa", true),            \
      LABELLED(SelectParams, indices, "block_indices", false),            \
      LABELLED(SelectParams, counts, "block_counts", true),               \
      LABELLED(SelectParams, cu_q, "cu_seqlens", true),                   \
      LABELLED(SelectParams, cu_k, "the keys' cu_seqlens", true),         \
      LABELLED(SelectParams, block, "block_size", false), FIELD(SelectParams, scale)

ENTRY_POINT(nsa_select_fwd, SelectParams, SELECT_INPUTS, FIELD(SelectParams, out),
            NAMED_FIELD(SelectParams, branches[0].o, "o_slc", true), FIELD(SelectParams, lse))

#define DENSE_FIELD(member, name) NAMED_FIELD(SelectBwdParams, member, name, true)
#define DENSE_BRANCH(b, suffix)                                             \
  DENSE_FIELD(dense[b].k, "k" suffix), DENSE_FIELD(dense[b].v, "v" suffix), \
      DENSE_FIELD(dense[b].lse, "lse" suffix),                              \
      DENSE_FIELD(dense[b].correction, "correction" suffix),                \
      DENSE_FIELD(dense[b].dk, "dk" suffix), DENSE_FIELD(dense[b].dv, "dv" suffix)

_Static_assert(offsetof(SelectBwdParams, selection) == 0, "the fields of SelectParams serve both");

QUESTION(nsa_select_bwd, SelectBwdParams, took_branches, SELECT_INPUTS,
         DENSE_BRANCH(DENSE_COMPRESSION, "_cmp"), DENSE_BRANCH(DENSE_WINDOW, "_swa"),
         OPTIONAL(SelectBwdParams, cu_cmp), FIELD(SelectBwdParams, size),
         FIELD(SelectBwdParams, stride), FIELD(SelectBwdParams, window),
         NAMED_FIELD(SelectParams, branches[0].o, "o_slc", false), FIELD(SelectParams, lse),
         FIELD(SelectParams, dout), NAMED_FIELD(SelectParams, branches[0].dlse, "dlse", true),
         FIELD(SelectParams, deterministic), OPTIONAL(SelectParams, dq), OPTIONAL(SelectParams, dk),
         OPTIONAL(SelectParams, dv), NAMED_FIELD(SelectParams, branches[0].d_gate, "dg_slc", true),
         NAMED_FIELD(SelectParams, branches[1].d_gate, "dg_cmp", true),
         NAMED_FIELD(SelectParams, branches[2].d_gate, "dg_swa", true),
         NAMED_FIELD(SelectParams, branches[1].d_o, "do_cmp", true),
         NAMED_FIELD(SelectParams, branches[1].delta, "delta_cmp", true),
         NAMED_FIELD(SelectParams, branches[2].d_o, "do_swa", true),
         NAMED_FIELD(SelectParams, branches[2].delta, "delta_swa", true))

#define ATTENTION(member, label, optional) \
  ANY_FIELD(IndexLossParams, attention.member, #member, label, optional)
#define INDEXER(member, name, optional) NAMED_FIELD(IndexLossParams, indexer.member, name, optional)

ENTRY_POINT(nsa_index_loss, IndexLossParams, ATTENTION(q, "q", false), ATTENTION(k, "k", false),
            ATTENTION(indices, "block_indices", true), ATTENTION(cu_q, "cu_seqlens", true),
            ATTENTION(cu_k, "the keys' cu_seqlens", true), ATTENTION(block, "block_size", false),
            ATTENTION(scale, "scale", false), ATTENTION(deterministic, "deterministic", false),
            INDEXER(q, "q_index", false), INDEXER(k, "k_index", false),
            INDEXER(scale, "index_scale", false), INDEXER(target_lse, "lse", false),
            INDEXER(lse, "index_lse", true), INDEXER(divergence, "divergence", false),
            INDEXER(dq, "dq", true), INDEXER(dk, "dk", true))

ENTRY_POINT(nsa_pool_offsets, OffsetParams, LABELLED(OffsetParams, cu_k, "cu_seqlens", false),
            FIELD(OffsetParams, tokens), LABELLED(OffsetParams, block, "block_size", false),
            FIELD(OffsetParams, stride), FIELD(OffsetParams, cu_cmp))

ENTRY_POINT(nsa_pool, PoolParams, LABELLED(PoolParams, tokens, "x", false),
            FIELD(PoolParams, pooled), LABELLED(PoolParams, cu_k, "cu_seqlens", true),
            LABELLED(PoolParams, cu_cmp, "the pooled offsets", true),
            LABELLED(PoolParams, block, "block_size", false), FIELD(PoolParams, stride),
            FIELD(PoolParams, backward))

ENTRY_POINT(nsa_topk, TopkParams, FIELD(TopkParams, q), FIELD(TopkParams, k),
            FIELD(TopkParams, lse), LABELLED(TopkParams, cu_q, "cu_seqlens", true),
            LABELLED(TopkParams, cu_k, "the keys' cu_seqlens", true),
            LABELLED(TopkParams, cu_cmp, "the pooled offsets", true), FIELD(TopkParams, tokens),
            LABELLED(TopkParams, block, "block_size", false), FIELD(TopkParams, size),
            FIELD(TopkParams, stride), FIELD(TopkParams, scale), FIELD(TopkParams, indices))

ENTRY_POINT(nsa_index_topk, TopkParams, LABELLED(TopkParams, q, "q_index", false),
            LABELLED(TopkParams, k, "k_index", false),
            LABELLED(TopkParams, cu_q, "cu_seqlens", true),
            LABELLED(TopkParams, cu_k, "the keys' cu_seqlens", true),
            LABELLED(TopkParams, block, "block_size", false), FIELD(TopkParams, scale),
            FIELD(TopkParams, indices))

#define SELECTING(member, label, optional) \
  ANY_FIELD(DecodeParams, selection.member, #member, label, optional)
#define DECODING(member, name, optional) NAMED_FIELD(DecodeParams, member, name, optional)

QUESTION(nsa_decode, DecodeParams, served, SELECTING(q, "q", false), SELECTING(k, "k", false),
         SELECTING(v, "v", false), DECODING(selection.branches[SELECTION].gate, "g_slc", true),
         DECODING(selection.branches[COMPRESSION].gate, "g_cmp", true),
         DECODING(selection.branches[WINDOW].gate, "g_swa", true),
         DECODING(k[COMPRESSION], "k_cmp", true), DECODING(v[COMPRESSION], "v_cmp", true),
         DECODING(k[WINDOW], "k_swa", true), DECODING(v[WINDOW], "v_swa", true),
         SELECTING(indices, "block_indices", false), SELECTING(counts, "block_counts", true),
         SELECTING(cu_q, "cu_seqlens", true), SELECTING(cu_k, "the keys' cu_seqlens", true),
         ANY_FIELD(DecodeParams, topk.cu_cmp, "cu_cmp", "the pooled offsets", true),
         SELECTING(block, "block_size", false), DECODING(topk.size, "size", false),
         DECODING(topk.stride, "stride", false), SELECTING(scale, "scale", false),
         FIELD(DecodeParams, window), FIELD(DecodeParams, chooses), SELECTING(out, "out", false))

PyMethodDef nsa_methods[] = {
    METHOD(nsa_select_fwd), METHOD(nsa_select_bwd), METHOD(nsa_pool_offsets),
    METHOD(nsa_pool),       METHOD(nsa_topk),       METHOD(nsa_index_topk),
    METHOD(nsa_index_loss), METHOD(nsa_decode),     {0}};
