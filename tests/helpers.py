"""Inputs that the families' tests share."""

from itertools import accumulate

import torch


def multiprocessors(device):
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return 4  # the emulator's


def qkv(device, dtype, tq, tk=None, *, size=64, v_size=None, heads=2, kv_heads=1, batch=1):
    """Independent random q, k and v, with the same values on every device."""
    tk = tq if tk is None else tk
    shapes = (tq, heads, size), (tk, kv_heads, size), (tk, kv_heads, v_size or size)
    return [torch.randn(batch, *shape).to(device, dtype) for shape in shapes]


def offsets(lengths, device, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype, device=device)
