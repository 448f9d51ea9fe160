"""The linear loss inside a model's own forward pass.

While training, the head returns a `Logits` that stands for its product. The model scales or caps
that as it would a tensor and hands it to its loss function, which is ours. So no model's forward is
copied here, auxiliary losses still count, and any other use of the logits is refused.
"""

import functools
import threading
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from thinops.ops.cross_entropy import cross_entropy
from thinops.ops.linear_cross_entropy import linear_cross_entropy


class _Thread(threading.local):
    deferring = False


_thread = _Thread()


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"thinops' loss for transformers does not support {what}. "
        "patch_transformers(model, loss=False) keeps the model's own."
    )


@dataclass(frozen=True)
class Logits:
    """`outer * tanh(inner * head(x))`, or `outer * head(x)` while `inner` is None."""

    head: nn.Linear
    x: Tensor
    outer: float = 1.0
    inner: float | None = None

    def __mul__(self, factor: Any) -> "Logits":
        if not isinstance(factor, int | float) or not factor > 0:
            _refuse("a head whose logits are scaled by anything but a positive number")
        return replace(self, outer=self.outer * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Logits":
        return self.__mul__(1 / divisor)

    def tanh(self) -> "Logits":
        if self.inner is not None:
            _refuse("a head with two soft caps")
        return replace(self, outer=1.0, inner=self.outer)

    def options(self) -> dict[str, Any]:
        if self.inner is None:
            return {"logit_scale": self.outer}
        return {"logit_scale": self.inner * self.outer, "logit_softcapping": self.outer}

    def float(self) -> "Logits":
        return self

    contiguous = float

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.tanh or kwargs:
            _refuse(f"a head whose logits pass through {function.__name__}")
        return args[0].tanh()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(f"a model that uses .{name} of its logits")

    def _other_use(self, *_: Any) -> NoReturn:
        _refuse("a head whose logits are indexed or added to")

    __getitem__ = __setitem__ = __add__ = __radd__ = __sub__ = __rsub__ = _other_use


def _project(head: nn.Linear, x: Tensor) -> Any:
    return Logits(head, x) if _thread.deferring else nn.Linear.forward(head, x)


def _loss(
    logits: Logits | Tensor,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Any:
    rows = logits.x if isinstance(logits, Logits) else logits
    target = labels if shift_labels is None else shift_labels.reshape(rows.shape[:-1])
    target, divisor = target.to(rows.device), num_items_in_batch
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "shift": int(shift_labels is None),
        "divisor": divisor.to(rows.device).reshape(()) if isinstance(divisor, Tensor) else divisor,
    }
    if not isinstance(logits, Logits):
        return cross_entropy(logits, target, **options)
    head = logits.head
    loss = linear_cross_entropy(rows, target, head.weight, head.bias, **options, **logits.options())
    return loss.clone()  # models add their auxiliary losses in place


def _is_ours(method: Any, function: Any) -> bool:
    return isinstance(method, functools.partial) and method.func is function


def _check_head(head: Any) -> None:
    """The loss reads the weight after the head has returned, and so bypasses whatever wraps it."""
    if type(head) is not nn.Linear:
        _refuse(f"a head of type {type(head).__name__}, which is not a plain nn.Linear")
    if type(head.weight) not in (Tensor, nn.Parameter):
        _refuse(f"a head whose weight is a {type(head.weight).__name__}")
    replaced = "forward" in vars(head) and not _is_ours(head.forward, _project)
    if replaced or head._forward_hooks or head._backward_hooks or head._backward_pre_hooks:
        _refuse("a head with hooks, as offloading and tensor parallelism add")


def _forward(model: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not model.training or kwargs.get("labels") is None or model.loss_function is not _loss:
        return original(*args, **kwargs)
    _check_head(model.get_output_embeddings())
    _thread.deferring = True
    try:
        output = original(*args, **kwargs)
    finally:
        _thread.deferring = False
    if isinstance(output, tuple):
        return tuple(None if isinstance(x, Logits) else x for x in output)
    return type(output)(**{key: x for key, x in output.items() if not isinstance(x, Logits)})


def check(model: Any) -> None:
    _check_head(model.get_output_embeddings())
    if model.loss_function not in (ForCausalLMLoss, _loss):
        _refuse("a loss_function other than transformers' ForCausalLMLoss")


def patch(model: Any) -> None:
    head = model.get_output_embeddings()
    head.forward = functools.partial(_project, head)
    model.loss_function = _loss
    if not _is_ours(model.forward, _forward):
        # Trainer and generate() read the forward's signature.
        wrapper = functools.partial(_forward, model, model.forward)
        model.forward = functools.update_wrapper(wrapper, model.forward)
