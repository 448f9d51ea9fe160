"""Modules."""

from thinops.nn._conv import ShortConvolution
from thinops.nn._loss import FusedCrossEntropyLoss, FusedLinearCrossEntropyLoss
from thinops.nn._nsa import NativeSparseAttention

__all__ = [
    "FusedCrossEntropyLoss",
    "FusedLinearCrossEntropyLoss",
    "NativeSparseAttention",
    "ShortConvolution",
]
