"""`sparse=` against the unpatched model, whose eager attention gets a mask of the chosen blocks."""

import copy
import pickle
import sys

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.masking_utils import eager_mask

from tests.transformers_models.models import (
    Operations,
    alone,
    assert_same,
    build,
    counting,
    random_tokens,
    refused,
    step,
    with_gradients,
)
from thinops.compat import patch_transformers
from thinops.reference import nsa

BLOCK, COUNT = 16, 4
SPARSE = {"block_counts": COUNT, "block_size": BLOCK}
GREEDY = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}


def attend_under_a_mask(module, q, k, v, mask, **options):
    """For one document a row, without padding."""
    if module.layer_idx in module.config.masked_layers:
        means = nsa.pool(k.transpose(1, 2), block_size=BLOCK)
        chosen = nsa.topk(q.transpose(1, 2), means, k.shape[2], scale=options["scaling"], **SPARSE)
        seen = (chosen[..., None] == torch.arange(k.shape[2], device=k.device) // BLOCK).any(3)
        seen = seen.transpose(1, 2).repeat_interleave(q.shape[1] // k.shape[1], 1)
        mask = mask.where(seen, -torch.inf)
    source = sys.modules[type(module).__module__]
    return source.eager_attention_forward(module, q, k, v, mask, **options)


transformers.AttentionInterface.register("masked_blocks", attend_under_a_mask)
transformers.AttentionMaskInterface.register("masked_blocks", eager_mask)


def pair(kind="llama", device="cpu", masked=(0, 1), sparse=SPARSE, **options):
    plain = build(kind, device, **options)
    patched = patch_transformers(copy.deepcopy(plain), sparse=sparse)
    plain.config._attn_implementation, plain.config.masked_layers = "masked_blocks", masked
    return patched, plain


def evaluating(*args, **kwargs):
    return [model.eval() for model in pair(*args, **kwargs)]


@pytest.mark.parametrize(
    ("kind", "masked", "given"),
    [
        ("llama", [0, 1], {}),
        ("llama", [1], {"layers": [1]}),
        ("qwen2", [1], {}),  # after a window
        ("gpt_oss", [1], {}),  # with sinks
        ("lfm2", [1], {}),  # after a convolution
    ],
)
def test_training(place, kind, masked, given):
    patched, plain = pair(kind, place, masked, SPARSE | given)
    tokens = random_tokens(place, length=121)
    with Operations() as seen:
        ours = step(patched, tokens)
    assert (121, 121) not in seen.shapes
    assert patched.state_dict().keys() == plain.state_dict().keys()
    assert_same(ours, step(plain, tokens))
    plain.config.masked_layers = []
    assert abs(step(plain, tokens)["loss"] - ours["loss"]) > 1e-3


def test_enough_blocks_give_the_dense_model(place):
    patched, dense = pair(device=place, masked=[])
    tokens, lengths = random_tokens(place, 1, 150), [64, 23, 63]
    with Operations() as seen:
        logits = patched(tokens, position_ids=counting(*lengths).to(place)).logits
    assert "thinops::nsa_select" in seen.names
    assert_same(logits, alone(dense, tokens, lengths))
    assert_same(step(patched, tokens[:, :64]), step(dense, tokens[:, :64]))


def weighted(model, logits):
    return with_gradients(model, logits.sin().mean())


def documents(how, place):
    """A call's arguments, which columns hold tokens, and the documents' lengths."""
    present = torch.ones(2, 130, dtype=torch.bool)
    if how in ("padded", "both"):
        present[0, :7] = present[1, -20:] = present[1, 30:35] = False
    lengths = {"padded": [123, 105], "both": [30, 93, 105]}.get(how, [99, 31, 9, 121])
    inputs = {} if present.all() else {"attention_mask": present.long()}
    if how == "offsets":
        offsets = torch.tensor([0, *lengths]).cumsum(0).int()
        inputs = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    inputs["position_ids"] = present.long().masked_scatter(present, counting(*lengths))
    return {name: x.to(place) for name, x in inputs.items()}, present.to(place), lengths


@pytest.mark.parametrize(
    ("kind", "how"),
    [("llama", "packed"), ("llama", "offsets"), ("llama", "both"), ("gpt_oss", "padded")],
)
def test_each_document_is_as_it_is_alone(place, kind, how):
    options = {"layer_types": ["full_attention"] * 2}
    patched, plain = pair(kind, place, **options)
    tokens, (inputs, present, lengths) = random_tokens(place, 2, 130), documents(how, place)
    ours, theirs = patched(tokens, **inputs).logits, alone(plain, tokens[present], lengths)
    assert_same(ours[present], theirs)
    assert_same(weighted(patched, ours[present]), weighted(plain, theirs))
    assert ours.isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_lora_on_two_batches_at_once(place, reentrant):
    peft = pytest.importorskip("peft")
    tokens, (inputs, present, lengths) = random_tokens(place, 2, 130), documents("both", place)
    models = []
    for model in pair(device=place):
        torch.manual_seed(1)
        lora = peft.LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(model, lora))
    patched, plain = models
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched.enable_input_require_grads()
    batches = tokens, tokens.flip(0)
    ours = torch.cat([patched(x, **inputs).logits[present] for x in batches])
    theirs = torch.cat([alone(plain, x[present], lengths) for x in batches])
    assert_same(weighted(patched, ours), weighted(plain, theirs))


def left_padded(tokens, padding):
    return (
        (torch.arange(tokens.shape[1]) >= torch.tensor(padding)[:, None]).long().to(tokens.device)
    )


def assert_generates_as_a_whole_pass(patched, plain, tokens, mask, **options):
    output = patched.generate(tokens, attention_mask=mask, max_new_tokens=20, **GREEDY | options)
    for row, logits in enumerate(torch.stack(output.logits, 1)):
        text = torch.cat([tokens[row][mask[row] > 0], output.sequences[row, -20:-1]])
        assert_same(logits, plain(text[None]).logits[0, -20:])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("length", "padding"), [(110, [0, 0]), (110, [0, 21]), (55, [0, 0]), (55, [50, 3])]
)
def test_generation(place, cache, length, padding):
    tokens = random_tokens(place, 2, length)
    mask = left_padded(tokens, padding)
    if any(padding):
        mask[1, 40:43] = 0
    models = evaluating(device=place)
    assert_generates_as_a_whole_pass(*models, tokens, mask, cache_implementation=cache)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {}),
        ("lfm2", {}),
        ("qwen2", {"prefill_chunk_size": 37}),
        ("qwen2", {"use_cache": False}),
    ],
)
def test_generation_of_other_kinds(kind, options):
    tokens = random_tokens("cpu", 2, 100)
    models = evaluating(kind, masked=[1])
    assert_generates_as_a_whole_pass(*models, tokens, left_padded(tokens, [9, 0]), **options)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_beam_search(place, cache):
    patched, plain = evaluating(device=place)
    tokens = random_tokens(place, 2, 91)
    options = {"num_beams": 3, "max_new_tokens": 45, "output_scores": True} | GREEDY
    mask = left_padded(tokens, [0, 6])
    ours = patched.generate(tokens, attention_mask=mask, cache_implementation=cache, **options)
    theirs = plain.generate(tokens[1:, 6:], **options)
    assert torch.equal(ours.sequences[1, 6:], theirs.sequences[0])
    assert_same(ours.sequences_scores[1], theirs.sequences_scores[0])


def test_continuous_batching(place):
    patched, plain = evaluating(device=place)
    prompts = [random_tokens("cpu", 1, length)[0].tolist() for length in (3, 121, 90)]
    options = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    limits = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=100)
    results = patched.generate_batch(prompts, options, limits, progress_bar=False)
    assert len(results) == 3
    for result in results.values():
        expected = plain.generate(torch.tensor([result.prompt_ids], device=place), max_new_tokens=4)
        assert result.generated_tokens == expected[0, -4:].tolist()


def new_cache(model, kind, length=200):
    if kind == "static":
        return transformers.StaticCache(model.config, max_cache_len=length)
    return transformers.DynamicCache(config=model.config)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@torch.no_grad()
def test_what_users_do_to_a_cache(kind):
    """In one layer the cached keys do not depend on the attention, so any model may add them."""
    patched, plain = evaluating(num_hidden_layers=1)
    dense = patch_transformers(copy.deepcopy(patched))
    tokens, cache = random_tokens("cpu", 2, 190), new_cache(patched, kind)

    def go_on(count, model=patched, text=None):
        start = int(cache.get_seq_length())
        text = (tokens if text is None else text)[:, : start + count]
        logits = model(text[:, start:], past_key_values=cache).logits
        if model is patched:
            assert_same(logits, plain(text).logits[:, start:])

    go_on(5, dense), go_on(70), go_on(1), go_on(40, dense), go_on(10)
    if cache.layers[0].is_croppable:
        go_on(30, text=torch.cat([tokens[:, :126], tokens[:, :30]], 1))
        cache.crop(-30)
    go_on(25)
    cache = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
    go_on(3)
    tokens = tokens.flip(0)
    cache.reorder_cache(torch.tensor([1, 0]))
    go_on(8)
    if kind == "dynamic":
        tokens = tokens[1:]
        cache.batch_select_indices(torch.tensor([1]))
        with torch.inference_mode():
            go_on(8)
        with torch.enable_grad():
            go_on(4)
    patch_transformers(patched, sparse=SPARSE | {"block_size": 32})
    patched(tokens[:, int(cache.get_seq_length()), None], past_key_values=cache)
    patch_transformers(patched, sparse=SPARSE)
    go_on(9)


class Traffic(TorchDispatchMode):
    """The most numbers that an operation made, or gave to one that reads all its inputs."""

    most = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        read = args[:3] if op.name() in ("thinops::attention", "thinops::nsa_pool") else ()
        made = () if op.is_view or op._schema.is_mutable else [result]
        self.most = max([self.most, *(x.numel() for x in (*read, *made) if torch.is_tensor(x))])
        return result


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [[0, 0], [0, 9]])
@torch.no_grad()
def test_a_step_does_not_reread_the_cache(kind, padding):
    patched, _ = evaluating(num_hidden_layers=1)
    tokens, cache = random_tokens("cpu", 2, 530), new_cache(patched, kind, 530)
    mask = left_padded(tokens, padding)

    def go_on(start, end):
        patched(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)

    go_on(0, 510), go_on(510, 511)
    with Traffic() as traffic:
        for start in range(511, 530):
            go_on(start, start + 1)
    assert 0 < traffic.most < cache.layers[0].keys.numel() / 4


def test_patching_again_and_pickling():
    patched, plain = pair()
    tokens = random_tokens("cpu", 1, 100)
    assert_same(pickle.loads(pickle.dumps(patched))(tokens).logits, plain(tokens).logits)
    assert_same(patch_transformers(patched, attention=False)(tokens).logits, plain(tokens).logits)
    for layers in ([0], []):
        patch_transformers(patched, sparse=SPARSE | {"layers": layers} if layers else None)
        plain.config.masked_layers = layers
        assert_same(patched(tokens).logits, plain(tokens).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(place, dtype):
    patched, plain = pair(device=place, initializer_range=0.02)
    tokens, (inputs, present, lengths) = random_tokens(place, 2, 130), documents("both", place)
    mask = left_padded(tokens, [0, 9])
    with torch.autocast(place, dtype):
        ours = patched(tokens, **inputs).logits[present]
        generated = patched.eval().generate(tokens, attention_mask=mask, max_new_tokens=2, **GREEDY)
    last = plain(generated.sequences[1:, 9:-1]).logits[0, -1]
    for x, exact in (
        (ours, alone(plain, tokens[present], lengths)),
        (generated.logits[1][1], last),
    ):
        assert (x - exact).norm() < 0.05 * exact.norm()


@pytest.mark.slow
def test_one_compiled_graph():
    torch.compiler.reset()
    patched, _ = pair(num_hidden_layers=1)
    inputs = {"tokens": random_tokens("cpu", 2, 130), **documents("both", "cpu")[0]}
    expected = step(patched, **inputs, use_cache=False)
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same(step(patched, **inputs, use_cache=False), expected)


@pytest.mark.slow
def test_compiled_decoding():
    torch.compiler.reset()
    patched, plain = evaluating(num_hidden_layers=1)
    graphs, tokens = [], random_tokens("cpu", 2, 110)

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    patched.forward = torch.compile(patched.forward, fullgraph=True, backend=keep)
    mask = left_padded(tokens, [5, 0])
    assert_generates_as_a_whole_pass(patched, plain, tokens, mask, cache_implementation="static")
    assert len(graphs) == 2 and "searchsorted" in graphs[1].code


@pytest.mark.gpu
@pytest.mark.slow
def test_decoding_in_cuda_graphs():
    torch.compiler.reset()
    models = evaluating(device="cuda", num_hidden_layers=1)
    options = {"cache_implementation": "static", "disable_compile": False}
    options["compile_config"] = transformers.CompileConfig(True, backend="cudagraphs", mode=None)
    for _ in range(2):
        tokens = random_tokens("cuda", 2, 110)
        assert_generates_as_a_whole_pass(*models, tokens, left_padded(tokens, [5, 0]), **options)


@pytest.mark.parametrize(
    ("sparse", "error", "message"),
    [
        (32, TypeError, "sparse must be a dict"),
        ({}, ValueError, "must have block_counts"),
        (SPARSE | {"window_size": 8}, ValueError, "window_size"),
        ({"block_counts": 2}, ValueError, "block_counts must be at least 3"),
        ({"block_counts": 4.0}, TypeError, "block_counts must be an integer"),
        (SPARSE | {"block_size": 48}, ValueError, "block_size must be 16"),
        (SPARSE | {"layers": 1}, TypeError, "layers must list"),
        (SPARSE | {"layers": [True]}, TypeError, "each of layers"),
        (SPARSE | {"layers": [0]}, ValueError, r"full attention, \[1\], got 0"),
    ],
)
def test_bad_options_change_nothing(sparse, error, message):
    model = build("qwen2")
    with pytest.raises(error, match=message):
        patch_transformers(model, sparse=sparse)
    assert model.config._attn_implementation == "eager" and "forward" not in vars(model)


def test_nothing_to_make_sparse():
    with pytest.raises(ValueError, match="attention=True"):
        patch_transformers(build("llama"), attention=False, sparse=SPARSE)
    with pytest.raises(ValueError, match="MistralForCausalLM has none"):
        patch_transformers(build("mistral"), sparse=SPARSE)


@pytest.mark.parametrize(
    ("kind", "options", "inputs", "reason"),
    [
        ("llama", {}, {"attention_mask": torch.zeros(2, 1, 19, 19)}, "4-D attention_mask"),
        ("llama", {}, {"is_causal": False}, "bidirectional"),
        ("llama", {}, {"position_bias": torch.zeros(1, 4, 19, 19)}, "position bias"),
        ("llama", {"attention_dropout": 0.1}, {}, "dropout"),
        ("llama", {"head_dim": 264}, {}, "wider than 256"),
        ("gemma2", {}, {}, "soft cap"),
    ],
)
def test_refusals(kind, options, inputs, reason):
    patched, _ = pair(kind, **options)
    with refused(reason):
        patched(random_tokens("cpu"), **inputs)
