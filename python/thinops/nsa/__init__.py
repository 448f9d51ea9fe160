"""The parts of Native Sparse Attention, for those who combine them in their own way."""

from thinops.nsa._compress import compress, topk
from thinops.nsa._pool import pool
from thinops.nsa._select import select

__all__ = ["compress", "pool", "select", "topk"]
