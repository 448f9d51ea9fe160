"""Head sizes, lengths, groups and strides. The lengths span several tiles and end inside one."""

import pytest
import torch

import thinops
from tests.accuracy import STRIDINGS, compare, restride
from tests.attention.helpers import HEAD_SIZES, assert_close, check, qkv, results
from thinops.reference import attention as reference

# Each class of kernel at its limit, at a smaller multiple of 8, and at a size that is none.
SIZES = [1, 8, 16, 21, 32, 40, 60, 64, 65, 80, 96, 100, 112, 128, 136, 150, 160, 171, 176, 192]
SIZES += [203, 224, 256, 262, 320, 512, 640, 1023, 1024]


@pytest.mark.parametrize("size", SIZES)
def test_head_sizes(device, size):
    dtype = torch.bfloat16 if SIZES.index(size) % 2 else torch.float16
    length = 333 if size <= 256 else 203
    check(*qkv(device, dtype, length, size=size, heads=1), causal=True, return_lse=True)


@pytest.mark.parametrize("size", [32, 64, 96, 128, 160, 192, 256, 320])
def test_head_sizes_without_a_mask(device, size):
    dtype = torch.bfloat16 if SIZES.index(size) % 2 == 0 else torch.float16
    check(*qkv(device, dtype, 139, 270, size=size))


@pytest.mark.parametrize("size", [1, 7, 32, 64, 65, 128, 200, 262, 1024])
def test_head_sizes_in_fp32(device, size):
    length = 150 if size <= 256 else 70
    check(*qkv(device, torch.float32, length, size=size, heads=1), causal=True, return_lse=True)


@pytest.mark.parametrize(
    ("size", "v_size"),
    [(192, 128), (128, 192), (64, 128), (128, 64), (16, 256), (256, 8), (33, 70), (576, 64),
     (40, 600)],
)  # fmt: skip
def test_keys_and_values_of_different_sizes(device, size, v_size):
    check(*qkv(device, torch.bfloat16, 150, 203, size=size, v_size=v_size), causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("tq", "tk"),
    [(1, 1), (1, 300), (300, 1), (2, 3), (64, 64), (128, 128), (129, 127), (256, 256), (70, 530),
     (400, 130)],
)  # fmt: skip
def test_lengths(device, tq, tk, causal):
    check(*qkv(device, torch.float16, tq, tk, heads=1, batch=2), causal=causal, return_lse=True)


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (6, 2), (7, 1), (16, 1)])
def test_groups_of_heads(device, dtype, heads, kv_heads):
    inputs = qkv(device, dtype, 70, 90, size=32, heads=heads, kv_heads=kv_heads, batch=2)
    check(*inputs, causal=True, return_lse=True)


@pytest.mark.large
@pytest.mark.parametrize("size", [32, 64, 128, 160, 256, 512])
def test_more_tiles_than_multiprocessors(device, size):
    length, batch = (1100, 6) if device.type == "cuda" else (600, 1)
    inputs = qkv(device, torch.bfloat16, length, size=size, heads=batch, kv_heads=1, batch=batch)
    check(*inputs, causal=True, return_lse=True)


@pytest.mark.large
@pytest.mark.parametrize(("batch", "heads"), [(66000, 1), (1, 66000)])
def test_more_entries_or_heads_than_a_grid_dimension_holds(device, batch, heads):
    check(*qkv(device, torch.float16, 3, size=8, heads=heads, kv_heads=heads, batch=batch))


@pytest.mark.parametrize("size", [64, 65, 264])
@pytest.mark.parametrize("striding", STRIDINGS[1:])
def test_strides(device, striding, size):
    inputs = qkv(device, torch.bfloat16, 70, 135, size=size, heads=2, kv_heads=2, batch=2)
    dout = torch.randn_like(inputs[0])
    strided = [restride(x, striding) for x in (*inputs, dout)]
    assert_close(results(*strided, causal=True), results(*inputs, dout, causal=True))


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_heads_first_views(device, size):
    inputs = qkv(device, torch.float16, 140, size=size, heads=2, kv_heads=2, batch=2)
    check(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs), causal=True)


@pytest.mark.parametrize("axis", range(4))
def test_strides_of_zero(device, axis):
    inputs = qkv(device, torch.float16, 70, heads=2, kv_heads=2, batch=2)
    inputs.append(torch.randn_like(inputs[0]))
    for index, x in enumerate(inputs):
        expanded = list(inputs)
        expanded[index] = x.narrow(axis, 0, 1).expand_as(x)
        assert_close(results(*expanded), results(*(y.contiguous() for y in expanded)))


@pytest.mark.parametrize("size", [64, 65])
def test_one_tensor_as_q_k_and_v(device, dtype, size):
    x = qkv(device, dtype, 140, size=size)[0] * 0.4
    compare(
        lambda x: thinops.attention(x, x, x, causal=True),
        lambda x: reference.attention(x, x, x, causal=True),
        x,
    )


@pytest.mark.parametrize(
    "sizes",
    [{"batch": 0}, {"tq": 0, "tk": 5}, {"tk": 0}, {"tq": 0}, {"heads": 0},
     {"heads": 0, "kv_heads": 0}],
    ids=str,
)  # fmt: skip
def test_empty_tensors(device, dtype, deterministic, sizes):
    q, k, v = qkv(device, dtype, **{"tq": 4, "size": 8, "v_size": 3, **sizes})
    mask = torch.randn(q.shape[1], 1, device=device)
    leaves = [x.requires_grad_() for x in (q, k, v, mask)]
    o, lse = thinops.attention(q, k, v, mask=mask, causal=True, return_lse=True)
    assert o.shape == (*q.shape[:3], 3) and not o.any()
    assert lse.shape == q.shape[:3] and lse.isneginf().all()
    for x, grad in zip(leaves, torch.autograd.grad(o.sum(), leaves), strict=True):
        assert grad.shape == x.shape and not grad.any()


def test_results_follow_their_inputs_order_in_memory(device):
    q = torch.randn(2, 3, 20, 8, device=device).transpose(1, 2).requires_grad_()
    k = torch.randn(2, 20, 3, 8, device=device, requires_grad=True)
    o = thinops.attention(q, k, k)
    dq, dk = torch.autograd.grad(o.sum(), (q, k))
    assert (o.stride(), dq.stride(), dk.stride()) == (q.stride(), q.stride(), k.stride())
