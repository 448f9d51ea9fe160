"""nn.NativeSparseAttention, and the adapters with fla's names."""

import pytest
import torch

from tests.helpers import offsets, qkv
from tests.nsa.helpers import gates
from thinops import nn, nsa
from thinops.compat.adapters import fla_nsa
from thinops.reference import nsa as reference

SIZES = {"hidden_size": 12, "num_heads": 2, "num_kv_heads": 1, "head_dim": 8, "qkv_bias": True}
SIZES |= {"block_size": 16, "block_counts": 4, "window_size": 9}
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture
def layer(device):
    return nn.NativeSparseAttention(**SIZES).to(device)


def plain_layer(weights, x):
    def project(name, width):
        y = x @ weights[f"{name}_proj.weight"].T + weights.get(f"{name}_proj.bias", 0)
        return y.unflatten(2, (-1, width))

    def rotate(y):
        angles = torch.outer(torch.arange(y.shape[1]), 10000 ** (-torch.arange(4) / 4)).to(y)
        z = torch.complex(y[..., :4], y[..., 4:]) * torch.exp(1j * angles)[:, None]
        return torch.cat([z.real, z.imag], 3)

    q, k, v = rotate(project("q", 8)), rotate(project("k", 8)), project("v", 8)
    o = reference.parallel_nsa(
        q, k, v, *project("g", 3).sigmoid().unbind(3), block_size=16, block_counts=4, window_size=9
    )
    return o.flatten(2) @ weights["o_proj.weight"].T


def padded_batch(device):
    mask = torch.ones(3, 90, dtype=torch.int64, device=device)
    mask[0, :21], mask[1, 40:83], mask[2, 85:] = 0, 0, 0
    return torch.randn(3, 90, 12).to(device), mask


def test_state_dict_has_flas_names():
    shapes = {k: tuple(x.shape) for k, x in nn.NativeSparseAttention(**SIZES).state_dict().items()}
    assert shapes == {
        **{"q_proj.weight": (16, 12), "k_proj.weight": (8, 12), "v_proj.weight": (8, 12)},
        **{"q_proj.bias": (16,), "k_proj.bias": (8,), "v_proj.bias": (8,)},
        **{"g_proj.weight": (6, 12), "o_proj.weight": (12, 16)},
    }


def test_output_and_gradients(layer, device):
    x = torch.randn(1, 100, 12).to(device)
    weights = {name: p.detach().double().requires_grad_() for name, p in layer.named_parameters()}
    actual, expected = layer(x), plain_layer(weights, x.double())
    torch.testing.assert_close(actual, expected.float(), **CLOSE)
    actual.square().sum().backward()
    expected.square().sum().backward()
    for name, parameter in layer.named_parameters():
        torch.testing.assert_close(parameter.grad, weights[name].grad.float(), **CLOSE)


def test_padded_and_packed_equal_each_alone(layer, device):
    x, mask = padded_batch(device)
    x.requires_grad_()
    keep = mask.bool()
    alone = torch.cat([layer(row[kept][None])[0] for row, kept in zip(x, keep, strict=True)])
    padded = layer(x, attention_mask=mask)
    packed = layer(x[keep][None], cu_seqlens=offsets(mask.sum(1).tolist(), device))[0]
    assert not padded[~keep].any()
    (expected,) = torch.autograd.grad(alone.square().sum(), x)
    for actual in (padded[keep], packed):
        torch.testing.assert_close(actual, alone, **CLOSE)
        torch.testing.assert_close(
            torch.autograd.grad(actual.square().sum(), x)[0], expected, **CLOSE
        )


STEPS = [(0, 15), (15, 16), (16, 17), (17, 79), (79, 80), (80, 88), (88, 89), (89, 90)]


@pytest.mark.parametrize("masking", ["none", "whole", "new"])
@torch.no_grad()
def test_decoding_equals_one_call(layer, device, masking):
    x, mask = padded_batch(device)
    expected = layer(x, attention_mask=None if masking == "none" else mask)
    cache = layer.Cache()
    for start, end in STEPS:
        part = {"none": None, "whole": mask[:, :end], "new": mask[:, start:end]}[masking]
        actual = layer(x[:, start:end], attention_mask=part, cache=cache)
        torch.testing.assert_close(actual, expected[:, start:end], **CLOSE)
    assert len(cache) == 90


@torch.no_grad()
def test_a_reordered_cache_goes_on_without_a_mask(layer, device):
    x, mask = padded_batch(device)
    mask[:, -1] = 1
    rows, cache = torch.tensor([2, 0], device=device), layer.Cache()
    with torch.autocast(device.type, torch.float16):
        layer(x[:, :-1], attention_mask=mask[:, :-1], cache=cache)
        cache.reorder(rows)
        actual = layer(x[rows, -1:], cache=cache)
        expected = layer(x, attention_mask=mask)[rows, -1:]
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-2)


@torch.no_grad()
def test_layer_errors():
    layer, x = nn.NativeSparseAttention(**SIZES), torch.zeros(2, 5, 12)
    cache = layer.Cache()
    layer(x, cache=cache)
    other = nn.NativeSparseAttention(**SIZES | {"block_size": 32})
    for call, message in [
        (lambda: layer(x[..., :5]), "must have 12 features"),
        (lambda: layer(x, attention_mask=torch.ones(2, 4).bool()), r"must have shape \(2, 5\)"),
        (lambda: layer(x, cu_seqlens=torch.tensor([0, 5]), cache=cache), "cannot be combined"),
        (lambda: layer(x[:1], cache=cache), "holds 2 sequences"),
        (lambda: other(x, cache=cache), "other heads, block_size or dtype"),
        (lambda: nn.NativeSparseAttention(num_heads=6), "multiple of num_kv_heads"),
        (lambda: nn.NativeSparseAttention(head_dim=7), "head_dim must be even"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_layer_compiles():
    layer = nn.NativeSparseAttention(**SIZES)
    x, mask = padded_batch("cpu")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, attention_mask=mask), layer(x, attention_mask=mask))


class GrowingCache:
    """The part of fla's cache that a layer uses."""

    state = None

    def get_seq_length(self, layer_idx):
        return 0 if self.state is None else self.state[0].shape[1]

    def update(self, attn_state, layer_idx, offset):
        old = self.state or [x[:, :0] for x in attn_state]
        self.state = [torch.cat(pair, 1) for pair in zip(old, attn_state, strict=True)]
        return {"attn_state": self.state}


@pytest.mark.parametrize("masked", [False, True])
def test_flas_layer_decodes(masked):
    ours, theirs = nn.NativeSparseAttention(**SIZES), fla_nsa.NativeSparseAttention(*SIZES.values())
    theirs.load_state_dict(ours.state_dict())
    x, mask = padded_batch("cpu")
    expected, cache = ours(x, attention_mask=mask if masked else None), GrowingCache()
    for start, end in STEPS:
        o, weights, returned = theirs(x[:, start:end], mask[:, :end] if masked else None, cache)
        assert weights is None and returned is cache
        torch.testing.assert_close(o, expected[:, start:end], **CLOSE)


def test_in_flas_layer_offsets_win_over_a_mask():
    layer, x = fla_nsa.NativeSparseAttention(*SIZES.values()), padded_batch("cpu")[0][:1]
    cu_seqlens, mask = offsets([9, x.shape[1] - 9], "cpu"), torch.rand(x.shape[:2]) < 0.5
    assert torch.equal(layer(x, mask, cu_seqlens=cu_seqlens)[0], layer(x, cu_seqlens=cu_seqlens)[0])


def test_flas_functions():
    q, k, v = qkv("cpu", torch.float32, 120, size=8)
    g, cu_seqlens = gates(q), offsets([100, 20], "cpu")
    counts = torch.randint(1, 6, (1, 120, 1))
    arguments = (q, k, v, *g, None, counts, 16, 9, 0.5, cu_seqlens)
    expected, indices = fla_nsa.naive_nsa(*arguments, True)
    torch.testing.assert_close(fla_nsa.parallel_nsa(*arguments), expected)
    with pytest.warns(UserWarning, match="top-k does not run"):
        fla_nsa.parallel_nsa(q, k, v, g[0], None, None, indices)

    pooled = [fla_nsa.mean_pooling(x, 16, cu_seqlens) for x in (k, v)]
    assert pooled[0].shape == (1, 7 + 2, 1, 8)
    o, lse = fla_nsa.parallel_nsa_compression(q, *pooled, 120, 16, 0.5, cu_seqlens)
    options = {"block_size": 16, "scale": 0.5, "cu_seqlens": cu_seqlens}
    torch.testing.assert_close(o, nsa.compress(q, *pooled, **options))
    assert not lse[:, :15].any() and lse[:, 15].all()
    for known in (lse, None):
        chosen = fla_nsa.parallel_nsa_topk(q, pooled[0], 120, known, counts, 16, 0.5, cu_seqlens)
        assert torch.equal(chosen, indices.int())


def small_layer(**changes):
    return nn.NativeSparseAttention(**SIZES | changes)


def test_misuse_that_would_pass_in_silence():
    layer, x = small_layer(), torch.randn(2, 5, 12)
    cache = layer.Cache()
    assert cache
    with pytest.raises(TypeError, match="attention_mask must be bool or integer"):
        layer(x, attention_mask=torch.zeros(2, 5))
    with pytest.raises(ValueError, match="at least one offset"):
        layer(x[:1], cu_seqlens=torch.zeros(0, dtype=torch.int32))
    with pytest.raises(NotImplementedError, match="no gradient flows through a cache"):
        layer(x, cache=cache)
    assert len(cache) == 0
    with pytest.raises(ValueError, match=r"rows must have shape \[B\]"):
        cache.reorder(torch.tensor(0))
    with pytest.raises(TypeError, match="head_dim must be an integer"):
        small_layer(head_dim=4.0)


def test_a_cache_outlasts_inference_mode():
    layer, x = small_layer(), torch.randn(2, 5, 12)
    cache = layer.Cache()
    with torch.inference_mode():
        layer(x[:, :4], cache=cache)
    with torch.no_grad():
        torch.testing.assert_close(layer(x[:, 4:], cache=cache), layer(x)[:, 4:])


@pytest.mark.parametrize("kind", [nn.NativeSparseAttention, fla_nsa.NativeSparseAttention])
def test_padding_may_hold_anything(device, kind):
    layer, (x, mask) = kind(**SIZES).to(device), padded_batch(device)

    def gradients(x):
        y = layer(x, attention_mask=mask)
        y = y[0] if isinstance(y, tuple) else y
        return y, *torch.autograd.grad(y.square().sum(), layer.parameters())

    spoiled = x.masked_fill(mask[..., None] == 0, torch.nan)
    torch.testing.assert_close(gradients(spoiled), gradients(x), **CLOSE)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@torch.no_grad()
def test_a_cached_step_is_refused_at_capture_and_changes_nothing():
    layer, x = nn.NativeSparseAttention(**SIZES).cuda(), torch.randn(2, 21, 12, device="cuda")
    cache, rows = layer.Cache(), torch.tensor([1, 0], device="cuda")
    layer(x[:, :20], cache=cache)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for step in (lambda: layer(x[:, 20:], cache=cache), lambda: cache.reorder(rows)):
            with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
                step()
    torch.testing.assert_close(layer(x[:, 20:], cache=cache), layer(x)[:, 20:], **CLOSE)


@pytest.mark.parametrize("packed", [False, True])
def test_backward_twice_through_mean_pooling(device, packed):
    x = torch.randn(1, 40, 2, 8, device=device, requires_grad=True)
    cu_seqlens = offsets([7, 33], device) if packed else None
    y = fla_nsa.mean_pooling(x, 16, cu_seqlens)
    y.backward(torch.ones_like(y))
    first = x.grad.clone()
    y.backward(torch.ones_like(y))
    assert first.all() and torch.equal(x.grad, 2 * first)
    if packed:
        cu_seqlens[1] += 1
        with pytest.raises(RuntimeError, match="cu_seqlens was modified"):
            y.backward(torch.ones_like(y))


def test_more_block_counts_than_blocks_cost_nothing(device):
    q, k, v = qkv(device, torch.bfloat16, 64, size=16)
    inputs = q, k, v, *gates(q)
    expected = fla_nsa.parallel_nsa(*inputs, block_counts=4, block_size=16)
    for counts in (2**50, torch.full((1, 64, 1), 2**50, device=device)):  # beyond any memory
        for function in (fla_nsa.parallel_nsa, fla_nsa.naive_nsa):
            o = function(*inputs, block_counts=counts, block_size=16)
            torch.testing.assert_close(o, expected, atol=0.04, rtol=0.02)
    pooled = nsa.pool(k, block_size=16)
    few, many = (nsa.topk(q, pooled, block_counts=n, block_size=16) for n in (4, 5000))
    assert many.shape[3] == 5000 and many[..., 4:].eq(-1).all()
    assert torch.equal(many[..., :4], few)


@torch.no_grad()
def test_the_layer_may_ask_for_more_blocks_than_there_are(layer, device):
    x = torch.randn(1, 60, 12, device=device)
    expected, layer.block_counts = layer(x), 2**50
    torch.testing.assert_close(layer(x), expected, **CLOSE)
    torch.testing.assert_close(layer(x, cache=layer.Cache()), expected, **CLOSE)
