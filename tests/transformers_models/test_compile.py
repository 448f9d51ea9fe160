"""A patched model compiles to one graph, and the graph follows the values of its inputs."""

import pytest
import torch

from tests.transformers_models.models import (
    assert_same,
    counting,
    pair,
    random_tokens,
    refused,
    step,
)

pytestmark = pytest.mark.slow


class Graphs(list):
    shapes = frozenset()

    def __call__(self, graph, inputs):
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        self.shapes |= {tuple(x.shape[-2:]) for x in values if torch.is_tensor(x) and x.ndim == 4}
        self.append({str(node.target) for node in graph.graph.nodes})
        return graph

    def wait_for_the_device(self):
        return any("documents" in name or "offsets" in name for names in self for name in names)


@pytest.fixture(autouse=True)
def _reset():
    torch.compiler.reset()


def batch(how, cut):
    tokens = random_tokens("cpu")
    inputs = {"tokens": tokens, "use_cache": False}
    if how == "both":
        inputs["attention_mask"] = (torch.arange(19) < torch.tensor([[19], [cut + 5]])).long()
        inputs["labels"] = tokens.masked_fill(inputs["attention_mask"] == 0, -100)
    if how in ("packed", "both"):
        inputs["position_ids"] = counting(cut, 19 - cut, 3, 16).view(2, 19)
    return inputs


@pytest.mark.parametrize(
    ("kind", "options", "how"),
    [
        ("gemma2", {"layer_types": ["sliding_attention"]}, "plain"),
        ("mistral", {}, "both"),
    ],
)
def test_one_graph(kind, options, how):
    patched, _ = pair(kind, num_hidden_layers=1, **options)
    graphs = Graphs()
    compiled = torch.compile(patched, fullgraph=True, backend=graphs)
    for cut in (4, 9):
        inputs = batch(how, cut)
        assert_same(*(list(step(model, **inputs).values()) for model in (compiled, patched)))
    assert len(graphs) == 1 and (19, 19) not in graphs.shapes
    assert graphs.wait_for_the_device() == ("position_ids" in inputs)


def test_packed_and_checkpointed_with_a_head_that_is_new():
    patched, plain = pair(
        "gpt2", num_hidden_layers=1, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    patched.lm_head = plain.lm_head = torch.nn.Linear(64, 97)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    patched.compile(fullgraph=True, backend="aot_eager")
    inputs = batch("packed", 6)
    assert_same(step(patched, **inputs), step(plain, **inputs))


def test_refusals_outlive_tracing():
    patched, plain = pair("lfm2")
    compiled = torch.compile(patched.model, fullgraph=True, backend="aot_eager")
    tokens = random_tokens("cpu", 1)
    with torch.no_grad():
        ours = compiled(tokens, position_ids=counting(19), use_cache=False)
        assert_same(ours[0], plain.model(tokens)[0])
        with refused("layers of type conv"):
            compiled(tokens, position_ids=counting(9, 10), use_cache=False)


def test_decoding_from_a_static_cache():
    patched, plain = (model.eval() for model in pair("llama", num_hidden_layers=1))
    graphs, tokens = Graphs(), random_tokens("cpu", length=8)
    patched.forward = torch.compile(patched.forward, fullgraph=True, backend=graphs)
    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": mask, "cache_implementation": "static", "disable_compile": True}
    assert_same(*(model.generate(tokens, **options).logits for model in (patched, plain)))
    assert len(graphs) == 2 and not Graphs(graphs[1:]).wait_for_the_device()
