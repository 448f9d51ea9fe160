"""The patched model's forward, which tells the masks and the head about the call."""

import functools
import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from thinops.compat._transformers import _attention, _cache, _documents, _head, _layers, _loss
from thinops.compat._transformers._call import NAME, Call, packing_in, thread
from thinops.compat._transformers._deferred import formed
from thinops.compat._transformers._errors import refuse
from thinops.compat._transformers._logits import Logits, warn_formed
from thinops.compat._transformers._paged import is_paged
from thinops.compat._transformers._recurrence import check_reset, other_layers
from thinops.compat._transformers._trainer import SMOOTHING


class Patch:
    """Lives in the model, so a copy or a pickle has its own, and unpickling imports this module."""

    sparse_layers: tuple[int, ...] = ()

    def __init__(self, model: Any, inner: Any, loss: bool) -> None:
        """`inner` is what had replaced the class's forward before us, if anything."""
        self.inner, self.loss = inner, loss
        forward = inner or MethodType(type(model).forward, model)
        self.is_stock = getattr(inspect.unwrap(forward), "__module__", "").startswith(
            ("transformers.", "liger_")
        )
        self.parameters = tuple(inspect.signature(forward).parameters)

    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        skip, smoothing = kwargs.pop("skip_logits", None), kwargs.pop(SMOOTHING, None)
        given = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        if skip and given.get("labels") is None and smoothing is None:
            if given.get("shift_labels") is None:
                raise ValueError("skip_logits=True needs labels or shift_labels")
            given["labels"] = kwargs["labels"] = given["shift_labels"]
        if skip is not None and "skip_logits" in self.parameters:  # Liger's forward
            kwargs["skip_logits"] = skip
        packing = {} if is_paged(given) else packing_in(given)
        call = Call(packing if self.is_stock else None)
        has_labels = given.get("labels") is not None or smoothing is not None
        if self.loss and (head := model.get_output_embeddings()) is not None:
            _head.patch(head)
            if has_labels and (model.training if skip is None else skip):
                _defer_logits(model, call, own_loss=smoothing is not None)
        _check_caches(given)
        if self.sparse_layers and not torch.is_grad_enabled():
            for cache in _caches(given):
                call.cache_layers = _cache.with_means(cache, self.sparse_layers)

        outer, thread.call = thread.call, call
        try:
            if self.inner is None:
                output = type(model).forward(model, *args, **kwargs)
            else:
                output = self.inner(*args, **kwargs)
        finally:
            thread.call = outer
        if not call.described and model.config._attn_implementation == NAME:
            _check_unmasked(model, given.get("attention_mask"), packing)
        if call.packed:
            for cache in _caches(output) + _caches(given):
                cache._thinops_packed = True
        if smoothing is not None:
            return _with_smoothed_loss(output, *smoothing)
        return _without_logits(output, bool(skip)) if skip or call.head is not None else output


def _caches(values: Any) -> list[Any]:
    values = tuple(values.values()) if isinstance(values, dict) else values
    return [x for x in values if isinstance(x, Cache)] if isinstance(values, tuple) else []


def _check_caches(given: dict[str, Any]) -> None:
    """A cache keeps no record of where its documents start."""
    for cache in _caches(given):
        if getattr(cache, "_thinops_packed", False):
            if cache.get_seq_length() > 0 and given.get("cu_seq_lens_k") is None:
                refuse("continuing from a cache that holds several documents in a row")
            cache._thinops_packed = False


def _check_unmasked(model: Any, mask: Any, packing: dict[str, Any]) -> None:
    """A model whose indexer makes its masks never shows us its documents."""
    positions = packing.get("position_ids")
    if positions is None or positions.ndim != 2 or positions.shape[1] == 1:
        return
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        return
    if layers := other_layers(model.config.get_text_config()):
        keys = None if mask is None else mask[:, -positions.shape[1] :].bool()
        positions = positions if keys is None else positions.expand_as(keys)
        check_reset(layers, _documents.restarts(positions, keys, 0), packing)


def _defer_logits(model: Any, call: Call, own_loss: bool) -> None:
    if not own_loss and model.loss_function is not _loss._loss:
        warn_formed("the model has a loss_function of its own")
        return
    call.head = model.get_output_embeddings()
    is_sharded = getattr(call.head, "_is_fsdp_managed_module", False)
    call.head_is_nested = is_sharded and not any(call.head is part for part in model.children())


def _without_logits(output: Any, always: bool) -> Any:
    def kept(x: Any) -> Any:
        return x.whole if isinstance(x, Logits) else x

    if isinstance(output, tuple):
        return tuple(None if always and i == 1 else kept(x) for i, x in enumerate(output))
    if not isinstance(output, dict):
        return formed(output)
    fields = {key: kept(x) for key, x in output.items() if not (always and key == "logits")}
    return type(output)(**fields)


def _with_smoothed_loss(output: Any, labels: Tensor, epsilon: float, count: Any) -> Any:
    logits = output[0] if isinstance(output, tuple) else output["logits"]
    loss = _loss.causal_loss(logits, labels, count, -100, shift=1, label_smoothing=epsilon)
    return CausalLMOutputWithPast(loss=loss)


@functools.cache
def _forward_like(original: Any) -> Any:
    def thinops_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._thinops.run(self, args, kwargs)

    # Trainer and generate() read the signature. With __wrapped__, accelerate would unwrap us.
    thinops_forward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    thinops_forward.__doc__ = original.__doc__
    return thinops_forward


def _bound_forward(model: Any) -> MethodType:
    return MethodType(_forward_like(type(model).forward), model)


def _replicate(model: Any) -> Any:
    replica = type(model)._replicate_for_data_parallel(model)
    if getattr(model.forward, "__func__", None) is _forward_like(type(model).forward):
        replica.forward = _bound_forward(replica)
    return replica


# Pickle stores a bound method as its name, and looks that up before it has filled the model.
PreTrainedModel.thinops_forward = property(_bound_forward)


def patch(model: Any, *, attention: bool, loss: bool, sparse: Any) -> None:
    if attention:
        _attention.check(model)
        chosen = _layers.choose(model, _attention.replaceable(model), sparse)
        _attention.patch(model)
        _layers.mark(model, chosen)
    if loss := loss and _loss.applies(model):
        _loss.patch(model)
    _patch_forward(model, loss)
    if attention:
        model._thinops.sparse_layers = tuple(module.layer_idx for module in chosen)


def _patch_forward(model: Any, loss: bool) -> None:
    if "_thinops" in vars(model):
        model._thinops.loss |= loss
        return
    inner = vars(model).pop("forward", None)  # so that pickle meets the Patch first
    if isinstance(inner, functools.partial) and inner.func is _loss._forward:
        inner, loss = inner.args[1], True
    model._thinops = Patch(model, inner, loss)
    model.forward = _bound_forward(model)
    model._replicate_for_data_parallel = functools.partial(_replicate, model)
