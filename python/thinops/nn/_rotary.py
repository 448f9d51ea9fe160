"""Rotary positions, which turn channel i of a head together with channel i + R / 2."""

from typing import Any

import torch
from torch import Tensor

from thinops._checks import check_tensor

Turns = tuple[Tensor, Tensor]  # [B or 1, T, 1, R]: cosines, and sines with the first half negated


def turns_at(positions: Tensor, head_dim: int, theta: float) -> Turns:
    half = head_dim // 2
    steps = torch.arange(half, device=positions.device, dtype=torch.float32)
    angles = positions[..., None, None] * torch.pow(theta, steps / -half)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], 3), torch.cat([-sin, sin], 3)


def check_per_token(name: str, y: Tensor, x: Tensor, *more_axes: str) -> None:
    check_tensor(name, y, "B or 1", "T", *more_axes)
    if y.shape[0] not in (1, x.shape[0]) or y.shape[1] != x.shape[1]:
        raise ValueError(
            f"{name} must cover the {x.shape[1]} tokens of each of {x.shape[0]} sequences, or of "
            f"one for all, got shape {tuple(y.shape)}"
        )


def turns_from_tables(tables: Any, x: Tensor, head_dim: int) -> Turns:
    """`tables` is (cos, sin) for the tokens of x, as transformers' rotary embeddings give them."""
    if not isinstance(tables, tuple | list) or len(tables) != 2:
        raise TypeError("position_embeddings must be a pair of tensors (cos, sin)")
    for table in tables:
        check_per_token("position_embeddings", table, x, "R")
    cos, sin = tables
    width = cos.shape[2]
    if sin.shape != cos.shape or width % 2 or width > head_dim:
        raise ValueError(
            f"position_embeddings must be two tables of one even width up to {head_dim}, got "
            f"shapes {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    signed = torch.cat([-sin[..., : width // 2], sin[..., width // 2 :]], 2)
    return cos[:, :, None], signed[:, :, None]


def rotate(y: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channels past the tables' width stay as they are."""
    width = cos.shape[3]
    if width < y.shape[3]:
        return torch.cat([rotate(y[..., :width], cos, sin), y[..., width:]], 3)
    return y * cos + y.roll(width // 2, 3) * sin
