"""Each route through `Op`, with launchers that are as opaque to torch as the real ones."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from tests import integration
from thinops._dispatch import Op, autocast, autocast_dtype


def allocate(x, scale):
    return x.new_empty(x.shape)


@pytest.fixture(scope="module")
def exp(probe):
    """scale * exp(x)"""

    def run(x, scale):
        y = allocate(x, scale)
        probe.map(x=x, y=y, scratch_bytes=0, scale=scale, exponentiate=True)
        return y

    op = Op("test_exp(Tensor x, float scale) -> Tensor", run=run, fake=allocate)

    def save(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.scale = inputs[1]

    op.differentiate(save, lambda ctx, saved, dy: (dy * op(saved[0], ctx.scale),))
    return op


@pytest.fixture(scope="module")
def double_in_place(probe):
    def run(x):
        probe.map(x=x, y=x, scratch_bytes=0, scale=2.0, exponentiate=False)

    return Op("test_double(Tensor(a!) x) -> ()", run=run, fake=lambda x: None)


@pytest.fixture
def x():
    return torch.randn(3, 4)


def test_eager_calls_skip_the_registered_op(exp, x, monkeypatch):
    monkeypatch.setattr(exp, "registered", None)
    torch.testing.assert_close(exp(x, 2.0), 2 * x.exp())
    leaf = torch.nn.Parameter(x)
    exp(leaf, 2.0).sum().backward()
    torch.testing.assert_close(leaf.grad, 2 * x.exp())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not exp(leaf, 2.0).requires_grad


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_forward_and_backward(exp, x, mode):
    def gradient(x):
        return torch.autograd.grad(exp(x, 2.0).sum(), x)[0]

    graph = make_fx(gradient, tracing_mode=mode)(torch.zeros(3, 4, requires_grad=True))
    assert graph.code.count("thinops.test_exp") == 2
    torch.testing.assert_close(graph(x), 2 * x.exp())


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has dropped it")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace(exp, x):
    traced = torch.jit.trace(lambda x: exp(x, 2.0), torch.zeros(3, 4))
    torch.testing.assert_close(traced(x), 2 * x.exp())


def test_export(exp, x):
    class Model(torch.nn.Module):
        def forward(self, x):
            return exp(x, 2.0)

    program = torch.export.export(Model(), (torch.zeros(3, 4),))
    torch.testing.assert_close(program.module()(x), 2 * x.exp())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(exp, x, dynamic):
    integration.assert_compiles(lambda x: exp(x, 2.0), x, dynamic=dynamic)


def test_opcheck(exp, x):
    integration.assert_opcheck(lambda x: exp(x, 2.0), x)


def test_meta_and_fake_tensors(exp, x):
    assert exp(x.to("meta"), 1.0).is_meta
    fake = FakeTensorMode().from_tensor(x)
    y = exp(fake, 1.0)
    assert type(y) is type(fake) and y.shape == x.shape


def test_subclasses(exp, x):
    class Tagged(torch.Tensor):
        pass

    assert type(exp(x.as_subclass(Tagged), 1.0)) is Tagged
    pair = exp(TwoTensor(x, -x), 1.0)
    torch.testing.assert_close((pair.a, pair.b), (x.exp(), (-x).exp()))


def test_vmap(exp):
    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(torch.vmap(lambda x: exp(x, 1.0))(x), x.exp())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_lazy_negation(exp, x, requires_grad):
    negated = torch.complex(x, x.requires_grad_(requires_grad)).conj().imag
    assert negated.is_neg()
    y = exp(negated, 1.0)
    torch.testing.assert_close(y, (-x).exp())
    if requires_grad:
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], -y)


def test_forward_mode_is_refused(exp, x):
    with forward_ad.dual_level():
        torch.testing.assert_close(exp(x, 1.0), x.exp())
        with pytest.raises(NotImplementedError, match="jvp"):
            exp(forward_ad.make_dual(x, torch.ones_like(x)), 1.0)


def test_functional_forward_mode_is_refused(exp, x):
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda x: exp(x, 1.0), (x,), (torch.ones_like(x),))


@pytest.mark.parametrize("registered", [False, True])
def test_second_derivative_is_refused(exp, x, registered):
    op = exp.registered if registered else exp
    integration.assert_no_second_derivative(lambda x: op(x, 1.0), x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(exp, x, reentrant):
    checkpoint(exp, x.requires_grad_(), 2.0, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.exp())


@pytest.mark.parametrize("registered", [False, True])
def test_writes_bump_the_version(double_in_place, x, registered):
    before = x.clone()
    product = (x * torch.ones(3, 4, requires_grad=True)).sum()
    (double_in_place.registered if registered else double_in_place)(x)
    assert torch.equal(x, 2 * before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_writes_in_inference_mode(double_in_place):
    with torch.inference_mode():
        x = torch.ones(2, 2)
        double_in_place(x)
    assert x.eq(2).all()


def test_autocast(x):
    assert autocast_dtype(x) is None and autocast(x, None) is x
    with torch.autocast("cpu", torch.bfloat16):
        dtype = autocast_dtype(x)
    assert autocast(x, dtype).dtype == torch.bfloat16
    for untouched in (x.double(), x.int(), x.bool(), None):
        assert autocast(untouched, dtype) is untouched
