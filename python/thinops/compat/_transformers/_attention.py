"""Our attention behind transformers' attention interface."""

import copy
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from thinops.compat._transformers import _indexer, _sparse
from thinops.compat._transformers._call import NAME, PACKING, packing_in
from thinops.compat._transformers._errors import refuse, refuse_sparse
from thinops.compat._transformers._masks import Mask, describe_mask
from thinops.compat._transformers._paged import is_paged, read_pages
from thinops.compat._transformers._tokens import checked_causal
from thinops.ops.attention import attention


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _reads(source: str, argument: str) -> bool:
    """Whether the model's own attention takes this argument. Layers pass on all of the caller's."""
    eager = getattr(sys.modules.get(source), "eager_attention_forward", None)
    return eager is not None and argument in inspect.signature(eager).parameters


def _check_extras(module: nn.Module, extras: dict[str, Any]) -> None:
    if extras.get("output_attentions"):
        refuse("output_attentions")
    for name, value in extras.items():
        if (
            isinstance(value, Tensor)
            and name not in PACKING
            and _reads(type(module).__module__, name)
        ):
            refuse(f"the argument {name}")


def _both(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Tensor:
    """`sinks` is [heads], or [B, TQ, heads] where each token has its own."""
    if sinks is None or sinks.ndim == 1:
        return attention(q, k, v, sinks=sinks, **options)
    o, lse = attention(q, k, v, return_lse=True, **options)
    return (o * (lse - sinks).sigmoid()[..., None]).to(o.dtype)


def _attend_packed(mask: Mask, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    assert mask.offsets is not None
    rows = [x.flatten(0, 1)[None] for x in (q, k, v)]
    if options["sinks"] is not None and options["sinks"].ndim > 1:
        rows.append(options.pop("sinks").flatten(0, 1)[None])
    offsets = mask.offsets[0].to(q.device), mask.offsets[1].to(q.device)
    keys = None if mask.keys is None else mask.keys[:, : k.shape[1]].reshape(1, 1, 1, -1)
    return _attention(*rows, mask=keys, cu_seqlens=offsets, **options)[0].unflatten(0, q.shape[:2])


def _attend_described(
    mask: Mask, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    if k.shape[1] != mask.shape[3] and (mask.causal or mask.window or mask.offsets):
        refuse(f"{k.shape[1]} keys under a mask that was made for {mask.shape[3]}")
    odd_documents = mask.starts is not None and (mask.offsets is None or bias is not None)
    if mask.allowed is not None or odd_documents:
        return _attention(q, k, v, mask=_both(mask.visible(), bias), **options)
    keys = None if mask.keys is None else mask.keys[:, None, None]
    keys = _both(keys, bias)
    if isinstance(mask.end, Tensor):
        options["key_lengths"] = mask.end.reshape(1).repeat(len(q))
    elif mask.end is not None:
        k, v = k[:, : mask.end], v[:, : mask.end]
        keys = None if keys is None else keys[..., : mask.end]
    options = {"causal": mask.causal, "window": mask.window, **options}
    if mask.offsets is not None:
        return _attend_packed(mask, q, k, v, **options)
    return _attention(q, k, v, mask=keys, **options)


def _only(indices: Tensor, mask: Mask) -> Tensor:
    """Narrows the mask to the [B, TQ, n] keys that an indexer chose."""
    columns = mask.shape[3]
    chosen = indices.new_zeros((*indices.shape[:2], columns + 1), dtype=torch.bool)
    chosen = chosen.scatter(2, indices.long().where(indices >= 0, columns), True)
    return mask.visible() & chosen[:, None, :, :columns]


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    block_indices: Any = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [B, heads, T, D] and gives [B, T, heads, D]. The mask alone decides the window."""
    _check_extras(module, extras)
    mask = attention_mask
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "dropout_p": dropout}
    options["sinks"] = s_aux if sinks is None else sinks[..., 0].transpose(1, 2)
    if (sparsity := getattr(module, "_thinops_sparsity", None)) is not None:
        _sparse.check(q, v, options)
        if position_bias is not None or indices is not None:
            refuse_sparse("a position bias or an indexer")
    if is_paged(extras):
        if position_bias is not None or indices is not None or block_indices is not None:
            refuse("a position bias or an indexer over a paged cache")
        k, v, paging = read_pages(module, k, v, extras, gather=sparsity is not None)
        if sparsity is not None:
            return _sparse.attend_packed(sparsity, q, k, v, paging["cu_seqlens"], options), None
        return _attention(q, k, v, **paging, **options).contiguous(), None
    packing = packing_in(extras)
    if isinstance(block_indices, _indexer.Index):
        mask = mask if block_indices.mask is None else block_indices.mask
    elif block_indices is not None:
        refuse("the argument block_indices")
    if mask is None and (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        mask = Mask((len(q), 1, q.shape[1], k.shape[1]), q.dtype, q.device)
    if isinstance(mask, Mask):
        mask = mask.with_documents(packing)
    if block_indices is not None:
        mask = checked_causal(mask, k.shape[1])
        return _indexer.attend(module.indexer, block_indices, mask, q, k, v, options), None
    if sparsity is not None:
        o = _sparse.attend(sparsity, checked_causal(mask, k.shape[1]), q, key, v, options)
        if o is not None:
            return o.contiguous(), None
    if isinstance(mask, Mask):
        if indices is None:
            return _attend_described(mask, q, k, v, position_bias, **options).contiguous(), None
        mask = _only(indices, mask)
    elif mask is not None and mask.ndim == 2:
        refuse("a model that bypasses transformers' mask interface")
    elif mask is not None and ("cu_seq_lens_q" in packing or "cu_seq_lens_k" in packing):
        refuse("cu_seq_lens_q together with a 4-D mask")
    return _attention(q, k, v, mask=_both(mask, position_bias), **options).contiguous(), None


def _configs(module: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in vars(module).items() if isinstance(x, PreTrainedConfig)}


def _uses_the_interface(module: Any) -> bool:
    sources = {kind.__module__ for kind in type(module).__mro__} - {PreTrainedModel.__module__}
    return any(hasattr(sys.modules.get(name), "ALL_ATTENTION_FUNCTIONS") for name in sources)


def replaceable(model: nn.Module) -> list[Any]:
    """The configs to switch. Image and sound encoders beside a text model keep their attention."""
    parts = [(module, config) for module in model.modules() for config in _configs(module).values()]
    configs = [config for module, config in parts if _uses_the_interface(module)]
    return [config for config in configs if hasattr(config, "vocab_size")] or configs


def check(model: Any) -> None:
    if not replaceable(model):
        refuse(f"{type(model).__name__}, which does not use transformers' attention interface")


def patch(model: Any) -> None:
    copies: dict[int, Any] = {}  # other models may have been built from the same config
    for module in model.modules():
        for name, config in _configs(module).items():
            vars(module)[name] = copy.deepcopy(config, copies)
    for config in (model.config, *replaceable(model)):
        config._attn_implementation_internal = NAME  # the property would set its sub-configs too
    _indexer.rebind(model)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, describe_mask)
