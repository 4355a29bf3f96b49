"""The ready kernels. Each takes its inputs first and its output last."""

from __future__ import annotations

import numbers
import string
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from workbench.builder import movement, reductions, views
from workbench.builder.contraction import contracted
from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import Shape
from workbench.builder.tensors import Tensor, cast, wide, widened
from workbench.builder.views import axes_of, axis_of
from workbench.errors import ArgumentError
from workbench.frontend.foreign import borrowed
from workbench.ir.dtypes import ALL, DType, boolean, f32, find_dtype, i64
from workbench.ir.expr import holds
from workbench.ir.program import Kernel
from workbench.ops import linear, statistics
from workbench.ops.activations import activated
from workbench.ops.linear import SlidingWindow
from workbench.ops.softmax_products import attended, by_place, masked, scores_of

#: One number for every axis, or a number for each.
Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | tuple[int, int]]
_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def checked_dtype(spelling: Any, needs_float: bool = False) -> DType:
    choices = [each for each in ALL if each.is_float or not needs_float]
    found = None if spelling is None else find_dtype(spelling)
    if found is None or found not in choices:
        listed = ", ".join(map(str, choices))
        raise ArgumentError(f"This operator's dtype is one of {listed}, not {spelling!r}.")
    return found


def checked_sizes(given: Any, rank: int | None = None) -> tuple[int, ...]:
    items = list(given) if isinstance(given, tuple | list) else [given] * (rank or 1)
    if not all(isinstance(each, numbers.Integral) and int(each) >= 0 for each in items):
        raise ArgumentError(f"Sizes are whole numbers that are not negative, not {given!r}.")
    if rank is not None and len(items) != rank:
        raise ArgumentError(f"Expected one number or {rank} of them, not {given!r}.")
    return tuple(map(int, items))


def _start(shape: Sizes, dtype: Any, needs_float: bool = False) -> tuple[KernelBuilder, Tensor]:
    builder = KernelBuilder()
    return builder, builder.input("X", checked_sizes(shape), checked_dtype(dtype, needs_float))


def _finish(
    builder: KernelBuilder, name: str, result: Tensor, dtype: DType, output: str = "Y"
) -> Kernel:
    builder.output(output, cast(result, dtype))
    return builder.kernel(name)


def matmul(
    m: int,
    n: int,
    k: int,
    dtype: Any = f32,
    *,
    batch: Sizes = (),
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: Any = None,
    bias: bool = False,
    activation: str | None = None,
) -> Kernel:
    """`C[m, n] = A[m, k] @ B[k, n]`, with `batch` axes before those of each.

    The parameters are A, B, `bias[n]` if asked for, and C. A transposed operand has its last two
    axes swapped. The sum is taken in `out_dtype`, but in f32 where that is f16.
    """
    builder, dtype, lead = KernelBuilder(), checked_dtype(dtype), checked_sizes(batch)
    out_dtype = checked_dtype(out_dtype or dtype)

    def operand(name: str, shape: Shape, is_transposed: bool) -> Tensor:
        given = builder.input(name, lead + (shape[::-1] if is_transposed else shape), dtype)
        swap = (*range(len(lead)), len(lead) + 1, len(lead))
        return views.transpose(given, swap) if is_transposed else given

    a, b = (
        operand("A", checked_sizes((m, k)), transpose_a),
        operand("B", checked_sizes((k, n)), transpose_b),
    )
    result = linear.matmul(builder, a, b, wide(out_dtype))
    if bias:
        result = result + builder.input("bias", checked_sizes(n), out_dtype)
    return _finish(builder, "matmul", activated(result, activation), out_dtype, "C")


def _window(
    rank: int, size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes, layout: str
) -> SlidingWindow:
    space = "DHW"[-rank:]
    if layout not in (f"NC{space}", f"N{space}C"):
        raise ArgumentError(f'The layout is "NC{space}" or "N{space}C", not {layout!r}.')
    sides = padding if isinstance(padding, Sequence) else [padding] * rank
    pads = tuple((pair[0], pair[1]) for pair in (checked_sizes(each, 2) for each in sides))
    return SlidingWindow(
        checked_sizes(size, rank),
        checked_sizes(stride, rank),
        pads,
        checked_sizes(dilation, rank),
        layout[-1] == "C",
    )


def conv(
    shape: Sequence[int],
    out_channels: int,
    kernel: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    dtype: Any = f32,
    *,
    layout: str | None = None,
    transposed: bool = False,
    output_padding: Sizes = 0,
    out_dtype: Any = None,
    bias: bool = False,
    activation: str | None = None,
) -> Kernel:
    """A convolution in 1, 2 or 3 dimensions of an input X that has the given shape.

    The parameters are X, W, `bias[out_channels]` if asked for, and Y. Channels come first by
    default, and W is `[out_channels, channels / groups, *kernel]`. With a layout such as "NHWC",
    W is `[*kernel, channels / groups, out_channels]`. If `transposed`, W is
    `[channels, out_channels / groups, *kernel]` in either layout.
    """
    builder, x = _start(shape, dtype)
    rank = x.rank - 2
    if not 1 <= rank <= 3:
        raise ArgumentError(f"A convolution's input has 3 to 5 axes, not the shape {x.shape}.")
    out_dtype = checked_dtype(out_dtype or x.dtype)
    window = _window(rank, kernel, stride, padding, dilation, layout or f"NC{'DHW'[-rank:]}")
    channels = window.split(checked_sizes(shape))[2][0]
    out_channels, groups = checked_sizes((out_channels, groups))
    if not groups or channels % groups or out_channels % groups:
        raise ArgumentError(f"groups={groups} must divide {channels} and {out_channels} channels.")
    if transposed:
        w = builder.input("W", (channels, out_channels // groups, *window.size), x.dtype)
        extra = checked_sizes(output_padding, rank)
        pads = tuple((a, b - more) for (a, b), more in zip(window.pads, extra, strict=True))
        w = linear.flipped_weights(w, groups)
        x, window = linear.spread_out(x, window.with_pads(pads))
    elif window.channels_last:
        w = builder.input("W", (*window.size, channels // groups, out_channels), x.dtype)
        w = views.transpose(w, (rank + 1, rank, *range(rank)))
    else:
        w = builder.input("W", (out_channels, channels // groups, *window.size), x.dtype)
    result = linear.convolution(builder, x, w, window, groups, wide(out_dtype))
    if bias:
        given = builder.input("bias", (out_channels,), out_dtype)
        result = result + views.reshape(given, window.join(1, (1,) * rank, out_channels))
    name = f"conv{rank}d{'_transpose' * transposed}"
    return _finish(builder, name, activated(result, activation), out_dtype)


def _image(n: int, c: int, space: Sequence[int], options: dict[str, Any]) -> tuple[int, ...]:
    return (n, *space, c) if str(options.get("layout")).endswith("C") else (n, c, *space)


def conv1d(n: int, c: int, w: int, out_channels: int, *args: Any, **options: Any) -> Kernel:
    """`conv` of `n` signals of `c` channels. Further arguments, from `kernel` on, are its."""
    return conv(_image(n, c, (w,), options), out_channels, *args, **options)


def conv2d(n: int, c: int, h: int, w: int, out_channels: int, *args: Any, **options: Any) -> Kernel:
    """`conv` of `n` images of `c` channels. Further arguments, from `kernel` on, are its."""
    return conv(_image(n, c, (h, w), options), out_channels, *args, **options)


def conv3d(
    n: int, c: int, d: int, h: int, w: int, out_channels: int, *args: Any, **options: Any
) -> Kernel:
    """`conv` of `n` volumes of `c` channels. Further arguments, from `kernel` on, are its."""
    return conv(_image(n, c, (d, h, w), options), out_channels, *args, **options)


def conv2d_transpose(
    n: int, c: int, h: int, w: int, out_channels: int, *args: Any, **options: Any
) -> Kernel:
    """`conv2d` with `transposed=True`."""
    return conv2d(n, c, h, w, out_channels, *args, transposed=True, **options)


def _pool_window(
    x: Tensor, kernel: Sizes, stride: Sizes | None, padding: Padding, layout: str | None
) -> SlidingWindow:
    rank = x.rank - 2
    if not 1 <= rank <= 3:
        raise ArgumentError(f"A pooling's input has 3 to 5 axes, not the shape {x.shape}.")
    stride = kernel if stride is None else stride
    return _window(rank, kernel, stride, padding, 1, layout or f"NC{'DHW'[-rank:]}")


def max_pool(
    shape: Sequence[int],
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dtype: Any = f32,
    *,
    layout: str | None = None,
) -> Kernel:
    """The greatest element of each window. The stride is the window's size by default."""
    builder, x = _start(shape, dtype)
    window = _pool_window(x, kernel, stride, padding, layout)
    return _finish(builder, "max_pool", statistics.max_pool(builder, x, window), x.dtype)


def avg_pool(
    shape: Sequence[int],
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dtype: Any = f32,
    *,
    layout: str | None = None,
    count_padding: bool = False,
) -> Kernel:
    """The mean of each window. The stride is the window's size by default."""
    builder, x = _start(shape, dtype, True)
    window = _pool_window(x, kernel, stride, padding, layout)
    counted = window.pads if count_padding else [(0, 0)] * len(window.pads)
    return _finish(
        builder, "avg_pool", statistics.average_pool(builder, x, window, counted), x.dtype
    )


def softmax(shape: Sizes, axis: int = -1, dtype: Any = f32, *, log: bool = False) -> Kernel:
    """Softmax along an axis, or with `log` its logarithm. Large values and -inf are safe."""
    builder, x = _start(shape, dtype, True)
    result = statistics.softmax(builder, x, [axis_of(axis, x.rank)], log)
    return _finish(builder, "log_softmax" if log else "softmax", result, x.dtype)


def attention(
    heads: int,
    length: int,
    width: int,
    dtype: Any = f32,
    *,
    batch: Sizes = (),
    keys: int | None = None,
    key_heads: int | None = None,
    causal: bool = False,
    mask: str | None = None,
    scale: float | None = None,
) -> Kernel:
    """`Y = softmax(scale * Q @ K.T) @ V`, each of the shape `[*batch, heads, length, width]`.

    K and V may have another length, `keys`, and fewer heads, `key_heads`. `scale` is by default
    `width ** -0.5`. With `causal`, query `i` sees the keys up to `i`. With `mask`, a parameter
    `Mask[length, keys]` comes before Y: "additive" is added to the scores, and "boolean" is true
    where a key counts. A query that no key counts for gets zeros.
    """
    dtype, builder = checked_dtype(dtype, True), KernelBuilder()
    keys, key_heads = length if keys is None else keys, heads if key_heads is None else key_heads
    heads, length, width, keys, key_heads = checked_sizes([heads, length, width, keys, key_heads])
    if key_heads != heads and (not key_heads or heads % key_heads):
        raise ArgumentError(f"heads must be a multiple of key_heads, not {heads} and {key_heads}.")
    if mask not in (None, "additive", "boolean"):
        raise ArgumentError(f'mask is None, "additive" or "boolean", not {mask!r}.')
    if not isinstance(scale, numbers.Real | None):
        raise ArgumentError(f"scale is a number, not {scale!r}.")
    q = builder.input("Q", (*checked_sizes(batch), heads, length, width), dtype)
    k, v = (builder.input(x, (*q.shape[:-3], key_heads, keys, width), dtype) for x in "KV")
    scores = scores_of(builder, q, k, max(width, 1) ** -0.5 if scale is None else float(scale))
    if mask:
        kind = boolean if mask == "boolean" else dtype
        scores = masked(scores, builder.input("Mask", (length, keys), kind))
    if causal:
        scores = by_place(scores, lambda position: holds(position[-2] - position[-1]))
    return _finish(builder, "attention", attended(builder, scores, v), dtype)


def layer_norm(shape: Sizes, axis: int = -1, dtype: Any = f32, *, epsilon: float = 1e-5) -> Kernel:
    """Normalise over the axes from `axis` on. The parameters are X, gamma, beta and Y."""
    builder, x = _start(shape, dtype, True)
    first = axis_of(axis, x.rank)
    gamma, beta = (builder.input(name, x.shape[first:], x.dtype) for name in ("gamma", "beta"))
    normal = statistics.standardised(builder, x, range(first, x.rank), epsilon)
    return _finish(builder, "layer_norm", normal * gamma + beta, x.dtype)


def rms_norm(shape: Sizes, axis: int = -1, dtype: Any = f32, *, epsilon: float = 1e-5) -> Kernel:
    """Divide by the root mean square over the axes from `axis` on. Takes X, gamma and Y."""
    builder, x = _start(shape, dtype, True)
    first = axis_of(axis, x.rank)
    gamma = builder.input("gamma", x.shape[first:], x.dtype)
    normal = statistics.standardised(builder, x, range(first, x.rank), epsilon, centre=False)
    return _finish(builder, "rms_norm", normal * gamma, x.dtype)


def reduce(
    shape: Sizes, axis: Sizes | None = -1, dtype: Any = f32, *, combiner: str = "sum"
) -> Kernel:
    """The "sum", "prod", "max", "min" or "mean" over some axes, or with None over all."""
    builder, x = _start(shape, dtype, combiner == "mean")
    axes = axes_of(axis, x.rank)
    if combiner == "mean":
        result = reductions.mean(builder, "T", x, axes)
    elif combiner in _COMBINERS:
        result = reductions.reduced(builder, "T", _COMBINERS[combiner], x, axes)
    else:
        raise ArgumentError(f"The combiner is sum, prod, max, min or mean, not {combiner!r}.")
    return _finish(builder, f"reduce_{combiner}", result, x.dtype)


def reduce_sum(shape: Sizes, axis: Sizes | None = -1, dtype: Any = f32) -> Kernel:
    """The sum over some axes, or with None over all. f16 values are added in f32."""
    return reduce(shape, axis, dtype)


def argmax(shape: Sizes, axis: int = -1, dtype: Any = f32) -> Kernel:
    """The first position of the greatest element along an axis, as i64."""
    builder, x = _start(shape, dtype)
    place = reductions.position_of(builder, "max", x, axis_of(axis, x.rank), last=False)
    return _finish(builder, "argmax", place, i64)


def activation(name: str, shape: Sizes, dtype: Any = f32) -> Kernel:
    """One of "relu", "sigmoid", "tanh", "silu", "gelu" and "gelu_tanh", on every element."""
    builder, x = _start(shape, dtype, name != "relu")
    return _finish(builder, name, activated(widened(x), name), x.dtype)


def relu(shape: Sizes, dtype: Any = f32) -> Kernel:
    """`max(X, 0)`."""
    return activation("relu", shape, dtype)


def gelu(shape: Sizes, dtype: Any = f32, *, approximate: bool = False) -> Kernel:
    """GELU, through erf, or through tanh if `approximate`."""
    return activation("gelu_tanh" if approximate else "gelu", shape, dtype)


def add(shape: Sizes, other: Sizes | None = None, dtype: Any = f32) -> Kernel:
    """`C = A + B`, where B has the shape `other`, if given, and the two broadcast."""
    builder, dtype = KernelBuilder(), checked_dtype(dtype)
    a = builder.input("A", checked_sizes(shape), dtype)
    b = builder.input("B", checked_sizes(shape if other is None else other), dtype)
    return _finish(builder, "add", a + b, dtype, "C")


def transpose(shape: Sizes, axes: Sequence[int] | None = None, dtype: Any = f32) -> Kernel:
    """X with its axes in another order: reversed, by default."""
    builder, x = _start(shape, dtype)
    order = range(x.rank)[::-1] if axes is None else [axis_of(axis, x.rank) for axis in axes]
    return _finish(builder, "transpose", views.transpose(x, order), x.dtype)


def concat(shapes: Sequence[Sizes], axis: int = 0, dtype: Any = f32) -> Kernel:
    """Inputs of the given shapes, joined along an axis."""
    builder, dtype = KernelBuilder(), checked_dtype(dtype)
    parts = [builder.input(f"X{n}", checked_sizes(shape), dtype) for n, shape in enumerate(shapes)]
    return _finish(builder, "concat", movement.concatenated(builder, parts, axis), dtype)


def gather(shape: Sizes, indices: Sizes, axis: int = 0, dtype: Any = f32) -> Kernel:
    """`np.take(X, I, axis)`, for i64 indices I of the shape `indices`."""
    builder, x = _start(shape, dtype)
    chosen = builder.input("I", checked_sizes(indices), i64)
    result = movement.taken(builder, x, chosen, axis_of(axis, x.rank))
    return _finish(builder, "gather", result, x.dtype)


def einsum(subscripts: str, *operands: Any, dtype: Any = None, out_dtype: Any = None) -> Kernel:
    """A kernel that computes what `numpy.einsum` does. It takes the operands, then the result.

    An operand is a shape, whose type is `dtype` or else f32, or an array, of which only the shape
    and type are used. Three or more are contracted in pairs, the cheapest first. Sums are taken
    in `out_dtype`, by default the operands' common type, but in f32 where that is f16.
    """
    if not isinstance(subscripts, str):
        raise ArgumentError(f'Subscripts are a string such as "ij,jk->ik", not {subscripts!r}.')
    builder = KernelBuilder()
    tensors = [
        builder.input(string.ascii_uppercase[number % 24], *_described(operand, dtype, number))
        for number, operand in enumerate(operands)
    ]
    common = np.result_type(bool, *(each.dtype.numpy for each in tensors))
    out_dtype = checked_dtype(common if out_dtype is None else out_dtype)
    result = contracted(builder, subscripts, tensors, wide(out_dtype))
    return _finish(builder, "einsum", result, out_dtype)


def _described(operand: Any, dtype: Any, number: int) -> tuple[Shape, DType]:
    if isinstance(operand, tuple | list):
        return checked_sizes(tuple(operand)), checked_dtype(f32 if dtype is None else dtype)
    array = borrowed(operand, f"Operand {number}")
    if not isinstance(array, np.ndarray | np.generic):
        raise ArgumentError(f"Operand {number} is a shape such as (4, 8) or an array: {operand!r}.")
    return array.shape, checked_dtype(array.dtype if dtype is None else dtype)
