"""Native Sparse Attention: selection alone, all branches, packed documents and decoding."""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import thinops
from benchmarks.harness import Bench, Case, relative_error, with_backward
from benchmarks.timing import Call
from thinops import nsa
from thinops.reference import nsa as reference

BLOCK, SLOTS, CHECKED_ROWS, SAMPLED_ROWS = 64, 16, 128, 8
MODEL = {"B": 4, "H": 4, "HQ": 64, "K": 128, "V": 128}
SMALL = {"B": 1, "H": 1, "HQ": 4, "K": 32, "V": 32, "T": 256}
LONGEST_DENSE = 65536


def lengths(*tokens: int, **changes: Any) -> list[Case]:
    return [{"T": t} | MODEL | ({"B": 1} if t >= 65536 else {}) | changes for t in tokens]


class Problem:
    """A case's inputs. `documents` holds the lengths of packed sequences."""

    def __init__(self, bench: Bench, case: Case, gates: int, documents: Any = None) -> None:
        def random(*shape: int) -> Tensor:
            dtype = case.get("dtype", torch.bfloat16)
            return torch.randn(case["B"], *shape, device=bench.device, dtype=dtype)

        tokens, rows = case["T"], case.get("TQ", case["T"])
        self.q, self.dout = random(rows, case["HQ"], case["K"]), random(rows, case["HQ"], case["V"])
        self.k, self.v = random(tokens, case["H"], case["K"]), random(tokens, case["H"], case["V"])
        self.gates = [random(rows, case["HQ"]).sigmoid() for _ in range(gates)]
        self.window, self.compression = case.get("window", 0), case.get("compression")
        self.block, self.slots = case.get("block", BLOCK), case.get("slots", SLOTS)
        self.options: Any = {"block_size": self.block, "window_size": self.window}
        if self.compression:
            self.options["compression"] = self.compression
        self.documents = documents or [tokens]
        self.cu_seqlens = documents and torch.tensor(
            [0, *accumulate(documents)], device=bench.device
        )
        if self.cu_seqlens is not None:
            self.cu_seqlens = self.cu_seqlens.int()

    def _highest(self, scores: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Each token's blocks by scores(positions, blocks), from its past and its own."""
        device = self.k.device
        positions = torch.cat([torch.arange(n, device=device) for n in self.documents])
        blocks = torch.arange(max(max(self.documents) // self.block + 1, self.slots), device=device)
        chosen = []
        for part in positions.split(4096):
            future = blocks > part[:, None, None] // self.block
            values, indices = scores(part, blocks).masked_fill_(future, -torch.inf).topk(self.slots)
            chosen.append(indices.masked_fill(values.isneginf(), -1))
        return torch.cat(chosen, 1)

    def _noise(self, rows: int, blocks: Tensor) -> Tensor:
        batch, _, heads, _ = self.k.shape
        return torch.randn(batch, rows, heads, len(blocks), device=blocks.device)

    def random_blocks(self) -> Tensor:
        return self._highest(lambda positions, blocks: self._noise(len(positions), blocks))

    def overlapping_blocks(self) -> Tensor:
        """Choices that overlap as a trained model's do.

        A block's score has a part for each 4096 tokens, one for each 19 and one for each token.
        Between positions 4K and 8K, runs of 4, 8, 16 and 32 tokens then touch about 21, 23, 26 and
        30 blocks, as they do under top-k in SmolLM2-135M-Instruct.
        """

        def scores(positions: Tensor, blocks: Tensor) -> Tensor:
            rows = len(positions)
            phrases = self._noise(rows // 19 + 1, blocks).repeat_interleave(19, 1)[:, :rows]
            drawn = self._noise(1, blocks) + 0.23 * phrases + 0.2 * self._noise(rows, blocks)
            forced = (blocks == 0) | (blocks >= positions[:, None, None] // self.block - 1)
            return drawn.masked_fill_(forced, torch.inf)

        return self._highest(scores)

    def best_blocks(self) -> Any:
        size, stride = self.compression or (self.block, None)
        options: Any = {"cu_seqlens": self.cu_seqlens}
        k = nsa.pool(self.k, block_size=size, stride=stride, **options)
        return nsa.topk(self.q, k, self.k.shape[1], compression=self.compression, **options)

    def call(self, function: Any, backward: bool, gated: bool = True) -> Call | None:
        inputs = [self.q, self.k, self.v, *(self.gates if gated else [])]
        if function is None or not backward:
            return function and functools.partial(function, *inputs)
        leaves = [x.detach().requires_grad_() for x in inputs]
        return with_backward(functools.partial(function, *leaves), leaves, self.dout)

    def error(self, results: Any, indices: Tensor) -> float:
        """Against the fp32 reference on the last rows and keys, which no earlier row sees."""
        group = self.q.shape[2] // self.k.shape[2]
        rows = min(CHECKED_ROWS, self.documents[-1])

        def tail(x: Tensor, tokens: int = rows) -> Tensor:
            return x[-1:, -tokens:, -group if x.shape[2] == self.q.shape[2] else -1 :]

        keys = [tail(x, self.documents[-1]) for x in (self.k, self.v)]
        leaves = [x.float().requires_grad_() for x in (tail(self.q), *keys, *map(tail, self.gates))]
        o = reference.parallel_nsa(*leaves, block_indices=tail(indices), **self.options)
        if isinstance(results, Tensor):
            return relative_error(tail(results), o)
        expected = (o, *torch.autograd.grad(o, leaves, tail(self.dout).float()))
        return relative_error([tail(x) for x in results], [x[:, -rows:] for x in expected])

    def sampled_error(self, results: Any, indices: Tensor) -> float:
        """Of o and dq against float64, in two heads of a few rows from all over the sequence."""
        k, v = (x[:1, :, :1].double() for x in (self.k, self.v))
        means = [x.unflatten(1, (-1, self.block)).mean(2) for x in (k, v)]
        errors = []
        for t in torch.randint(k.shape[1], (SAMPLED_ROWS,)).tolist():
            row = slice(1), slice(t, t + 1), slice(2)
            q, *gates = (x[row].double().requires_grad_() for x in (self.q, *self.gates))
            o = reference.parallel_nsa(
                q, k[:, : t + 1], v[:, : t + 1], *gates, block_indices=indices[row][:, :, :1],
                pooled=[x[:, : t // self.block + 1] for x in means], **self.options,
            )  # fmt: skip
            expected = o, *torch.autograd.grad(o, q, self.dout[row].double())
            errors.append(relative_error([x[row] for x in results[:2]], expected))
        return max(errors)


def dense_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        o = scaled_dot_product_attention(*heads_first, is_causal=q.shape[1] > 1, enable_gqa=True)  # type: ignore[misc]
    return o.transpose(1, 2)


def dense_peer(bench: Bench, problem: Problem) -> tuple[str, Callable[..., Tensor] | None]:
    if problem.cu_seqlens is not None or problem.q.dtype == torch.float32 or not bench.on_gpu:
        dense = functools.partial(thinops.attention, causal=True, cu_seqlens=problem.cu_seqlens)
        return "dense thinops", dense
    return "dense cuDNN", dense_cudnn if problem.k.shape[1] <= LONGEST_DENSE else None


def compare(bench: Bench, problem: Problem, indices: Tensor | None, fla: Any) -> None:
    """Without `indices`, top-k is part of the call."""
    options = problem.options | {"block_indices": indices, "cu_seqlens": problem.cu_seqlens}
    used = problem.best_blocks() if indices is None else indices
    fla_can = fla and problem.q.shape[2] // problem.k.shape[2] % 16 == 0 and not problem.compression
    theirs = functools.partial(fla.parallel_nsa, **options) if fla_can else None
    dense_name, dense = dense_peer(bench, problem)
    for label, backward in (("forward", False), ("forward+backward", True)):
        bench.compare(
            label,
            problem.call(functools.partial(thinops.parallel_nsa, **options), backward),
            check=lambda results: problem.error(results, used),
            peers={
                "fla": problem.call(theirs, backward),
                dense_name: problem.call(dense, backward, gated=False),
            },
        )


def compare_selection(
    bench: Bench, problem: Problem, fla: Any, choose: Any = Problem.random_blocks
) -> None:
    compare(bench, problem, choose(problem), fla)


def compare_deterministic(bench: Bench, problem: Problem) -> None:
    indices = problem.best_blocks()
    usual = problem.call(functools.partial(thinops.parallel_nsa, block_indices=indices), True)

    def repeatable() -> Any:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        try:
            return usual and usual()
        finally:
            torch.use_deterministic_algorithms(False)
            torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]

    check = functools.partial(problem.error, indices=indices)
    bench.compare("forward+backward", repeatable, check=check, peers={"usual thinops": usual})


def measure_longest(bench: Bench, problem: Problem) -> None:
    call = problem.call(functools.partial(thinops.parallel_nsa, **problem.options), True)
    check = functools.partial(problem.sampled_error, indices=problem.best_blocks())
    bench.compare("forward+backward", call, check=check)


def compare_decoding(bench: Bench, problem: Problem) -> None:
    pooled = nsa.pool(problem.k), nsa.pool(problem.v)
    step = functools.partial(thinops.parallel_nsa, window_size=problem.window, pooled=pooled)
    dense_name, dense = dense_peer(bench, problem)
    bench.compare(
        "forward",
        problem.call(step, False),
        check=lambda o: problem.error(o, problem.best_blocks()),
        peers={dense_name: problem.call(dense, False, gated=False)},
    )


def draw_documents(case: Case) -> list[int]:
    documents: list[int] = []
    while (left := case["T"] - sum(documents)) > case["longest"]:
        most = min(case["longest"], left - case["shortest"])
        documents.append(int(torch.randint(case["shortest"], most + 1, ())))
    return [*documents, left]


def run(bench: Bench) -> None:
    fla = bench.optional("fla.ops.nsa")
    sweep = lengths(*(128 << i for i in range(10)), 163840)
    for case in bench.cases("random", gpu=sweep, cpu=[SMALL]):
        compare_selection(bench, Problem(bench, case, 0), fla)
    for case in bench.cases("top-k's", gpu=lengths(4096, 16384, 65536), cpu=[SMALL]):
        compare_selection(bench, Problem(bench, case, 0), fla, Problem.best_blocks)
    models = lengths(8192, 65536) + lengths(8192, 65536, HQ=32, H=8)
    for case in bench.cases("overlapping", gpu=models, cpu=[SMALL]):
        compare_selection(bench, Problem(bench, case, 0), fla, Problem.overlapping_blocks)

    shapes = (
        lengths(16384, K=192) + lengths(16384, 32768, HQ=32, H=8) + lengths(16384, 32768, HQ=32)
    )
    for case in bench.cases("heads", gpu=shapes, cpu=[SMALL | {"K": 48}]):
        compare_selection(bench, Problem(bench, case, 0), fla)

    dense = lengths(16384, B=1, HQ=16, H=16) + lengths(16384, B=1, HQ=32, H=16)
    dense += lengths(16384, B=1, block=16, slots=64) + lengths(4096, B=1, dtype=torch.float32)
    for case in bench.cases("near-dense", gpu=dense, cpu=[SMALL | {"block": 16, "slots": 4}]):
        compare_selection(bench, Problem(bench, case, 0), fla)
    for case in bench.cases("deterministic", gpu=lengths(16384), cpu=[SMALL]):
        compare_deterministic(bench, Problem(bench, case, 0))

    whole = lengths(16384, 163840) + lengths(16384, 131072, window=512)
    whole += lengths(16384, B=1, HQ=16, H=16, window=512)
    whole += lengths(65536, K=192, window=512, compression=(32, 16))
    for case in bench.cases("branches", gpu=whole, cpu=[SMALL | {"window": 64}]):
        compare(bench, Problem(bench, case, 3 if "window" in case else 2), None, fla)
    longest = lengths(2**20, HQ=32, H=2, window=512)
    for case in bench.cases("million", gpu=longest, cpu=[SMALL | {"window": 64}]):
        measure_longest(bench, Problem(bench, case, 3))

    documents = {"shortest": 1024, "longest": 4096}
    packed = lengths(65536, **documents) + lengths(65536, HQ=32, H=8, **documents)
    for case in bench.cases("packed", gpu=packed, cpu=[SMALL | {"shortest": 128, "longest": 128}]):
        compare_selection(bench, Problem(bench, case, 0, draw_documents(case)), fla)
    short = lengths(65536, shortest=16, longest=256, window=512)
    tiny = SMALL | {"shortest": 128, "longest": 128, "window": 64}
    for case in bench.cases("short", gpu=short, cpu=[tiny]):
        compare(bench, Problem(bench, case, 3, draw_documents(case)), None, fla)

    steps = [case for b in (1, 32) for case in lengths(8192, 65536, B=b, TQ=1, window=512)]
    steps += lengths(131072, TQ=1, window=512)
    for case in bench.cases("decoding", gpu=steps, cpu=[SMALL | {"TQ": 1, "window": 64}]):
        compare_decoding(bench, Problem(bench, case, 3))
