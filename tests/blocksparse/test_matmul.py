import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accuracy import STRIDINGS, restride
from tests.blocksparse.helpers import (
    BLOCKS,
    MODES,
    TRANSPOSES,
    assert_exact,
    check_matmul,
    flags_id,
    operands,
    random_pattern,
)
from thinops import blocksparse
from thinops.reference import blocksparse as reference

PLAIN = (False, False, False)

# Both CUDA paths send most of these shapes to the kernel for small products. That gets its own run.
pytestmark = pytest.mark.parametrize(
    ("path", "small"),
    [("cpu", True), ("sm80", False), ("sm90", False), ("sm80", True)],
    ids=["cpu", "sm80", "sm90", "sm80-small"],
    indirect=True,
)


@pytest.fixture(autouse=True)
def small(request, path):
    if not request.param:
        request.getfixturevalue("tiled")
    return request.param


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("flags", TRANSPOSES, ids=flags_id)
def test_every_transposition(device, mode, flags):
    pattern = random_pattern(2, 3, 5)
    a, b = operands(pattern, 32, mode, flags, 1, 40, device, torch.bfloat16)
    check_matmul(pattern, 32, mode, flags, a, b)


@pytest.mark.parametrize("block", BLOCKS)
def test_every_block_size_and_dtype(device, dtype, block):
    """With its gradients, one mode runs all three."""
    pattern = random_pattern(1, 256 // block + 1, 256 // block, 0.3)
    check_matmul(
        pattern, block, "dsd", PLAIN, *operands(pattern, block, "dsd", PLAIN, 2, 24, device, dtype)
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("free", [1, 8, 65, 262])
def test_any_size_on_the_free_axis(device, mode, free):
    pattern = random_pattern(1, 4, 3)
    check_matmul(
        pattern, 16, mode, PLAIN, *operands(pattern, 16, mode, PLAIN, 2, free, device, torch.half)
    )


@settings(max_examples=20)
@given(data=st.data())
def test_random_layouts_shapes_and_strides(device, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    block = data.draw(st.sampled_from(BLOCKS))
    side = st.integers(1, 300 // block)
    shape = data.draw(st.tuples(st.integers(1, 2), side, side))
    pattern = torch.rand(shape) < data.draw(st.sampled_from([0.3, 0.05, 0.9]))
    mode, flags = data.draw(st.sampled_from(MODES)), data.draw(st.sampled_from(TRANSPOSES))
    dtype = data.draw(st.sampled_from([torch.half, torch.bfloat16, torch.float]))
    batch, free = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 140))
    inputs = operands(pattern, block, mode, flags, batch, free, device, dtype)
    a, b = (restride(x, data.draw(st.sampled_from(STRIDINGS))) for x in inputs)
    check_matmul(pattern, block, mode, flags, a, b)


@pytest.mark.large
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("kind", ["dense", "tril", "sparse"])
def test_many_tiles_for_each_multiprocessor(device, block, kind):
    size, free = (2304, 1160) if device.type == "cuda" else (384, 264)
    ones = torch.ones(2, size // block, size // block, dtype=torch.bool)
    pattern = {"dense": ones, "tril": ones.tril(), "sparse": torch.rand(ones.shape) < 0.1}[kind]
    for mode in ("dsd", "dds"):
        inputs = operands(pattern, block, mode, PLAIN, 2, free, device, torch.half)
        check_matmul(pattern, block, mode, PLAIN, *inputs)


@pytest.mark.parametrize("mode", MODES)
def test_operands_broadcast_over_batch_and_heads(device, mode):
    pattern = random_pattern(2, 3, 3)
    a, b = operands(pattern, 16, mode, PLAIN, 2, 16, device, torch.half)
    check_matmul(pattern, 16, mode, PLAIN, a[:1, :1].expand_as(a), b[:1].expand_as(b))
    check_matmul(pattern, 16, mode, PLAIN, a[:1].expand_as(a), b[:, :, :1].expand_as(b))


def test_one_tensor_as_both_operands(device):
    pattern, x = random_pattern(1, 3, 3), torch.randn(1, 1, 48, 24, device=device).half()
    check_matmul(pattern, 16, "sdd", (False, True, False), x, x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "stored", "batch", "free"),
    [
        ((1, 2, 2), True, 0, 8),
        ((1, 2, 2), True, 1, 0),
        ((2, 2, 2), False, 1, 8),
        ((1, 0, 2), True, 1, 8),
        ((1, 2, 0), True, 1, 8),
        ((0, 2, 2), True, 1, 8),
    ],
)
def test_empty(device, deterministic, mode, shape, stored, batch, free):
    pattern = torch.full(shape, stored)
    check_matmul(
        pattern,
        16,
        mode,
        PLAIN,
        *operands(pattern, 16, mode, PLAIN, batch, free, device, torch.half),
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("striding", STRIDINGS)
def test_out_is_overwritten_and_its_surroundings_are_not(device, mode, striding):
    pattern = random_pattern(1, 3, 4)
    op = blocksparse.matmul(pattern, 16, mode)
    a, b = operands(pattern, 16, mode, PLAIN, 2, 20, device, torch.half)
    expected = op(a, b)
    out = restride(torch.full_like(expected, torch.nan), striding)
    assert op(a, b, out=out) is out
    assert torch.equal(out, expected)
    storage = out.new_empty(0).set_(out.untyped_storage())
    assert storage.isfinite().sum() == out.numel()


def test_out_with_aligned_rows_that_end_within_a_vector(device):
    a, b = (
        torch.ones(1, 1, 16, 16, device=device).half(),
        torch.ones(1, 1, 16, 21, device=device).half(),
    )
    buffer = torch.zeros(1, 1, 16, 32, device=device).half()
    blocksparse.matmul(torch.ones(1, 1), 16, "dsd")(a, b, out=buffer[..., :21])
    assert (buffer[..., :21] == 16).all()
    assert (buffer[..., 21:] == 0).all()


def test_out_may_be_an_operand(device):
    pattern = torch.ones(1, 10, 10, dtype=torch.bool)
    op = blocksparse.matmul(pattern, 16, "dsd")
    a, b = operands(pattern, 16, "dsd", PLAIN, 1, 16, device, torch.half)
    expected = op(a, b)
    assert torch.equal(op(a, b, out=b), expected)


@pytest.mark.parametrize("out_needs_grad", [False, True])
def test_gradients_through_a_reused_out(device, out_needs_grad):
    pattern = random_pattern(1, 2, 2)
    op = blocksparse.matmul(pattern, 16, "dsd")
    a, b = (
        x.requires_grad_() for x in operands(pattern, 16, "dsd", PLAIN, 1, 8, device, torch.float)
    )
    out = torch.empty_like(b).requires_grad_(out_needs_grad)
    for _ in range(2):
        incoming = torch.randn_like(out)
        result = op(a, b, out=out)
        assert result.data_ptr() == out.data_ptr()
        assert torch.equal(out, op(a, b))
        grads = torch.autograd.grad(result, [a, b, out][: 2 + out_needs_grad], incoming)
        expected = (*torch.autograd.grad(op(a, b), [a, b], incoming), incoming)
        torch.testing.assert_close(grads, expected[: len(grads)])


@pytest.mark.parametrize("inner", [8, 16, 48, 65, 262])
def test_sdd_of_ones_counts_the_inner_axis(device, dtype, inner):
    a = torch.ones(1, 1, 32, inner, device=device, dtype=dtype)
    assert (blocksparse.matmul(torch.eye(2), 16, "sdd")(a, a.mT.contiguous()) == inner).all()


def test_gradient_of_a_sum(device, dtype):
    a, b = (torch.ones(1, 1, 16, 16, device=device, dtype=dtype, requires_grad=True) for _ in "ab")
    blocksparse.matmul(torch.ones(1, 1), 16, "sdd")(a, b).sum().backward()
    assert (a.grad == 16).all()
    assert (b.grad == 16).all()


def test_an_empty_block_row_overwrites_nan(device, dtype):
    a, b = (torch.ones(1, 1, rows, 16, device=device, dtype=dtype) for rows in (16, 32))
    out = torch.full_like(b, torch.nan)
    blocksparse.matmul(torch.tensor([[1, 0], [0, 0]]), 16, "dsd")(a, b, out=out)
    assert (out[0, 0, :16] == 16).all()
    assert (out[0, 0, 16:] == 0).all()


def test_nan_in_the_packed_operand_stays_in_its_row(device):
    pattern = torch.eye(4, dtype=torch.bool)[None]
    a, b = operands(pattern, 16, "dsd", PLAIN, 1, 8, device, torch.half)
    a[0, 0, 0, 0] = torch.nan
    rows = blocksparse.matmul(pattern, 16, "dsd")(a, b)[0, 0].isnan().any(1)
    assert rows.nonzero().tolist() == [[0]]


@pytest.mark.parametrize("mode", MODES)
def test_tf32_follows_the_switch_of_torch(path, device, mode, request):
    pattern = random_pattern(1, 3, 3)
    a, b = operands(pattern, 16, mode, PLAIN, 1, 40, device, torch.float)
    exact = reference.matmul(a.double(), b.double(), pattern, 16, mode)
    op = blocksparse.matmul(pattern, 16, mode)
    assert (op(a, b) - exact).norm() < 1e-6 * exact.norm()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    error = (op(a, b) - exact).norm() / exact.norm()
    assert error < 1e-6 if path == "cpu" else 1e-5 < error < 5e-4


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["dsd", "sdd"])
def test_offsets_past_2_to_the_31(path, mode):
    if path == "cpu":
        pytest.skip("needs 10 GB")
    pattern = torch.ones(1, 8, 8, dtype=torch.bool)
    op = blocksparse.matmul(pattern, 128, mode)
    a, b = (x.round() for x in operands(pattern, 128, mode, PLAIN, 1, 8, "cuda", torch.half))
    result = op(a.repeat(2050, 1, 1, 1), b.repeat(2050, 1, 1, 1))
    assert torch.equal(result[-1:], op(a, b))
    torch.cuda.empty_cache()


@pytest.mark.parametrize("flags", TRANSPOSES, ids=flags_id)
@pytest.mark.parametrize(("block", "inner"), [(16, 1), (16, 512), (32, 45), (64, 128)])
def test_a_small_sdd_in_fp32(path, device, launches, small, flags, block, inner):
    assert_exact(random_pattern(2, 3, 4), block, "sdd", flags, 2, inner, device, torch.float)
    assert path == "cpu" or ("small_sdd_f32" in launches()) == small


@pytest.mark.parametrize("flags", TRANSPOSES, ids=flags_id)
def test_a_small_sdd_in_squares_of_cells(path, device, launches, one_multiprocessor, small, flags):
    """The layout ends within a square."""
    assert_exact(random_pattern(2, 3, 5), 16, "sdd", flags, 2, 45, device, torch.float)
    assert path == "cpu" or ("small_sdd_f32<2>" in launches()) == small
