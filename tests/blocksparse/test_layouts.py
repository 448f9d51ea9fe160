"""The ready-made layouts, and the other libraries' ways to ask for them."""

import pickle
import random

import pytest
import torch

from thinops import blocksparse, compat
from thinops.blocksparse import layouts
from thinops.compat.adapters import deepspeed_blocksparse as deepspeed
from thinops.compat.adapters import xformers_blocksparse as xformers


def picture(pattern):
    """Rows of # and . with spaces between them, for a layout's first head or a matrix."""
    pattern = getattr(pattern, "pattern", pattern)
    rows = pattern[0] if pattern.ndim == 3 else pattern
    return " ".join("".join(".#"[bool(x)] for x in row) for row in rows)


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (layouts.causal, {}, "#.... ##... ###.. ####. #####"),
        (layouts.sliding_window, {}, "##... ###.. .###. ..### ...##"),
        (layouts.sliding_window, {"radius": 2, "causal": True}, "#.... ##... ###.. .###. ..###"),
        (
            layouts.longformer,
            {"radius": 0, "global_blocks": [1, 9]},
            "##... ##### .##.. .#.#. .#..#",
        ),
        (layouts.fixed, {"window": 3}, "###.# ###.# ###.# ..### ..###"),
        (layouts.fixed, {"window": 2, "causal": True}, "#.... ##... .##.. .###. .#.##"),
        (layouts.fixed, {"window": 3, "global_rows": True}, "###.# ###.# ##### ..### #####"),
        (
            layouts.variable,
            {"windows": [1, 2], "global_blocks": []},
            "#.... .##.. .##.. ...## ...##",
        ),
        (layouts.variable, {"windows": [1], "global_blocks": [3]}, "#..#. .#.#. ..##. ...#. ...##"),
    ],
)
def test_layouts(make, options, expected):
    layout = make(130, 32, heads=2, **options)
    assert (layout.shape, layout.block) == ((2, 5, 5), 32)
    assert [picture(head) for head in layout.pattern] == [expected] * 2
    assert make(0, 32, **options).shape == (1, 0, 0)


def test_fixed_summaries_move_from_head_to_head():
    pattern = layouts.fixed(128, 16, window=4, summary=2, patterns=2, heads=3).pattern
    assert picture(pattern[:, 0]) == "####..## ######.. ####..##"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("make", "diagonal"), [(layouts.bigbird, {"radius": 0}), (layouts.variable, {"windows": [1]})]
)
def test_random_blocks(make, diagonal, causal):
    def draw(seed):
        generator = torch.Generator().manual_seed(seed)
        options = {"global_blocks": (), "causal": causal, "heads": 2, "generator": generator}
        return make(320, 16, random_blocks=3, **diagonal, **options).pattern

    pattern = draw(1)
    assert torch.equal(pattern, draw(1))
    assert not torch.equal(pattern, draw(2))
    assert not torch.equal(pattern[0], pattern[1])
    assert set(pattern[:, 2:].sum(2).flatten().tolist()) == {3, 4}
    assert pattern.triu(1).any() != causal


def test_from_mask():
    mask = torch.zeros(33, 40, dtype=torch.bool)
    mask[15, 16] = mask[32, 39] = True
    assert picture(layouts.from_mask(mask, 16)) == ".#. ... ..#"
    assert layouts.from_mask(mask.expand(3, 33, 40), 32).shape == (3, 2, 2)


UNI = {"attention": "unidirectional"}
SPAN = {"global_block_indices": [1], "global_block_end_indices": [3]}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Dense", {}, "##### ##### ##### ##### #####"),
        ("Fixed", {}, "##### ##### ##### ##### ...##"),
        ("Fixed", {"num_global_blocks": 2, **UNI}, "#.... ##... ####. ##### ..###"),
        ("Variable", {}, "####. ####. ####. ####. #...#"),
        ("Variable", {"local_window_blocks": [1], **SPAN, **UNI}, "#.... .##.. .##.. .###. .##.#"),
        ("BigBird", {"num_random_blocks": 0}, "##### ###.. ####. #.### #..##"),
        ("BSLongformer", UNI, "#.... ##... ###.. #.##. #..##"),
        ("BSLongformer", {"num_sliding_window_blocks": 1, **SPAN}, "###.. ##### ##### .###. .##.#"),
    ],
)
def test_configs(name, options, expected):
    ours = getattr(deepspeed, f"{name}SparsityConfig")(2, block=8, **options)
    theirs = getattr(xformers, f"{name}SparsityConfig")(num_heads=2, block_size=8, **options)
    assert theirs.block_size == 8
    for config in (ours, theirs, pickle.loads(pickle.dumps(theirs))):
        layout = config.make_layout(40)
        assert layout.dtype == torch.int64
        assert [picture(head) for head in layout] == [expected] * 2


def test_local_sliding_window_config():
    layout = deepspeed.LocalSlidingWindowSparsityConfig(1, 16, 3).make_layout(48)
    assert picture(layout) == "#.. ##. .##"


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_configs_draw_once_per_row_from_pythons_generator(per_head, causal):
    options = {"num_sliding_window_blocks": 1, "num_global_blocks": 0, **(UNI if causal else {})}
    random.seed(5)
    layout = deepspeed.BigBirdSparsityConfig(2, 16, per_head, **options).make_layout(160)
    random.seed(5)
    expected = torch.eye(10, dtype=torch.int64).repeat(1 + per_head, 1, 1)
    for head in expected:
        for i, row in enumerate(head):
            row[random.sample(range(i + 1 if causal else 10), 1)] = 1
    assert torch.equal(layout, expected.expand(2, 10, 10))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda: deepspeed.DenseSparsityConfig(1).make_layout(17)),
        (ValueError, lambda: deepspeed.FixedSparsityConfig(1, num_global_blocks=3)),
        (ValueError, lambda: deepspeed.FixedSparsityConfig(2, num_different_global_patterns=2)),
        (
            ValueError,
            lambda: deepspeed.FixedSparsityConfig(1, horizontal_global_attention=True, **UNI),
        ),
        (ValueError, lambda: deepspeed.VariableSparsityConfig(1, global_block_end_indices=[0])),
        (
            ValueError,
            lambda: deepspeed.BigBirdSparsityConfig(1, num_random_blocks=5).make_layout(64),
        ),
        (NotImplementedError, lambda: deepspeed.BigBirdSparsityConfig(1, attention="sideways")),
        (ValueError, lambda: xformers.local_1d_pattern(8, 2)),
        (ValueError, lambda: xformers.random_pattern(8, 1)),
        (ValueError, lambda: xformers.global_token_pattern(torch.ones(4))),
        (ValueError, lambda: xformers.swin_attention_pattern(4, 4, 3)),
        (ValueError, lambda: xformers.pattern_to_layout(torch.ones(5, 4), 2)),
    ],
)
def test_bad_options(error, call):
    with pytest.raises(error):
        call()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (xformers.causal_1d_pattern(3), "#.. ##. ###"),
        (xformers.local_1d_pattern(4, 3), "##.. ###. .### ..##"),
        (xformers.global_token_pattern(torch.tensor([False, True, False])), ".#. ### .#."),
        (xformers.local_2d_pattern(2, 3, 1.2)[:2], "##.#.. ###.#."),
        (xformers.local_2d_pattern(2, 3, 2, p=1)[:1], "##.#.."),
        (xformers.axial_2d_pattern(2, 3)[:2], "####.. ###.#."),
        (xformers.dilated_2d_pattern(3, 3)[:2], "#.#...#.# .#.....#."),
        (xformers.swin_attention_pattern(2, 4, 2)[:1], "##..##.."),
        (xformers.swin_attention_pattern(3, 6, 3, 1)[:2], "#................. .###.............."),
        # The slopes of three heads are 1/16, 1/256 and 1/4.
        (xformers.alibi_pattern(0.25, (3, 6, 6))[:, 0], "####.. ###### #....."),
    ],
)
def test_element_patterns(pattern, expected):
    assert pattern.dtype == torch.bool
    assert picture(pattern) == expected


def test_block_level_helpers():
    assert 0.18 < xformers.random_pattern(100, 0.8).float().mean() < 0.22
    layout = xformers.pattern_to_layout(xformers.local_1d_pattern(64, 3), 16)
    assert (layout.dtype, picture(layout)) == (torch.int64, "##.. ###. .### ..##")
    elements = xformers.layout_to_pattern(layout[None], 16)
    assert (
        elements.sum() == xformers.block_sparsify_tensor(elements[None], layout, 16).sum() == 2560
    )
    for name in ("Fixed", "Variable", "BigBird", "BSLongformer"):
        random.seed(0)
        quick = getattr(xformers, f"quick_{name.lower()}_layout")(2, 32, 256)
        random.seed(0)
        assert torch.equal(
            quick, getattr(deepspeed, f"{name}SparsityConfig")(2, 32).make_layout(256)
        )


def test_the_names_are_served():
    compat.install()
    try:
        import triton
        from deepspeed.ops.sparse_attention import FixedSparsityConfig
        from triton.ops.blocksparse.softmax import softmax
        from xformers.components.attention.attention_patterns import axial_2d_pattern

        layout = FixedSparsityConfig(num_heads=1).make_layout(32)
        op = triton.ops.blocksparse.matmul(layout, 16, "dsd", device="cpu", trans_a=True)
        a = triton.testing.mask_tensor(torch.randn(1, 1, 32, 32), layout, 16)
        torch.testing.assert_close(op(triton.testing.sparsify_tensor(a, layout, 16), a), a.mT @ a)
        assert op.layout is layout
        assert (op.block, op.mode, op.spdims, op.trans_a) == (16, "dsd", layout.shape, True)
        assert (softmax, axial_2d_pattern) == (blocksparse.softmax, xformers.axial_2d_pattern)
    finally:
        compat.uninstall()


BUILDERS = ["causal", "sliding_window", "longformer", "bigbird", "fixed", "variable"]


@pytest.mark.parametrize("name", BUILDERS)
def test_the_size_limit(name):
    for length, heads in ((2**20, 1), (2**18, 16), (2**62, 1)):
        with pytest.raises(ValueError, match=r"fewer than 2\^32 blocks"):
            getattr(layouts, name)(length, 16, heads=heads)


@pytest.mark.parametrize("name", BUILDERS)
def test_no_tensor_but_the_pattern_is_large(name):
    with torch.profiler.profile(
        profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]
    ) as profile:
        layout = getattr(layouts, name)(2**16, 16)
    sizes = sorted(event.self_cpu_memory_usage for event in profile.events())
    assert layout.shape == (1, 4096, 4096)
    assert sizes[-1] == 4096**2 and sizes[-2] <= 4096**2 // 4
