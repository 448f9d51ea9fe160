"""`xformers.ops.memory_efficient_attention`. `op` is a hint, which thinops has no use for."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_tensor
from thinops.compat.adapters.xformers_biases import BIASES
from thinops.ops.attention import attention, map_operands


def _structure(bias: Any, q: Tensor, k: Tensor) -> dict[str, Any] | None:
    """A bias as options of `attention`, or None if only its values can say what it is.

    It goes by the class's name, so that the classes of an installed xformers count too.
    """
    name, rows, keys = type(bias).__name__, q.shape[1], k.shape[1]
    if name not in BIASES or name == "AttentionBias":
        return None
    size = getattr(bias, "_window_size", None)
    window = (size - 1 if size else None, 0)
    if name.startswith("BlockDiagonal"):
        sides = bias.q_seqinfo, bias.k_seqinfo
        if (rows, keys) != (needed := tuple(side.seqstart_py[-1] for side in sides)):
            raise ValueError(f"attn_bias covers {needed} queries and keys, got {(rows, keys)}")
        options = {"cu_seqlens": tuple(side.seqstart.to(q.device) for side in sides)}
        if "Causal" not in name:
            return options
        ends_agree = "BottomRight" in name or sides[0].seqstart_py == sides[1].seqstart_py
        return {**options, "window": window} if ends_agree else None
    if "BottomRight" in name:
        return {"window": window}
    if rows < keys or ("TensorBias" in name and not hasattr(bias, "_bias")):
        return None
    return {"window": (None, rows - keys), "mask": getattr(bias, "_bias", None)}


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """The tensors are [B, T, D], [B, T, H, D] or [B, T, groups, H, D]."""
    check_tensor("query", query)
    axes = {3: ("B", "T", "D"), 5: ("B", "T", "G", "H", "D")}.get(query.ndim, ("B", "T", "H", "D"))
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x, *axes)
    q, k, v = query, key, value
    if query.ndim == 5 and k.stride(3) == v.stride(3) == 0:  # expanded, as grouped heads must be
        k, v = k[:, :, :, :1], v[:, :, :, :1]
    q, k, v = map_operands(lambda x: x[:, :, None] if x.ndim == 3 else x.flatten(2, -2), q, k, v)
    if type(attn_bias).__name__ == "LowerTriangularMask":  # no row sees the later keys
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]

    options = {} if attn_bias is None else _structure(attn_bias, q, k)
    if options is None:
        if hasattr(attn_bias, "materialize"):
            attn_bias = attn_bias.materialize((q.shape[1], k.shape[1]), q.dtype, q.device)
        check_tensor("attn_bias", attn_bias)
        options = {"mask": attn_bias}
    if (mask := options.get("mask")) is not None and mask.ndim == query.ndim != 4:
        options["mask"] = mask[:, None] if mask.ndim == 3 else mask.flatten(1, 2)
    o: Tensor = attention(q, k, v, scale=scale, dropout_p=p, **options)
    return o.contiguous().view(*query.shape[:-1], v.shape[3]).to(output_dtype or o.dtype)


@torch.no_grad()
def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    return memory_efficient_attention(
        query, key, value, attn_bias, p, scale, output_dtype=output_dtype
    )


_FUNCTIONS: dict[str, object] = {
    "memory_efficient_attention": memory_efficient_attention,
    "memory_efficient_attention_forward": memory_efficient_attention_forward,
}
SERVES = {"xformers.ops": _FUNCTIONS, "xformers.ops.fmha": _FUNCTIONS}
