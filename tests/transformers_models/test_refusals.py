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


def test_attention_of_its_own_still_gets_the_loss():
    model, tokens = build("bloom"), random_tokens("cpu")
    expected = step(model, tokens)
    with refused("attention interface"):
        patch_transformers(model)
    assert model(tokens, labels=tokens).logits is not None
    assert_same(step(patch_transformers(model, attention=False), tokens), expected)


def test_argument_that_the_models_own_attention_would_read(monkeypatch):
    patched, _ = pair("llama")
    source = sys.modules[type(patched).__module__]
    monkeypatch.setattr(source, "eager_attention_forward", lambda *_, head_mask: None)
    with refused("the argument head_mask"):
        patched(random_tokens("cpu"), head_mask=torch.ones(4))


OFFSETS = {"cu_seq_lens_q": torch.tensor([0, 19]), "cu_seq_lens_k": torch.tensor([0, 19])}


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"block_indices": torch.zeros(1, 19, 2)}, "the argument block_indices"),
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
