"""Makes the output layer return a `Logits` in place of its product, whatever wraps it."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.overrides import TorchFunctionMode

from thinops._dispatch import autocast, autocast_dtype
from thinops.compat._transformers._call import thread
from thinops.compat._transformers._logits import Logits, warn_formed

_PLAIN = (Tensor, nn.Parameter)


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, copies: bool) -> Logits:
    dtype = autocast_dtype(x)
    operands: list[Any] = [autocast(t, dtype) for t in (x, weight, bias)]
    if copies:  # FSDP may free the weight when the head returns
        operands = [None if t is None else t.clone() for t in operands]
    return Logits(operands[0], operands[1], operands[2], operands[0].dtype)


class _DeferProducts(TorchFunctionMode):
    """Catches products as wide as the vocabulary, inside PEFT's or accelerate's code."""

    def __init__(self, classes: int, copies: bool) -> None:
        super().__init__()
        self.classes, self.copies = classes, copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            given = {**dict(zip(("input", "weight", "bias"), args, strict=False)), **(kwargs or {})}
            x, weight, bias = given["input"], given["weight"], given.get("bias")
            if type(weight) in _PLAIN and weight.shape[0] == self.classes:
                return _logits(x, weight, bias, self.copies)
        return func(*args, **(kwargs or {}))


def _is_known(module: nn.Module) -> bool:
    kind = type(module).__bases__[-1] if isinstance(module, FSDPModule) else type(module)
    return kind.__module__.startswith(("torch.nn.", "peft."))


def _is_watched(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    sources = [getattr(hook, "__module__", None) or "" for kind in hooks for hook in kind.values()]
    return not all(source.startswith("torch.distributed.") for source in sources)


def _obstacle(head: nn.Module) -> str | None:
    for module in head.modules():
        if not _is_known(module):
            return f"the head has a layer of type {type(module).__name__}"
        if _is_watched(module):
            return "the head has hooks"
    return None


def _is_split_by_class(head: Any) -> bool:
    weight = head.weight
    return weight.placements == (Shard(0),) and len(weight) % weight.device_mesh.size() == 0


def project(head: Any, inner: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`inner` is what had replaced the head's forward before us, if anything."""
    forward = functools.partial(type(head).forward, head) if inner is None else inner
    call = thread.call
    if call is None or call.head is not head:
        return forward(x, *args, **kwargs)
    if (obstacle := _obstacle(head)) is not None:
        warn_formed(obstacle)
        return forward(x, *args, **kwargs)
    copies = call.head_is_nested or any(isinstance(m, FSDPModule) for m in head.modules())
    if type(head).forward is nn.Linear.forward:
        if inner is None and type(head.weight) in _PLAIN:
            return _logits(x, head.weight, head.bias, copies)
        if isinstance(head.weight, DTensor) and _is_split_by_class(head):
            x = x.redistribute(placements=[Replicate()]).to_local() if isinstance(x, DTensor) else x
            return _logits(x, head.weight, head.bias, copies)
    widths = [m.out_features for m in head.modules() if isinstance(m, nn.Linear)]
    with _DeferProducts(max([0, *widths]), copies):
        logits = forward(x, *args, **kwargs)
    if isinstance(logits, Tensor):
        warn_formed("the head's weight is quantised or split unevenly, or its adapter is not a sum")
    return logits


def patch(head: nn.Module) -> None:
    """Resizing, PEFT and tensor parallelism replace the head or wrap it, so each call checks."""
    inner = head.__dict__.get("forward")
    if isinstance(inner, functools.partial) and inner.func is project:
        if inner.args[0] is head:
            return
        inner = inner.args[1]  # DataParallel's replica
    head.forward = functools.partial(project, head, inner)
