"""Connects the launchers to autograd, autocast and torch.library.

A call to an `Op` takes the cheapest route that is right: the registered op when something traces or
intercepts it, an autograd.Function when a gradient is needed, and otherwise its launcher directly.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

Gradients = tuple[Tensor | None, ...]
MaybeTensor = TypeVar("MaybeTensor", bound=Tensor | None)

_library = torch.library.Library("thinops", "DEF")

# These are private to torch. If one goes away, every call takes the registered op.
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_in_functorch = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_in_jit_trace = getattr(torch._C, "_is_tracing", lambda: True)

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_SCALARS = frozenset({type(None), bool, int, float, str})
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    str | None: "str?",
}


class Op:
    """A launcher, registered as `torch.ops.thinops.<name>`.

    `run(*args)` allocates the outputs and launches; `fake(*args)` only allocates them, with the
    same strides. Arguments are positional. A `Tensor(a!)` in the schema has its version bumped.

    `group` is a NamedTuple whose fields stand for `{group}` in the schema. Callers pass those one
    by one, and `run` and `fake` get them as one tuple, which an entry point takes as it is.

    `complete(outputs)` adds, for a graph, those that `fake` promises and `run` left out.
    """

    def __init__(
        self,
        schema: str,
        *,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        group: Any = None,
        complete: Callable[[Any], Any] | None = None,
    ) -> None:
        schema = schema.format(group=group and _schema_of(group))
        self.name = _library.define(schema)
        self.registered = getattr(torch.ops.thinops, self.name).default
        arguments = self.registered._schema.arguments
        if group is not None:
            start = [a.name for a in arguments].index(group._fields[0])
            run, fake = _grouping(run, group, start), _grouping(fake, group, start)
        written = [i for i, a in enumerate(arguments) if a.is_write]
        self._run = _bumping_versions(run, written) if written else run
        self._with_autograd: Callable[..., Any] = self._run
        self._in_graphs = (lambda *args: complete(self._run(*args))) if complete else self._run
        _library.impl(self.name, self._in_graphs, "CompositeExplicitAutograd")
        torch.library.register_fake(self.registered, fake, lib=_library)
        self._floats = tuple(
            i for i, a in enumerate(arguments) if str(a.type) in ("float", "number")
        )
        self._for_varying_floats = self._register_twin(schema, fake) if self._floats else None

    def _register_twin(self, schema: str, fake: Callable[..., Any]) -> Any:
        """The op with its floats as CPU tensors, since torch compiles for each value of a float."""

        def run(*args: Any) -> Any:
            return self._in_graphs(
                *(x.item() if i in self._floats else x for i, x in enumerate(args))
            )

        twin = re.sub(r"\b(float|Scalar) ", "Tensor ", f"varying_{schema}")
        name = _library.define(twin, tags=(torch.Tag.cudagraph_unsafe,))
        _library.impl(name, run, "CompositeExplicitAutograd")
        registered = getattr(torch.ops.thinops, name).default
        torch.library.register_fake(registered, fake, lib=_library)
        return registered

    def differentiate(
        self,
        save: Callable[[Any, tuple[Any, ...], Any], None],
        backward: Callable[..., Gradients],
    ) -> None:
        """Adds the derivative.

        `save(ctx, inputs, output)` is torch's `setup_context`. `backward(ctx, saved, *grads)` gets
        the saved tensors and a gradient per output, None for an unused one, and returns gradients
        for the leading inputs.
        """

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.set_materialize_grads(False)
            save(ctx, inputs, output)
            ctx.has_saved = bool(ctx.to_save)  # without any, backward may be repeated

        def forward(ctx: Any, *args: Any) -> Any:
            output = self._launch(args)
            setup_context(ctx, args, output)
            return output

        def first_derivative(ctx: Any, *grads: Tensor | None) -> Gradients:
            results: Gradients = ()
            if any(grad is not None for grad in grads):
                results = _once(backward, ctx, grads)
            return results + (None,) * (len(ctx.needs_input_grad) - len(results))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(first_derivative)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)
        self._with_autograd = function.apply
        for op in filter(None, (self.registered, self._for_varying_floats)):
            torch.library.register_autograd(
                op, first_derivative, setup_context=setup_context, lib=_library
            )

    def __call__(self, *args: Any) -> Any:
        if getattr(forward_ad, "_current_level", 0) >= 0:
            _refuse_tangents(args)
        if torch.compiler.is_compiling() or _dispatch_modes() or _in_functorch() or _in_jit_trace():
            return self._call_registered(args)
        wants_grad = False
        for arg in args:
            kind = type(arg)
            if kind in _SCALARS:
                continue
            if kind in _PLAIN_TENSORS and not arg.is_meta:
                wants_grad = wants_grad or arg.requires_grad
            elif isinstance(arg, Tensor):
                return self._call_registered(args)
        if wants_grad and torch.is_grad_enabled():
            return self._with_autograd(*args)
        return self._launch(args)

    def _call_registered(self, args: tuple[Any, ...]) -> Any:
        if not any(_varies(args[i]) for i in self._floats):
            return self.registered(*args)
        assert self._for_varying_floats is not None
        return self._for_varying_floats(
            *[_as_tensor(x) if i in self._floats else x for i, x in enumerate(args)]
        )

    def _launch(self, args: tuple[Any, ...]) -> Any:
        try:
            return self._run(*args)
        except ValueError:
            if not any(isinstance(arg, Tensor) and arg.is_neg() for arg in args):
                raise
        with torch.no_grad():  # torch's dispatcher resolves lazy negation
            return self._call_registered(args)


def _varies(number: Any) -> bool:
    if isinstance(number, Tensor):
        return True
    if not torch.compiler.is_compiling() or not isinstance(number, _NUMBERS):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # it is slow to import

    return not has_static_value(number)


def _as_tensor(number: Any) -> Tensor:
    """A product, because torch.tensor and torch.full would make a constant of the number."""
    if isinstance(number, Tensor):
        return number
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _schema_of(group: Any) -> str:
    return ", ".join(f"{_SCHEMA_TYPES[t]} {name}" for name, t in get_type_hints(group).items())


def _grouping(function: Callable[..., Any], group: Any, start: int) -> Callable[..., Any]:
    end, new = start + len(group._fields), tuple.__new__
    if start == 0:
        return lambda *args: function(new(group, args[:end]), *args[end:])
    return lambda *args: function(*args[:start], new(group, args[start:end]), *args[end:])


def tensor_count(group: Any) -> int:
    """How many fields of a NamedTuple are tensors. Those that are saved for backward come first."""
    return sum(_SCHEMA_TYPES[t].startswith("Tensor") for t in get_type_hints(group).values())


def _refuse_tangents(args: tuple[Any, ...]) -> None:
    """Launchers and registered ops alike would drop them in silence."""
    for arg in args:
        if isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None:
            raise NotImplementedError("thinops operations have no forward-mode derivative (jvp)")


def _bumping_versions(run: Callable[..., Any], written: list[int]) -> Callable[..., Any]:
    def run_and_bump(*args: Any) -> Any:
        output = run(*args)
        torch.autograd.graph.increment_version([args[i] for i in written if args[i] is not None])
        return output

    return run_and_bump


class _RefuseSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError("thinops operations have no second derivative")


def _once(backward: Callable[..., Gradients], ctx: Any, grads: Gradients) -> Gradients:
    """Runs `backward`. Under create_graph, differentiating its results raises.

    torch's once_differentiable looks at the incoming gradients alone, and so misses the dependence
    on the inputs.
    """
    saved = ctx.saved_tensors if ctx.has_saved else ()
    if not torch.is_grad_enabled():
        return backward(ctx, saved, *grads)
    with torch.no_grad():
        results = backward(ctx, saved, *grads)
    refuse = _RefuseSecondDerivative.apply
    return tuple(
        None if result is None else refuse(result.detach().requires_grad_(), *saved, *grads)
        for result in results
    )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives products on x's device, or None when it is off."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(x: MaybeTensor, dtype: torch.dtype | None) -> MaybeTensor:
    """Casts as autocast does: floating tensors other than float64, and only if `dtype` is set."""
    if dtype is None or not isinstance(x, Tensor):
        return x
    eligible = x.is_floating_point() and x.dtype != torch.float64
    return x.to(dtype) if eligible else x  # type: ignore[return-value]
