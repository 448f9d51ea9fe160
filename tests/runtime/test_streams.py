"""Every operation runs on the current stream alone, and can be captured in a CUDA graph."""

import pytest
import torch

from tests import integration
from tests.processes import run_code
from tests.samples import DIFFERENTIABLE, SAMPLES, Make, evaluate
from tools.extension import ROOT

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


@pytest.mark.slow
def test_green_context_whose_inputs_are_late():
    """In a process of its own, which the context's streams and memory end with."""
    pytest.importorskip("torch.cuda.green_contexts")
    run_code(
        """
        import torch
        from torch.cuda.green_contexts import GreenContext
        from tests.samples import SAMPLES, Make, evaluate

        make = Make(torch.device("cuda"), torch.bfloat16)
        samples = [sample(make) for sample in SAMPLES.values()]
        expected = [evaluate(*sample, backward=False) for sample in samples]
        context = GreenContext.create(num_sms=16, device_id=0)
        torch.cuda.synchronize()
        context.set_context()
        for (function, inputs), right in zip(samples, expected):
            late = [torch.full_like(x, torch.nan) for x in inputs]
            evaluate(function, late, backward=False)  # new memory would make the host wait
            torch.cuda._sleep(50_000_000)
            for x, value in zip(late, inputs):
                x.copy_(value)
            torch.testing.assert_close(evaluate(function, late, backward=False), right)
        context.pop_context()
    """,
        cwd=ROOT,
    )
