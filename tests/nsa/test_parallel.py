"""The three branches together."""

from functools import partial

import pytest
import torch

import thinops
from tests import integration
from tests.accuracy import compare, restride
from tests.helpers import offsets, qkv
from tests.nsa.helpers import any_indices, gates, noise, with_gradients
from thinops import nsa
from thinops.reference import nsa as reference

BF16 = torch.bfloat16
SMALL = {"block_size": 16, "block_counts": 4, "window_size": 10}


def check(q, k, v, *gate_values, count=4, block_size=16, window_size=10, counts=None, **options):
    """Top-k runs inside our call. The reference gets the indices that our parts choose."""
    options["block_size"] = block_size
    packing = options.get("cu_seqlens")
    cu_k = packing[1] if isinstance(packing, tuple) else packing
    pooled = nsa.pool(k, block_size=block_size, cu_seqlens=cu_k)
    _, lse = nsa.compress(q, pooled, nsa.pool(v, block_size=block_size, cu_seqlens=cu_k),
                          k.shape[1], return_lse=True, **options)  # fmt: skip
    indices = nsa.topk(q, pooled, k.shape[1], lse, block_counts=count, **options)
    options |= {"window_size": window_size, "block_counts": count if counts is None else counts}
    ours = partial(thinops.parallel_nsa, **options)
    theirs = partial(reference.parallel_nsa, block_indices=indices, **options)
    return compare(ours, theirs, q, k, v, *gate_values)[0]


def test_all_branches(device, dtype):
    q, k, v = qkv(device, dtype, 24, 130, heads=4, kv_heads=2, batch=2, size=32, v_size=40)
    check(q, k, v, *gates(q), scale=0.3)


@pytest.mark.parametrize("width", [20, 136])
def test_gated_sums_of_odd_widths_with_strided_gates(device, width):
    q, k, v = qkv(device, BF16, 12, 100, heads=9, size=16, v_size=width)
    check(q, k, v, *(restride(g, "stepped") for g in gates(q)))


@pytest.mark.parametrize("present", ["cmp", "slc", "swa", "cmp swa"])
def test_some_gates_with_given_indices(device, present):
    q, k, v = qkv(device, BF16, 50, size=16)
    chosen = [
        g if name in present else None
        for name, g in zip(("cmp", "slc", "swa"), gates(q), strict=True)
    ]
    options = {"block_indices": any_indices(q, k, 2, 16), "block_size": 16}
    options["window_size"] = 7 if "swa" in present else 0
    functions = (partial(f, **options) for f in (thinops.parallel_nsa, reference.parallel_nsa))
    compare(*functions, q, k, v, *chosen)


@pytest.mark.parametrize("wanted", range(6), ids=["q", "k", "v", "g_cmp", "g_slc", "g_swa"])
@pytest.mark.parametrize("width", [16, 20])
def test_one_gradient_alone_with_gates_of_either_sign(device, wanted, width):
    q, k, v = qkv(device, BF16, 20, 70, size=width)
    inputs = [q, k, v, *(4 * gate - 2 for gate in gates(q))]
    options = {"block_indices": any_indices(q, k, 2, 16), "block_size": 16, "window_size": 7}

    def of_one(function):
        def call(x):
            fixed = [y.to(x) for y in inputs]
            return function(*fixed[:wanted], x, *fixed[wanted + 1 :], **options)

        return call

    compare(of_one(thinops.parallel_nsa), of_one(reference.parallel_nsa), inputs[wanted])


def test_counts_per_row(device):
    q, k, v = qkv(device, BF16, 20, 120, size=16)
    counts = torch.randint(0, 7, (1, 20, 1)).to(device)
    o = check(q, k, v, *(g := gates(q)), count=6, counts=counts)
    options = SMALL | {"block_counts": counts}
    torch.testing.assert_close(thinops.parallel_nsa(q, k, v, *g, max_block_count=6, **options), o)


def test_a_pair_of_offsets(device, dtype):
    q, k, v = qkv(device, dtype, 24, 140, heads=3, size=16)
    pair = (offsets([0, 1, 0, 20], device), offsets([0, 33, 2, 100], device))
    check(q, k, v, *gates(q), cu_seqlens=pair)


def test_packed_documents_equal_each_alone(device):
    q, k, v = qkv(device, BF16, 64, heads=16)
    inputs, incoming = (q, k, v, *gates(q)), torch.randn_like(q)
    function = partial(thinops.parallel_nsa, block_size=32, window_size=8)
    packed = partial(function, cu_seqlens=offsets([33, 31], device))
    together = with_gradients(packed, *inputs, incoming=incoming)
    for rows in (slice(0, 33), slice(33, 64)):
        alone = with_gradients(function, *(x[:, rows] for x in inputs), incoming=incoming[:, rows])
        for actual, expected in zip(together, alone, strict=True):
            torch.testing.assert_close(actual[:, rows], expected, atol=noise(BF16), rtol=0.02)


def test_rows_past_the_last_offset_are_zero(device, dtype, deterministic):
    q, k, v = qkv(device, dtype, 8, heads=3, size=16)
    inputs = (q, k, v, *gates(q))
    for x in inputs:
        x[:, 6:] = torch.nan
    function = partial(thinops.parallel_nsa, cu_seqlens=offsets([6], device), **SMALL)
    for result in with_gradients(function, *inputs):
        assert result.isfinite().all() and not result[:, 6:].any()


def test_one_query_equals_the_last_row(device):
    q, k, v = qkv(device, BF16, 130, heads=16)
    g = gates(q)
    function = partial(thinops.parallel_nsa, window_size=20)
    last = function(q[:, -1:], k, v, *(x[:, -1:] for x in g))
    torch.testing.assert_close(last, function(q, k, v, *g)[:, -1:], atol=0.01, rtol=0.02)


def test_later_keys_leave_earlier_rows_bit_for_bit(device, dtype):
    q, k, v = qkv(device, dtype, 40, 120, size=16)
    g = gates(q)
    before = thinops.parallel_nsa(q, k, v, *g, **SMALL)
    k[:, 101:], v[:, 101:] = 5 * torch.randn_like(k[:, 101:]), 7
    after = thinops.parallel_nsa(q, k, v, *g, **SMALL)
    assert torch.equal(before[:, :21], after[:, :21])
    assert not torch.equal(before[:, 21], after[:, 21])


def test_a_compressor_of_the_callers(device):
    q, k, v = qkv(device, torch.float32, 40, size=16)
    _, k_blocks, v_blocks = qkv(device, torch.float32, 2, heads=16, size=16)
    g = gates(q)[0]

    def theirs(q, k, v, g, k_blocks, v_blocks):
        indices = reference.topk(q, k_blocks, 40, block_size=16)
        compressed = reference.compress(q, k_blocks, v_blocks, 40, block_size=16)
        return g[..., None] * compressed + reference.select(q, k, v, indices, block_size=16)

    def ours(q, k, v, g, *pooled):
        return thinops.parallel_nsa(q, k, v, g, block_size=16, pooled=pooled)

    compare(ours, theirs, q, k, v, g, k_blocks, v_blocks)


@pytest.mark.parametrize("packed", [False, True], ids=["batch", "packed"])
@pytest.mark.parametrize("wanted", [range(7), [2], [5], [6]], ids=["all", "v", "k_swa", "v_swa"])
def test_keys_and_values_for_each_branch(device, packed, wanted):
    q, k, v = qkv(device, BF16, 12, 50, size=24, v_size=16)
    pair = (offsets([3, 8], device), offsets([7, 41], device)) if packed else None
    entries = [nsa.pool(x, block_size=8, stride=4, cu_seqlens=pair and pair[1]) for x in (k, v)]
    inputs = [q, k, v, *(torch.randn_like(x) for x in (*entries, k, v))]
    options = SMALL | {"compression": (8, 4), "cu_seqlens": pair}
    g = gates(q)

    def call(function, *leaves):
        given = dict(zip(wanted, leaves, strict=True))
        x = [given.get(i, y.to(leaves[0])) for i, y in enumerate((*inputs, *g))]
        return function(*x[:3], *x[7:], pooled=x[3:5], window_kv=x[5:7], **options)

    functions = (partial(call, f) for f in (thinops.parallel_nsa, reference.parallel_nsa))
    compare(*functions, *(inputs[i] for i in wanted))


def test_window_kv_must_match_the_call():
    q, k, v = qkv("cpu", torch.float32, 20, size=16)
    call = partial(thinops.parallel_nsa, q, k, v, *gates(q))
    with pytest.raises(ValueError, match="needs a window_size above 0"):
        call(window_kv=(k, v))
    with pytest.raises(ValueError, match="window_kv must have the shapes of k and v"):
        call(window_size=4, window_kv=(k[:, 1:], v[:, 1:]))
    with pytest.raises(TypeError, match=r"window_kv\[1\] must have the dtype"):
        call(window_size=4, window_kv=(k, v.half()))
    with pytest.raises(TypeError, match="window_kv must be a pair"):
        call(window_size=4, window_kv=k)


def test_wider_gates_promote_the_output(device):
    q, k, v = qkv(device, BF16, 40, size=16)
    assert check(q, k, v, *(g.float() for g in gates(q))).dtype == torch.float32


def test_autocast(device):
    q, k, v = qkv(device, torch.float32, 40, size=16)
    inputs = (q, k, v, *gates(q))
    with torch.autocast(device.type, BF16):
        o = thinops.parallel_nsa(*inputs, **SMALL)
    assert torch.equal(o, thinops.parallel_nsa(*(x.to(BF16) for x in inputs), **SMALL))


@pytest.mark.parametrize("shape", [(0, 5, 5), (1, 0, 5), (1, 5, 0), (1, 0, 0)], ids=str)
def test_empty_tensors(device, deterministic, shape):
    q, k, v = qkv(device, BF16, shape[1], shape[2], batch=shape[0], size=8)
    results = with_gradients(partial(thinops.parallel_nsa, **SMALL), q, k, v, *gates(q))
    assert results[0].shape == q.shape and not any(x.any() for x in results)


def packed_call(q, k, v, g_cmp, g_slc, g_swa, cu_seqlens):
    return thinops.parallel_nsa(q, k, v, g_cmp, g_slc, g_swa, cu_seqlens=cu_seqlens, **SMALL)


def packed_inputs(device):
    q, k, v = qkv(device, torch.float32, 90, size=16)
    return q, k, v, *gates(q), offsets([85, 5], device)


@pytest.mark.parametrize(
    "check_integration",
    [
        integration.assert_opcheck,
        integration.assert_compiles,
        integration.assert_no_second_derivative,
    ],
)
@pytest.mark.parametrize("path", ["cpu"], indirect=True)
def test_integration(device, check_integration):
    check_integration(packed_call, *packed_inputs(device))


@pytest.mark.parametrize("path", ["cpu"], indirect=True)
def test_selection_compiles_with_dynamic_shapes(device):
    q, k, v = qkv(device, torch.float32, 40, size=16)
    indices = any_indices(q, k, 3, 64)
    integration.assert_compiles(nsa.select, q, k, v, indices, dynamic=True)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
def test_graph_replay(device, deterministic):
    *floats, cu_seqlens = packed_inputs(device)
    integration.assert_replays(packed_call, *(x.to(BF16) for x in floats), cu_seqlens)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm90"], indirect=True)
def test_all_branches_at_a_models_size(device):
    q, k, v = qkv(device, BF16, 2100, heads=32, kv_heads=2, size=128)
    check(q, k, v, *gates(q), count=16, block_size=64, window_size=512)


@pytest.mark.parametrize("group", [2, 16])
@pytest.mark.parametrize("spoiled", [slice(0, 75), slice(75, 150)], ids=["first", "second"])
def test_a_document_of_nans_leaves_its_neighbour_alone(device, group, spoiled):
    q, k, v = qkv(device, torch.bfloat16, 150, heads=group, size=16)
    inputs, dout = [q, k, v, *gates(q)], torch.randn_like(q)
    options = {"block_size": 16, "block_counts": 4, "window_size": 20}
    function = partial(thinops.parallel_nsa, cu_seqlens=offsets([75, 75], device), **options)
    expected = with_gradients(function, *inputs, incoming=dout)
    for x in (*inputs, dout):
        x[:, spoiled] = torch.nan
    other = slice(75 - spoiled.start, 150 - spoiled.start)
    for actual, clean in zip(
        with_gradients(function, *inputs, incoming=dout), expected, strict=True
    ):
        torch.testing.assert_close(actual[:, other], clean[:, other])


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"block_indices": None}, ValueError, "needs block_indices, or g_cmp"),
        ({"block_indices": [0]}, TypeError, "block_indices must be a tensor"),
        ({"block_indices": torch.zeros(1, 8, 2, 1)}, TypeError, "block_indices must be int32 or"),
        ({"block_indices": ints(1, 8, 4, 1)}, ValueError, r"block_indices must have shape"),
        ({"block_counts": ints(1, 8)}, ValueError, "block_counts must have shape"),
        ({"block_counts": None}, TypeError, "block_counts must be an integer"),
        ({"block_counts": -1}, ValueError, "block_counts must be at least 0"),
        ({"block_size": 48}, ValueError, "block_size must be 16, 32, 64 or 128"),
        ({"window_size": 4}, ValueError, "needs g_swa"),
        ({"g_slc": torch.zeros(1, 8, 2)}, ValueError, "g_slc must have shape"),
        ({"g_slc": ints(1, 8, 4)}, TypeError, "g_slc must be float16"),
        ({"q": torch.zeros(1, 8, 3, 16)}, ValueError, "multiple of those of k"),
        ({"k": torch.zeros(1, 8, 2, 16).half()}, TypeError, "k must have the dtype of q"),
        ({"v": torch.zeros(1, 7, 2, 16)}, ValueError, "v must have shape"),
        ({"v": torch.zeros(1, 8, 2, 257)}, ValueError, "v must have a head size from 1 to 256"),
        ({"cu_seqlens": (ints(2), ints(3))}, ValueError, "must have the same length"),
        ({"pooled": (ints(1), ints(1))}, ValueError, "needs g_cmp"),
        ({"g_swa": torch.zeros(7, 7, 7)}, ValueError, "g_swa must have shape"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
    ],
)
def test_errors(change, error, message):
    q, k, v = qkv("cpu", torch.float32, 8, heads=4, kv_heads=2, size=16)
    with pytest.raises(error, match=message):
        thinops.parallel_nsa(**{"q": q, "k": k, "v": v, "block_indices": ints(1, 8, 2, 1)} | change)


def test_too_few_pooled_keys():
    q, k, v = qkv("cpu", torch.float32, 40, 1, size=16)
    with pytest.raises(ValueError, match="each of the 2 complete blocks"):
        nsa.compress(q, k, v, block_size=16)


@pytest.mark.parametrize("part", [lambda q, k: nsa.compress(q, k, k), nsa.topk])
def test_decoding_with_the_parts_needs_the_keys_length(part):
    q, k, _ = qkv("cpu", torch.float32, 1, 130, size=16)
    with pytest.raises(ValueError, match="pass tokens"):
        part(q, nsa.pool(k))


def test_compression_names_the_callers_tensors():
    q, k, v = qkv("cpu", torch.float32, 130, size=16)
    g = torch.ones(1, 130, 2)
    with pytest.raises(TypeError, match="q must be float16, bfloat16 or float32"):
        thinops.parallel_nsa(q.double(), k.double(), v.double(), g)
    with pytest.raises(ValueError, match=r"got .* and \(1, 100, 1, 16\)"):
        thinops.parallel_nsa(q, k, v[:, :100], g)


def test_pooled_tensors_must_match_the_call():
    q, k, v = qkv("cpu", torch.float32, 130, size=16)
    step = partial(thinops.parallel_nsa, q, k, v, torch.ones(1, 130, 2))
    keys, values = nsa.pool(k), nsa.pool(v)
    assert torch.equal(step(pooled=(keys[:, :2], values[:, :2])), step())
    with pytest.raises(ValueError, match=r"pooled\[0\] must have shape \(1, 3, 1, 16\)"):
        step(pooled=(nsa.pool(k, block_size=16), nsa.pool(v, block_size=16)))
    with pytest.raises(ValueError, match=r"pooled\[0\] must have shape \(1, 4, 1, 16\)"):
        step(pooled=(keys, values), cu_seqlens=torch.tensor([0, 20, 130]))
    with pytest.raises(ValueError, match=r"pooled\[1\] must have shape"):
        step(pooled=(keys, values[..., :8]))
    with pytest.raises(TypeError, match=r"pooled\[1\] must have the dtype"):
        step(pooled=(keys, values.half()))
