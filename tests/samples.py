"""A small valid call of each public operation, for the tests that hold for all of them.

`SAMPLES[name](make)` gives a function that returns one tensor, and its floating inputs. Sizes
differ from each other where they can, so that a test can tell the axes apart.
"""

from dataclasses import dataclass

import torch

import thinops
from thinops import blocksparse, nsa

PATTERN = [[[1, 0, 1], [0, 1, 1]]]
T = 37


@dataclass
class Make:
    device: torch.device
    dtype: torch.dtype

    def values(self, *shapes):
        return [torch.randn(shape).to(self.device, self.dtype) for shape in shapes]

    def indices(self, values):
        return torch.as_tensor(values).to(self.device)

    def qkv(self):
        return self.values((1, T, 4, 64), (1, T, 2, 64), (1, T, 2, 64))

    def offsets(self):
        return self.indices([0, 20, 20, T])


def attention_masked(make):
    layout = blocksparse.Layout(torch.ones(3, 3).tril(), 16)
    slopes = make.indices([0.5, 0.25, 0.125, 0.0625])

    def function(q, k, v, mask):
        return thinops.attention(q, k, v, mask=mask, layout=layout, alibi_slopes=slopes)

    return function, make.qkv() + make.values((T, T))


def attention_packed(make):
    offsets = make.offsets()
    return lambda *qkv: thinops.attention(*qkv, causal=True, cu_seqlens=offsets), make.qkv()


def attention_cached(make):
    options = {"cu_seqlens": make.offsets(), "key_lengths": make.indices([11, 0, 17])}

    def function(q, k, v, mask, sinks):
        return thinops.attention(q, k, v, mask=mask, sinks=sinks, **options)

    return function, make.qkv() + make.values((T, T), (4,))


def attention_paged(make):
    cache = {"key_lengths": make.indices([T]), "page_table": make.indices([[4, 0, 2]])}
    inputs = make.values((1, 7, 4, 64), (5, 16, 2, 64), (5, 16, 2, 64))
    return lambda *qkv: thinops.attention(*qkv, causal=True, **cache), inputs


def nsa_all_branches(make):
    options = {"block_counts": 3, "block_size": 16, "window_size": 5, "cu_seqlens": make.offsets()}
    gates = make.values(*[(1, T, 4)] * 3)
    return lambda *inputs: thinops.parallel_nsa(*inputs, **options), make.qkv() + gates


def nsa_overlapping(make):
    options = {"block_size": 16, "window_size": 5, "cu_seqlens": make.indices([0, T])}

    def function(q, k, v, gate, *window_kv):
        return thinops.parallel_nsa(
            q, k, v, gate, None, gate, compression=(12, 4), window_kv=window_kv, **options
        )

    return function, make.values(*[(1, T, 1, 8)] * 3, (1, T, 1), *[(1, T, 1, 8)] * 2)


def nsa_decoding(make):
    pair = make.indices([0, 1, 3]), make.indices([0, 90, 200])
    options = {"block_counts": 4, "block_size": 16, "window_size": 5, "compression": (8, 4)}

    def function(q, k, v, gate):
        return thinops.parallel_nsa(q, k, v, gate, gate, gate, cu_seqlens=pair, **options)

    return function, make.values((1, 3, 2, 8), *[(1, 200, 1, 8)] * 2, (1, 3, 2))


def nsa_select(make):
    indices = make.indices(torch.rand(1, T, 2, 3).argsort())
    counts = make.indices(torch.randint(4, (1, T, 2)))
    return lambda *qkv: nsa.select(*qkv, indices, block_counts=counts, block_size=16), make.qkv()


def indexed(dense):
    def sample(make):
        options = {"block_counts": 2, "block_size": 16, "cu_seqlens": make.offsets()}

        def function(*inputs):
            o, loss = thinops.indexed_attention(*inputs, dense=dense, **options)
            return o + loss.to(o.dtype)

        return function, make.values(*((1, T, heads, 8) for heads in (2, 1, 1, 1, 1)))

    return sample


def product(mode, *shapes):
    def sample(make):
        op = blocksparse.matmul(torch.tensor(PATTERN), 16, mode)
        return lambda a, b: op(a, b), make.values(*shapes)

    return sample


def sparse_softmax(make):
    layout = blocksparse.Layout(torch.tensor(PATTERN), 16)
    op = blocksparse.softmax(layout)

    def function(x, bias):
        packed = blocksparse.sparsify_tensor(x, layout)
        return blocksparse.densify_tensor(op(packed, scale=0.5, rel_logits=bias), layout)

    return function, make.values((2, 1, 32, 48), (2, 1, 32, 7))


def conv(make):
    options = {"activation": "silu", "cu_seqlens": make.offsets(), "output_final_state": True}

    def function(x, weight, bias, residual, state):
        y, final = thinops.causal_conv1d(
            x, weight, bias, residual=residual, initial_state=state, **options
        )
        return torch.cat([y.flatten(), final.flatten()])

    return function, make.values((1, T, 24), (24, 4), (24,), (1, T, 24), (3, 24, 4))


def conv_update(make):
    options = {"positions": make.indices([1, 7]), "state_indices": make.indices([2, 0])}

    def function(x, state, weight):
        return thinops.causal_conv1d_update(x, state.clone(), weight, **options)

    return function, make.values((2, 5, 24), (3, 24, 6), (24, 4))


def cross_entropy(make):
    target = make.indices([3, -100, 39, 0, 17])
    weights = make.indices(torch.rand(40))
    return lambda x: thinops.cross_entropy(x, target, class_weight=weights), make.values((5, 40))


def linear_cross_entropy(make):
    target = make.indices([3, -100, 39, 0, 17])

    def function(x, weight, bias):
        return thinops.linear_cross_entropy(x, target, weight, bias, label_smoothing=0.1)

    return function, make.values((5, 8), (40, 8), (40,))


def log_probs(make):
    target = make.indices([[3, 3], [-100, -100], [39, 0], [0, -100], [17, 5]])

    def function(x, weight, bias):
        result = thinops.linear_log_probs(x, target, weight, bias)
        return result.log_probs + result.entropy[:, None]

    return function, make.values((5, 8), (40, 8), (40,))


def divergence(make):
    teacher = make.values((5, 16), (40, 16))

    def function(x, weight, bias):
        return thinops.linear_divergence(x, weight, *teacher, bias=bias, beta=0.5)

    return function, make.values((5, 8), (40, 8), (40,))


DIFFERENTIABLE = {
    "attention masked": attention_masked,
    "attention packed": attention_packed,
    "attention cached": attention_cached,
    "nsa": nsa_all_branches,
    "nsa overlapping": nsa_overlapping,
    "nsa select": nsa_select,
    "indexed": indexed(dense=False),
    "indexed warm-up": indexed(dense=True),
    "sdd": product("sdd", (2, 1, 32, 24), (2, 1, 24, 48)),
    "dsd": product("dsd", (2, 4, 16, 16), (2, 1, 48, 24)),
    "dds": product("dds", (2, 1, 24, 32), (2, 4, 16, 16)),
    "softmax": sparse_softmax,
    "conv": conv,
    "cross entropy": cross_entropy,
    "linear loss": linear_cross_entropy,
    "log probs": log_probs,
    "divergence": divergence,
}
SAMPLES = DIFFERENTIABLE | {
    "attention paged": attention_paged,
    "conv update": conv_update,
    "nsa decoding": nsa_decoding,
}


def evaluate(function, inputs, backward=True):
    """The output and, with `backward`, the inputs' gradients."""
    leaves = [x.detach().requires_grad_(backward) for x in inputs]
    y = function(*leaves)
    if not backward:
        return [y]
    incoming = torch.arange(y.numel(), device=y.device).view(y.shape).cos().to(y.dtype)
    return [y.detach(), *torch.autograd.grad(y, leaves, incoming)]


def device_bytes_held():
    """Autograd's GPU thread drops a task only after answering, so it first gets an empty one."""
    if torch.cuda.is_initialized():
        nothing = torch.empty(0, device="cuda", requires_grad=True)
        torch.autograd.grad(nothing * 2, nothing, nothing.detach())
    return torch.cuda.memory_allocated()
