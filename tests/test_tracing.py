"""One graph serves every size, and every value of a float option."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim, export

import thinops
from tests.samples import evaluate
from thinops import blocksparse, nn, nsa

LAYOUT = blocksparse.Layout(torch.ones(2, 2).tril(), 16)
SOFTMAX, SDD = blocksparse.softmax(LAYOUT), blocksparse.matmul(LAYOUT, mode="sdd", trans_b=True)
NSA = {"block_size": 16, "window_size": 8}


def classes_of(x):
    return x.detach().argmax(-1).where(x[..., 0] > -1, -100)


def offsets_of(x):
    return torch.arange(3, device=x.device) * (x.shape[0] * x.shape[1] // 2)


def in_one_row(x):
    return x.flatten(0, 1)[None]


def all_branches(x, **options):
    return thinops.parallel_nsa(x, x, x, *x.unbind(3)[:3], **NSA, **options)


def linear_loss(x, **options):
    weight = torch.arange(64, device=x.device).view(8, 8).cos()
    return thinops.linear_cross_entropy(x, classes_of(x), weight, **options)


def first_blocks(x):
    return torch.zeros_like(x[..., :1], dtype=torch.int32)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.layer = nn.NativeSparseAttention(
            hidden_size=16, num_heads=2, num_kv_heads=1, head_dim=8, **NSA
        )
        self.conv = nn.ShortConvolution(16, 4)

    def forward(self, x):
        return self.function(self, x)


# Each takes a module and x, [B, T, 2, 8].
EXPORTED = {
    "attention": lambda m, x: thinops.attention(x, x, x, causal=True, return_lse=True),
    "attention masked": lambda m, x: thinops.attention(x, x, x, mask=x[:, None, None, :, 0, 0] > 0),
    "attention heads first": lambda m, x: thinops.attention(
        *[x.transpose(1, 2).contiguous().transpose(1, 2)] * 3
    ),
    "attention packed": lambda m, x: thinops.attention(
        *[in_one_row(x)] * 3, cu_seqlens=offsets_of(x)
    ),
    "nsa": lambda m, x: all_branches(x),
    "nsa many blocks": lambda m, x: all_branches(x, block_counts=10**6),
    "nsa counts": lambda m, x: all_branches(
        x, block_counts=first_blocks(x)[..., 0] + 2, max_block_count=3
    ),
    "nsa packed": lambda m, x: all_branches(in_one_row(x), cu_seqlens=offsets_of(x)),
    "nsa overlapping": lambda m, x: all_branches(x, compression=(8, 4), window_kv=(x, x)),
    "nsa pool": lambda m, x: nsa.pool(x, block_size=16),
    "nsa topk": lambda m, x: nsa.topk(x, nsa.pool(x, block_size=16), block_size=16),
    "nsa layer": lambda m, x: m.layer(x.flatten(2), attention_mask=x[..., 0, 0] > -1),
    "conv": lambda m, x: m.conv(x.flatten(2), output_final_state=True),
    "conv masked": lambda m, x: m.conv(
        x.flatten(2), mask=x[..., 0, 0] > 0, output_final_state=True
    ),
    "cross entropy": lambda m, x: thinops.cross_entropy(x, classes_of(x), reduction="none"),
    "cross entropy shifted": lambda m, x: thinops.cross_entropy(
        x[:, :, 0], classes_of(x[:, :, 0]), shift=1, divisor=x.shape[0]
    ),
    "linear loss": lambda m, x: linear_loss(x, memory_budget=4096),
    "linear loss skipping": lambda m, x: linear_loss(
        x[:, :, 0], skip_ignored=True, shift=2, reduction="none"
    ),
    "block-sparse": lambda m, x: SOFTMAX(SDD(*[x[:, None, None, :, 0, 0].repeat(1, 1, 32, 1)] * 2)),
}


@pytest.mark.parametrize("name", EXPORTED)
def test_export_keeps_sizes_dynamic(name):
    module = Function(EXPORTED[name])
    least = 17 if name in ("nsa pool", "nsa topk") else 2  # torch wants two pooled rows
    sizes = {"x": {0: Dim("B"), 1: Dim("T", min=least)}}
    exported = export(module, (torch.randn(3, 37, 2, 8),), dynamic_shapes=sizes).module()
    for shape in ((2, least), (5, 32), (4, 300)):
        x = torch.randn(*shape, 2, 8)
        torch.testing.assert_close(exported(x), module(x))


def losses(*options):
    for option in options:
        yield (
            f"cross entropy {option}",
            lambda x, s, o=option: thinops.cross_entropy(x, classes_of(x), **{o: s}),
        )
        yield f"linear loss {option}", lambda x, s, o=option: linear_loss(x, **{o: s})


# Each takes x, [1, 32, 2, 8], and a float.
VARYING = {
    "attention": lambda x, s: thinops.attention(x, x, x, scale=s, softcap=1 + s),
    "attention dropout": lambda x, s: thinops.attention(x, x, x, dropout_p=s),
    "nsa": lambda x, s: all_branches(x, scale=s),
    "nsa select": lambda x, s: nsa.select(x, x, x, first_blocks(x), block_size=16, scale=s),
    "softmax": lambda x, s: blocksparse.densify_tensor(
        SOFTMAX(SDD(*[x.flatten(2)[None]] * 2), scale=s), LAYOUT, value=s
    ),
    **dict(losses("divisor", "l2warp")),
    "linear loss formula": lambda x, s: linear_loss(
        x, label_smoothing=s, logit_scale=s, logit_softcapping=s, lse_square_scale=s
    ),
}


@pytest.mark.parametrize("name", VARYING)
def test_a_float_that_changes_costs_one_more_graph(name):
    function, x = VARYING[name], torch.randn(1, 32, 2, 8)
    torch.compiler.reset()
    graphs = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=graphs, fullgraph=True)
    for s in (0.1, 0.2, 0.35, 0.7):
        results = []
        for f in (compiled, function):
            torch.manual_seed(1)
            results.append(evaluate(lambda x: f(x, s), [x]))  # noqa: B023
        torch.testing.assert_close(*results)
    assert graphs.frame_count <= 2


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "linear loss divisor", "cross entropy l2warp"])
def test_cuda_graphs_do_not_keep_an_old_float(name):
    function, x = VARYING[name], torch.randn(1, 32, 2, 8, device="cuda")
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for s in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6):
        expected = evaluate(lambda x: function(x, s), [x])  # noqa: B023
        actual = evaluate(lambda x: compiled(x, s), [x])  # noqa: B023
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
