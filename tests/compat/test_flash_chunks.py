"""FlashAttention-3's `attention_chunk`, `seqused_q` and `qv`, against masked sequences."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.accuracy import compare
from tests.attention.helpers import assert_close, paged, qkv
from tests.helpers import offsets
from thinops.compat.adapters import flash_attn_3
from thinops.reference import attention as reference

pytestmark = pytest.mark.parametrize("path", ["cpu", "sm90"], indirect=True)

F16 = torch.float16
CHUNKS = st.sampled_from([0, 1, 7, 16, 32, 100])
WINDOWS = st.sampled_from([(-1, -1), (-1, 0), (5, 2)])


def alone(q, k, v, qv, chunk, window):
    """For [T, heads, D] tensors."""
    keys = torch.arange(len(k), device=q.device)
    positions = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    logits = torch.einsum("qhd,kd->hqk", qv, v[:, 0]) if qv is not None else q.new_zeros(())
    scale = (q.shape[2] + (0 if qv is None else v.shape[2])) ** -0.5
    shared = keys // (chunk or 1000) == (positions // chunk if chunk else positions * 0)
    mask = (scale * logits).where(shared, -torch.inf).expand(1, q.shape[1], -1, -1)
    window = tuple(None if side < 0 else side for side in window)
    return reference.attention(q[None], k[None], v[None], mask=mask, window=window, scale=scale)[0]


@pytest.mark.parametrize(("rows", "keys", "chunk"), [(40, 40, 16), (9, 41, 7), (30, 11, 4)])
def test_batches(device, rows, keys, chunk):
    def ours(q, k, v, qv):
        return flash_attn_3.flash_attn_func(q, k, v, causal=True, qv=qv, attention_chunk=chunk)

    def expected(*batches):
        return torch.stack([alone(*x, chunk, (-1, 0)) for x in zip(*batches, strict=True)])

    q, k, v = qkv(device, F16, rows, keys, size=16, heads=2, kv_heads=1, batch=2)
    compare(ours, expected, q, k, v, torch.randn_like(q))


@given(
    sizes=st.lists(st.tuples(*[st.integers(0, 40)] * 4), min_size=1, max_size=3),
    used=st.sampled_from(["", "q", "k", "qk"]),
    chunk=CHUNKS,
    window=WINDOWS,
)
def test_packed(device, sizes, used, chunk, window):
    rows, keys, used_q, used_k = zip(*sizes, strict=True)
    used_q = list(map(min, rows, used_q)) if "q" in used else rows
    used_k = list(map(min, keys, used_k)) if "k" in used else keys
    q, k, v = (
        x[0] for x in qkv(device, F16, sum(rows), sum(keys), size=16, heads=2, kv_heads=1, batch=1)
    )
    lengths = {"seqused_q": used_q, "seqused_k": used_k}
    o = flash_attn_3.flash_attn_varlen_func(
        q, k, v, offsets(rows, device), offsets(keys, device), 40, 40,
        window_size=window, attention_chunk=chunk,
        **{name: torch.tensor(n, device=device) for name, n in lengths.items() if name[-1] in used},
    )  # fmt: skip
    expected = torch.zeros_like(o)
    starts = (itertools.accumulate(x, initial=0) for x in (rows, keys))
    for i, j, m, n in zip(*starts, used_q, used_k, strict=False):
        if m and n:
            parts = q[i : i + m], k[j : j + n], v[j : j + n]
            expected[i : i + m] = alone(*(x.double() for x in parts), None, chunk, window)
    assert_close([o], [expected])


@given(
    place=st.sampled_from(["rows", "indices", "leftpad", "pages"]),
    chunk=CHUNKS,
    window=WINDOWS,
    with_qv=st.booleans(),
)
def test_caches(device, place, chunk, window, with_qv):
    ends, pads = [34, 9, 48], [5, 7, 0] if place == "leftpad" else [0] * 3
    q, k, v = qkv(device, F16, 3, 48, size=16, heads=2, kv_heads=1, batch=3)
    qv = torch.randn_like(q) if with_qv else None
    caches, options = (k, v), {"cache_seqlens": torch.tensor(ends, device=device)}
    if place == "pages":
        *caches, table = paged(k, v, ends, 16)
        options["page_table"] = table["page_table"]
    elif place == "indices":
        caches, options["cache_batch_idx"] = (
            (k.flip(0), v.flip(0)),
            torch.arange(3).flip(0).to(device),
        )
    elif place == "leftpad":
        options["cache_leftpad"] = torch.tensor(pads, device=device)
    o, lse = flash_attn_3.flash_attn_with_kvcache(
        q, *caches, qv=qv, window_size=window, attention_chunk=chunk, return_softmax_lse=True,
        **options,
    )  # fmt: skip
    assert lse.shape == (3, 2, 3)
    for b, (start, end) in enumerate(zip(pads, ends, strict=True)):
        parts = (x.double() for x in (q[b], k[b, start:end], v[b, start:end]))
        expected = alone(*parts, qv[b].double() if with_qv else None, chunk, window)
        assert_close([o[b]], [expected.to(F16)])


def test_bad_arguments(device):
    q, k, v = qkv(device, F16, 5, 20, size=16, batch=2)
    for options, message in [
        ({"attention_chunk": -1}, "attention_chunk must be at least 0"),
        ({"qv": q[:1]}, "qv must be like q"),
        ({"qv": q[..., :8]}, "qv must have v's head size"),
    ]:
        with pytest.raises(ValueError, match=message):
            flash_attn_3.flash_attn_func(q, k, v, **options)
    with pytest.raises(ValueError, match="must have q's batch"):
        flash_attn_3.flash_attn_func(q, k[:1], v[:1], attention_chunk=4)
    cu = offsets([5], device)
    with pytest.raises(ValueError, match="seqused_q must have 1 entries"):
        flash_attn_3.flash_attn_varlen_func(q[0], k[0], v[0], cu, cu, 5, 5, seqused_q=cu)
