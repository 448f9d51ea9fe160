"""Saturated softmaxes and huge scores, in each kernel of selection and of top-k."""

from functools import partial

import pytest
import torch

from tests.helpers import qkv
from tests.nsa.helpers import any_indices, check_select, same_indices, with_gradients
from thinops import nsa
from thinops._extension import C
from thinops.reference import nsa as reference

BF16 = torch.bfloat16
# (query rows, group, block size). Forward decodes up to 4 rows, and has only stragglers under 32.
# Hopper's backward gathers by TMA if the group is a multiple of 8.
KERNELS = pytest.mark.parametrize(
    ("rows", "group", "block_size"),
    [(2, 8, 64), (9, 3, 32), (9, 16, 64), (10, 16, 64), (33, 4, 64)],
    ids=["decode", "stragglers", "stragglers-tma", "two-pass", "union"],
)


@pytest.fixture(autouse=True)
def _two_passes(request):
    """Heads this narrow would not take them."""
    C.force_specialist("two-pass-selection", "two-pass" in request.node.name)
    yield
    C.force_specialist("two-pass-selection", None)


def small_integers(like):
    """Sums of their products are exact in any order, so what should cancel does."""
    return torch.randint(-3, 4, like.shape).to(like)


@KERNELS
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
def test_the_shapes_reach_their_kernels(path, device, launches, rows, group, block_size):
    q, k, v = qkv(device, BF16, rows, 170, heads=group, size=16)
    function = partial(nsa.select, block_indices=same_indices(q, k, [0, 1]), block_size=block_size)
    with_gradients(function, q, k, v)
    names, hopper = launches(), path == "sm90"
    assert ("decode_kernel" in names) == (rows == 2)
    two_passes = hopper and rows == 10
    assert ("select_qk_kernel" in names) == two_passes
    assert (f"select_union_{path}" in names) == (rows > 2 and not two_passes)
    assert ("select_partials_kernel" in names) == (rows in (9, 10) and not two_passes)
    assert ("select_dkdv_sm90_kernel" in names) == (hopper and group % 8 == 0)
    assert f"select_{path}.cu" in names
    assert ("select_pv_kernel" in names) == (not hopper or group >= 8)


@KERNELS
@pytest.mark.parametrize("lead", [100, 1e4])
def test_a_dominant_key_gives_its_value(device, dtype, rows, group, block_size, lead):
    q, k, v = qkv(device, dtype, rows, 170, heads=group, size=16)
    q[..., 0], k[..., 0], k[:, 70, :, 0] = 4, 0, lead + 20
    v = (v * 32).round() / 32
    indices = same_indices(q, k, [0, 70 // block_size, 2 * 64 // block_size])
    function = partial(nsa.select, block_indices=indices, block_size=block_size)
    incoming = small_integers(q)
    o, dq, dk, dv = with_gradients(function, q, k, v, incoming=incoming)
    expected_dv = torch.zeros_like(v)
    expected_dv[:, 70, 0] = incoming.float().sum((1, 2))
    assert torch.equal(o, v[:, 70:71].expand_as(o))
    torch.testing.assert_close(dv, expected_dv, rtol=0, atol=1e-30)
    assert dq.float().abs().max() < 1e-30 and dk.float().abs().max() < 1e-30


@KERNELS
def test_an_only_key_gives_its_value(device, dtype, rows, group, block_size):
    q, k, v = qkv(device, dtype, rows, heads=group, batch=3, size=16)
    function = partial(nsa.select, block_indices=same_indices(q, k, [0]), block_size=block_size)
    o, dq, _, _ = with_gradients(function, q, k, v)
    assert torch.equal(o[:, 0], v[:, 0].expand_as(o[:, 0]))
    assert dq[:, 0].abs().max() < 1e-5


@KERNELS
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(BF16, 133120), (BF16, 2.0**60 * 1.25), (torch.float16, 1001), (torch.float32, 133120)],
    ids=str,
)
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_tied_scores_share_the_weight(device, rows, group, block_size, dtype, size, sign):
    """Every row sees the same 64 keys, in one block or two."""
    q, k, v = qkv(device, dtype, rows, 64 + rows, heads=group)
    q, k, v = q.fill_(sign * size), k.fill_(size), small_integers(v)
    indices = same_indices(q, k, list(range(64 // block_size)))
    function = partial(nsa.select, block_indices=indices, block_size=block_size)
    incoming = small_integers(q)
    o, dq, _, dv = with_gradients(function, q, k, v, incoming=incoming)
    torch.testing.assert_close(o, v[:, :64].float().mean(1, keepdim=True).to(o).expand_as(o))
    shared = incoming.float().sum((1, 2)) / 64
    torch.testing.assert_close(dv[0, :64, 0], shared.to(dv).expand(64, -1))
    assert dq.isfinite().all()


def test_a_huge_score_in_a_block_that_is_not_chosen(device):
    """The forward over unions computes it, before the odd rows have seen any key."""
    q, k, v = qkv(device, BF16, 32, 160, heads=4, size=16)
    q[..., 0], k[..., 0], k[:, 5, :, 0] = 2.0**60, 0, 2.0**60
    indices = (torch.arange(32, device=device) % 2).view(1, 32, 1, 1)
    o = nsa.select(q, k, v, indices)
    assert torch.equal(o[:, ::2], v[:, 5:6].expand(1, 16, 4, 16))
    q[..., 0] = 0
    torch.testing.assert_close(o[:, 1::2], nsa.select(q, k, v, indices)[:, 1::2], rtol=0, atol=0.01)


def test_one_huge_token_gives_itself(device):
    x = torch.full((1, 1, 1, 64), 133120, dtype=BF16, device=device)
    function = partial(nsa.select, block_indices=same_indices(x, x, [0]))
    o, dq, dk, dv = with_gradients(function, x, x, x, incoming=torch.ones_like(x))
    assert torch.equal(o, x) and not dq.any() and not dk.any() and (dv == 1).all()


@KERNELS
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=["bf16", "fp32"])
def test_wide_normal_scores(device, dtype, rows, group, block_size):
    """Every other head has scores of about 1e5, so tiles mix both kinds of row."""
    q, k, v = qkv(device, dtype, rows, 150, heads=group)
    q[:, :, ::2] *= 300
    q[:, :, 1::2] /= 300
    k *= 300
    options = {"block_indices": any_indices(q, k, 3, block_size), "block_size": block_size}
    actual = with_gradients(partial(nsa.select, **options), q, k, v)
    incoming = torch.arange(q.numel(), device=device).view(q.shape).cos().to(dtype).double()
    doubles = (x.double() for x in (q, k, v))
    exact = with_gradients(partial(reference.select, **options), *doubles, incoming=incoming)
    tolerance = 0.005 if dtype == torch.float32 else 0.02
    for i in (0, 3):
        torch.testing.assert_close(actual[i].double(), exact[i], rtol=tolerance, atol=tolerance)
    assert actual[1].isfinite().all() and actual[2].isfinite().all()


@KERNELS
def test_scores_on_both_sides_of_the_fused_limit(device, rows, group, block_size):
    """A shared offset moves the row max from 0 to about 1000, and leaves the softmax broad."""
    q, k, v = qkv(device, torch.float16, rows, 150, heads=group, size=16)
    q[..., 0], k[..., 0] = torch.linspace(0, 50, group), 60
    check_select(q, k, v, any_indices(q, k, 3, block_size), block_size=block_size)


@pytest.mark.parametrize("size", [2.0**7, 2.0**17, 2.0**50])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=["bf16", "fp32"])
def test_topk_with_huge_scores(device, dtype, size):
    """Three heads split their weight over blocks 2, 4, 5 and 8, and one gives all of its to 7."""
    q = torch.zeros(1, 3, 4, 8, dtype=dtype, device=device)
    k = torch.zeros(1, 12, 1, 8, dtype=dtype, device=device)
    q[:, :, :3, 0] = q[:, :, 3, 1] = 1.25 * size
    k[:, [2, 4, 5, 8], :, 0] = k[:, 7, :, 1] = 1.375 * size
    options = {"block_size": 16, "scale": 0.3}
    _, lse = reference.compress(q.double(), k.double(), k.double(), 192, return_lse=True, **options)
    indices = nsa.topk(q, k, 192, lse.float(), block_counts=9, **options)
    assert (indices.cpu() == torch.tensor([0, 10, 11, 7, 2, 4, 5, 8, 1])).all()
