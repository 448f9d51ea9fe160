"""Attention over all keys, from attention over disjoint parts of them."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from thinops._checks import check_tensor


def _check_parts(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    for name, parts in (("outputs", outputs), ("lses", lses)):
        if not isinstance(parts, Sequence):
            raise TypeError(f"{name} must be a sequence of tensors, got {type(parts).__name__}")
    if len(outputs) != len(lses) or not outputs:
        raise ValueError(
            f"outputs and lses must have the same length, at least 1, got {len(outputs)} and "
            f"{len(lses)}"
        )
    for n, (o, lse) in enumerate(zip(outputs, lses, strict=True)):
        for name, x, end in ((f"outputs[{n}]", o, None), (f"lses[{n}]", lse, -1)):
            check_tensor(name, x)
            if not x.is_floating_point():
                raise TypeError(f"{name} must have a floating dtype, got {x.dtype}")
            if x.device != outputs[0].device:
                raise ValueError(f"{name} must be on {outputs[0].device}, got {x.device}")
            if x.shape != outputs[0].shape[:end]:
                needed = tuple(outputs[0].shape[:end])
                raise ValueError(f"{name} must have shape {needed}, got {tuple(x.shape)}")


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins the results of `attention(..., return_lse=True)` for the same queries and other keys.

    It is differentiable. A row whose lse is -inf in every part gives 0, -inf and no gradients.
    Sinks belong in exactly one of the parts.

    Args:
        outputs: each part's o, [B, TQ, HQ, V].
        lses: each part's lse, [B, TQ, HQ].

    Returns:
        o in the widest dtype of `outputs`, summed in float32 and rounded once, and the float32 lse.
    """
    _check_parts(outputs, lses)
    dtype = reduce(torch.promote_types, [o.dtype for o in outputs])
    parts = torch.stack(list(lses)).to(torch.promote_types(dtype, torch.float32))
    empty = parts.isneginf().all(0)
    parts = parts.masked_fill(empty, 0)  # or the derivatives of both reductions would be NaN
    shares = parts.softmax(0).masked_fill(empty, 0).unsqueeze(-1).unbind()
    total = outputs[0] * shares[0]
    for o, share in zip(outputs[1:], shares[1:], strict=True):
        total = total.addcmul(o, share)
    return total.to(dtype), parts.logsumexp(0).masked_fill(empty, -torch.inf)
