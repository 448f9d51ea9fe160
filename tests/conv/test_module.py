"""thinops.nn.ShortConvolution, and fla's names."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import thinops
from tests.conv.helpers import random
from tests.helpers import offsets
from thinops.compat.adapters import fla_conv
from thinops.reference import conv as reference


@pytest.fixture(params=[thinops.nn.ShortConvolution, fla_conv.ShortConvolution], ids=["nn", "fla"])
def layer(request, device):
    return request.param(8, 4, bias=True, device=device)


def expected(layer, x, **options):
    weight = layer.weight[:, 0]
    return reference.causal_conv1d(x, weight, layer.bias, activation="silu", **options)


def test_has_the_parameters_of_a_depthwise_conv1d(layer, device):
    depthwise = torch.nn.Conv1d(8, 8, 4, groups=8, padding=3, dtype=torch.float64)
    layer.load_state_dict(depthwise.state_dict())
    x = random(2, 9, 8, device=device)
    y, cache = pickle.loads(pickle.dumps(layer))(x)
    torch.testing.assert_close(y.cpu(), F.silu(depthwise(x.cpu().double().mT))[..., :9].mT.float())
    assert cache is None
    assert (layer.state_size, layer.kernel_size, layer.hidden_size) == (32, (4,), 8)
    assert list(type(layer)(8, 4).state_dict()) == ["weight"]


def test_mask_leaves_the_input_alone(layer, device):
    x = random(2, 9, 8, device=device)
    original, mask = x.clone(), torch.rand(2, 9, device=device) > 0.5
    y, _ = layer(x, mask=mask, residual=x)
    assert torch.equal(x, original)
    torch.testing.assert_close(y, expected(layer, x * mask[..., None], residual=x)[0])
    with pytest.raises(ValueError, match="mask cannot be combined with cu_seqlens"):
        layer(x[:1], mask=mask[:1], cu_seqlens=offsets([9], device))
    with pytest.raises(ValueError, match="mask must have shape"):
        layer(x, mask=mask[:, :1])


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize(
    ("shape", "lengths", "in_place"),
    [
        ((3, 1), None, True),
        ((1, 3), [1, 1, 1], True),
        ((1, 3), [0, 1, 2], True),
        ((3, 2), None, False),
    ],
)
def test_only_a_decoding_step_updates_the_cache(layer, device, recording, shape, lengths, in_place):
    x, cache = random(*shape, 8, device=device), random(3, 8, 4, device=device)
    before = cache.clone()
    options = {"output_final_state": True, "cu_seqlens": lengths and offsets(lengths, device)}
    with torch.set_grad_enabled(recording):
        y, state = layer(x, cache=cache, **options)
    torch.testing.assert_close((y, state), expected(layer, x, initial_state=before, **options))
    assert state is cache if in_place else torch.equal(cache, before)


@pytest.mark.parametrize("first", ["none", "constant", "learned"])
def test_one_token_steps_keep_autograd(layer, device, first):
    x = random(2, 6, 8, device=device).requires_grad_()
    cache = None if first == "none" else random(2, 8, 4, device=device)
    leaves = [x, *layer.parameters(), *([cache.requires_grad_()] if first == "learned" else [])]
    whole, _ = expected(layer, x, initial_state=cache)
    steps = []
    for token in x.split(1, 1):
        y, cache = layer(token, cache=cache, output_final_state=True)
        steps.append(y)
    dy = torch.randn_like(x)
    torch.testing.assert_close(
        torch.autograd.grad(torch.cat(steps, 1), leaves, dy), torch.autograd.grad(whole, leaves, dy)
    )


def test_constructor_errors(monkeypatch):
    with pytest.raises(ValueError, match="activation must be"):
        thinops.nn.ShortConvolution(8, 4, activation="gelu")
    with pytest.raises(ValueError, match="kernel_size must be at least 1"):
        thinops.nn.ShortConvolution(8, 0)
    with pytest.raises(ValueError, match="backend must be"):
        fla_conv.ShortConvolution(8, 4, backend="mix")
    monkeypatch.setenv("FLA_CONV_BACKEND", "cuda")
    with pytest.warns(UserWarning, match="use_fast_conv1d"):
        assert fla_conv.ShortConvolution(8, 4, use_fast_conv1d=True).backend == "cuda"


def test_fla_function_takes_positional_options_and_heads(device):
    x, residual = random(2, 2, 9, 2, 4, device=device)
    weight, bias, state = (random(*s, device=device) for s in [(8, 4), (8,), (2, 8, 4)])
    y, final = fla_conv.causal_conv1d(x, weight, bias, residual, state, True, "swish", "cuda")
    options = {"residual": residual.flatten(2), "initial_state": state, "output_final_state": True}
    flat, last = reference.causal_conv1d(x.flatten(2), weight, bias, activation="silu", **options)
    torch.testing.assert_close((y, final), (flat.view(x.shape), last))
    with pytest.raises(ValueError, match="backend must be"):
        fla_conv.causal_conv1d(x, weight, backend="fft")
    with pytest.raises(TypeError, match="weight must be a tensor"):
        fla_conv.causal_conv1d(x)


def test_fla_reads_seq_idx(device):
    layer = fla_conv.ShortConvolution(8, 4, device=device)
    x, cu_seqlens = random(1, 9, 8, device=device), offsets([4, 5], device)
    ids = fla_conv.prepare_sequence_ids(cu_seqlens).int()[None]
    y, _ = expected(layer, x, cu_seqlens=cu_seqlens)
    options = {"activation": "silu", "backend": "cuda", "seq_idx": ids}
    torch.testing.assert_close(fla_conv.causal_conv1d(x, layer.weight[:, 0], **options)[0], y)
    torch.testing.assert_close(layer(x, seq_idx=ids)[0], y)


@pytest.mark.parametrize("shape", [(3, 8), (3, 1, 8), (1, 3, 8), (3, 1, 2, 4)])
def test_fla_update(device, shape):
    x, residual = random(2, *shape, device=device)
    cache, weight = random(3, 8, 4, device=device), random(8, 4, device=device)
    shifted = torch.cat([cache[..., 1:], x.view(3, 8, 1)], -1)
    y, returned = fla_conv.causal_conv1d_update(x, cache, residual, weight)
    assert returned is cache and torch.equal(cache, shifted)
    torch.testing.assert_close(y, (shifted * weight).sum(-1).view(shape) + residual)


@pytest.mark.parametrize(
    ("lengths", "ids"), [([2, 3], [0, 0, 1, 1, 1]), ([2, 0, 1], [0, 0, 1]), ([], [])]
)
@pytest.mark.parametrize("inference", [False, True])
def test_sequence_ids(device, lengths, ids, inference):
    with torch.inference_mode(inference):
        cu_seqlens = offsets(lengths, device)
        result = fla_conv.prepare_sequence_ids(cu_seqlens)
    assert (result.tolist(), result.dtype, result.device) == (ids, torch.int64, cu_seqlens.device)


def test_sequence_ids_are_remembered_until_a_tensor_changes(device):
    cu_seqlens = offsets([1, 2], device)
    first = fla_conv.prepare_sequence_ids(cu_seqlens)
    assert fla_conv.prepare_sequence_ids(cu_seqlens) is first
    first += 5
    assert fla_conv.prepare_sequence_ids(cu_seqlens).tolist() == [0, 1, 1]
    cu_seqlens[1] = 2
    assert fla_conv.prepare_sequence_ids(cu_seqlens).tolist() == [0, 0, 1]


def test_sequence_ids_refuse_bad_offsets():
    with pytest.raises(TypeError, match="cu_seqlens must be int32 or int64"):
        fla_conv.prepare_sequence_ids(torch.tensor([0.0, 2.0]))
    with pytest.raises(ValueError, match="cu_seqlens must not fall"):
        fla_conv.prepare_sequence_ids(torch.tensor([0, 2, 1]))


@torch.inference_mode()
def test_decodes_in_inference_mode(layer, device):
    x = random(2, 5, 8, device=device)
    _, cache = layer(x[:, :4], output_final_state=True)
    torch.testing.assert_close(layer(x[:, 4:], cache=cache)[0], layer(x)[0][:, 4:])


@pytest.mark.parametrize("width", [4, 9])
def test_fla_padding_passes_no_gradient_to_the_residual(device, width):
    x, weight = random(1, 4, 8, device=device), random(8, width, device=device)
    residual = torch.randn_like(x).requires_grad_()
    ids = torch.tensor([[0, 0, -1, -1]], device=device)
    y, _ = fla_conv.causal_conv1d(x, weight, residual=residual, seq_idx=ids)
    y.sum().backward()
    assert not y[0, 2:].any()
    assert residual.grad[0].T.tolist() == [[1, 1, 0, 0]] * 8


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32])
def test_the_cache_skips_padding_on_either_side(device, recording, mask_dtype):
    layer = thinops.nn.ShortConvolution(8, 4, bias=True, device=device)
    prompt = [[1, 1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1, 1], [0, 1, 0, 0, 0, 0, 0], [0] * 7]
    later = [[0, 0, 1], [1, 1, 0], [0, 0, 0], [0, 1, 0]]
    parts = [prompt, [[1], [0], [1], [1]], later, [[1]] * 4]
    masks = [torch.tensor(part, device=device, dtype=mask_dtype) for part in parts]
    real = torch.cat(masks, 1).bool()
    x = random(4, 12, 8, device=device).masked_fill(~real[..., None], torch.nan)
    cache, outputs = None, []
    with torch.set_grad_enabled(recording):
        for part, mask in zip(x.split([7, 1, 3, 1], 1), masks, strict=True):
            y, cache = layer(part, mask=mask, cache=cache, output_final_state=True)
            outputs.append(y)
    y = torch.cat(outputs, 1)
    alone = [expected(layer, x[n, real[n]][None], output_final_state=True) for n in range(4)]
    right = torch.cat([outputs[0] for outputs, _ in alone])
    torch.testing.assert_close(y[real], right)
    torch.testing.assert_close(cache, torch.cat([state for _, state in alone]))
    if recording:
        gradients = [torch.autograd.grad(z.square().sum(), layer.weight) for z in (y[real], right)]
        torch.testing.assert_close(*gradients)


def test_flas_cache_holds_the_padding_as_zeros(device):
    layer, x = fla_conv.ShortConvolution(8, 4, device=device), random(1, 5, 8, device=device)
    mask = torch.tensor([[1, 1, 1, 0, 0]], device=device)
    _, cache = layer(x, mask=mask, output_final_state=True)
    assert torch.equal(cache, (x * mask[..., None])[:, 1:].mT)
