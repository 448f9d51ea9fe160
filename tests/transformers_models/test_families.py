"""Models that are more, or other, than a plain text decoder."""

import copy
import sys

import pytest
import torch
import transformers

import thinops
from tests.processes import run_code
from tests.transformers_models.models import (
    SIZES,
    Operations,
    alone,
    assert_same,
    build,
    counting,
    pair,
    random_tokens,
    refused,
    step,
    with_gradients,
)
from thinops.compat import patch_transformers
from tools import sweep_transformers


@pytest.mark.parametrize("kind", ["qwen3_next", "jamba", "nemotron_h", "deepseek_v32"])
def test_hybrids_are_right_and_refuse_only_packed_documents(kind):
    assert sweep_transformers.judge(kind) == ("accepted", ["packed is refused"])


def test_the_sweep_notices_a_wrong_attention(monkeypatch):
    from thinops.compat._transformers import _attention

    right = _attention.attention
    monkeypatch.setattr(_attention, "attention", lambda *args, **kw: right(*args, **kw) * 1.01)
    assert sweep_transformers.judge("llama")[0] == "wrong"


@pytest.mark.parametrize("padding", [0, 3])
def test_chunks_need_no_square_mask(place, padding):
    patched, plain = pair("llama4_text", place)
    tokens = random_tokens(place)
    mask = torch.ones_like(tokens)
    mask[0, :padding] = 0
    with Operations() as seen:
        logits = patched(tokens, attention_mask=mask).logits
    assert (19, 19) not in seen.shapes
    assert_same(logits[mask > 0], plain(tokens, attention_mask=mask).logits[mask > 0])


def both(auto, config):
    plain = auto.from_config(config, attn_implementation="eager").eval()
    return patch_transformers(copy.deepcopy(plain)), plain


def padded_batch(place):
    tokens = random_tokens(place)
    mask = torch.ones_like(tokens)
    mask[1, 14:] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {}),
        ("xlm-roberta", {}),
        ("modernbert", {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}),
        ("qwen3", {}),
        ("llama", {"is_causal": False}),
    ],
)
def test_encoders_and_reward_models(place, kind, options):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_labels=1, **options)
    models = [m.to(place) for m in both(transformers.AutoModelForSequenceClassification, config)]
    inputs = padded_batch(place) | {"labels": torch.tensor([0.5, -1.0], device=place)}
    with Operations() as seen:
        models[0](**inputs)
    assert seen.names.count("thinops::attention") == 2 and (19, 19) not in seen.shapes
    assert_same(*(with_gradients(model, model(**inputs).loss) for model in models))


def test_embedding_model_with_a_rule_of_its_own():
    options = {"use_bidirectional_attention": True, "sliding_window": 8}
    config = transformers.AutoConfig.for_model("gemma3_text", **SIZES, **options)
    inputs = padded_batch("cpu")
    outputs = (model(**inputs)[0] for model in both(transformers.AutoModel, config))
    assert_same(*(x[inputs["attention_mask"] > 0] for x in outputs))


@pytest.mark.filterwarnings("ignore:thinops has to form")
def test_encoder_and_decoder_with_position_biases():
    config = transformers.T5Config(vocab_size=97, d_model=32, d_kv=8, d_ff=32, num_layers=1)
    config.decoder_start_token_id = 0
    models = both(transformers.AutoModelForSeq2SeqLM, config)
    inputs = padded_batch("cpu") | {"labels": random_tokens("cpu", length=7)}
    with Operations() as seen:
        models[0](**inputs)
    assert seen.names.count("thinops::attention") == 3
    assert_same(*(with_gradients(model, model(**inputs).loss) for model in models))


IMAGE = 96


def qwen_with_an_image(tokens):
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=SIZES | {"rope_parameters": rotary}, vision_config=vision, image_token_id=IMAGE
    )
    inputs = {"pixel_values": torch.randn(32, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    return config, inputs | {"mm_token_type_ids": (tokens == IMAGE).int()}


def gemma_with_an_image(tokens):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2}
    text = SIZES | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=IMAGE
    )
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8), "token_type_ids": (tokens == IMAGE).long()}
    return config, inputs


@pytest.mark.filterwarnings("ignore:thinops has to form")
@pytest.mark.parametrize("at_load", [False, True])
@pytest.mark.parametrize("describe", [qwen_with_an_image, gemma_with_an_image])
def test_images_with_their_positions_and_spans(describe, at_load):
    tokens = random_tokens("cpu").clamp(max=IMAGE - 1)
    tokens[:, 5:9] = IMAGE
    config, inputs = describe(tokens)
    auto = transformers.AutoModelForImageTextToText
    patched, plain = both(auto, config)
    if at_load:  # the image encoder is then ours too
        patched = auto.from_config(copy.deepcopy(config), attn_implementation="thinops")
    for parameter in plain.parameters():
        parameter.data.normal_(0, 0.2)
    patched.load_state_dict(plain.state_dict())
    with Operations() as seen:
        ours = patched.train()(tokens, labels=tokens, **inputs).loss
    assert (seen.names.count("thinops::attention") > 2) == at_load
    assert "thinops::attention" in seen.names
    assert_same(ours, plain.train()(tokens, labels=tokens, **inputs).loss)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    assert_same(*(m.eval().generate(tokens, **inputs, **options).logits for m in (patched, plain)))


def test_keywords_for_others_are_ignored():
    patched, plain = pair("llama")
    tokens, extra = random_tokens("cpu"), {"advantages": torch.ones(2), "note": "x"}
    assert_same(step(patched, tokens, **extra), step(plain, tokens))


@pytest.mark.parametrize(
    ("kind", "page", "graphs", "tabled"),
    [
        ("llama", 16, False, True),
        ("llama", 16, True, True),
        ("llama", 8, False, False),
        ("gemma2", 256, False, False),
        ("gpt_oss", 256, False, False),
    ],
)
def test_continuous_batching(place, monkeypatch, kind, page, graphs, tabled):
    tables = []

    def attention(*inputs, **options):
        tables.append("page_table" in options)
        return thinops.attention(*inputs, **options)

    monkeypatch.setattr("thinops.compat._transformers._attention.attention", attention)
    patched, plain = (model.eval() for model in pair(kind, place))
    prompts = [random_tokens("cpu", 1, length)[0].tolist() for length in (3, 21, 13)]
    options = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    name = (
        "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    )
    limits = transformers.ContinuousBatchingConfig(
        num_blocks=32, max_batch_tokens=16, use_cuda_graph=graphs, **{name: page}
    )
    results = patched.generate_batch(prompts, options, limits, progress_bar=False)
    assert patched.config._attn_implementation == "thinops" and len(results) == 3
    assert any(tables) == tabled
    for result in results.values():
        prompt = torch.tensor([result.prompt_ids], device=place)
        expected = plain.generate(prompt, max_new_tokens=6, do_sample=False)[0, -6:]
        assert result.generated_tokens == expected.tolist()


def test_documents_through_a_convolution_that_is_told_of_them(monkeypatch):
    patched, plain = pair("lfm2")
    tokens, positions = random_tokens("cpu", 1), counting(9, 10)
    inputs = {"position_ids": positions, "seq_idx": (positions == 0).cumsum(1).int() - 1}
    with refused("installed kernels"):
        patched(tokens, **inputs)

    # transformers picks its kernels at import, and newer versions keep them from the CPU.
    source, kernels = sys.modules[type(plain).__module__], transformers.integrations.hub_kernels
    monkeypatch.setattr(kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    thinops.compat.install()
    try:
        choose = kernels.use_kernel_func_from_hub_with_fallback("causal_conv1d_fn", "causal_conv1d")
        monkeypatch.setattr(source, "causal_conv1d_fn", choose(lambda: None))
    finally:
        thinops.compat.uninstall()
    with refused("need seq_idx"):
        patched(tokens, position_ids=positions)
    assert_same(patched(tokens, **inputs).logits, alone(plain, tokens, [9, 10]))


@pytest.mark.slow
def test_install_lets_a_model_load_with_our_attention(tmp_path):
    build("llama").save_pretrained(tmp_path)
    run_code(f"""
        import sys, thinops, torch
        thinops.compat.install()
        assert "transformers" not in sys.modules
        from transformers import LlamaForCausalLM
        model = LlamaForCausalLM.from_pretrained("{tmp_path}", attn_implementation="thinops")
        tokens, positions = torch.tensor([[1, 2, 3, 1, 2]]), torch.tensor([[0, 1, 2, 0, 1]])
        logits = model(tokens, position_ids=positions).logits  # SDPA would mix these
        torch.testing.assert_close(logits[:, 3:], logits[:, :2])
    """)
