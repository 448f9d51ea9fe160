"""What the patch does not understand is an error, never another result."""

import sys

import pytest
import torch

from tests.transformers_models.models import assert_same, build, pair, random_tokens, refused, step
from thinops.compat import patch_transformers


def test_other_kinds_of_model():
    with pytest.raises(TypeError, match="PreTrainedModel"):
        patch_transformers(torch.nn.Linear(2, 2))


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"thinops\[transformers\]"):
        patch_transformers(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gpt_oss", {"num_local_experts": 4}, "attention sinks"),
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


OFFSETS = {"cu_seq_lens_q": torch.tensor([0, 19]), "cu_seq_lens_k": torch.tensor([0, 19])}


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"s_aux": torch.zeros(4)}, "attention sinks"),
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
