"""Trains the byte-level language model on a text file, then lets it write.

python -m examples.train README.md
torchrun --standalone --nproc-per-node 2 -m examples.train README.md --parallel fsdp
torchrun --standalone --nproc-per-node 4 -m examples.train README.md --parallel fsdp \\
    --context-ranks 2
"""

import argparse
import dataclasses
import importlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from examples.model import Config, LanguageModel

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))
UNTIMED_STEPS = 2  # these set up the optimiser, and fla tunes its kernels in them


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def add(name: str, default: object, meaning: str, **more: object) -> None:
        text = f"{meaning} (default: {default})"
        parser.add_argument(name, type=type(default), default=default, help=text, **more)

    parser.add_argument("text", type=Path, help="any file")
    add("--steps", 300, "optimiser steps")
    add("--batch", 4, "sequences in a step, over all processes")
    add("--context", 128, "bytes in a sequence")
    add("--learning-rate", 5e-3, "its peak")
    add("--log-every", 25, "steps between lines of output")
    add("--generate", 200, "bytes to write after training")
    add("--device", "cuda" if torch.cuda.is_available() else "cpu", "", choices=["cpu", "cuda"])
    add("--parallel", "ddp", "under torchrun", choices=["ddp", "fsdp"])
    add("--context-ranks", 1, "processes that share each sequence")
    add("--kernels", "thinops", "fla only trains, on a GPU", choices=["thinops", "fla"])
    for field in dataclasses.fields(Config):
        add(f"--{field.name.replace('_', '-')}", field.default, "of the model")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.context, options.log_every) < 1:
        parser.error("--steps, --batch, --context and --log-every must be positive")
    if not options.text.is_file() or options.text.stat().st_size <= options.context:
        parser.error(f"{options.text} must be a file of more than {options.context} bytes")
    if options.context_ranks < 1 or math.gcd(RANKS, options.context) % options.context_ranks:
        parser.error(f"--context-ranks must divide --context and the {RANKS} processes")
    if options.batch % (groups := RANKS // options.context_ranks):
        parser.error(f"--batch must be a multiple of {groups}, the processes over --context-ranks")
    if options.kernels == "fla" and options.context_ranks > 1:
        parser.error("fla's attention cannot share a sequence among processes")
    if options.kernels == "fla" and options.device != "cuda":
        parser.error("fla's kernels need a GPU")
    if options.attention not in ("fla", "paper"):
        parser.error("--attention must be fla or paper")
    if options.kernels == "fla" and options.attention == "paper":
        parser.error("fla's kernels cannot build the paper's attention")
    return options


def report(line: str) -> None:
    if RANK == 0:
        print(line, flush=True)


def build(options: argparse.Namespace) -> LanguageModel:
    """The same first weights in every process, and on either library's kernels."""
    config = Config(*(getattr(options, field.name) for field in dataclasses.fields(Config)))
    torch.manual_seed(0)
    model = LanguageModel(config)
    if options.kernels == "fla":
        weights = model.state_dict()
        model = LanguageModel(config, importlib.import_module("examples.fla_layers"))
        model.load_state_dict(weights)
    return model.to(options.device)


def distribute(model: LanguageModel, options: argparse.Namespace) -> nn.Module:
    if options.parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(options.device, (RANKS,))
    # The loss reads the head's weight without calling the head, so the head stays with the root.
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def batches(text: Tensor, options: argparse.Namespace) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's share of each step's (tokens, targets)."""
    generator = torch.Generator().manual_seed(0)
    sharing = options.context_ranks
    windows = text.unfold(0, options.context + 1, 1)
    for _ in range(options.steps):
        starts = torch.randint(len(windows), (options.batch,), generator=generator)
        rows = windows[starts[RANK // sharing :: RANKS // sharing]].to(
            options.device, non_blocking=True
        )
        tokens, targets = (x.chunk(sharing, 1)[RANK % sharing] for x in (rows[:, :-1], rows[:, 1:]))
        yield tokens.long(), targets.long()


def mixed_precision(device: str) -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


def train(model: nn.Module, text: Tensor, options: argparse.Namespace) -> Iterator[Tensor]:
    """Takes a step, and yields its loss, for each batch."""
    optimiser = torch.optim.AdamW(model.parameters(), options.learning_rate, betas=(0.9, 0.95))
    # Every process has as many tokens, so the mean of all their gradients is the batch's.
    group = dist.new_subgroups(options.context_ranks)[0] if options.context_ranks > 1 else None
    for step, (tokens, targets) in enumerate(batches(text, options)):
        done = step / options.steps
        warmed = min(1, 10 * (step + 1) / options.steps)
        decayed = (1 + math.cos(math.pi * done)) / 2
        optimiser.param_groups[0]["lr"] = options.learning_rate * warmed * decayed
        with mixed_precision(options.device):
            loss = model(tokens, targets, group=group)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        yield loss.detach() / RANKS


def clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def watch(losses: Iterator[Tensor], options: argparse.Namespace) -> None:
    """Runs the steps, and reports their losses, speed and memory."""
    for step, loss in enumerate(losses, 1):
        if step == 1 or step % options.log_every == 0:
            if dist.is_initialized():
                dist.all_reduce(loss)
            report(f"step {step} loss {loss.item():.5f}")
        if step == UNTIMED_STEPS:
            start = clock(options.device)
            if options.device == "cuda":
                torch.cuda.reset_peak_memory_stats()
    if options.steps > UNTIMED_STEPS:
        tokens = (options.steps - UNTIMED_STEPS) * options.batch * options.context
        report(f"{tokens / (clock(options.device) - start):,.0f} tokens a second")
    if options.device == "cuda":
        report(f"{torch.cuda.max_memory_allocated() / 2**30:.2f} GiB at the peak")


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8)
    model = trained = build(options)
    report(f"{sum(p.numel() for p in model.parameters()):,} parameters, on {options.kernels}")
    if RANKS > 1:
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
        trained = distribute(model, options)
    watch(train(trained, text, options), options)
    if options.generate and options.kernels == "thinops":
        # Every process takes part, since under FSDP each holds only a shard of the weights.
        with mixed_precision(options.device):
            written = model.generate(text[None, :16].to(options.device).long(), options.generate)
        report(bytes(written[0].tolist()).decode(errors="replace"))
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
