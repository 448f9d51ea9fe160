"""Block-sparse products and softmax in fp16, on square matrices.

The ceiling of a product is cuBLAS on the same matrices made dense, so sparsity has paid wherever
that ratio is above 1. docs/blocksparse.md says how to get Triton's old kernels as a peer.
"""

import functools
import time
import warnings
from collections.abc import Callable
from random import Random
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Bench, Case, Ceiling, relative_error, with_backward
from thinops import blocksparse
from thinops.reference import blocksparse as reference

BLOCKS = (16, 32, 64, 128)
MODES = ("dsd", "dds", "sdd")
SIZES = (128, 256, 512, 1024, 2048, 3072, 4096, 6144)
DENSITIES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8)


def make_pattern(case: Case) -> Tensor:
    """Dense, tril, or the diagonal and a random share of the blocks."""
    side, kind = case["size"] // case["block"], case["layout"]
    ones = torch.ones(1, side, side, dtype=torch.bool)
    if isinstance(kind, str):
        return ones.tril() if kind == "tril" else ones
    return (torch.rand(1, side, side) < kind) | torch.eye(side, dtype=torch.bool)


def random(bench: Bench, *shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return torch.randn(shape, device=bench.device, dtype=dtype, requires_grad=True)


def lazily(make: Callable[[], Callable[..., Tensor]], *inputs: Tensor) -> Callable[[], Tensor]:
    op = functools.cache(make)
    return lambda: op()(*inputs)


def in_float32(function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], Tensor]:
    return lambda: function(*(x.float() for x in inputs))


def product(bench: Bench, case: Case, triton: ModuleType | None, *, backward: bool) -> None:
    pattern, block, mode, size = make_pattern(case), case["block"], case["mode"], case["size"]
    layout = blocksparse.Layout(pattern, block)
    shapes = {"s": (1, layout.nnz, block, block), "d": (1, 1, size, size)}
    dtype = case.get("dtype", torch.float16)
    grad, a, b = (random(bench, *shapes[letter], dtype=dtype) for letter in mode)
    left, right = (
        (blocksparse.densify_tensor(x, layout) if letter == "s" else x).detach()[0, 0]
        for x, letter in ((a, mode[1]), (b, mode[2]))
    )
    ours = lazily(lambda: blocksparse.matmul(layout, mode=mode), a, b)
    exact = in_float32(lambda a, b: reference.matmul(a, b, pattern, block, mode), a, b)
    theirs = triton and lazily(lambda: triton.matmul(pattern.long(), block, mode, a.device), a, b)
    peers = {"Triton": theirs}
    if bench.on_gpu and mode == "dsd" and size == 4096 and dtype == torch.float16:
        peers["torch BSR"] = lazily(lambda: left.to_sparse_bsr(block).__matmul__, right)
    flops = 2 * size * layout.nnz * block**2
    with torch.no_grad():
        forward = bench.compare(
            "forward",
            ours,
            check=lambda c: relative_error(c, exact()),
            tolerance=2e-3,
            peers=peers,
            ceiling=Ceiling("cuBLAS", lambda: left @ right) if bench.on_gpu else None,
            flops=flops,
        )
    if not backward:
        return
    both = bench.compare(
        "forward+backward",
        with_backward(ours, [a, b], grad),
        check=lambda got: relative_error(got, with_backward(exact, [a, b], grad.float())()),
        tolerance=2e-3,
        peers={"Triton": with_backward(theirs, [a, b], grad)},
        flops=3 * flops,
    )
    if forward and both and forward.ms and both.ms:
        bench.note(f"backward takes {both.ms / forward.ms - 1:.2f} forwards")


def softmax(bench: Bench, case: Case, triton: ModuleType | None) -> None:
    pattern, block = make_pattern(case), case["block"]
    causal = case["layout"] == "tril"
    a, grad = (random(bench, 1, int(pattern.sum()), block, block) for _ in range(2))

    def call_of(module: ModuleType) -> Callable[[], Tensor]:
        op = functools.cache(lambda: module.softmax(pattern.long(), block, a.device))
        return lambda: op()(a, is_causal=causal)

    ours, theirs = call_of(blocksparse), triton and call_of(triton)
    exact = in_float32(lambda a: reference.softmax(a, pattern, block, is_causal=causal), a)
    with torch.no_grad():
        bench.compare(
            "forward",
            ours,
            check=lambda y: relative_error(y, exact()),
            tolerance=2e-3,
            peers={"Triton": theirs},
            ceiling=Ceiling("copy", a.clone),
            moved_bytes=2 * a.nbytes,
        )
    bench.compare(
        "forward+backward",
        with_backward(ours, [a], grad),
        check=lambda got: relative_error(got, with_backward(exact, [a], grad.float())()),
        tolerance=2e-3,
        peers={"Triton": with_backward(theirs, [a], grad)},
        ceiling=Ceiling("2.5 copies", a.detach().clone, times=2.5),
        moved_bytes=5 * a.nbytes,
    )


def tf32_product(bench: Bench, case: Case) -> None:
    torch.set_float32_matmul_precision("high")
    try:
        product(bench, {**case, "dtype": torch.float32}, None, backward=False)
    finally:
        torch.set_float32_matmul_precision("highest")


def bigbird_softmax(bench: Bench, case: Case) -> None:
    """Short rows, and a few of full length. The peer normalises as many bytes in rows of 256."""
    block = case["block"]
    layout = blocksparse.layouts.bigbird(case["T"], block, heads=case["H"])
    a, op = random(bench, case["B"], layout.nnz, block, block).detach(), blocksparse.softmax(layout)
    bench.compare(
        "forward",
        lambda: op(a),
        check=lambda y: relative_error(
            y[-1:], reference.softmax(a[-1:].float(), layout.pattern, block)
        ),
        tolerance=2e-3,
        peers={"torch.softmax": lambda: a.view(-1, 256).softmax(-1)},
        ceiling=Ceiling("copy", a.clone),
    )


def planning(bench: Bench, case: Case) -> None:
    pattern = make_pattern(case)
    start = time.perf_counter()
    blocksparse.matmul(pattern, case["block"], "dsd", bench.device)
    milliseconds = 1000 * (time.perf_counter() - start)
    bench.note(f"planning both directions and copying them to the device: {milliseconds:.1f} ms")


def drawn(count: int, most_scores: int) -> list[Case]:
    """The steps of sparse attention, which find the cliffs that square matrices miss."""
    pick, cases = Random(0).choice, list[Case]()
    while len(cases) < count:
        case: dict[str, Any] = {"n": len(cases), "op": pick(["sdd", "softmax", "dsd"])}
        case |= {"layout": pick(["causal", "sliding_window", "bigbird", "fixed"])}
        case |= {"block": pick(BLOCKS), "B": pick([1, 2, 4, 16]), "H": pick([1, 4, 12, 16])}
        case |= {"T": pick([256, 512, 1024, 1536, 2048, 4096]), "D": pick([32, 64, 64, 80, 128])}
        case["dtype"] = pick([torch.float16, torch.bfloat16] * 2 + [torch.float32])
        if case["B"] * case["H"] * case["T"] ** 2 <= most_scores:
            cases.append(case)
    return cases


def ordinary(bench: Bench, case: Case) -> None:
    """The peer is the same step on dense tensors."""
    op, block = case["op"], case["block"]
    layout = getattr(blocksparse.layouts, case["layout"])(case["T"], block, heads=case["H"])
    rows, stored = (
        (case["B"], case["H"], case["T"], case["D"]),
        (case["B"], layout.nnz, block, block),
    )
    shapes = {"sdd": (rows, rows), "softmax": (stored,), "dsd": (stored, rows)}[op]
    inputs = [random(bench, *shape).detach().to(case["dtype"]) for shape in shapes]
    dense = list(inputs)
    if op != "sdd":
        hidden = -torch.inf if op == "softmax" else 0
        dense[0] = reference.densify(inputs[0], layout.pattern, block, hidden)
    ours: Callable[..., Tensor] = (
        blocksparse.softmax(layout)
        if op == "softmax"
        else blocksparse.matmul(layout, mode=op, trans_b=op == "sdd")
    )

    def plain(a: Tensor, *b: Tensor) -> Tensor:
        return a @ (b[0].mT if op == "sdd" else b[0]) if b else a.softmax(-1)

    def error(result: Tensor) -> float:
        exact = plain(*(x[-1:].float() for x in dense))
        exact = exact if op == "dsd" else reference.sparsify(exact, layout.pattern, block)
        return relative_error(result[-1:], exact)

    peers = {"dense torch": lambda: plain(*dense)}
    extra = {"density": layout.nnz / layout.pattern.numel()}
    bench.compare("forward", lambda: ours(*inputs), check=error, peers=peers, extra=extra)


def grid(
    layouts: tuple[object, ...], sizes: tuple[int, ...], modes: tuple[str, ...] = ()
) -> list[Case]:
    named = [{"mode": mode} for mode in modes] or [{}]
    return [
        {**mode, "layout": layout, "size": size, "block": block}
        for mode in named
        for layout in layouts
        for size in sizes
        for block in BLOCKS
    ]


def run(bench: Bench) -> None:
    warnings.filterwarnings("ignore", "Sparse BSR tensor support|bsr_dense_addmm uses")
    triton = bench.optional("triton_blocksparse")
    small = grid(("dense",), (256,), MODES)[::4]
    for case in bench.cases("sizes", gpu=grid(("dense",), SIZES, MODES), cpu=small):
        product(bench, case, triton, backward=case["size"] in (256, 4096))
    sparse, small = grid(("tril", 0.1), (4096,), MODES), grid(("tril",), (256,), MODES[:1])
    for case in bench.cases("layouts", gpu=sparse, cpu=small):
        product(bench, case, triton, backward=True)
    sweep, small = grid(DENSITIES, (4096,), MODES[:1]), grid((0.1, 0.5), (256,), MODES[:1])[::4]
    for case in bench.cases("density", gpu=sweep, cpu=small):
        product(bench, case, triton, backward=False)
    rows, small = grid(("dense", "tril"), (1024, 6144)), grid(("tril",), (256,))
    for case in bench.cases("softmax", gpu=rows, cpu=small):
        softmax(bench, case, triton)
    causal = grid(("tril",), (2048, 3072, 4096), MODES)[1::4]
    bench.run_cases("tf32", tf32_product, gpu=causal, cpu=grid(("tril",), (256,), MODES)[:1])
    birds: list[Case] = [{"B": b, "H": 12, "T": 4096, "block": n} for b in (1, 4) for n in (16, 64)]
    bench.run_cases("bigbird", bigbird_softmax, gpu=birds, cpu=[{**birds[0], "H": 1, "T": 256}])
    plans = [
        {"layout": kind, "size": 384 * b, "block": b} for kind in ("dense", 0.3) for b in BLOCKS
    ]
    for case in bench.cases("planning", gpu=plans, cpu=plans[:1]):
        planning(bench, case)
    bench.run_cases("ordinary", ordinary, gpu=drawn(48, 2**29), cpu=drawn(6, 2**18))
    bench.list_worst_first("ordinary")
