"""public_api.txt lists what users may rely on. New names and arguments need no line in it to pass.

`python -m tests.test_public_api` prints the list as the code has it now.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch

import thinops
from thinops.compat._install import served_names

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


def public_lines():
    """thinops' own names, and those that it serves in place of other libraries."""
    yield from describe("thinops", thinops)
    for table in served_names().values():
        for module, names in sorted(table.items()):
            for name, value in sorted(names.items()):
                yield from describe(f"{module}.{name}", value)


def parse(line):
    """A name, and the parameters of what it calls, as (name, kind, the default's text)."""
    name, bracket, rest = line.partition("(")
    if not bracket:
        return name, []
    a = ast.parse(f"def f({re.sub('<[^<>]*>', '...', rest)}: pass").body[0].args
    positional = a.posonlyargs + a.args
    defaults = [None] * (len(positional) - len(a.defaults)) + a.defaults + a.kw_defaults
    places = [*range(len(positional)), *["keyword"] * len(a.kwonlyargs)]
    parameters = [
        (p.arg, place, default and ast.unparse(default))
        for p, place, default in zip(positional + a.kwonlyargs, places, defaults, strict=True)
    ]
    stars = (("*", a.vararg, len(positional)), ("**", a.kwarg, "keyword"))
    return name, parameters + [(star, place, "()") for star, given, place in stars if given]


def breaks(released, current):
    """How the lines `current` would break a program written against the lines `released`."""
    now = dict(map(parse, current))
    for name, parameters in map(parse, released):
        if name not in now:
            yield f"{name} is gone"
            continue
        left = {argument: rest for argument, *rest in now[name]}
        for argument, place, default in parameters:
            if argument not in left:
                yield f"{name} has lost {argument}"
                continue
            new_place, new_default = left.pop(argument)
            if place not in ("keyword", new_place):
                yield f"{name} has moved {argument}"
            if default not in (None, new_default):
                yield f"{name} has another default for {argument}"
        yield from (f"{name} now needs {new}" for new, (_, default) in left.items() if not default)


def test_released_calls_keep_working():
    released = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert list(breaks(released, public_lines())) == []


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (["f(a, b=1, c=2, *, d=3, e=4)", "g(x)"], None),
        (["f(a=0, b=1, d=3)"], None),
        (["g(a, b=1, *, d=3)"], "f is gone"),
        (["f(a, b=1)"], "f has lost d"),
        (["f(a, c=2, b=1, *, d=3)"], "f has moved b"),
        (["f(a, *, b=1, d=3)"], "f has moved b"),
        (["f(a, b=2, *, d=3)"], "f has another default for b"),
        (["f(a, b=1, *, d)"], "f has another default for d"),
        (["f(a, b=1, *, d=3, e)"], "f now needs e"),
    ],
)
def test_what_counts_as_a_break(current, expected):
    assert list(breaks(["f(a, b=1, *, d=3)"], current)) == [expected] * bool(expected)


if __name__ == "__main__":
    print(*public_lines(), sep="\n")
