"""Attention with the rest of torch, and the reference against torch's own attention."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention

import thinops
from tests import integration
from tests.attention.helpers import HEAD_SIZES, assert_close, cached, offsets, paged, qkv, results
from thinops.blocksparse import Layout
from thinops.ops.attention import pooled_attention
from thinops.reference import attention as reference

LAYOUT = Layout(torch.ones(3, 3).tril(), 16)


def causal(q, k, v):
    return thinops.attention(q, k, v, causal=True)


def biased(q, k, v, mask):
    o, lse = thinops.attention(q, k, v, mask=mask, layout=LAYOUT, softcap=9.0, return_lse=True)
    return o + lse[..., None]


def packed(q, k, v, cu_seqlens):
    return thinops.attention(q, k, v, cu_seqlens=cu_seqlens, window=(9, None))


def pooled(q, k, v):
    return pooled_attention(q, k, v, 2, 2 * k.shape[1])


def static_cache(q, k, v, sinks, key_lengths):
    return thinops.attention(q, k, v, causal=True, sinks=sinks, key_lengths=key_lengths)


def inputs_for(function, device, size=16):
    extra = {
        biased: [torch.randn(40, 40).to(device)],
        packed: [offsets([15, 25], device)],
        static_cache: [torch.randn(2).to(device), torch.tensor([33], device=device)],
    }
    return *qkv(device, torch.float16, 40, size=size), *extra.get(function, [])


FUNCTIONS = pytest.mark.parametrize("function", [causal, biased, packed, pooled, static_cache])
# Tracing does not depend on which kernel runs.
ONE_PATH_PER_DEVICE = pytest.mark.parametrize("path", ["cpu", "sm80"], indirect=True)


@FUNCTIONS
@ONE_PATH_PER_DEVICE
def test_compiles(device, function):
    integration.assert_compiles(function, *inputs_for(function, device))


@pytest.mark.parametrize("function", [causal, packed, pooled])
def test_compiles_with_dynamic_shapes(function):
    integration.assert_compiles(function, *inputs_for(function, "cpu"), dynamic=True)


def test_compiles_with_dropout_and_without_gradients():
    inputs = inputs_for(causal, "cpu")
    compiled = torch.compile(thinops.attention, fullgraph=True, backend="aot_eager")
    outputs = []
    for function in (compiled, thinops.attention):
        torch.manual_seed(1)
        outputs.append(function(*inputs, dropout_p=0.5))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("function", [causal, biased, static_cache])
@ONE_PATH_PER_DEVICE
def test_opcheck(device, function):
    integration.assert_opcheck(function, *inputs_for(function, device))


@pytest.mark.gpu
@FUNCTIONS
@pytest.mark.parametrize("size", [65, *HEAD_SIZES])
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
def test_streams_and_graphs(device, function, size):
    integration.assert_replays(function, *inputs_for(function, device, size))


@ONE_PATH_PER_DEVICE
def test_pages_compile(device):
    q, k, v = qkv(device, torch.float16, 2, 40, size=16, batch=2)
    k, v, options = paged(k, v, [40, 9], 16)
    torch.compiler.reset()
    compiled = torch.compile(thinops.attention, fullgraph=True, backend="aot_eager", dynamic=True)
    assert torch.equal(compiled(q, k, v, **options), thinops.attention(q, k, v, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("page", [None, 16, 256])
@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
def test_a_graph_follows_lengths_and_pages(device, size, page):
    q, k, v = qkv(device, torch.bfloat16, 2, 3000, size=size, heads=8, kv_heads=2, batch=3)

    def cache(lengths):
        *operands, options = paged(k, v, lengths, page) if page else cached(k, v, lengths)
        return dict(zip("kv", operands, strict=True)) | options

    captured = cache([5, 5, 5])
    thinops.attention(q, causal=True, **captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = thinops.attention(q, causal=True, **captured)
    for lengths in ([3000, 1, 700], [0, 2999, 129]):
        for name, x in cache(lengths).items():
            captured[name].copy_(x)
        graph.replay()
        exact = captured | {name: captured[name].double() for name in "kv"}
        expected = reference.attention(q.double(), causal=True, **exact)
        assert_close(o, expected.to(o.dtype))  # each sequence by its own size


def test_no_second_derivative():
    integration.assert_no_second_derivative(causal, *inputs_for(causal, "cpu"))


def test_a_trace_made_without_gradients_can_be_differentiated():
    inputs = inputs_for(causal, "cpu")
    traced = make_fx(causal)(*inputs)
    assert_close(results(*inputs, function=traced), results(*inputs, function=causal))


def test_meta_tensors():
    o, lse = thinops.attention(*qkv("meta", torch.float16, 5, 7, v_size=3), return_lse=True)
    assert (o.shape, lse.shape, lse.dtype) == ((1, 5, 2, 3), (1, 5, 2), torch.float32)


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_autocast(device, low):
    q, k, v = qkv(device, torch.float32, 40, size=16)
    with torch.autocast(device.type, low):
        o, *grads = results(q, k, v.to(low), causal=True)
    assert [x.dtype for x in (o, *grads)] == [low, torch.float32, torch.float32, low]
    expected = results(q.to(low), k.to(low), v.to(low), causal=True)
    assert_close([x.to(low) for x in (o, *grads)], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [65, 128, 512])
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
def test_memory_grows_linearly(device, size):
    def peak(length):
        inputs = qkv(device, torch.float16, length, size=size, heads=1)
        inputs.append(torch.randn_like(inputs[0]))
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        results(*inputs, causal=True)
        return torch.cuda.max_memory_allocated() - before

    assert peak(65536) <= 2.2 * peak(32768)


@pytest.mark.parametrize(("tq", "tk"), [(20, 20), (9, 20)])
def test_the_reference_agrees_with_torch(tq, tk):
    q, k, v = qkv("cpu", torch.float64, tq, tk, size=8, v_size=5, heads=4, kv_heads=2, batch=2)
    slopes, bias = torch.rand(4), torch.randn(2, 1, tq, tk, dtype=torch.float64)
    band = torch.ones(tq, tk).tril(tk - tq).triu(tk - tq - 6).bool()
    distance = torch.arange(tk - tq, tk)[:, None] - torch.arange(tk)
    mask = (bias - slopes.double().view(4, 1, 1) * distance).masked_fill(~band, -torch.inf)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)
    o = reference.attention(q, k, v, causal=True, window=(6, 3), mask=bias, alibi_slopes=slopes)
    torch.testing.assert_close(o, expected)


@pytest.mark.parametrize("page", [None, 16])
def test_the_reference_reads_a_cache_as_each_sequence_alone(page):
    lengths, slopes, sinks = [40, 2, 17], torch.rand(2), torch.randn(2, dtype=torch.float64)
    q, k, v = qkv("cpu", torch.float64, 3, 40, size=8, batch=3)
    *cache, options = paged(k, v, lengths, page) if page else cached(k, v, lengths)
    shared = {"causal": True, "alibi_slopes": slopes}
    o = reference.attention(q, *cache, sinks=sinks, **shared, **options)
    for b, n in enumerate(lengths):
        alone = q[b, None], k[b, None, :n], v[b, None, :n]
        without_sinks, lse = reference.attention(*alone, return_lse=True, **shared)
        torch.testing.assert_close(o[b, None], without_sinks * (lse - sinks).sigmoid()[..., None])
