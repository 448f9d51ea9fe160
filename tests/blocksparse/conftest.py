import functools

import pytest


@pytest.fixture
def tiled(monkeypatch):
    """Keeps small products on the tiled kernels, by making plans without the other's table."""
    from thinops.blocksparse import _matmul  # not before the emulator has been loaded

    plan = _matmul._plan

    def without_numbers(pattern, block, transposed=False):
        return plan(pattern, block, transposed)._replace(numbers=None)

    monkeypatch.setattr(_matmul, "_plan", without_numbers)
    monkeypatch.setattr(
        _matmul, "_plan_transposed", functools.partial(without_numbers, transposed=True)
    )
