"""One of two ranks that run ring-flash-attn: `python -m tests.compat.ring_ranks RANK STORE`."""

import datetime
import sys

import torch
import torch.distributed as dist

import thinops
from tests.attention.helpers import assert_close, qkv, results
from tests.helpers import offsets
from thinops.reference import attention as reference

LENGTHS = [24, 72]


def check(function, rows, **options):
    """`rows` are this rank's tokens. The ring rounds dq to bfloat16 whatever the dtype."""
    torch.manual_seed(0)
    inputs = qkv("cpu", torch.bfloat16, sum(LENGTHS), size=32, heads=4, kv_heads=2)
    inputs.append(torch.randn_like(inputs[0]))
    expected = results(*(x.double() for x in inputs), reference.attention, **options)
    actual = results(*(x[:, rows] for x in inputs), function)
    assert_close(actual, [x[:, rows].bfloat16() for x in expected])


def main(rank, store):
    thinops.compat.install()
    script = getattr(torch.jit, "script", None)
    import ring_flash_attn as ring

    assert getattr(torch.jit, "script", None) is script
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    tokens = torch.arange(sum(LENGTHS))

    def half(x):
        return x.chunk(2)[rank]

    def zigzag(x):
        return torch.cat([x.chunk(4)[rank], x.chunk(4)[3 - rank]])

    def causal(function):
        return lambda *x: function(*x, causal=True)

    check(ring.ring_flash_attn_func, half(tokens))
    check(causal(ring.ring_flash_attn_func), half(tokens), causal=True)
    check(causal(ring.zigzag_ring_flash_attn_func), zigzag(tokens), causal=True)
    check(causal(ring.stripe_flash_attn_func), tokens[rank::2], causal=True)

    def packed(function):
        local = offsets([n // 2 for n in LENGTHS], "cpu"), max(LENGTHS) // 2
        return lambda *x: function(*(y[0] for y in x), *local, causal=True)[None]

    for function, part in (
        (ring.ring_flash_attn_varlen_func, half),
        (ring.zigzag_ring_flash_attn_varlen_func, zigzag),
    ):
        rows = torch.cat([part(document) for document in tokens.split(LENGTHS)])
        check(packed(function), rows, causal=True, cu_seqlens=offsets(LENGTHS, "cpu"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
