"""Other libraries' attention, given our options."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.attention.problem import Attend, Contender, Problem, heads_first
from benchmarks.harness import Bench

Peers = dict[str, Contender]
OPEN = (None, None)
FA2, FA4 = "FlashAttention-2", "FlashAttention-4"


def sdpa(backend: SDPBackend | None = None, **options: Any) -> Contender:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)

    def forced(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert backend is not None
        with sdpa_kernel(backend):
            return attend(q, k, v)

    learned = [x for x in options.values() if isinstance(x, Tensor) and x.requires_grad]
    return Contender(attend if backend is None else forced, heads_first, learned)


def sdpa_peers(bench: Bench, suffix: str = "", **options: Any) -> Peers:
    peers = {"SDPA": sdpa(**options)}
    if bench.on_gpu:
        peers["cuDNN"] = sdpa(SDPBackend.CUDNN_ATTENTION, **options)
    if bench.on_gpu and options.get("attn_mask") is None:
        peers[FA2] = sdpa(SDPBackend.FLASH_ATTENTION, **options)
    return {name + suffix: peer for name, peer in peers.items()}


def sdpa_options(problem: Problem) -> dict[str, Any]:
    """The problem's causality, window, mask and dropout, as SDPA takes them."""
    options, rows, keys = problem.options, problem.q.shape[1], problem.k.shape[1]
    theirs = {"attn_mask": options.get("mask"), "dropout_p": options.get("dropout_p", 0.0)}
    if not options["causal"] or (rows == 1 and "window" not in options):
        return theirs
    assert "mask" not in options, "SDPA takes a mask or the flag"
    if "window" in options:
        band = problem.q.new_ones(rows, keys, dtype=torch.bool).tril(keys - rows)
        return theirs | {"attn_mask": band.triu(keys - rows - options["window"][0])}
    if rows != keys:
        return theirs | {"attn_mask": causal_lower_right(rows, keys)}
    return theirs | {"is_causal": True}


def first_entry(x: Tensor) -> Tensor:
    return x[0]


def flash_attention_2(problem: Problem) -> Contender:
    """torch's own copy, by the operator that also takes packed sequences and windows."""
    offsets, (left, right) = problem.options.get("cu_seqlens"), problem.options.get("window", OPEN)
    longest, causal = problem.longest, problem.options["causal"]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return torch.ops.aten._flash_attention_forward(
            q, k, v, offsets, offsets, longest, longest, 0.0, causal, False,
            window_size_left=left, window_size_right=right,
        )[0]  # fmt: skip

    return Contender(attend) if offsets is None else Contender(attend, first_entry)


@functools.cache
def _cute(bench: Bench) -> Any:
    return bench.optional("flash_attn.cute") if bench.wants_peer(FA4) else None


def flash_attention_4(bench: Bench, problem: Problem) -> Peers:
    """Empty if flash-attn-4 is absent or not asked for."""
    if (cute := _cute(bench)) is None:
        return {}
    ours = problem.options
    options = {"causal": ours["causal"], "window_size": ours.get("window", OPEN)}
    options["softcap"] = ours.get("softcap", 0.0)
    if "cu_seqlens" not in ours:
        return {FA4: Contender(lambda *qkv: cute.flash_attn_func(*qkv, **options)[0])}
    for side in "qk":
        options |= {f"cu_seqlens_{side}": ours["cu_seqlens"], f"max_seqlen_{side}": problem.longest}
    return {
        FA4: Contender(lambda *qkv: cute.flash_attn_varlen_func(*qkv, **options)[0], first_entry)
    }


def plain(mask: Tensor) -> Contender:
    return Contender(
        lambda q, k, v: ((q * q.shape[3] ** -0.5) @ k.mT + mask).softmax(-1) @ v, heads_first
    )


def two_products() -> Contender:
    """For one query and one key head: the query's heads are the rows of two `bmm`."""
    return Contender(
        lambda q, k, v: ((q * q.shape[2] ** -0.5) @ k.mT).softmax(-1) @ v, lambda x: x.flatten(1, 2)
    )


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


def flex(pattern: Tensor, block: int, tile: int = 128, mode: str | None = None) -> Contender:
    sides = ("M", "N", "M1", "N1", "M2", "N2")
    options: Any = {f"BLOCK_{side}": tile for side in sides} if tile < 128 else None

    @functools.cache
    def prepare() -> Attend:
        compiled: Any = torch.compile(flex_attention, dynamic=False, mode=mode)
        block_mask = flex_block_mask(pattern, block, tile)
        return functools.partial(compiled, block_mask=block_mask, kernel_options=options)

    return Contender(lambda q, k, v: prepare()(q, k, v), heads_first)
