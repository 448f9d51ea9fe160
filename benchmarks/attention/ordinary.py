"""Ordinary calls, drawn at random, which find the cliffs that chosen shapes miss."""

import random
from typing import Any

import torch

from benchmarks.attention.peers import sdpa, sdpa_options
from benchmarks.attention.problem import Problem
from benchmarks.harness import Bench, Case

COUNT = 48
HEAD_SIZES = [(32, 32), (40, 40), (72, 72), (80, 80), (96, 96), (160, 160), (192, 128), (256, 256)]
HEAD_SIZES += [(64, 64), (128, 128)] * 4
HEADS = [(8, 8), (12, 12), (16, 16), (32, 32), (8, 1), (12, 2), (16, 8), (28, 4), (32, 8), (64, 8)]
DTYPES = [torch.bfloat16] * 6 + [torch.float16] * 3 + [torch.float32]
OPTIONS: list[Case] = [{}] * 4 + [{"causal": False}] * 2 + [{"mask": "padding"}, {"window": 256}]
TRAINING_OPTIONS: list[Case] = [
    {"dropout_p": 0.1},
    {"mask": "bias"},
    {"mask": "learned-bias"},
    {"mask": "min-right"},
]
# These bound a case's time, and the memory of SDPA's fallback and of the check.
MOST_SCORES, MOST_SCORES_OF_A_GROUP, MOST_KEY_ELEMENTS = 2**30, 2**27, 2**28


def draw(generator: random.Random, longest: float) -> Case:
    """Lengths go up to 2 ** longest in training and four times that in inference."""
    pick = generator.choice
    (size, v_size), (heads, kv_heads) = pick(HEAD_SIZES), pick(HEADS)
    training = generator.random() < 0.7
    keys = int(2 ** generator.uniform(longest - 6, longest)) * (1 if training else 4) + 16
    case: dict[str, Any] = {"B": pick([1, 1, 2, 3, 4, 8, 16, 32, 64])}
    case["T"] = pick([keys, 1 << (keys.bit_length() - 1)])
    if not training:
        case["TQ"] = min(pick([1, 1, 1, 4, 16, 256]), case["T"] // 2)
    case |= {"HQ": heads, "H": kv_heads, "D": size} | ({"V": v_size} if v_size != size else {})
    case |= {"dtype": pick(DTYPES)} | pick([{}, {"order": "heads"}])
    return {**case, **pick(OPTIONS + TRAINING_OPTIONS * training)}


def fits(case: Case) -> bool:
    scores = case.get("TQ", case["T"]) * case["T"] * case["HQ"]
    weight = 4 if case["dtype"] == torch.float32 else 1
    return bool(
        case["B"] * scores * weight <= MOST_SCORES
        and scores // case["H"] <= MOST_SCORES_OF_A_GROUP
        and case["B"] * case["T"] * case["H"] * case["D"] * weight <= MOST_KEY_ELEMENTS
    )


def drawn(count: int, longest: float, **fixed: int) -> list[Case]:
    generator, cases = random.Random(0), list[Case]()
    while len(cases) < count:
        if fits(case := {"n": len(cases), **draw(generator, longest), **fixed}):
            cases.append(case)
    return cases


def ordinary_case(bench: Bench, case: Case) -> None:
    problem = Problem(bench, case)
    problem.compare({"SDPA": sdpa(**sdpa_options(problem))})


def run(bench: Bench) -> None:
    cpu = drawn(6, 7, B=2, HQ=2, H=1)
    bench.run_cases("ordinary", ordinary_case, gpu=drawn(COUNT, 13), cpu=cpu)
    bench.list_worst_first("ordinary")
