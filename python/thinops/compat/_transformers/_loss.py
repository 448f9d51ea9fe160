"""The linear loss inside a model's own forward pass.

While training, the head returns a `Logits` that stands for its product. The model scales or caps
that as it would a tensor and hands it to its loss function, which is ours. So no model's forward is
copied here, and auxiliary losses still count.

Pickled models name `_loss`, `_project` and `_forward`.
"""

from typing import Any

from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from thinops.compat._transformers import _attention, _head  # noqa: F401  # unpickling registers it
from thinops.compat._transformers._logits import Logits
from thinops.compat._transformers._masks import can_wait
from thinops.ops.cross_entropy import cross_entropy

# Counting the ignored rows waits for the GPU. That is lost in a loss of this many multiply-adds,
# and leaving the rows out repays its copies from this share of them on.
_WORTH_A_WAIT = 1 << 37
_WORTH_SKIPPING = 1 / 8


def _skipping_pays(logits: Logits, target: Tensor, ignore_index: int) -> bool:
    if not can_wait(target.device):
        return False
    if target.is_cuda and target.numel() * logits.weight.numel() < _WORTH_A_WAIT:
        return False
    return int((target == ignore_index).sum()) > _WORTH_SKIPPING * target.numel()


def causal_loss(
    logits: Any, target: Tensor, count: Tensor | int | None, ignore_index: int, **options: Any
) -> Tensor:
    target = target.to(logits.device)
    divisor = count.to(logits.device).reshape(()) if isinstance(count, Tensor) else count
    options = {"ignore_index": ignore_index, "divisor": divisor, **options}
    if not isinstance(logits, Logits):
        loss = cross_entropy(logits, target, **options)
    elif logits.whole is not None:
        loss = cross_entropy(logits.whole, target, **options)
    else:
        skips = _skipping_pays(logits, target, ignore_index)
        loss = logits.cross_entropy(target, skip_ignored=skips, **options)
    return loss.clone()  # models add their auxiliary losses in place


def _loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if shift_labels is None:
        return causal_loss(logits, labels, num_items_in_batch, ignore_index, shift=1)
    target = shift_labels.reshape(logits.shape[:-1])
    return causal_loss(logits, target, num_items_in_batch, ignore_index)


def applies(model: Any) -> bool:
    """Encoders, and reward and embedding models, have no large logits to save."""
    return model.can_generate() and model.get_output_embeddings() is not None


def patch(model: Any) -> None:
    _head.patch(model.get_output_embeddings())
    if model.loss_function is ForCausalLMLoss:
        model.loss_function = _loss


def _project(head: Any, x: Tensor) -> Any:
    return _head.project(head, None, x)


def _forward(model: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    from thinops.compat._transformers._model import Patch

    return Patch(model, original, loss=True).run(model, args, kwargs)
