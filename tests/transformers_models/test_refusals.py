"""What the patch does not understand is an error, never another result."""

import sys

import pytest
import torch

from tests.transformers_models.models import assert_same, build, pair, random_tokens, step
from thinops.compat import patch_transformers


def refused(reason):
    return pytest.raises(NotImplementedError, match=reason)


def test_other_kinds_of_model():
    for model in (torch.nn.Linear(2, 2), build("llama").model):
        with pytest.raises(TypeError, match="causal language model"):
            patch_transformers(model)


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"thinops\[transformers\]"):
        patch_transformers(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gpt_oss", {"num_local_experts": 4}, "attention sinks"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("bloom", {}, "attention interface"),
    ],
)
def test_unusual_attention_still_gets_the_loss(kind, options, reason):
    model, tokens = build(kind, **options), random_tokens("cpu")
    expected = step(model, tokens)
    with refused(reason):
        patch_transformers(model)
    assert model(tokens, labels=tokens).logits is not None
    assert_same(step(patch_transformers(model, attention=False), tokens), expected)


def test_model_that_edits_its_mask():
    patched, _ = pair("doge")
    with refused("of its mask"):
        patched(random_tokens("cpu"))


def test_bidirectional_attention():
    patched, _ = pair("gemma3_text", use_bidirectional_attention=True)
    with refused("a mask made with"):
        patched(random_tokens("cpu"))


OFFSETS = {"cu_seq_lens_q": torch.tensor([0, 19]), "cu_seq_lens_k": torch.tensor([0, 19])}


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"s_aux": torch.zeros(4)}, "attention sinks"),
        ({"position_bias": torch.zeros(4, 19, 19)}, "the argument position_bias"),
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.arange(19)[None] > 2, **OFFSETS}, "with padding"),
        ({"attention_mask": torch.zeros(1, 1, 19, 19), **OFFSETS}, "4-D mask"),
    ],
)
def test_unusual_arguments(inputs, reason):
    patched, plain = pair("llama")
    tokens = random_tokens("cpu", batch=1)
    with refused(reason):
        patched(tokens, labels=tokens, **inputs)
    assert_same(patched(tokens).logits, plain(tokens).logits)


def test_positions_that_restart_after_a_cache():
    patched, _ = pair("llama")
    tokens = random_tokens("cpu", 1, 4)
    cache = patched(tokens).past_key_values
    with refused("restart after cached tokens"):
        patched(tokens, past_key_values=cache, position_ids=torch.tensor([[4, 5, 0, 1]]))


def wrap_head(model):
    model.lm_head = torch.nn.Sequential(model.lm_head)


def hook_head(model):
    model.lm_head.register_forward_hook(lambda head, inputs, logits: logits + 1)


@pytest.mark.parametrize(("spoil", "reason"), [(wrap_head, "Sequential"), (hook_head, "hooks")])
def test_unusual_head(spoil, reason):
    patched, plain = pair("llama")
    spoil(patched)
    spoil(plain)
    with refused(reason):
        step(patched, random_tokens("cpu"))
    with refused(reason):
        patch_transformers(plain)
    assert plain.config._attn_implementation == "eager"


def test_custom_loss_function():
    model = build("llama")
    model.loss_function = lambda logits, **_: logits.sum()
    with refused("loss_function"):
        patch_transformers(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda z: z + 1,
        lambda z: z[..., :50],
        lambda z: z.clamp(max=1),
        lambda z: z * torch.ones(97),
        lambda z: z * -1,
        lambda z: z.tanh().tanh(),
        torch.sigmoid,
    ],
)
def test_model_that_does_more_with_its_logits(change):
    model = build("llama")
    model.forward = lambda tokens, labels: change(model.lm_head(model.model(tokens)[0]))
    with refused("loss=False"):
        step(patch_transformers(model), random_tokens("cpu"))
