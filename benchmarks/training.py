"""A training step of a transformers model, with and without `compat.patch_transformers`.

The model has the shape of Llama 3.2 1B and random bf16 weights. A step is the forward, the backward
and fused AdamW. Its memory is counted above the weights and the optimiser's state. Where Liger
is installed, a second pass times it against thinops with Liger's norms, rotary and MLP.

The sparse section has checkpointing, and times `sparse=` against dense attention.
"""

import copy
import functools
import gc
import importlib.util
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import thinops
from benchmarks.harness import Bench, Case, relative_error
from benchmarks.timing import Call
from thinops.reference import nsa

CHECKED_ROWS = 32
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
    plain: Any,
    batch: dict[str, Tensor],
    *,
    with_thinops: bool = False,
    liger: Any = None,
    sparse: Case | None = None,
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
            thinops.compat.patch_transformers(model, sparse=sparse)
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


def _first_layers_error(plain: Any, tokens: Tensor, sparse: Case) -> float:
    """Of its attention's last rows, against the references. No dense model could check a step."""
    from transformers.models.llama import modeling_llama as llama

    model = thinops.compat.patch_transformers(copy.deepcopy(plain.model), sparse=sparse)
    layer, length = model.layers[0].self_attn, tokens.shape[1]
    x = model.layers[0].input_layernorm(model.embed_tokens(tokens))
    tables = model.rotary_emb(x, torch.arange(length, device=x.device)[None])
    q, k, v = (
        f(x).unflatten(2, (-1, layer.head_dim)) for f in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    q, k = llama.apply_rotary_pos_emb(q, k, *tables, unsqueeze_dim=2)
    size, counts = sparse["block_size"], sparse["block_counts"]
    # Random weights score many blocks alike, so rounding decides the choice, and it must be shared.
    means = thinops.nsa.pool(k, block_size=size)
    chosen = thinops.nsa.topk(q, means, block_counts=counts, block_size=size)[:, -CHECKED_ROWS:]
    o = nsa.select(q[:, -CHECKED_ROWS:].float(), k.float(), v.float(), chosen, block_size=size)
    ours = layer(x, tables, None)[0][:, -CHECKED_ROWS:]
    return relative_error(ours, layer.o_proj(o.flatten(2).to(x.dtype)))


def compare_sparse_steps(bench: Bench, case: Case) -> None:
    gc.collect()
    plain = build(case["model"], bench.device)
    plain.gradient_checkpointing_enable({"use_reentrant": False})
    batch = random_batch(case, plain.config.vocab_size, bench.device)
    sparse = {name: case[name] for name in ("block_counts", "block_size")}
    liger = bench.optional("liger_kernel.transformers")

    @torch.no_grad()
    def check(results: tuple[Tensor, Tensor]) -> float:
        finite = all(x.isfinite().all() for x in results)
        return _first_layers_error(plain, batch["input_ids"], sparse) if finite else math.inf

    bench.compare(
        "step with Liger's norms, rotary and MLP" if liger else "step",
        stepper(plain, batch, with_thinops=True, liger=liger, sparse=sparse),
        check=check,
        peers={
            "thinops, dense": stepper(plain, batch, with_thinops=True, liger=liger),
            "Liger, dense": liger and stepper(plain, batch, liger=liger),
        },
    )


def run(bench: Bench) -> None:
    if not importlib.util.find_spec("transformers"):
        bench.note("is left out, since transformers is not installed")
        return
    batches = [{"B": 4, "T": 2048}, {"B": 1, "T": 16384}, {"B": 1, "T": 16384, "documents": 8}]
    gpu = [{"model": "1B", **batch} for batch in batches]
    cpu = [{"model": "tiny", "B": 1, "T": 64, "documents": 2}]
    bench.run_cases("transformers", compare_steps, gpu=gpu, cpu=cpu)
    gpu = [{"model": "1B", "B": 1, "T": 65536, "block_counts": 32, "block_size": 64}]
    cpu = [{"model": "tiny", "B": 1, "T": 128, "block_counts": 4, "block_size": 16}]
    bench.run_cases("sparse", compare_sparse_steps, gpu=gpu, cpu=cpu)
