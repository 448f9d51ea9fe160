"""Block-sparse operations by way of dense matrices. `pattern` is a bool [H, R, C] tensor."""

import torch
from torch import Tensor


def sparsify(x: Tensor, pattern: Tensor, block: int) -> Tensor:
    heads, rows, columns = pattern.shape
    covered = x[:, :, : rows * block, : columns * block]
    blocks = covered.reshape(len(x), heads, rows, block, columns, block).transpose(3, 4)
    return blocks[:, pattern]


def densify(x: Tensor, pattern: Tensor, block: int, value: float = 0) -> Tensor:
    heads, rows, columns = pattern.shape
    blocks = x.new_full((len(x), heads, rows, columns, block, block), value)
    blocks[:, pattern] = x
    return blocks.transpose(3, 4).reshape(len(x), heads, rows * block, columns * block)


def matmul(
    a: Tensor,
    b: Tensor,
    pattern: Tensor,
    block: int,
    mode: str,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_c: bool = False,
) -> Tensor:
    a = densify(a, pattern, block) if mode == "dsd" else a
    b = densify(b, pattern, block) if mode == "dds" else b
    c = (a.mT if trans_a else a) @ (b.mT if trans_b else b)
    c = c.mT if trans_c else c
    return sparsify(c, pattern, block) if mode == "sdd" else c


def softmax(
    a: Tensor,
    pattern: Tensor,
    block: int,
    scale: float = 1.0,
    rel_logits: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    logits = densify(scale * a, pattern, block)
    m = torch.arange(logits.shape[2], device=a.device)[:, None]
    n = torch.arange(logits.shape[3], device=a.device)
    if rel_logits is not None:
        extent = rel_logits.shape[3]
        index = extent - 1 - m + n
        index = index.where((index >= 0) & (index < extent), extent)  # the zero added below
        logits = logits + torch.nn.functional.pad(rel_logits, (0, 1))[:, :, m, index]
    if is_causal:
        logits = logits + torch.where(n > m, -torch.inf, 0).to(a.dtype)
    stored = densify(sparsify(logits, pattern, block), pattern, block, -torch.inf)
    return sparsify(stored.softmax(3), pattern, block)
