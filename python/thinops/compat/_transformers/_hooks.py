"""Adds to those of transformers' modules that are slow to import, if and when they are imported."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self.name, self.action = name, action

    def attach(self) -> None:
        if self.name in sys.modules:
            self.action(sys.modules[self.name])
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def detach(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        self.detach()
        spec: Any = importlib.util.find_spec(name)
        self.attach()  # the caller may only be asking whether it exists
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            self.detach()
            self.action(module)

        spec.loader.exec_module = execute_and_act
        return spec


registration = AfterImport(
    "transformers.modeling_utils",
    lambda _: importlib.import_module("thinops.compat._transformers._attention"),
)
