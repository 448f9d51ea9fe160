"""What users stored with a release opens in this one, and gives the same results.

Each format has a folder here that is never rewritten. `python -m tests.stored.test_stored FOLDER`
fills a new one from the thinops on the path.
"""

import sys
from pathlib import Path

import pytest
import torch

from thinops import blocksparse, nn
from thinops.blocksparse import layouts
from thinops.compat.adapters import fla_conv, fla_loss, fla_nsa, xformers_attention

NSA = {"hidden_size": 8, "num_heads": 2, "num_kv_heads": 1, "head_dim": 4, "qkv_bias": True}
NSA |= {"block_size": 16, "block_counts": 4, "window_size": 5}
LOSS = {"label_smoothing": 0.1, "logit_softcapping": 3.0, "ignore_index": 2}


def layout():
    return layouts.sliding_window(32, 16, radius=0, heads=1)


def tokens(length=9):
    return [torch.randn(1, length, 8)]


def logits():
    return [torch.randn(9, 8), torch.arange(9) % 8]


def head():
    return [*logits(), torch.randn(8, 8)]


def dense():
    return torch.randn(1, 1, 32, 4)


# For each module: how to make it, and its inputs.
MODULES = {
    "nsa": (lambda: nn.NativeSparseAttention(**NSA), lambda: tokens(90)),
    "conv": (lambda: nn.ShortConvolution(8, 3, bias=True), tokens),
    "loss": (lambda: nn.FusedCrossEntropyLoss(class_weight=torch.rand(8), shift=1, **LOSS), logits),
    "linear_loss": (
        lambda: nn.FusedLinearCrossEntropyLoss(class_weight=torch.rand(8), **LOSS),
        head,
    ),
    "fla_nsa": (lambda: fla_nsa.NativeSparseAttention(**NSA), lambda: tokens(20)),
    "fla_conv": (lambda: fla_conv.ShortConvolution(8, 3), tokens),
    "fla_loss": (lambda: fla_loss.FusedCrossEntropyLoss(**LOSS), logits),
    "fla_linear_loss": (lambda: fla_loss.FusedLinearCrossEntropyLoss(**LOSS), head),
    "xformers": (
        lambda: xformers_attention.BlockSparseAttention(layout().pattern.long(), 16, num_heads=1),
        lambda: [dense(), dense(), dense()],
    ),
}


def block_sparse_results(stored):
    packed, pattern = stored["packed"], stored["layout"]
    return [
        stored["sdd"](stored["dense"], stored["dense"]),
        stored["dsd"](stored["softmax"](packed, is_causal=True), stored["dense"]),
        blocksparse.densify_tensor(packed, pattern).sum(2),
        pattern.pattern,
    ]


@torch.no_grad()
def next_step(stored):
    return stored["layer"](stored["token"], cache=stored["cache"])


def seeded_layouts():
    options = {"length": 200, "block": 16, "heads": 2, "random_blocks": 2}
    generator = torch.Generator().manual_seed(1)
    return [
        layouts.bigbird(**options, generator=generator),
        layouts.variable(**options, windows=(1, 3), causal=True, generator=generator),
        layouts.fixed(200, 16, patterns=2, global_rows=True, heads=3),
    ]


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    folder.mkdir()
    for name, (make, make_inputs) in MODULES.items():
        module, inputs = make(), make_inputs()
        stored = {"module": module, "state_dict": module.state_dict(), "inputs": inputs}
        torch.save(stored | {"result": module(*inputs)}, folder / f"{name}.pt")

    causal = layouts.causal(32, 16)
    stored = {
        "layout": causal,
        "packed": blocksparse.sparsify_tensor(torch.randn(1, 1, 32, 32), causal),
        "dense": dense(),
        "sdd": blocksparse.matmul(layout().pattern, 16, "sdd", trans_b=True),
        "dsd": blocksparse.matmul(causal, mode="dsd"),
        "softmax": blocksparse.softmax(causal),
    }
    torch.save(stored | {"result": block_sparse_results(stored)}, folder / "blocksparse.pt")
    torch.save(seeded_layouts(), folder / "layouts.pt")

    layer, x = nn.NativeSparseAttention(**NSA), torch.randn(2, 21, 8)
    cache, mask = layer.Cache(), torch.arange(21) >= torch.tensor([[0], [3]])
    layer(x[:, :20], attention_mask=mask[:, :20], cache=cache)
    result = layer(x, attention_mask=mask)[:, 20:].clone()
    stored = {"layer": layer, "cache": cache, "token": x[:, 20:].clone(), "result": result}
    torch.save(stored, folder / "cache.pt")


@pytest.fixture(params=["format_1"])
def folder(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture
def load(folder, device):
    return lambda name: torch.load(folder / f"{name}.pt", device, weights_only=False)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5, check_device=False)


@pytest.mark.parametrize("name", MODULES)
def test_pickled_module(load, name):
    stored = load(name)
    assert_same(stored["module"](*stored["inputs"]), stored["result"])


@pytest.mark.parametrize("name", MODULES)
def test_state_dict(load, device, name):
    stored, module = load(name), MODULES[name][0]().to(device)
    module.load_state_dict(stored["state_dict"])
    assert_same(module(*stored["inputs"]), stored["result"])


def test_block_sparse_objects(load):
    stored = load("blocksparse")
    assert_same(block_sparse_results(stored), stored["result"])


def test_cache(load):
    stored = load("cache")
    assert_same(next_step(stored), stored["result"])


def test_layouts_load_safely_and_are_made_alike_from_a_seed(folder):
    assert torch.load(folder / "layouts.pt", weights_only=True) == seeded_layouts()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
