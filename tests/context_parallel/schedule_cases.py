"""The work, the bytes and the overlap that docs/context-parallel.md states."""

from unittest import mock

import torch
import torch.distributed as dist

import thinops
from tests.helpers import qkv
from thinops._context_parallel import exchange
from thinops._extension import C

ROWS, HEADS, KV_HEADS, SIZE = 24, 4, 2, 8


class Log:
    """Watches the kernels and collectives of one forward and backward."""

    def __init__(self, ranks, **options):
        self.rank, self.others = ranks.rank, ranks.count - 1
        self.sent, self.under_way, self.overlapped, self.shapes = 0, 0, [], []
        shape = {"size": SIZE, "heads": HEADS, "kv_heads": KV_HEADS}
        inputs = [x.requires_grad_() for x in qkv(ranks.device, torch.float32, ROWS, **shape)]
        with (
            self.watching(dist, "all_gather_into_tensor", self.on_gather),
            self.watching(dist, "all_to_all_single", self.on_exchange),
            self.watching(exchange._Route, "wait", self.on_wait),
            self.watching(C, "attention_fwd", self.on_kernel),
            self.watching(C, "attention_bwd", self.on_kernel),
        ):
            thinops.attention(*inputs, **options, process_group=ranks.group).sum().backward()

    @staticmethod
    def watching(owner, name, note):
        function = getattr(owner, name)

        def call(*args, **kwargs):
            note(*args)
            return function(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    def on_gather(self, _, x, *rest):
        self.under_way += 1
        self.sent += self.others * x.numel() * x.is_floating_point()

    def on_exchange(self, _, x, received, sent, *rest):
        self.under_way += 1
        self.sent += (sum(sent) - sent[self.rank]) * x.shape[1:].numel()

    def on_wait(self, _):
        self.under_way -= 1

    def on_kernel(self, x):
        self.overlapped.append(self.under_way > 0)
        self.shapes.append((*x.q.shape[1:3], x.k.shape[1]))


def causal(ranks):
    log, tokens = Log(ranks, causal=True), ranks.count * ROWS
    scores = sum(heads * sum(range(tk - tq + 1, tk + 1)) for tq, heads, tk in log.shapes[:4])
    assert scores * ranks.count == HEADS * tokens * (tokens + 1) // 2
    assert {tq for tq, _, _ in log.shapes} == {ROWS // 2}
    keys = (ranks.count - 1) * ROWS * KV_HEADS * 2 * SIZE
    queries = ROWS // 2 * HEADS * 2 * SIZE * (2 * ranks.rank + 1 != ranks.count)
    assert log.sent == 2 * (keys + queries)
    assert log.overlapped == [True] * 8 and log.under_way == 0


def window(ranks):
    log = Log(ranks, window=(5, 0))
    neighbours = (ranks.rank > 0) + (ranks.rank < ranks.count - 1)
    assert log.sent == neighbours * 5 * KV_HEADS * 2 * SIZE
    assert {tk for _, _, tk in log.shapes} == {ROWS + 5 * (ranks.rank > 0)}


CASES = (causal, window)
