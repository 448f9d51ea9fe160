"""TRL's trainers on thinops' output layer.

They all reach the output layer through two private functions, which are replaced here.
"""

import functools
import importlib.util
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thinops._dispatch import autocast_dtype
from thinops.ops._layer import Layer, is_dtensor
from thinops.ops.linear_cross_entropy import linear_cross_entropy
from thinops.ops.linear_divergence import divergence_and_entropy
from thinops.ops.linear_log_probs import linear_log_probs

_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def _is_served(x: Tensor, weight: Tensor) -> bool:
    """Under ZeRO-3, the backward must gather the weight again, which only TRL's own does."""
    served = x.device.type in ("cpu", "cuda") and x.dtype != torch.float64
    return served and not hasattr(weight, "ds_id")


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, classes: int | None) -> Layer:
    """TRL computes in x's dtype. Its DTensors are FSDP2's, whose ranks have different rows.

    Only the first `classes` of a padded head count.
    """
    dtype = autocast_dtype(x) or x.dtype

    def whole(t: Any) -> Any:
        t = t.full_tensor() if is_dtensor(t) else t
        return (t if classes is None else t[:classes]).to(dtype)

    return Layer(x.to(dtype), whole(weight), None if bias is None else whole(bias))


def _transform(scale: float, cap: float | None, temperature: float) -> dict[str, Any]:
    """TRL divides by the temperature after the cap."""
    cap = None if cap is None else cap / temperature
    return {"logit_scale": scale / temperature, "logit_softcapping": cap}


def _mean_logits(layer: Layer, targets: Tensor, lse: Tensor, transform: dict[str, Any]) -> Tensor:
    x, weight, bias = layer
    if transform["logit_softcapping"] is not None:
        options = {"label_smoothing": 1.0, "reduction": "none", **transform}
        mean: Tensor = lse - linear_cross_entropy(x, targets, weight, bias, **options)
        return mean
    mean = (x * weight.mean(0, dtype=torch.float32)).sum(1)
    mean = mean if bias is None else mean + bias.mean(dtype=torch.float32)
    return mean.mul_(transform["logit_scale"])


def _log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: Sequence[str] = _OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...] | None:
    if support_ids is not None or not _is_served(hidden, weight):
        return None
    x, weight, bias = layer = _layer(hidden, weight, bias, vocab_size)
    transform = _transform(logit_scale, final_logit_softcapping, temperature)
    ids = targets[:, None] if score_ids is None else torch.cat([targets[:, None], score_ids], 1)
    result = linear_log_probs(x, ids, weight, bias, ignore_index=-1, **transform)
    extras = {"entropy": result.entropy, "is_top1": result.argmax == targets}
    with torch.no_grad():
        if "log_sum_sq_probs" in outputs:
            doubled = _transform(logit_scale, final_logit_softcapping, temperature / 2)
            lse = linear_log_probs(x, targets, weight, bias, **doubled).lse
            extras["log_sum_sq_probs"] = lse - 2 * result.lse
        if "mean_logits" in outputs:
            extras["mean_logits"] = _mean_logits(layer, targets, result.lse, transform)
    scores = None if score_ids is None else result.log_probs[:, 1:]
    wanted = (extras[name] if name in outputs else None for name in _OUTPUTS)
    return result.log_probs[:, 0], *wanted, scores


def _divergence(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor] | None:
    x, x_teacher = student_hidden_states, teacher_hidden_states
    if not (
        _is_served(x, student_lm_head_weight) and _is_served(x_teacher, teacher_lm_head_weight)
    ):
        return None
    counted = completion_mask != 0
    student = _layer(x[counted], student_lm_head_weight, student_lm_head_bias, vocab_size)
    teacher = _layer(x_teacher[counted], teacher_lm_head_weight, teacher_lm_head_bias, vocab_size)
    transforms = (
        student_logit_scale / temperature,
        (student_final_logit_softcapping or 0) / temperature,
        teacher_logit_scale / temperature,
        (teacher_final_logit_softcapping or 0) / temperature,
    )
    loss, entropy = divergence_and_entropy(
        student, teacher, beta, transforms, divisor=num_items_in_batch, with_entropy=True
    )
    assert entropy is not None
    return loss, entropy.sum(), counted.sum()


def _or_else(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Ours, unless that returns None for a call that it does not serve."""

    @functools.wraps(theirs)
    def either(*args: Any, **kwargs: Any) -> Any:
        return ours(*args, **kwargs) or theirs(*args, **kwargs)

    return either


def _takes_the_same(ours: Callable[..., Any], theirs: Any, skip: int = 0) -> bool:
    names = list(inspect.signature(theirs).parameters)[skip:] if callable(theirs) else None
    own = list(inspect.signature(ours).parameters)
    return names in (own, own[:-1])  # TRL 1.20 lacks vocab_size


def _module(name: str) -> Any:
    """None in a version that lacks it."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def patch_trl() -> None:
    """Makes TRL's trainers take log-probabilities, entropy and divergences from thinops.

    It holds for the whole process, and for trainers that exist already. A version of TRL that works
    in another way is left alone, with a warning.
    """
    utils = importlib.import_module("trl.trainer.utils")
    distillation = _module("trl.trainer.distillation_trainer")
    function: Any = getattr(utils, "_ChunkedLogProbFunction", None)
    divergence: Any = getattr(distillation, "_chunked_divergence_loss", None)
    if getattr(function, "__module__", None) == __name__:
        return
    known = (
        getattr(
            _module("trl.kernels") and _module("trl.kernels.chunked_logprob"),
            "OPTIONAL_OUTPUTS",
            None,
        )
        == _OUTPUTS
    )
    if not (
        known
        and _takes_the_same(_log_probs, getattr(function, "forward", None), skip=1)
        and _takes_the_same(_divergence, divergence)
    ):
        version = importlib.import_module("trl").__version__
        message = (
            f"thinops knows how TRL 1.20 and 1.21 reach their output layer, but {version} differs"
        )
        warnings.warn(f"{message}, so it is left alone", stacklevel=2)
        return
    members = {"apply": staticmethod(_or_else(_log_probs, function.apply)), "__module__": __name__}
    vars(utils)["_ChunkedLogProbFunction"] = type(function.__name__, (), members)
    distillation._chunked_divergence_loss = _or_else(_divergence, divergence)
