"""The ONNX layers of neural networks: products, convolutions, pooling and normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from workbench.ir.dtypes import f32, f64, i64
from workbench.ir.index import flatten
from workbench.models.graph import Kind, ModelError, Node, UnsupportedError
from workbench.models.operators.reductions import reduction
from workbench.models.site import Results, Site, Value, as_value, known, operator
from workbench.ops import linear, statistics, tensor, winograd
from workbench.ops.draft import Draft
from workbench.ops.linear import Window
from workbench.ops.tensor import Point, Tensor, apply, axis_of, index_text, widened


@operator("MatMul")
def matmul(site: Site) -> Value:
    site.same_type(site.given)
    return site.heavy([site.plain(site[0]), site.plain(site[1])], linear.matmul)


@operator("Gemm")
def gemm(site: Site) -> Value:
    site.same_type([site[0], site[1]])
    if not site[0].rank or site[1].rank != 2:
        raise ModelError(f"It needs matrices, not shapes {site[0].shape} and {site[1].shape}.")

    def operand(value: Value, flag: str) -> Node:
        axes = list(range(value.rank))
        return site.arranged(value, axes[:-2] + axes[-2:][:: -1 if site.attribute(flag, 0) else 1])

    nodes = [operand(site[0], "transA"), operand(site[1], "transB")]
    alpha, beta = float(site.attribute("alpha", 1)), float(site.attribute("beta", 1))
    nodes += [site.plain(site[2])] if site.optional(2) and beta else []

    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else apply(f"{x.dtype}({factor!r} * {{0}})", x)

    def compute(draft: Draft, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        product = scaled(linear.matmul(draft, a, b), alpha)
        if c is None:
            return product
        return apply(
            "{0} + {1}", product, tensor.broadcast(scaled(widened(c), beta), product.shape)
        )

    return site.heavy(nodes, compute)


def _channels_last(site: Site) -> tuple[Node, tuple[int, ...]]:
    if site[0].rank < 3:
        raise ModelError(f"Its input needs batch, channel and spatial axes, not {site[0].shape}.")
    order = (0, *range(2, site[0].rank), 1)
    return site.arranged(site[0], order), order


def _halves(total: int, more_after: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if more_after else (total - total // 2, total // 2)


def _window(site: Site, size: Sequence[int]) -> Window:
    rank, space = len(size), site[0].shape[2:]
    if len(space) != rank:
        raise ModelError(f"A window of size {tuple(size)} does not fit the shape {site[0].shape}.")
    given = site.attribute("pads", [0] * 2 * rank)
    window = Window(
        tuple(size),
        tuple(site.attribute("strides", [1] * rank)),
        tuple(zip(given[:rank], given[rank:], strict=True)),
        tuple(site.attribute("dilations", [1] * rank)),
    )
    mode = site.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "")
    if mode == "VALID":
        return window.with_pads([(0, 0)] * rank)
    if not mode.startswith("SAME"):
        return window
    parts = zip(space, window.strides, window.spans, strict=True)
    totals = [max((-(-n // stride) - 1) * stride + span - n, 0) for n, stride, span in parts]
    return window.with_pads([_halves(total, mode == "SAME_UPPER") for total in totals])


def _convolution(site: Site, x: Node, w: Node, window: Window, order: Sequence[int]) -> Value:
    site.same_type([each for each in site.inputs if each])
    groups, may_transform = site.attribute("group", 1), site.winograd

    def compute(draft: Draft, data: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        if may_transform and winograd.is_worthwhile(draft, data, weights, window, groups):
            result = winograd.convolution(draft, data, weights, window)
        else:
            result = linear.convolution(draft, data, weights, window, groups)
        if bias is None:
            return result
        return apply("{0} + {1}", result, widened(tensor.reshape(bias, weights.shape[:1])))

    bias = [site.plain(site[2])] if site.optional(2) else []
    return site.heavy([x, w, *bias], compute, order)


@operator("Conv")
def conv(site: Site) -> Value:
    x, order = _channels_last(site)
    return _convolution(site, x, site.plain(site[1]), _window(site, site[1].shape[2:]), order)


@operator("ConvTranspose")
def conv_transpose(site: Site) -> Value:
    (x, order), window = _channels_last(site), _window(site, site[1].shape[2:])
    space, mode = site[0].shape[2:], site.attribute("auto_pad", "NOTSET")
    extra = site.attribute("output_padding", [0] * len(space))
    wanted = site.attribute("output_shape", [])[-len(space) :]
    if not wanted and mode.startswith("SAME"):
        wanted = [n * stride for n, stride in zip(space, window.strides, strict=True)]
    pads = list(window.pads)
    for axis, size in enumerate(wanted):
        total = (space[axis] - 1) * window.strides[axis] + window.spans[axis] + extra[axis] - size
        pads[axis] = _halves(total, mode == "SAME_UPPER") if total > 0 else (0, total)
    window = window.with_pads([(a, b - more) for (a, b), more in zip(pads, extra, strict=True)])
    groups = site.attribute("group", 1)
    w = site.add(Kind.SELECT, [site.plain(site[1])], lambda _, t: linear.flipped_weights(t, groups))
    x = site.add(Kind.SELECT, [x], lambda _, t: linear.spread_out(t, window)[0])
    plain = Window(window.size, (1,) * len(space), ((0, 0),) * len(space), window.dilations)
    return _convolution(site, x, w, plain, order)


def _rounded_up(site: Site, window: Window) -> Window:
    """With the padding that `ceil_mode` adds, for a last window that starts within the input."""
    if not site.attribute("ceil_mode", 0) or site.attribute("auto_pad", "") not in ("", "NOTSET"):
        return window
    pads = []
    parts = zip(site[0].shape[2:], window.pads, window.strides, window.spans, strict=True)
    for n, (before, after), stride, span in parts:
        last = -(-(n + before + after - span) // stride)
        last -= last * stride >= n + before
        pads.append((before, max(last * stride + span - n - before, 0)))
    return window.with_pads(pads)


@operator("MaxPool")
def max_pool(site: Site) -> Results:
    x, order = _channels_last(site)
    window = _rounded_up(site, _window(site, site.attribute("kernel_shape")))
    result = site.heavy([x], lambda draft, t: statistics.max_pool(draft, t, window), order)
    if not any(site.wanted[1:]):
        return result
    step = -1 if site.attribute("storage_order", 0) else 1
    counted = [0, len(order) - 1, *range(1, len(order) - 1)[::step]]

    def place(point: Point) -> str:
        position = flatten([point[n] for n in counted], [x.shape[n] for n in counted])
        return f"i64({index_text(position)})"

    def compute(draft: Draft, t: Tensor) -> Tensor:
        return statistics.max_pool_places(draft, t, Tensor(t.shape, i64, place), window)

    return result, Value(site.add(Kind.HEAVY, [x], compute), order)


@operator("AveragePool")
def average_pool(site: Site) -> Value:
    (x, order), given = _channels_last(site), _window(site, site.attribute("kernel_shape"))
    window = _rounded_up(site, given)
    counted = [(0, 0)] * len(given.pads)
    if site.attribute("count_include_pad", 0):
        # The standard does not say whether what `ceil_mode` adds counts as padding. PyTorch's
        # windows, which are never dilated, leave it out; ONNX's tests of dilated ones count it.
        counted = [(a, min(b, d)) for (a, b), (_, d) in zip(given.pads, window.pads, strict=True)]
        counted = list(window.pads) if max(window.dilations) > 1 else counted
    return site.heavy(
        [x], lambda draft, t: statistics.average_pool(draft, t, window, counted), order
    )


@operator("LRN")
def response_norm(site: Site) -> Value:
    x, size = site[0], site.attribute("size")
    defaults = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0}
    alpha, beta, bias = (float(site.attribute(*each)) for each in defaults.items())

    def compute(draft: Draft, t: Tensor) -> Tensor:
        return statistics.response_norm(draft, t, x.stored(1), size, alpha, beta, bias)

    return site.heavy([x.node], compute, x.order)


@operator("BatchNormalization")
def batch_norm(site: Site) -> Results:
    x, epsilon = site[0], float(site.attribute("epsilon", 1e-5))
    channels = min(x.rank - 1, 1)
    gamma, beta, mean, variance = (site.along(site[n], channels, x.rank) for n in range(1, 5))
    running = []
    if site.attribute("training_mode", 0):
        stored, keep = (mean, variance), float(site.attribute("momentum", 0.9))
        mean, variance = _moments(site, x, [axis for axis in range(x.rank) if axis != channels])
        for old, new in zip(stored, (mean, variance), strict=True):
            blend = site.map(f"{{0}} * {keep!r} + {{1}} * {1 - keep!r}", old, new)
            running.append(site.along(blend, 0, 1))
    elif any(site.wanted[1:]):
        raise UnsupportedError("Before opset 14, training mode is not supported.")
    scale = site.map(
        f"{{0}} / sqrt({{1}} + {epsilon!r})",
        gamma,
        variance,
        dtype=tensor.wide(x.dtype),
        fold=lambda a, b: a / np.sqrt(b.astype(np.float64) + epsilon),
    )
    return [site.map("({0} - {1}) * {2} + {3}", x, mean, scale, beta), *running]


def _moments(site: Site, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance over some axes."""
    mean = reduction(site, "ReduceMean", x, axes)
    return mean, reduction(site, "ReduceMean", site.map("({0} - {1}) * ({0} - {1})", x, mean), axes)


def _standardised(site: Site, x: Value, axes: Sequence[int], centre: bool = True) -> Value:
    own, epsilon = sorted(map(x.stored, axes)), float(site.attribute("epsilon", 1e-5))

    def compute(draft: Draft, t: Tensor) -> Tensor:
        return statistics.standardised(draft, t, own, epsilon, centre)

    return Value(site.add(Kind.HEAVY, [x.node], compute), x.order)


@operator("LayerNormalization", "RMSNormalization")
def layer_norm(site: Site) -> Results:
    x, centre = site[0], site.op == "LayerNormalization"
    axes = range(axis_of(site.attribute("axis", -1), x.rank), x.rank)
    formula = "{0} * {1} + {2}" if site.optional(2) else "{0} * {1}"
    factors = [each for each in site.inputs[1:] if each]
    result = site.map(formula, _standardised(site, x, axes, centre), *factors, dtype=site[1].dtype)
    if not any(site.wanted[1:]):
        return result
    x = site.map("{0}", x, dtype=f64 if site.attribute("stash_type", 1) == 11 else f32)
    mean, variance = _moments(site, x, axes)
    epsilon = known(x.dtype(site.attribute("epsilon", 1e-5)))
    return result, mean, site.map("1.0 / sqrt({0} + {1})", variance, epsilon)


@operator("InstanceNormalization")
def instance_norm(site: Site) -> Value:
    x = site[0]
    gamma, beta = (site.along(site[position], 1, x.rank) for position in (1, 2))
    normal = _standardised(site, x, range(2, x.rank))
    return site.map("{0} * {1} + {2}", normal, gamma, beta, dtype=x.dtype)


@operator("GroupNormalization")
def group_norm(site: Site) -> Value:
    x, groups = site[0], site.attribute("num_groups")
    shape = (x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    normal = _standardised(site, as_value(site.reshaped(site.plain(x), shape)), [2, 3])
    # Opset 18 has one scale for each group, and later ones have one for each channel.
    gamma, beta = (
        as_value(site.reshaped(site[n].node, (groups, site[n].node.size // groups, 1)))
        for n in (1, 2)
    )
    result = site.map("{0} * {1} + {2}", normal, gamma, beta, dtype=x.dtype)
    return as_value(site.reshaped(site.plain(result), x.shape))
