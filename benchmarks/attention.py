"""Attention: one long causal shape, 14 shapes with a causal flag or mask, and block layouts.

Every contender gets the same memory, as views made beforehand in its own order of axes.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import thinops
from benchmarks.harness import Bench, Case, Ceiling, relative_error, with_backward
from benchmarks.timing import Call
from thinops.blocksparse import Layout
from thinops.reference import attention as reference

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

PASSES = ("forward", "forward+backward")
MODELS = [(8, 128, 2096), (8, 1024, 256), (12, 512, 1024), (128, 128, 512)]  # B, T, hidden size
MODELS += [(8, 2048, 4096), (16, 1024, 5120), (512, 128, 2560)]
SHAPES = [{"B": b, "H": h, "T": t, "D": hidden // h} for h in (8, 32) for b, t, hidden in MODELS]
SMALL_SHAPES = [{"B": 2, "H": 2, "T": 128, "D": 65}, {"B": 1, "H": 2, "T": 256, "D": 64}]
CHECKED_ROWS = 512


class Operands:
    """q, k, v and the incoming gradient, as [B, T, H, D]."""

    def __init__(self, bench: Bench, case: Case, dtype: torch.dtype, heads_first: bool) -> None:
        def random(heads: int) -> Tensor:
            middle = (heads, case["T"]) if heads_first else (case["T"], heads)
            x = torch.randn(case["B"], *middle, case["D"], device=bench.device, dtype=dtype)
            return x.transpose(1, 2) if heads_first else x

        query_heads = case.get("HQ", case["H"])
        self.tensors = [random(h) for h in (query_heads, case["H"], case["H"], query_heads)]

    def call(self, attend: Attend, label: str, *, heads_first: bool = False) -> Call:
        *inputs, dout = (x.transpose(1, 2) if heads_first else x for x in self.tensors)
        if label == "forward":
            return lambda: attend(*inputs)
        leaves = [x.detach().requires_grad_() for x in inputs]
        call = with_backward(lambda: attend(*leaves), leaves, dout)
        assert call is not None
        return call

    def error(self, results: Tensor | tuple[Tensor, ...], layout: Layout | None) -> float:
        """Against the fp32 reference, on the last batch entry and the last group of heads.

        Causal attention is checked on its last rows and keys, which no earlier row sees.
        """
        q, k, v, dout = self.tensors
        group, rows = q.shape[2] // k.shape[2], q.shape[1] if layout else CHECKED_ROWS

        def part(x: Tensor) -> Tensor:
            return x[-1:, -rows:, -group if x.shape[2] == q.shape[2] else -1 :]

        leaves = [x.float().requires_grad_() for x in (part(q), k[-1:, :, -1:], v[-1:, :, -1:])]
        last_head = layout and Layout(layout.pattern[-1], layout.block)
        o = reference.attention(*leaves, causal=layout is None, layout=last_head)
        assert isinstance(o, Tensor)
        if isinstance(results, Tensor):
            return relative_error(part(results), o)
        grads = torch.autograd.grad(o, leaves, part(dout).float())
        return relative_error([part(x) for x in results], [x[:, -rows:] for x in (o, *grads)])


def compare(
    bench: Bench,
    operands: Operands,
    options: Mapping[str, Any],
    peers: Mapping[str, Attend],
    *,
    density: float = 0.5,
    baseline: Mapping[str, Any] | None = None,
) -> None:
    """Times both passes. `baseline` holds the options of another call of ours to compare with."""
    q = operands.tensors[0]
    forward_flops = 4 * q.numel() * q.shape[1] * density

    def ours(label: str, options: Mapping[str, Any]) -> Call:
        return operands.call(functools.partial(thinops.attention, **options), label)

    for label, flops in zip(PASSES, (forward_flops, 3.5 * forward_flops), strict=True):
        bench.compare(
            label,
            ours(label, options),
            check=lambda results: operands.error(results, options.get("layout")),
            peers={name: operands.call(f, label, heads_first=True) for name, f in peers.items()},
            ceiling=Ceiling("flagged", ours(label, baseline)) if baseline else None,
            flops=flops,
        )


def sdpa(backend: SDPBackend | None = None, **options: Any) -> Attend:
    attend = functools.partial(scaled_dot_product_attention, **options)
    if backend is None:
        return attend

    def forced(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return attend(q, k, v)

    return forced


def sdpa_peers(bench: Bench, **options: Any) -> dict[str, Attend]:
    peers = {"SDPA": sdpa(**options)}
    if bench.on_gpu:
        peers["cuDNN"] = sdpa(SDPBackend.CUDNN_ATTENTION, **options)
    if bench.on_gpu and "attn_mask" not in options:
        peers["FlashAttention-2"] = sdpa(SDPBackend.FLASH_ATTENTION, **options)
    return peers


def plain(mask: Tensor) -> Attend:
    return lambda q, k, v: ((q * q.shape[3] ** -0.5) @ k.mT + mask).softmax(-1) @ v


def flex_block_mask(pattern: Tensor, block: int, tile: int) -> BlockMask:
    per_tile = tile // block
    stored = pattern.unflatten(2, (-1, per_tile)).unflatten(1, (-1, per_tile)).sum((2, 4))[None]

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        order = chosen.int().argsort(dim=-1, descending=True, stable=True)
        return chosen.sum(-1).int(), order.int()

    full = stored == per_tile**2
    return BlockMask.from_kv_blocks(
        *listed((stored > 0) & ~full),
        *listed(full),
        BLOCK_SIZE=tile,
        mask_mod=lambda _, head, row, key: pattern[head, row // block, key // block],
    )


def flex(pattern: Tensor, block: int, tile: int = 128, mode: str | None = None) -> Attend:
    sides = ("M", "N", "M1", "N1", "M2", "N2")
    options: Any = {f"BLOCK_{side}": tile for side in sides} if tile < 128 else None

    @functools.cache
    def prepare() -> Attend:
        compiled: Any = torch.compile(flex_attention, dynamic=False, mode=mode)
        block_mask = flex_block_mask(pattern, block, tile)
        return functools.partial(compiled, block_mask=block_mask, kernel_options=options)

    return lambda q, k, v: prepare()(q, k, v)


def long_case(bench: Bench, case: Case) -> None:
    operands = Operands(bench, case, torch.bfloat16, heads_first=False)
    compare(bench, operands, {"causal": True}, sdpa_peers(bench, is_causal=True, enable_gqa=True))


def shape_case(bench: Bench, case: Case, flagged: bool) -> None:
    operands = Operands(bench, case, torch.float16, heads_first=True)
    mask = operands.tensors[0].new_full((case["T"], case["T"]), -torch.inf).triu(1)
    theirs = {"is_causal": True} if flagged else {"attn_mask": mask}
    peers = {**sdpa_peers(bench, **theirs), "plain": plain(mask)}
    if flagged:
        compare(bench, operands, {"causal": True}, peers)
    else:
        compare(bench, operands, {"mask": mask}, peers, baseline={"causal": True})


def layout_case(bench: Bench, case: Case) -> None:
    """Each head has its own random tenth of the blocks, and the diagonal."""
    block, count = case["block"], case["T"] // case["block"]
    pattern = (torch.rand(case["H"], count, count) < 0.1) | torch.eye(count, dtype=torch.bool)
    layout, pattern = Layout(pattern, block), pattern.to(bench.device)
    if bench.on_gpu:
        torch.compiler.reset()  # or the limit on recompiling would leave Flex in eager mode
        peers = {"Flex": flex(pattern, block)}
        if block < 128:
            peers["Flex, small tiles"] = flex(pattern, block, tile=block)
        else:
            peers["Flex, autotuned"] = flex(pattern, block, mode="max-autotune-no-cudagraphs")
    else:
        dense = pattern.repeat_interleave(block, 1).repeat_interleave(block, 2)
        peers = {"SDPA": sdpa(attn_mask=dense)}
    operands = Operands(bench, case, torch.bfloat16, heads_first=True)
    compare(bench, operands, {"layout": layout}, peers, density=layout.nnz / pattern.numel())


def summarise_mask_cost(bench: Bench, label: str) -> None:
    ratios = [
        (row.ms - 0.010) / row.ceiling_ms
        for row in bench.rows
        if (row.family, row.section, row.label) == (bench.family, "masked", label)
        and row.ms
        and row.ceiling_ms
    ]
    if ratios:
        bench.note(f"masked, {label}: at most {max(ratios):.2f}x our flagged time + 10 us")


def run(bench: Bench) -> None:
    # A backend that refuses a shape is reported by its error; torch also warns of each reason.
    warnings.filterwarnings("ignore", category=UserWarning, module=__name__)
    long = {"B": 4, "HQ": 64, "H": 4, "T": 16384, "D": 128}
    for case in bench.cases("long", gpu=[long], cpu=[{**long, "B": 1, "HQ": 4, "H": 1, "T": 640}]):
        long_case(bench, case)
    for section in ("flagged", "masked"):
        for case in bench.cases(section, gpu=SHAPES, cpu=SMALL_SHAPES):
            shape_case(bench, case, flagged=section == "flagged")
        for label in PASSES:
            bench.summarise(section, label)
            if section == "masked":
                summarise_mask_cost(bench, label)
    for case in bench.cases(
        "layout",
        gpu=[{"B": 2, "H": 16, "T": 8192, "D": 128, "block": block} for block in (128, 32)],
        cpu=[{"B": 1, "H": 2, "T": 512, "D": 64, "block": block} for block in (128, 32)],
    ):
        layout_case(bench, case)
