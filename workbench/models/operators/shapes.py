"""ONNX operators that make constants, or rearrange and select elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from workbench.ir.index import Index
from workbench.models.graph import Kind, ModelError, UnsupportedError
from workbench.models.site import Results, Site, Value, as_value, known, operator
from workbench.ops import movement, tensor
from workbench.ops.draft import Draft
from workbench.ops.tensor import Point, Tensor, axes_of, axis_of, broadcast_shape, index_text


@operator("Constant")
def constant(site: Site) -> Value:
    for name, value in site.attributes.items():
        if name == "value":
            return known(value)
        if name.startswith(("value_float", "value_int")):
            return known(np.array(value, np.float32 if "float" in name else np.int64))
    raise UnsupportedError(f"A constant given as {', '.join(site.attributes)} is not supported.")


@operator("ConstantOfShape")
def constant_of_shape(site: Site) -> Value:
    value = site.attribute("value", np.zeros(1, np.float32))
    return known(np.broadcast_to(value.reshape(()), site.array(0).tolist()))


@operator("Shape")
def shape_of(site: Site) -> Value:
    part = slice(site.attribute("start", None), site.attribute("end", None))
    return known(np.array(site[0].shape[part], np.int64))


@operator("Size")
def size_of(site: Site) -> Value:
    return known(np.int64(site[0].node.size))


@operator("Range")
def range_of(site: Site) -> Value:
    start, limit, step = (site.array(position).item() for position in range(3))
    count = max(int(-((start - limit) // step)), 0)
    return known((start + np.arange(count) * step).astype(site[0].dtype.numpy))


def _reshaped(site: Site, shape: Sequence[int]) -> Value:
    if tuple(shape) == site[0].shape:
        return site[0]
    return as_value(site.reshaped(site.plain(site[0]), shape))


@operator("Reshape")
def reshape(site: Site) -> Value:
    shape = site.setting("shape", 1)
    if not site.attribute("allowzero", 0):
        shape = [extent or site[0].shape[axis] for axis, extent in enumerate(shape)]
    if shape.count(-1) == 1:
        rest = site[0].node.size // max(-math.prod(shape), 1)
        shape = [rest if extent == -1 else extent for extent in shape]
    if min(shape, default=0) < 0:
        raise ModelError(f"{shape} is not a shape.")
    return _reshaped(site, shape)


@operator("Flatten")
def flatten(site: Site) -> Value:
    shape, axis = site[0].shape, site.attribute("axis", 1)
    return _reshaped(site, [math.prod(shape[:axis]), math.prod(shape[axis:])])


@operator("Squeeze")
def squeeze(site: Site) -> Value:
    shape, given = site[0].shape, site.setting("axes", 1, None)
    axes = axes_of(given, len(shape))
    if given is not None and any(shape[axis] != 1 for axis in axes):
        raise ModelError(f"The axes {given} of the shape {shape} do not all have size 1.")
    return _reshaped(site, [n for axis, n in enumerate(shape) if n != 1 or axis not in axes])


@operator("Unsqueeze")
def unsqueeze(site: Site) -> Value:
    shape, given = list(site[0].shape), np.ravel(site.setting("axes", 1)).tolist()
    for axis in axes_of(given, len(shape) + len(given)):
        shape.insert(axis, 1)
    return _reshaped(site, shape)


@operator("Transpose")
def transpose(site: Site) -> Value:
    x = site[0]
    order = site.attribute("perm", range(x.rank)[::-1])
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{order} is not an order of the axes of shape {x.shape}.")
    return as_value(site.transposed(x.node, [x.stored(axis) for axis in order]))


@operator("DepthToSpace", "SpaceToDepth")
def rearrange_blocks(site: Site) -> Value:
    (n, c, h, w), b = site[0].shape, site.attribute("blocksize")
    channel_first = site.choice("mode", "DCR", "CRD") == "CRD"
    if site.op == "DepthToSpace":
        result = (n, c // (b * b), h * b, w * b)
        parts = (n, c // (b * b), b, b, h, w) if channel_first else (n, b, b, c // (b * b), h, w)
        order = (0, 1, 4, 2, 5, 3) if channel_first else (0, 3, 4, 1, 5, 2)
    else:
        result, parts = (n, c * b * b, h // b, w // b), (n, c, h // b, b, w // b, b)
        order = (0, 1, 3, 5, 2, 4) if channel_first else (0, 3, 5, 1, 2, 4)
    moved = site.transposed(site.reshaped(site.plain(site[0]), parts), order)
    return as_value(site.reshaped(moved, result))


@operator("Concat")
def concat(site: Site) -> Value:
    site.same_type(site.given)
    values = [each for each in site.given if each.node.size] or site.given
    if len(values) == 1:
        return values[0]
    if len({each.rank for each in values}) > 1:
        raise ModelError("Its inputs differ in rank.")
    nodes, order = site.together(values)
    axis = order.index(axis_of(site.attribute("axis"), len(order)))
    joined = site.add(
        Kind.HEAVY,
        nodes,
        lambda draft, *parts: movement.concatenated(draft, parts, axis),
        lambda *arrays: np.concatenate(arrays, axis),
    )
    return Value(joined, order)


def _sliced(site: Site, x: Value, parts: dict[int, slice]) -> Value:
    chosen = tuple(parts.get(axis, slice(None)) for axis in x.order)
    ranges = [range(extent)[part] for extent, part in zip(x.node.shape, chosen, strict=True)]
    if ranges == [range(extent) for extent in x.node.shape]:
        return x
    node = site.add(
        Kind.SELECT, [x.node], lambda _, t: tensor.sliced(t, ranges), lambda a: a[chosen]
    )
    return Value(node, x.order)


@operator("Slice")
def slice_of(site: Site) -> Value:
    x, starts, ends = site[0], site.setting("starts", 1), site.setting("ends", 2)
    axes = site.setting("axes", 3, range(len(starts)))
    steps = site.setting("steps", 4, [1] * len(starts))
    parts = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = axis_of(axis, x.rank)
        # Going backwards, ONNX moves a start that lies before the first element up to it.
        parts[axis] = slice(max(start, -x.shape[axis]), end, step)
    return _sliced(site, x, parts)


@operator("Split")
def split(site: Site) -> Results:
    x, count = site[0], len(site.wanted)
    axis = axis_of(site.attribute("axis", 0), x.rank)
    extent, most = x.shape[axis], -(-x.shape[axis] // count)
    even = [min(most, max(extent - n * most, 0)) for n in range(count)]
    sizes = site.setting("split", 1, even)
    if sum(sizes) != extent:
        raise ModelError(f"The parts {sizes} do not add up to {extent}.")
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_sliced(site, x, {axis: slice(*pair)}) for pair in edges]


@operator("Expand")
def expand(site: Site) -> Value:
    shape = broadcast_shape(site[0].shape, tuple(site.array(1).tolist()))
    if math.prod(shape) == site[0].node.size:
        return _reshaped(site, shape)
    node = site.add(
        Kind.SELECT,
        [site.plain(site[0])],
        lambda _, x: tensor.broadcast(x, shape),
        lambda array: np.broadcast_to(array, shape),
    )
    return as_value(node)


@operator("Tile")
def tile(site: Site) -> Value:
    pairs = list(zip(site.array(1).tolist(), site[0].shape, strict=True))

    def compute(_: Draft, x: Tensor) -> Tensor:
        apart = tensor.reshape(x, [n for _, extent in pairs for n in (1, extent)])
        repeated = tensor.broadcast(apart, tuple(n for pair in pairs for n in pair))
        return tensor.reshape(repeated, [count * extent for count, extent in pairs])

    return as_value(site.add(Kind.SELECT, [site.plain(site[0])], compute))


def picked(site: Site, x: Value, axis: int, positions: Sequence[int]) -> Value:
    """The elements at known positions along an axis, in the same layout."""
    own = x.stored(axis)
    node = site.add(
        Kind.SELECT,
        [x.node, known(np.array(positions, np.int64)).node],
        lambda draft, data, indices: movement.taken(draft, data, indices, own),
        lambda data, indices: np.take(data, indices, own),
    )
    return Value(node, x.order)


@operator("Pad")
def pad(site: Site) -> Value:
    x, sizes = site[0], site.setting("pads", 1)
    axes = [axis_of(axis, x.rank) for axis in site.setting("axes", 3, range(x.rank))]
    pads = dict(zip(axes, zip(sizes[: len(axes)], sizes[len(axes) :], strict=True), strict=True))
    mode = site.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode != "constant" or not any(sizes):
        for axis, (before, after) in pads.items():
            x = _sliced(site, x, {axis: slice(max(-before, 0), after if after < 0 else None)})
            if max(before, after) > 0:
                places = np.pad(np.arange(x.shape[axis]), (max(before, 0), max(after, 0)), mode)
                x = picked(site, x, axis, places.tolist())
        return x
    fill = site.optional(2) or known(x.dtype(site.attribute("value", 0)))
    stored = [pads.get(axis, (0, 0)) for axis in x.order]

    def compute(_: Draft, data: Tensor, value: Tensor) -> Tensor:
        return tensor.padded(data, stored, tensor.reshape(value, ()).at([]))

    return Value(site.add(Kind.SELECT, [x.node, fill.node], compute), x.order)


@operator("Gather")
def gather(site: Site) -> Value:
    x, chosen = site[0], site.plain(site[1])
    axis = axis_of(site.attribute("axis", 0), x.rank)
    if chosen.value is not None and chosen.size:
        low, high, extent = int(chosen.value.min()), int(chosen.value.max()), x.shape[axis]
        if low < -extent or high >= extent:
            raise ModelError(f"Its indices, {low} to {high}, leave an axis of size {extent}.")
        if chosen.size == 1:
            part = site.plain(_sliced(site, x, {axis: slice(low % extent, low % extent + 1)}))
            return as_value(
                site.reshaped(part, x.shape[:axis] + chosen.shape + x.shape[axis + 1 :])
            )
    node = site.add(
        Kind.SELECT,
        [site.plain(x), chosen],
        lambda draft, data, indices: movement.taken(draft, data, indices, axis),
        lambda data, indices: np.take(data, indices, axis),
    )
    return as_value(node)


@operator("GatherElements", "GatherND")
def gather_points(site: Site) -> Value:
    function: Callable[[Draft, Tensor, Tensor, int], Tensor]
    if site.op == "GatherND":
        function, axis = movement.taken_at, site.attribute("batch_dims", 0)
    else:
        function, axis = movement.taken_along, axis_of(site.attribute("axis", 0), site[0].rank)
    nodes = [site.plain(site[0]), site.plain(site[1])]
    return as_value(site.add(Kind.SELECT, nodes, lambda draft, x, i: function(draft, x, i, axis)))


@operator("Trilu")
def triangle(site: Site) -> Value:
    rows, columns = site[0].shape[-2:]
    offset = max(min(int(np.ravel(site.setting("k", 1, 0))[0]), columns), -rows)
    test = ">=" if site.attribute("upper", 1) else "<="

    def compute(_: Draft, x: Tensor) -> Tensor:
        def at(point: Point) -> str:
            diagonal: Index = point[-1] - point[-2]
            zero = tensor.literal(0, x.dtype)
            return f"({x.at(point)} if {index_text(diagonal)} {test} {offset} else {zero})"

        return Tensor(x.shape, x.dtype, at)

    return as_value(site.add(Kind.SELECT, [site.plain(site[0])], compute))
