"""Every family against float64, at real lengths and on data as models make it.

Each test draws problems from consecutive seeds until its share of --fuzz-seconds is spent. A
failure names its seed, which --fuzz-seed starts from. Without a GPU the problems are short.
"""

import math
import random
import time
from functools import partial
from itertools import count

import pytest
import torch

import thinops
from tests.accuracy import compare
from tests.attention.helpers import cancellation_noise
from tests.loss.helpers import budget_for, compare_linear, compare_plain
from thinops import blocksparse, nsa
from thinops.blocksparse import layouts
from thinops.reference import attention as attention_reference
from thinops.reference import blocksparse as sparse_reference
from thinops.reference import conv as conv_reference
from thinops.reference import nsa as nsa_reference


class Draw(random.Random):
    """The choices of one problem, which `notes` keeps for the report."""

    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, seed, device):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device, self.notes = device, {}
        self.dtype = self.pick("dtype", torch.bfloat16, torch.bfloat16, torch.half, torch.float32)
        on_gpu = device.type == "cuda"
        shortest, longest = (200, 10_000) if on_gpu else (50, 300)
        self.length = self.pick("length", int(shortest * (longest / shortest) ** self.random()))
        # The most scores or logits. The reference holds about ten float64 tensors of that size.
        self.room = min(torch.cuda.mem_get_info()[1] // 400, 2**27) if on_gpu else 2**19

    def pick(self, name, *choices):
        self.notes[name] = self.choice(choices)
        return self.notes[name]

    def normal(self, *shape):
        return torch.randn(shape, device=self.device)

    def outliers(self, width):
        """Factors that make about one channel in 30 much larger than the rest."""
        return torch.where(self.normal(width) > 1.8, 8.0, 1.0)

    def offsets(self, tokens):
        """None, or documents: a few, or thousands of a few tokens, some of them empty."""
        mean = self.pick("document length", None, None, 4, tokens // 4)
        if mean is None:
            return None
        cuts = sorted(self.randint(0, tokens) for _ in range(tokens // mean))
        return torch.tensor([0, *cuts, tokens], dtype=torch.int32, device=self.device)

    def qkv(self, rows, tokens, heads, group, size):
        """Also gives the gradients' factor in the accuracy rule."""
        q = self.normal(1, rows, heads * group, size)
        k, v = self.normal(2, 1, tokens, heads, size)
        kind = self.pick("data", "sinks", "offset", "outliers", "saturated", "local")
        direction = self.normal(size).sign() / size**0.25  # scores 1 against itself
        if kind == "sinks":
            sinks = [0, *self.sample(range(tokens), 2)]
            q += 3 * direction
            k[:, sinks] = self.pick("sink", 2, 4, 30) * direction
            v[:, sinks] /= 20
        elif kind == "offset":
            k += 8 * direction
            v += 1
        elif kind == "outliers":
            k, v = k * self.outliers(size), v * self.outliers(size)
        elif kind == "saturated":
            q *= self.pick("sharpness", 10, 40)
        else:  # each query resembles its own key
            q += k[:, tokens - rows :].repeat_interleave(group, 2)
        rounded_o = kind in ("sinks", "offset") and self.dtype != torch.float32
        return [x.to(self.dtype) for x in (q, k, v)], 5 if rounded_o else 3

    def shapes(self, query_heads):
        """TQ, TK and offsets. Where the scores would not fit, only the last queries remain."""
        tokens = self.length
        rows = min(tokens, self.room // (query_heads * tokens))
        rows = self.pick("rows", rows, rows, rows, self.randint(1, 8))
        return rows, tokens, self.offsets(tokens) if rows == tokens else None


def attention(draw):
    heads, group = draw.pick("heads, group", (1, 1), (2, 1), (1, 4), (2, 4))
    rows, tokens, offsets = draw.shapes(heads * group)
    inputs, factor = draw.qkv(rows, tokens, heads, group, draw.pick("size", 64, 128, 128, 96, 256))
    options = {
        "causal": draw.pick("causal", True, True, False),
        "window": draw.pick("window", None, None, (tokens // 7, 0)),
        "softcap": draw.pick("softcap", None, None, 30.0),
        "cu_seqlens": offsets,
    }
    functions = (partial(m.attention, **options) for m in (thinops, attention_reference))
    noise = cancellation_noise(inputs[0], inputs[2])
    compare(*functions, *inputs, noise=noise, gradient_factor=factor)


def native_sparse_attention(draw):
    heads, group = draw.pick("heads, group", (1, 16), (1, 8), (2, 4), (1, 1))
    rows, tokens, offsets = draw.shapes(heads * group)
    (q, k, v), factor = draw.qkv(rows, tokens, heads, group, draw.pick("size", 64, 128))
    block, slots = draw.pick("block, slots", (64, 16), (64, 16), (32, 8), (16, 4))
    options = {"block_size": block, "cu_seqlens": offsets}
    if draw.pick("choice", "top-k", "skewed") == "top-k":
        indices = nsa.topk(q, nsa.pool(k, **options), tokens, block_counts=slots, **options)
    else:  # a few blocks are in nearly every row, and most in hardly any
        popularity = 1 / torch.arange(1.0, max(tokens // block, slots) + 1, device=q.device) ** 1.5
        indices = popularity.expand(rows * heads, -1).multinomial(slots).view(1, rows, heads, -1)
    if draw.pick("branches", 1, 3) == 1:
        functions = (
            partial(m.select, block_indices=indices, **options) for m in (nsa, nsa_reference)
        )
        gates = []
    else:
        options |= {"block_indices": indices, "window_size": draw.pick("window", 32, 512)}
        functions = (partial(m.parallel_nsa, **options) for m in (thinops, nsa_reference))
        gates = (3 * draw.normal(3, *q.shape[:3])).sigmoid().to(q.dtype)
    compare(*functions, q, k, v, *gates, noise=cancellation_noise(q, v), gradient_factor=factor)


def convolution(draw):
    channels, width = draw.pick("channels", 200, 512, 1024), draw.pick("width", 2, 4, 4, 7)
    x = (draw.normal(1, draw.length, channels) + 1) * draw.outliers(channels)
    inputs = (t.to(draw.dtype) for t in (x, draw.normal(channels, width), draw.normal(channels)))
    offsets, ids = draw.offsets(draw.length), torch.zeros_like(x[..., 0], dtype=torch.int64)
    if offsets is not None:
        ids = torch.bucketize(
            torch.arange(draw.length, device=x.device), offsets.long(), right=True
        )[None]
    compare(
        lambda *args: thinops.causal_conv1d(*args, activation="silu", cu_seqlens=offsets)[0],
        lambda *args: conv_reference.causal_conv1d_by_ids(*args, ids, "silu"),
        *inputs,
    )


def loss(draw):
    """A confident model, which is wrong about one token in 16, after a prompt that is ignored."""
    classes = draw.pick(
        "classes", *[n for n in (1000, 8192, 32000, 50257, 128256) if n * 50 < draw.room]
    )
    rows, width = min(draw.length, draw.room // classes), 64
    weight = draw.normal(classes, width) / math.sqrt(width)
    predicted = (classes ** torch.rand(rows, device=draw.device)).long() - 1  # Zipf's law
    x = draw.pick("confidence", 10, 25, 60) * weight[predicted] + draw.normal(rows, width)
    target = predicted.clone()
    target[::16] = classes - 1
    target[1 : rows // 3] = -100
    x, weight, bias = (t.to(draw.dtype) for t in (x, weight, draw.normal(classes) - 20))
    options = {"reduction": draw.pick("reduction", "mean", "sum", "none")}
    options |= draw.pick("formula", {}, {}, {"label_smoothing": 0.1}, {"logit_softcapping": 30.0})
    if draw.dtype == torch.half and options["reduction"] == "sum":
        options["reduction"] = "mean"  # plain fp16 cannot hold the sum
    if draw.pick("linear", True, False):
        budget = draw.pick("budget", None, budget_for(rows // 3, weight))
        compare_linear((x, target, weight, bias), options, memory_budget=budget)
    else:
        compare_plain(torch.addmm(bias, x, weight.T), target, options)


def block_sparse(draw):
    block, size = draw.pick("block", 16, 32, 64, 128), draw.pick("size", 64, 128)
    length = -(-min(draw.length, math.isqrt(draw.room // 2)) // block) * block
    make = draw.pick("layout", layouts.bigbird, layouts.fixed, layouts.longformer)
    layout = make(length, block, causal=draw.pick("causal", True, False), heads=2)
    pattern = layout.pattern.to(draw.device)
    q, k, v = (x.transpose(1, 2) for x in draw.qkv(length, length, 2, 1, size)[0])
    sdd = blocksparse.matmul(layout, mode="sdd", trans_b=True)
    softmax, dsd = blocksparse.softmax(layout), blocksparse.matmul(layout, mode="dsd")
    product = partial(sparse_reference.matmul, pattern=pattern, block=block)
    (scores,) = compare(sdd, partial(product, mode="sdd", trans_b=True), q, k)
    exact = partial(sparse_reference.softmax, pattern=pattern, block=block, scale=size**-0.5)
    (weights,) = compare(partial(softmax, scale=size**-0.5), exact, scores)
    compare(dsd, partial(product, mode="dsd"), weights, v)


FAMILIES = [attention, native_sparse_attention, convolution, loss, block_sparse]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_model_like_data(path, device, family, request):
    seconds, first = (request.config.getoption(f"--fuzz-{name}") for name in ("seconds", "seed"))
    if device.type == "cpu" and torch.cuda.is_available():
        seconds = 0  # the time is for the GPU's two paths
    end = time.monotonic() + seconds / len(FAMILIES) / (2 if device.type == "cuda" else 1)
    failures = []
    for seed in count(first):
        draw = Draw(seed, device)
        try:
            family(draw)
        except AssertionError as error:
            failures.append(f"seed {seed}, {draw.notes}: {error}")
        if time.monotonic() >= end:
            break
    print(f"{seed + 1 - first} problems")
    assert not failures, "\n".join(
        [f"{len(failures)} of {seed + 1 - first} failed", *failures[:20]]
    )
