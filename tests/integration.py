"""Checks that every operation must pass to work with the rest of torch."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


def _leaves(inputs):
    return [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]


def _step(function, leaves):
    """`function` returns one tensor. Gives that and the gradients."""
    y = function(*leaves)
    incoming = torch.arange(y.numel(), device=y.device).view(y.shape).cos().to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], incoming)


def assert_compiles(function, *inputs, **options):
    torch.compiler.reset()
    # Inductor's CPU code takes long to compile, and is not what is under test.
    options.setdefault("backend", "inductor" if inputs[0].is_cuda else "aot_eager")
    compiled = torch.compile(function, fullgraph=True, **options)
    torch.testing.assert_close(_step(compiled, _leaves(inputs)), _step(function, _leaves(inputs)))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "thinops":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def assert_opcheck(function, *inputs):
    """Runs torch.library.opcheck on each registered op that forward and backward reach."""
    leaves = _leaves(inputs)
    with _Recorder() as forward:
        function(*leaves)
    with _Recorder() as both:
        _step(function, leaves)
    assert 0 < len(forward.calls) < len(both.calls)
    for index, (op, args) in enumerate(both.calls):
        differentiable = index < len(forward.calls)
        args = [
            x.detach().requires_grad_(differentiable and x.requires_grad)
            if torch.is_tensor(x)
            else x
            for x in args
        ]
        torch.library.opcheck(op, tuple(args))


def assert_replays(function, *inputs):
    """On a side stream with no host synchronisation, then as a CUDA graph on new values."""
    leaves = _leaves(inputs)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        _step(function, leaves)
        torch.cuda.set_sync_debug_mode("error")
        try:
            _step(function, leaves)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = _step(function, leaves)
    for x in leaves:
        if x.requires_grad:
            x.detach().mul_(-0.5)
    graph.replay()
    torch.testing.assert_close(results, _step(function, _leaves(leaves)))


def assert_no_second_derivative(function, *inputs):
    leaves = _leaves(inputs)
    (grad,) = torch.autograd.grad(function(*leaves).sum(), leaves[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (grad.sum() + leaves[0].sum()).backward()
