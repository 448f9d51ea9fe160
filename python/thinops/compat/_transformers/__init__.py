"""Hugging Face transformers' models on thinops. It is imported only on use."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def patch_transformers(
    model: Model,
    *,
    attention: bool = True,
    loss: bool = True,
    sparse: Mapping[str, Any] | None = None,
) -> Model:
    """Gives a model of transformers our attention and our linear loss, in place.

    In training mode, a call with `labels=` then returns no logits, unless it passes
    `skip_logits=False`. Attention that would be wrong raises NotImplementedError, here or in the
    call that asks for it.

    Args:
        model: a `PreTrainedModel`, not yet wrapped by PEFT, DDP or `torch.compile`.
        attention: whether to replace the attention.
        loss: whether to replace the output layer's product and the loss, if the model generates.
        sparse: has layers attend only to the `block_counts` blocks of `block_size` (64) keys that
            `nsa.topk` chooses for each token. `layers` lists their numbers, by default those of
            all the full-attention ones. It replaces any earlier call's.

    Returns:
        `model`, whose parameters and state_dict are as they were.
    """
    try:
        from transformers import PreTrainedModel
    except ImportError as error:
        raise ImportError(
            "patch_transformers needs transformers: pip install 'thinops[transformers]'"
        ) from error
    from thinops.compat._transformers import _model

    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            "model must be a causal language model or another PreTrainedModel of transformers, "
            f"got {type(model).__name__}"
        )
    if sparse is not None and not attention:
        raise ValueError("sparse needs attention=True")
    _model.patch(model, attention=attention, loss=loss, sparse=sparse)
    return model
