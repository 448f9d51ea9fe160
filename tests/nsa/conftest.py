import pytest


@pytest.fixture
def one_multiprocessor():
    """Work and scratch memory are sized as for so small a device."""
    from thinops._extension import C

    C.limit_multiprocessors(1)
    yield
    C.limit_multiprocessors(0)
