"""A training step of a transformers model, with and without `compat.patch_transformers`.

The model has the shape of Llama 3.2 1B and random bf16 weights. A step is the forward, the backward
and fused AdamW. Its memory is counted above the weights and the optimiser's state. Where Liger
is installed, a second pass times it against thinops with Liger's norms, rotary and MLP.
"""

import copy
import functools
import gc
import importlib.util
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import thinops
from benchmarks.harness import Bench, Case, relative_error
from benchmarks.timing import Call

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


def stepper(
    plain: Any, batch: dict[str, Tensor], *, with_thinops: bool = False, liger: Any = None
) -> Callable[[], tuple[Tensor, Tensor]]:
    """A step of a copy of `plain` that is made on the first call. With both, the loss is ours."""
    from transformers.models.llama import modeling_llama as llama

    @functools.cache
    def prepare() -> tuple[Any, Any, Any]:
        model, rotary = copy.deepcopy(plain), llama.apply_rotary_pos_emb
        if liger:
            # Liger also patches transformers' module, which the other contenders share.
            with mock.patch.dict(vars(llama)):
                liger.apply_liger_kernel_to_llama(
                    fused_linear_cross_entropy=not with_thinops, model=model
                )
                rotary = llama.apply_rotary_pos_emb
        if with_thinops:
            thinops.compat.patch_transformers(model)
        return model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True), rotary

    def call() -> tuple[Tensor, Tensor]:
        model, optimiser, rotary = prepare()
        with mock.patch.object(llama, "apply_rotary_pos_emb", rotary):
            return step(model, optimiser, batch)

    return call


def compare_steps(bench: Bench, case: Case) -> None:
    gc.collect()  # patched models hold cycles, and the last case's would fill the GPU
    plain = build(case["model"], bench.device)
    batch = random_batch(case, plain.config.vocab_size, bench.device)

    @functools.cache
    def expected() -> tuple[Tensor, Tensor]:
        return step(plain, torch.optim.SGD(plain.parameters(), 0.0), batch)

    def compare(label: str, ours: Call, peers: dict[str, Call]) -> None:
        bench.compare(
            label,
            ours,
            check=lambda results: relative_error(results, expected()),
            tolerance=0.1,  # both sides have rounded to bf16 in every layer
            peers=peers,
        )

    ours = stepper(plain, batch, with_thinops=True)
    compare("step", ours, {"transformers (SDPA)": stepper(plain, batch)})
    liger = bench.optional("liger_kernel.transformers") if bench.wants_peer("Liger") else None
    if liger:
        ours = stepper(plain, batch, with_thinops=True, liger=liger)
        theirs = stepper(plain, batch, liger=liger)
        compare("step with Liger's norms, rotary and MLP", ours, {"Liger": theirs})


def run(bench: Bench) -> None:
    if not importlib.util.find_spec("transformers"):
        bench.note("is left out, since transformers is not installed")
        return
    batches = [{"B": 4, "T": 2048}, {"B": 1, "T": 16384}, {"B": 1, "T": 16384, "documents": 8}]
    gpu = [{"model": "1B", **batch} for batch in batches]
    cpu = [{"model": "tiny", "B": 1, "T": 64, "documents": 2}]
    bench.run_cases("transformers", compare_steps, gpu=gpu, cpu=cpu)
