"""The operations with the rest of torch."""

import gc

import pytest
import torch

from tests import integration
from thinops import blocksparse


class Attention:
    """Uses every operation, on a layout that nothing has used before."""

    count = 0

    def __init__(self):
        Attention.count += 1
        pattern = torch.ones(2, 3, 3).tril()
        pattern[:, 0, 2] = pattern[1, 1, 2] = 1
        pattern = torch.nn.functional.pad(pattern, (0, Attention.count))
        self.layout = blocksparse.Layout(pattern, 16)
        self.scores = blocksparse.matmul(self.layout, mode="sdd", trans_b=True)
        self.softmax = blocksparse.softmax(self.layout)
        self.mix = blocksparse.matmul(self.layout, mode="dsd")

    def __call__(self, q, k, v, rel_logits):
        weights = self.softmax(self.scores(q, k), scale=0.3, rel_logits=rel_logits, is_causal=True)
        dense = blocksparse.mask_tensor(
            blocksparse.densify_tensor(weights, self.layout), self.layout
        )
        return self.mix(blocksparse.sparsify_tensor(dense, self.layout), v)

    def inputs(self, device, dtype=torch.float):
        keys = 16 * self.layout.shape[2]
        return [torch.randn(2, 2, n, 24, device=device, dtype=dtype) for n in (48, keys, keys, 48)]


@pytest.fixture
def attention():
    return Attention()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


def test_opcheck(attention, where):
    integration.assert_opcheck(attention, *attention.inputs(where))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_on_first_use(attention, where, dynamic):
    integration.assert_compiles(attention, *attention.inputs(where), dynamic=dynamic)


@pytest.mark.parametrize("wants_grad", [False, True])
def test_compile_with_out(wants_grad):
    op = blocksparse.matmul(torch.eye(2), 16, "dsd")
    a, b = torch.randn(1, 2, 16, 16, requires_grad=wants_grad), torch.randn(1, 1, 32, 8)
    out = torch.empty_like(b)
    result = torch.compile(lambda: 2 * op(a, b, out=out), fullgraph=True, backend="aot_eager")()
    assert torch.equal(out, op(a, b))
    assert torch.equal(result, 2 * out)
    if wants_grad:
        expected = torch.autograd.grad(2 * op(a, b).sum(), a)
        torch.testing.assert_close(torch.autograd.grad(result.sum(), a), expected)


def test_compiled_backward_outlives_the_layout():
    holder = [Attention()]
    q, *rest = holder[0].inputs("cpu")
    compiled = torch.compile(lambda *x: holder[0](*x), fullgraph=True, backend="aot_eager")
    y = compiled(q.requires_grad_(), *rest)
    expected = torch.autograd.grad(holder.pop()(q, *rest).sum(), q)
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), q), expected)


def test_meta_tensors(attention):
    assert attention(*attention.inputs("meta")).shape == (2, 2, 48, 24)


def test_first_use_in_inference_mode_then_training(attention):
    q, *rest = attention.inputs("cpu")
    with torch.inference_mode():
        expected = attention(q, *rest)
    y = attention(q.requires_grad_(), *rest)
    y.sum().backward()
    assert torch.equal(y, expected)


def test_autocast_has_no_effect(attention):
    inputs = attention.inputs("cpu")
    with torch.autocast("cpu"):
        y = attention(*inputs)
    assert torch.equal(y, attention(*inputs))


def test_no_second_derivative(attention):
    integration.assert_no_second_derivative(attention, *attention.inputs("cpu"))


def test_a_frozen_operand_costs_no_saved_tensor():
    a, b = torch.randn(1, 2, 16, 16), torch.randn(1, 1, 32, 8, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.shape) or x, lambda x: x
    ):
        blocksparse.matmul(torch.eye(2), 16, "dsd")(a, b)
    assert saved == [a.shape]


def test_results_repeat(attention, device, deterministic):
    inputs = [x.requires_grad_() for x in attention.inputs(device, torch.bfloat16)]
    first, second = (torch.autograd.grad(attention(*inputs).square().sum(), inputs) for _ in "12")
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
def test_a_dropped_layout_still_serves_work_queued_on_a_side_stream():
    x = torch.randn(1, 1, 80, 80, device="cuda")
    masks = [torch.eye(5).roll(shift, 1) for shift in range(5)]
    expected = [blocksparse.sparsify_tensor(x, mask, 16).cpu() for mask in masks]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        packed = [blocksparse.sparsify_tensor(x, mask, 16) for mask in masks]
        torch.testing.assert_close([each.cpu() for each in packed], expected)


@pytest.mark.gpu
def test_cuda_graphs(attention):
    integration.assert_replays(attention, *attention.inputs("cuda", torch.half))


@pytest.mark.gpu
def test_compiled_cuda_graphs_on_first_use(attention):
    compiled = torch.compile(attention, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        q, *rest = attention.inputs("cuda", torch.half)
        q.requires_grad_()
        grads = [
            torch.autograd.grad(f(q, *rest).sum(), q)[0].clone() for f in (compiled, attention)
        ]
        torch.testing.assert_close(*grads)
