"""Hugging Face transformers' causal language models on thinops. It is imported only on use."""

from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def patch_transformers(model: Model, *, attention: bool = True, loss: bool = True) -> Model:
    """Gives a causal language model of transformers our attention and our linear loss, in place.

    In training mode, a call with `labels=` then returns no logits. What the patch does not
    understand raises NotImplementedError, here or in the first call that meets it.

    Args:
        model: a text-only `...ForCausalLM`, not yet wrapped by PEFT, DDP or `torch.compile`.
        attention: whether to replace the attention.
        loss: whether to replace the output layer's product and the loss.

    Returns:
        `model`, whose parameters and state_dict are as they were.
    """
    try:
        from transformers import PreTrainedModel
    except ImportError as error:
        raise ImportError(
            "patch_transformers needs transformers: pip install 'thinops[transformers]'"
        ) from error
    from thinops.compat._transformers import _attention, _loss

    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise TypeError(
            f"model must be a causal language model of transformers, got {type(model).__name__}"
        )
    parts = [part for part, wanted in ((_attention, attention), (_loss, loss)) if wanted]
    for part in parts:  # so that a refused model is left as it was
        part.check(model)
    for part in parts:
        part.patch(model)
    return model
