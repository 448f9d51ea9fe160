"""Cross entropy on logits against a copy, and the output layer against its GEMMs alone."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import thinops
from benchmarks.conv import host_microseconds
from benchmarks.harness import Bench, Case, Ceiling, describe_failure, relative_error, with_backward
from thinops.reference import loss as reference

Loss = Callable[[], Tensor]
Losses = dict[str, Loss | None]

REFERENCE_ROWS = 2048
TURNS = 3


def compiled(function: Callable[..., Tensor], *inputs: Tensor | None) -> Loss:
    torch.compiler.reset()  # or the limit on recompiling would leave later cases in eager mode
    return functools.partial(torch.compile(function, dynamic=False), *inputs)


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
    quack = bench.optional("quack.cross_entropy")
    ours = functools.partial(thinops.cross_entropy, logits, target)
    peers: Losses = {
        "eager": lambda: eager_loss(logits, target),
        "torch.compile": compiled(eager_loss, logits, target) if bench.on_gpu else None,
        "fla": fla and (lambda: fla.FusedCrossEntropyLoss()(logits, target)),
        "quack": quack and (lambda: quack.cross_entropy(logits, target)),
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


@contextlib.contextmanager
def tf32() -> Iterator[None]:
    """TF32 holds bf16 operands exactly."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def expected_sum(part: Callable[..., Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
    """The sum of `part(run of rows, *leaves)` over the rows, and its gradients, in fp32."""
    floats = [t.detach().float().requires_grad_() for t in leaves]
    total = floats[0].new_zeros(())
    with tf32():
        for start in range(0, len(floats[0]), REFERENCE_ROWS):
            value = part(slice(start, start + REFERENCE_ROWS), *floats)
            value.backward()
            total += value.detach()
    return [total, *(t.grad for t in floats)]


def expected_linear(target: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    def part(run: slice, x: Tensor, *head: Tensor) -> Tensor:
        logits = F.linear(x[run], *head)
        return F.cross_entropy(logits, target[run], reduction="sum") / (target >= 0).sum()

    return expected_sum(part, leaves)


def random_layer(bench: Bench, case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """x, target and weight. Logits much larger than these make gradients mostly rounding error."""
    like = {"dtype": case.get("dtype", torch.bfloat16), "device": bench.device}
    x = torch.randn(case["N"], case["H"], **like).requires_grad_()
    weight = torch.randn(case["V"], case["H"], **like).mul_(case["H"] ** -0.5).requires_grad_()
    return x, torch.randint(case["V"], (case["N"],), device=bench.device), weight


def linear_peers(
    bench: Bench, x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None
) -> Losses:
    plain = bench.optional("fla.modules.fused_cross_entropy")
    fla = bench.optional("fla.modules.fused_linear_cross_entropy")
    liger = bench.optional("liger_kernel.ops.fused_linear_cross_entropy")
    cut = bench.optional("cut_cross_entropy")
    quack = bench.optional("quack.linear_cross_entropy")
    inputs = x, target, weight, bias
    peers: Losses = {"eager": lambda: eager_linear_loss(*inputs)}
    if bench.on_gpu:
        peers["torch.compile"] = compiled(eager_linear_loss, *inputs)
    if plain and fla:
        fused = functools.partial(fla.fused_linear_cross_entropy_loss, *inputs)
        criterion = plain.FusedCrossEntropyLoss()
        peers["F.linear + fla"] = lambda: criterion(F.linear(x, weight, bias), target)
        peers["fla, fp32 dW"] = fused
        peers["fla, bf16 dW"] = lambda: fused(accumulate_grad_in_fp32=False)
    if liger:
        function = liger.LigerFusedLinearCrossEntropyFunction
        peers["Liger"] = lambda: function.apply(x, weight, target, bias)[0]
    if quack and bias is None:  # its chunk must not be as long as H
        peers["quack"] = lambda: quack.chunked_linear_cross_entropy(x, weight, target, 8192)
    if hasattr(F, "linear_cross_entropy") and bias is None:  # it takes chunks only given options
        options = torch.nn.LinearCrossEntropyOptions()
        peers["torch's own"] = lambda: F.linear_cross_entropy(x, weight, target, options=options)
    if cut:  # 25.1 takes no bias, so it runs only in the case that has none
        extra = {} if bias is None else {"bias": bias}
        peers["cut-cross-entropy"] = lambda: cut.linear_cross_entropy(x, weight, target, **extra)
    return peers


def products(x: Tensor, weight: Tensor, count: int) -> Callable[[], None]:
    """GEMMs over all rows: the logits once or twice and, from three on, both gradients."""
    # cuBLAS is six times slower on a number of classes that is no multiple of 8.
    x, weight = x.detach(), weight.detach()[: len(weight) // 8 * 8]

    def run() -> None:
        for _ in range(2 - count % 2):
            logits = x @ weight.T
        if count >= 3:
            torch.mm(logits, weight), torch.mm(logits.T, x)

    return run


def ratio_in_turns(bench: Bench, call: Callable, other: Callable) -> float:
    """A GPU slows down under sustained GEMMs, which favours whichever is timed first."""
    other()
    marks = []
    for function in (call, *[other, call] * TURNS):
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


def compare_passes(
    bench: Bench,
    ours: Loss,
    peers: Losses,
    leaves: Sequence[Tensor],
    expected: list[Tensor],
    counts: tuple[int, int],
    rows: Tensor | None = None,
) -> None:
    """With gradients and without, beside `counts` GEMMs of `rows` or of all x."""
    x, weight = leaves[0] if rows is None else rows, leaves[1]
    steps = {name: with_backward(peer, leaves) for name, peer in peers.items()}

    def compare(label: str, call: Callable, others: dict, count: int) -> None:
        gemms, extra = products(x, weight, count), {}

        def check(results: Tensor | Sequence[Tensor]) -> float:
            extra["time over ceiling, in turns"] = ratio_in_turns(bench, call, gemms)
            if "quack" in others and bench.wants_peer("quack"):
                with contextlib.suppress(Exception):  # timing the peers reports a failure
                    extra["time over quack, in turns"] = ratio_in_turns(
                        bench, call, others["quack"]
                    )
            if isinstance(results, Tensor):
                return relative_error(results, expected[0])
            extra.update(errors_of(bench, steps, expected))
            return relative_error(results, expected)

        flops, ceiling = 2 * count * len(x) * weight.numel(), Ceiling(f"GEMM x {count}", gemms)
        bench.compare(
            label, call, check=check, peers=others, ceiling=ceiling, flops=flops, extra=extra
        )

    compare("forward+backward", with_backward(ours, leaves), steps, counts[0])
    with torch.no_grad():
        compare("no_grad forward", ours, peers, counts[1])


def linear(bench: Bench, case: Case) -> None:
    x, target, weight = random_layer(bench, case)
    bias = torch.randn_like(weight[:, 0]).requires_grad_() if case.get("bias") else None
    skip = "ignored" in case
    if skip:
        target[torch.randperm(len(x))[: int(len(x) * case["ignored"])]] = -100
    leaves = [t for t in (x, weight, bias) if t is not None]
    budget = case["MiB"] << 20 if "MiB" in case else None
    every_row = functools.partial(
        thinops.linear_cross_entropy, x, target, weight, bias, memory_budget=budget
    )
    peers = linear_peers(bench, x, target, weight, bias)
    if skip:
        peers["thinops, not skipping"] = every_row
    ours = functools.partial(every_row, skip_ignored=skip)
    expected = expected_linear(target, leaves)
    compare_passes(bench, ours, peers, leaves, expected, (3, 1), x[target >= 0])


def log_probs(bench: Bench, case: Case) -> None:
    """A policy gradient with an entropy bonus."""
    x, target, weight = random_layer(bench, case)
    advantage = torch.rand(len(x), device=bench.device)
    liger = bench.optional("liger_kernel.ops.fused_linear_scaled_cross_entropy")

    def objective(
        log_probs: Tensor, entropy: Tensor, *_: Tensor, run: slice = slice(None)
    ) -> Tensor:
        return (advantage[run] * log_probs + 0.1 * entropy).sum()

    def part(run: slice, x: Tensor, weight: Tensor) -> Tensor:
        return objective(*reference.linear_log_probs(x[run], target[run], weight), run=run)

    def by_liger() -> Tensor:
        function = liger.LigerFusedLinearScaledCrossEntropyFunction
        loss, entropy = function.apply(x, weight, target, return_entropy=True)
        return objective(-loss, entropy)

    def ours() -> Tensor:
        return objective(*thinops.linear_log_probs(x, target, weight))

    peers = {"Liger": liger and by_liger}
    compare_passes(bench, ours, peers, (x, weight), expected_sum(part, (x, weight)), (4, 1))


def divergence(bench: Bench, case: Case) -> None:
    (x, _, weight), beta = random_layer(bench, case), case["beta"]
    x_teacher, _, weight_teacher = (t.detach() for t in random_layer(bench, case))
    fla = bench.optional("fla.modules.fused_kl_div") if beta == 0 else None
    liger = bench.optional("liger_kernel.ops.fused_linear_jsd")
    inputs = x, weight, x_teacher, weight_teacher

    def part(run: slice, x: Tensor, weight: Tensor) -> Tensor:
        teacher = x_teacher[run].float(), weight_teacher.float()
        return reference.linear_divergence(x[run], weight, *teacher, beta=beta, divisor=len(x))

    peers: Losses = {
        "fla": fla and (lambda: fla.fused_kl_div_loss(x, x_teacher, weight, weight_teacher)),
        "Liger": liger and (lambda: liger.LigerFusedLinearJSDFunction.apply(*inputs, None, beta)),
    }
    ours = functools.partial(thinops.linear_divergence, *inputs, beta=beta)
    compare_passes(bench, ours, peers, (x, weight), expected_sum(part, (x, weight)), (4, 2))


def call_overhead(bench: Bench, case: Case) -> None:
    x, target, weight = random_layer(bench, case)
    ours, eager = (
        host_microseconds(bench, with_backward(loss, (x, weight)), calls=50)
        for loss in (
            lambda: thinops.linear_cross_entropy(x, target, weight),
            lambda: eager_linear_loss(x, target, weight, None),
        )
    )
    bench.note(f"linear loss, forward+backward: {ours:.0f} us a call, and eager {eager:.0f}")


def run(bench: Bench) -> None:
    sizes = [(8192, 128256), (512, 120000), (16384, 32000), (8192, 50257), (4096, 262144)]
    for case in bench.cases(
        "logits", gpu=[{"N": n, "V": v} for n, v in sizes], cpu=[{"N": 128, "V": 8000}]
    ):
        on_logits(bench, case)

    wide, narrow = {"V": 128256, "H": 4096}, {"V": 151936, "H": 1024}
    biased = {"V": 120000, "H": 4096, "bias": True}
    heads = [
        {"N": 32768} | wide,
        {"N": 32768} | narrow,
        {"N": 32768, "V": 50257, "H": 1024},
        *({"N": rows} | biased for rows in (512, 8192, 16384, 65536)),
        {"N": 16384} | biased | {"ignored": 0.5},
        {"N": 512} | wide | {"dtype": torch.float16},
        {"N": 8192, "V": 128256, "H": 2048, "MiB": 128},
    ]
    tiny = {"N": 64, "V": 1000, "H": 64}
    for case in bench.cases("linear", gpu=heads, cpu=[tiny | {"bias": True}]):
        linear(bench, case)
    for case in bench.cases("host", gpu=[tiny], cpu=[tiny]):
        call_overhead(bench, case)

    policy = {"N": 16384, "V": 151936, "H": 4096}
    for case in bench.cases("log_probs", gpu=[policy], cpu=[tiny]):
        log_probs(bench, case)
    pairs = [policy | {"beta": beta} for beta in (0.0, 0.5)]
    for case in bench.cases("divergence", gpu=pairs, cpu=[tiny | {"beta": 0.5}]):
        divergence(bench, case)
