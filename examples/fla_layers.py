"""fla's layers, called as the model calls ours. Their parameters have the same names and shapes."""

import fla.layers
from fla.modules import FusedLinearCrossEntropyLoss, ShortConvolution
from torch import Tensor

__all__ = ["FusedLinearCrossEntropyLoss", "NativeSparseAttention", "ShortConvolution"]


class NativeSparseAttention(fla.layers.NativeSparseAttention):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states)[0]
