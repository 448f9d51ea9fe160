"""Attention's sections. problem.py says what the keys of a case mean."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.attention import ordinary, peers
from benchmarks.attention.problem import MASKS, PASSES, Contender, Problem, ours
from benchmarks.harness import Bench, Case
from thinops.blocksparse import Layout, layouts


def shape(batch: int, keys: int, heads: int, kv_heads: int, size: int, **more: Any) -> Case:
    return {"B": batch, "T": keys, "HQ": heads, "H": kv_heads, "D": size, **more}


def small(**more: Any) -> Case:
    return {**shape(2, 96, 2, 1, 32), **more}


MODELS = [
    shape(4, 4096, 32, 8, 128),
    shape(16, 1024, 32, 8, 128),
    shape(4, 4096, 16, 16, 128, causal=False),
    shape(1, 16384, 32, 8, 64),
    shape(8, 2048, 32, 8, 64),
    shape(2, 8192, 32, 32, 192, V=128),
    shape(2, 8192, 16, 4, 256),
    shape(2, 16384, 32, 8, 128, window=512),
    shape(2, 16384, 32, 8, 128, softcap=50.0),
    shape(1, 65536, 32, 8, 128, documents="512-4096"),
    shape(1, 65536, 32, 8, 128, documents="64-512"),
]
DECODING = [
    shape(1, 8192, 32, 8, 128, TQ=1),
    shape(1, 131072, 32, 8, 128, TQ=1),
    *(shape(8, 32768, 32, 8, 128, TQ=rows) for rows in (1, 4, 16)),
    shape(1, 8192, 32, 8, 128, TQ=8),
    *(shape(64, 4096, *heads, 128, TQ=1, mask="padding") for heads in ((16, 16), (32, 8))),
    *(shape(64, 4096, *heads, 128, TQ=1, packed=True) for heads in ((16, 16), (32, 8))),
    shape(16, 8192, 8, 1, 256, TQ=1),
    shape(8, 8192, 128, 1, 576, V=512, TQ=1),
]
PAGED = [
    *(shape(8, 32768, 32, 8, 128, TQ=1, page=page) for page in (16, 64, 256)),
    shape(1, 8192, 32, 8, 128, TQ=1, page=16),
    shape(64, 4096, 64, 8, 64, TQ=4, page=16),
    *(shape(2, 16384, 32, 8, 128, TQ=1024, page=page) for page in (16, 256)),
    shape(8, 8192, 128, 1, 576, V=512, TQ=1, page=64),
]
OPTIONS = [
    shape(2, 4096, 16, 16, 128, dropout_p=0.1),
    shape(32, 512, 12, 12, 64, dropout_p=0.1, causal=False),
    *(shape(2, 4096, 16, 16, 64, mask=mask) for mask in ("bias", "learned-bias")),
    *(shape(2, 4096, 16, 16, 128, mask=mask) for mask in ("min-right", "min-left")),
    shape(2, 2048, 16, 16, 128, dtype=torch.float32),
    shape(2, 4096, 16, 16, 128, alibi=True),
    shape(1, 8192, 16, 16, 128, documents="4-16"),
]
SINKS = [
    shape(2, 4096, 64, 8, 64, sinks=True),
    shape(2, 4096, 64, 8, 64, sinks=True, window=128),
    shape(8, 8192, 64, 8, 64, sinks=True, TQ=1),
]
WORKLOAD = [(8, 128, 2096), (8, 1024, 256), (12, 512, 1024), (128, 128, 512)]  # B, T, hidden size
WORKLOAD += [(8, 2048, 4096), (16, 1024, 5120), (512, 128, 2560)]
SHAPES = [{"B": b, "H": h, "T": t, "D": hidden // h} for h in (8, 32) for b, t, hidden in WORKLOAD]
SMALL_SHAPES = [{"B": 2, "H": 2, "T": 128, "D": 65}, {"B": 1, "H": 2, "T": 256, "D": 64}]


def model_case(bench: Bench, case: Case) -> None:
    problem = Problem(bench, case)
    others = peers.flash_attention_4(bench, problem)
    if not case.keys() & {"window", "documents", "softcap"}:
        others |= peers.sdpa_peers(bench, **peers.sdpa_options(problem))
    elif bench.on_gpu and "softcap" not in case:
        others[peers.FA2] = peers.flash_attention_2(problem)
    problem.compare(others)


def decoding_case(bench: Bench, case: Case) -> None:
    """The peers see every key, which costs the same bytes and lets them use their best kernels."""
    problem, contender = Problem(bench, case), None
    others = peers.sdpa_peers(bench, ", no mask" * ("mask" in case or case["TQ"] > 1))
    if case["H"] == case["TQ"] == 1:
        others["two bmm"] = peers.two_products()
    if "packed" in case:
        steps = torch.arange(case["B"] + 1, dtype=torch.int32, device=bench.device)
        attend = ours(causal=True, cu_seqlens=(steps * case["TQ"], steps * case["T"])).attend
        contender = Contender(attend, lambda x: x.flatten(0, 1)[None])
    problem.compare(others, contender=contender)


def paged_case(bench: Bench, case: Case) -> None:
    problem = Problem(bench, case)
    order = torch.randperm(case["B"] * case["T"] // case["page"], device=bench.device)
    k, v = (x.view(-1, case["page"], *x.shape[2:])[order] for x in (problem.k, problem.v))
    table = order.argsort().view(case["B"], -1).int()
    lengths = table.new_full((case["B"],), case["T"])
    attend = ours(causal=True, key_lengths=lengths, page_table=table).attend
    contiguous = ("contiguous", ours(causal=True, key_lengths=lengths))
    problem.compare({}, contender=Contender(lambda q, *_: attend(q, k, v)), baseline=contiguous)


def option_case(bench: Bench, case: Case) -> None:
    problem = Problem(bench, case)
    if "documents" in case:
        problem.compare({peers.FA2: peers.flash_attention_2(problem)} if bench.on_gpu else {})
    else:
        name = "SDPA, no ALiBi" if "alibi" in case else "SDPA"
        problem.compare({name: peers.sdpa(**peers.sdpa_options(problem))})


def sinks_case(bench: Bench, case: Case) -> None:
    problem = Problem(bench, case)
    problem.compare({}, baseline=("no sinks", ours(**problem.options | {"sinks": None})))


def flagged_case(bench: Bench, case: Case) -> None:
    problem = Problem(bench, {**case, "dtype": torch.float16, "order": "heads"})
    plain = peers.plain(MASKS["causal"](problem.q, case["T"]))
    problem.compare(peers.sdpa_peers(bench, is_causal=True) | {"plain": plain})


def masked_case(bench: Bench, case: Case) -> None:
    problem = Problem(bench, {**case, "dtype": torch.float16, "order": "heads"})
    mask = MASKS["causal"](problem.q, case["T"])
    others = peers.sdpa_peers(bench, attn_mask=mask) | {"plain": peers.plain(mask)}
    problem.compare(others, contender=ours(mask=mask), baseline=("flagged", ours(causal=True)))


def layout_case(bench: Bench, case: Case) -> None:
    """Each head has its own random tenth of the blocks, and the diagonal."""
    block, count = case["block"], case["T"] // case["block"]
    pattern = (torch.rand(case["H"], count, count) < 0.1) | torch.eye(count, dtype=torch.bool)
    layout, pattern = Layout(pattern, block), pattern.to(bench.device)
    if bench.on_gpu:
        torch.compiler.reset()  # or the limit on recompiling would leave Flex in eager mode
        others = {"Flex": peers.flex(pattern, block)}
        if block < 128:
            others["Flex, small tiles"] = peers.flex(pattern, block, tile=block)
        else:
            others["Flex, autotuned"] = peers.flex(
                pattern, block, mode="max-autotune-no-cudagraphs"
            )
    else:
        dense = pattern.repeat_interleave(block, 1).repeat_interleave(block, 2)
        others = {"SDPA": peers.sdpa(attn_mask=dense)}
    problem = Problem(bench, {**case, "causal": False, "order": "heads"})
    problem.options["layout"] = layout
    problem.compare(others, density=layout.nnz / pattern.numel())


def fixed_layout_case(bench: Bench, case: Case) -> None:
    """Sparse Transformer's pattern, a quarter full: all rows see the same few columns."""
    problem = Problem(bench, {**case, "causal": False})
    layout = problem.options["layout"] = layouts.fixed(case["T"], case["block"], heads=case["H"])
    problem.compare({"dense SDPA": peers.sdpa()}, density=layout.nnz / layout.pattern.numel())


def summarise_mask_cost(bench: Bench, label: str) -> None:
    ratios = [
        (row.ms - 0.010) / row.ceiling_ms
        for row in bench.rows
        if (row.family, row.section, row.label) == (bench.family, "masked", label)
        and row.ms
        and row.ceiling_ms
    ]
    if ratios:
        bench.note(f"masked, {label}: at most {max(ratios):.2f}x our flagged time + 10 us")


# Each section's function, its cases on a GPU, and those on the CPU.
SECTIONS: dict[str, tuple[Callable[[Bench, Case], None], Sequence[Case], Sequence[Case]]] = {
    "long": (model_case, [shape(4, 16384, 64, 4, 128)], [shape(1, 640, 4, 1, 128)]),
    "models": (
        model_case,
        MODELS,
        [small(V=16, causal=False), small(window=20, softcap=5.0), small(B=1, documents="9-40")],
    ),
    "decoding": (
        decoding_case,
        DECODING,
        [small(TQ=4), small(TQ=1, mask="padding"), small(TQ=1, packed=True)],
    ),
    "paged": (paged_case, PAGED, [small(TQ=3, page=16)]),
    "options": (
        option_case,
        OPTIONS,
        [
            small(dropout_p=0.1),
            small(mask="learned-bias"),
            small(mask="min-left"),
            small(alibi=True),
        ],
    ),
    "sinks": (sinks_case, SINKS, [small(sinks=True)]),
    "flagged": (flagged_case, SHAPES, SMALL_SHAPES),
    "masked": (masked_case, SHAPES, SMALL_SHAPES),
    "layout": (
        layout_case,
        [{"B": 2, "H": 16, "T": 8192, "D": 128, "block": block} for block in (128, 32)],
        [{"B": 1, "H": 2, "T": 512, "D": 64, "block": block} for block in (128, 32)],
    ),
    "fixed": (fixed_layout_case, [shape(2, 4096, 16, 16, 64, block=16)], [small(H=2, block=16)]),
}


def run(bench: Bench) -> None:
    # A backend that refuses a shape is reported by its error; torch also warns of each reason.
    warnings.filterwarnings("ignore", category=UserWarning, module=peers.__name__)
    for section, (body, gpu, cpu) in SECTIONS.items():
        bench.run_cases(section, body, gpu=gpu, cpu=cpu)
        for label in PASSES:
            bench.summarise(section, label)
            if section == "masked":
                summarise_mask_cost(bench, label)
    ordinary.run(bench)
