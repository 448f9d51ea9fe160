"""Tiny random models, and their comparison with transformers' own eager attention and loss."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import thinops

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # large enough for attention to be sharp and for the caps to bite
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
OPTIONS = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **WINDOWS},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 9,
        **WINDOWS,
    },
    "gemma3_text": WINDOWS,
    "mistral": {"sliding_window": 7},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.5},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "doge": {},  # computes with its mask
    "llama4_text": {
        "attention_chunk_size": 4,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 48,
    },
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, **WINDOWS},  # has sinks
    "mixtral": {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def build(kind, device="cpu", **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | OPTIONS.get(kind, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.to(device).train()


def pair(kind, device="cpu", **options):
    """A patched model, and an unpatched one with the same weights."""
    plain = build(kind, device, **options)
    return thinops.compat.patch_transformers(copy.deepcopy(plain)), plain


def random_tokens(device, batch=2, length=19):
    return torch.randint(1, VOCABULARY, (batch, length)).to(device)


def with_gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach(), **dict(zip(names, (p.grad for p in parameters), strict=True))}


def step(model, tokens, **inputs):
    """The loss and every gradient."""
    return with_gradients(model, model(tokens, **{"labels": tokens} | inputs).loss)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-5)


def alone(model, tokens, lengths):
    """The logits of the documents in `tokens`, each from a call of its own."""
    parts = tokens.reshape(1, -1).split(lengths, 1)
    return torch.cat([model(x).logits for x in parts], 1).view(*tokens.shape, -1)


def counting(*lengths):
    return torch.cat([torch.arange(n) for n in lengths])[None]


def refused(reason):
    return pytest.raises(NotImplementedError, match=reason)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.names.append(op.name())
        if torch.is_tensor(result):
            self.shapes.add(tuple(result.shape[-2:]))
        return result

    @property
    def linear_losses(self):
        """The forward calls, by whichever route."""
        return sum("::linear_cross_entropy" in x and "backward" not in x for x in self.names)
