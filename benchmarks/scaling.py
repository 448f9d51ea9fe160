"""How the time and memory of a forward+backward grow from a usual length to ten times that.

Inputs are bf16. Each problem gives its forward, its inputs, and a check of the forward's result.
The checks look at the last rows, whose addresses are the largest.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import thinops
from benchmarks.harness import Bench, relative_error, with_backward
from benchmarks.report import OURS, Row
from thinops import blocksparse, nsa
from thinops.reference import attention as attention_reference
from thinops.reference import conv as conv_reference
from thinops.reference import loss as loss_reference
from thinops.reference import nsa as nsa_reference

Problem = tuple[Callable[[], Tensor], list[Tensor], Callable[[Tensor], float]]
CHECKED_ROWS = 8


def random(bench: Bench, *shapes: tuple[int, ...]) -> list[Tensor]:
    options = {"device": bench.device, "dtype": torch.bfloat16, "requires_grad": True}
    return [torch.randn(shape, **options) for shape in shapes]


def last(x: Tensor, rows: int = CHECKED_ROWS) -> Tensor:
    return x[:, -rows:].float()


def attention(bench: Bench, length: int, window: tuple[int, int] | None = None) -> Problem:
    heads, size = (32, 128) if bench.on_gpu else (4, 16)
    q, k, v = inputs = random(bench, (1, length, heads, size), *[(1, length, heads // 4, size)] * 2)
    options = {"causal": True, "window": window}

    def error(o: Tensor) -> float:
        exact = attention_reference.attention(last(q), k.float(), v.float(), **options)
        return relative_error(last(o), exact)

    return lambda: thinops.attention(*inputs, **options), inputs, error


def native_sparse(bench: Bench, length: int) -> Problem:
    heads, size = (2, 128) if bench.on_gpu else (1, 16)
    queries, keys = (1, length, 16 * heads), (1, length, heads, size)
    q, k, v, *gates = inputs = random(bench, (*queries, size), keys, keys, *[queries] * 3)

    def error(o: Tensor) -> float:
        # Rounding decides between blocks with nearly equal scores, so the reference takes ours.
        indices = nsa.topk(q, nsa.pool(k), length)[:, -CHECKED_ROWS:]
        exact = nsa_reference.parallel_nsa(
            last(q), k.float(), v.float(), *map(last, gates), block_indices=indices, window_size=512
        )
        return relative_error(last(o), exact)

    return lambda: thinops.parallel_nsa(*inputs, window_size=512), inputs, error


def banded(bench: Bench, length: int) -> Problem:
    """Attention to the eight latest blocks, from the three block-sparse operations."""
    heads, size, block = (16, 128, 64) if bench.on_gpu else (1, 16, 16)
    inputs = random(bench, *[(1, heads, length, size)] * 3)
    band = torch.ones(heads, length // block, length // block, dtype=torch.bool).tril().triu(-7)
    layout = blocksparse.Layout(band, block)
    scores = blocksparse.matmul(layout, mode="sdd", trans_b=True)
    softmax, mix = blocksparse.softmax(layout), blocksparse.matmul(layout, mode="dsd")

    def error(o: Tensor) -> float:
        q, k, v = (last(x.transpose(1, 2), 8 * block) for x in inputs)
        return relative_error(last(o.transpose(1, 2)), attention_reference.attention(last(q), k, v))

    return lambda: mix(softmax(scores(*inputs[:2]), scale=size**-0.5), inputs[2]), inputs, error


def convolution(bench: Bench, length: int) -> Problem:
    channels = 4096 if bench.on_gpu else 16
    x, weight = inputs = random(bench, (1, length, channels), (channels, 4))

    def error(y: Tensor) -> float:
        exact, _ = conv_reference.causal_conv1d(last(x, 16), weight.float(), activation="silu")
        return relative_error(last(y), last(exact))

    return lambda: thinops.causal_conv1d(x, weight, activation="silu")[0], inputs, error


def cross_entropy(bench: Bench, length: int) -> Problem:
    vocabulary = 128256 if bench.on_gpu else 64
    (logits,) = inputs = random(bench, (1, length, vocabulary))
    target = torch.randint(vocabulary, (1, length), device=bench.device)

    def error(losses: Tensor) -> float:
        exact = loss_reference.cross_entropy(last(logits), last(target).long(), reduction="none")
        return relative_error(last(losses), exact)

    return lambda: thinops.cross_entropy(logits, target, reduction="none"), inputs, error


def linear_loss(bench: Bench, length: int) -> Problem:
    vocabulary, hidden = (128256, 2048) if bench.on_gpu else (64, 16)
    x, weight = inputs = random(bench, (length, hidden), (vocabulary, hidden))
    weight.detach().mul_(hidden**-0.5)
    target = torch.randint(vocabulary, (length,), device=bench.device)

    def error(loss: Tensor) -> float:
        sums = [
            loss_reference.cross_entropy((rows @ weight.T).float(), classes, reduction="sum")
            for rows, classes in zip(x.split(2048), target.split(2048), strict=True)
        ]
        return relative_error(loss, sum(sums) / length)

    return lambda: thinops.linear_cross_entropy(x, target, weight), inputs, error


# Each problem, its usual length, and what the maths makes of ten times that.
PROBLEMS: dict[str, tuple[Callable[[Bench, int], Problem], int, str]] = {
    "attention": (attention, 8192, "100x the time, 10x the memory"),
    "window": (partial(attention, window=(511, 0)), 16384, "10x both"),
    "nsa": (native_sparse, 16384, "10x both, but 100x the time of compression and top-k"),
    "blocksparse": (banded, 8192, "10x both"),
    "conv": (convolution, 16384, "10x both"),
    "cross_entropy": (cross_entropy, 2048, "10x both"),
    "linear_loss": (linear_loss, 16384, "10x the time, and of the memory only x's gradient"),
}


def measure(bench: Bench, problem: Problem) -> Row | None:
    forward, inputs, error = problem
    call = with_backward(forward, inputs, torch.randn_like(forward()))
    check = torch.no_grad()(lambda results: error(results[0]))
    return bench.compare("forward+backward", call, check=check)


def run(bench: Bench) -> None:
    for name, (problem, usual, expected) in PROBLEMS.items():
        cases = bench.cases(
            name, gpu=[{"T": usual}, {"T": 10 * usual}], cpu=[{"T": 32}, {"T": 320}]
        )
        rows = [measure(bench, problem(bench, case["T"])) for case in cases]
        timings = [row.timings[OURS] for row in rows if row and row.ms]
        if bench.on_gpu and len(timings) == 2:
            small, large = timings
            bench.note(
                f"{name}: {large.ms / small.ms:.1f}x the time and "
                f"{large.peak_mib / small.peak_mib:.1f}x the memory. The maths: {expected}"
            )
