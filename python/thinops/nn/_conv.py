"""The short convolution of linear-attention and state-space layers."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from thinops._checks import check_tensor
from thinops.ops.conv import causal_conv1d, causal_conv1d_update, is_silu


def masked(x: Tensor, mask: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if cu_seqlens is not None:
        raise ValueError("mask cannot be combined with cu_seqlens")
    check_tensor("mask", mask)
    if mask.shape != x.shape[:2]:
        raise ValueError(
            f"mask must have shape [B, T] = {tuple(x.shape[:2])}, got {tuple(mask.shape)}"
        )
    return x * mask.unsqueeze(-1).to(x.dtype)


def _one_token_each(x: Tensor, cu_seqlens: Tensor | None) -> bool:
    """Whether there are as many tokens as sequences. Packed ones may still be spread unevenly."""
    if cu_seqlens is None:
        return x.shape[1] == 1
    check_tensor("cu_seqlens", cu_seqlens, "N + 1")
    return x.shape[1] == cu_seqlens.shape[0] - 1


class ShortConvolution(nn.Conv1d):
    """`thinops.causal_conv1d` with its own `weight`, `[D, 1, W]`, and optional `bias`, `[D]`."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        is_silu(activation)
        if kernel_size < 1:
            raise ValueError(f"kernel_size must be at least 1, got {kernel_size}")
        super().__init__(
            hidden_size,
            hidden_size,
            kernel_size,
            padding=kernel_size - 1,
            groups=hidden_size,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.hidden_size = hidden_size
        self.activation = activation

    @property
    def state_size(self) -> int:
        """The number of elements in one sequence's cache."""
        return self.hidden_size * self.kernel_size[0]

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, kernel_size={self.kernel_size[0]}, "
            f"bias={self.bias is not None}, activation={self.activation!r}"
        )

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        *,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        process_group: ProcessGroup | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Gives y and, with `output_final_state`, the next cache.

        x is `[B, T, D]`, and is multiplied by `mask`, `[B, T]`, without being modified. `cache` is
        the initial state, `[N, D, W]`. A decoding step, with one token for each sequence, updates
        it in place; any other call leaves it as it is.
        """
        check_tensor("x", x, "B", "T", "D")
        if mask is not None:
            x = masked(x, mask, cu_seqlens)
        if cache is None or process_group is not None or not _one_token_each(x, cu_seqlens):
            return self._convolve(x, residual, cache, output_final_state, cu_seqlens, process_group)
        y, cache = self._step(x, residual, cache, cu_seqlens)
        return y, cache if output_final_state else None

    def _convolve(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
        process_group: ProcessGroup | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return causal_conv1d(
            x,
            self.weight.squeeze(1),
            self.bias,
            residual=residual,
            activation=self.activation,
            initial_state=cache,
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
            process_group=process_group,
        )

    def _step(
        self, x: Tensor, residual: Tensor | None, cache: Tensor, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        check_tensor("cache", cache, "N", "D", "W")
        recording = torch.is_grad_enabled()
        if not recording and cu_seqlens is None:
            weight = self.weight.squeeze(1)
            y = causal_conv1d_update(
                x, cache, weight, self.bias, residual=residual, activation=self.activation
            )
            return y, cache
        # Backward needs the old cache, and autograd lets nothing overwrite a learned one.
        learned = recording and cache.requires_grad and cache.is_leaf
        y, state = self._convolve(
            x, residual, cache.clone() if recording else cache, True, cu_seqlens
        )
        assert state is not None
        if learned:
            return y, state
        return y, cache.copy_(state if x.requires_grad or cache.requires_grad else state.detach())
