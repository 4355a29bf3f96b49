"""Ready kernels: `wb.ops.matmul(m, n, k)` and the rest.

`kernels` has the public functions. They and the layers of a model are put together from the same
parts: the `builder` package, and `linear`, `winograd`, `statistics`, `softmax_products` and
`activations`.
"""

from workbench.ops.kernels import (
    activation,
    add,
    argmax,
    attention,
    avg_pool,
    concat,
    conv,
    conv1d,
    conv2d,
    conv2d_transpose,
    conv3d,
    gather,
    gelu,
    layer_norm,
    matmul,
    max_pool,
    reduce,
    reduce_sum,
    relu,
    rms_norm,
    softmax,
    transpose,
)

__all__ = [
    "activation",
    "add",
    "argmax",
    "attention",
    "avg_pool",
    "concat",
    "conv",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "gather",
    "gelu",
    "layer_norm",
    "matmul",
    "max_pool",
    "reduce",
    "reduce_sum",
    "relu",
    "rms_norm",
    "softmax",
    "transpose",
]
