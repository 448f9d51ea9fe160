"""Static and paged KV caches. Whatever no sequence owns holds NaN."""

import pytest
import torch

import thinops
from tests.attention.helpers import (
    HEAD_SIZES,
    assert_close,
    cached,
    check,
    offsets,
    paged,
    qkv,
    random_layout,
    sinks_for,
)

BF16 = torch.bfloat16
MODEL_HEADS = [(64, 64), (128, 128), (192, 128), (256, 256), (576, 512)]
PAGES = pytest.mark.parametrize("page", [None, 16, 48, 256], ids=lambda n: f"page {n}")


def cache_of(k, v, lengths, page):
    return paged(k, v, lengths, page) if page else cached(k, v, lengths)


@PAGES
@pytest.mark.parametrize(("size", "v_size"), MODEL_HEADS)
def test_head_sizes(device, deterministic, page, size, v_size):
    q, k, v = qkv(device, BF16, 3, 300, size=size, v_size=v_size, heads=4, batch=3)
    k, v, options = cache_of(k, v, [277, 0, 48], page)
    check(q, k, v, causal=True, return_lse=True, **options)


@pytest.mark.parametrize(("size", "page"), [(64, 16), (128, 16), (128, 32), (256, 16)])
def test_a_prefill_on_small_pages(device, size, page):
    """Several warps share the loads, for more steps than the ring has stages."""
    q, k, v = qkv(device, BF16, 200, 700, size=size, heads=2, kv_heads=1, batch=2)
    k, v, options = paged(k, v, [700, 333], page)
    check(q, k, v, causal=True, window=(530, 0), **options)


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("size", [20, 64])
def test_dtypes_and_lengths_at_the_edges_of_tiles(device, dtype, page, size):
    lengths = [1, 15, 16, 63, 64, 65, 128, 129, 144]
    q, k, v = qkv(device, dtype, 2, 144, size=size, batch=len(lengths))
    k, v, options = cache_of(k, v, lengths, page)
    check(q, k, v, return_lse=True, **options)


@PAGES
@pytest.mark.parametrize("window", [(None, 0), (70, 0), (20, 30)], ids=str)
def test_chunked_prefill(device, page, window):
    q, k, v = qkv(device, BF16, 140, 330, size=128, heads=2, batch=2)
    k, v, options = cache_of(k, v, [301, 90], page)
    check(q, k, v, window=window, return_lse=True, **options)


def heads_first(k, v):
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)]


def interleaved(axis):
    return lambda k, v: torch.stack([k, v], axis).unbind(axis)


def sliced(k, v):
    """The first rows of a longer cache."""
    return [torch.cat([x, torch.full_like(x[:, :5], torch.nan)], 1)[:, :-5] for x in (k, v)]


def time_first(k, v):
    return [x.transpose(0, 1).contiguous().transpose(0, 1) for x in (k, v)]


ORDERS = {
    "heads first": heads_first,
    "k and v by entry": interleaved(1),
    "k and v by row": interleaved(2),
    "k and v by head": interleaved(3),
    "sliced": sliced,
    "time first": time_first,
    "unlike": lambda k, v: (heads_first(k, v)[0], sliced(k, v)[1]),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("page", [None, 32])
def test_orders_in_memory(device, page, order):
    q, k, v = qkv(device, BF16, 2, 150, heads=4, kv_heads=2, batch=3)
    k, v, options = cache_of(k, v, [150, 7, 70], page)
    check(q, *ORDERS[order](k, v), causal=True, **options)


@pytest.mark.parametrize("page", [None, 64])
def test_values_that_are_a_part_of_the_keys(device, page):
    """As in multi-head latent attention."""
    q, k, _ = qkv(device, BF16, 1, 200, size=576, heads=16, batch=2)
    k, _, options = cache_of(k, k, [200, 67], page)
    check(q, k, k[..., :512], **options)


def test_sequences_that_share_a_cache_or_pages(device):
    q, k, v = qkv(device, BF16, 2, 96, batch=3)
    lengths = torch.tensor([96, 20, 70], device=device)
    shared = [x[:1].expand_as(x) for x in (k, v)]
    (expected,) = check(q, *shared, key_lengths=lengths, causal=True)
    pages, table = [x[0].unflatten(0, (6, 16)) for x in (k, v)], torch.arange(6, device=device)
    o = thinops.attention(
        q, *pages, key_lengths=lengths, page_table=table.expand(3, 6), causal=True
    )
    assert_close([o], [expected.detach()])


@pytest.mark.parametrize("page", [None, 16, 48])
@pytest.mark.parametrize("kind", ["bool", "bias", "floors", "layout", "alibi"])
def test_masks_count_a_sequences_keys(device, page, kind):
    q, k, v = qkv(device, BF16, 40, 192, heads=2, batch=2)
    k, v, options = cache_of(k, v, [170, 50], page)
    padding = torch.arange(192, device=device) < 70  # all that the second sequence sees
    options |= {
        "bool": {"mask": (torch.rand(2, 1, 40, 192) < 0.6).to(device)},
        "bias": {"learned_mask": torch.randn(2, 40, 192).to(device, BF16)},
        "floors": {"mask": padding.to(BF16) * torch.finfo(BF16).min},
        "layout": {"layout": random_layout(2, 40, 192, 32, density=0.6)},
        "alibi": {"alibi_slopes": torch.rand(2, 2).to(device) / 9, "softcap": 4.0},
    }[kind]
    check(q, k, v, causal=True, **options)


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_lengths_within_packed_keys(device, deterministic, size):
    q, k, v = qkv(device, BF16, 80, 330, size=size)
    for x in (k, v):
        x[:, 133:159], x[:, 170:179], x[:, 309:] = torch.nan, torch.nan, torch.nan
    pair = offsets([70, 3, 0, 1, 2], device), offsets([150, 9, 20, 130, 7], device)
    lengths = torch.tensor([133, 0, 11, 130, 0], device=device)
    check(q, k, v, cu_seqlens=pair, key_lengths=lengths, causal=True, return_lse=True)


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("page", [16, 256])
@pytest.mark.parametrize("masked", [False, True])
def test_packed_queries_on_pages(device, deterministic, size, page, masked):
    """Prefill and decoding in one batch. The offsets overrun the cache's second axis."""
    q, _, _ = qkv(device, BF16, 80, size=size, heads=4)
    _, k, v = qkv(device, BF16, 1, 256, size=size, heads=4, kv_heads=2, batch=4)
    k, v, options = paged(k, v, [150, 256, 30, 0], page)
    mask = (torch.rand(80, 256) < 0.7).to(device) if masked else None
    options |= {"cu_seqlens": offsets([70, 1, 0, 3], device), "sinks": sinks_for(q, 100)}
    check(q, k, v, mask=mask, causal=True, return_lse=True, **options)


@pytest.mark.parametrize(("entries", "pages"), [(0, 3), (3, 0)])
def test_a_cache_with_no_pages(device, deterministic, entries, pages):
    q = torch.randn(2, 3, 2, 64).to(device, BF16)
    k, sinks = q.new_zeros(entries, 16, 1, 64), sinks_for(q, 1)
    table = torch.zeros(2, pages, dtype=torch.int32, device=device)
    options = {"key_lengths": table.new_zeros(2), "page_table": table, "sinks": sinks}
    o, lse = thinops.attention(q, k, k, return_lse=True, **options)
    assert not o.any()
    torch.testing.assert_close(lse, sinks.expand_as(lse))


@pytest.mark.large
@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
@PAGES
@pytest.mark.parametrize(
    ("batch", "tq", "size", "v_size"),
    [(90, 1, 128, 128), (40, 5, 64, 64), (3, 700, 128, 128), (3, 300, 192, 128), (9, 2, 256, 256),
     (9, 2, 576, 512)],
)  # fmt: skip
def test_many_tiles(device, page, batch, tq, size, v_size):
    q, k, v = qkv(
        device, BF16, tq, 1500, size=size, v_size=v_size, heads=8, kv_heads=2, batch=batch
    )
    k, v, options = cache_of(k, v, torch.randint(1501, (batch,)).tolist(), page)
    check(q, k, v, sinks=sinks_for(q, 500), causal=True, return_lse=True, **options)
