"""Cross entropy on logits against a copy, and the linear loss against its GEMMs alone."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import thinops
from benchmarks.harness import Bench, Case, Ceiling, describe_failure, relative_error, with_backward

Loss = Callable[[], Tensor]
Losses = dict[str, Loss | None]

REFERENCE_ROWS = 2048
IN_TURNS, TURNS = "time over ceiling, in turns", 3


@functools.cache
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


def eager_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target)


def eager_linear_loss(x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.cross_entropy(F.linear(x, weight, bias), target)


def expected_on_logits(logits: Tensor, target: Tensor) -> list[Tensor]:
    """The loss and the gradient of the first REFERENCE_ROWS rows, in fp32."""
    pieces = zip(logits.detach().split(REFERENCE_ROWS), target.split(REFERENCE_ROWS), strict=True)
    loss = sum(F.cross_entropy(z.float(), t, reduction="sum") for z, t in pieces)
    first = logits[:REFERENCE_ROWS].detach().float().requires_grad_()
    F.cross_entropy(first, target[:REFERENCE_ROWS], reduction="sum").backward()
    return [loss / len(target), first.grad / len(target)]


def on_logits(bench: Bench, case: Case) -> None:
    shape = case["N"], case["V"]
    logits = torch.randn(shape, dtype=torch.bfloat16, device=bench.device, requires_grad=True)
    target = torch.randint(shape[1], shape[:1], device=bench.device)
    expected = expected_on_logits(logits, target)
    fla = bench.optional("fla.modules.fused_cross_entropy")
    ours = functools.partial(thinops.cross_entropy, logits, target)
    peers: Losses = {
        "eager": lambda: eager_loss(logits, target),
        "torch.compile": (lambda: compiled(eager_loss)(logits, target)) if bench.on_gpu else None,
        "fla": fla and (lambda: fla.FusedCrossEntropyLoss()(logits, target)),
    }
    bench.compare(
        "forward",
        ours,
        check=lambda loss: relative_error(loss, expected[0]),
        peers=peers,
        ceiling=Ceiling("0.5 copies", logits.detach().clone, times=0.5),
        moved_bytes=logits.nbytes,
    )
    bench.compare(
        "forward+backward",
        with_backward(ours, [logits]),
        check=lambda got: relative_error([got[0], got[1][:REFERENCE_ROWS]], expected),
        peers={name: with_backward(peer, [logits]) for name, peer in peers.items()},
        ceiling=Ceiling("1.5 copies", logits.detach().clone, times=1.5),
        moved_bytes=3 * logits.nbytes,
    )


def expected_linear(target: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    """The loss and gradients from fp32 operands. TF32 holds their bf16 values exactly."""
    x, *head = floats = [t.detach().float().requires_grad_() for t in leaves]
    loss, count = x.new_zeros(()), (target >= 0).sum()
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        for start in range(0, len(x), REFERENCE_ROWS):
            run = slice(start, start + REFERENCE_ROWS)
            part = F.cross_entropy(F.linear(x[run], *head), target[run], reduction="sum") / count
            part.backward()
            loss += part.detach()
    finally:
        torch.set_float32_matmul_precision(precision)
    return [loss, *(t.grad for t in floats)]


def linear_peers(
    bench: Bench, x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None
) -> Losses:
    plain = bench.optional("fla.modules.fused_cross_entropy")
    fla = bench.optional("fla.modules.fused_linear_cross_entropy")
    liger = bench.optional("liger_kernel.ops.fused_linear_cross_entropy")
    cut = bench.optional("cut_cross_entropy")
    inputs = x, target, weight, bias
    peers: Losses = {"eager": lambda: eager_linear_loss(*inputs)}
    if bench.on_gpu:
        peers["torch.compile"] = lambda: compiled(eager_linear_loss)(*inputs)
    if plain and fla:
        fused = functools.partial(fla.fused_linear_cross_entropy_loss, *inputs)
        criterion = plain.FusedCrossEntropyLoss()
        peers["F.linear + fla"] = lambda: criterion(F.linear(x, weight, bias), target)
        peers["fla, fp32 dW"] = fused
        peers["fla, bf16 dW"] = lambda: fused(accumulate_grad_in_fp32=False)
    if liger:
        function = liger.LigerFusedLinearCrossEntropyFunction
        peers["Liger"] = lambda: function.apply(x, weight, target, bias)[0]
    if cut:  # 25.1 takes no bias, so it runs only in the case that has none
        extra = {} if bias is None else {"bias": bias}
        peers["cut-cross-entropy"] = lambda: cut.linear_cross_entropy(x, weight, target, **extra)
    return peers


def products(x: Tensor, weight: Tensor, count: int) -> Callable[[], None]:
    """The first `count` GEMMs of a training step, each over all rows."""
    # cuBLAS is six times slower on a number of classes that is no multiple of 8.
    x, weight = x.detach(), weight.detach()[: len(weight) // 8 * 8]

    def run() -> None:
        logits = x @ weight.T
        if count == 3:
            torch.mm(logits, weight), torch.mm(logits.T, x)

    return run


def ratio_in_turns(bench: Bench, call: Callable, ceiling: Callable) -> float:
    """A GPU slows down under sustained GEMMs, which favours whichever is timed first."""
    ceiling()
    marks = []
    for function in (call, *[ceiling, call] * TURNS):
        function()
        marks.append(
            torch.cuda.current_stream().record_event(torch.cuda.Event(True))
            if bench.on_gpu
            else time.perf_counter()
        )
    if bench.on_gpu:
        torch.cuda.synchronize()
    spans = [a.elapsed_time(b) if bench.on_gpu else b - a for a, b in itertools.pairwise(marks)]
    return statistics.median(spans[1::2]) / statistics.median(spans[::2])


def errors_of(bench: Bench, steps: dict[str, Callable | None], expected: list[Tensor]) -> dict:
    errors = {}
    for name, step in steps.items():
        if step is not None and bench.wants_peer(name):
            try:
                errors[f"error of {name}"] = relative_error(step()[1:], expected[1:])
            except Exception as error:
                print(f"{name}: {describe_failure(error)}; ", end="")
    return errors


def linear(bench: Bench, case: Case) -> None:
    rows, classes, width = case["N"], case["V"], case["H"]
    like = {"dtype": torch.bfloat16, "device": bench.device}
    x = torch.randn(rows, width, **like).requires_grad_()
    # Logits of deviation 1: much larger ones make every contender's gradient mostly rounding error.
    weight = torch.randn(classes, width, **like).mul_(width**-0.5).requires_grad_()
    bias = torch.randn(classes, **like).requires_grad_() if case["bias"] else None
    target = torch.randint(classes, (rows,), device=bench.device)
    skip = "ignored" in case
    if skip:
        target[torch.randperm(rows)[: int(rows * case["ignored"])]] = -100
    leaves = [t for t in (x, weight, bias) if t is not None]
    expected = expected_linear(target, leaves)

    every_row = functools.partial(thinops.linear_cross_entropy, x, target, weight, bias)
    ours = functools.partial(every_row, skip_ignored=skip)
    peers = linear_peers(bench, x, target, weight, bias)
    if skip:
        peers["thinops, not skipping"] = every_row
    counted = x[target >= 0]
    flops = 2 * len(counted) * classes * width
    step, three = with_backward(ours, leaves), products(counted, weight, 3)
    steps = {name: with_backward(peer, leaves) for name, peer in peers.items()}
    extra: dict[str, float] = {}

    def check_step(results: Sequence[Tensor]) -> float:
        extra[IN_TURNS] = ratio_in_turns(bench, step, three)
        extra.update(errors_of(bench, steps, expected))
        return relative_error(results, expected)

    ceiling = Ceiling("3 GEMMs", three)
    options = {"peers": steps, "ceiling": ceiling, "flops": 3 * flops, "extra": extra}
    bench.compare("forward+backward", step, check=check_step, **options)

    one = products(counted, weight, 1)
    extra.clear()

    def check_loss(loss: Tensor) -> float:
        extra[IN_TURNS] = ratio_in_turns(bench, ours, one)
        return relative_error(loss, expected[0])

    options = {"peers": peers, "ceiling": Ceiling("1 GEMM", one), "flops": flops, "extra": extra}
    with torch.no_grad():
        bench.compare("no_grad forward", ours, check=check_loss, **options)


def run(bench: Bench) -> None:
    sizes = [(8192, 120000), (512, 120000), (16384, 32000), (8192, 50257), (4096, 262144)]
    for case in bench.cases(
        "logits", gpu=[{"N": n, "V": v} for n, v in sizes], cpu=[{"N": 128, "V": 8000}]
    ):
        on_logits(bench, case)

    head = {"V": 120000, "H": 4096, "bias": True}
    heads = [{"N": rows} | head for rows in (512, 8192, 16384, 65536)]
    heads.append({"N": 8192} | head | {"bias": False})
    heads.append({"N": 16384} | head | {"ignored": 0.5})
    heads.append({"N": 32768, "V": 50257, "H": 1024, "bias": False})
    for case in bench.cases("linear", gpu=heads, cpu=[{"N": 64, "V": 1000, "H": 64, "bias": True}]):
        linear(bench, case)
