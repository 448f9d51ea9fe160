"""Replays valid calls of the extension module with their arguments spoiled.

A refused call raises one of the documented errors and loses nothing. One that runs leaves its
inputs alone and, if only the form of an argument changed, gives the same results. Stray accesses
show as a crash, or under `make test-asan` and `make test-memcheck`; `-s` then prints the call.
"""

import pytest
import torch

import thinops
from tests.samples import DIFFERENTIABLE, SAMPLES, Make, evaluate
from thinops._extension import C

REFUSALS = (TypeError, ValueError, NotImplementedError, MemoryError)
SPECIALIST = "fused-logits"
INDEX_DTYPES = (torch.int32, torch.int64)
OTHER_INDICES = [f"as {dtype}" for dtype in INDEX_DTYPES]


def copy(arg):
    return arg.detach().clone() if torch.is_tensor(arg) else arg


def copies(args):
    return {name: copy(arg) for name, arg in args.items()}


def record(sample, device, monkeypatch, backward=True):
    """The (entry point, arguments) that a sample's forward and backward reach."""
    calls = []

    def recorder(entry):
        def call(*groups, **keywords):
            if keywords:
                named = {k: v for group in groups for k, v in group._asdict().items()} | keywords
                calls.append((entry, copies(named)))
            return entry(*groups, **keywords)

        return call

    with monkeypatch.context() as patch:
        for attribute, entry in list(vars(C).items()):
            if callable(entry):
                patch.setattr(C, attribute, recorder(entry))
        function, inputs = sample(Make(device, torch.bfloat16))
        # A scaling in place by a gradient of 1 would not show as an output.
        evaluate(lambda *xs: 3 * function(*xs), inputs, backward=backward)
    return calls


def resized(x, axis, size):
    """`x` cut short or repeated along `axis`, in memory of exactly its size."""
    if x.shape[axis] == 0:
        return x.new_zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])


def spoiled_tensors(x):
    yield "absent", None
    yield "with another axis", x[None].clone()
    yield "as one element", x.new_zeros(())
    yield "flat", x.flatten().clone()
    for dtype in (torch.bool, torch.float16, torch.float32, *INDEX_DTYPES):
        if dtype != x.dtype:
            yield f"as {dtype}", x.to(dtype)
    for axis, size in enumerate(x.shape):
        for wrong in {0, max(size - 1, 0), size + 1} - {size}:
            yield f"with {wrong} along axis {axis}", resized(x, axis, wrong)
        yield f"with stride 0 along axis {axis}", resized(x, axis, 1).expand(x.shape)
    if x.dtype in INDEX_DTYPES:
        limits = torch.iinfo(x.dtype)
        yield "reversed", x.flip(list(range(x.ndim)))
        for low, high in ((-3, 50), (limits.min, limits.max)):
            yield f"random in {low}..{high}", torch.randint_like(x, low, high)
        for value in (limits.min, -1, 2**31 - 1, limits.max):
            yield f"full of {value}", torch.full_like(x, value)


def spoiled_values(arg, device):
    if torch.is_tensor(arg):
        yield from spoiled_tensors(arg)
        yield "on another device", arg.to("cpu" if arg.is_cuda else "meta")
    elif arg is None:
        for dtype in (torch.int64, torch.float32):
            yield f"as one {dtype}", torch.ones(1, dtype=dtype, device=device)
    elif isinstance(arg, bool):
        yield "negated", not arg
    elif isinstance(arg, int):
        for value in {-(2**63), -1, 0, 1, arg + 1, 2 * arg, 2**31, 2**63 - 1} - {arg}:
            yield f"= {value}", value
    else:
        yield from ((f"= {value}", float(value)) for value in ("nan", "inf", "-1", "0"))


def with_size_changed(arg, size, new):
    if torch.is_tensor(arg):
        for axis in range(arg.ndim):
            arg = resized(arg, axis, new) if arg.shape[axis] == size else arg
    return arg


def spoiled_calls(args, device):
    for name, arg in args.items():
        for how, value in spoiled_values(arg, device):
            yield f"{name} {how}", copies(args) | {name: value}
    # Sizes that change in every tensor at once pass the checks that only compare tensors.
    for size in sorted(
        {size for arg in args.values() if torch.is_tensor(arg) for size in arg.shape}
    ):
        for new in {0, 1, size + 1} - {size}:
            yield (
                f"sizes of {size} as {new}",
                {k: with_size_changed(copy(a), size, new) for k, a in args.items()},
            )


def same_bits(a, b):
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return torch.equal(a.view(bits), b.view(bits))


def run(entry, args):
    """Whether the call was accepted, and the names of the tensors that it changed."""
    before = {name: x.clone() for name, x in args.items() if torch.is_tensor(x) and not x.is_meta}
    accepted = False
    try:
        entry(**args)
        accepted = True
    except REFUSALS:
        pass
    except RuntimeError as error:  # torch's allocator, asked for an absurd workspace
        assert "allocate" in str(error)
    return accepted, {name for name, x in before.items() if not same_bits(x, args[name])}


def is_unwritten(x):
    """As deterministic mode leaves a new tensor."""
    return (x.isnan() if x.is_floating_point() else x == torch.iinfo(x.dtype).max).all()


def assert_same_results(actual, expected, names, how):
    for name in names:
        a, e = actual[name].float(), expected[name].float()
        step = torch.finfo(torch.bfloat16).eps * e.nan_to_num(0, 0, 0).abs().max()
        torch.testing.assert_close(
            a, e, rtol=0, atol=float(step), equal_nan=True, msg=f"{how}: {name} differs"
        )


def assert_refused_or_harmless(calls, device):
    torch.use_deterministic_algorithms(False)
    assert calls
    for entry, args in calls:
        if "deterministic" in args:
            args["deterministic"] = False
        right = copies(args)
        accepted, outputs = run(entry, right)
        assert accepted
        if args.get("accumulate"):  # the sum may happen to gain nothing
            outputs |= {"dq", "dk", "dv"}
        fresh = {name for name in outputs if is_unwritten(args[name])}
        absent = {name for name, arg in args.items() if arg is None}
        refused = 0
        for how, spoiled in spoiled_calls(args, device):
            print(entry.__name__, how, flush=True)
            argument, _, change = how.partition(" ")
            # Sequences that name one state race for it on a GPU.
            repeats = "stride 0" in change and argument != "state_indices"
            plain = copies(spoiled) if repeats else None
            accepted, changed = run(entry, spoiled)
            refused += not accepted
            allowed = outputs | absent if accepted else fresh
            swapped = how == "backward negated"  # which swaps the input and the output
            assert swapped or changed <= allowed, f"{entry.__name__}, {how}"
            if accepted and plain:
                entry(**plain)
                assert_same_results(spoiled, plain, outputs, how)
            elif accepted and change in OTHER_INDICES and args[argument].dtype in INDEX_DTYPES:
                assert_same_results(spoiled, right, outputs, how)
        assert refused > 0
        again = copies(args)
        entry(**again)
        assert_same_results(again, right, outputs, "after the spoiled calls")
    if device.type == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize("name", SAMPLES)
def test_spoiled_calls_are_refused_or_harmless(device, deterministic, name, monkeypatch):
    calls = record(SAMPLES[name], device, monkeypatch, name in DIFFERENTIABLE)
    assert_refused_or_harmless(calls, device)


@pytest.mark.parametrize("path", ["sm90"], indirect=True)
@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none", "memory_budget": 1}], ids=["kept", "scanned"]
)
def test_spoiled_calls_with_fused_logits(device, deterministic, uses, options, monkeypatch):
    def sample(make):
        target = make.indices([3, -100, 39])
        inputs = make.values((3, 8), (40, 8), (40,))
        return lambda x, *head: thinops.linear_cross_entropy(x, target, *head, **options), inputs

    calls = record(sample, device, monkeypatch)
    assert uses() > 0
    assert_refused_or_harmless([c for c in calls if c[0].__name__.startswith("linear")], device)
