"""Causal convolution beside a copy, fla, causal-conv1d and F.conv1d.

x is bf16, the weight and bias are fp32, the activation is SiLU, and W is 4 unless a case names it.
"""

import random
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import thinops
from benchmarks.harness import Bench, Case, Ceiling, relative_error, with_backward
from thinops.compat.adapters.causal_conv1d_conv import causal_conv1d_fn
from thinops.compat.adapters.fla_conv import prepare_sequence_ids
from thinops.reference import conv as reference

# Channels are independent, so a few from across the width stand for all of them in the checks.
CHECKED_CHANNELS = 16


def random_filter(bench: Bench, channels: int, width: int) -> tuple[Tensor, Tensor]:
    weight = torch.randn(channels, width, device=bench.device)
    return weight.requires_grad_(), torch.randn_like(weight[:, 0]).requires_grad_()


def random_tokens(bench: Bench, *shape: int) -> Tensor:
    return torch.randn(shape, device=bench.device, dtype=torch.bfloat16)


def torch_conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x is [B, D, T]. It knows nothing of packed sequences."""
    filters, padding = weight.to(x.dtype)[:, None], weight.shape[1] - 1
    y = F.conv1d(x, filters, bias.to(x.dtype), padding=padding, groups=len(weight))
    return F.silu(y[..., : x.shape[2]])


def compare_passes(
    bench: Bench,
    inputs: tuple[Tensor, Tensor, Tensor],
    cu_seqlens: Tensor | None,
    ours: Callable[[], Tensor],
    peers: dict[str, Any],
) -> None:
    """x, and the result of every call, are [B, T, D] with any strides."""
    x, weight, bias = inputs
    dy = torch.randn_like(x)
    some = slice(None, None, max(len(bias) // CHECKED_CHANNELS, 1))

    def error(y: Tensor, *gradients: Tensor) -> float:
        leaves = [
            t.detach().float().requires_grad_() for t in (x[..., some], weight[some], bias[some])
        ]
        exact, _ = reference.causal_conv1d(*leaves, activation="silu", cu_seqlens=cu_seqlens)
        if not gradients:
            return relative_error(y[..., some], exact)
        dx, dweight, dbias = gradients
        return relative_error(
            (y[..., some], dx[..., some], dweight[some], dbias[some]),
            (exact, *torch.autograd.grad(exact, leaves, dy[..., some].float())),
        )

    copy = x.detach().clone
    bench.compare(
        "forward",
        ours,
        check=error,
        peers=peers,
        ceiling=Ceiling("copy", copy),
        moved_bytes=2 * x.nbytes,
    )
    bench.compare(
        "forward+backward",
        with_backward(ours, inputs, dy),
        check=lambda results: error(*results),
        peers={name: with_backward(call, inputs, dy) for name, call in peers.items()},
        ceiling=Ceiling("2.5 copies", copy, times=2.5),
        moved_bytes=5 * x.nbytes,
    )


def packed(bench: Bench, case: Case, fla: Any, dao: Any) -> None:
    length = case["T"]
    x = random_tokens(bench, 1, length, case["D"]).requires_grad_()
    weight, bias = random_filter(bench, case["D"], case.get("W", 4))
    cuts = torch.randperm(length - 1)[: 3 if length < 2048 else 15] + 1
    cu_seqlens = torch.cat([cuts, torch.tensor([0, length])]).sort().values.to(bench.device)
    ids = prepare_sequence_ids(cu_seqlens).int()[None]
    options: dict[str, Any] = {"activation": "silu", "cu_seqlens": cu_seqlens}
    compare_passes(
        bench,
        (x, weight, bias),
        cu_seqlens,
        lambda: thinops.causal_conv1d(x, weight, bias, **options)[0],
        {
            "fla": fla and (lambda: fla.causal_conv1d(x, weight, bias, **options)[0]),
            "causal-conv1d": dao
            and (lambda: dao.causal_conv1d_fn(x.mT, weight, bias, ids, activation="silu").mT),
            "F.conv1d": lambda: torch_conv1d(x.mT, weight, bias).mT,
        },
    )


def time_contiguous(bench: Bench, case: Case, dao: Any) -> None:
    x = random_tokens(bench, case["B"], case["D"], case["T"]).mT.requires_grad_()
    weight, bias = random_filter(bench, case["D"], case.get("W", 4))

    def ours() -> Tensor:
        if case.get("y") == "channel-last":
            return thinops.causal_conv1d(x, weight, bias, activation="silu")[0]
        return causal_conv1d_fn(x.mT, weight, bias, activation="silu").mT

    compare_passes(
        bench,
        (x, weight, bias),
        None,
        ours,
        {
            "causal-conv1d": dao
            and (lambda: dao.causal_conv1d_fn(x.mT, weight, bias, activation="silu").mT),
            "F.conv1d": lambda: torch_conv1d(x.mT, weight, bias).mT,
        },
    )


@torch.no_grad()
def short_documents(bench: Bench, case: Case) -> None:
    """Of 4 to 32 tokens, each with an initial and a final state."""
    x = random_tokens(bench, 1, case["T"], case["D"])
    weight, bias = random_filter(bench, case["D"], 4)
    cuts = torch.randint(4, 33, (case["T"] // 4,), device=bench.device).cumsum(0)
    cu_seqlens = F.pad(F.pad(cuts[cuts < case["T"]], (1, 0)), (0, 1), value=case["T"])
    states = random_tokens(bench, len(cu_seqlens) - 1, case["D"], 4)
    options: dict[str, Any] = {"cu_seqlens": cu_seqlens, "output_final_state": True}
    some = slice(CHECKED_CHANNELS)
    exact = reference.causal_conv1d(
        x[..., some].float(), weight[some], bias[some], activation="silu",
        initial_state=states[:, some].float(), **options,
    )  # fmt: skip
    bench.compare(
        "forward",
        lambda: thinops.causal_conv1d(
            x, weight, bias, activation="silu", initial_state=states, **options
        ),
        check=lambda results: relative_error((results[0][..., some], results[1][:, some]), exact),
        ceiling=Ceiling("copy", x.clone),
    )


@torch.no_grad()
def decoding(bench: Bench, case: Case, fla: Any, dao: Any) -> None:
    x = random_tokens(bench, case["N"], case["D"])
    state = random_tokens(bench, case["N"], case["D"], case.get("S", 4))
    weight, bias = random_filter(bench, case["D"], 4)
    exact = reference.causal_conv1d_update(
        x[:, None].float(), state.float(), weight, bias, activation="silu"
    )
    filters, offsets = weight.to(x.dtype)[:, None], bias.to(x.dtype)

    def plain() -> Tensor:
        taps = torch.cat([state[..., -3:], x[..., None]], -1)
        state.copy_(taps[..., -state.shape[2] :])
        return F.silu(F.conv1d(taps, filters, offsets, groups=len(weight)))

    bench.compare(
        "step",
        lambda: thinops.causal_conv1d_update(x, state, weight, bias, activation="silu"),
        check=lambda y: relative_error(y, exact[:, 0]),
        peers={
            "fla": fla and (lambda: fla.causal_conv1d_update(x, state, None, weight, bias, "silu")),
            "causal-conv1d": dao
            and (lambda: dao.causal_conv1d_update(x, state, weight, bias, "silu")),
            "F.conv1d": plain,
        },
        ceiling=Ceiling("copy of x and state", torch.cat([state, x[..., None]], -1).clone),
    )


def drawn(count: int, most_elements: int) -> list[Case]:
    """Ordinary calls, which find the cliffs that chosen shapes miss."""
    generator, cases = random.Random(0), list[Case]()
    pick = generator.choice
    while len(cases) < count:
        length = int(2 ** generator.uniform(3, 15))
        case: dict[str, Any] = {"n": len(cases), "B": pick([1, 1, 2, 3, 8, 32, 128])}
        case["T"] = pick([length, 1 << (length.bit_length() - 1)])
        case["D"] = pick([64, 300, 768, 1536, 2048, 4096, 5376, 8192])
        case["W"] = pick([2, 3, 4, 4, 4, 4, 7, 16, 31])
        case["dtype"] = pick([torch.bfloat16] * 3 + [torch.float16, torch.float32])
        case["order"] = pick(["channel-last", "time-contiguous"])
        if case["B"] * case["T"] * case["D"] <= most_elements:
            cases.append(case)
    return cases


def ordinary(bench: Bench, case: Case) -> None:
    x = random_tokens(bench, case["B"], case["D"], case["T"]).to(case["dtype"]).mT
    x = (x.contiguous() if case["order"] == "channel-last" else x).requires_grad_()
    weight, bias = random_filter(bench, case["D"], case["W"])
    compare_passes(
        bench,
        (x, weight, bias),
        None,
        lambda: causal_conv1d_fn(x.mT, weight, bias, activation="silu").mT,
        {"F.conv1d": lambda: torch_conv1d(x.mT, weight, bias).mT},
    )


def host_microseconds(bench: Bench, call: Callable[[], object], calls: int = 500) -> float:
    """The best of several bursts of calls that are too small to keep a GPU busy."""
    bursts = []
    for _ in range(7):
        if bench.on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        bursts.append((time.perf_counter() - start) / calls * 1e6)
    return min(bursts)


@torch.no_grad()
def call_overhead(bench: Bench, case: Case) -> None:
    x, state = random_tokens(bench, 1, 1, case["D"]), random_tokens(bench, 1, case["D"], 4)
    weight, bias = random_filter(bench, case["D"], 4)
    cu_seqlens = torch.tensor([0, 1], device=bench.device)
    calls: dict[str, Callable[[], object]] = {
        "causal_conv1d": lambda: thinops.causal_conv1d(
            x, weight, bias, activation="silu", cu_seqlens=cu_seqlens
        ),
        "causal_conv1d_update": lambda: thinops.causal_conv1d_update(
            x, state, weight, bias, activation="silu"
        ),
    }
    for name, call in calls.items():
        ours, doubling = host_microseconds(bench, call), host_microseconds(bench, lambda: x * 2)
        bench.note(f"{name}: {ours:.1f} us a call, {ours / doubling:.2f}x the time of x * 2")


def run(bench: Bench) -> None:
    fla = bench.optional("fla.modules.convolution") or bench.optional("fla.modules.causal_conv1d")
    dao = bench.optional("causal_conv1d")
    sizes = [{"T": 2**t, "D": 2**d} for d in range(8, 13) for t in range(8, 17)]
    for case in bench.cases("packed", gpu=sizes, cpu=[{"T": 512, "D": 256}]):
        packed(bench, case, fla, dao)
    widths = [{"T": 16384, "D": 4096, "W": width} for width in (2, 8, 16)]
    for case in bench.cases("widths", gpu=widths, cpu=[{"T": 128, "D": 64, "W": 8}]):
        packed(bench, case, fla, None)
    rows: list[Case] = [{"B": 8, "D": 4096, "T": length} for length in (2048, 2047)]
    rows += [{"B": 512, "D": 4096, "T": 32}, {"B": 128, "D": 4096, "T": 100}]
    rows += [{**rows[0], "y": "channel-last"}, {"B": 8, "D": 512, "T": 2048, "W": 128}]
    for case in bench.cases("time-contiguous", gpu=rows, cpu=[{"B": 2, "D": 64, "T": 128}]):
        time_contiguous(bench, case, dao)
    for case in bench.cases("states", gpu=[{"T": 16384, "D": 4096}], cpu=[{"T": 128, "D": 64}]):
        short_documents(bench, case)
    steps = [{"N": count, "D": 4096} for count in (1, 256, 1024)] + [{"N": 256, "D": 4096, "S": 3}]
    for case in bench.cases("decoding", gpu=steps, cpu=[{"N": 4, "D": 256}]):
        decoding(bench, case, fla, dao)
    for case in bench.cases("overhead", gpu=[{"D": 8}], cpu=[{"D": 8}]):
        call_overhead(bench, case)
    bench.run_cases("ordinary", ordinary, gpu=drawn(48, 2**27), cpu=drawn(3, 2**14))
    bench.list_worst_first("ordinary")
