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

BLOCK, SLOTS, CHECKED_ROWS = 64, 16, 128
MODEL = {"B": 4, "H": 4, "HQ": 64, "K": 128, "V": 128}
SMALL = {"B": 1, "H": 1, "HQ": 4, "K": 32, "V": 32, "T": 256}
LONGEST_DENSE = 65536


def lengths(*tokens: int, **changes: Any) -> list[Case]:
    return [{"T": t} | MODEL | ({"B": 1} if t >= 65536 else {}) | changes for t in tokens]


class Problem:
    """A case's inputs, in bfloat16. `documents` holds the lengths of packed sequences."""

    def __init__(self, bench: Bench, case: Case, gates: int, documents: Any = None) -> None:
        def random(*shape: int) -> Tensor:
            return torch.randn(case["B"], *shape, device=bench.device, dtype=torch.bfloat16)

        tokens, rows = case["T"], case.get("TQ", case["T"])
        self.q, self.dout = random(rows, case["HQ"], case["K"]), random(rows, case["HQ"], case["V"])
        self.k, self.v = random(tokens, case["H"], case["K"]), random(tokens, case["H"], case["V"])
        self.gates = [random(rows, case["HQ"]).sigmoid() for _ in range(gates)]
        self.window = case.get("window", 0)
        self.documents = documents or [tokens]
        self.cu_seqlens = documents and torch.tensor(
            [0, *accumulate(documents)], device=bench.device
        )
        if self.cu_seqlens is not None:
            self.cu_seqlens = self.cu_seqlens.int()

    def random_blocks(self) -> Tensor:
        """Distinct blocks from each token's past, its own included."""
        batch, _, heads, _ = self.k.shape
        positions = torch.cat([torch.arange(n, device=self.k.device) for n in self.documents])
        blocks = torch.arange(max(max(self.documents) // BLOCK + 1, SLOTS), device=self.k.device)
        chosen = []
        for part in positions.split(4096):
            draws = torch.rand(batch, len(part), heads, len(blocks), device=part.device)
            values, indices = draws.masked_fill_(blocks > part[:, None, None] // BLOCK, -1).topk(
                SLOTS
            )
            chosen.append(indices.masked_fill(values < 0, -1))
        return torch.cat(chosen, 1)

    def best_blocks(self) -> Any:
        options: Any = {"cu_seqlens": self.cu_seqlens}
        k, v = nsa.pool(self.k, **options), nsa.pool(self.v, **options)
        _, lse = nsa.compress(self.q, k, v, self.k.shape[1], return_lse=True, **options)
        return nsa.topk(self.q, k, self.k.shape[1], lse, **options)

    def call(self, function: Any, backward: bool, gated: bool = True) -> Call | None:
        inputs = [self.q, self.k, self.v, *(self.gates if gated else [])]
        if function is None or not backward:
            return function and functools.partial(function, *inputs)
        leaves = [x.detach().requires_grad_() for x in inputs]
        return with_backward(functools.partial(function, *leaves), leaves, self.dout)

    def error(self, results: Any, indices: Tensor) -> float:
        """Against the fp32 reference on the last rows and keys, which no earlier row sees."""
        group = self.q.shape[2] // self.k.shape[2]

        def tail(x: Tensor, tokens: int = CHECKED_ROWS) -> Tensor:
            return x[-1:, -tokens:, -group if x.shape[2] == self.q.shape[2] else -1 :]

        keys = [tail(x, self.documents[-1]) for x in (self.k, self.v)]
        leaves = [x.float().requires_grad_() for x in (tail(self.q), *keys, *map(tail, self.gates))]
        o = reference.parallel_nsa(*leaves, block_indices=tail(indices), window_size=self.window)
        if isinstance(results, Tensor):
            return relative_error(tail(results), o)
        expected = (o, *torch.autograd.grad(o, leaves, tail(self.dout).float()))
        return relative_error([tail(x) for x in results], [x[:, -CHECKED_ROWS:] for x in expected])


def dense_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        o = scaled_dot_product_attention(*heads_first, is_causal=q.shape[1] > 1, enable_gqa=True)  # type: ignore[misc]
    return o.transpose(1, 2)


def dense_peer(bench: Bench, problem: Problem) -> tuple[str, Callable[..., Tensor] | None]:
    if problem.cu_seqlens is not None or not bench.on_gpu:
        dense = functools.partial(thinops.attention, causal=True, cu_seqlens=problem.cu_seqlens)
        return "dense thinops", dense
    return "dense cuDNN", dense_cudnn if problem.k.shape[1] <= LONGEST_DENSE else None


def compare(bench: Bench, problem: Problem, indices: Tensor | None, fla: Any) -> None:
    """Without `indices`, top-k is part of the call."""
    options = {"block_indices": indices, "window_size": problem.window}
    options["cu_seqlens"] = problem.cu_seqlens
    used = problem.best_blocks() if indices is None else indices
    fla_can = fla and problem.q.shape[2] // problem.k.shape[2] % 16 == 0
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


def compare_selection(bench: Bench, problem: Problem, fla: Any, by_topk: bool = False) -> None:
    compare(bench, problem, problem.best_blocks() if by_topk else problem.random_blocks(), fla)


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
        compare_selection(bench, Problem(bench, case, 0), fla, by_topk=True)

    shapes = (
        lengths(16384, K=192) + lengths(16384, 32768, HQ=32, H=8) + lengths(16384, 32768, HQ=32)
    )
    for case in bench.cases("heads", gpu=shapes, cpu=[SMALL | {"K": 48}]):
        compare_selection(bench, Problem(bench, case, 0), fla)

    whole = lengths(16384, 163840) + lengths(16384, window=512)
    for case in bench.cases("branches", gpu=whole, cpu=[SMALL | {"window": 64}]):
        compare(bench, Problem(bench, case, 3 if "window" in case else 2), None, fla)

    documents = {"shortest": 1024, "longest": 4096}
    packed = lengths(65536, **documents) + lengths(65536, HQ=32, H=8, **documents)
    for case in bench.cases("packed", gpu=packed, cpu=[SMALL | {"shortest": 128, "longest": 128}]):
        compare_selection(bench, Problem(bench, case, 0, draw_documents(case)), fla)

    steps = [case for b in (1, 32) for case in lengths(8192, 65536, B=b, TQ=1, window=512)]
    steps += lengths(131072, TQ=1, window=512)
    for case in bench.cases("decoding", gpu=steps, cpu=[SMALL | {"TQ": 1, "window": 64}]):
        compare_decoding(bench, Problem(bench, case, 3))
