"""A call that fails leaves nothing behind, and the next one works."""

import gc
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.samples import DIFFERENTIABLE, SAMPLES, Make, device_bytes_held, evaluate

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("deterministic")]


class FailingAllocator(TorchDispatchMode):
    """Lets `spare` uninitialised tensors be made, then runs out of memory."""

    def __init__(self, spare):
        super().__init__()
        self.spare = spare

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "thinops":  # run its launcher, and the C code's workspace, under us
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        if "empty" in op.name():
            self.spare -= 1
            if self.spare < 0:
                raise torch.OutOfMemoryError
        return op(*args, **(kwargs or {}))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", SAMPLES)
def test_each_allocation_may_fail(device, name):
    sample = (*SAMPLES[name](Make(device, torch.bfloat16)), name in DIFFERENTIABLE)
    expected = evaluate(*sample)
    gc.collect()
    held = device_bytes_held()
    for spare in itertools.count():
        try:
            with FailingAllocator(spare):
                assert_same(evaluate(*sample), expected)
            break
        except torch.OutOfMemoryError:
            pass
        assert_same(evaluate(*sample), expected)
    gc.collect()
    assert spare > 0 and device_bytes_held() <= held


@pytest.mark.gpu
@pytest.mark.parametrize("name", SAMPLES)
def test_device_that_is_really_full(name):
    sample = (*SAMPLES[name](Make(torch.device("cuda"), torch.bfloat16)), name in DIFFERENTIABLE)
    expected = evaluate(*sample)
    torch.cuda.empty_cache()
    ballast = []
    torch.cuda.set_per_process_memory_fraction(0.0)  # no more than this process has now
    try:
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(1, device="cuda"))
        with pytest.raises(torch.OutOfMemoryError):
            evaluate(*sample)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    ballast.clear()
    assert_same(evaluate(*sample), expected)


@pytest.mark.parametrize("name", SAMPLES)
def test_after_a_refused_call(device, name):
    function, inputs = SAMPLES[name](Make(device, torch.bfloat16))
    backward = name in DIFFERENTIABLE
    expected = evaluate(function, inputs, backward)
    for index, x in enumerate(inputs):
        sinks = (name, index) == ("attention cached", 4)  # which may be of any floating dtype
        for spoiled in (x.cfloat() if sinks else x.double(), x[None, None, None]):
            with pytest.raises((TypeError, ValueError)):
                evaluate(function, [*inputs[:index], spoiled, *inputs[index + 1 :]], backward)
            assert_same(evaluate(function, inputs, backward), expected)
