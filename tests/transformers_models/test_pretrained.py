"""A real model learns the same with the patch. Skipped unless the model has been downloaded."""

import pytest
import torch
import transformers

from thinops.compat import patch_transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "user", "content": "What colour is a quoggle?"},
    {"role": "assistant", "content": "A quoggle is mostly mauve."},
]


def fine_tune(model, tokens):
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < tokens.shape[1] - 10, -100)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=2e-3)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(tokens.to(model.device), labels=labels.to(model.device)).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_fine_tuning(place):
    def load():
        options = {"local_files_only": True, "dtype": torch.float32}
        return transformers.AutoModelForCausalLM.from_pretrained(NAME, **options).to(place)

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, local_files_only=True)
        plain = load()
    except OSError:
        pytest.skip(f"needs `hf download {NAME}`")
    tokens = tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    expected = fine_tune(plain, tokens)
    assert expected[-1] < 0.8 * expected[0]
    assert fine_tune(patch_transformers(load()), tokens) == pytest.approx(expected, rel=1e-3)
