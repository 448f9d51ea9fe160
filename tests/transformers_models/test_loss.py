"""The logits are not formed, whatever wraps the head or asks for the loss."""

import copy
import sys
import warnings
from unittest import mock

import pytest
import torch
import transformers

from tests.transformers_models.models import (
    VOCABULARY,
    Operations,
    assert_same,
    build,
    pair,
    random_tokens,
    step,
)
from thinops.compat import patch_transformers


def forms_logits(seen):
    return any(shape in seen.shapes for shape in ((19, VOCABULARY), (38, VOCABULARY)))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("skip", [False, True])
def test_skip_logits(training, skip):
    patched, plain = (model.train(training) for model in pair("gemma2"))
    tokens = random_tokens("cpu")
    with Operations() as seen, torch.set_grad_enabled(training):
        ours = patched(tokens, labels=tokens, skip_logits=skip)
    theirs = plain(tokens, labels=tokens)
    assert forms_logits(seen) != skip
    assert_same((ours.loss, ours.logits), (theirs.loss, None if skip else theirs.logits))


def test_skip_logits_needs_labels_of_either_kind():
    patched, plain = pair("llama")
    tokens = random_tokens("cpu")
    with pytest.raises(ValueError, match="needs labels"):
        patched(tokens, skip_logits=True)
    loss = patched(tokens, shift_labels=tokens, skip_logits=True).loss
    assert_same(loss, plain(tokens, labels=tokens, shift_labels=tokens).loss)


@pytest.mark.parametrize(("prompt", "rows"), [(1, 38), (12, 14), (19, 0)])
def test_a_long_prompt_is_left_out_of_the_products(prompt, rows):
    patched, plain = pair("llama")
    tokens = random_tokens("cpu")
    inputs = {
        "labels": tokens.masked_fill(torch.arange(19) < prompt, -100),
        "num_items_in_batch": 9,
    }
    with Operations() as seen:
        patched(tokens, **inputs)
    assert ("aten::index_select" in seen.names and (rows, 64) in seen.shapes) == (rows < 38)
    assert_same(step(patched, tokens, **inputs), step(plain, tokens, **inputs))


ADAPTERS = {
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "adapted head": {"target_modules": ["q_proj", "lm_head"], "r": 3, "lora_dropout": 0.2},
    "some rows": {"target_modules": ["q_proj"], "trainable_token_indices": {"lm_head": [3, 5]}},
    "decomposed": {"target_modules": ["lm_head"], "use_dora": True},  # not a sum of products
    "with a bias": {"target_modules": ["lm_head"], "lora_bias": True},
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("how", ADAPTERS)
def test_peft(warned, how, patch_first):
    peft = pytest.importorskip("peft")
    plain = build("phi" if how == "with a bias" else "gemma2", tie_word_embeddings=False)
    base = copy.deepcopy(plain)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **ADAPTERS[how])
    patched = peft.get_peft_model(patch_transformers(base) if patch_first else base, config)
    patch_transformers(base)
    plain = peft.get_peft_model(plain, config)
    plain.load_state_dict(patched.state_dict())
    tokens, results = random_tokens("cpu"), []
    for model in (patched, plain):
        torch.manual_seed(1)
        results.append(step(model.train(), tokens))
    assert_same(*results)
    with Operations() as seen:
        patched(tokens, labels=tokens)
    assert forms_logits(seen) == bool(warned()) == (how == "decomposed")
    with patched.disable_adapter(), plain.disable_adapter():
        assert_same(*(model(tokens, labels=tokens).loss for model in (patched, plain)))


@pytest.mark.parametrize(("kind", "bf16"), [("gemma2", False), ("mixtral", False), ("llama", True)])
def test_trainers_label_smoothing(tmp_path, kind, bf16):
    accelerate = pytest.importorskip("accelerate")
    tokens = random_tokens("cpu", batch=4)
    labels = tokens.masked_fill(torch.rand(4, 19) < 0.1, -100)
    rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        label_smoothing_factor=0.2, optim="sgd", learning_rate=0.5, use_cpu=True,
        save_strategy="no", disable_tqdm=True, bf16=bf16,
    )  # fmt: skip
    results = []
    for is_plain, model in enumerate(pair(kind)):
        with Operations() as seen:
            loss = transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
        assert forms_logits(seen) == is_plain
        results.append((loss, model.state_dict()))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    if bf16:
        assert results[0][0] == pytest.approx(results[1][0], rel=1e-2)
    else:
        assert_same(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("patch_first", [False, True])
def test_ligers_norms_and_mlp(patch_first):
    liger = pytest.importorskip("liger_kernel.transformers")
    model, tokens = build("llama", "cuda"), random_tokens("cuda")
    expected = step(model, tokens)
    if patch_first:
        patch_transformers(model)
    source = sys.modules[type(model).__module__]
    with mock.patch.dict(vars(source)):  # Liger also replaces the module's classes
        liger.apply_liger_kernel_to_llama(model=model, rope=False, fused_linear_cross_entropy=False)
    if not patch_first:
        patch_transformers(model)
    assert model(tokens, labels=tokens).logits is None
    assert_same(step(model, tokens), expected)


@pytest.fixture
def warned(monkeypatch):
    from thinops.compat._transformers import _logits

    monkeypatch.setattr(_logits, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if "whole logits" in str(w.message)]


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def subclass_head(model):
    model.lm_head.__class__ = Doubled


def hook_head(model):
    model.lm_head.register_forward_hook(lambda head, inputs, logits: logits + 1)


def own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("spoil", "reason"), [(subclass_head, "Doubled"), (hook_head, "hooks"), (own_loss, "its own")]
)
def test_forming_the_logits_warns_once(warned, spoil, reason, patch_first):
    plain, tokens = build("llama"), random_tokens("cpu")
    patched = patch_transformers(copy.deepcopy(plain)) if patch_first else copy.deepcopy(plain)
    spoil(plain)
    spoil(patched)
    patch_transformers(patched)
    for _ in range(2):
        assert_same(step(patched, tokens), step(plain, tokens))
    assert len(warned()) == 1 and reason in warned()[0]


def hide_a_class(z):
    z[..., 0] = -50.0
    return z * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda z: z * 2 + 1,
        lambda z: torch.cat([z, z], -1),
        lambda z: z.clamp(max=1),
        lambda z: torch.arange(97) * z / 97,
        lambda z: z / -2,
        lambda z: (z / 3).tanh().tanh() * 3,
        hide_a_class,
    ],
)
def test_model_that_does_more_with_its_logits(warned, change):
    class Model(transformers.LlamaForCausalLM):
        def forward(self, tokens, labels):
            logits = change(self.lm_head(self.model(tokens)[0]))
            loss = self.loss_function(logits, labels, logits.shape[-1])
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    plain, tokens = Model(build("llama").config), random_tokens("cpu")
    assert_same(step(patch_transformers(copy.deepcopy(plain)), tokens), step(plain, tokens))
    assert len(warned()) == 1
