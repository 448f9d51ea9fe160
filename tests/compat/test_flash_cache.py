"""flash-attn's calls on KV caches, against each sequence attended alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.attention.helpers import assert_close, paged, qkv
from tests.helpers import offsets
from thinops.compat.adapters import flash_attn_3
from thinops.compat.adapters.flash_attn_attention import flash_attn_varlen_func
from thinops.compat.adapters.flash_attn_cache import flash_attn_with_kvcache
from thinops.compat.adapters.flash_attn_passes import _flash_attn_varlen_forward
from thinops.reference import attention as reference

F16 = torch.float16
ONE_PATH_PER_DEVICE = pytest.mark.parametrize("path", ["cpu", "sm90"], indirect=True)


def turned(x, positions, angles, interleaved):
    """[T, H, D], with the pairs of channels as complex numbers."""
    half = angles.shape[1]
    first = torch.arange(half) * 2 if interleaved else torch.arange(half)
    second = first + (1 if interleaved else half)
    y = x.double().clone()
    z = torch.complex(y[..., first], y[..., second]) * (1j * angles[positions, None]).exp()
    y[..., first], y[..., second] = z.real, z.imag
    return y.to(x.dtype)


def alone(q, k, v, **options):
    o, lse = reference.attention(*(x[None].double() for x in (q, k, v)), return_lse=True, **options)
    return o[0].to(q.dtype), lse[0].T.float()


@ONE_PATH_PER_DEVICE
@settings(max_examples=30)
@given(
    place=st.sampled_from(["rows", "indices", "leftpad", "indices and leftpad", "pages"]),
    capacity=st.sampled_from([48, 50]),
    new=st.sampled_from([0, 1, 3]),
    rotary=st.sampled_from([None, "interleaved", "halves"]),
    window=st.sampled_from([(-1, -1), (-1, 0), (9, 2)]),
    with_alibi=st.booleans(),
)
def test_with_kvcache(device, place, capacity, new, rotary, window, with_alibi):
    ends, pads = [30, 8, 41], [5, 8, 0] if "leftpad" in place else [0] * 3
    rows = [3, 0, 2] if "indices" in place else [0, 1, 2]
    q, k, v = qkv(device, F16, max(new, 1), new, size=32, heads=4, kv_heads=2, batch=3)
    _, *history = qkv(device, F16, 1, capacity, size=32, kv_heads=2, batch=3)
    angles = torch.rand(capacity, 8, dtype=torch.float64).to(device) * 6
    slopes = torch.rand(3, 4).to(device) if with_alibi else None

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    options = {"cache_seqlens": integers(ends), "alibi_slopes": slopes, "softcap": 3.0}
    options |= {"causal": True} if window == (-1, 0) else {"window_size": window}
    if place == "pages":
        *caches, table = paged(*history, [end + new for end in ends], 16)
        options["block_table"] = table["page_table"]
    else:
        caches = q.new_full((2, 4, capacity, 2, 32), torch.nan)
        for b, (row, start, end) in enumerate(zip(rows, pads, ends, strict=True)):
            caches[:, row, start:end] = torch.stack([x[b, start:end] for x in history])
        options["cache_batch_idx"] = integers(rows) if "indices" in place else None
        options["cache_leftpad"] = integers(pads) if "leftpad" in place else None
    if new:
        options |= {"k": k, "v": v}
    if rotary := new and rotary:
        options |= {"rotary_cos": angles.cos().float(), "rotary_sin": angles.sin().float()}
        options["rotary_interleaved"] = rotary == "interleaved"
    o, lse = flash_attn_with_kvcache(q, *caches, return_softmax_lse=True, **options)

    assert options["cache_seqlens"].tolist() == ends
    for b, (start, end) in enumerate(zip(pads, ends, strict=True)):
        queries, keys, positions = q[b], k[b], torch.arange(end, end + new)
        if rotary:
            keys = turned(keys, positions, angles, rotary == "interleaved")
            positions = positions.clamp(max=end) if window == (-1, -1) else positions
            queries = turned(queries, positions, angles, rotary == "interleaved")
        expected = [
            torch.cat([x[b, start:end], y]) for x, y in zip(history, (keys, v[b]), strict=True)
        ]
        entries = (
            options["block_table"][b, : -(-(end + new) // 16)] if place == "pages" else [rows[b]]
        )
        assert_close([x[entries].flatten(0, 1)[start : end + new] for x in caches], expected)
        sides = tuple(None if side < 0 else side for side in window)
        alibi = slopes[b] if with_alibi else None
        exact_o, exact_lse = alone(
            queries, *expected, window=sides, softcap=3.0, alibi_slopes=alibi
        )
        assert_close([o[b]], [exact_o])
        torch.testing.assert_close(lse[b], exact_lse, rtol=0, atol=2e-3)


@pytest.mark.parametrize(("cache_seqlens", "keys"), [(None, 40), (7, 7)])
def test_one_length_for_all(device, cache_seqlens, keys):
    q, k, v = qkv(device, F16, 2, 40, batch=2)
    o = flash_attn_with_kvcache(q.requires_grad_(), k, v, cache_seqlens=cache_seqlens, causal=True)
    assert not o.requires_grad
    assert_close([o[1]], alone(q[1].detach(), k[1, :keys], v[1, :keys], causal=True)[:1])


@pytest.mark.parametrize("lengths", [[-1, 17, -1], [-1, -1, -1]], ids=str)
def test_the_padding_of_a_batch_writes_nothing(device, lengths):
    """transformers gives its unused rows a length of -1 and no pages."""
    q, k, v = qkv(device, F16, 1, batch=3)
    caches = torch.randn(2, 4, 16, 1, 64).to(device, F16)
    expected, lengths = caches.clone(), torch.tensor(lengths, device=device)
    table = torch.tensor([2, 1], device=device).where(lengths[:, None] >= 0, -1)
    if lengths[1] >= 0:
        expected[:, 1, 1] = torch.stack([k[1, 0], v[1, 0]])
    o = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, block_table=table)
    assert torch.equal(caches, expected) and not o[::2].any()


@pytest.mark.parametrize("page", [None, 16])
def test_flash_attention_3_takes_packed_steps(device, page):
    counts, ends = [5, 0, 1], [20, 3, 31]
    q, k, v = (x[0] for x in qkv(device, F16, 8, size=32))
    _, *history = qkv(device, F16, 1, 32, size=32, batch=3)
    *caches, table = (
        paged(*history, [32] * 3, page) if page else (*(x.clone() for x in history), {})
    )
    angles, cu = torch.rand(40, 16, dtype=torch.float64).to(device) * 6, offsets(counts, device)
    lengths = torch.tensor(ends, device=device)
    o, lse = flash_attn_3.flash_attn_with_kvcache(
        q, *caches, k, v, None, angles.cos().float(), angles.sin().float(), lengths,
        page_table=table.get("page_table"), cu_seqlens_q=cu, cu_seqlens_k_new=cu,
        rotary_seqlens=lengths + 2, causal=True, return_softmax_lse=True,
    )  # fmt: skip
    assert not o[6:].any()
    for b, rows in ((0, slice(0, 5)), (2, slice(5, 6))):
        positions = torch.arange(counts[b]) + ends[b] + 2
        queries, keys = (turned(x[rows], positions, angles, True) for x in (q, k))
        whole = [
            torch.cat([x[b, : ends[b]], y]) for x, y in zip(history, (keys, v[rows]), strict=True)
        ]
        exact_o, exact_lse = alone(queries, *whole, causal=True)
        assert_close([o[rows]], [exact_o])
        torch.testing.assert_close(lse[:, rows], exact_lse, rtol=0, atol=2e-3)


def test_varlen_with_a_block_table_or_a_part_of_each_sequences_keys(device):
    q, (_, k, v) = qkv(device, F16, 9)[0][0], qkv(device, F16, 1, 40, batch=2)
    cu_q, starts, ends = offsets([7, 2], device), [3, 17], [33, 20]

    def expected(starts):
        spans = zip(range(2), q.split([7, 2]), starts, ends, strict=True)
        return torch.cat([alone(x, k[b, i:j], v[b, i:j], causal=True)[0] for b, x, i, j in spans])

    *pages, options = paged(k, v, ends, 16)
    table, cu_k = options["page_table"], offsets(ends, device)
    o = flash_attn_varlen_func(q, *pages, cu_q, cu_k, 7, 33, causal=True, block_table=table)
    assert_close([o], [expected([0, 0])])
    packed = q, k.flatten(0, 1), v.flatten(0, 1), cu_q, offsets([40, 40], device), 7, 40
    part = {"leftpad_k": cu_q.new_tensor(starts), "seqused_k": cu_q.new_tensor(ends)}
    assert_close(
        _flash_attn_varlen_forward(*packed, 0.0, None, True, **part)[:1], [expected(starts)]
    )
    o = flash_attn_3.flash_attn_varlen_func(*packed, None, part["seqused_k"], causal=True)
    assert_close([o], [expected([0, 0])])


NEW, TABLE = torch.zeros(2, 1, 1, 8), torch.zeros(2, 1, dtype=torch.int32)
STEP = {"k": NEW, "v": NEW, "cache_seqlens": 3}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (STEP | {"v": None}, ValueError, "k and v must be given together"),
        (STEP | {"cache_seqlens": None}, ValueError, "with cache_seqlens"),
        (STEP | {"cache_seqlens": 16}, ValueError, "must be from 0 to 16, got 17"),
        (STEP | {"k": NEW[:1]}, ValueError, r"k must have shape \(2, 1, 1, 8\)"),
        (STEP | {"v": NEW.half()}, TypeError, "v must have its cache's dtype"),
        (STEP | {"rotary_cos": NEW[0, 0]}, ValueError, "rotary_cos and rotary_sin must be given"),
        ({"cache_seqlens": TABLE[0]}, ValueError, "cache_seqlens must have 2 entries"),
        ({"block_table": TABLE, "cache_leftpad": TABLE[:, 0]}, ValueError, "cannot be combined"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(NEW, *torch.zeros(2, 2, 16, 1, 8), **options)


@pytest.mark.gpu
def test_a_graph_of_one_step_decodes_a_sequence():
    q, k, v = qkv("cuda", F16, 6, batch=2)
    caches, step = q.new_zeros(2, 2, 32, 1, 64), [x[:, :1].clone() for x in (q, k, v)]
    lengths = torch.zeros(2, dtype=torch.int32, device="cuda")
    arguments = step[0], *caches, *step[1:], *torch.eye(2, device="cuda")[:, :1, None], lengths
    flash_attn_with_kvcache(*arguments)  # its tables hold one position, which does not turn
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = flash_attn_with_kvcache(*arguments)
    expected = reference.attention(q.double(), k.double(), v.double(), causal=True).half()
    for t in range(6):
        for held, x in zip(step, (q, k, v), strict=True):
            held.copy_(x[:, t, None])
        graph.replay()
        lengths += 1
        assert_close([o], [expected[:, t, None]])
