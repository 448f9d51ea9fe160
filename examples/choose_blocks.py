"""Prints a pretrained model's loss and speed on a text, dense and at several block counts.

python -m examples.choose_blocks HuggingFaceTB/SmolLM2-135M-Instruct book.txt --tokens 8192
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import thinops


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("text", type=Path, help="a UTF-8 file")
    add("--tokens", type=int, default=8192, help="how many to read from its start (default: 8192)")
    add("--block-counts", type=int, nargs="+", default=[64, 32, 16, 8], help="those to try")
    add("--block-size", type=int, default=64, choices=[16, 32, 64, 128])
    add("--layers", type=int, nargs="+", help="the sparse ones (default: all with full attention)")
    add("--train", action="store_true", help="time the backward too, with checkpointing")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    options = parser.parse_args(arguments)
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    if options.tokens < 2 or min(options.block_counts) < 3:
        parser.error("--tokens must be at least 2, and --block-counts at least 3")
    return options


def measure(model: Any, tokens: Tensor, train: bool) -> tuple[float, float]:
    """The loss on the second half, whose tokens have the most past to lose, and the seconds."""
    labels = tokens.clone()
    labels[:, : tokens.shape[1] // 2] = -100
    start = time.perf_counter()
    with torch.set_grad_enabled(train):
        loss = model(tokens, labels=labels, use_cache=False, skip_logits=True).loss
        if train:
            loss.backward()
            model.zero_grad()
    return loss.item(), time.perf_counter() - start  # item() waits for the device


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    on_gpu = options.device == "cuda"
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(options.text.read_text(encoding="utf-8"), verbose=False)["input_ids"]
    if len(ids) < options.tokens:
        raise SystemExit(f"{options.text} has {len(ids)} tokens, fewer than --tokens")
    tokens = torch.tensor([ids[: options.tokens]], device=options.device)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    model.to(options.device).train(options.train)
    if options.train:
        model.gradient_checkpointing_enable()

    print(f"Loss on tokens {options.tokens // 2} to {options.tokens}, on {options.device}")
    print("blocks    keys    loss  change  tokens/s  speed")
    dense = None
    for count in (None, *options.block_counts):
        sparse = {"block_counts": count, "block_size": options.block_size, "layers": options.layers}
        thinops.compat.patch_transformers(model, sparse=sparse if count else None)
        # The first pass on a GPU loads kernels and grows the allocator's pool.
        runs = [measure(model, tokens, options.train) for _ in range(3 if on_gpu else 1)]
        loss, seconds = min(runs, key=lambda run: run[1])
        dense = dense or (loss, seconds)
        keys = min(count * options.block_size, options.tokens) if count else options.tokens
        print(
            f"{count or 'all':>6} {keys:7} {loss:7.3f} {loss - dense[0]:+7.3f} "
            f"{options.tokens / seconds:9.0f} {dense[1] / seconds:5.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
