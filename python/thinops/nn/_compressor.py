"""The learned compressor of the NSA layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinops.nsa._pool import pooled_offsets, pooled_rows


def entry_tokens(x: Tensor, size: int, stride: int, cu_k: Tensor | None) -> Tensor:
    """[rows, size]: the tokens of x that each row of `nsa.pool` stands for, or T if none."""
    tokens = x.shape[1]
    rows = torch.arange(pooled_rows(tokens, size, cu_k, stride), device=x.device)
    within = torch.arange(size, device=x.device)
    if cu_k is None:
        return rows[:, None] * stride + within
    cu_cmp = pooled_offsets(cu_k, tokens, size, stride).long()
    sequence = torch.searchsorted(cu_cmp, rows, right=True) - 1
    first = cu_k[sequence] + (rows - cu_cmp[sequence]) * stride
    return (first.where(rows < cu_cmp[-1], tokens)[:, None] + within).clamp(0, tokens)


def take(x: Tensor, tokens: Tensor) -> Tensor:
    """x[:, tokens], in which token T is zero."""
    taken = F.pad(x, (0, 0, 0, 0, 0, 1)).index_select(1, tokens.flatten())
    return taken.view(x.shape[0], *tokens.shape, *x.shape[2:])


class Compressor(torch.nn.Module):
    """An MLP over an entry's tokens, each with a code for its place. All heads share it."""

    def __init__(self, size: int, width: int, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.codes = torch.nn.Parameter(torch.empty(size, width, device=device, dtype=dtype))
        self.up_proj = torch.nn.Linear(size * width, 2 * width, False, device, dtype)
        self.down_proj = torch.nn.Linear(2 * width, width, False, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.codes, std=0.02)

    def forward(self, x: Tensor) -> Any:
        """Maps [B, rows, size, H, D] to [B, rows, H, D]."""
        coded = x.transpose(2, 3) + self.codes.to(x.dtype)
        return self.down_proj(F.silu(self.up_proj(coded.flatten(3))))
