"""Attention steered by an indexer: training, the dense warm-up, packed documents and decoding."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import thinops
from benchmarks.harness import Bench, Case, relative_error
from benchmarks.nsa import dense_cudnn
from benchmarks.timing import Call
from thinops.reference import indexed as reference

BLOCK, SLOTS, CHECKED_ROWS = 128, 16, 32
MODEL = {"B": 1, "HQ": 64, "H": 4, "D": 128}
SMALL = {"T": 256, "B": 1, "HQ": 4, "H": 2, "D": 32}


class Problem:
    """A case's inputs, in bfloat16. The indexer's are quarters, so its choices are exact."""

    def __init__(self, bench: Bench, case: Case) -> None:
        def random(tokens: int, heads: int) -> Tensor:
            shape = case["B"], tokens, heads, case["D"]
            return torch.randn(shape, device=bench.device, dtype=torch.bfloat16)

        tokens, rows = case["T"], case.get("TQ", case["T"])
        indexer = ((4 * x).round() / 4 for x in (random(rows, case["H"]), random(tokens, 1)))
        keys = (random(tokens, case["H"]) for _ in "kv")
        self.inputs = [random(rows, case["HQ"]), *keys, *indexer]
        self.dout = random(rows, case["HQ"])
        self.document = case.get("document", tokens)
        self.options: Any = {"dense": case.get("dense", False), "loss": rows == tokens}
        offsets = torch.arange(0, tokens + 1, self.document, device=bench.device)
        self.cu_seqlens = offsets.int() if self.document < tokens else None

    def error(self, results: Any) -> float:
        """Against the fp32 reference on the last rows and keys, which no earlier row sees."""

        def tail(x: Tensor, tokens: int = CHECKED_ROWS) -> Tensor:
            return x[-1:, -tokens:]

        sizes = CHECKED_ROWS, self.document, self.document, CHECKED_ROWS, self.document
        leaves = [tail(*x).float().requires_grad_() for x in zip(self.inputs, sizes, strict=True)]
        o, loss = reference.indexed_attention(*leaves, **self.options)
        if len(results) == 2:
            return relative_error(tail(results[0]), o)
        assert loss is not None
        share = o.shape[1] / self.dout.shape[:2].numel()
        gradients = torch.autograd.grad((o, loss * share), leaves, (tail(self.dout).float(), None))  # type: ignore[arg-type]
        return relative_error([tail(x) for x in results], [tail(x) for x in (o, *gradients)])


def step(function: Callable[..., Any], inputs: list[Tensor], dout: Tensor | None) -> Call:
    """With `dout` it differentiates o and any loss, and gives (o, *gradients)."""
    if dout is None:
        return partial(function, *inputs)
    leaves = [x.detach().requires_grad_() for x in inputs]

    def call() -> tuple[Tensor, ...]:
        o, *loss = function(*leaves)
        seeds = [dout.view(o.shape), *map(torch.ones_like, loss)]
        return o.detach(), *torch.autograd.grad([o, *loss], leaves, seeds)

    return call


def flash_msa_step(msa: ModuleType, problem: Problem, dout: Tensor | None) -> Call:
    """It takes the heads before the tokens."""
    function = msa.flash_msa_warmup_func if problem.options["dense"] else msa.flash_msa_func
    q, k, v, *indexer = (x.transpose(1, 2).contiguous() for x in problem.inputs)
    numbers = SLOTS * BLOCK, q.shape[3] ** -0.5
    return step(lambda *inputs: function(*inputs, *numbers), [*indexer, q, k, v], dout)


def compare(bench: Bench, case: Case, msa: ModuleType | None) -> None:
    problem = Problem(bench, case)
    ours = partial(thinops.indexed_attention, cu_seqlens=problem.cu_seqlens, **problem.options)
    dense_name, dense = "dense cuDNN", dense_cudnn
    if problem.cu_seqlens is not None or not bench.on_gpu:
        dense_name = "dense thinops"
        dense = partial(thinops.attention, causal=True, cu_seqlens=problem.cu_seqlens)  # type: ignore[assignment]
    trains = problem.options["loss"]
    for label, dout in [("forward", None), ("forward+backward", problem.dout)][: 1 + trains]:
        peers = {dense_name: step(lambda *qkv: [dense(*qkv)], problem.inputs[:3], dout)}
        if msa and trains and problem.cu_seqlens is None:
            peers["flash-msa"] = flash_msa_step(msa, problem, dout)
        call = step(ours, problem.inputs, dout)
        bench.compare(label, call, check=problem.error, peers=peers, replay=True)


def run(bench: Bench) -> None:
    body = partial(compare, msa=bench.optional("flash_msa"))

    def cases(*lengths: int, **changes: Any) -> list[Case]:
        return [{"T": tokens} | MODEL | changes for tokens in lengths]

    sparse = cases(4096, 16384, 65536) + cases(16384, HQ=32, H=8)
    bench.run_cases("sparse", body, gpu=sparse, cpu=[SMALL])
    bench.run_cases("warm-up", body, gpu=cases(16384, dense=True), cpu=[SMALL | {"dense": True}])
    packed = cases(65536, document=16384)
    bench.run_cases("packed", body, gpu=packed, cpu=[SMALL | {"document": 128}])
    steps = cases(131072, TQ=1) + cases(32768, B=16, TQ=1)
    bench.run_cases("decoding", body, gpu=steps, cpu=[SMALL | {"TQ": 1}])
