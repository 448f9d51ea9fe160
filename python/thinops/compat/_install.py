"""Puts the adapters under the other libraries' names, and takes them away again."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Iterable
from types import ModuleType

from thinops.compat import _flash_clients
from thinops.compat._imports import ImportHook, is_stand_in, loaded_modules, stand_in, warn_broken
from thinops.compat._transformers._hooks import registration

Table = dict[str, dict[str, object]]  # {module: {attribute: object}}

_ABSENT = object()


def served_names() -> dict[str, Table]:
    """The adapters' tables, merged and grouped by top-level package."""
    from thinops.compat import adapters

    packages: dict[str, Table] = {}
    for entry in pkgutil.iter_modules(adapters.__path__, f"{adapters.__name__}."):
        for module, names in getattr(importlib.import_module(entry.name), "SERVES", {}).items():
            packages.setdefault(module.partition(".")[0], {}).setdefault(module, {}).update(names)
    return packages


class _ServedPackage:
    """The changes made to one package."""

    def __init__(self, name: str, table: Table) -> None:
        self.name = name
        self.table = table
        self.hook = ImportHook(name, self.serve, table.get(name, {}).get("__version__"))
        self._changes: list[tuple[ModuleType, str, object]] = []
        self._replaced: list[tuple[object, object]] = []  # (theirs, ours)

    def serve(self) -> None:
        # Modules come first, because a function may hide the submodule that has its name.
        modules = {name: self._module(name) for name in self.table}
        for name, attributes in self.table.items():
            for attribute, ours in attributes.items():
                self._serve(modules[name], attribute, ours)
        self._rebind({id(theirs): ours for theirs, ours in self._replaced})

    def restore(self) -> None:
        self.hook.detach()
        for module, attribute, previous in reversed(self._changes):
            if previous is _ABSENT:
                vars(module).pop(attribute, None)
            else:
                vars(module)[attribute] = previous
        # This reaches the modules that were imported since, which the list of changes does not.
        self._rebind({id(ours): theirs for theirs, ours in self._replaced})
        for name, module in loaded_modules(self.name).items():
            if is_stand_in(module):
                del sys.modules[name]

    def _module(self, name: str) -> ModuleType:
        """The real module where it imports, and otherwise a stand-in."""
        parent_name, _, child = name.rpartition(".")
        parent = self._module(parent_name) if parent_name else None
        if module := sys.modules.get(name):
            return module
        try:
            return importlib.import_module(name)
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                warn_broken(name, error)
        module = sys.modules[name] = stand_in(name)
        if parent and child not in vars(parent):
            self._set(parent, child, module)
        return module

    def _serve(self, module: ModuleType, attribute: str, ours: object) -> None:
        theirs = getattr(module, attribute, _ABSENT)
        # The real library knows its own constants best.
        replaces = callable(ours) and getattr(inspect.getmodule(ours), "REPLACES", True)
        if theirs is ours or (theirs is not _ABSENT and not replaces):
            return
        if callable(theirs):
            self._replaced.append((theirs, ours))
        self._set(module, attribute, ours)

    def _rebind(self, replacements: dict[int, object]) -> None:
        """Follows the package's own `from ... import name` statements."""
        for module in loaded_modules(self.name).values():
            for attribute, value in list(vars(module).items()):
                if id(value) in replacements:
                    self._set(module, attribute, replacements[id(value)])

    def _set(self, module: ModuleType, attribute: str, value: object) -> None:
        self._changes.append((module, attribute, vars(module).get(attribute, _ABSENT)))
        vars(module)[attribute] = value


_installed: list[_ServedPackage] = []


def install(*, real: Iterable[str] = ()) -> None:
    """Serves the other libraries' names from thinops, whether or not they are installed.

    An installed library keeps every name that thinops does not serve. The top-level packages in
    `real` are left alone. Call this before the code that imports the names; a second call replaces
    the first. It also lets transformers load a model with `attn_implementation="thinops"`.
    """
    packages = served_names()
    real = {real} if isinstance(real, str) else set(real)
    if unknown := real - set(packages):
        raise ValueError(f"real must name packages among {sorted(packages)}, got {sorted(unknown)}")
    uninstall()
    if "triton" not in real and not importlib.util.find_spec("triton"):
        _let_torch_miss_triton()
    _installed.extend(_ServedPackage(*item) for item in packages.items() if item[0] not in real)
    for package in _installed:
        package.hook.attach()
    registration.attach()
    if "flash_attn" not in real:
        _flash_clients.attach()


def uninstall() -> None:
    """Undoes `install`. Names that other code has already imported stay bound to thinops."""
    _flash_clients.detach()
    registration.detach()
    while _installed:
        _installed.pop().restore()


def _let_torch_miss_triton() -> None:
    """torch.compile looks for Triton once, and would take a stand-in for the compiler."""
    importlib.import_module("torch._inductor.compile_fx")
