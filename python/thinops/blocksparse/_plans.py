"""What is derived from a layout, made once and kept on each device that asks for it.

A registered op cannot take a Layout, so ops take the key of its contents and look the rest up here.
"""

import hashlib
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Pattern = NDArray[np.bool_]
Plan = tuple[Any, ...]  # tables and numbers, named if an entry point takes them
Planner = Callable[[Pattern, int], Plan]

_alive: weakref.WeakValueDictionary[str, "Plans"] = weakref.WeakValueDictionary()
_kept: set["Plans"] = set()


class Sizes(NamedTuple):
    heads: int
    block_rows: int
    block_columns: int
    block: int
    nnz: int


class Plans:
    """Shared by all layouts with the same pattern and block size."""

    def __init__(self, key: str, pattern: Pattern, block: int) -> None:
        self.key = key
        self.pattern = pattern
        self.block = block
        self.nnz = int(np.count_nonzero(pattern))
        self.sizes = Sizes._make((*pattern.shape, block, self.nnz))
        self._arrays: dict[Planner, Plan] = {}
        self._tensors: dict[tuple[Planner, torch.device], Plan] = {}
        self._uses: set[tuple[Planner, int, int]] = set()  # devices and streams

    def on(self, device: torch.device, planner: Planner) -> Plan:
        """`planner(pattern, block)`, with its arrays as tensors on `device`."""
        if device.type != "cuda":
            return self._tensors.get((planner, device)) or self._make(device, planner)
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        plan = self._tensors.get((planner, device))
        if torch.cuda.is_current_stream_capturing():
            if plan is None:
                raise RuntimeError(
                    f"this layout has not been used on {device} yet, and cannot be copied there "
                    "while a CUDA graph is captured; run the step once before capturing it"
                )
            self.keep_forever()
            return plan
        plan = plan or self._make(device, planner)
        use = (planner, device.index, torch.accelerator.current_stream(device.index).stream_id)
        if use not in self._uses:
            # The layout may be dropped while work on this stream still needs its tables.
            for table in filter(torch.is_tensor, plan):
                table.record_stream(torch.cuda.current_stream(device))
            self._uses.add(use)
        return plan

    def _make(self, device: torch.device, planner: Planner) -> Plan:
        if planner not in self._arrays:
            self._arrays[planner] = planner(self.pattern, self.block)
        return self._tensors.setdefault((planner, device), _upload(self._arrays[planner], device))

    def prepare(self, device: torch.device | str | None, *planners: Planner) -> None:
        """Uploads plans ahead of their use, if the device is one that exists."""
        where = torch.device(device) if device is not None else None
        if where and (where.type == "cpu" or (where.type == "cuda" and torch.cuda.is_available())):
            for planner in planners:
                self.on(where, planner)

    def keep_forever(self) -> None:
        """For graphs, traced or captured, which outlive the Layout without telling us."""
        _kept.add(self)


def _upload(plan: Plan, device: torch.device) -> Plan:
    def move(part: Any) -> Any:
        return torch.from_numpy(part).to(device) if isinstance(part, np.ndarray) else part

    # The tensors outlast this call, so they must escape the caller's tracing and inference modes
    # and the memory pool of its CUDA graphs. All of those belong to a thread.
    with ThreadPoolExecutor(1) as pool:
        return tuple.__new__(type(plan), pool.map(move, plan))


def plans_for(pattern: Pattern, block: int) -> Plans:
    """Takes ownership of `pattern`, a contiguous [H, R, C] array."""
    digest = hashlib.sha256(np.packbits(pattern).data).hexdigest()[:32]
    key = "x".join(map(str, (*pattern.shape, block, digest)))
    return _alive.setdefault(key, Plans(key, pattern, block))


def lookup(key: str) -> Plans:
    try:
        return _alive[key]
    except KeyError:
        raise ValueError(
            f"no Layout in this process has the key {key!r}; make the Layout before running a "
            "graph that was exported with it"
        ) from None


def lookup_for_tracing(key: str) -> Plans:
    plans = lookup(key)
    plans.keep_forever()
    return plans
