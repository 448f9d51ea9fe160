import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.accuracy import STRIDINGS, restride
from tests.blocksparse.helpers import BLOCKS, check_softmax, random_pattern
from thinops import blocksparse
from thinops._extension import C


@pytest.fixture(autouse=True, params=[False, True], ids=["general", "short-rows"])
def short_rows(request):
    C.force_specialist("short-rows", request.param)
    yield request.param
    C.force_specialist("short-rows", None)


def logits(pattern, block, device, dtype, batch=1):
    return (3 * torch.randn(batch, int(pattern.sum()), block, block, device=device)).to(dtype)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_every_block_size_and_dtype(device, dtype, block, is_causal):
    pattern = random_pattern(2, 128 // block + 1, 128 // block + 2)
    check_softmax(pattern, block, logits(pattern, block, device, dtype), None, 0.4, is_causal)


@pytest.mark.parametrize("extent", [0, 1, 21, 200])
def test_relative_logits(device, dtype, extent):
    pattern = random_pattern(2, 4, 5)
    rel_logits = torch.randn(2, 2, 64, extent, device=device).to(dtype)
    check_softmax(pattern, 16, logits(pattern, 16, device, dtype, 2), rel_logits, 0.5)


def test_gradient_of_the_relative_logits_alone(device):
    pattern = torch.ones(1, 2, 2, dtype=torch.bool)
    a = logits(pattern, 16, device, torch.float)
    rel_logits = torch.randn(1, 1, 32, 8, device=device, requires_grad=True)
    op = blocksparse.softmax(pattern, 16)
    (alone,) = torch.autograd.grad(op(a, rel_logits=rel_logits), rel_logits, a)
    y = op(a.clone().requires_grad_(), rel_logits=rel_logits)
    assert torch.equal(alone, torch.autograd.grad(y, rel_logits, a)[0])
    assert alone.any()


@pytest.mark.parametrize("columns", [40, 400, 2500])
def test_long_rows(device, columns):
    pattern = torch.ones(1, 1, columns, dtype=torch.bool)
    check_softmax(pattern, 16, logits(pattern, 16, device, torch.bfloat16))


@pytest.mark.parametrize("is_causal", [False, True])
def test_one_long_row_among_short_ones(device, dtype, is_causal):
    pattern = torch.eye(70, dtype=torch.bool)[None]
    pattern[0, 50] = True
    check_softmax(pattern, 16, logits(pattern, 16, device, dtype), is_causal=is_causal)


@pytest.mark.parametrize(("block", "rows"), [(16, 40), (32, 20), (128, 7)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_rows_of_every_length(path, device, dtype, launches, short_rows, block, rows, is_causal):
    """From one block to three rounds of a warp."""
    pattern = torch.ones(1, rows, 2176 // block, dtype=torch.bool).tril()
    pattern[0, 1] = True
    check_softmax(pattern, block, logits(pattern, block, device, dtype, 2), is_causal=is_causal)
    assert ("softmax_short_rows" in launches()) == (short_rows and path != "cpu")


@pytest.mark.parametrize("scale", [0, -1.5, 30.0])
def test_any_scale(device, scale):
    pattern = torch.ones(1, 3, 3, dtype=torch.bool).tril()
    check_softmax(pattern, 16, logits(pattern, 16, device, torch.float), None, scale, True)


def test_scale_as_a_tensor(device):
    op, a = blocksparse.softmax(torch.ones(1, 1), 16), torch.randn(1, 1, 16, 16, device=device)
    assert torch.equal(op(a, scale=torch.tensor([0.25], requires_grad=True)), op(a, scale=0.25))


def test_infinities_and_nan_behave_as_in_torch(device, dtype):
    pattern = torch.ones(1, 1, 3, dtype=torch.bool)
    a = logits(pattern, 16, device, dtype)
    a[0, :, 0] = -torch.inf
    a[0, :2, 1] = -torch.inf
    a[0, 1, 2, 3] = torch.inf
    a[0, 2, 3, 9] = torch.nan
    a[0, :, 4] = torch.finfo(dtype).min
    y = check_softmax(pattern, 16, a)
    assert y[0].isnan().all(2).all(0).nonzero().flatten().tolist() == [0, 2, 3]


def test_causal_entries_are_zero_whatever_they_held(device):
    a = torch.zeros(1, 1, 16, 16, device=device).masked_fill(
        torch.ones(16, 16, dtype=torch.bool, device=device).triu(1), torch.nan
    )
    y = blocksparse.softmax(torch.ones(1, 1), 16)(a, is_causal=True)[0, 0].cpu()
    assert not y.triu(1).any()
    torch.testing.assert_close(y, torch.ones(16, 16).tril() / torch.arange(1, 17)[:, None])


def test_gradient_of_a_sum(device, dtype):
    a = torch.zeros(1, 1, 16, 16, device=device, dtype=dtype, requires_grad=True)
    y = blocksparse.softmax(torch.ones(1, 1), 16)(a)
    y.sum().backward()
    assert (y == 1 / 16).all()
    assert not a.grad.any()


@pytest.mark.parametrize(("stored", "batch"), [(True, 0), (False, 1)])
def test_empty(device, stored, batch):
    pattern = torch.full((1, 2, 2), stored)
    a = logits(pattern, 16, device, torch.half, batch).requires_grad_()
    rel_logits = torch.ones(batch, 1, 32, 4, device=device).half().requires_grad_()
    y = blocksparse.softmax(pattern, 16)(a, rel_logits=rel_logits)
    y.sum().backward()
    assert y.shape == a.grad.shape == a.shape
    assert not rel_logits.grad.any()


@given(data=st.data())
def test_random_layouts_options_and_strides(device, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    block = data.draw(st.sampled_from(BLOCKS))
    heads, rows = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 200 // block))
    pattern = random_pattern(heads, rows, data.draw(st.integers(1, 600 // block)))
    dtype = data.draw(st.sampled_from([torch.half, torch.bfloat16, torch.float]))
    striding = st.sampled_from(STRIDINGS)
    a = restride(logits(pattern, block, device, dtype, 2), data.draw(striding))
    rel_logits = None
    if extent := data.draw(st.sampled_from([0, 5, 130])):
        rel_logits = torch.randn(2, heads, rows * block, extent, device=device).to(dtype)
        rel_logits = restride(rel_logits, data.draw(striding))
    check_softmax(pattern, block, a, rel_logits, 0.3, data.draw(st.booleans()))


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    pattern = torch.ones(1, 8, 8, dtype=torch.bool)
    op, a = blocksparse.softmax(pattern, 128), logits(pattern, 128, "cuda", torch.half)
    y = op(a.repeat(2050, 1, 1, 1))
    assert torch.equal(y[-1], y[0])
    torch.testing.assert_close(y[:1], op(a))  # a small batch sums in another order
    del y
    torch.cuda.empty_cache()
