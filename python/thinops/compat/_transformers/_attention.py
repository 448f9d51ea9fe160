"""Our attention behind transformers' attention and mask interfaces.

A model asks the mask interface for each kind of layer's mask once in a forward pass. Ours answers
with a description in place of a [B, 1, TQ, TK] tensor, and the layers hand that to `attend`.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from thinops.ops.attention import attention

NAME = "thinops"

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_MASK_COMBINATORS = {"and_masks", "remap_positions_for_packed_sequence"}
_MASK_RULES = {"causal_mask_function", "sliding_window_overlay", "packed_sequence_mask_function"}
# A model passes the caller's keyword arguments on to every layer. These are meant for others.
_BYSTANDERS = {
    "cache_position",
    "labels",
    "logits_to_keep",
    "max_length_k",
    "max_length_q",
    "num_items_in_batch",
    "seq_idx",
    "shift_labels",
    "token_type_ids",
}


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"thinops' attention for transformers does not support {what}. "
        "patch_transformers(model, attention=False) keeps the model's own."
    )


@dataclass
class Documents:
    """Sequences packed in the batch's rows, laid end to end."""

    offsets: tuple[Tensor, Tensor]
    tokens: Tensor | None = None  # the places that are not padding, if any is


@dataclass
class CausalMask:
    """A causal mask whose last query lines up with its last key."""

    window: int | None
    keys: Tensor | None  # [B, TK], False for padding
    # Found by the first layer, since only layers are told the positions. Empty until then.
    documents: list[Documents | None] = field(default_factory=list)
    ndim: ClassVar[int] = 4  # how transformers tells a finished mask from a padding mask

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(f"a model that uses .{name} of its mask")


def _check_rule(rule: Any) -> None:
    """transformers builds a mask from nested closures, which their makers' names identify."""
    name = getattr(rule, "__qualname__", repr(rule)).partition(".")[0]
    if name in _MASK_COMBINATORS:
        held = inspect.getclosurevars(rule).nonlocals
        for part in held.get("mask_functions") or [held.get("mask_function")]:
            _check_rule(part)
    elif name not in _MASK_RULES:
        _refuse(f"a mask made with {name}")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def describe_mask(**request: Any) -> Any:
    padding, start = request.get("attention_mask"), request["kv_offset"]
    if isinstance(padding, CausalMask):  # generate() made it ahead of the forward pass
        return padding
    _check_rule(request["mask_function"])
    end = start + request["kv_length"]
    if torch.is_tensor(request["q_offset"]) or request["q_offset"] + request["q_length"] != end:
        # A static cache, whose keys run past the last query.
        request["allow_is_causal_skip"] = False
        return sdpa_mask(**request)
    if padding is not None:
        if padding.ndim != 2 or padding.shape[1] < end:
            raise ValueError(
                f"attention_mask must have shape [B, {end}], got {tuple(padding.shape)}"
            )
        padding = padding[:, start:end]
    keys = None if padding is None or padding.all() else padding
    return CausalMask(request.get("local_size"), keys)


def _documents_from_positions(positions: Tensor, keys: Tensor | None, batch: int) -> Any:
    """None if each row holds one document."""
    if positions.ndim != 2:
        _refuse(f"position_ids of shape {tuple(positions.shape)}")
    length = positions.shape[1]
    positions = positions.expand(batch, length).flatten()
    places = torch.arange(len(positions), device=positions.device)
    if keys is None:
        restarts = positions.diff() != 1
    else:  # positions may or may not count the padding between two tokens
        places = places[keys[:, -length:].flatten()]
        restarts = positions[places].diff() <= 0
    new_row = (places // length).diff() > 0
    if not (restarts & ~new_row).any():
        return None
    starts = (restarts | new_row).nonzero()[:, 0] + 1
    offsets = torch.cat([starts.new_zeros(1), starts, starts.new_full((1,), len(places))])
    return Documents((offsets, offsets), None if keys is None else places)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _find_documents(
    mask: CausalMask, q: Tensor, k: Tensor, positions: Any, cu_q: Any, cu_k: Any
) -> Any:
    if cu_q is not None or cu_k is not None:
        if cu_q is None or cu_k is None:
            raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
        if mask.keys is not None:
            _refuse("cu_seq_lens_q together with padding")
        return Documents((cu_q.to(q.device), cu_k.to(q.device)))
    if positions is None or q.shape[1] == 1:
        return None
    documents = _documents_from_positions(positions, mask.keys, len(q))
    if documents and q.shape[1] != k.shape[1]:
        _refuse("position_ids that restart after cached tokens")
    return documents


def _attend_within(documents: Documents, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    rows = [x.flatten(0, 1)[None] for x in (q, k, v)]
    if documents.tokens is not None:
        rows = [x.index_select(1, documents.tokens) for x in rows]
    o = attention(*rows, cu_seqlens=documents.offsets, **options)[0]
    if documents.tokens is not None:
        o = o.new_zeros(len(q) * q.shape[1], *o.shape[1:]).index_copy(0, documents.tokens, o)
    return o.unflatten(0, q.shape[:2])


def _check_extras(module: nn.Module, extras: dict[str, Any]) -> None:
    if extras.get("is_causal") is False or not getattr(module, "is_causal", True):
        _refuse("layers that are not causal")
    if extras.get("output_attentions"):
        _refuse("output_attentions")
    if "position_ids" not in extras:
        _refuse(f"{type(module).__name__}, which hides position_ids and so any packed documents")
    for name, value in extras.items():
        if torch.is_tensor(value) and name != "position_ids" and name not in _BYSTANDERS:
            _refuse("attention sinks" if name == "s_aux" else f"the argument {name}")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CausalMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [B, heads, T, D] and gives [B, T, heads, D]. The mask alone decides the window."""
    _check_extras(module, extras)
    mask = attention_mask
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "dropout_p": dropout}
    if not isinstance(mask, CausalMask):
        if mask is None or mask.ndim != 4:
            _refuse("a model or a cache that bypasses transformers' mask interface")
        if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
            _refuse("cu_seq_lens_q together with a 4-D mask or a static cache")
        return attention(q, k, v, mask=mask, **options).contiguous(), None

    options |= {"causal": True, "window": None if mask.window is None else (mask.window - 1, 0)}
    if not mask.documents:
        packing = extras["position_ids"], cu_seq_lens_q, cu_seq_lens_k
        mask.documents.append(_find_documents(mask, q, k, *packing))
    if documents := mask.documents[0]:
        return _attend_within(documents, q, k, v, **options).contiguous(), None
    keys = None if mask.keys is None else mask.keys[:, None, None]
    return attention(q, k, v, mask=keys, **options).contiguous(), None


def check(model: Any) -> None:
    config = model.config
    if config.sub_configs or getattr(config, "is_encoder_decoder", False):
        _refuse(f"{type(model).__name__}, which has more parts than a text decoder")
    if not model.is_backend_compatible():
        _refuse(f"{type(model).__name__}, which does not use transformers' attention interface")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        _refuse(f"layers of type {', '.join(sorted(others))}")
    if getattr(model, "_is_stateful", False):
        _refuse("recurrent layers, through which packed documents would see each other")
    if any(getattr(module, "sinks", None) is not None for module in model.modules()):
        _refuse("attention sinks")


def patch(model: Any) -> None:
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:  # transformers only logs a warning
        _refuse(f"{type(model).__name__}, whose attention cannot be replaced")


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, describe_mask)
