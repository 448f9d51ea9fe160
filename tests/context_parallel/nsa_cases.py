"""`parallel_nsa` and its layer over ranks. Every rank draws the same whole problem."""

from itertools import product

import pytest
import torch

import thinops
from tests.accuracy import compare
from tests.context_parallel.attention_cases import documents
from tests.context_parallel.helpers import total
from tests.helpers import offsets, qkv
from thinops.reference import nsa as reference

PER_TOKEN = ("block_indices", "block_counts")


def check(ranks, inputs, gates=(0, 1, 2), window_kv=False, pooled=None, **options):
    """`pooled` says whether each rank gives the "whole" entries or its "own"."""
    q, k, v = inputs
    options = {"block_size": 16, "block_counts": 4} | options
    extra = [ranks.random(*q.shape[:3], dtype=q.dtype).sigmoid() for _ in range(3)]
    extra += [ranks.random(*x.shape, dtype=q.dtype) for x in (k, v)]
    size, stride = options.get("compression", (options["block_size"], None))
    pooling = {"block_size": size, "stride": stride, "cu_seqlens": options.get("cu_seqlens")}
    extra += [ranks.random(*thinops.nsa.pool(x, **pooling).shape, dtype=q.dtype) for x in (k, v)]

    def call(function, x, **more):
        used = [x[3 + n] if n in gates else None for n in range(3)]
        more |= {"window_kv": x[6:8]} if window_kv else {}
        return function(*x[:3], *used, **options | more, pooled=x[8:] if pooled else None)

    def split(*x):
        parts = *map(ranks.own, x[:8]), *map(ranks.own if pooled == "own" else ranks.shared, x[8:])
        own = {n: ranks.own(options[n]) for n in PER_TOKEN if torch.is_tensor(options.get(n))}
        return ranks.whole(call(thinops.parallel_nsa, parts, process_group=ranks.group, **own))

    compare(split, lambda *x: call(reference.parallel_nsa, x), q, k, v, *extra)


def branches(ranks):
    """Neither blocks nor entries end with a rank."""
    rows = 150 // ranks.count
    tokens = ranks.count * rows
    for packed in False, True:
        shape = {"heads": 4, "kv_heads": 2, "batch": 1 if packed else 2}
        inputs = qkv(ranks.device, torch.float32, tokens, size=16, v_size=8, **shape)
        cu_seqlens = offsets(documents(tokens, rows), ranks.device) if packed else None
        indices = torch.randint(-1, 9, (*inputs[1].shape[:3], 3)).to(ranks.device)
        counts = torch.randint(6, inputs[1].shape[:3]).to(ranks.device)
        for options in (
            {"window_size": 45, "scale": 0.4},
            {"gates": (0,), "block_counts": counts},
            {"gates": (), "block_indices": indices},
            {"gates": (1, 2), "block_indices": indices, "block_counts": counts, "window_size": 7},
            {"compression": (8, 4), "window_size": 9, "window_kv": True},
            {"compression": (32, 8), "pooled": "whole"},
            {"compression": (2, 1), "pooled": "whole"},
            {"pooled": "whole"},
        ):
            check(ranks, inputs, cu_seqlens=cu_seqlens, **options)


def own_entries(ranks):
    inputs = qkv(ranks.device, torch.float32, ranks.count * 48, size=8, kv_heads=2, batch=2)
    check(ranks, inputs, pooled="own")


def half_precision(ranks):
    """The blocks are given, since rounding may change top-k's choice."""
    rows = 300 if ranks.device == "cuda" else 70
    tokens = ranks.count * rows
    packing = offsets(documents(tokens, rows), ranks.device)
    for dtype, batch, cu_seqlens in (torch.bfloat16, 2, None), (torch.float16, 1, packing):
        inputs = qkv(ranks.device, dtype, tokens, heads=8, kv_heads=2, batch=batch)
        indices = torch.rand(batch, tokens, 2, tokens // 64 + 1).argsort()[..., :3].to(ranks.device)
        options = {"block_size": 64, "window_size": 40, "cu_seqlens": cu_seqlens}
        check(ranks, inputs, block_indices=indices, **options)


def layer(ranks):
    rows = 130 // ranks.count
    tokens = ranks.count * rows
    paper = {"compression": (8, 4), "learned_compressor": True, "separate_kv": True}
    sizes = {"hidden_size": 16, "num_heads": 4, "num_kv_heads": 2, "head_dim": 8}
    for variant, kind in product(({}, paper | {"qk_norm": True}), ("plain", "packed", "padded")):
        module = thinops.nn.NativeSparseAttention(
            **sizes, block_size=16, block_counts=4, window_size=20, **variant
        ).to(ranks.device)
        x, dy = ranks.random(2, 1 if kind == "packed" else 2, tokens, 16)
        whole = own = {}
        if kind == "packed":
            whole = own = {"cu_seqlens": offsets(documents(tokens, rows), ranks.device)}
        if kind == "padded":
            whole = {"attention_mask": ranks.random(2, tokens) > -1}
            whole["attention_mask"][0, : rows + 2] = False
            own = {"attention_mask": ranks.own(whole["attention_mask"])}
        leaves = x.requires_grad_(), *module.parameters()
        expected = module(x, **whole)
        y = ranks.whole(module(ranks.own(x), **own, process_group=ranks.group))
        dx, *weights = torch.autograd.grad(y, leaves, dy)
        torch.testing.assert_close(
            (y, dx, *(total(gradient, ranks.group) for gradient in weights)),
            (expected, *torch.autograd.grad(expected, leaves, dy)),
            rtol=1e-4,
            atol=1e-5,
        )


def refusals(ranks):
    q, k, v = qkv("cpu", torch.float32, 20, size=8)
    indices = torch.zeros(1, 21, 1, 2, dtype=torch.int32)
    for changes, error, message in (
        ({"k": k[:, 1:], "v": v[:, 1:]}, NotImplementedError, "the same tokens in q and k"),
        ({"block_indices": indices}, ValueError, "block_indices must have shape"),
        ({"block_counts": indices[..., 0]}, ValueError, "block_counts must have shape"),
        ({"pooled": (k[:, :1], v[:, :1])}, ValueError, r"pooled\[0\] must have shape"),
        ({"cu_seqlens": offsets([99], "cpu")}, ValueError, "cu_seqlens must stay within"),
    ):
        arguments = {"q": q, "k": k, "v": v, "g_cmp": q[..., 0], "block_size": 16}
        with pytest.raises(error, match=message):
            thinops.parallel_nsa(**arguments | changes, process_group=ranks.group)
    module = thinops.nn.NativeSparseAttention(hidden_size=8, num_heads=1, num_kv_heads=1)
    with pytest.raises(NotImplementedError, match="cache cannot be combined"):
        module(q[:, :, 0], cache=module.Cache(), process_group=ranks.group)


CASES = (branches, own_entries, half_precision, layer)
