import pytest
import torch

from tests.accuracy import STRIDINGS, compare, restride
from tests.blocksparse.helpers import random_pattern
from thinops import blocksparse
from thinops.reference import blocksparse as reference

pytestmark = pytest.mark.filterwarnings("ignore:Sparse BSR tensor support")


def test_blocks_go_by_head_then_row_then_column(device):
    pattern = random_pattern(2, 3, 4)
    x = torch.randn(2, 2, 48, 64, device=device)
    blocks = [x[:, h, 16 * r :, 16 * c :][:, :16, :16] for h, r, c in pattern.nonzero()]
    packed = blocksparse.sparsify_tensor(x, pattern, 16)
    assert packed.is_contiguous()
    assert torch.equal(packed, torch.stack(blocks, 1))


@pytest.mark.parametrize("striding", STRIDINGS)
def test_packing_both_ways(device, dtype, striding):
    pattern = random_pattern(2, 2, 3)
    x = restride(torch.randn(2, 2, 70, 111, device=device).to(dtype), striding)
    (packed,) = compare(
        lambda x: blocksparse.sparsify_tensor(x, pattern, 32),
        lambda x: reference.sparsify(x, pattern, 32),
        x,
    )
    compare(
        lambda x: blocksparse.densify_tensor(x, pattern, 32, value=-torch.inf),
        lambda x: reference.densify(x, pattern, 32, -torch.inf),
        restride(packed.detach(), striding),
    )


@pytest.mark.parametrize("kind", [torch.bool, torch.int64, torch.float64])
def test_any_dtype(device, kind):
    x = (torch.rand(1, 1, 32, 32, device=device) * 9 - 4).long().to(kind)
    layout = blocksparse.Layout(torch.eye(2), 16)
    dense = blocksparse.densify_tensor(blocksparse.sparsify_tensor(x, layout), layout)
    assert dense.dtype == kind
    assert torch.equal(dense, blocksparse.mask_tensor(x, layout))


def test_mask_tensor_fills_absent_blocks_only(device):
    x = torch.randn(2, 1, 35, 40, device=device, requires_grad=True)
    absent = torch.zeros_like(x, dtype=torch.bool)
    absent[:, :, :16, 16:32] = True
    masked = blocksparse.mask_tensor(x, torch.ones(2, 2).tril(), 16, value=-5)
    assert torch.equal(masked, x.masked_fill(absent, -5))
    assert torch.equal(torch.autograd.grad(masked.sum(), x)[0], (~absent).float())


@pytest.mark.parametrize(("stored", "batch"), [(True, 0), (False, 1)])
def test_empty(device, stored, batch):
    pattern, x = torch.full((2, 2), stored), torch.ones(batch, 1, 32, 32, device=device)
    packed = blocksparse.sparsify_tensor(x, pattern, 16)
    assert packed.shape == (batch, 4 * stored, 16, 16)
    assert torch.equal(blocksparse.densify_tensor(packed, pattern, 16), 0 * x)


def test_bsr_both_ways(device):
    pattern = random_pattern(1, 4, 3)
    layout = blocksparse.Layout(torch.cat([pattern, pattern.flip(1)]), 16)
    packed = torch.randn(3, layout.nnz, 16, 16, device=device)
    bsr, dense = blocksparse.to_bsr(packed, layout), blocksparse.densify_tensor(packed, layout)
    assert torch.equal(bsr.to_dense(), dense)
    for source in (bsr, dense.to_sparse_bsr(16)):
        values, found = blocksparse.from_bsr(source)
        assert found == layout
        assert torch.equal(values, packed)


@pytest.mark.parametrize("leading", [(), (2,)])
def test_bsr_with_fewer_dimensions(leading):
    x = torch.block_diag(*torch.randn(3, 32, 32)).repeat(*leading, 1, 1)
    dense = blocksparse.densify_tensor(*blocksparse.from_bsr(x.to_sparse_bsr(32)))
    assert torch.equal(dense, x.view(1, -1, 96, 96))


def test_what_bsr_and_layouts_cannot_express():
    with pytest.raises(ValueError, match=r"every head, got \[1, 0\]"):
        blocksparse.to_bsr(torch.ones(1, 1, 16, 16), torch.tensor([[[1]], [[0]]]), 16)
    with pytest.raises(TypeError, match="BSR tensor"):
        blocksparse.from_bsr(torch.ones(16, 16))
    with pytest.raises(ValueError, match="got 16 x 32"):
        blocksparse.from_bsr(torch.ones(32, 32).to_sparse_bsr((16, 32)))
    with pytest.raises(ValueError, match="every batch entry"):
        blocksparse.from_bsr(
            torch.stack([torch.eye(32), torch.eye(32).flip(0)])[:, None].to_sparse_bsr(16)
        )
    unsorted = torch.sparse_bsr_tensor(
        [0, 2], [1, 0], torch.ones(2, 16, 16), (16, 32), check_invariants=False
    )
    with pytest.raises(ValueError, match="ascending"):
        blocksparse.from_bsr(unsorted)
