"""Stands for a large tensor that most models only pass along, and forms it for the others."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Deferred:
    def form(self) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.form(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*formed(args), **{name: formed(x) for name, x in (kwargs or {}).items()})


def formed(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(formed(item) for item in x)
    return x.form() if isinstance(x, Deferred) else x


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.form(), name)(*formed(args))


# Python looks operators up on the class, not through __getattr__.
_OPERATORS = (
    "add radd sub rsub mul rmul truediv rtruediv pow matmul neg invert and rand or ror "
    "eq ne lt le gt ge getitem setitem"
)
for _name in _OPERATORS.split():
    setattr(Deferred, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
