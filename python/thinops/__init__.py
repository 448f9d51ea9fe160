"""C and CUDA kernels for training long-context language models in PyTorch."""

from thinops import blocksparse, compat, nn, nsa
from thinops._version import __version__
from thinops.nsa._indexed import indexed_attention
from thinops.nsa._parallel import parallel_nsa
from thinops.ops.attention import attention
from thinops.ops.conv import causal_conv1d, causal_conv1d_update
from thinops.ops.cross_entropy import cross_entropy
from thinops.ops.linear_cross_entropy import linear_cross_entropy
from thinops.ops.linear_divergence import linear_divergence
from thinops.ops.linear_log_probs import linear_log_probs
from thinops.ops.merge_attention import merge_attention

__all__ = [
    "__version__",
    "attention",
    "blocksparse",
    "causal_conv1d",
    "causal_conv1d_update",
    "compat",
    "cross_entropy",
    "indexed_attention",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "merge_attention",
    "nn",
    "nsa",
    "parallel_nsa",
]
