"""xformers' memory_efficient_attention and DeepSpeed's SparseSelfAttention."""

from types import SimpleNamespace

import pytest
import torch

from tests.accuracy import compare
from tests.attention.helpers import additive, cancellation_noise, qkv
from thinops.compat.adapters import xformers_biases as biases
from thinops.compat.adapters.deepspeed_attention import SparseSelfAttention
from thinops.compat.adapters.deepspeed_blocksparse import BigBirdSparsityConfig
from thinops.compat.adapters.xformers_memory_efficient import (
    memory_efficient_attention,
    memory_efficient_attention_forward,
)
from thinops.reference import attention as reference

F16 = torch.float16
EQUAL = biases.BlockDiagonalMask.from_seqlens([1, 3], device="cpu")
UNEQUAL = biases.BlockDiagonalMask.from_seqlens([1, 2], [2, 3], device="cpu")
BOTTOM_RIGHT = biases.LowerTriangularFromBottomRightMask()
# Each bias, and the keys that its rows see.
BIASES = [
    (biases.LowerTriangularMask(), "10 11"),
    (biases.LowerTriangularMask(), "100 110"),
    (biases.LowerTriangularMask(), "10 11 11"),
    (BOTTOM_RIGHT, "110 111"),
    (BOTTOM_RIGHT.make_local_attention(2), "0110 0011"),
    (UNEQUAL, "11000 00111 00111"),
    (EQUAL.make_causal(), "1000 0100 0110 0111"),
    (EQUAL.make_local_attention(2), "1000 0100 0110 0011"),
    (UNEQUAL.make_causal(), "10000 00100 00110"),
    (UNEQUAL.make_local_attention(1), "10000 00100 00010"),
    (UNEQUAL.make_causal_from_bottomright(), "11000 00110 00111"),
    (UNEQUAL.make_local_attention_from_bottomright(2), "11000 00110 00011"),
    (SimpleNamespace(materialize=BOTTOM_RIGHT.materialize), "110 111"),
]


@pytest.mark.parametrize(("bias", "rows"), BIASES, ids=[rows for _, rows in BIASES])
def test_biases(device, bias, rows):
    mask = torch.tensor([[x == "1" for x in row] for row in rows.split()], device=device)
    assert torch.equal(bias.materialize(mask.shape, device=device), additive(mask, torch.float32))
    q, k, v = qkv(device, F16, *mask.shape, heads=8, kv_heads=8)
    compare(
        lambda *x: memory_efficient_attention(*x, bias, scale=0.2),
        lambda *x: reference.attention(*x, mask=mask, scale=0.2),
        *(q, k, v),
        noise=cancellation_noise(q, v),
    )


@pytest.mark.parametrize("keys", [20, 30, 40])
def test_a_learned_bias_under_a_causal_one(device, keys):
    hidden = torch.ones(30, keys, dtype=torch.bool, device=device).triu(1)
    compare(
        lambda q, k, v, x: memory_efficient_attention(
            q, k, v, biases.LowerTriangularMask().add_bias(x)
        ),
        lambda q, k, v, x: reference.attention(q, k, v, mask=x.masked_fill(hidden, -torch.inf)),
        *qkv(device, F16, 30, keys, size=16, kv_heads=2),
        torch.randn(1, 2, 30, keys).to(device, F16),
    )


def test_three_and_five_axes(device):
    inputs = qkv(device, F16, 20, 30, size=16, v_size=8, heads=6, kv_heads=2, batch=2)
    bias = torch.randn(2, 6, 20, 30).to(device, F16)

    def grouped(q, k, v, bias):
        k, v = (x[:, :, :, None].expand(-1, -1, -1, 3, -1) for x in (k, v))
        o = memory_efficient_attention(q.unflatten(2, (2, 3)), k, v, bias.unflatten(1, (2, 3)))
        return o.view(2, 20, 6, 8)

    (o,) = compare(grouped, lambda *x: reference.attention(*x[:3], mask=x[3]), *inputs, bias)
    first = *(x[:, :, 0] for x in inputs), bias[:, 0]
    alone = memory_efficient_attention_forward(*first, output_dtype=torch.float32)
    torch.testing.assert_close(alone, o[:, :, 0].float(), rtol=0, atol=2e-3)


def test_lists_of_tensors_are_packed_and_split():
    tensors = [torch.randn(2, 3, 1, 8), torch.randn(1, 5, 1, 8)]
    bias, x = biases.BlockDiagonalMask.from_tensor_list(tensors)
    outputs = bias.split(memory_efficient_attention(x, x, x, bias))
    torch.testing.assert_close(outputs, [reference.attention(y, y, y) for y in tensors])
    keys = [y[:, 1:] for y in tensors]
    bias, _, k, _ = biases.BlockDiagonalMask.from_tensor_lists_qkv(tensors, keys)
    torch.testing.assert_close(bias.to("cpu").split_kv(k), keys)
    with pytest.raises(ValueError, match=r"attn_bias covers \(11, 8\) queries and keys"):
        memory_efficient_attention(x, x, x, bias)


@pytest.mark.parametrize(("padding_mode", "mask_mode"), [("add", "mul"), ("mul", "add")])
def test_sparse_self_attention(device, padding_mode, mask_mode):
    config = BigBirdSparsityConfig(2, 16, True, num_sliding_window_blocks=1)
    layer = SparseSelfAttention(config, padding_mode, mask_mode, 128).to(device)
    blocks = layer.master_layout[:, :4, :4].bool().repeat_interleave(16, 1).repeat_interleave(16, 2)
    padding, mask = (torch.rand(shape).to(device) < 0.8 for shape in ((2, 1, 1, 64), (64, 64)))
    given = [
        additive(x, F16) if mode == "add" else x.half()
        for x, mode in ((padding, padding_mode), (mask, mask_mode))
    ]

    def expected(q, k, v, rpe):
        return (q @ k.mT / 4 + rpe).masked_fill(~(blocks & padding & mask), -torch.inf).softmax(
            3
        ) @ v

    inputs = *torch.randn(3, 2, 2, 64, 16).to(device, F16), torch.randn(2, 64, 64).to(device, F16)
    compare(lambda q, k, v, rpe: layer(q, k.mT, v, rpe, *given), expected, *inputs)


def test_sparse_self_attention_follows_a_loaded_layout():
    layer, x = (
        SparseSelfAttention(BigBirdSparsityConfig(1), max_seq_length=64),
        torch.randn(1, 1, 64, 8),
    )
    layer(x, x, x)
    layer.load_state_dict({"master_layout": torch.eye(4).long()[None]})
    blocks = x.view(4, 16, 1, 8)
    torch.testing.assert_close(
        layer(x, x, x).view_as(blocks), reference.attention(blocks, blocks, blocks)
    )
    with pytest.raises(ValueError, match="a multiple of 16 up to 64, got 80"):
        layer(*torch.zeros(3, 1, 1, 80, 8))
