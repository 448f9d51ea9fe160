"""Seeded random combinations of lengths, head sizes, masks and strides."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import STRIDINGS, restride
from tests.attention.helpers import (
    additive,
    cached,
    check,
    offsets,
    paged,
    qkv,
    random_layout,
    sinks_for,
)

LENGTHS = st.one_of(st.integers(8, 280), st.sampled_from([63, 64, 65, 127, 128, 129, 256, 257]))
SIZES = st.one_of(st.integers(1, 34).map(lambda n: 8 * n), st.integers(4, 300))
STRIDES = st.sampled_from(STRIDINGS)
SIDES = st.one_of(st.none(), st.integers(4, 200))
OPTIONS = st.fixed_dictionaries(
    {"causal": st.booleans(), "return_lse": st.booleans()},
    optional={
        "window": st.tuples(SIDES, SIDES),
        "scale": st.sampled_from([0.03, -0.1]),
        "softcap": st.sampled_from([1.0, 30.0]),
    },
)


def draw_inputs(draw, device, tq, tk, batch, groups=((1, 1), (2, 1), (2, 2), (3, 1))):
    torch.manual_seed(draw(st.integers(0, 2**32)))
    dtype = draw(st.sampled_from([torch.float16, torch.bfloat16] * 2 + [torch.float32]))
    heads, kv_heads = draw(st.sampled_from(groups))
    sizes = {"size": draw(SIZES), "v_size": draw(st.one_of(st.none(), SIZES))}
    inputs = qkv(device, dtype, tq, tk, heads=heads, kv_heads=kv_heads, batch=batch, **sizes)
    return [restride(x, draw(STRIDES)) for x in inputs]


def draw_mask(draw, q, tk):
    kind = draw(st.sampled_from(["none", "bool", "additive", "learned"]))
    if kind == "none":
        return {}
    full = (q.shape[0], q.shape[2], q.shape[1])
    shape = [*(draw(st.sampled_from([size, 1])) for size in full), tk]
    allowed = torch.rand(shape) < draw(st.sampled_from([0.5, 0.99, 1.0]))
    allowed[..., : draw(st.integers(0, tk // 2))] = False
    mask = allowed if kind == "bool" else additive(allowed, q.dtype)
    if kind == "learned":
        mask += torch.randn(shape)
    mask = restride(mask.to(q.device), draw(STRIDES))
    return {"learned_mask" if kind == "learned" else "mask": mask}


@given(data=st.data(), tq=LENGTHS, tk=LENGTHS, batch=st.integers(1, 2), options=OPTIONS)
def test_batches(device, data, tq, tk, batch, options):
    q, k, v = draw_inputs(data.draw, device, tq, tk, batch)
    block = data.draw(st.sampled_from([None, None, 16, 32, 64, 128]))
    layout = block and random_layout(q.shape[2], tq, tk, block, density=0.7)
    check(q, k, v, layout=layout, **draw_mask(data.draw, q, tk), **options)


@settings(max_examples=15)
@given(
    data=st.data(),
    first=st.tuples(LENGTHS, LENGTHS),
    others=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 70)), max_size=4),
    spare=st.integers(0, 70),
    options=OPTIONS,
)
def test_packed_sequences(device, data, first, others, spare, options):
    q_lengths, k_lengths = zip(*data.draw(st.permutations([first, *others])), strict=True)
    inputs = draw_inputs(data.draw, device, sum(q_lengths) + spare, sum(k_lengths) + spare, 1)
    pair = offsets(q_lengths, device), offsets(k_lengths, device)
    mask = draw_mask(data.draw, inputs[0], inputs[1].shape[1])
    check(*inputs, cu_seqlens=pair, **mask, **options)


@settings(max_examples=20)
@given(
    data=st.data(),
    tq=st.integers(1, 20),
    first=st.integers(8, 500),
    others=st.lists(st.integers(0, 200), max_size=2),
    spare=st.integers(0, 200),
    page=st.sampled_from([None, None, 16, 32, 80, 128]),
    with_sinks=st.booleans(),
    options=OPTIONS,
)
def test_caches(device, data, tq, first, others, spare, page, with_sinks, options):
    lengths = data.draw(st.permutations([first, *others]))
    groups = (8, 1), (8, 2), (9, 3)
    q, k, v = draw_inputs(data.draw, device, tq, max(lengths) + spare, len(lengths), groups)
    k, v, cache = paged(k, v, lengths, page) if page else cached(k, v, lengths)
    keys = k.shape[1] * (cache["page_table"].shape[1] if page else 1)
    k, v, *indices = (restride(x, data.draw(STRIDES)) for x in (k, v, *cache.values()))
    options = options | dict(zip(cache, indices, strict=True)) | draw_mask(data.draw, q, keys)
    check(q, k, v, sinks=sinks_for(q, first) if with_sinks else None, **options)
