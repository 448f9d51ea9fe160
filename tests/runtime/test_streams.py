"""Every operation runs on the current stream alone, and can be captured in a CUDA graph."""

import pytest
import torch

from tests import integration
from tests.samples import DIFFERENTIABLE, SAMPLES, Make, evaluate

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("deterministic")]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_graph_capture(name):
    function, inputs = SAMPLES[name](Make(torch.device("cuda"), torch.bfloat16))
    integration.assert_replays(function, *inputs)


@pytest.mark.parametrize("name", SAMPLES)
def test_side_stream_whose_inputs_are_late(name):
    """A kernel on any other stream would run during the wait, and read NaNs."""
    function, inputs = SAMPLES[name](Make(torch.device("cuda"), torch.bfloat16))
    expected = evaluate(function, inputs, name in DIFFERENTIABLE)
    late = [torch.full_like(x, torch.nan) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        evaluate(function, late, name in DIFFERENTIABLE)  # new memory would make the host wait
        torch.cuda._sleep(50_000_000)
        for x, value in zip(late, inputs, strict=True):
            x.copy_(value)
        results = evaluate(function, late, name in DIFFERENTIABLE)
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
