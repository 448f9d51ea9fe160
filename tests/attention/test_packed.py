"""Packed sequences, and the pooled keys of NSA's compression."""

from itertools import pairwise

import pytest
import torch

import thinops
from tests.accuracy import restride
from tests.attention.helpers import (
    HEAD_SIZES,
    assert_close,
    check,
    check_pooled,
    offsets,
    qkv,
    results,
)

LENGTHS = [33, 0, 150, 1, 128, 0, 70]
KEY_LENGTHS = [140, 9, 60, 0, 128, 0, 75]


@pytest.mark.parametrize("size", [21, 32, 64, 96, 128, 160, 192, 256, 264])
def test_packed_at_each_head_size(device, deterministic, size):
    inputs = qkv(device, torch.bfloat16, sum(LENGTHS) + 5, size=size, heads=1)
    check(*inputs, cu_seqlens=offsets(LENGTHS, device), causal=True, return_lse=True)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (40, 7), "softcap": 4.0}], ids=str
)
def test_separate_offsets_for_keys(device, dtype, options):
    inputs = qkv(device, dtype, sum(LENGTHS), sum(KEY_LENGTHS) + 140, size=32)
    pair = offsets(LENGTHS, device, torch.int64), restride(offsets(KEY_LENGTHS, device), "stepped")
    check(*inputs, cu_seqlens=pair, return_lse=True, **options)


@pytest.mark.parametrize("shape", [(2,), (len(LENGTHS), 2)])
def test_packed_alibi(device, shape):
    inputs = qkv(device, torch.float16, sum(LENGTHS), sum(KEY_LENGTHS), size=32)
    pair = offsets(LENGTHS, device), offsets(KEY_LENGTHS, device)
    check(*inputs, cu_seqlens=pair, alibi_slopes=torch.rand(shape).to(device) * 0.2)


def test_many_short_sequences(device):
    lengths = torch.randint(0, 6, (90,)).tolist()
    inputs = qkv(device, torch.float16, sum(lengths), size=16, heads=1)
    check(*inputs, cu_seqlens=offsets(lengths, device), causal=True)


@pytest.mark.parametrize("lengths", [[], [0], [0, 0]], ids=str)
def test_offsets_that_cover_no_row(device, deterministic, lengths):
    inputs, cu_seqlens = qkv(device, torch.float16, 70), offsets(lengths, device)
    assert not any(x.any() for x in results(*inputs, cu_seqlens=cu_seqlens))
    assert thinops.attention(*inputs, cu_seqlens=cu_seqlens, return_lse=True)[1].isneginf().all()


@pytest.mark.parametrize("size", [65, *HEAD_SIZES])
@pytest.mark.parametrize("causal", [False, True])
def test_nan_stays_in_its_document(device, causal, size):
    lengths = [37, 140, 50, 70]
    inputs = qkv(device, torch.bfloat16, sum(lengths) + 30, size=size)
    inputs.append(torch.randn_like(inputs[0]))
    spans = [slice(*ends) for ends in pairwise([*offsets(lengths, "cpu").tolist(), None])]
    for x in inputs:
        for span in spans[::2]:
            x[:, span] = torch.nan
    packed = results(*inputs, cu_seqlens=offsets(lengths, device), causal=causal)
    for span in spans[1::2]:
        alone = results(*(x[:, span] for x in inputs), causal=causal)
        assert_close([x[:, span] for x in packed], alone)
    for x in packed:
        assert x[:, spans[2]].isnan().all() and not x[:, spans[-1]].any()


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_nan_stays_in_its_batch_entry_and_head(device, size):
    inputs = qkv(device, torch.float16, 70, size=size, heads=2, kv_heads=2, batch=2)
    inputs.append(torch.randn_like(inputs[0]))
    for x in inputs:
        x[1], x[:, :, 1] = torch.nan, torch.nan
    alone = results(*(x[:1, :, :1].contiguous() for x in inputs))
    assert_close([x[:1, :, :1] for x in results(*inputs)], alone)


@pytest.mark.parametrize(
    ("tq", "tokens", "pool"),
    [(530, 530, 3), (300, 300, 64), (140, 4500, 32), (1, 130, 64), (40, 40, 64), (200, 90, 16),
     (70, 70, 1)],
)  # fmt: skip
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_pooled_keys(device, size, tq, tokens, pool):
    check_pooled(*qkv(device, torch.bfloat16, tq, -(-tokens // pool), size=size), pool, tokens)


def test_packed_pooled_keys(device, dtype, deterministic):
    pool, token_lengths = 4, [333, 9, 150, 3, 600, 0, 70]
    tokens = sum(token_lengths)
    pair = offsets(LENGTHS, device), offsets(token_lengths, device)
    inputs = qkv(device, dtype, sum(LENGTHS) + 3, tokens // pool + len(LENGTHS), size=32)
    cu_cmp = offsets([-(-n // pool) for n in token_lengths], device)
    check_pooled(*inputs, pool, tokens, cu_seqlens=pair, cu_cmp=cu_cmp, scale=0.3)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
def test_operands_at_the_start_of_their_allocations(device):
    """Nothing may point before a tensor, even for tiles that lie wholly outside their sequence."""
    inputs = qkv(device, torch.float16, 20000, size=128, v_size=16, heads=4, kv_heads=4)
    pair = offsets([0, 100, 50], device), offsets([100, 0, 50], device)
    torch.cuda.empty_cache()
    fresh = [x.clone() for x in inputs]
    actual = results(*fresh, torch.ones_like(inputs[2]), cu_seqlens=pair)
    short = [x[:, :150] for x in (*inputs, torch.ones_like(inputs[2]))]
    assert_close([x[:, :150] for x in actual], results(*short, cu_seqlens=pair))


@pytest.mark.parametrize("repeated", range(4), ids=["q", "k", "v", "dout"])
def test_an_operand_that_repeats_one_row(device, repeated):
    inputs = qkv(device, torch.float16, 150)
    inputs.append(torch.randn_like(inputs[0]))
    inputs[repeated] = inputs[repeated][:, :1].expand_as(inputs[repeated])
    options = {"causal": True, "cu_seqlens": offsets([80, 70], device)}
    assert_close(results(*inputs, **options), results(*(x.contiguous() for x in inputs), **options))
