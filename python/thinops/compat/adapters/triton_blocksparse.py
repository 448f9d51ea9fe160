"""The block-sparse operations that Triton removed. thinops has their signatures already."""

from thinops.blocksparse import mask_tensor, matmul, softmax, sparsify_tensor

SERVES: dict[str, dict[str, object]] = {
    "triton.ops.blocksparse": {"matmul": matmul, "softmax": softmax},
    "triton.ops.blocksparse.matmul": {"matmul": matmul},
    "triton.ops.blocksparse.softmax": {"softmax": softmax},
    "triton.testing": {"mask_tensor": mask_tensor, "sparsify_tensor": sparsify_tensor},
}
