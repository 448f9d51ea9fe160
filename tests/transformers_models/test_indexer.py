"""MiniMax-M3 on `indexed_attention`, against the unpatched model given one document at a time."""

import copy
import pickle

import pytest
import torch

from tests.transformers_models import models
from tests.transformers_models.models import (
    Operations,
    alone,
    assert_same,
    counting,
    random_tokens,
    refused,
    step,
)
from tests.transformers_models.test_sparse import (
    assert_generates_as_a_whole_pass,
    documents,
    left_padded,
    weighted,
)
from thinops.compat import patch_transformers


def pair(device="cpu", indexed=(0, 1, 1), **options):
    sizes = {"num_hidden_layers": len(indexed), "mlp_layer_types": ["dense"] * len(indexed)}
    sizes |= {"dense_intermediate_size": 48, "rotary_dim": 8, "index_head_dim": 16}
    sizes |= {"index_n_heads": 2, "index_block_size": 16, "index_topk_blocks": 3}
    sizes["sparse_attention_config"] = {"sparse_attention_freq": list(indexed)}
    return models.pair("minimax_m3_vl_text", device, **sizes | options)


def test_training(place):
    patched, plain = pair(place)
    tokens = random_tokens(place, length=121)
    with Operations() as seen:
        ours = step(patched, tokens)
    assert seen.names.count("thinops::nsa_index_topk") == 2
    assert (121, 121) not in seen.shapes
    assert_same(ours, step(plain, tokens))
    for layer in plain.model.layers[1:]:
        layer.self_attn.indexer.topk_blocks = 8
    assert abs(step(plain, tokens)["loss"] - ours["loss"]) > 1e-3


@pytest.mark.parametrize("how", ["packed", "offsets", "padded", "both"])
def test_each_document_is_as_it_is_alone(place, how):
    patched, plain = pair(place)
    patched.gradient_checkpointing_enable()
    tokens, (inputs, present, lengths) = random_tokens(place, 2, 130), documents(how, place)
    ours, theirs = patched(tokens, **inputs).logits[present], alone(plain, tokens[present], lengths)
    assert_same(ours, theirs)
    assert_same(weighted(patched, ours), weighted(plain, theirs))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [[0, 0], [0, 21]])
def test_generation(place, cache, padding):
    tokens, both = random_tokens(place, 2, 75), (x.eval() for x in pair(place, (0, 1)))
    mask = left_padded(tokens, padding)
    assert_generates_as_a_whole_pass(*both, tokens, mask, cache_implementation=cache)


def test_a_packed_cache_is_not_continued():
    patched, tokens = pair(indexed=(1,))[0].eval(), random_tokens("cpu", 1)
    cache = patched(tokens, position_ids=counting(9, 10), use_cache=True).past_key_values
    with refused("several documents"):
        patched(tokens[:, :1], past_key_values=cache)


def test_copied_loaded_or_switched_back(tmp_path):
    patched, plain = pair(indexed=(1,))
    tokens = random_tokens("cpu", 1, 90)
    plain.save_pretrained(tmp_path)
    loaded = type(plain).from_pretrained(tmp_path, attn_implementation="thinops")
    switched = copy.deepcopy(patched)
    switched.set_attn_implementation("sdpa")
    for model in (pickle.loads(pickle.dumps(patched)), loaded, switched):
        assert_same(model(tokens).logits, plain(tokens).logits)


def test_hooks_from_before_the_patch(monkeypatch):
    hooks = pytest.importorskip("accelerate.hooks")
    (_, plain), tokens = pair(indexed=(1,)), random_tokens("cpu", 1, 90)
    model = copy.deepcopy(plain)
    indexer = model.model.layers[0].self_attn.indexer
    with monkeypatch.context() as before:
        before.setattr(type(indexer), "forward", type(indexer).forward.__wrapped__)
        hooks.add_hook_to_module(indexer, hooks.AlignDevicesHook("cpu"))
    assert_same(patch_transformers(model)(tokens).logits, plain(tokens).logits)


@pytest.mark.slow
def test_one_compiled_graph():
    torch.compiler.reset()
    (patched, plain), tokens = pair(indexed=(1,)), random_tokens("cpu", 2, 90)
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same(step(patched, tokens, use_cache=False), step(plain, tokens))


@pytest.mark.parametrize(
    ("name", "value"), [("index_local_blocks", 2), ("index_block_size", 8), ("index_n_heads", 1)]
)
def test_refusals(name, value):
    with refused(name):
        pair(indexed=(1,), **{name: value})[0](random_tokens("cpu"))
