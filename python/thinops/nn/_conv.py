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
    mask = mask.unsqueeze(-1)
    if mask.dtype == torch.bool:
        return x.where(mask, 0)
    return x.where(mask != 0, 0) * mask.to(x.dtype)  # a product alone would keep a NaN


def _skip_outer_padding(
    x: Tensor, mask: Tensor, cache: Tensor | None, width: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """x and the initial state with the cache moved up to the first token, and the final state."""
    batch, length, channels = x.shape
    real = mask != 0

    def window_before(token: Tensor) -> Tensor:
        slots = token[:, None] + torch.arange(width, device=x.device)
        return slots[..., None].expand(-1, -1, channels)

    if cache is None:
        joined = nn.functional.pad(x, (0, 0, width, 0))
    else:
        check_tensor("cache", cache, "N", "D", "W")
        if cache.shape != (batch, channels, width):
            raise ValueError(
                f"cache must have shape [N, D, W] = {(batch, channels, width)}, "
                f"got {tuple(cache.shape)}"
            )
        earlier = cache.mT.to(x.dtype)
        joined = torch.cat([earlier, x], 1).scatter_(
            1, window_before(real.int().argmax(1)), earlier
        )
        x, cache = joined[:, width:], joined[:, :width].mT
    ends = (real * torch.arange(1, length + 1, device=x.device)).amax(1)
    return x, cache, joined.gather(1, window_before(ends)).mT.contiguous()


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
        it in place; any other call leaves it as it is. Padding before a row's first token and after
        its last never enters the cache.
        """
        check_tensor("x", x, "B", "T", "D")
        if mask is not None:
            x = masked(x, mask, cu_seqlens)
        if cache is None or process_group is not None or not _one_token_each(x, cu_seqlens):
            return self._convolve(
                x, residual, mask, cache, output_final_state, cu_seqlens, process_group
            )
        y, cache = self._step(x, residual, mask, cache, cu_seqlens)
        return y, cache if output_final_state else None

    def _convolve(
        self,
        x: Tensor,
        residual: Tensor | None,
        mask: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
        process_group: ProcessGroup | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        stateful = process_group is None and (output_final_state or cache is not None)
        if mask is not None and stateful and x.shape[1] > 0:
            x, cache, state = _skip_outer_padding(x, mask, cache, self.kernel_size[0])
            y, _ = self._convolve(x, residual, None, cache, False, None)
            return y, state if output_final_state else None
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
        self,
        x: Tensor,
        residual: Tensor | None,
        mask: Tensor | None,
        cache: Tensor,
        cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        check_tensor("cache", cache, "N", "D", "W")
        recording = torch.is_grad_enabled()
        if not recording and cu_seqlens is None:
            weight = self.weight.squeeze(1)
            before = None if mask is None else cache.clone()
            y = causal_conv1d_update(
                x, cache, weight, self.bias, residual=residual, activation=self.activation
            )
            if mask is not None and before is not None:
                cache.copy_(cache.where(mask[..., None] != 0, before))
            return y, cache
        # Backward needs the old cache, and autograd lets nothing overwrite a learned one.
        learned = recording and cache.requires_grad and cache.is_leaf
        y, state = self._convolve(
            x, residual, mask, cache.clone() if recording else cache, True, cu_seqlens
        )
        assert state is not None
        if learned:
            return y, state
        return y, cache.copy_(state if x.requires_grad or cache.requires_grad else state.detach())
