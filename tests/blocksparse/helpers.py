"""Patterns and operands for the block-sparse tests."""

import itertools

import torch

from tests.accuracy import compare
from thinops import blocksparse
from thinops.reference import blocksparse as reference

BLOCKS = (16, 32, 64, 128)
MODES = ("sdd", "dsd", "dds")
TRANSPOSES = tuple(itertools.product((False, True), repeat=3))


def flags_id(flags):
    return "".join("nt"[flag] for flag in flags)


def random_pattern(heads, rows, columns, density=0.5):
    """With an empty row and an empty column, where there are more than two."""
    pattern = torch.rand(heads, rows, columns) < density
    pattern[:, 0, 0] = True
    if rows > 2:
        pattern[:, 1] = False
    if columns > 2:
        pattern[:, :, 2] = False
    return pattern


def operand_shapes(pattern, block, mode, flags, batch, free):
    """`free` is the size of the axis that the layout does not cover."""
    heads, rows, columns = pattern.shape
    sides = (rows * block, columns * block)
    first, second = sides[::-1] if flags[("dsd", "dds", "sdd").index(mode)] else sides
    m, k, n = {
        "sdd": (first, free, second),
        "dsd": (first, second, free),
        "dds": (free, first, second),
    }[mode]
    packed = (batch, int(pattern.sum()), block, block)
    a = packed if mode == "dsd" else (batch, heads, *((k, m) if flags[0] else (m, k)))
    b = packed if mode == "dds" else (batch, heads, *((n, k) if flags[1] else (k, n)))
    return a, b


def operands(pattern, block, mode, flags, batch, free, device, dtype):
    shapes = operand_shapes(pattern, block, mode, flags, batch, free)
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def check_matmul(pattern, block, mode, flags, a, b):
    op = blocksparse.matmul(pattern, block, mode, a.device, *flags)
    compare(op, lambda a, b: reference.matmul(a, b, pattern, block, mode, *flags), a, b)


def assert_exact(pattern, block, mode, flags, batch, free, device, dtype=torch.half):
    """With small integers as operands."""
    shapes = operand_shapes(pattern, block, mode, flags, batch, free)
    a, b = (torch.randint(-1, 2, shape, device=device).to(dtype) for shape in shapes)
    expected = reference.matmul(a.float(), b.float(), pattern, block, mode, *flags)
    actual = blocksparse.matmul(pattern, block, mode, None, *flags)(a, b)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=0)


def check_softmax(pattern, block, a, rel_logits=None, scale=1.0, is_causal=False):
    op = blocksparse.softmax(pattern, block, a.device)
    return compare(
        lambda a, rel: op(a, scale=scale, rel_logits=rel, is_causal=is_causal),
        lambda a, rel: reference.softmax(a, pattern, block, scale, rel, is_causal),
        a,
        rel_logits,
    )[0]
