import numpy as np
import pytest
import torch

from thinops import blocksparse
from thinops.blocksparse import Layout, layouts, matmul, softmax

ONES = torch.ones(1, 4, 2)
PACKED, DENSE = torch.ones(1, 8, 32, 32), torch.ones(1, 1, 64, 8)
DSD, SOFTMAX = matmul(ONES, 32, "dsd"), softmax(ONES, 32)
TRAINED = PACKED.clone().requires_grad_()

CASES = [
    (ValueError, "block must be 16, 32, 64 or 128, got 8", lambda: matmul(ONES, 8, "sdd", "cpu")),
    (ValueError, "got 512", lambda: softmax(ONES, 512, "cpu")),
    (TypeError, "block must be an integer", lambda: Layout(ONES, 16.0)),
    (TypeError, "block must be given", lambda: softmax(ONES)),
    (ValueError, r"that of the Layout \(16\), got 32", lambda: softmax(Layout(ONES, 16), 32)),
    (TypeError, "tensor or a NumPy array, got list", lambda: Layout([[1]], 16)),
    (TypeError, "bool, integer or float", lambda: Layout(np.ones((1, 1), complex), 16)),
    (TypeError, "dense tensor", lambda: Layout(ONES.to_sparse(), 16)),
    (ValueError, r"\[H, R, C\] or \[R, C\]", lambda: Layout(torch.ones(3), 16)),
    (ValueError, "0 for absent", lambda: Layout(torch.tensor([[0, -torch.inf]]), 16)),
    (TypeError, "mode must be given", lambda: matmul(ONES, 16)),
    (NotImplementedError, "got 'ssd'", lambda: matmul(ONES, 16, "ssd")),
    (
        ValueError,
        r"b must have shape .* \(1, 8, 32, 32\), got \(1, 1, 128, 64\)",
        lambda: matmul(ONES, 32, "dds")(torch.ones(1, 1, 8, 128), torch.ones(1, 1, 128, 64)),
    ),
    (
        ValueError,
        r"b must have shape \[Z, H, K, N\]",
        lambda: DSD(PACKED, DENSE.repeat(1, 2, 1, 1)),
    ),
    (ValueError, r"\(1, 1, 64, 8\), got \(2,", lambda: DSD(PACKED, DENSE.repeat(2, 1, 1, 1))),
    (ValueError, r"got \(1, 1, 63, 8\)", lambda: DSD(PACKED, DENSE[:, :, 1:])),
    (ValueError, "b must have shape", lambda: DSD(PACKED, DENSE[0])),
    (
        ValueError,
        r"b must have shape \[Z, H, N, K\] = \(1, 1, 64, 9\)",
        lambda: matmul(ONES, 32, "sdd", trans_b=True)(torch.ones(1, 1, 128, 9), DENSE),
    ),
    (TypeError, "a must be a tensor", lambda: DSD(None, DENSE)),
    (TypeError, "b must have the dtype of a", lambda: DSD(PACKED, DENSE.half())),
    (TypeError, "float64", lambda: DSD(PACKED.double(), DENSE.double())),
    (TypeError, "a must be float16", lambda: DSD(PACKED.int(), DENSE.int())),
    (ValueError, "out must have shape", lambda: DSD(PACKED, DENSE, out=DENSE.clone())),
    (ValueError, "out must have shape", lambda: DSD(TRAINED, DENSE, out=torch.ones(2, 1, 128, 8))),
    (TypeError, "out must have the dtype", lambda: DSD(PACKED, DENSE, out=DENSE.half())),
    (TypeError, "out must have the dtype", lambda: DSD(TRAINED, DENSE, out=DENSE.half())),
    (ValueError, "share memory", lambda: DSD(PACKED, DENSE, torch.ones(1).expand(1, 1, 128, 8))),
    (ValueError, r"a must have shape .* \(1, 8, 32, 32\)", lambda: SOFTMAX(PACKED[:, 1:])),
    (ValueError, "rel_logits must have shape", lambda: SOFTMAX(PACKED, rel_logits=DENSE)),
    (ValueError, "the dtype of a", lambda: SOFTMAX(PACKED, rel_logits=DENSE.half())),
    (ValueError, "one element", lambda: SOFTMAX(PACKED, scale=torch.ones(2))),
    (TypeError, "scale must be a number", lambda: SOFTMAX(PACKED, scale="2")),
    (ValueError, "128 or more", lambda: blocksparse.sparsify_tensor(DENSE, ONES, 32)),
    (ValueError, "128 or more", lambda: blocksparse.mask_tensor(DENSE, ONES, 32)),
    (ValueError, r"\(\*, 8, 32, 32\)", lambda: blocksparse.densify_tensor(DENSE, ONES, 32)),
    (ValueError, "length must be at least 0", lambda: layouts.causal(-1, 16)),
    (ValueError, "radius must be at least 0", lambda: layouts.sliding_window(64, 16, radius=-1)),
    (ValueError, "a global block", lambda: layouts.longformer(64, 16, global_blocks=[-1])),
    (TypeError, "sequence of integers", lambda: layouts.bigbird(64, 16, global_blocks=2)),
    (ValueError, "summary . patterns", lambda: layouts.fixed(64, 16, summary=2, patterns=3)),
    (ValueError, "at least one size", lambda: layouts.variable(64, 16, windows=[])),
    (TypeError, "mask must be bool", lambda: layouts.from_mask(torch.ones(4, 4), 16)),
]


@pytest.mark.parametrize(("error", "message", "call"), CASES)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
def test_mixed_devices():
    with pytest.raises(ValueError, match="b must be on the device of a"):
        DSD(PACKED.cuda(), DENSE)
    with pytest.raises(ValueError, match="CPU tensor"):
        SOFTMAX(PACKED.cuda(), scale=torch.ones(1).cuda())
