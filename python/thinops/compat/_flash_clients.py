"""What transformers and ring-flash-attn need, beyond the names, to take us for flash-attn."""

import sys
from collections.abc import MutableMapping
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from typing import Any

import torch

from thinops.compat._transformers._hooks import AfterImport

_ABSENT = object()
_changes: list[tuple[MutableMapping[str, Any], str, object]] = []


def _set(mapping: MutableMapping[str, Any], key: str, value: object) -> None:
    _changes.append((mapping, key, mapping.get(key, _ABSENT)))
    mapping[key] = value


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


def _admit(module: Any) -> None:
    """transformers wants a GPU for flash-attn, and remembers what it found before `install`."""
    names, entry = vars(module), module.FLASH_ATTENTION_COMPATIBILITY_MATRIX[2]
    _set(names, "is_flash_attn_2_available", _always)
    _set(entry, "general_availability_check", _always)
    _set(entry, "supported_devices", (*entry["supported_devices"], (_always, "cpu")))
    # ring-flash-attn 0.1.8 imports this from here, where transformers no longer has it.
    if "is_flash_attn_greater_or_equal_2_10" not in names:
        _set(names, "is_flash_attn_greater_or_equal_2_10", _always)


class _LendScript(MetaPathFinder):
    """ring-flash-attn 0.1.8 decorates with torch.jit.script, which torch has since dropped."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "ring_flash_attn" or hasattr(torch.jit, "script"):
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            from unittest import mock  # slow to import

            lend = mock.patch.object(torch.jit, "script", lambda function: function, create=True)
            spec.loader.exec_module = lend(spec.loader.exec_module)
        return spec


_admission = AfterImport("transformers.modeling_flash_attention_utils", _admit)
_lender = _LendScript()


def attach() -> None:
    _admission.attach()
    sys.meta_path.insert(0, _lender)


def detach() -> None:
    _admission.detach()
    if _lender in sys.meta_path:
        sys.meta_path.remove(_lender)
    while _changes:
        mapping, key, previous = _changes.pop()
        if previous is _ABSENT:
            del mapping[key]
        else:
            mapping[key] = previous
