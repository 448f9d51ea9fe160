"""The patch stays with its one model, through whatever is done to that model afterwards."""

import copy
import inspect
import pickle
from types import MethodType

import pytest
import torch
import transformers

from tests.transformers_models.models import (
    Operations,
    alone,
    assert_same,
    build,
    counting,
    pair,
    random_tokens,
    step,
)
from thinops.compat import patch_transformers


def assert_patched_and_right(patched, plain):
    tokens = random_tokens("cpu")
    with Operations() as seen:
        assert patched(tokens, labels=tokens).logits is None
    assert "thinops::attention" in seen.names and seen.linear_losses == 1
    assert_same(step(patched, tokens), step(plain, tokens))


@pytest.mark.parametrize("first", [False, True])
def test_two_models_from_one_config(first):
    config = build("llama").config
    one, other = (transformers.LlamaForCausalLM(config) for _ in range(2))
    one, other = (one, other) if first else (other, one)
    other.load_state_dict(one.state_dict())
    assert_patched_and_right(patch_transformers(one), other)
    assert one.config is one.model.layers[0].self_attn.config
    assert config._attn_implementation == "eager"
    with Operations() as seen:
        step(other, random_tokens("cpu"))
    assert not any(name.startswith("thinops") for name in seen.names)


def resize(model):
    model.resize_token_embeddings(120, mean_resizing=False)


def replace_head(model):
    model.set_output_embeddings(torch.nn.Linear(64, 97))


def assign_head(model):
    model.lm_head = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 97))


@pytest.mark.parametrize("change", [resize, replace_head, assign_head])
@pytest.mark.parametrize("tied", [False, True])
def test_new_head(change, tied):
    models = pair("llama", tie_word_embeddings=tied)
    for model in models:
        torch.manual_seed(1)
        change(model)
    assert_patched_and_right(*models)


@pytest.mark.parametrize("offloaded", ["model.layers.1", "lm_head"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_offloading(tmp_path, offloaded, patch_first):
    accelerate = pytest.importorskip("accelerate")
    plain = build("gemma2", tie_word_embeddings=False)
    parts = ["embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb"]
    places = {f"model.{part}": "cpu" for part in parts} | {"lm_head": "cpu", offloaded: "disk"}
    if patch_first:
        model = patch_transformers(copy.deepcopy(plain))
        model = accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    else:
        plain.save_pretrained(tmp_path)
        model = type(plain).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path)
        patch_transformers(model.train())
    tokens = random_tokens("cpu", 1)
    with Operations() as seen:
        output = model(tokens, labels=tokens)
    assert output.logits is None and (19, 19) not in seen.shapes
    assert_same(output.loss, plain(tokens, labels=tokens).loss)
    logits = model(tokens, position_ids=counting(9, 10)).logits
    assert_same(logits, alone(plain, tokens, [9, 10]))


@pytest.mark.gpu
def test_layers_on_two_devices():
    accelerate = pytest.importorskip("accelerate")
    patched, plain = pair("gemma2", "cuda")
    patched.model.layers[1] = accelerate.hooks.add_hook_to_module(
        patched.model.layers[1].cpu(), accelerate.hooks.AlignDevicesHook("cpu", io_same_device=True)
    )
    tokens = random_tokens("cuda", 1)
    logits = patched(tokens, position_ids=counting(9, 10).cuda(), use_cache=False).logits
    assert_same(logits, alone(plain, tokens, [9, 10]))


def unwrap_to_the_innermost(model, accelerator):
    """As accelerate 1.12 does, whatever the forward was before."""
    model.forward = MethodType(inspect.unwrap(model.forward), model)
    del model._original_forward
    return model


def unwrap(model, accelerator):
    return accelerator.unwrap_model(model, keep_fp32_wrapper=False)


@pytest.mark.parametrize("undo", [unwrap, unwrap_to_the_innermost])
def test_accelerates_mixed_precision(accelerator, undo):
    patched, plain = pair("llama")
    tokens = random_tokens("cpu")
    for _ in range(2):
        prepared = accelerator.prepare(patched)
        output = prepared(input_ids=tokens, labels=tokens)
        assert output.logits is None
        torch.testing.assert_close(output.loss, step(plain, tokens)["loss"], rtol=1e-2, atol=0)
        patched = pickle.loads(pickle.dumps(undo(prepared, accelerator)))
        patched._is_accelerate_prepared = False
        assert_patched_and_right(patched, plain)


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_copy_uses_its_own_weights():
    original, plain = pair("llama")
    patched = copy.deepcopy(original)
    with torch.no_grad():
        for parameter in original.parameters():
            parameter.zero_()
    assert_patched_and_right(patched, plain)


def test_data_parallels_replica_uses_its_own_layers():
    original, plain = pair("llama")[0], build("llama")
    replica = original._replicate_for_data_parallel()
    replica.model = patch_transformers(copy.deepcopy(plain.model))
    replica.lm_head = original.lm_head._replicate_for_data_parallel()
    replica.lm_head.weight, replica.lm_head.bias = plain.lm_head.weight, None
    tokens = random_tokens("cpu")
    assert_same(replica(tokens).logits, plain(tokens).logits)
    assert_same(replica(tokens, labels=tokens).loss, plain(tokens, labels=tokens).loss)
