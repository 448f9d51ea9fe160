"""`attention` over ranks. Every rank draws the same whole problem."""

from itertools import product

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import thinops
from tests import integration
from tests.accuracy import compare
from tests.attention.helpers import cancellation_noise
from tests.helpers import offsets, qkv
from thinops.blocksparse import Layout
from thinops.reference.attention import attention as reference

SIDES = (
    {"causal": True},
    {},
    {"causal": True, "window": (5, 0)},
    {"window": (30, 0)},  # over several ranks
    {"window": (3, 1)},
    {"window": (20, 17)},
    {"window": (4, None)},
    {"window": (None, 2)},
)


def documents(tokens, rows):
    """Ones that cross ranks, end with a rank, are empty, and leave rows over."""
    return [rows - 3, 0, 3, 1, tokens - rows - 6] if tokens > rows else [rows - 7, 0, 1, 4]


def check(ranks, q, k, v, *, learned=None, noise=0.0, **options):
    """`learned` holds the options that get gradients."""
    learned = learned or {}

    def split(q, k, v, *values):
        given = options | dict(zip(learned, map(ranks.shared, values), strict=True))
        mask = given.get("mask")
        if mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
            given["mask"] = mask.chunk(ranks.count, -2)[ranks.rank]
        parts = map(ranks.own, (q, k, v))
        result = thinops.attention(*parts, **given, process_group=ranks.group)
        return tuple(map(ranks.whole, result)) if "return_lse" in options else ranks.whole(result)

    def whole(q, k, v, *values):
        return reference(q, k, v, **options, **dict(zip(learned, values, strict=True)))

    compare(split, whole, q, k, v, *learned.values(), noise=noise)


def masks_of_every_kind(ranks):
    rows = 13
    tokens = ranks.count * rows
    for sides, packed, loaded in product(SIDES, (False, True), (False, True)):
        shape = {"heads": 6, "kv_heads": 3 if loaded else 1, "batch": 1 if packed else 2}
        inputs = qkv(ranks.device, torch.float32, tokens, size=16, v_size=24, **shape)
        options, lengths = dict(sides), documents(tokens, rows)
        if packed:
            options["cu_seqlens"] = offsets(lengths, ranks.device)
        if loaded:
            slopes = ranks.random(len(lengths) if packed else 2, 6).abs() / 4
            options |= {"softcap": 3.0, "scale": 0.3, "alibi_slopes": slopes, "return_lse": True}
            options["learned"] = {"sinks": ranks.random(6)}
        check(ranks, *inputs, **options)


def half_precision(ranks):
    rows = 300 if ranks.device == "cuda" else 40
    tokens = ranks.count * rows
    packed = {"cu_seqlens": offsets(documents(tokens, rows), ranks.device, torch.int64)}
    for dtype, batch, options in (
        (torch.bfloat16, 2, {"causal": True}),
        (torch.float16, 1, {"causal": True, **packed}),
        (torch.bfloat16, 1, {"window": (50, 20), **packed}),
    ):
        inputs = qkv(ranks.device, dtype, tokens, heads=4, kv_heads=2, batch=batch)
        check(ranks, *inputs, **options)


def masks_and_layouts(ranks):
    tokens = ranks.count * 48
    inputs = qkv(ranks.device, torch.float32, tokens, size=8, heads=4, kv_heads=2, batch=2)
    slopes = ranks.random(4).abs() / 8
    for sides in {"causal": True}, {}, {"window": (21, 9)}, {"alibi_slopes": slopes}:
        check(ranks, *inputs, mask=ranks.random(2, 1, 1, tokens) > 0, **sides)
        check(ranks, *inputs, mask=ranks.random(tokens, tokens) > 0, **sides)
        check(ranks, *inputs, learned={"mask": ranks.random(4, tokens, tokens)}, **sides)
        layout = Layout(torch.rand(4, tokens // 16, tokens // 16) < 0.6, 16)
        check(ranks, *inputs, layout=layout, **sides)


def cross_attention(ranks):
    tq, tk = 5 * ranks.count, 9 * ranks.count
    inputs = qkv(ranks.device, torch.float32, tq, tk, size=8, kv_heads=2)
    pair = offsets([2, tq - 3], ranks.device), offsets([tk - 4, 4], ranks.device)
    check(ranks, *inputs, cu_seqlens=pair)
    check(ranks, *inputs, key_lengths=torch.tensor([tk - 7], device=ranks.device))


def tiny_parts(ranks):
    for rows, sides in product((0, 1, 2), ({"causal": True}, {"window": (1, 1)})):
        q, k, v = qkv(ranks.device, torch.float32, ranks.count * rows, batch=8)
        check(ranks, q, k, v, noise=cancellation_noise(q, v), **sides)


def dropout(ranks):
    """With one-hot values, o holds the weights that were kept, and dv their sums."""
    rows = 32
    tokens = ranks.count * rows
    q = torch.zeros(1, rows, 2, 8, device=ranks.device)
    v = torch.eye(tokens, device=ranks.device)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    o = thinops.attention(q, q, ranks.own(v), dropout_p=0.25, process_group=ranks.group)
    weights = ranks.whole(o)
    weights.sum().backward()
    kept = weights != 0
    torch.testing.assert_close(weights, kept / (0.75 * tokens))
    torch.testing.assert_close(v.grad[0, :, :, 0], weights[0].sum(0).T)
    assert abs(kept.float().mean() - 0.75) < 0.05
    assert len(kept.view(ranks.count, rows, 2, -1).transpose(1, 2).flatten(0, 1).unique(dim=0)) == (
        2 * ranks.count
    )


def with_the_rest_of_torch(ranks):
    def attend(*x):
        return thinops.attention(*x, causal=True, process_group=ranks.group)

    def step(function, needed=(True, True, True)):
        leaves = [x.detach().requires_grad_(n) for x, n in zip(inputs, needed, strict=True)]
        o = function(*leaves)
        o.sum().backward(retain_graph=True)
        o.square().sum().backward()
        return [o, *(x.grad for x in leaves)]

    inputs = list(map(ranks.own, qkv(ranks.device, torch.float32, 10 * ranks.count, kv_heads=2)))
    expected = step(attend)
    for function in (
        lambda *x: checkpoint(attend, *x, use_reentrant=False),
        torch.compile(attend, backend="aot_eager"),
    ):
        torch.testing.assert_close(step(function), expected)
    only_k = step(attend, (False, True, False))
    torch.testing.assert_close(only_k, [expected[0], None, expected[2], None])
    with torch.autocast(ranks.device, torch.bfloat16), torch.inference_mode():
        assert torch.equal(attend(*inputs), attend(*(x.bfloat16() for x in inputs)))
    integration.assert_no_second_derivative(attend, *inputs)


def refusals(ranks):
    """Every rank raises, so that the group stays usable."""
    q, k, v = qkv("cpu", torch.float32, 16, size=8, heads=4, kv_heads=2)
    tokens, one = 16 * ranks.count, torch.tensor([1])
    for changes, error, message in (
        ({"process_group": 2}, TypeError, "must be a ProcessGroup"),
        ({"page_table": one[None], "key_lengths": one}, NotImplementedError, "page_table"),
        ({"key_lengths": one}, NotImplementedError, "key_lengths cannot"),
        ({"q": q[:, :8]}, NotImplementedError, "the same tokens in q and k"),
        ({"cu_seqlens": (offsets([3], "cpu"), offsets([4], "cpu"))}, NotImplementedError, "one cu"),
        ({"cu_seqlens": offsets([tokens + 1], "cpu")}, ValueError, f"within the {tokens} tokens"),
        ({"cu_seqlens": offsets([9, -2], "cpu")}, ValueError, "cu_seqlens"),
        ({"v": v[:, 1:]}, ValueError, r"v must have shape \[1, 16, 2, any\]"),
        ({"q": q[:, :, :3]}, ValueError, "multiple of the heads of k"),
        ({"k": k.half()}, TypeError, "dtype"),
        ({"sinks": torch.zeros(5)}, ValueError, r"sinks must have shape \[4\]"),
        ({"alibi_slopes": torch.zeros(5)}, ValueError, "alibi_slopes must broadcast"),
        ({"mask": torch.zeros(tokens + 1)}, ValueError, "own TQ, whole TK"),
        ({"layout": Layout(torch.ones(9, 9), 16)}, ValueError, "cover the whole sequence"),
        ({"layout": Layout(torch.ones(1, 1), 128)}, ValueError, "divide each rank's length"),
    ):
        arguments = {"q": q, "k": k, "v": v, "causal": True, "process_group": ranks.group}
        with pytest.raises(error, match=message):
            thinops.attention(**arguments | changes)
    with pytest.raises(ValueError, match=r"same batch size and length, got \[\(1, 16\), \(1, 15\)"):
        thinops.attention(*(x[:, ranks.rank :] for x in (q, k, v)), process_group=ranks.group)


CASES = (
    masks_of_every_kind,
    half_precision,
    masks_and_layouts,
    cross_attention,
    tiny_parts,
    dropout,
    with_the_rest_of_torch,
)
