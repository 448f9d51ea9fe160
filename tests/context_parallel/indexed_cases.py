"""`indexed_attention` over ranks. Every rank draws the same whole problem."""

from functools import partial

import pytest
import torch

import thinops
from tests.accuracy import assert_accurate, compare
from tests.context_parallel.attention_cases import documents
from tests.helpers import offsets
from tests.nsa.helpers import noise
from tests.nsa.test_indexed import loss_and_gradients, problem
from thinops.reference.indexed import indexed_attention as reference


def check(ranks, inputs, **options):
    def split(*x, **options):
        parts = map(ranks.own, x)
        o, loss = thinops.indexed_attention(*parts, **options, process_group=ranks.group)
        return ranks.whole(o), loss

    functions = (partial(function, **options, loss=False) for function in (split, reference))
    compare(*functions, *inputs, noise=noise(inputs[0].dtype))
    runs = (split, inputs), (reference, [x.double() for x in inputs]), (reference, inputs)
    losses = [loss_and_gradients(*run, **options) for run in runs]
    for name, *results in zip(("loss", "dq_index", "dk_index"), *losses, strict=True):
        assert_accurate(name, *results, factor=3, noise=8 * noise(torch.float32))


def both_stages(ranks):
    """No block ends with a rank."""
    rows = 100 // ranks.count
    tokens = ranks.count * rows
    packed = {"cu_seqlens": offsets(documents(tokens, rows), ranks.device)}
    for dtype, shape, options in (
        (torch.float32, {"batch": 2}, {"scale": 0.3, "index_scale": 0.125}),
        (torch.float32, {"heads": 3, "index_heads": 3}, packed),
        (torch.float32, {"heads": 1}, {"dense": True, **packed}),
        (torch.bfloat16, {"batch": 2}, {}),
        (torch.float16, {}, {"dense": True}),
    ):
        inputs = problem(ranks.device, dtype, tokens, **shape)
        check(ranks, inputs, block_size=16, block_counts=2, **options)


def refusals(ranks):
    inputs = problem("cpu", torch.float32, 4, 20)
    with pytest.raises(NotImplementedError, match="the same tokens in q and k"):
        thinops.indexed_attention(*inputs, process_group=ranks.group)


CASES = (both_stages,)
