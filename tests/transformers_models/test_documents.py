"""Where position_ids start a new document, with every kind of mask and cache."""

import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.transformers_models.models import (
    alone,
    assert_same,
    build,
    counting,
    pair,
    random_tokens,
    refused,
)
from thinops.compat import patch_transformers

JUMP = [*range(12), *range(100, 112)]


@pytest.mark.parametrize("positions", [JUMP, list(range(0, 48, 2)), [*range(9), *range(8, 23)]])
@pytest.mark.parametrize("how", ["ones", "padded", "cache", "no cache"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_positions_that_jump_or_repeat_are_read_as_transformers_does(kind, how, positions):
    tokens = random_tokens("cpu", length=24)
    mask = torch.ones_like(tokens)
    mask[1, 20:] = how != "padded"
    inputs = {"position_ids": torch.tensor([positions]), "use_cache": how != "no cache"}
    inputs["attention_mask"] = mask if how in ("ones", "padded") else None
    assert_same(*(model(tokens, **inputs).logits[mask.bool()] for model in pair(kind)))


def new_cache(model, how):
    if how == "dynamic":
        return transformers.DynamicCache(config=model.config)
    cache = transformers.StaticCache(config=model.config, max_cache_len=30)
    if how == "reset":
        model(random_tokens(model.device, 1, 3), past_key_values=cache)
        cache.reset()
    return cache


each_cache = pytest.mark.parametrize("how", ["dynamic", "static", "reset"])


@torch.no_grad()
@each_cache
@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "llama4_text"])
def test_restarts_into_an_empty_cache(place, kind, how, padding):
    patched, plain = pair(kind, place)
    tokens, lengths = random_tokens(place, 1), [1, 7, 11]
    inputs = {"input_ids": tokens, "position_ids": counting(*lengths).to(place)}
    inputs["attention_mask"] = torch.ones_like(tokens)
    inputs = {name: F.pad(x, (padding, 0)) for name, x in inputs.items()}
    logits = patched(**inputs, past_key_values=new_cache(patched, how)).logits
    assert_same(logits[:, padding:], alone(plain, tokens, lengths))


@torch.no_grad()
@each_cache
@pytest.mark.parametrize("positions", [[4, 5, 0, 1], [0, 1, 2], [0]])
def test_restarts_after_cached_tokens(how, positions):
    patched, _ = pair("llama")
    cache, positions = new_cache(patched, how), torch.tensor([positions])
    patched(random_tokens("cpu", 1, 4), past_key_values=cache)
    with refused("restart after cached tokens"):
        patched(positions + 1, past_key_values=cache, position_ids=positions)


@torch.no_grad()
@each_cache
def test_continuing_after_packed_documents(how):
    patched, _ = pair("llama")
    cache, tokens = new_cache(patched, how), random_tokens("cpu", 1, 8)
    patched(tokens, past_key_values=cache, position_ids=counting(5, 3))
    with refused("several documents"):
        patched(tokens[:, :1], past_key_values=cache, position_ids=torch.tensor([[3]]))


@pytest.mark.parametrize("kind", ["doge", "llama4_text", "opt", "gpt2"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_documents_in_models_that_chunk_edit_their_mask_or_learn_positions(kind, use_cache):
    patched, plain = (model.eval() for model in pair(kind))
    tokens, lengths = random_tokens("cpu"), [6, 13, 19]
    positions = counting(*lengths).view(2, -1)
    logits = patched(tokens, position_ids=positions, use_cache=use_cache).logits
    assert_same(logits, alone(plain, tokens, lengths))


def test_a_model_that_makes_no_mask(monkeypatch):
    patched, plain = pair("llama")
    tokens = random_tokens("cpu", 1)
    expected = alone(plain, tokens, [9, 10])
    monkeypatch.setattr(sys.modules[type(plain).__module__], "create_causal_mask", lambda **_: None)
    assert_same(patched(tokens, position_ids=counting(9, 10)).logits, expected)


def test_a_forward_that_makes_the_positions_itself():
    class Model(transformers.LlamaForCausalLM):
        def forward(self, tokens, lengths):
            return super().forward(tokens, position_ids=counting(*lengths))

    plain, tokens = build("llama"), random_tokens("cpu", 1)
    model = patch_transformers(Model(plain.config))
    model.load_state_dict(plain.state_dict())
    assert_same(model(tokens, [9, 10]).logits, alone(plain, tokens, [9, 10]))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "rule",
    [
        "causal",
        "sliding_window_causal",
        "chunked_causal",
        "bidirectional",
        "bidirectional_sliding_window",
    ],
)
@pytest.mark.parametrize("how", ["plain", "padded", "packed", "spans", "packed spans"])
def test_descriptions_equal_transformers_masks(rule, how, seed):
    importlib.import_module("thinops.compat._transformers._attention")
    torch.manual_seed(seed)
    create = getattr(transformers.masking_utils, f"create_{rule}_mask")
    config = transformers.LlamaConfig(sliding_window=3 * seed + 1)
    config.attention_chunk_size = seed + 2
    padding = torch.rand(2, 12) < 0.7 if how == "padded" else None
    options = {}
    if "packed" in how:
        options["position_ids"] = counting(seed + 2, 10 - seed)
    if "spans" in how and rule in ("causal", "sliding_window_causal"):
        options["block_sequence_ids"] = torch.randint(-1, 2, (2, 12))
    if "bidirectional" not in rule:
        options["past_key_values"] = None
    masks = []
    for config._attn_implementation in ("thinops", "eager"):
        masks.append(create(config, torch.zeros(2, 12, 1), padding, **options))
    ours, theirs = masks
    assert torch.equal(ours + 0, torch.zeros(2, 1, 12, 12) if theirs is None else theirs)


def test_documents_through_a_convolution():
    patched, plain = pair("lfm2")
    tokens = random_tokens("cpu", 1)
    offsets = torch.tensor([0, 9, 19])
    for packing in (
        {"position_ids": counting(9, 10)},
        {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
    ):
        with refused("layers of type conv"):
            patched(tokens, **packing)
    assert_same(patched(tokens, position_ids=counting(19)).logits, plain(tokens).logits)
