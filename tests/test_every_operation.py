"""What a training loop may do to any operation."""

import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests import integration
from tests.accuracy import STRIDINGS, restride
from tests.samples import DIFFERENTIABLE, SAMPLES, Make, device_bytes_held, evaluate


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def make(request, deterministic):
    return Make(torch.device(request.param), torch.bfloat16)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", SAMPLES)
def test_inference_mode(make, name):
    with torch.inference_mode():
        function, inputs = SAMPLES[name](make)
        y = function(*inputs)
    torch.manual_seed(0)
    assert_same([y], evaluate(*SAMPLES[name](make), backward=False))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_training_after_a_first_call_in_inference_mode(make, name):
    function, inputs = SAMPLES[name](make)
    with torch.inference_mode():
        y = function(*inputs)
    torch.testing.assert_close(evaluate(function, inputs)[0], y)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_activation_checkpointing(make, name):
    function, inputs = SAMPLES[name](make)
    recomputed = evaluate(lambda *x: checkpoint(function, *x, use_reentrant=False), inputs)
    assert_same(recomputed, evaluate(function, inputs))


@pytest.mark.parametrize("name", SAMPLES)
def test_autocast_to_the_inputs_dtype_changes_nothing(make, name):
    sample = (*SAMPLES[name](make), name in DIFFERENTIABLE)
    with torch.autocast(make.device.type, make.dtype):
        results = evaluate(*sample)
    assert_same(results, evaluate(*sample))


@pytest.mark.parametrize("name", SAMPLES)
def test_calls_from_several_threads(make, name):
    function, inputs = SAMPLES[name](make)
    batches = [[x * (i + 1) / 8 for x in inputs] for i in range(12)]

    def step(batch):
        return evaluate(function, batch, name in DIFFERENTIABLE)

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(step, batches)), list(map(step, batches)))


@pytest.mark.parametrize("name", SAMPLES)
def test_calls_leak_nothing(make, name):
    sample = (*SAMPLES[name](make), name in DIFFERENTIABLE)
    calls = 100

    def held_after_calls():
        for _ in range(calls):
            evaluate(*sample)
        gc.collect()
        sys._clear_type_cache()  # it holds on to the names that torch looks up
        return sys.getallocatedblocks(), device_bytes_held()

    (objects, device_bytes), later = held_after_calls(), held_after_calls()
    assert later[0] - objects < calls / 2 and later[1] <= device_bytes


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_compiles_with_dynamic_shapes(name):
    function, inputs = SAMPLES[name](Make(torch.device("cpu"), torch.float32))
    integration.assert_compiles(function, *inputs, dynamic=True)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_compiles_to_cuda_graphs(name):
    function, inputs = SAMPLES[name](Make(torch.device("cuda"), torch.float32))
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for step in range(4):  # a warm-up, the recording, then replays
        batch = [x * (step + 1) / 4 for x in inputs]
        expected = evaluate(function, batch)
        torch.testing.assert_close(evaluate(compiled, batch), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("striding", STRIDINGS)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_saved_tensor_hooks_may_change_strides(device, deterministic, name, striding):
    function, inputs = SAMPLES[name](Make(device, torch.bfloat16))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: restride(x, striding)):
        results = evaluate(function, inputs)
    torch.testing.assert_close(results, evaluate(function, inputs))


def test_launches_are_logged(path, device, launches):
    evaluate(*SAMPLES["cross entropy"](Make(device, torch.bfloat16)), backward=False)
    names = launches()
    assert names == [] if path == "cpu" else all(re.match(r"loss/\w+\.cu: \w", n) for n in names)
    assert ("loss/" in names) == (path != "cpu")
    assert launches() == []
