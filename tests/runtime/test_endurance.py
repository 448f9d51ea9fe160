"""A hundred thousand calls of the extension module, spread over its entry points, leak nothing."""

import ctypes
import gc
import sys

import pytest
import torch

from tests.samples import DIFFERENTIABLE, SAMPLES, device_bytes_held
from tests.test_corrupt_calls import record

CALLS = 100_000
STRETCHES = 4


class HeapUse(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def heap_bytes():
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo2.restype = HeapUse
    use = mallinfo2()
    return use.mapped + use.in_use


@pytest.mark.slow
@pytest.mark.large
def test_nothing_leaks(device, monkeypatch):
    calls = [
        call
        for name in SAMPLES
        for call in record(SAMPLES[name], device, monkeypatch, name in DIFFERENTIABLE)
    ]
    rounds = CALLS // STRETCHES // len(calls) + 1

    def held_after(count):
        for _ in range(count):
            for entry, args in calls:
                entry(**args)
        if device.type == "cuda":
            torch.cuda.synchronize()
        gc.collect()
        sys._clear_type_cache()  # it holds on to the names that torch looks up
        return heap_bytes(), sys.getallocatedblocks(), device_bytes_held()

    held = torch.tensor([held_after(count) for count in (100, *[rounds] * STRETCHES)])
    heap, objects, device_bytes = held.diff(dim=0).T.tolist()
    assert sum(objects) < STRETCHES * rounds / 10 and sum(device_bytes) <= 0
    # The heap is shared with the CUDA driver, so it may step up now and then. An entry point that
    # lost malloc's smallest block in each call would add 32 bytes a round to every stretch.
    assert min(heap) < 16 * rounds, heap
