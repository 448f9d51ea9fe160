"""Bad input gets a clear error, from the public function and from the binding under it."""

import pytest
import torch

import thinops
from tests.attention.helpers import HEAD_SIZES, offsets, paged, qkv, results
from thinops._extension import C
from thinops.blocksparse import Layout
from thinops.ops.attention import pooled_attention

F16, I32 = torch.float16, torch.int32


def zeros(*shape, dtype=F16):
    return torch.zeros(shape, dtype=dtype)


CU = torch.tensor([0, 8], dtype=I32)
LENGTH = torch.tensor([8], dtype=I32)
PAGED = {"k": zeros(3, 16, 2, 16), "v": zeros(3, 16, 2, 16), "key_lengths": LENGTH}
PAGED["page_table"] = zeros(1, 2, dtype=I32)
NAN, INF = float("nan"), float("inf")

# Changes to a good call with q [1, 8, 4, 16], and k and v [1, 8, 2, 16].
BAD_CALLS = [
    ({"q": None}, TypeError, "q must be a tensor"),
    ({"q": zeros(8, 4, 16)}, ValueError, r"q must have shape \[B, TQ, HQ, K\]"),
    ({"v": zeros(1, 8, 2, 16, 1)}, ValueError, r"v must have shape \[B, TK, H, V\]"),
    ({"q": zeros(1, 8, 4, 16, dtype=torch.float64)}, TypeError, "q has dtype torch.float64"),
    ({"q": zeros(1, 8, 4, 16, dtype=I32)}, TypeError, "q must be float16, bfloat16 or float32"),
    ({"k": zeros(1, 8, 2, 16, dtype=torch.float32)}, TypeError, "k must have the dtype of q"),
    ({"v": zeros(1, 8, 2, 16, dtype=torch.bfloat16)}, TypeError, "v must have the dtype of q"),
    ({"k": zeros(2, 8, 2, 16)}, ValueError, r"k must have shape .* got \(2, 8, 2, 16\)"),
    ({"k": zeros(1, 8, 2, 8)}, ValueError, "k must have shape"),
    ({"v": zeros(1, 7, 2, 16)}, ValueError, "v must have shape"),
    ({"v": zeros(1, 8, 4, 16)}, ValueError, "v must have shape"),
    ({"q": zeros(1, 8, 3, 16)}, ValueError, "multiple of the heads of k, got 3 and 2"),
    ({"k": zeros(1, 8, 0, 16), "v": zeros(1, 8, 0, 16)}, ValueError, "multiple of the heads"),
    ({"v": zeros(1, 8, 2, 1025)}, ValueError, "head size of v must be from 1 to 1024"),
    ({"q": zeros(1, 8, 4, 0), "k": zeros(1, 8, 2, 0)}, ValueError, "head size of q and k"),
    ({"window": 5}, TypeError, "window must be a pair"),
    ({"window": (1.5, 0)}, TypeError, "window must hold integers"),
    ({"window": (-1, 0)}, ValueError, "window must not be negative"),
    ({"mask": [[True]]}, TypeError, "mask must be a tensor"),
    ({"mask": zeros(8, 8).to_sparse()}, TypeError, "mask must be a dense tensor"),
    ({"mask": zeros(8, 8, dtype=torch.int64)}, TypeError, "mask must be .* or bool, got int64"),
    ({"mask": zeros(8, 7)}, ValueError, r"mask must .* \(1, 4, 8, 8\), got \(8, 7\)"),
    ({"mask": zeros(1, 2, 8, 8)}, ValueError, "mask must have shape"),
    ({"mask": zeros(1, 1, 1, 8, 8)}, ValueError, "mask must have at most 4 dimensions"),
    ({"layout": torch.ones(1, 1)}, TypeError, "layout must be a thinops.blocksparse.Layout"),
    ({"layout": Layout(torch.ones(2, 1), 16)}, ValueError, "layout must have shape"),
    ({"layout": Layout(torch.ones(2, 1, 1), 16)}, ValueError, r"\(4, 1, 1\), got \(2, 1, 1\)"),
    ({"scale": NAN}, ValueError, "scale must be finite"),
    ({"scale": 1e39}, ValueError, "scale must be finite"),
    ({"scale": "1"}, TypeError, "scale must be a number"),
    ({"scale": torch.ones((), requires_grad=True)}, NotImplementedError, "scale gets no gradient"),
    ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ({"softcap": INF}, ValueError, "softcap must be positive and finite"),
    ({"dropout_p": 1.0}, ValueError, "dropout_p must be"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p must be"),
    ({"dropout_p": NAN}, ValueError, "dropout_p must be"),
    ({"alibi_slopes": zeros(4)}, TypeError, "alibi_slopes must be float32"),
    ({"alibi_slopes": torch.zeros(2)}, ValueError, "alibi_slopes must have shape"),
    ({"alibi_slopes": torch.zeros(1, 1, 4)}, ValueError, "alibi_slopes must have shape"),
    ({"alibi_slopes": torch.zeros(4, requires_grad=True)}, NotImplementedError, "alibi_slopes"),
    ({"cu_seqlens": [0, 8]}, TypeError, "cu_seqlens must be a tensor"),
    ({"cu_seqlens": (CU, CU, CU)}, ValueError, "a tensor or a pair"),
    ({"cu_seqlens": CU.float()}, TypeError, "cu_seqlens must be int32 or int64"),
    ({"cu_seqlens": CU[None]}, ValueError, "cu_seqlens must have shape"),
    ({"cu_seqlens": CU[:0]}, ValueError, "at least one offset"),
    ({"cu_seqlens": (CU, CU[:1])}, ValueError, "cu_seqlens of the keys must have shape"),
    ({"cu_seqlens": CU, "layout": Layout(torch.ones(1, 1), 16)}, NotImplementedError, "a layout"),
    ({"sinks": [0.0] * 4}, TypeError, "sinks must be a tensor"),
    ({"sinks": zeros(4, dtype=I32)}, TypeError, "sinks must be float16, bfloat16 or float32"),
    ({"sinks": zeros(2)}, ValueError, r"sinks must have shape \[HQ\] = \(4\), got \(2\)"),
    ({"key_lengths": 8}, TypeError, "key_lengths must be a tensor"),
    ({"key_lengths": LENGTH.float()}, TypeError, "key_lengths must be int32 or int64"),
    ({"key_lengths": CU}, ValueError, r"key_lengths must have shape \[sequences\] = \(1\)"),
    (PAGED | {"page_table": [[0]]}, TypeError, "page_table must be a tensor"),
    (PAGED | {"key_lengths": None}, ValueError, "page_table needs key_lengths"),
    (PAGED | {"page_table": zeros(1, 2)}, TypeError, "page_table must be int32 or int64"),
    (PAGED | {"page_table": zeros(2, 2, dtype=I32)}, ValueError, "page_table must have shape"),
    (PAGED | {"page_table": LENGTH[None].expand(1, 2**26)}, ValueError, "pages a sequence"),
    (PAGED | {"v": zeros(2, 16, 2, 16)}, ValueError, r"v must have shape \[N, page, H, V\]"),
    (PAGED | dict.fromkeys("kv", zeros(3, 24, 2, 16)), ValueError, "multiple of 16, got 24"),
    (PAGED | dict.fromkeys("kv", zeros(3, 0, 2, 16)), ValueError, "multiple of 16, got 0"),
    (PAGED | {"mask": zeros(8, 16)}, ValueError, r"\(1, 4, 8, 32\), got \(8, 16\)"),
]


def moved(x, device):
    if isinstance(x, tuple):
        return tuple(moved(y, device) for y in x)
    return x.to(device) if torch.is_tensor(x) else x


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_bad_arguments(device, changes, error, message):
    call = {"q": zeros(1, 8, 4, 16), "k": zeros(1, 8, 2, 16), "v": zeros(1, 8, 2, 16), **changes}
    with pytest.raises(error, match=message):
        thinops.attention(**{name: moved(x, device) for name, x in call.items()})


def test_too_many_keys(device):
    q, k, _ = qkv(device, F16, 1)
    k = k.expand(-1, 2**29 + 1, -1, -1)
    with pytest.raises(ValueError, match="the length of k must be from 0 to"):
        thinops.attention(q, k, k)


def test_offsets_need_a_batch_of_one(device):
    with pytest.raises(ValueError, match="needs a batch of 1, got 2"):
        thinops.attention(*qkv(device, F16, 8, batch=2), cu_seqlens=CU.to(device))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"mask": zeros(8, 8)},
        {"cu_seqlens": CU},
        {"alibi_slopes": torch.zeros(2)},
        {"sinks": torch.zeros(2)},
        {"key_lengths": LENGTH},
    ],
    ids=list,
)
def test_tensors_on_another_device(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be on the device of q"):
        thinops.attention(*qkv("cuda", F16, 8), **options)


BAD_OFFSETS = [
    ([5, 70, 140], "must start at 0"),
    ([-9, 70, 140], "must start at 0"),
    ([0, 130, 20], "must not fall"),
    ([0, 70, 2**40], "must stay within"),
]


@pytest.mark.parametrize(("values", "message"), BAD_OFFSETS)
def test_bad_offsets_raise_when_checked(device, value_checks, values, message):
    good, bad = offsets([70, 70], device), torch.tensor(values, device=device)
    for pair in ((bad, good), (good, bad)):
        with pytest.raises(ValueError, match=message):
            thinops.attention(*qkv(device, F16, 140), cu_seqlens=pair)


@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("values", [values for values, _ in BAD_OFFSETS], ids=str)
def test_unchecked_bad_offsets_stay_in_bounds(device, values):
    """The inputs lie among NaNs. Rows that bad offsets leave out may hold anything."""
    inputs = qkv(device, F16, 400)
    for x in inputs:
        x[:, :130], x[:, 270:] = NAN, NAN
    cu_seqlens = torch.tensor(values, device=device)
    for x in results(*(x[:, 130:270] for x in inputs), cu_seqlens=cu_seqlens):
        assert x[:, max(values[0], 0) : 130].isfinite().all()


@pytest.mark.parametrize("length", [-1, 41, 2**40])
def test_bad_lengths_raise_when_checked(device, value_checks, length):
    lengths = torch.tensor([40, length], device=device)
    q, k, v = qkv(device, F16, 8, 40, batch=2)
    message = rf"key_lengths\[1\] must be from 0 to 40, got {length}"
    with pytest.raises(ValueError, match=message):
        thinops.attention(q, k, v, key_lengths=lengths)
    pair = offsets([4, 4], device), offsets([50, 40], device)
    with pytest.raises(ValueError, match=message):
        thinops.attention(*qkv(device, F16, 8, 100), key_lengths=lengths, cu_seqlens=pair)


def test_bad_pages_raise_when_checked(device, value_checks):
    q, k, v = qkv(device, F16, 8, 48, batch=2)
    k, v, options = paged(k, v, [48, 17], 16)
    assert thinops.attention(q, k, v, **options).isfinite().all()
    for page in (-1, 8):
        options["page_table"][1, 1] = page
        with pytest.raises(ValueError, match=rf"page_table\[1, 1\] .* from 0 to 7, got {page}"):
            thinops.attention(q, k, v, **options)
    options["key_lengths"][0] = 49
    with pytest.raises(ValueError, match=r"key_lengths\[0\] must be from 0 to 48, got 49"):
        thinops.attention(q, k, v, **options)


@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_unchecked_bad_lengths_and_pages_stay_in_bounds(device, size):
    """The cache lies among NaNs."""
    q, k, v = qkv(device, F16, 3, 48, size=size, batch=7)
    for x in (k, v):
        x[:2], x[5:] = NAN, NAN
    inputs, lengths = (q[:3], k[2:5], v[2:5]), torch.tensor([-5, 200, 2**40], device=device)
    assert all(x.isfinite().all() for x in results(*inputs, key_lengths=lengths))
    table = torch.tensor([[0, 1], [-1, 3], [2**31 - 1, -(2**31)]], dtype=I32, device=device)
    assert thinops.attention(*inputs, key_lengths=lengths, page_table=table).isfinite().all()


def test_pages_have_no_backward(device):
    q, k, v = qkv(device, F16, 1, 16)
    k, v, options = paged(k, v, [9], 16)
    o = thinops.attention(q.requires_grad_(), k, v, **options)
    with pytest.raises(NotImplementedError, match="page_table has no backward"):
        o.sum().backward()


def test_bad_pooling(device):
    inputs, cu = qkv(device, F16, 8), CU.to(device)
    with pytest.raises(ValueError, match="pool must be from 1"):
        pooled_attention(*inputs, 0, 8)
    with pytest.raises(ValueError, match="tokens must be from 0"):
        pooled_attention(*inputs, 2, -1)
    with pytest.raises(ValueError, match="need cu_cmp"):
        pooled_attention(*inputs, 2, 16, cu_seqlens=cu)
    with pytest.raises(ValueError, match="cu_cmp must have shape"):
        pooled_attention(*inputs, 2, 16, cu_seqlens=cu, cu_cmp=cu[:1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"o": zeros(1, 7, 2, 16)}, "o must have shape"),
        ({"o": zeros(1, 8, 2, 16).float()}, "o must have the dtype"),
        ({"lse": zeros(1, 8, 2)}, "lse must be float32"),
        ({"lse": torch.zeros(1, 2, 8)}, "lse must have shape"),
        ({"dout": zeros(1, 8, 2, 8)}, "dout must have the shape"),
        ({"dlse": torch.zeros(1, 8, 1)}, "dlse must have the shape"),
        ({"dq": zeros(1, 8, 2, 32)[..., ::2]}, "dq must have contiguous rows"),
        ({"dk": zeros(1, 7, 2, 16)}, "dk must have the shape"),
        ({"dv": zeros(1, 8, 2, 16).float()}, "dv must have the dtype"),
        ({"dmask": torch.zeros(8, 8)}, "dmask needs an additive mask"),
        ({"mask": zeros(8, 8), "dmask": torch.zeros(1, 8)}, "dmask must have the shape"),
        ({"mask": zeros(8, 8), "dmask": zeros(8, 8, dtype=I32)}, "dmask must be float16"),
        ({"dsinks": zeros(2)}, "dsinks needs sinks"),
        ({"sinks": zeros(2), "dsinks": zeros(1)}, "dsinks must have shape"),
        ({"delta": torch.zeros(1, 7, 2)}, "delta must have the shape"),
        ({"dropout_p": 0.5}, "seed must be given"),
        ({"dropout_p": 0.5, "seed": zeros(0, dtype=torch.int64)}, "seed must have shape"),
        ({"pattern": zeros(1, 1, 1, dtype=torch.bool), "block": 0}, "block must be"),
        ({"cu_q": CU}, "both the queries and the keys"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_binding_checks_what_python_passes(changes, message):
    x = zeros(1, 8, 2, 16)
    call = {
        **dict.fromkeys(["q", "k", "v"], x),
        **{"block": 0, "left": -1, "right": -1, "scale": 1, "softcap": 0, "dropout_p": 0},
        **{"pool": 1, "tokens": 0, "o": x, "lse": torch.zeros(1, 8, 2), "dout": x},
        **{"deterministic": False, "accumulate": False, "pattern_keys": 0},
    }
    with pytest.raises((TypeError, ValueError), match=message):
        C.attention_bwd(**call | changes)
