"""One call of each pipelined kernel and of most others, on two multiprocessors.

So even small inputs take the rings of buffers round more than once. All other work stays on the
CPU, which makes this quick enough for `make test-racecheck`.
"""

from functools import partial

import pytest
import torch

import thinops
from tests.accuracy import assert_accurate, compare
from tests.attention.helpers import paged, random_layout
from tests.blocksparse.helpers import operands
from tests.helpers import qkv
from tests.nsa.helpers import any_indices, gates, noise
from thinops import blocksparse
from thinops._extension import C
from thinops.compat.adapters.causal_conv1d_conv import causal_conv1d_fn
from thinops.reference import attention, conv, indexed, loss, nsa
from thinops.reference import blocksparse as blocksparse_reference

BF16, FP32 = torch.bfloat16, torch.float32
SPECIALISTS = (
    "fused-backward",
    "scattered-sdd",
    "small-tiles",
    "wgmma-tf32",
    "short-rows",
    "fused-logits",
    "two-pass-selection",
)
pytestmark = pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)


@pytest.fixture
def check(path, device, launches):
    def run(ours, theirs, *inputs, specialist=None, noise=0.0, on_hopper=""):
        """`on_hopper` lists the files whose kernels the sm90 path must reach."""
        for name in SPECIALISTS:
            C.force_specialist(name, name == specialist)
        compare(lambda *xs: ours(*(x.to(device) for x in xs)).cpu(), theirs, *inputs, noise=noise)
        names = launches()
        assert names and (path == "sm90" or "_sm90.cu" not in names)
        assert path == "sm80" or [file for file in on_hopper.split() if file not in names] == []

    C.limit_multiprocessors(2)
    yield run
    C.limit_multiprocessors(0)
    for name in SPECIALISTS:
        C.force_specialist(name, None)


@pytest.mark.parametrize(
    ("dtype", "size", "specialist"),
    [(BF16, size, None) for size in (32, 64, 128, 256, 320)]
    + [(BF16, 64, "fused-backward"), (BF16, 128, "fused-backward"), (FP32, 32, None)],
    ids=str,
)
def test_attention(check, dtype, size, specialist):
    functions = (partial(f, causal=True) for f in (thinops.attention, attention.attention))
    inputs = qkv("cpu", dtype, 270, 300, size=size)
    backward = "attention/bwd_sm90" if specialist else "two_pass_backward"
    files = "large_head_sm90" if size > 256 else f"attention/fwd_sm90 {backward}"
    check(*functions, *inputs, specialist=specialist, on_hopper=files if dtype == BF16 else "")


@pytest.fixture
def within_99_kb(path):
    C.limit_shared_memory(99 * 1024 if path == "sm80" else 0)
    yield
    C.limit_shared_memory(0)


@pytest.mark.parametrize("size", [128, 256])
def test_attention_within_99_kb(check, within_99_kb, size):
    functions = (partial(f, causal=True) for f in (thinops.attention, attention.attention))
    check(*functions, *qkv("cpu", BF16, 140, size=size), specialist="fused-backward")


def test_attention_with_sinks_and_no_lse(check):
    def sinking(function):
        return torch.no_grad()(lambda *xs: function(*xs[:3], sinks=xs[3], window=(40, 0)))

    functions = map(sinking, (thinops.attention, attention.attention))
    check(*functions, *qkv("cpu", BF16, 500), torch.randn(2), on_hopper="attention/fwd_sm90")


def test_attention_with_a_layout_in_a_single_pass(check):
    layout = random_layout(1, 270, 300, 16, 0.5)
    functions = (partial(f, layout=layout) for f in (thinops.attention, attention.attention))
    inputs = qkv("cpu", BF16, 270, 300)
    check(*functions, *inputs, specialist="fused-backward", on_hopper="attention/bwd_sm90")


def test_attention_with_split_keys_in_pages(check, device, launches):
    q, k, v = qkv("cpu", BF16, 2, 1200, heads=4)
    *pages, options = paged(k.to(device), v.to(device), [1200], 16)
    o = thinops.attention(q.to(device), *pages, causal=True, **options)
    exact = attention.attention(q.double(), k.double(), v.double(), causal=True)
    assert_accurate("o", o.cpu(), exact, attention.attention(q, k, v, causal=True))
    assert "attention/combine" in launches()


@pytest.mark.parametrize("mask_dtype", [BF16, FP32], ids=str)
def test_attention_with_a_learned_mask(check, mask_dtype):
    def masked(function):
        return lambda q, k, v, mask: function(q, k, v, mask=mask)

    inputs = qkv("cpu", BF16, 136, heads=1)
    check(
        masked(thinops.attention),
        masked(attention.attention),
        *inputs,
        torch.randn(136, 136).to(mask_dtype),
        on_hopper="bias_bwd",
    )


@pytest.mark.parametrize(
    ("dtype", "tokens", "rows", "group", "block", "files"),
    [
        (BF16, 8000, 31, 16, 64, "select_sm90 select_dkdv_sm90"),
        (BF16, 8000, 31, 16, 64, "select_qk_sm90"),
        (BF16, 8000, 31, 3, 16, "nsa/select_sm"),
        (BF16, 1200, 40, 8, 64, "find_unions select_union_sm90"),
        (BF16, 300, 1, 16, 64, "nsa/decode"),
        (FP32, 300, 8, 2, 16, "select_union_sm80 select_bwd_fp32"),
        (BF16, 600, 90, 2, 32, "round_query_rows"),
    ],
    ids=["gathered", "two-pass", "odd-group", "union", "decoding", "fp32", "one-pass"],
)
def test_selection(check, dtype, tokens, rows, group, block, files):
    def selecting(function):
        return lambda q, k, v, indices: function(q, k, v, block_indices=indices, block_size=block)

    q, k, v = qkv("cpu", dtype, rows, tokens, heads=group)
    indices = any_indices(q, k, 8, block) % 20
    specialist = "two-pass-selection" if files == "select_qk_sm90" else None
    functions = selecting(thinops.parallel_nsa), selecting(nsa.parallel_nsa)
    check(*functions, q, k, v, indices, specialist=specialist, noise=noise(dtype), on_hopper=files)


@pytest.mark.parametrize("size", [128, 256])
def test_selection_within_99_kb(check, within_99_kb, size):
    """Unions, stragglers and dk each take a second warpgroup."""

    def selecting(function):
        return lambda q, k, v, indices: function(q, k, v, block_indices=indices)

    q, k, v = qkv("cpu", BF16, 44, 2000, heads=16, size=size)
    indices = any_indices(q, k, 2, 64) % 4
    check(*map(selecting, (thinops.parallel_nsa, nsa.parallel_nsa)), q, k, v, indices)


@pytest.mark.parametrize("rows", [1, 70])
def test_all_branches(check, rows):
    """Top-k takes every block, so rounding cannot change its choice."""
    options = {"block_size": 16, "block_counts": 10, "window_size": 20}
    functions = (partial(f, **options) for f in (thinops.parallel_nsa, nsa.parallel_nsa))
    inputs = qkv("cpu", BF16, rows, 150)
    files = "topk_sm90 nsa/pool dense_bwd_sm90"
    check(*functions, *inputs, *gates(inputs[0]), noise=noise(BF16), on_hopper=files)


def test_decoding_with_all_branches(check):
    """Only calls without gradients take that kernel."""
    options = {"block_size": 16, "block_counts": 40, "window_size": 300}
    functions = (
        torch.no_grad()(partial(f, **options)) for f in (thinops.parallel_nsa, nsa.parallel_nsa)
    )
    inputs = qkv("cpu", BF16, 1, 600)
    check(*functions, *inputs, *gates(inputs[0]), noise=noise(BF16), on_hopper="nsa/decode")


@pytest.mark.parametrize(
    ("dtype", "size", "keys", "dense"),
    [(BF16, 128, 1000, False), (BF16, 128, 1000, True), (FP32, 72, 200, False)],
    ids=str,
)
def test_the_indexer_s_loss(check, within_99_kb, dtype, size, keys, dense):
    """Top-k takes every block, so rounding cannot change its choice."""

    def through(ops):
        def function(*indexer):
            operands = (x.to(indexer[0]) for x in (q, k, v))
            return (ops.indexed_attention(*operands, *indexer, dense=dense)[1] * 140).to(indexer[0])

        return function

    q, k, v = qkv("cpu", dtype, 140, keys, heads=2, size=32)
    indexer = (torch.randn(1, tokens, 1, size).to(dtype) for tokens in (140, keys))
    files = "index_loss_sm90" if dtype == BF16 else "index_loss_sm80"
    check(through(thinops), through(indexed), *indexer, noise=noise(dtype), on_hopper=files)


@pytest.mark.parametrize(
    ("mode", "block", "shape", "density", "free", "specialist"),
    [
        ("dsd", 16, (272, 1040), 0.3, 264, None),
        ("dds", 64, (576, 576), 0.7, 136, None),
        ("sdd", 32, (256, 384), 1, 520, None),
        ("sdd", 16, (256, 512), 0.1, 520, "scattered-sdd"),
        ("dsd", 32, (96, 160), 0.7, 72, "small-tiles"),
        ("dsd", 16, (64, 1024), 0.7, 40, "small-tiles"),
        ("dsd", 32, (96, 160), 0.7, 72, None),
    ],
    ids=str,
)
def test_block_sparse_products(check, mode, block, shape, density, free, specialist):
    pattern = torch.rand(1, shape[0] // block, shape[1] // block) < density
    inputs = operands(pattern, block, mode, (False, False, False), 1, free, "cpu", BF16)
    theirs = partial(blocksparse_reference.matmul, pattern=pattern, block=block, mode=mode)
    files = {"scattered-sdd": "sdd_scattered_sm90", "small-tiles": "small_sm90"}
    usual = "small_sm80" if free < 100 else "dsd_sm90 sdd_sm90"
    ours = blocksparse.matmul(pattern, block, mode)
    check(ours, theirs, *inputs, specialist=specialist, on_hopper=files.get(specialist, usual))


@pytest.mark.parametrize(("precision", "free"), [("highest", 24), ("highest", 256), ("high", 256)])
def test_block_sparse_products_in_fp32(check, precision, free):
    """Small integers, which TF32 holds exactly."""
    pattern = torch.rand(1, 8, 20) < 0.7
    inputs = operands(pattern, 32, "dsd", (False, False, False), 1, free, "cpu", FP32)
    ours = blocksparse.matmul(pattern, 32, "dsd")
    theirs = partial(blocksparse_reference.matmul, pattern=pattern, block=32, mode="dsd")
    files = "tf32_sm90" if precision == "high" else "matmul_sm80"
    torch.set_float32_matmul_precision(precision)
    try:
        functions = map(torch.no_grad(), (ours, theirs))
        check(*functions, *(x.round() for x in inputs), specialist="wgmma-tf32", on_hopper=files)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_small_sdd_in_fp32(check):
    pattern = torch.rand(1, 3, 5) < 0.7
    inputs = operands(pattern, 16, "sdd", (False, False, False), 1, 40, "cpu", FP32)
    theirs = partial(blocksparse_reference.matmul, pattern=pattern, block=16, mode="sdd")
    check(blocksparse.matmul(pattern, 16, "sdd"), theirs, *inputs, on_hopper="small_sdd_f32<2>")


@pytest.mark.parametrize(("columns", "specialist"), [(5, None), (300, None), (5, "short-rows")])
def test_block_sparse_softmax(check, columns, specialist):
    pattern = torch.ones(1, 2, columns, dtype=torch.bool)
    theirs = partial(blocksparse_reference.softmax, pattern=pattern, block=16)
    logits = torch.randn(1, 2 * columns, 16, 16).to(BF16)
    check(blocksparse.softmax(pattern, 16), theirs, logits, specialist=specialist)


def test_a_decoding_step_of_many_convolutions(check):
    def step(function):
        return torch.no_grad()(lambda x, state, weight: function(x, state.clone(), weight))

    inputs = torch.randn(19, 1, 136).to(BF16), torch.randn(19, 136, 3).to(BF16), torch.randn(136, 4)
    functions = map(step, (thinops.causal_conv1d_update, conv.causal_conv1d_update))
    check(*functions, *inputs, on_hopper="conv_update_batch")


@pytest.mark.parametrize(
    ("file", "width", "length"),
    [
        ("channel_last", 4, 200),
        ("channel_last", 8, 200),
        ("any_width", 11, 200),
        ("channel_first", 4, 249),
        ("short_rows", 4, 248),
        ("transposing", 4, 200),
    ],
)
def test_convolution(check, file, width, length):
    def swish(function):
        return lambda x, weight, bias: function(x, weight, bias, activation="swish")[0]

    def channels_first(x, weight, bias):
        return causal_conv1d_fn(x.mT, weight, bias, activation="swish").mT

    adapted = file in ("channel_first", "short_rows")
    x = torch.randn(2, 72, length).mT
    x = x if adapted or file == "transposing" else x.contiguous()
    inputs = x.to(BF16), torch.randn(72, width), torch.randn(72)
    ours = channels_first if adapted else swish(thinops.causal_conv1d)
    check(ours, swish(conv.causal_conv1d), *inputs, on_hopper=file)


@pytest.mark.parametrize("classes", [1000, 20000])
def test_cross_entropy(check, classes):
    inputs = torch.randn(9, classes).to(BF16), torch.randint(classes, (9,))
    check(lambda *xs: thinops.cross_entropy(*xs).to(BF16), loss.cross_entropy, *inputs)


def test_log_probs_and_divergence(check):
    """More tiles than turns, and more depth than stages. x gets no gradient, as below."""

    def through(ops):
        def function(weight, bias):
            rows, teacher = x.to(weight), weight.detach().flip(0)
            result = ops.linear_log_probs(rows, target.to(weight.device), weight, bias)
            loss = ops.linear_divergence(rows, weight, rows, teacher, beta=0.5)
            return (result[0] + result[1] + loss).to(weight.dtype)

        return function

    x, weight, bias = (torch.randn(s).to(BF16) / 4 for s in ((12, 328), (600, 328), (600,)))
    target = torch.randint(600, (12,))
    check(
        through(thinops),
        through(loss),
        weight,
        bias,
        specialist="fused-logits",
        on_hopper="linear_sm90",
    )


def test_divergence_of_long_rows(check):
    """A cluster takes five rows. x gets no gradient, as below."""

    def through(ops):
        def function(weight):
            rows, teacher = x.to(weight), weight.detach().flip(0)
            return ops.linear_divergence(rows, weight, rows, teacher, beta=0.5).to(weight.dtype)

        return function

    x, weight = (torch.randn(s).to(BF16) / 2 for s in ((5, 8), (20002, 8)))
    check(through(thinops), through(loss), weight, on_hopper="divergence_sm90")


@pytest.mark.parametrize(
    ("classes", "specialist"), [(1000, None), (20000, None), (1000, "fused-logits")]
)
def test_linear_cross_entropy(check, classes, specialist):
    """x gets no gradient, because racecheck reports cuBLAS's own split-K kernel."""

    def through(function):
        return lambda weight, bias: function(x.to(weight), target.to(weight.device), weight, bias)

    x, weight, bias = (torch.randn(s).to(BF16) / 4 for s in ((12, 16), (classes, 16), (classes,)))
    target = torch.randint(classes, (12,))
    ours = through(thinops.linear_cross_entropy)
    check(
        lambda *xs: ours(*xs).to(BF16),
        through(loss.linear_cross_entropy),
        weight,
        bias,
        specialist=specialist,
        on_hopper="linear_sm90" if specialist else "fwd_bwd_sm90" if classes > 8192 else "loss/bwd",
    )
