"""Block-sparse matrices: layouts, packing, products and softmax."""

from thinops.blocksparse._layout import Layout

__all__ = ["Layout"]
