"""The checks that must come before outputs are allocated. The C code makes all the others."""

import torch


def check_tensor(name: str, x: object, *axes: str) -> None:
    """`x` is a dense tensor and, if `axes` are named, has one dimension for each."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if axes and x.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {tuple(x.shape)}")
