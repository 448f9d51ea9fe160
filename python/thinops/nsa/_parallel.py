"""The three branches and their gated sum."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from thinops._checks import (
    Offsets,
    check_block,
    check_count,
    check_heads,
    check_tensor,
    offset_pair,
    scale_or_default,
)
from thinops._dispatch import autocast, autocast_dtype
from thinops.nsa._branches import sum_branches
from thinops.nsa._compress import Blocks, Compression, blocks_of, checked_compression
from thinops.nsa._mix import ABSENT, Gates, Pair
from thinops.nsa._pool import pool_at, pooled_rows


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Before pooling, whose own errors would speak of tensors that the caller never saw."""
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"q must be float16, bfloat16 or float32, got {q.dtype}")
    for name, x in (("k", k), ("v", v)):
        if x.dtype != q.dtype:
            raise TypeError(f"{name} must have the dtype of q ({q.dtype}), got {x.dtype}")
    if (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]) or v.shape[:3] != k.shape[:3]:
        raise ValueError(
            "q, k and v must have shapes [B, TQ, HQ, K], [B, TK, H, K] and [B, TK, H, V], got "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )


def _check_branches(q: Tensor, gates: Gates, has_indices: bool, window_size: int) -> None:
    for name, gate in zip(("g_cmp", "g_slc", "g_swa"), gates, strict=True):
        if gate is not None:
            check_tensor(name, gate)
            if gate.shape != q.shape[:3]:
                raise ValueError(
                    f"{name} must have shape [B, TQ, HQ] = {tuple(q.shape[:3])}, "
                    f"got {tuple(gate.shape)}"
                )
    check_count("window_size", window_size)
    if gates[0] is None and not has_indices:
        raise ValueError("parallel_nsa needs block_indices, or g_cmp so that top-k can choose them")
    if gates[2] is None and window_size > 0:
        raise ValueError(f"window_size={window_size} needs g_swa")


def _checked_pair(name: str, pair: Any, k: Tensor) -> tuple[Tensor, Tensor]:
    """A branch's own keys and values, cast as k was."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of tensors (keys, values)")
    keys, values = (autocast(x, autocast_dtype(k)) for x in pair)
    for i, x in enumerate((keys, values)):
        check_tensor(f"{name}[{i}]", x, "B", "rows", "H", "D")
        if x.dtype != k.dtype:
            raise TypeError(f"{name}[{i}] must have the dtype of q ({k.dtype}), got {x.dtype}")
    return keys, values


def _checked_window_kv(window_kv: Any, k: Tensor, v: Tensor, window_size: int) -> Pair:
    if window_size == 0:
        raise ValueError("window_kv is for the window, which needs a window_size above 0")
    keys, values = _checked_pair("window_kv", window_kv, k)
    if keys.shape != k.shape or values.shape != v.shape:
        raise ValueError(
            f"window_kv must have the shapes of k and v, {tuple(k.shape)} and {tuple(v.shape)}, "
            f"got {tuple(keys.shape)} and {tuple(values.shape)}"
        )
    return keys, values


def _means(x: Tensor, blocks: Blocks) -> Any:
    size, stride = blocks.compression or (blocks.size, 0)
    if torch.compiler.is_exporting() and blocks.cu_k is None:  # see `spare` in parallel_nsa
        x = F.pad(x, (0, 0, 0, 0, 0, 2 * size))
    return blocks.trimmed(pool_at(x, size, blocks.cu_k, blocks.cu_cmp, stride))


def _checked_pooled(pooled: Any, k: Tensor, v: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Only the number of rows can show another block size, or a pooling that ignored offsets."""
    size, stride = blocks.compression or (blocks.size, 0)
    most = pooled_rows(blocks.tokens, size, blocks.cu_k, stride)
    least = blocks.tokens // size if blocks.cu_q is None and stride == 0 else most
    keys, values = _checked_pair("pooled", pooled, k)
    for name, x, model in (("pooled[0]", keys, k), ("pooled[1]", values, v)):
        rows = keys.shape[1] if least <= keys.shape[1] <= most else most
        needed = (model.shape[0], rows, *model.shape[2:])
        if x.shape != needed:
            raise ValueError(
                f"{name} must have shape {needed}, as nsa.pool gives for this block_size, "
                f"compression and cu_seqlens, got {tuple(x.shape)}"
            )
    return keys, values


def parallel_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    *,
    block_indices: Tensor | None = None,
    block_counts: int | Tensor = 16,
    block_size: int = 64,
    window_size: int = 0,
    scale: float | None = None,
    cu_seqlens: Offsets | None = None,
    pooled: tuple[Tensor, Tensor] | None = None,
    max_block_count: int | None = None,
    compression: Compression | None = None,
    window_kv: tuple[Tensor, Tensor] | None = None,
    process_group: ProcessGroup | None = None,
) -> Any:
    """Native Sparse Attention: g_cmp * compression + g_slc * selection + g_swa * window.

    Args:
        q: [B, TQ, HQ, K], the last TQ positions, in float16, bfloat16 or float32.
        k, v: [B, TK, H, K] and [B, TK, H, V]. H divides HQ; K and V are at most 256.
        g_cmp, g_slc, g_swa: [B, TQ, HQ], used as given. Compression runs only with g_cmp.
            Selection always runs, and an absent g_slc is 1.
        block_indices: [B, TQ, H, S], as for `nsa.select`. Without it, top-k chooses the blocks.
        block_counts: how many blocks top-k chooses, or a [B, TQ, H] tensor that keeps each row's
            first n slots. An integer has no effect on given block_indices.
        block_size: 16, 32, 64 or 128.
        window_size: the keys in the sliding window, the query's own included. 0 is no window.
        scale: for all branches. Defaults to K ** -0.5.
        cu_seqlens: the [N + 1] offsets of packed sequences, or a (query, key) pair. Needs B = 1.
        pooled: the compression branch's (keys, values), in place of `nsa.pool` of k and v.
        max_block_count: the most blocks that top-k chooses. With a tensor block_counts and
            without this bound it ranks every block, which is slower.
        compression: (size, stride). Pooled row i stands for the `size` tokens from i * stride on.
            The stride divides the size and block_size. By default the rows are the blocks.
        window_kv: the window's own (keys, values), in the shapes of k and v.
        process_group: its ranks hold equal, consecutive parts of the tokens, and get their own rows
            of the result. cu_seqlens, pooled and block numbers describe the whole sequence.

    Returns:
        [B, TQ, HQ, V], in the widest dtype among q and the gates.
    """
    check_heads(q, k, v)
    check_block("block_size", block_size)
    gates = (g_cmp, g_slc, g_swa)
    _check_branches(q, gates, block_indices is not None, window_size)
    compression = checked_compression(compression, block_size)
    if g_cmp is None and (pooled is not None or compression is not None):
        name = "compression" if pooled is None else "pooled"
        raise ValueError(f"{name} is for the compression branch, which needs g_cmp")
    counts = block_counts if isinstance(block_counts, Tensor) else None
    # torch.export rules out the lengths at which a size could be 1, so there it gets two spares.
    spare = 2 * block_size if torch.compiler.is_exporting() else 0
    slots: Any = (
        block_counts if counts is None else (k.shape[1] + spare + block_size - 1) // block_size
    )
    check_count("block_counts", slots)
    if max_block_count is not None:
        check_count("max_block_count", max_block_count)
        slots = torch.sym_min(slots, max_block_count) if counts is None else max_block_count
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = autocast(q, dtype), autocast(k, dtype), autocast(v, dtype)
        gates = (autocast(g_cmp, dtype), autocast(g_slc, dtype), autocast(g_swa, dtype))

    cu_q, cu_k = offset_pair(cu_seqlens)
    if g_cmp is not None or window_kv is not None:
        _check_operands(q, k, v)
    near = ABSENT if window_kv is None else _checked_window_kv(window_kv, k, v, window_size)
    if process_group is not None:
        from thinops._context_parallel.nsa import nsa_over_ranks  # it imports this module

        return nsa_over_ranks(
            q, k, v, gates, near, block_indices, block_counts, cu_seqlens, pooled, process_group,
            block_size=block_size, window_size=window_size, scale=scale,
            max_block_count=max_block_count, compression=compression,
        )  # fmt: skip
    if g_cmp is None:
        blocks = Blocks(cu_q, cu_k, None, k.shape[1], block_size)
    else:
        blocks = blocks_of(cu_q, cu_k, k.shape[1], block_size, compression)
        if pooled is None:
            pooled = _means(k, blocks), _means(v, blocks)
        else:
            pooled = _checked_pooled(pooled, k, v, blocks)
    scale = scale_or_default(scale, q)
    o = sum_branches(
        q, k, v, gates, pooled, blocks, slots, window_size, scale, block_indices, counts, near
    )
    for gate in gates[: 3 if window_size > 0 else 2]:
        if gate is not None and gate.dtype != o.dtype:
            o = o.to(torch.promote_types(o.dtype, gate.dtype))
    return o
