"""merge_attention."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import thinops
from tests import integration
from tests.accuracy import compare
from tests.attention.helpers import qkv, sinks_for
from thinops.reference import attention as reference


@settings(max_examples=8)
@given(
    cuts=st.lists(st.integers(0, 90), max_size=3),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    with_sinks=st.booleans(),
)
def test_parts_merge_into_the_whole(device, cuts, dtype, with_sinks):
    """Some rows are empty in one part, and the first ten in all."""
    mask = torch.ones(40, 90, dtype=torch.bool, device=device).tril(50)
    mask[:10] = False

    def merged(q, k, v, sinks=None):
        parts = []
        for keys in (slice(*ends) for ends in pairwise([0, *sorted(cuts), 90])):
            options = {"mask": mask[:, keys], "sinks": None if parts else sinks}
            parts.append(thinops.attention(q, k[:, keys], v[:, keys], return_lse=True, **options))
        return thinops.merge_attention(*zip(*parts, strict=True))

    def whole(q, k, v, sinks=None):
        return reference.attention(q, k, v, mask=mask, sinks=sinks, return_lse=True)

    inputs = qkv(device, dtype, 40, 90, size=32, heads=8, kv_heads=2)
    o, lse = compare(merged, whole, *inputs, *[sinks_for(inputs[0], 70)] * with_sinks)
    assert (o.dtype, lse.dtype) == (dtype, torch.float32)


def test_a_row_that_is_empty_in_every_part():
    outputs = [torch.ones(2, 3, requires_grad=True) for _ in range(2)]
    lses = [torch.tensor([-torch.inf, x], requires_grad=True) for x in (-torch.inf, 1e30)]
    o, lse = thinops.merge_attention(outputs, lses)
    assert o.tolist() == [[0] * 3, [1] * 3] and torch.equal(lse, lses[1])
    gradients = torch.autograd.grad((o, lse), outputs + lses, (torch.ones(2, 3), torch.ones(2)))
    assert [x.view(2, -1)[:, 0].tolist() for x in gradients] == [[0, 0], [0, 1], [0, 0], [0, 1]]


def test_a_float32_total_stays_float32():
    o, lse = torch.ones(2, 3), torch.zeros(2)
    assert thinops.merge_attention([o.bfloat16(), o], [lse, lse])[0].dtype == torch.float32


def merged_pair(first, second, first_lse, second_lse):
    o, lse = thinops.merge_attention([first, second], [first_lse, second_lse])
    return o + lse[..., None]


def test_compiles():
    inputs = *torch.randn(2, 1, 5, 2, 8), *torch.randn(2, 1, 5, 2)
    integration.assert_compiles(merged_pair, *inputs)


@pytest.mark.gpu
def test_streams_and_graphs():
    inputs = *torch.randn(2, 1, 5, 2, 8), *torch.randn(2, 1, 5, 2)
    integration.assert_replays(merged_pair, *(x.cuda() for x in inputs))


OUT, LSE = torch.zeros(1, 5, 2, 8), torch.zeros(1, 5, 2)


@pytest.mark.parametrize(
    ("outputs", "lses", "error", "message"),
    [
        (OUT, [LSE], TypeError, "outputs must be a sequence of tensors, got Tensor"),
        ([], [], ValueError, "at least 1, got 0 and 0"),
        ([OUT, OUT], [LSE], ValueError, "same length, at least 1, got 2 and 1"),
        ([OUT], [None], TypeError, r"lses\[0\] must be a tensor"),
        ([OUT.int()], [LSE], TypeError, r"outputs\[0\] must have a floating dtype"),
        ([OUT, OUT[:, :1]], [LSE, LSE], ValueError, r"outputs\[1\] must have shape \(1, 5, 2, 8\)"),
        ([OUT], [LSE.mT], ValueError, r"lses\[0\] must have shape \(1, 5, 2\), got \(1, 2, 5\)"),
        ([OUT], [LSE.to("meta")], ValueError, r"lses\[0\] must be on cpu, got meta"),
    ],
)
def test_bad_arguments(outputs, lses, error, message):
    with pytest.raises(error, match=message):
        thinops.merge_attention(outputs, lses)
