"""indexed_attention: its output, its loss and their gradients."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import thinops
from tests import integration
from tests.accuracy import STRIDINGS, assert_accurate, compare, restride
from tests.helpers import offsets, qkv
from tests.nsa.helpers import noise
from thinops.reference import indexed as reference

both_stages = pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])


def problem(device, dtype, tq, tk=None, *, group=2, heads=2, size=32, index_size=16, **options):
    """The indexer's entries are quarters, so that every path finds the same scores and ties."""
    batch, index_heads = options.pop("batch", 1), options.pop("index_heads", 1)
    shape = {"heads": group * heads, "kv_heads": heads, "size": size, "batch": batch}
    q, k, v = qkv(device, dtype, tq, tk, **shape, **options)
    indexer = (
        torch.randn(batch, tq, heads, index_size),
        torch.randn(*k.shape[:2], index_heads, index_size),
    )
    return q, k, v, *((4 * x).round().div(4).to(q) for x in indexer)


def loss_and_gradients(function, inputs, **options):
    """Summed and not averaged, so that gradients stand clear of the noise."""
    leaves = [x.detach().requires_grad_() for x in inputs[3:]]
    loss = function(*inputs[:3], *leaves, **options)[1]
    return loss.detach(), *torch.autograd.grad(loss * leaves[0].shape[:3].numel(), leaves)


def check_loss(inputs, **options):
    actual = loss_and_gradients(thinops.indexed_attention, inputs, **options)
    exact = loss_and_gradients(reference.indexed_attention, [x.double() for x in inputs], **options)
    plain = loss_and_gradients(reference.indexed_attention, inputs, **options)
    assert [x.dtype for x in actual] == [torch.float32, inputs[3].dtype, inputs[4].dtype]
    # A key that takes all of both distributions has no gradient, up to the rounding of lse.
    for name, *results in zip(("loss", "dq_index", "dk_index"), actual, exact, plain, strict=True):
        assert_accurate(name, *results, factor=3, noise=8 * noise(torch.float32))
    torch.testing.assert_close(actual[0].double(), exact[0], rtol=2e-5, atol=2e-6)  # in any dtype
    return actual


def check(inputs, **options):
    ours, theirs = (
        partial(m.indexed_attention, **options, loss=False) for m in (thinops, reference)
    )
    compare(ours, theirs, *inputs, noise=noise(inputs[0].dtype))
    return check_loss(inputs, **options)


@both_stages
@pytest.mark.parametrize(("block_size", "tokens"), [(16, 70), (64, 150), (128, 290)])
def test_against_float64(device, dtype, dense, block_size, tokens):
    inputs = problem(device, dtype, tokens, heads=1 if tokens > 100 else 2)
    check(inputs, block_counts=2, block_size=block_size, dense=dense)


@settings(max_examples=15)
@given(data=st.data())
def test_any_problem(device, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    keys = data.draw(st.lists(st.integers(0, 70), min_size=1, max_size=3))
    rows = [draw(n, 1, n // 2, n + 3) for n in keys] if draw(False, True) else keys
    options = {
        "block_counts": draw(2, 1, 3, 10**9),
        "block_size": draw(16, 32, 64, 128),
        "scale": draw(None, 0.1, -0.1, 0.0),
        "index_scale": draw(None, 0.125, -0.25),
        "dense": draw(False, True),
    }
    heads, batch, spare = draw(1, 2, 3), draw(1, 2), 0
    if len(keys) > 1:
        options["cu_seqlens"] = offsets(rows, device), offsets(keys, device, torch.int64)
        batch, spare = 1, draw(0, 5)
    inputs = problem(
        device, draw(torch.bfloat16, torch.float16, torch.float32),
        sum(rows) + spare, sum(keys) + spare, batch=batch, heads=heads, group=draw(1, 3, 4),
        index_heads=draw(1, heads), size=draw(8, 20, 64), index_size=draw(1, 24, 64), v_size=8,
    )  # fmt: skip
    check_loss([restride(x, draw(*STRIDINGS)) for x in inputs], **options)


@both_stages
@pytest.mark.parametrize(("size", "index_size"), [(128, 128), (192, 40), (72, 136), (256, 256)])
def test_wide_heads(device, dtype, dense, size, index_size):
    inputs = problem(device, dtype, 9, 200, heads=1, size=size, index_size=index_size, v_size=8)
    check_loss(inputs, block_counts=2, block_size=128 if size == 128 else 64, dense=dense)


@both_stages
@pytest.mark.parametrize("group", [1, 5, 16, 17])
def test_decoding_with_any_group(device, dense, group):
    inputs = problem(device, torch.bfloat16, 1, 300, group=group, batch=2, index_heads=2)
    check(inputs, block_counts=2, dense=dense)


@both_stages
def test_a_known_value(device, dense):
    """The target is (1/2, 1/2) for the second token, whose indexer gives (1/4, 3/4)."""
    q = torch.zeros(1, 2, 1, 4, device=device)
    q_index = torch.full((1, 2, 1, 1), math.log(3), device=device)
    k_index = torch.tensor([0.0, 1.0], device=device).view(1, 2, 1, 1)
    loss, dq, dk = loss_and_gradients(
        thinops.indexed_attention, (q, q, q, q_index, k_index), dense=dense
    )
    assert loss.item() == pytest.approx(math.log(4 / 3) / 4, abs=1e-6)
    assert dq.flatten().tolist() == pytest.approx([0, 0.25], abs=1e-6)
    assert dk.flatten().tolist() == pytest.approx([-math.log(3) / 4, math.log(3) / 4], abs=1e-6)


@both_stages
def test_an_indexer_that_equals_attention_has_no_loss(device, dense):
    q, k, v = qkv(device, torch.bfloat16, 80, heads=1)
    _, loss = thinops.indexed_attention(q, k, v, q, k, block_counts=2, block_size=16, dense=dense)
    assert abs(loss) < 4e-6


@both_stages
def test_saturated_softmaxes(device, dtype, dense):
    inputs = problem(device, dtype, 60, heads=1)
    options = {
        "block_counts": 2,
        "block_size": 16,
        "scale": 8.0,
        "index_scale": 8.0,
        "dense": dense,
    }
    actual = loss_and_gradients(thinops.indexed_attention, inputs, **options)
    exact = loss_and_gradients(reference.indexed_attention, [x.double() for x in inputs], **options)
    for a, e in zip(actual, exact, strict=True):
        assert (a - e).norm() <= max(torch.finfo(a.dtype).eps, 1e-4) * e.norm()


@both_stages
def test_each_result_trains_its_own_side(device, dense):
    leaves = [x.requires_grad_() for x in problem(device, torch.bfloat16, 40)]
    results = thinops.indexed_attention(*leaves, block_counts=2, block_size=16, dense=dense)
    reached = [torch.autograd.grad(y.sum(), leaves, allow_unused=True) for y in results]
    assert [g is not None for g in reached[0]] == [True, True, True, False, False]
    assert [g is not None for g in reached[1]] == [False, False, False, True, True]


@both_stages
@pytest.mark.parametrize("wanted", [3, 4])
def test_one_gradient_alone_and_none(device, deterministic, dense, wanted):
    inputs = problem(device, torch.bfloat16, 40)
    function = partial(thinops.indexed_attention, block_counts=2, block_size=16, dense=dense)
    expected = loss_and_gradients(function, inputs)
    o, loss = function(*inputs)
    assert torch.equal(loss, expected[0]) and not loss.requires_grad
    alone, nothing = function(*inputs, loss=False)
    assert torch.equal(alone, o) and nothing is None
    inputs[wanted].requires_grad_()
    (function(*inputs)[1] * 80).backward()
    assert torch.equal(inputs[wanted].grad, expected[wanted - 2])


@both_stages
@pytest.mark.parametrize("filler", [math.nan, 1e30])
def test_rows_past_the_last_offset_have_no_effect(device, deterministic, dense, filler):
    inputs = problem(device, torch.bfloat16, 64)
    options = {"block_counts": 2, "block_size": 16, "cu_seqlens": offsets([37, 0, 13], device)}
    expected = check(inputs, dense=dense, **options)
    for x in inputs:
        x[:, 50:] = filler
    actual = loss_and_gradients(thinops.indexed_attention, inputs, dense=dense, **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not actual[1][:, 50:].any() and not actual[2][:, 50:].any()


@both_stages
@pytest.mark.parametrize("spoiled", [0, 1, 3, 4])
def test_nan_reaches_the_loss_but_no_other_sequence(device, dense, spoiled):
    inputs = problem(device, torch.bfloat16, 50)
    inputs[spoiled][:, 24] = math.nan
    options = {"block_size": 16, "cu_seqlens": offsets([20, 10, 20], device), "dense": dense}
    loss, *gradients = loss_and_gradients(thinops.indexed_attention, inputs, **options)
    assert loss.isnan()
    for x in gradients:
        assert x[:, :20].isfinite().all() and x[:, 30:].isfinite().all() and x.isnan().any()


@both_stages
@pytest.mark.parametrize(("batch", "tq", "tk"), [(0, 5, 5), (1, 0, 5), (1, 5, 0), (1, 0, 0)])
def test_empty_tensors(device, dense, batch, tq, tk):
    inputs = problem(device, torch.bfloat16, tq, tk, batch=batch)
    results = loss_and_gradients(thinops.indexed_attention, inputs, dense=dense)
    assert [x.shape for x in results] == [(), inputs[3].shape, inputs[4].shape]
    assert not any(x.any() for x in results)


@both_stages
def test_an_indexer_of_another_dtype(device, dense):
    inputs = problem(device, torch.bfloat16, 50)
    options = {"block_counts": 2, "block_size": 16, "dense": dense}
    mixed = *inputs[:3], *(x.float() for x in inputs[3:])
    actual = loss_and_gradients(thinops.indexed_attention, mixed, **options)
    exact = loss_and_gradients(reference.indexed_attention, [x.double() for x in inputs], **options)
    torch.testing.assert_close(actual, [x.float() for x in exact], rtol=1e-4, atol=1e-4)


def test_autocast(device, deterministic):
    inputs = problem(device, torch.float32, 40)
    function = partial(thinops.indexed_attention, block_counts=2, block_size=16)
    with torch.autocast(device.type, torch.bfloat16):
        actual = function(*inputs)
    torch.testing.assert_close(actual, function(*(x.bfloat16() for x in inputs)), rtol=0, atol=0)


def test_a_loss_scale_rescues_small_gradients_in_fp16(device):
    inputs = problem(device, torch.float16, 2, 2000, heads=1)
    inputs = inputs[0] / 16, *inputs[1:3], inputs[3] / 256, inputs[4]
    gradients = []
    for function, dtype in ((thinops, torch.float16), (reference, torch.float64)):
        *operands, k_index = (x.detach().to(dtype) for x in inputs)
        loss = function.indexed_attention(*operands, k_index.requires_grad_(), dense=True)[1]
        gradients += torch.autograd.grad(loss * 2**20, k_index)
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


@both_stages
def test_deterministic_mode(device, deterministic, dtype, dense):
    inputs = problem(device, dtype, 100, size=8)
    options = {"block_counts": 3, "block_size": 16, "dense": dense}
    first = check_loss(inputs, **options)
    again = loss_and_gradients(thinops.indexed_attention, inputs, **options)
    torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.large
@both_stages
@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize("lengths", [None, [700, 1, 2799]], ids=["whole", "packed"])
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
def test_a_model_s_shape(device, dense, repeatable, lengths, request):
    inputs = problem(device, torch.bfloat16, 3500, group=16, size=128, index_size=128)
    options = {
        "block_counts": 6,
        "dense": dense,
        "cu_seqlens": lengths and offsets(lengths, device),
    }
    first = check_loss(inputs, **options)
    if repeatable:
        request.getfixturevalue("deterministic")
        close, first = first, loss_and_gradients(thinops.indexed_attention, inputs, **options)
        torch.testing.assert_close(first, close, rtol=1e-2, atol=1e-4)
    again = loss_and_gradients(thinops.indexed_attention, inputs, **options)
    count = 3 if repeatable else 1
    torch.testing.assert_close(again[:count], first[:count], rtol=0, atol=0)


def joined(*inputs, **options):
    o, loss = thinops.indexed_attention(*inputs, block_counts=2, block_size=16, **options)
    return o + loss


@both_stages
def test_works_with_torch(dense):
    inputs = problem("cpu", torch.float32, 20, heads=1, size=8)
    function = partial(joined, dense=dense)
    integration.assert_compiles(function, *inputs, dynamic=True)
    integration.assert_opcheck(function, *inputs)
    integration.assert_no_second_derivative(
        lambda x: function(*inputs[:3], x, inputs[4]), inputs[3]
    )


def test_a_call_that_was_traced_without_gradients_has_them():
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return thinops.indexed_attention(*inputs, block_counts=2, block_size=16)

    inputs = problem("cpu", torch.float32, 40)
    exported = torch.export.export(Layer(), inputs).module()
    torch.testing.assert_close(*(loss_and_gradients(f, inputs) for f in (exported, Layer())))


@pytest.mark.gpu
@both_stages
@pytest.mark.parametrize("packed", [False, True])
def test_cuda_graphs(deterministic, dense, packed):
    cu_seqlens = offsets([70, 30], "cuda") if packed else None
    function = partial(joined, dense=dense, cu_seqlens=cu_seqlens)
    integration.assert_replays(function, *problem("cuda", torch.bfloat16, 100))


@both_stages
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q_index": None}, TypeError, "q_index must be a tensor"),
        ({"q_index": torch.ones(1, 8, 16)}, ValueError, "q_index must have shape"),
        ({"q_index": torch.ones(1, 8, 6, 16)}, ValueError, "q_index must have shape"),
        ({"q_index": torch.ones(1, 7, 3, 16)}, ValueError, "q_index must have shape"),
        ({"k_index": torch.ones(1, 8, 2, 16)}, ValueError, "k_index must have shape"),
        ({"k_index": torch.ones(1, 9, 1, 16)}, ValueError, "k_index must have shape"),
        ({"k_index": torch.ones(1, 8, 1, 8)}, ValueError, "k_index must have shape"),
        ({"k_index": torch.ones(1, 8, 1, 16).half()}, TypeError, "k_index must have q_index's"),
        ({"q_index": torch.ones(1, 8, 3, 16).double()}, TypeError, "q_index must be float16"),
        ({"k_index": torch.ones(1, 8, 1, 16, device="meta")}, ValueError, "k_index must be on"),
        ({"block_counts": 0}, ValueError, "block_counts must be at least 1"),
        ({"block_counts": 2.0}, TypeError, "block_counts must be an integer"),
        ({"block_size": 48}, ValueError, "block_size must be 16"),
        ({"index_scale": math.inf}, ValueError, "scale must be finite"),
        ({"index_scale": torch.ones((), requires_grad=True)}, NotImplementedError, "index_scale"),
        ({"cu_seqlens": torch.tensor([0, 9])}, ValueError, "cu_seqlens"),
    ],
)
def test_bad_input(dense, change, error, message):
    names = ("q", "k", "v", "q_index", "k_index")
    arguments = dict(zip(names, problem("cpu", torch.float32, 8, heads=3), strict=True))
    with pytest.raises(error, match=message):
        thinops.indexed_attention(**arguments | change, dense=dense)
