"""The example prints the losses of the dense model and of the patched one."""

import pytest
import torch

import thinops

transformers = pytest.importorskip("transformers")

WORDS = [f"w{n}" for n in range(97)]


@pytest.fixture
def saved(tmp_path):
    """A model's folder, a text, and its tokens."""
    import tokenizers

    from tests.transformers_models.models import build

    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, WORDS[0])
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    build("llama").save_pretrained(tmp_path)
    tokens = torch.randint(97, (1, 140))
    (tmp_path / "text").write_text(" ".join(WORDS[n] for n in tokens[0]))
    return str(tmp_path), str(tmp_path / "text"), tokens[:, :128]


@pytest.mark.parametrize("more", [[], ["--train"]])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_losses(saved, capsys, device, more):
    from examples import choose_blocks

    folder, text, tokens = saved
    options = ["--tokens=128", "--block-size=16", f"--device={device}", "--block-counts", "8", "3"]
    choose_blocks.main([folder, text, *options, *more])
    losses = [float(line.split()[2]) for line in capsys.readouterr().out.splitlines()[2:]]

    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    tokens = tokens.to(device)

    def loss():
        logits = model(tokens).logits[0, 63:-1].float()
        return torch.nn.functional.cross_entropy(logits, tokens[0, 64:]).item()

    dense = loss()
    thinops.compat.patch_transformers(model, sparse={"block_counts": 3, "block_size": 16})
    assert losses == pytest.approx([dense, dense, loss()], abs=1e-3 if device == "cpu" else 0.05)
    assert losses[2] != losses[0]


def test_a_short_text(saved):
    from examples import choose_blocks

    with pytest.raises(SystemExit, match="has 140 tokens"):
        choose_blocks.main(saved[:2])
