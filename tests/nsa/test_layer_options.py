"""The paper's layer, the layer's other options, and its cache of fixed capacity."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import offsets
from thinops import nn
from thinops.reference import nsa as reference

SIZES = {"hidden_size": 12, "num_heads": 4, "num_kv_heads": 2, "head_dim": 12}
SIZES |= {"block_size": 16, "block_counts": 4, "window_size": 9}
PAPER = {"v_head_dim": 8, "compression": (8, 4), "learned_compressor": True, "separate_kv": True}
OPTIONS = {
    "paper": PAPER | {"qk_norm": True, "gate_bias": (-1, 0.5, 2)},
    "learned": {"learned_compressor": True},
    "separate": {"separate_kv": True, "qk_norm": True, "qkv_bias": True},
    "stride 1": {"compression": (3, 1), "v_head_dim": 5},
}
CLOSE = {"atol": 2e-5, "rtol": 1e-4}
# The options are Python around the same kernels, so CUDA needs only the one with most of them.
each_layer = pytest.mark.parametrize(
    ("path", "name"),
    [*[("cpu", name) for name in OPTIONS], ("sm80", "paper"), ("sm90", "paper")],
    indirect=["path"],
)


def make(name, device="cpu"):
    layer = nn.NativeSparseAttention(**SIZES | OPTIONS.get(name, {}), device=device)
    for key, parameter in layer.named_parameters():
        if "norm" in key or "codes" in key:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return layer


def angles_at(positions, width=12):
    return positions[..., None] * 10000 ** (-torch.arange(0, width, 2).to(positions) / width)


def plain_layer(weights, options, x, angles, factor=1.0):
    """`angles` is [B or 1, T, R / 2], and `factor` scales the rotated channels."""
    size, stride = options.get("compression", (16, 16))
    starts = range(0, x.shape[1] - size + 1, stride)

    def project(name, heads=2):
        name = name if f"{name}_proj.weight" in weights else name[0]
        y = F.linear(x, weights[f"{name}_proj.weight"], weights.get(f"{name}_proj.bias"))
        return y.unflatten(2, (heads, -1))

    def place(y, name, angles=angles):
        if options.get("qk_norm"):
            y = y / (y.square().mean(3, True) + 1e-6).sqrt() * weights[f"{name}_norm.weight"]
        half = angles.shape[2]
        z = torch.complex(y[..., :half], y[..., half : 2 * half])
        z = z * factor * torch.exp(1j * angles)[:, :, None]
        return torch.cat([z.real, z.imag, y[..., 2 * half :]], 3)

    def learned(y, name):
        codes, up, down = (
            weights[f"{name}_compressor.{key}"]
            for key in ("codes", "up_proj.weight", "down_proj.weight")
        )
        rows = [(y[:, i : i + size].transpose(1, 2) + codes).flatten(2) for i in starts]
        return F.silu(torch.stack(rows, 1) @ up.T) @ down.T

    k, v = project("k_cmp"), project("v_cmp")
    if options.get("learned_compressor"):
        pooled = place(learned(k, "k"), "k", angles[:, size - 1 :: stride]), learned(v, "v")
    else:
        pooled = [y.unfold(1, size, stride).mean(4) for y in (place(k, "k"), v)]
    o = reference.parallel_nsa(
        place(project("q", 4), "q"), place(project("k"), "k"), project("v"),
        *project("g", 4).sigmoid().unbind(3), block_size=16, block_counts=4, window_size=9,
        pooled=pooled, compression=(size, stride),
        window_kv=(place(project("k_swa"), "k"), project("v_swa")),
    )  # fmt: skip
    return o.flatten(2) @ weights["o_proj.weight"].T


def in_float64(layer):
    return {key: p.detach().double().requires_grad_() for key, p in layer.named_parameters()}


@each_layer
def test_output_and_gradients(device, name):
    layer, x = make(name, device), torch.randn(1, 85, 12).to(device)
    weights, angles = in_float64(layer), angles_at(torch.arange(85)[None].to(x).double())
    actual, expected = layer(x), plain_layer(weights, OPTIONS[name], x.double(), angles)
    torch.testing.assert_close(actual, expected.float(), **CLOSE)
    actual.square().sum().backward()
    expected.square().sum().backward()
    for key, parameter in layer.named_parameters():
        assert parameter.grad.any(), key
        torch.testing.assert_close(parameter.grad, weights[key].grad.float(), **CLOSE)


def padded_batch(device):
    mask = torch.ones(2, 90, dtype=torch.bool, device=device)
    mask[0, :3], mask[1, 5:70] = False, False
    return torch.randn(2, 90, 12).to(device), mask


@pytest.mark.large
@each_layer
def test_padded_and_packed_equal_each_alone(device, name):
    layer, (x, mask) = make(name, device), padded_batch(device)
    x[~mask] = torch.nan

    def with_gradients(y):
        return y, *torch.autograd.grad(y.square().sum(), layer.parameters())

    alone = torch.cat([layer(row[kept][None])[0] for row, kept in zip(x, mask, strict=True)])
    packed = layer(x[mask][None], cu_seqlens=offsets([87, 0, 25], device))[0]
    expected = with_gradients(alone)
    for actual in (layer(x, attention_mask=mask)[mask], packed):
        torch.testing.assert_close(with_gradients(actual), expected, **CLOSE)


STEPS = [(0, 2), (2, 2), (2, 7), (7, 8), (8, 79), (79, 80), (80, 89), (89, 90)]


@each_layer
@pytest.mark.parametrize(
    ("masked", "capacity"), [(False, None), (True, None), (False, 90), (True, 90)]
)
@torch.no_grad()
def test_decoding_equals_one_call(device, path, name, masked, capacity):
    layer, (x, mask) = make(name, device), padded_batch(device)
    expected = layer(x, attention_mask=mask if masked else None)
    cache = layer.Cache(capacity=capacity)
    for start, end in STEPS if path == "cpu" else [(0, 89), (89, 90)]:
        actual = layer(
            x[:, start:end], attention_mask=mask[:, :end] if masked else None, cache=cache
        )
        torch.testing.assert_close(actual, expected[:, start:end], **CLOSE)
        cache = pickle.loads(pickle.dumps(cache))
    assert len(cache) == 90


@pytest.mark.parametrize("name", ["plain", "paper"])
@torch.no_grad()
def test_the_callers_positions_and_tables(name):
    layer, x = make(name), torch.randn(2, 85, 12)
    weights, options = in_float64(layer), OPTIONS.get(name, {})
    ids = torch.randint(30, (2, 85))
    expected = plain_layer(weights, options, x.double(), angles_at(ids.double()))
    torch.testing.assert_close(layer(x, position_ids=ids), expected.float(), **CLOSE)

    angles = angles_at(torch.arange(85.0)[None] / 4, 8)
    tables = [1.2 * turn(angles).tile(2) for turn in (torch.cos, torch.sin)]
    expected = plain_layer(weights, options, x.double(), angles.double(), 1.2).float()
    torch.testing.assert_close(layer(x, position_embeddings=tables), expected, **CLOSE)
    cache = layer.Cache()
    for part in (slice(0, 79), slice(79, 85)):
        y = layer(x[:, part], position_embeddings=[t[:, part] for t in tables], cache=cache)
        torch.testing.assert_close(y, expected[:, part], **CLOSE)


@torch.no_grad()
def test_a_gate_bias_keeps_a_pretrained_layers_output():
    """Up to block_counts blocks, selection is dense attention."""
    trained = {k: w for k, w in make("plain").state_dict().items() if not k.startswith("g_proj")}
    layer, x = nn.NativeSparseAttention(**SIZES, gate_bias=(-16, 16, -16)), torch.randn(1, 64, 12)
    assert layer.load_state_dict(trained, strict=False).missing_keys == [
        "g_proj.weight",
        "g_proj.bias",
    ]
    layer.g_proj.weight.zero_()
    q, k, v = (
        (x @ trained[f"{name}_proj.weight"].T).unflatten(2, (-1, 12)).transpose(1, 2)
        for name in "qkv"
    )
    o = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    expected = o.transpose(1, 2).flatten(2) @ trained["o_proj.weight"].T
    torch.testing.assert_close(layer(x, position_ids=torch.zeros(1, 64)), expected, **CLOSE)


@pytest.mark.parametrize("tokens", [0, 3, 40])
def test_the_papers_layer_under_autocast(tokens):
    layer, x = make("paper"), torch.randn(2, tokens, 12)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
        with torch.no_grad():
            cached = layer(x, cache=layer.Cache(capacity=40))
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and all(p.grad is not None for p in layer.parameters())
    for actual in (y, cached):
        torch.testing.assert_close(actual.float(), layer(x), atol=0.03, rtol=0.03)


def test_the_papers_layer_compiles():
    layer, (x, mask) = make("paper"), padded_batch("cpu")
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, attention_mask=mask), layer(x, attention_mask=mask))


@torch.no_grad()
def test_a_fixed_cache_keeps_its_memory():
    layer, x = make("paper"), torch.randn(2, 21, 12)
    cache, rows = layer.Cache(capacity=21), torch.tensor([1, 1])

    def addresses():
        return [y.data_ptr() for y in vars(cache).values() if torch.is_tensor(y)]

    with torch.inference_mode():
        layer(torch.full_like(x, torch.nan), cache=cache)
    before = addresses()
    with pytest.raises(ValueError, match="holds 21 columns and has a capacity of 21"):
        layer(x[:, :1], cache=cache)
    cache.reset()
    layer(x[:, :20], cache=cache)
    cache.reorder(rows)
    with pytest.raises(ValueError, match="rows must be 2 indices"):
        cache.reorder(rows[:1])
    torch.testing.assert_close(layer(x[rows, 20:], cache=cache), layer(x)[rows, 20:], **CLOSE)
    assert addresses() == before


@torch.no_grad()
def test_one_compiled_step_serves_a_fixed_cache_until_it_is_full():
    layer, x = make("paper"), torch.randn(2, 20, 12)
    cache, graphs, expected = layer.Cache(capacity=20), [], layer(x)
    layer(x[:, :14], cache=cache)
    step = torch.compile(
        lambda token: layer(token, cache=cache),
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    steps = [step(token.clone()) for token in x[:, 14:].split(1, 1)]
    torch.testing.assert_close(torch.cat(steps, 1), expected[:, 14:], **CLOSE)
    assert all(step(x[:, :1].clone()).isnan().all() for _ in range(30))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("name", ["plain", "paper"])
@torch.no_grad()
def test_a_captured_step_is_replayed(device, dtype, name):
    layer, (x, mask) = make(name, device).to(dtype), padded_batch(device)
    x, cache = x.to(dtype), layer.Cache(capacity=90)
    token = x[:, 75:76].clone()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="first step"):
        layer(token, cache=cache)
    layer(token, cache=cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(token, cache=cache)
    cache.reset()
    layer(x[:, :75], attention_mask=mask[:, :75], cache=cache)
    eager = copy.deepcopy(cache)
    for t in range(75, 90):
        token.copy_(x[:, t : t + 1])
        graph.replay()
        torch.testing.assert_close(y, layer(token, cache=eager))
    assert len(cache) == 90
    graph.replay()
    assert y.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm90"], indirect=True)
def test_the_papers_head_sizes(device):
    sizes = {"hidden_size": 64, "num_heads": 16, "num_kv_heads": 1, "head_dim": 192}
    layer = nn.NativeSparseAttention(**sizes | PAPER | {"v_head_dim": 128, "compression": (32, 16)})
    x = torch.randn(1, 700, 64)
    results = []
    for module, inputs in ((copy.deepcopy(layer).to(device), x.to(device)), (layer, x)):
        with torch.autocast("cuda", torch.bfloat16):
            y = module(inputs).float()
        results.append([y, *torch.autograd.grad(y.square().sum(), module.parameters())])
    for actual, expected in zip(*results, strict=True):
        assert (actual.cpu() - expected).norm() < 0.05 * expected.norm()


@torch.no_grad()
def test_errors():
    layer, x, table = make("paper"), torch.zeros(2, 5, 12), torch.zeros(1, 5, 12)
    cache = layer.Cache()
    layer(x, cache=cache)
    other = nn.NativeSparseAttention(**SIZES | PAPER | {"compression": (12, 4)})
    for call, message in [
        (lambda: layer(x, position_ids=torch.zeros(2, 4)), "position_ids must cover the 5 tokens"),
        (lambda: layer(x, position_embeddings=(table[..., :3],) * 2), "one even width up to 12"),
        (lambda: layer(x, position_embeddings=(table, table), position_ids=x[..., 0]), "not both"),
        (lambda: other(x, cache=cache), "the cache was filled with other"),
        (lambda: layer.Cache(capacity=0), "capacity must be at least 1"),
        (lambda: nn.NativeSparseAttention(gate_bias=(1, 2)), "three finite numbers"),
        (lambda: nn.NativeSparseAttention(v_head_dim=257), "v_head_dim must be from 1 to 256"),
        (lambda: nn.NativeSparseAttention(compression=(24, 12)), "stride must divide block_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert len(cache) == 5
