"""A patched model's loss and gradients are those of the unpatched one."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F

import thinops
from tests.accuracy import assert_accurate
from tests.transformers_models.models import (
    OPTIONS,
    VOCABULARY,
    Operations,
    assert_same,
    build,
    pair,
    random_tokens,
    step,
    with_gradients,
)

each_family = pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma2"])


@pytest.mark.parametrize("kind", OPTIONS)
def test_loss_and_gradients(device, kind):
    patched, plain = pair(kind, device)
    tokens = random_tokens(device)
    assert_same(step(patched, tokens), step(plain, tokens))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(device, kind, autocast):
    """Over many batches: in one, a few elements of a bias decide both sides' largest errors."""
    patched, plain = pair(kind, device, initializer_range=0.05)
    batches = [random_tokens(device, length=70) for _ in range(16)]

    def gradients(model, dtype):
        model, steps = copy.deepcopy(model).bfloat16().to(dtype), []
        for tokens in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.float32):
                loss = model(tokens, labels=tokens).loss
            steps.append(with_gradients(model, loss))
        return {name: torch.stack([x[name] for x in steps]) for name in steps[0]}

    exact, dtype = gradients(plain, torch.float64), torch.float32 if autocast else torch.bfloat16
    ours, theirs = gradients(patched, dtype), gradients(plain, dtype)
    assert ours["loss"].dtype == theirs["loss"].dtype
    torch.testing.assert_close(ours.pop("loss"), exact["loss"].float(), rtol=1e-3, atol=0)
    for name, gradient in ours.items():
        assert_accurate(name, gradient, exact[name], theirs[name], 3)


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("loss", [False, True])
def test_neither_scores_nor_logits_are_formed(attention, loss):
    model = thinops.compat.patch_transformers(build("gemma2"), attention=attention, loss=loss)
    tokens = random_tokens("cpu")
    with Operations() as seen:
        output = model(tokens, labels=tokens)
    assert seen.names.count("thinops::attention") == 2 * attention
    assert seen.linear_losses == loss
    assert ((19, 19) not in seen.shapes) == attention
    assert ((19, VOCABULARY) not in seen.shapes) == loss == (output.logits is None)


@pytest.mark.parametrize("wrap", [int, torch.tensor, lambda n: torch.tensor([n])])
def test_micro_batches_add_up_to_their_batch(device, wrap):
    patched, plain = pair("llama", device)
    tokens = random_tokens(device)
    labels = tokens.clone()
    labels[0, :11] = -100
    count = wrap(int((labels[:, 1:] != -100).sum()))
    halves = zip(tokens.chunk(2), labels.chunk(2), strict=True)
    loss = sum(patched(x, labels=y, num_items_in_batch=count).loss for x, y in halves)
    assert_same(with_gradients(patched, loss), step(plain, tokens, labels=labels))


def test_labels_that_are_already_shifted():
    patched, plain = pair("llama")
    tokens, inputs = random_tokens("cpu"), {"shift_labels": random_tokens("cpu")}
    assert_same(step(patched, tokens, **inputs), step(plain, tokens, **inputs))


def test_head_with_a_bias():
    patched, plain = pair("phi")
    assert patched.lm_head.bias is not None
    tokens = random_tokens("cpu")
    assert_same(step(patched, tokens), step(plain, tokens))


@each_family
@pytest.mark.parametrize("padding", [slice(0, 6), slice(12, None), slice(5, 8), slice(0, 0)])
def test_padding(device, kind, padding):
    patched, plain = pair(kind, device)
    tokens = random_tokens(device)
    mask = torch.ones_like(tokens)
    mask[0, padding] = 0
    counted = mask * mask.roll(1, 1)  # a token, predicted from a token
    inputs = {"attention_mask": mask, "labels": tokens.masked_fill(counted == 0, -100)}
    assert_same(step(patched, tokens, **inputs), step(plain, tokens, **inputs))


def test_four_dimensional_mask(device):
    patched, plain = pair("gemma2", device)
    tokens, mask = random_tokens(device), torch.randn(2, 1, 19, 19, device=device)
    assert_same(*(step(model, tokens, attention_mask=mask) for model in (patched, plain)))


LENGTHS = [8, 1, 10, 3, 16]  # two rows of 19


def packed_inputs(how, tokens):
    positions = torch.cat([torch.arange(n) for n in LENGTHS]).view(2, 19).to(tokens.device)
    labels = tokens.masked_fill(positions == 0, -100)
    inputs = {"tokens": tokens, "labels": labels, "position_ids": positions}
    if how == "padded":
        inputs["attention_mask"] = torch.ones_like(tokens)
        return {
            name: F.pad(x, (2, 3), value=-100 if name == "labels" else 0)
            for name, x in inputs.items()
        }
    if how == "offsets":  # with positions that run on, to which rotary attention is indifferent
        offsets = torch.tensor([0, *LENGTHS]).cumsum(0).int().to(tokens.device)
        inputs = {"tokens": tokens.view(1, -1), "labels": labels.view(1, -1)}
        return inputs | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 16}
    extra = {"mask of ones": {"attention_mask": torch.ones_like(tokens)}, "cache": {}}
    return inputs | extra.get(how, {"use_cache": False})


@each_family
@pytest.mark.parametrize("how", ["positions", "cache", "mask of ones", "padded", "offsets"])
def test_packed_documents_train_as_if_alone(device, kind, how):
    patched, plain = pair(kind, device)
    tokens = random_tokens(device)
    count = sum(LENGTHS) - len(LENGTHS)
    alone = tokens.view(1, -1).split(LENGTHS, 1)
    loss = sum(plain(x, labels=x, num_items_in_batch=count).loss for x in alone)
    assert_same(step(patched, **packed_inputs(how, tokens)), with_gradients(plain, loss))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    patched, plain = pair("gemma2")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = packed_inputs("positions", random_tokens("cpu"))
    assert_same(step(patched, **inputs), step(plain, **inputs))


@pytest.mark.slow
def test_compiles():
    patched, plain = pair("mistral", num_hidden_layers=1)
    inputs = packed_inputs("positions", random_tokens("cpu"))
    torch.compiler.reset()
    patched.compile(backend="aot_eager")
    assert_same(step(patched, **inputs), step(plain, **inputs))


def test_dropout_acts_only_in_training():
    patched, plain = pair("llama", attention_dropout=0.5)
    tokens = random_tokens("cpu")
    assert not torch.equal(patched(tokens).logits, patched(tokens).logits)
    assert_same(patched.eval()(tokens).logits, plain.eval()(tokens).logits)


def test_evaluation_returns_logits_too(device):
    tokens = random_tokens(device)
    ours, theirs = (model.eval()(tokens, labels=tokens) for model in pair("gemma2", device))
    assert_same((ours.loss, ours.logits), (theirs.loss, theirs.logits))


def test_tuple_output():
    tokens = random_tokens("cpu")
    ours, theirs = (model(tokens, labels=tokens, return_dict=False) for model in pair("llama"))
    assert len(ours) == len(theirs) and ours[1] is None
    assert_same(ours[0], theirs[0])


@each_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(device, kind, cache):
    tokens = random_tokens(device, length=8)
    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": mask, "cache_implementation": cache, "disable_compile": True}
    ours, theirs = (model.eval().generate(tokens, **options) for model in pair(kind, device))
    assert_same(ours.logits, theirs.logits)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), thinops.compat.patch_transformers],
)
def test_copied_or_patched_again(duplicate):
    patched, plain = pair("llama")
    patched, tokens = duplicate(patched), random_tokens("cpu")
    assert patched(tokens, labels=tokens).logits is None
    assert inspect.signature(patched.forward) == inspect.signature(plain.forward)
    assert_same(step(patched, tokens), step(plain, tokens))


def test_saved_model_loads_without_the_patch(tmp_path):
    patched, plain = pair("llama")
    patched.save_pretrained(tmp_path)
    assert "thinops" not in (tmp_path / "config.json").read_text()
    assert_same(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict())
