"""All branches for a few tokens, without gradients, which is one kernel."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import thinops
from tests import emulator
from tests.accuracy import STRIDINGS, assert_accurate, restride
from tests.helpers import offsets, qkv
from tests.nsa.helpers import any_indices, gates, noise
from thinops import nsa
from thinops.reference import nsa as reference

SPECIALIST = "split-selection"
BF16 = torch.bfloat16
pytestmark = pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)


@pytest.fixture(params=["whole", "cut"])
def any_size(request, path):
    """The device's size decides how far the keys are split."""
    if request.param == "cut":
        request.getfixturevalue("one_multiprocessor")
    elif request.config.getoption("--emulate"):
        emulator.use_gpu("H100" if path == "sm90" else "A100")


def widened(x):
    if isinstance(x, tuple):
        return tuple(map(widened, x))
    return x.double() if torch.is_tensor(x) and x.is_floating_point() else x


def check(q, k, v, *gate_values, block_size=16, block_counts=5, **options):
    """The reference chooses its blocks in float64, from the same rounded entries."""
    options |= {"block_size": block_size, "block_counts": block_counts}
    choice = {}
    if gate_values[0] is not None:
        size, stride = options.get("compression") or (block_size, None)
        cu_k = options.get("cu_seqlens", (None, None))[1]
        pool = partial(nsa.pool, block_size=size, stride=stride, cu_seqlens=cu_k)
        options["pooled"] = pool(k), pool(v)
    if "block_indices" not in options:
        names = ("block_size", "scale", "cu_seqlens", "compression")
        choice["block_indices"] = reference.topk(
            q.double(), options["pooled"][0].double(), k.shape[1],
            block_counts=int(torch.as_tensor(block_counts).max()),
            **{name: options[name] for name in names if name in options},
        )  # fmt: skip
    inputs = (q, k, v, *gate_values)
    wide = {name: widened(x) for name, x in options.items()}
    assert_accurate(
        "o",
        thinops.parallel_nsa(*inputs, **options).to(q.dtype),
        reference.parallel_nsa(*widened(inputs), **wide, **choice),
        reference.parallel_nsa(*inputs, **options, **choice),
        noise=noise(q.dtype) / 4,
    )


@pytest.mark.parametrize(
    ("dtype", "group", "k", "v"),
    [(BF16, 16, 128, 128), (torch.float16, 1, 1, 3), (BF16, 5, 192, 128), (BF16, 37, 20, 250)],
    ids=str,
)
def test_groups_and_head_sizes(device, any_size, launches, dtype, group, k, v):
    inputs = qkv(device, dtype, 1, 700, heads=2 * group, kv_heads=2, size=k, v_size=v)
    check(*inputs, *gates(inputs[0]), window_size=50)
    names = launches()
    assert "nsa/decode" in names and "nsa/topk" not in names and "attention/" not in names


@settings(max_examples=8)
@given(
    tokens=st.integers(1, 900),
    rows=st.integers(1, 4),
    slots=st.integers(0, 9),
    block_size=st.sampled_from([16, 32, 128]),
    compression=st.sampled_from([None, (32, 16), (4, 4), (48, 8)]),
    window_size=st.sampled_from([0, 1, 70, 1000]),
    scale=st.sampled_from([0.3, -0.3]),
)
def test_any_options(
    device, any_size, uses, tokens, rows, slots, block_size, compression, window_size, scale
):
    torch.manual_seed(0)
    before = uses()
    q, k, v = qkv(device, BF16, rows, tokens, heads=3, batch=2, size=16)
    options = {"compression": compression, "window_size": window_size, "scale": scale}
    check(q, k, v, *gates(q), block_size=block_size, block_counts=slots, **options)
    assert uses() == before + 1


@pytest.mark.parametrize("compression", [None, (32, 16)], ids=str)
def test_packed(device, uses, compression):
    """One sequence has no query, one has no key, and the last row belongs to none."""
    q, k, v = qkv(device, BF16, 6, 700, heads=8, kv_heads=2, size=16)
    pair = offsets([1, 0, 3, 1], device), offsets([370, 30, 241, 0], device)
    check(q, k, v, *gates(q), window_size=50, compression=compression, cu_seqlens=pair)
    assert uses() == 1


def test_counts_own_window_keys_and_wider_gates(device, uses):
    q, k, v = qkv(device, BF16, 2, 400, heads=4, kv_heads=2, size=16)
    counts = torch.tensor([[[0, 7], [2, 5]]], device=device)
    near = tuple(qkv(device, BF16, 2, 400, kv_heads=2, size=16)[1:])
    g_cmp, _, g_swa = gates(q.float())
    check(q, k, v, g_cmp, None, g_swa, block_counts=counts, window_size=40, window_kv=near)
    assert uses() == 1


@pytest.mark.parametrize("compressed", [False, True])
def test_given_indices(device, uses, compressed):
    q, k, v = qkv(device, BF16, 2, 300, size=16)
    g_cmp, *others = gates(q)
    indices = any_indices(q, k, 6, 16)
    check(q, k, v, g_cmp if compressed else None, *others, block_indices=indices, window_size=20)
    assert uses() == 1


def test_a_long_cache(device, any_size):
    """More entries than a cluster takes."""
    q, k, v = qkv(device, BF16, 1, 18000, size=8)
    check(q, k, v, *gates(q), block_size=64, compression=(2, 1), window_size=20)


@pytest.mark.large
@pytest.mark.parametrize("batch", [1, 10, 20, 80])
def test_batches_at_a_models_size(device, batch):
    q, k, v = qkv(device, BF16, 1, 1500, heads=64, kv_heads=4, batch=batch, size=128)
    check(q, k, v, *gates(q), block_size=64, block_counts=16, window_size=512)


def test_huge_scores(device):
    q, k, v = qkv(device, BF16, 1, 300, size=16)
    check(q * 2**14, k, v, *gates(q), window_size=20)


def test_other_sequences_and_later_keys_are_not_read(device):
    q, k, v = qkv(device, BF16, 3, 300, size=16)
    pair = offsets([2, 1], device), offsets([144, 156], device)
    step = partial(thinops.parallel_nsa, q, k, v, *gates(q), block_size=16, block_counts=5)
    expected = step(window_size=20, cu_seqlens=pair)
    k[:, 143:] = v[:, 143:] = torch.nan
    assert torch.equal(step(window_size=20, cu_seqlens=pair)[:, 0], expected[:, 0])


@pytest.mark.parametrize("striding", STRIDINGS[1:])
def test_strides(device, striding):
    def step(*x):
        return thinops.parallel_nsa(*x[:6], pooled=x[6:], block_counts=4, window_size=20)

    q, k, v = qkv(device, BF16, 2, 400, heads=4, kv_heads=2, batch=2, size=16)
    inputs = q, k, v, *gates(q), nsa.pool(k), nsa.pool(v)
    assert torch.equal(step(*(restride(x, striding) for x in inputs)), step(*inputs))


def test_is_traced_whole(device):
    q, k, v = qkv(device, BF16, 1, 200, size=16)
    step = partial(thinops.parallel_nsa, block_size=16, block_counts=4, window_size=20)
    compiled = torch.compile(step, fullgraph=True, backend="eager", dynamic=True)
    inputs = q, k, v, *gates(q)
    assert torch.equal(compiled(*inputs), step(*inputs))
