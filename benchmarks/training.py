"""A training step of a transformers model, with and without `compat.patch_transformers`.

The model has the shape of Llama 3.2 1B and random bf16 weights. A step is the forward, the backward
and fused AdamW. Its memory is counted above the weights and the optimiser's state.
"""

import copy
import importlib.util
from functools import partial
from typing import Any

import torch
from torch import Tensor

import thinops
from benchmarks.harness import Bench, Case, relative_error

MODELS = {
    "1B": (128256, 2048, 8192, 16, 32, 8),
    "tiny": (512, 64, 128, 2, 4, 2),
}


def build(name: str, device: torch.device) -> Any:
    import transformers

    vocabulary, hidden, intermediate, layers, heads, kv_heads = MODELS[name]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
        use_cache=False,  # with a cache, transformers would let packed documents see each other
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def random_batch(case: Case, vocabulary: int, device: torch.device) -> dict[str, Tensor]:
    tokens = torch.randint(vocabulary, (case["B"], case["T"]), device=device)
    positions = torch.arange(case["T"], device=device) % (case["T"] // case.get("documents", 1))
    labels = tokens.masked_fill(positions == 0, -100)
    return {"input_ids": tokens, "labels": labels, "position_ids": positions[None]}


def step(model: Any, optimiser: Any, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Gives the loss, and a gradient that has passed through every layer."""
    loss = model(**batch).loss
    loss.backward()
    gradient = model.model.layers[0].self_attn.v_proj.weight.grad
    optimiser.step()
    optimiser.zero_grad()
    return loss.detach(), gradient


def compare_steps(bench: Bench, case: Case) -> None:
    plain = build(case["model"], bench.device)
    patched = thinops.compat.patch_transformers(copy.deepcopy(plain))
    batch = random_batch(case, plain.config.vocab_size, bench.device)
    ours, theirs = (
        partial(step, model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True), batch)
        for model in (patched, plain)
    )
    bench.compare(
        "step",
        ours,
        check=lambda results: relative_error(results, theirs()),
        tolerance=0.1,  # both sides have rounded to bf16 in every layer
        peers={"transformers (SDPA)": theirs},
    )


def run(bench: Bench) -> None:
    if not importlib.util.find_spec("transformers"):
        bench.note("is left out, since transformers is not installed")
        return
    batches = [{"B": 4, "T": 2048}, {"B": 1, "T": 16384}, {"B": 1, "T": 16384, "documents": 8}]
    gpu = [{"model": "1B", **batch} for batch in batches]
    cpu = [{"model": "tiny", "B": 1, "T": 64, "documents": 2}]
    for case in bench.cases("transformers", gpu=gpu, cpu=cpu):
        compare_steps(bench, case)
