"""Acts on a top-level package when it is imported, and not before.

Importing a real library is slow and may start CUDA, which would freeze the environment variables
that a script sets in its first lines.
"""

import importlib.util
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

STAND_IN = "served by thinops"


def stand_in(name: str) -> ModuleType:
    """An empty package. Having no file tells availability checks that it is not an installed
    library, and having a spec keeps them from raising."""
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


class _StandInDistribution(metadata.Distribution):
    def __init__(self, package: str, version: str) -> None:
        fields = {"Metadata-Version": "2.1", "Name": package.replace("_", "-"), "Version": version}
        lines = (f"{key}: {value}\n" for key, value in (fields | {"Summary": STAND_IN}).items())
        self._files = {"METADATA": "".join(lines), "top_level.txt": package}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


def _is_only_asked_for() -> bool:
    """Whether the search that is under way is `importlib.util.find_spec`'s, and not an import."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((f.f_back for f in frames if f.f_code.co_name == "_find_spec"), None)
    return caller is not None and caller.f_globals is vars(importlib.util)


class ImportHook(MetaPathFinder):
    """Calls `action` once `package` is imported. A missing or broken one gets a stand-in.

    A stand-in with a `version` serves all that its library is asked for, and has a distribution.
    One without holds a small part, so checks for the library are told that it is absent.
    """

    def __init__(self, package: str, action: Callable[[], None], version: Any = None) -> None:
        self.package = package
        self.action = action
        self.version = version

    def attach(self) -> None:
        if sys.modules.get(self.package) is None:
            sys.meta_path.insert(0, self)
        else:
            self.action()

    def detach(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _real_spec(self) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(self.package, None):
                return spec
        return None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.package:
            return None
        real = self._real_spec()
        if real and real.loader:  # a folder that merely has the name has no loader
            real.loader = _Loader(real.loader, self.action)
            return real
        if self.version is None and _is_only_asked_for():
            return None
        spec = ModuleSpec(name, _Loader(None, self.action), origin=STAND_IN, is_package=True)
        # flash-attn-4 installs only `flash_attn.cute`, which must stay importable.
        if real and set(metadata.packages_distributions().get(name, ())) - {name.replace("_", "-")}:
            spec.submodule_search_locations = list(real.submodule_search_locations or ())
        return spec

    def find_distributions(self, context: Any = None) -> list[metadata.Distribution]:
        wanted = getattr(context, "name", None) or self.package
        if self.version is None or wanted.lower().replace("-", "_") != self.package:
            return []
        if getattr(context, "path", sys.path) != sys.path:
            return []
        real = self._real_spec()
        return [] if real and real.loader else [_StandInDistribution(self.package, self.version)]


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
