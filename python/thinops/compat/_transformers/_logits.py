"""Logits that are not computed: the head's operands, and what the model has done to the product."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from thinops.compat._transformers._deferred import Deferred
from thinops.ops.linear_cross_entropy import linear_cross_entropy

_warned: set[str] = set()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_formed(why: str) -> None:
    if why not in _warned:
        _warned.add(why)
        message = f"thinops has to form the whole logits, and saves no memory on them: {why}"
        warnings.warn(message, stacklevel=2)


def _local(x: Any) -> Any:
    return x.to_local() if isinstance(x, DTensor) else x


@dataclass(eq=False)
class Logits(Deferred):
    """`outer * tanh(inner * z)`, or `outer * z` while `inner` is None, for z = x weight^T + bias.

    Under tensor parallelism `weight` and `bias` are DTensors, split by class.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    outer: float = 1.0
    inner: float | None = None
    whole: Tensor | None = None  # once it is formed, the model may change it in place

    placements = None  # torch's ColwiseParallel asks its output for this and the next two

    def redistribute(self, *_: Any, **__: Any) -> "Logits":
        return self

    to_local = contiguous = redistribute

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.x.shape[:-1], self.weight.shape[0]))

    @property
    def device(self) -> torch.device:
        return self.x.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Stays on the head's device, where the loss is computed."""
        if self.whole is not None:
            return self.whole.to(*args, **kwargs)
        return replace(self, dtype=self.x.new_empty(0, dtype=self.dtype).to(*args, **kwargs).dtype)

    def __mul__(self, factor: Any) -> Any:
        if self.whole is not None or not isinstance(factor, int | float) or not factor > 0:
            return self.form() * factor
        return replace(self, outer=self.outer * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        is_positive = isinstance(divisor, int | float) and divisor > 0
        return self * (1 / divisor) if is_positive else self.form() / divisor

    def _is_linear(self) -> bool:
        return self.whole is None and self.inner is None and not isinstance(self.weight, DTensor)

    def __add__(self, other: Any) -> Any:
        """A sum of two products, as LoRA makes, is one product of wider operands."""
        if not (isinstance(other, Logits) and self._is_linear() and other._is_linear()):
            return self.form() + other
        parts, dtype = (self, other), self.x.dtype
        spare = -(self.x.shape[-1] + other.x.shape[-1]) % 8  # cuBLAS is slow on unaligned rows
        xs = [(part.x * part.outer).to(dtype) for part in parts]
        weights = [part.weight.to(dtype) for part in parts]
        x, weight = (torch.cat([a, F.pad(b, (0, spare))], -1) for a, b in (xs, weights))
        biases = [(part.bias * part.outer).to(dtype) for part in parts if part.bias is not None]
        return Logits(x, weight, sum(biases[1:], biases[0]) if biases else None, self.dtype)

    def tanh(self) -> Any:
        if self.whole is not None or self.inner is not None:
            return self.form().tanh()
        return replace(self, outer=1.0, inner=self.outer)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        return Deferred.__torch_function__(function, types, args, kwargs)

    def form(self) -> Tensor:
        if self.whole is None:
            warn_formed("the model does more with them than scale them and cap them once")
            x: Any = self.x
            if isinstance(self.weight, DTensor):
                x = DTensor.from_local(x, self.weight.device_mesh, [Replicate()])
            z = x @ self.weight.T  # inside the head, F.linear would be deferred again
            z = z if self.bias is None else z + self.bias
            z = z.full_tensor() if isinstance(z, DTensor) else z
            z = z.to(self.dtype)
            if self.inner is not None:
                z = (z * self.inner).tanh()
            self.whole = z if self.outer == 1 else z * self.outer
        return self.whole

    def cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        if self.inner is None:
            options["logit_scale"] = self.outer
        else:
            options["logit_scale"] = self.inner * self.outer
            options["logit_softcapping"] = self.outer
        if isinstance(self.weight, DTensor):
            options["process_group"] = self.weight.device_mesh.get_group()
        weight, bias = _local(self.weight), _local(self.bias)
        return linear_cross_entropy(self.x, target, weight, bias, **options)

    def float(self) -> Any:
        return self.to(torch.float32)


# FSDP looks through a module's output for the tensors whose gradients start its backward.
torch.export.register_dataclass(Logits)
