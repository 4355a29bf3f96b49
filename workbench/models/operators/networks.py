"""The ONNX layers of neural networks: products, convolutions, pooling and normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from operator import add

import numpy as np

from workbench.builder.contraction import contracted
from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import Length, extreme, fixed, plain, product
from workbench.builder.tensors import Position, Tensor, broadcast, cast, sqrt, wide, widened
from workbench.builder.views import axis_of, reshape, respelled
from workbench.ir.dtypes import f32, f64, i64
from workbench.ir.expr import Expr, index_value
from workbench.ir.index import Index
from workbench.models.graph import GraphNode, Kind, ModelError, UnsupportedError
from workbench.models.onnx_call import OnnxCall, OnnxTensor, Results, as_onnx, known, operator
from workbench.models.operators.reductions import reduction
from workbench.models.quantized import fused_convolution, fused_product
from workbench.ops import linear, statistics, winograd
from workbench.ops.linear import SlidingWindow


@operator("MatMul")
def matmul(call: OnnxCall) -> OnnxTensor:
    call.same_type(call.given)
    a, b = call.plain(call[0]), call.plain(call[1])
    return fused_product(call, a, b) or call.heavy([a, b], linear.matmul)


@operator("Einsum")
def einsum(call: OnnxCall) -> OnnxTensor:
    call.same_type(call.given)
    equation, total = call.attribute("equation"), wide(call[0].dtype)

    def compute(builder: KernelBuilder, *operands: Tensor) -> Tensor:
        return contracted(builder, equation, [builder.cheap("A", x) for x in operands], total)

    return call.heavy([*map(call.plain, call.given)], compute)


@operator("Gemm")
def gemm(call: OnnxCall) -> OnnxTensor:
    call.same_type([call[0], call[1]])
    if not call[0].rank or call[1].rank != 2:
        raise ModelError(f"It needs matrices, not shapes {call[0].shape} and {call[1].shape}.")

    def operand(value: OnnxTensor, flag: str) -> GraphNode:
        axes = list(range(value.rank))
        return call.arranged(value, axes[:-2] + axes[-2:][:: -1 if call.attribute(flag, 0) else 1])

    nodes = [operand(call[0], "transA"), operand(call[1], "transB")]
    alpha, beta = float(call.attribute("alpha", 1)), float(call.attribute("beta", 1))
    nodes += [call.plain(call[2])] if call.optional(2) and beta else []

    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else cast(factor * x, x.dtype)

    def finished(product: Tensor, c: Tensor | None = None) -> Tensor:
        product = scaled(product, alpha)
        return (
            product if c is None else product + broadcast(scaled(widened(c), beta), product.shape)
        )

    if fused := fused_product(call, *nodes[:2]):
        return call.map(finished, fused, *map(as_onnx, nodes[2:]))
    return call.heavy(nodes, lambda builder, a, b, *c: finished(linear.matmul(builder, a, b), *c))


def channels_last(call: OnnxCall) -> tuple[GraphNode, tuple[int, ...]]:
    if call[0].rank < 3:
        raise ModelError(f"Its input needs batch, channel and spatial axes, not {call[0].shape}.")
    order = (0, *range(2, call[0].rank), 1)
    return call.arranged(call[0], order), order


def _halves(total: Length, more_after: bool) -> tuple[Length, Length]:
    less, more = plain(total // 2), plain(total - total // 2)
    return (less, more) if more_after else (more, less)


def sliding_window(call: OnnxCall, lengths: Sequence[Length]) -> SlidingWindow:
    size = fixed(lengths, "The size of its window")
    rank, space = len(size), call[0].shape[2:]
    if len(space) != rank:
        raise ModelError(f"A window of size {tuple(size)} does not fit the shape {call[0].shape}.")
    given = call.attribute("pads", [0] * 2 * rank)
    window = SlidingWindow(
        tuple(size),
        tuple(call.attribute("strides", [1] * rank)),
        tuple(zip(given[:rank], given[rank:], strict=True)),
        tuple(call.attribute("dilations", [1] * rank)),
    )
    mode = call.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "")
    if mode == "VALID":
        return window.with_pads([(0, 0)] * rank)
    if not mode.startswith("SAME"):
        return window
    parts = zip(space, window.strides, window.spans, strict=True)
    totals = [extreme("max", span - 1 - (n - 1) % stride, 0) for n, stride, span in parts]
    return window.with_pads([_halves(total, mode == "SAME_UPPER") for total in totals])


def _convolution(
    call: OnnxCall, x: GraphNode, w: GraphNode, window: SlidingWindow, order: Sequence[int]
) -> OnnxTensor:
    call.same_type([each for each in call.inputs if each])
    groups, may_transform = call.attribute("group", 1), call.winograd

    def compute(
        builder: KernelBuilder, data: Tensor, weights: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        if may_transform and winograd.is_worthwhile(builder, data, weights, window, groups):
            result = winograd.convolution(builder, data, weights, window)
        else:
            result = linear.convolution(builder, data, weights, window, groups)
        return result if bias is None else result + widened(reshape(bias, weights.shape[:1]))

    bias = [call.plain(call[2])] if call.optional(2) else []
    return call.heavy([x, w, *bias], compute, order)


@operator("Conv")
def conv(call: OnnxCall) -> OnnxTensor:
    x, order = channels_last(call)
    w, window = call.plain(call[1]), sliding_window(call, call[1].shape[2:])
    if fused := fused_convolution(call, OnnxTensor(x, order), w, window):
        bias = call.optional(2)
        return call.map(add, fused, call.along(bias, 1, len(order))) if bias else fused
    return _convolution(call, x, w, window, order)


@operator("ConvTranspose")
def conv_transpose(call: OnnxCall) -> OnnxTensor:
    (x, order), window = channels_last(call), sliding_window(call, call[1].shape[2:])
    space, mode = call[0].shape[2:], call.attribute("auto_pad", "NOTSET")
    extra = call.attribute("output_padding", [0] * len(space))
    wanted = call.attribute("output_shape", [])[-len(space) :]
    if not wanted and mode.startswith("SAME"):
        wanted = [n * stride for n, stride in zip(space, window.strides, strict=True)]
    pads = list(window.pads)
    for axis, size in enumerate(wanted):
        total = (space[axis] - 1) * window.strides[axis] + window.spans[axis] + extra[axis] - size
        (total,) = fixed([total], "The padding that its output shape asks for")
        pads[axis] = _halves(total, mode == "SAME_UPPER") if total > 0 else (0, total)
    window = window.with_pads([(a, b - more) for (a, b), more in zip(pads, extra, strict=True)])
    groups = call.attribute("group", 1)
    w = call.add(Kind.SELECT, [call.plain(call[1])], lambda _, t: linear.flipped_weights(t, groups))
    x = call.add(Kind.SELECT, [x], lambda _, t: linear.spread_out(t, window)[0])
    dense = SlidingWindow(window.size, (1,) * len(space), ((0, 0),) * len(space), window.dilations)
    return _convolution(call, x, w, dense, order)


def _rounded_up(call: OnnxCall, window: SlidingWindow) -> SlidingWindow:
    """With the padding that `ceil_mode` adds, for a last window that starts within the input."""
    if not call.attribute("ceil_mode", 0) or call.attribute("auto_pad", "") not in ("", "NOTSET"):
        return window
    pads: list[tuple[Length, Length]] = []
    parts = zip(call[0].shape[2:], window.pads, window.strides, window.spans, strict=True)
    for n, (before, after), stride, span in parts:
        last = -(-(n + before + after - span) // stride)
        # Only a window that is no wider than its stride and its padding can start past the input.
        may_start_late = Index.of(after).high + stride > span
        if isinstance(n, Index) and not may_start_late:
            pads.append((before, plain(last * stride + span - n - before)))
            continue
        n, last, before = fixed([n, last, before], "With this window, the size of its input")
        last -= last * stride >= n + before
        pads.append((before, max(last * stride + span - n - before, 0)))
    return window.with_pads(pads)


@operator("MaxPool")
def max_pool(call: OnnxCall) -> Results:
    x, order = channels_last(call)
    window = _rounded_up(call, sliding_window(call, call.attribute("kernel_shape")))
    result = call.heavy([x], lambda builder, t: statistics.max_pool(builder, t, window), order)
    if not any(call.wanted[1:]):
        return result
    step = -1 if call.attribute("storage_order", 0) else 1
    counted = [0, len(order) - 1, *range(1, len(order) - 1)[::step]]

    shape = [x.shape[n] for n in counted]

    def place(position: Position) -> Expr:
        return index_value(respelled([position[n] for n in counted], (*shape,), (x.size,))[0])

    def compute(builder: KernelBuilder, t: Tensor) -> Tensor:
        return statistics.max_pool_places(builder, t, Tensor(t.shape, i64, place), window)

    return result, OnnxTensor(call.add(Kind.HEAVY, [x], compute), order)


@operator("AveragePool")
def average_pool(call: OnnxCall) -> OnnxTensor:
    (x, order), given = channels_last(call), sliding_window(call, call.attribute("kernel_shape"))
    window = _rounded_up(call, given)
    counted: list[tuple[Length, Length]] = [(0, 0)] * len(given.pads)
    if call.attribute("count_include_pad", 0):
        # The standard does not say whether what `ceil_mode` adds counts as padding. PyTorch's
        # windows, which are never dilated, leave it out; ONNX's tests of dilated ones count it.
        pairs = zip(given.pads, window.pads, strict=True)
        counted = [(a, extreme("min", b, d)) for (a, b), (_, d) in pairs]
        counted = list(window.pads) if max(window.dilations) > 1 else counted
    return call.heavy(
        [x], lambda builder, t: statistics.average_pool(builder, t, window, counted), order
    )


@operator("LRN")
def response_norm(call: OnnxCall) -> OnnxTensor:
    x, size = call[0], call.attribute("size")
    defaults = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0}
    alpha, beta, bias = (float(call.attribute(*each)) for each in defaults.items())

    def compute(builder: KernelBuilder, t: Tensor) -> Tensor:
        return statistics.response_norm(builder, t, x.stored(1), size, alpha, beta, bias)

    return call.heavy([x.node], compute, x.order)


@operator("BatchNormalization")
def batch_norm(call: OnnxCall) -> Results:
    x, epsilon = call[0], float(call.attribute("epsilon", 1e-5))
    channels = min(x.rank - 1, 1)
    gamma, beta, mean, variance = (call.along(call[n], channels, x.rank) for n in range(1, 5))
    running = []
    if call.attribute("training_mode", 0):
        stored, keep = (mean, variance), float(call.attribute("momentum", 0.9))
        mean, variance = _moments(call, x, [axis for axis in range(x.rank) if axis != channels])
        for old, new in zip(stored, (mean, variance), strict=True):
            blend = call.map(lambda a, b: a * keep + b * (1 - keep), old, new)
            running.append(call.along(blend, 0, 1))
    elif any(call.wanted[1:]):
        raise UnsupportedError("Before opset 14, training mode is not supported.")
    scale = call.map(
        lambda a, b: a / sqrt(b + epsilon),
        gamma,
        variance,
        dtype=wide(x.dtype),
        fold=lambda a, b: a / np.sqrt(b.astype(np.float64) + epsilon),
    )
    return [call.map(lambda t, m, a, b: (t - m) * a + b, x, mean, scale, beta), *running]


def _moments(call: OnnxCall, x: OnnxTensor, axes: Sequence[int]) -> tuple[OnnxTensor, OnnxTensor]:
    """The mean and the variance over some axes."""
    mean = reduction(call, "ReduceMean", x, axes)
    squares = call.map(lambda t, m: (t - m) * (t - m), x, mean)
    return mean, reduction(call, "ReduceMean", squares, axes)


def _standardised(
    call: OnnxCall, x: OnnxTensor, axes: Sequence[int], centre: bool = True
) -> OnnxTensor:
    own, epsilon = sorted(map(x.stored, axes)), float(call.attribute("epsilon", 1e-5))

    def compute(builder: KernelBuilder, t: Tensor) -> Tensor:
        return statistics.standardised(builder, t, own, epsilon, centre)

    return OnnxTensor(call.add(Kind.HEAVY, [x.node], compute), x.order)


def _affine(x: Tensor, gamma: Tensor, beta: Tensor | None = None) -> Tensor:
    return x * gamma if beta is None else x * gamma + beta


@operator("LayerNormalization", "RMSNormalization")
def layer_norm(call: OnnxCall) -> Results:
    x, centre = call[0], call.op == "LayerNormalization"
    axes = range(axis_of(call.attribute("axis", -1), x.rank), x.rank)
    factors = [each for each in call.inputs[1:] if each]
    result = call.map(_affine, _standardised(call, x, axes, centre), *factors, dtype=call[1].dtype)
    if not any(call.wanted[1:]):
        return result
    x = call.map(lambda t: t, x, dtype=f64 if call.attribute("stash_type", 1) == 11 else f32)
    mean, variance = _moments(call, x, axes)
    epsilon = known(x.dtype(call.attribute("epsilon", 1e-5)))
    return result, mean, call.map(lambda a, b: 1.0 / sqrt(a + b), variance, epsilon)


@operator("InstanceNormalization")
def instance_norm(call: OnnxCall) -> OnnxTensor:
    x = call[0]
    gamma, beta = (call.along(call[position], 1, x.rank) for position in (1, 2))
    normal = _standardised(call, x, range(2, x.rank))
    return call.map(_affine, normal, gamma, beta, dtype=x.dtype)


@operator("GroupNormalization")
def group_norm(call: OnnxCall) -> OnnxTensor:
    x, groups = call[0], call.attribute("num_groups")
    shape = (x.shape[0], groups, x.shape[1] // groups, product(x.shape[2:]))
    normal = _standardised(call, as_onnx(call.reshaped(call.plain(x), shape)), [2, 3])
    # Opset 18 has one scale for each group, and later ones have one for each channel.
    gamma, beta = (
        as_onnx(call.reshaped(call[n].node, (groups, call[n].node.size // groups, 1)))
        for n in (1, 2)
    )
    result = call.map(_affine, normal, gamma, beta, dtype=x.dtype)
    return as_onnx(call.reshaped(call.plain(result), x.shape))
