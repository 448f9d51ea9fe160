"""public_api.txt lists what users may rely on. Add to it freely; a line that changes breaks them.

`python -m tests.test_public_api` prints the list as the code has it now.
"""

import inspect
from pathlib import Path

import torch

import thinops

CALLS = ("__call__", "forward", "__len__")


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return found.replace(parameters=parameters, return_annotation=found.empty)


def members(name, cls):
    """The public members that thinops, and not torch, defines."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("thinops")]
    for member in sorted({member for base in ours for member in vars(base)}):
        if not (member.startswith("_") or hasattr(torch.nn.Module, member)) or member in CALLS:
            yield from describe(f"{name}.{member}", getattr(cls, member))


def describe(name, value):
    if inspect.ismodule(value):
        for attribute in sorted(value.__all__):
            yield from describe(f"{name}.{attribute}", getattr(value, attribute))
        return
    yield f"{name}{signature(value) if callable(value) else ''}"
    if inspect.isclass(value):
        yield from members(name, value)


def test_names_and_signatures():
    pinned = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert list(describe("thinops", thinops)) == pinned


if __name__ == "__main__":
    print(*describe("thinops", thinops), sep="\n")
