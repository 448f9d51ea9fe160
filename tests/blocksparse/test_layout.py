"""Layout objects and their plans."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.blocksparse.helpers import BLOCKS, MODES, operands, random_pattern
from thinops import blocksparse
from thinops._extension import C
from thinops.blocksparse import Layout, _matmul, _softmax

PLAIN = (False, False, False)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.long,
        torch.Tensor.bfloat16,
        torch.Tensor.numpy,
        lambda p: p.float().requires_grad_(),
        lambda p: p.numpy().astype(np.uint8) * 7,
        lambda p: np.asfortranarray(p.numpy()),
        lambda p: p[0],
    ],
)
def test_kinds_of_pattern(convert):
    pattern = random_pattern(1, 3, 4)
    layout = Layout(convert(pattern), 32)
    assert torch.equal(layout.pattern, pattern)
    assert (layout.shape, layout.block, layout.nnz) == ((1, 3, 4), 32, pattern.sum())


def test_a_layout_keeps_its_own_copy():
    pattern = torch.ones(1, 2, 2, dtype=torch.bool)
    layout = Layout(pattern, 16)
    pattern.zero_()
    layout.pattern.zero_()
    assert layout.pattern.all()


def test_equality_is_by_pattern_shape_and_block():
    layout = Layout(torch.ones(2, 3), 16)
    assert {layout} == {Layout(np.ones((1, 2, 3)), 16)}
    assert layout not in [Layout(torch.ones(3, 2), 16), Layout(torch.ones(2, 3), 32), None]
    assert layout != Layout(torch.eye(2, 3), 16)


def through_torch_save(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(x, Layout))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save]
)
def test_copies(device, duplicate):
    pattern = random_pattern(1, 3, 3)
    layout = Layout(pattern, 16)
    op = blocksparse.matmul(layout, mode="dsd", device=device)
    a, b = operands(pattern, 16, "dsd", PLAIN, 1, 8, device, torch.half)
    assert duplicate(layout) == layout
    assert torch.equal(duplicate(op)(a, b), op(a, b))


def test_the_stored_format():
    layout = Layout.__new__(Layout)
    layout.__setstate__({"format": 1, "pattern": torch.eye(2)[None].bool(), "block": 64})
    assert layout == Layout(torch.eye(2), 64)
    assert sorted(layout.__getstate__()) == ["block", "format", "pattern"]
    with pytest.raises(ValueError, match="newer thinops"):
        layout.__setstate__({"format": 2})


def test_each_plan_is_made_once(monkeypatch):
    made, plan_product = [], C.plan_product
    monkeypatch.setattr(
        C, "plan_product", lambda *args: made.append(args[2]) or plan_product(*args)
    )
    pattern = random_pattern(1, 3, 7)
    layout = Layout(pattern, 16)
    for mode in MODES * 2:
        a, b = operands(pattern, 16, mode, PLAIN, 1, 8, "cpu", torch.float)
        op = blocksparse.matmul(layout, mode=mode)
        op(a.requires_grad_(), b.requires_grad_()).sum().backward()
    assert made == [False, True]


def test_plans_last_until_backward_and_no_longer():
    layout = Layout(torch.ones(1, 13), 16)
    plans = weakref.ref(layout._plans)
    x = torch.ones(1, 1, 16, 208, requires_grad=True)
    packed = blocksparse.softmax(layout)(blocksparse.sparsify_tensor(x, layout))
    loss = blocksparse.matmul(layout, mode="dsd")(packed, x.mT).sum()
    del layout, packed
    gc.collect()
    loss.backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 16 / 208))
    del loss
    gc.collect()
    assert plans() is None


@pytest.mark.gpu
def test_a_layout_moves_between_devices():
    pattern = random_pattern(1, 3, 3)
    op = blocksparse.matmul(pattern.cuda(), 16, "dsd", "cuda")
    a, b = operands(pattern, 16, "dsd", PLAIN, 1, 8, "cpu", torch.float)
    torch.testing.assert_close(op(a.cuda(), b.cuda()).cpu(), op(a, b))


def planned_squares(pattern, block, transposed):
    """(head, row of cells, column of cells, offset) of each square that the plan lists."""
    (panels, steps, *_), _ = C.plan_product(pattern, block, transposed)
    side = min(block, 64) // 16
    found = []
    for index, (first, count, full, *rows) in enumerate(panels.tolist()):
        head = index // (len(panels) // len(pattern))
        assert full == [*(steps[first : first + count, 4] == 255), False].index(False)
        for step in steps[first : first + count].tolist():
            places = [(head, row, column) for row in rows[::side] for column in step[:4:side]]
            found += [(*at, x) for at, x in zip(places, step[5:], strict=True) if x >= 0]
    return found


@given(
    block=st.sampled_from(BLOCKS),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 70)),
    density=st.sampled_from([0.02, 0.2, 0.95]),
    transposed=st.booleans(),
)
def test_a_plan_lists_every_stored_square_once(block, shape, density, transposed):
    pattern = np.random.default_rng(0).random(shape) < density
    cells, expected = block // 16, []
    for number, (head, row, column) in enumerate(np.argwhere(pattern).tolist()):
        for i in range(0, cells, 4):
            for j in range(0, cells, 4):
                at = (row * cells + i, column * cells + j)
                offset = (number * block * block + 16 * i * block + 16 * j) // 16
                expected.append((head, *(at[::-1] if transposed else at), offset))
    assert sorted(planned_squares(pattern, block, transposed)) == sorted(expected)


def test_rows_with_the_same_columns_share_panels_however_far_apart():
    strided = np.arange(64) % 8 == np.arange(64)[:, None] % 8
    (_, steps, *_), _ = C.plan_product(strided[None], 16, False)
    assert (steps[:, 5:] >= 0).all()


@pytest.mark.parametrize("mode", [*MODES, "softmax"])
@pytest.mark.parametrize(("density", "small"), [(0.2, True), (0.2, False), (1, False)])
def test_damaged_tables_do_not_reach_outside_the_output(device, mode, density, small, request):
    """The extension module is private, but must be safe whatever it is given."""
    if not small:
        request.getfixturevalue("tiled")
    pattern = torch.rand(2, 16, 16) < density
    plans = Layout(pattern, 16)._plans
    planner = _softmax._plan if mode == "softmax" else _matmul._plan

    def damage(table):
        wild = torch.tensor([-(2**31), -1, 3, 1000, 2**31 - 1], dtype=torch.int32, device=device)
        return table.where(torch.rand(table.shape, device=device) < 0.7, wild[table % 5])

    plan = plans.on(device, planner)
    plan = plan._make(damage(x) if torch.is_tensor(x) else x for x in plan)
    a, b = operands(pattern, 16, mode if mode in MODES else "dsd", PLAIN, 1, 16, device, torch.half)
    shape = a.shape if mode == "softmax" else blocksparse.matmul(pattern, 16, mode)(a, b).shape
    buffer = a.new_full((3, *shape), 7)
    if mode == "softmax":
        C.blocksparse_softmax_fwd(plans.sizes, plan, a=a, y=buffer[1], scale=1.0, causal=True)
    else:
        flags = dict.fromkeys(["trans_a", "trans_b", "trans_c", "allow_tf32"], False)
        C.blocksparse_matmul(
            plans.sizes, plan, a=a, b=b, out=buffer[1], mode=MODES.index(mode), **flags
        )
    assert (buffer[::2] == 7).all()
    assert (buffer[1] != 7).any()


@pytest.mark.parametrize("attribute", ["block", "shape", "nnz"])
def test_attributes_cannot_be_set(attribute):
    with pytest.raises(AttributeError):
        setattr(Layout(torch.ones(2, 2), 16), attribute, 32)
