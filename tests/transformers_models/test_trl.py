"""TRL's own trainers and functions, with and without `patch_trl`."""

import copy

import pytest
import tokenizers
import torch
import transformers

import thinops
from tests.loss.helpers import head, pair, trainable
from tests.transformers_models.models import VOCABULARY, build
from thinops.ops import _layer

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
utils = pytest.importorskip("trl.trainer.utils")
distillation = pytest.importorskip("trl.trainer.distillation_trainer")

TEXTS = ["5 6 7", "8 9 10 11 12", "13 14", "15 16 17 18"]
PROMPTS = {"prompt": TEXTS}
ANSWERS = [f" {text}" for text in reversed(TEXTS)]
SAMPLING = {"max_completion_length": 4, "temperature": 0.7}
TRAINERS = {
    "SFT": ("gemma2", PROMPTS | {"completion": ANSWERS}, {}),
    "DPO": (
        "granite",
        PROMPTS | {"chosen": ANSWERS, "rejected": ANSWERS[::-1]},
        {"use_weighting": True},
    ),
    "GRPO": ("llama", PROMPTS, SAMPLING | {"num_generations": 2}),
    "Distillation": ("gemma2", PROMPTS, SAMPLING | {"beta": 0.5}),
}


@pytest.fixture(autouse=True)
def _restore(monkeypatch):
    for module, name in (
        (utils, "_ChunkedLogProbFunction"),
        (distillation, "_chunked_divergence_loss"),
    ):
        monkeypatch.setattr(module, name, getattr(module, name))


@pytest.fixture
def calls(monkeypatch):
    """Gains an item whenever a call reaches thinops' output layer."""
    seen, checked = [], _layer.checked
    monkeypatch.setattr(_layer, "checked", lambda *args: seen.append(1) or checked(*args))
    return seen


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "2")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )


def reward(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def train(name, folder):
    """Two steps. Gives what was logged, and the weights."""
    kind, columns, options = TRAINERS[name]
    torch.manual_seed(0)
    model = build(kind)
    others = {
        "DPO": {"ref_model": copy.deepcopy(model)},
        "GRPO": {"reward_funcs": reward},
        "Distillation": {"teacher_model": build("cohere", hidden_size=32)},
    }
    arguments = getattr(trl, f"{name}Config")(
        output_dir=str(folder), use_cpu=True, bf16=False, max_steps=2, logging_steps=1,
        per_device_train_batch_size=4, optim="sgd", learning_rate=0.1, save_strategy="no",
        report_to=[], disable_tqdm=True, **options,
    )  # fmt: skip
    trainer = getattr(trl, f"{name}Trainer")(
        model=model,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
        **others.get(name, {}),
    )
    trainer.train()
    steps = trainer.state.log_history[:2]
    return [
        {k: v for k, v in step.items() if "time" not in k} for step in steps
    ], model.state_dict()


@pytest.mark.parametrize("name", TRAINERS)
def test_trainer(name, calls, tmp_path):
    expected = train(name, tmp_path)
    assert not calls and all(step["grad_norm"] > 0 for step in expected[0])
    thinops.compat.patch_trl()
    torch.testing.assert_close(train(name, tmp_path), expected, rtol=1e-4, atol=2e-5)
    assert len(calls) >= 2


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("support", [False, True])
def test_every_output(calls, cap, support):
    x, target, weight, bias = head((9,), 40, 16, torch.float32, "cpu")
    target, scores = target.clamp(min=0), torch.randint(-1, 40, (9, 30))
    outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    support_ids = torch.arange(40).repeat(9, 1) if support else None

    def evaluate():
        leaves = trainable(x, weight, bias)
        arguments = (target, 0.7, 16, cap, 1.5, outputs, support_ids, scores)
        results = utils._ChunkedLogProbFunction.apply(*leaves, *arguments)
        total = results[0].sum() + 2 * results[1].sum() + results[5].mean()
        return results, torch.autograd.grad(total, leaves)

    expected = evaluate()
    thinops.compat.patch_trl()
    torch.testing.assert_close(evaluate(), expected, rtol=1e-4, atol=2e-5)
    assert bool(calls) != support


@pytest.mark.parametrize("beta", [0.0, 1.0])
@pytest.mark.parametrize("counted", [0.0, 0.6])
def test_divergence_with_caps(beta, counted):
    student, teacher = pair((2, 5), 40, 16, torch.float32, "cpu")
    mask = (torch.rand(2, 5) < counted).long()

    def evaluate():
        x, weight, bias = leaves = trainable(*student)
        inputs = (x, teacher[0], weight, teacher[1], mask, beta, None, bias, teacher[2])
        results = distillation._chunked_divergence_loss(*inputs, 2.0, 0.5, 3.0, 1.0, 0.7)
        return results, torch.autograd.grad(results[0], leaves)

    expected = evaluate()
    thinops.compat.patch_trl()
    torch.testing.assert_close(evaluate(), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("divergence", [False, True])
def test_padded_heads(calls, divergence):
    pytest.importorskip("trl", minversion="1.21")
    student, teacher = pair((2, 5), 40, 16, torch.float32, "cpu")
    target, mask = torch.randint(33, (10,)), torch.ones(2, 5)

    def evaluate():
        x, weight, bias = leaves = trainable(*student)
        if divergence:
            inputs = (x, teacher[0], weight, teacher[1], mask, 0.5, None, bias, teacher[2])
            results = distillation._chunked_divergence_loss(*inputs, vocab_size=33)
        else:
            options = (0.7, 16, None, 1.0, ("entropy", "mean_logits"), None, None, 33)
            results = utils._ChunkedLogProbFunction.apply(
                x.flatten(0, 1), weight, bias, target, *options
            )
        return results, torch.autograd.grad(results[0].sum(), leaves)

    expected = evaluate()
    thinops.compat.patch_trl()
    torch.testing.assert_close(evaluate(), expected, rtol=1e-4, atol=2e-5)
    assert calls


def test_patching_twice_changes_nothing():
    thinops.compat.patch_trl()
    patched = utils._ChunkedLogProbFunction, distillation._chunked_divergence_loss
    thinops.compat.patch_trl()
    assert (utils._ChunkedLogProbFunction, distillation._chunked_divergence_loss) == patched


@pytest.mark.parametrize("other", [None, lambda hidden, weight: None])
def test_unknown_version_is_left_alone(monkeypatch, other):
    monkeypatch.setattr(distillation, "_chunked_divergence_loss", other)
    before = utils._ChunkedLogProbFunction
    with pytest.warns(UserWarning, match="left alone"):
        thinops.compat.patch_trl()
    assert utils._ChunkedLogProbFunction is before
    assert distillation._chunked_divergence_loss is other
