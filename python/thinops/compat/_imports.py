"""Acts on a top-level package when it is imported, and not before.

Importing a real library is slow and may start CUDA, which would freeze the environment variables
that a script sets in its first lines.
"""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

STAND_IN = "served by thinops"


def stand_in(name: str) -> ModuleType:
    """An empty package. Having no file and no version tells availability checks that it is not
    an installed library, and having a spec keeps them from raising."""
    spec = ModuleSpec(name, None, origin=STAND_IN, is_package=True)
    module = importlib.util.module_from_spec(spec)
    vars(module).pop("__file__", None)
    return module


def is_stand_in(module: ModuleType) -> bool:
    return getattr(vars(module).get("__spec__"), "origin", None) == STAND_IN


def loaded_modules(package: str) -> dict[str, ModuleType]:
    """The package and those of its submodules that have been imported."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if f"{name}.".startswith(f"{package}.") and isinstance(module, ModuleType)
    }


def warn_broken(name: str, error: Exception) -> None:
    message = f"{name} is installed but fails to import ({error!r}), so thinops stands in for it"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class ImportHook(MetaPathFinder):
    """Calls `action` once `package` is imported. A missing or broken one gets a stand-in."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self.package = package
        self.action = action

    def attach(self) -> None:
        if sys.modules.get(self.package) is None:
            sys.meta_path.insert(0, self)
        else:
            self.action()

    def detach(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.package:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec and spec.loader:  # a folder that merely has the name has no loader
                spec.loader = _Loader(spec.loader, self.action)
                return spec
        return ModuleSpec(name, _Loader(None, self.action), origin=STAND_IN, is_package=True)


class _Loader(Loader):
    def __init__(self, real: Loader | None, action: Callable[[], None]) -> None:
        self._real = real
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._real.create_module(spec) if self._real else None

    def exec_module(self, module: ModuleType) -> None:
        if self._real and module.__spec__:
            module.__loader__ = module.__spec__.loader = self._real
            try:
                self._real.exec_module(module)
            except Exception as error:  # typically a binary built for another torch
                warn_broken(module.__name__, error)
                for name in loaded_modules(module.__name__):
                    del sys.modules[name]
                sys.modules[module.__name__] = stand_in(module.__name__)
        self._action()
