"""Block-sparse matrices: layouts, packing, products and softmax."""

from thinops.blocksparse import layouts
from thinops.blocksparse._bsr import from_bsr, to_bsr
from thinops.blocksparse._layout import Layout
from thinops.blocksparse._matmul import matmul
from thinops.blocksparse._packing import densify_tensor, mask_tensor, sparsify_tensor
from thinops.blocksparse._softmax import softmax

__all__ = [
    "Layout",
    "densify_tensor",
    "from_bsr",
    "layouts",
    "mask_tensor",
    "matmul",
    "softmax",
    "sparsify_tensor",
    "to_bsr",
]
