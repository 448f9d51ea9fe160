"""A step of the model and loss that TRL's trainers run, with and without `compat.patch_trl`.

The model and the step are those of the training benchmark. The distillation's teacher has the same
shape. Generation and the trainer's bookkeeping are left out, because thinops does not change them.
"""

import importlib.util
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import thinops
from benchmarks.harness import Bench, Case, relative_error
from benchmarks.training import build


def objective(case: Case, model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    from trl.trainer import distillation_trainer, utils

    if case["loss"] == "log_probs":
        utils.add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
        return lambda: model(input_ids=tokens, labels=tokens, fused_lm_head=True).loss
    teacher = build(case["model"], tokens.device).requires_grad_(False)

    def divergence() -> Tensor:
        hidden = [m.model(input_ids=tokens).last_hidden_state for m in (model, teacher)]
        heads, mask = (model.lm_head.weight, teacher.lm_head.weight), torch.ones_like(tokens)
        return distillation_trainer._chunked_divergence_loss(*hidden, *heads, mask, 1.0)[0]

    return divergence


def compare_steps(bench: Bench, case: Case) -> None:
    from trl.trainer import distillation_trainer, utils

    model = build(case["model"], bench.device)
    tokens = torch.randint(model.config.vocab_size, (case["B"], case["T"]), device=bench.device)
    # With a rate of 0, both contenders see the same weights.
    optimiser = torch.optim.AdamW(model.parameters(), 0.0, fused=True)
    loss_of = objective(case, model, tokens)

    def theirs() -> tuple[Tensor, Tensor]:
        loss = loss_of()
        loss.backward()
        gradient = model.model.layers[0].self_attn.v_proj.weight.grad
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach(), gradient

    def ours() -> tuple[Tensor, Tensor]:
        with mock.patch.dict(vars(utils), {}), mock.patch.dict(vars(distillation_trainer), {}):
            thinops.compat.patch_trl()
            return theirs()

    bench.compare(
        "step",
        ours,
        check=lambda results: relative_error(results, theirs()),
        tolerance=0.1,  # both sides have rounded to bf16 in every layer
        peers={"TRL": theirs},
    )


def run(bench: Bench) -> None:
    if not importlib.util.find_spec("trl"):
        bench.note("is left out, since TRL is not installed")
        return
    losses = [{"loss": "log_probs"}, {"loss": "divergence"}]
    gpu = [{"model": "1B", "B": 4, "T": 2048} | loss for loss in losses]
    cpu = [{"model": "tiny", "B": 1, "T": 32} | loss for loss in losses]
    for case in bench.cases("trl", gpu=gpu, cpu=cpu):
        compare_steps(bench, case)
