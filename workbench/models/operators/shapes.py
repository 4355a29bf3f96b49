"""ONNX operators that make constants, or rearrange and select elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.builder import movement, views
from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import (
    Length,
    NotFixedError,
    OpenLengthError,
    are_equal,
    extent,
    extreme,
    fixed,
    is_open,
    plain,
    product,
    quotient,
    selection,
    shape_text,
    shown,
    total,
)
from workbench.builder.tensors import Tensor, broadcast, broadcast_shape, cast, full, where
from workbench.builder.views import axes_of, axis_of, padded
from workbench.ir.dtypes import i64
from workbench.ir.expr import index_value
from workbench.ir.index import Index
from workbench.models.graph import Kind, ModelError, Table, UnsupportedError, tabulated
from workbench.models.length_arrays import length_array
from workbench.models.onnx_call import (
    OnnxCall,
    OnnxTensor,
    Results,
    as_onnx,
    known,
    of_lengths,
    operator,
)
from workbench.models.quantized import fused_look_up

_FAR = 2**31 - 1


@operator("Constant")
def constant(call: OnnxCall) -> OnnxTensor:
    for name, value in call.attributes.items():
        if name == "value":
            return known(value)
        if name.startswith(("value_float", "value_int")):
            return known(np.array(value, np.float32 if "float" in name else np.int64))
    raise UnsupportedError(f"A constant given as {', '.join(call.attributes)} is not supported.")


def expanded(call: OnnxCall, x: OnnxTensor, lengths: Sequence[Length]) -> OnnxTensor:
    shape: Any = broadcast_shape(x.shape, tuple(lengths))
    if product(shape) == x.node.size:
        return x if shape == x.shape else as_onnx(call.reshaped(call.plain(x), shape))
    node = call.add(
        Kind.SELECT,
        [call.plain(x)],
        lambda _, t: broadcast(t, shape),
        lambda array: np.broadcast_to(array, shape),
    )
    return as_onnx(node)


@operator("ConstantOfShape")
def constant_of_shape(call: OnnxCall) -> OnnxTensor:
    value, shape = call.attribute("value", np.zeros(1, np.float32)), call.lengths(0).tolist()
    if any(Index.of(length).high < 0 for length in shape):
        raise ModelError(f"{shape_text(shape)} is not a shape.")
    return expanded(call, known(value.reshape(())), shape)


@operator("Shape")
def shape_of(call: OnnxCall) -> OnnxTensor:
    part = slice(call.attribute("start", None), call.attribute("end", None))
    return as_onnx(of_lengths(length_array(call[0].shape[part]), i64))


@operator("Size")
def size_of(call: OnnxCall) -> OnnxTensor:
    return as_onnx(of_lengths(length_array([call[0].node.size], ()), i64))


@operator("Range")
def range_of(call: OnnxCall) -> OnnxTensor:
    dtype, step = call[0].dtype, call.array(2).item()
    start, limit = (call.lengths(position).item() for position in range(2))
    if not step:
        raise ModelError("Its step is 0.")
    if is_open([start, limit]):
        if any(not isinstance(x, Index) and x % 1 for x in (start, limit, step)):
            raise NotFixedError("Its numbers must be whole, or fixed.")
        start, limit = (x if isinstance(x, Index) else int(x) for x in (start, limit))
        step = int(step)
        length = extreme("max", -((Index.of(start) - limit) // step), 0, call.facts)
        return as_onnx(tabulated(Table((start, limit, step), np.arange, (length,), dtype)))
    # The quotient of floats is rounded first, so that 0.3 goes into 0.9 three times.
    count = math.ceil((limit - start) / step) if dtype.is_float else -((start - limit) // step)
    return known((start + np.arange(count) * step).astype(dtype.numpy))


def _reshaped(call: OnnxCall, shape: Sequence[Length]) -> OnnxTensor:
    if tuple(shape) == call[0].shape:
        return call[0]
    return as_onnx(call.reshaped(call.plain(call[0]), shape))


def _left_over(size: Length, part: Length) -> Length:
    """What a -1 in a shape stands for."""
    if (exact := quotient(size, part)) is not None:
        return exact
    if isinstance(part, int):
        return size // max(part, 1)
    raise OpenLengthError(size, part)


@operator("Reshape")
def reshape(call: OnnxCall) -> OnnxTensor:
    shape = call.setting("shape", 1, may_be_open=True)
    if not call.attribute("allowzero", 0):
        shape = [call[0].shape[axis] if n == 0 else n for axis, n in enumerate(shape)]
    if shape.count(-1) == 1:
        rest = _left_over(call[0].node.size, product(n for n in shape if n != -1))
        shape = [rest if n == -1 else n for n in shape]
    if any(Index.of(length).high < 0 for length in shape):
        raise ModelError(f"{[*map(shown, shape)]} is not a shape.")
    return _reshaped(call, shape)


@operator("Flatten")
def flatten(call: OnnxCall) -> OnnxTensor:
    shape, axis = call[0].shape, call.attribute("axis", 1)
    return _reshaped(call, [product(shape[:axis]), product(shape[axis:])])


@operator("Squeeze")
def squeeze(call: OnnxCall) -> OnnxTensor:
    shape, given = call[0].shape, call.setting("axes", 1, []) or None
    axes = axes_of(given, len(shape))
    if given is None:
        fixed(shape, "Without axes, the shape of its input")
    elif not are_equal([shape[axis] for axis in axes], [1] * len(axes)):
        raise ModelError(
            f"The axes {given} of the shape {shape_text(shape)} do not all have size 1."
        )
    return _reshaped(call, [n for axis, n in enumerate(shape) if n != 1 or axis not in axes])


@operator("Unsqueeze")
def unsqueeze(call: OnnxCall) -> OnnxTensor:
    shape, given = list(call[0].shape), np.ravel(call.setting("axes", 1)).tolist()
    for axis in axes_of(given, len(shape) + len(given)):
        shape.insert(axis, 1)
    return _reshaped(call, shape)


@operator("Transpose")
def transpose(call: OnnxCall) -> OnnxTensor:
    x = call[0]
    order = call.attribute("perm", range(x.rank)[::-1])
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{order} is not an order of the axes of shape {x.shape}.")
    return as_onnx(call.transposed(x.node, [x.stored(axis) for axis in order]))


@operator("DepthToSpace", "SpaceToDepth")
def rearrange_blocks(call: OnnxCall) -> OnnxTensor:
    (n, c, h, w), b = call[0].shape, call.attribute("blocksize")
    channel_first = call.choice("mode", "DCR", "CRD") == "CRD"
    if call.op == "DepthToSpace":
        result = (n, c // (b * b), h * b, w * b)
        parts = (n, c // (b * b), b, b, h, w) if channel_first else (n, b, b, c // (b * b), h, w)
        order = (0, 1, 4, 2, 5, 3) if channel_first else (0, 3, 4, 1, 5, 2)
    else:
        result, parts = (n, c * b * b, h // b, w // b), (n, c, h // b, b, w // b, b)
        order = (0, 1, 3, 5, 2, 4) if channel_first else (0, 3, 5, 1, 2, 4)
    moved = call.transposed(call.reshaped(call.plain(call[0]), parts), order)
    return as_onnx(call.reshaped(moved, result))


@operator("Concat")
def concat(call: OnnxCall) -> OnnxTensor:
    call.same_type(call.given)
    values = [each for each in call.given if each.node.size] or call.given
    if len(values) == 1:
        return values[0]
    if len({each.rank for each in values}) > 1:
        raise ModelError("Its inputs differ in rank.")
    nodes, order = call.together(values)
    axis = order.index(axis_of(call.attribute("axis"), len(order)))
    joined = call.add(
        Kind.HEAVY,
        nodes,
        lambda builder, *parts: movement.concatenated(builder, parts, axis),
        lambda *arrays: np.concatenate(arrays, axis),
    )
    return OnnxTensor(joined, order)


def _sliced(call: OnnxCall, x: OnnxTensor, parts: dict[int, slice]) -> OnnxTensor:
    chosen, facts = tuple(parts.get(axis, slice(None)) for axis in x.order), call.facts
    pairs = zip(x.node.shape, chosen, strict=True)
    found = [(selection(part, n, facts), n) for n, part in pairs if part != slice(None)]
    if all(count == n and (step == 1 or n in (0, 1)) for (_, step, count), n in found):
        return x
    node = call.add(Kind.SELECT, [x.node], lambda _, t: t.view(chosen, facts), lambda a: a[chosen])
    return OnnxTensor(node, x.order)


def _part(call: OnnxCall, x: OnnxTensor, axis: int, start: Length, length: Length) -> OnnxTensor:
    """A part of an axis. If only some sizes keep it inside, calls check that."""
    if not is_open([start, length, x.shape[axis]]):
        return _sliced(call, x, {axis: slice(start, start + length)})
    own = x.stored(axis)
    node = call.add(Kind.SELECT, [x.node], lambda _, t: views.shifted(t, own, start, length))
    return OnnxTensor(node, x.order)


@operator("Slice")
def slice_of(call: OnnxCall) -> OnnxTensor:
    x = call[0]
    starts, ends = (call.setting(*each, may_be_open=True) for each in (("starts", 1), ("ends", 2)))
    axes = call.setting("axes", 3, range(len(starts)))
    steps = call.setting("steps", 4, [1] * len(starts))
    parts = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = axis_of(axis, x.rank)
        length = x.shape[axis]
        # Files write "to the end" as the greatest integer, of 32 or 64 bits.
        if is_open([start, length]) and isinstance(end, int) and end * (step // abs(step)) >= _FAR:
            end = None
        if step < 0 and isinstance(start, int):
            if start == -1 or start >= _FAR:
                start = None
            elif start < 0:
                # ONNX moves a start that lies before the first element up to it.
                start = extreme("max", length + start, 0)
        parts[axis] = slice(start, end, step)
    return _sliced(call, x, parts)


@operator("Split")
def split(call: OnnxCall) -> Results:
    x, count = call[0], len(call.wanted)
    axis = axis_of(call.attribute("axis", 0), x.rank)
    length, most = x.shape[axis], plain(-(-x.shape[axis] // count))
    even = [most] * count
    if isinstance(length, int) and isinstance(most, int):
        even = [min(most, max(length - n * most, 0)) for n in range(count)]
    sizes = call.setting("split", 1, even, may_be_open=True)
    if not are_equal([total(sizes)], [length]):
        raise ModelError(f"The parts {[*map(shown, sizes)]} do not add up to {shown(length)}.")
    starts = itertools.accumulate(sizes, initial=0)
    return [_part(call, x, axis, *pair) for pair in zip(starts, sizes, strict=False)]


@operator("Expand")
def expand(call: OnnxCall) -> OnnxTensor:
    return expanded(call, call[0], call.lengths(1).tolist())


@operator("Tile")
def tile(call: OnnxCall) -> OnnxTensor:
    pairs = list(zip(call.lengths(1).tolist(), call[0].shape, strict=True))

    def compute(_: KernelBuilder, x: Tensor) -> Tensor:
        apart = views.reshape(x, [n for _, length in pairs for n in (1, length)])
        repeated = broadcast(apart, tuple(n for pair in pairs for n in pair))
        return views.reshape(repeated, [*map(product, pairs)])

    return as_onnx(call.add(Kind.SELECT, [call.plain(call[0])], compute))


def picked(call: OnnxCall, x: OnnxTensor, axis: int, positions: Table) -> OnnxTensor:
    """The elements at known positions along an axis, in the same layout."""
    own = x.stored(axis)
    node = call.add(
        Kind.SELECT,
        [x.node, tabulated(positions)],
        lambda builder, data, indices: movement.taken(builder, data, indices, own),
        lambda data, indices: np.take(data, indices, own),
    )
    return OnnxTensor(node, x.order)


def _padded_places(mode: Any, length: int, before: int, after: int) -> Any:
    return np.pad(np.arange(length), (before, after), mode)


@operator("Pad")
def pad(call: OnnxCall) -> OnnxTensor:
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    x, sizes = call[0], call.setting("pads", 1, may_be_open=mode == "constant")
    axes = [axis_of(axis, x.rank) for axis in call.setting("axes", 3, range(x.rank))]
    pads = dict(zip(axes, zip(sizes[: len(axes)], sizes[len(axes) :], strict=True), strict=True))
    if mode != "constant" or not any(sizes):
        for axis, (before, after) in pads.items():
            x = _sliced(call, x, {axis: slice(max(-before, 0), after if after < 0 else None)})
            if max(before, after) > 0:
                lengths = x.shape[axis], max(before, 0), max(after, 0)
                places = Table(lengths, partial(_padded_places, mode), (total(lengths),), i64)
                x = picked(call, x, axis, places)
        return x
    fill = call.optional(2) or known(x.dtype(call.attribute("value", 0)))
    stored = [pads.get(axis, (0, 0)) for axis in x.order]

    def compute(_: KernelBuilder, data: Tensor, value: Tensor) -> Tensor:
        return padded(data, stored, cast(views.reshape(value, ()), data.dtype))

    return OnnxTensor(call.add(Kind.SELECT, [x.node, fill.node], compute), x.order)


@operator("Gather")
def gather(call: OnnxCall) -> OnnxTensor:
    x, chosen = call[0], call.plain(call[1])
    axis = axis_of(call.attribute("axis", 0), x.rank)
    if chosen.value is not None and chosen.size:
        low, high, length = int(chosen.value.min()), int(chosen.value.max()), x.shape[axis]
        if low < -extent(length) or high >= extent(length):
            raise ModelError(
                f"Its indices, {low} to {high}, leave an axis of size {shown(length)}."
            )
        if chosen.size == 1:
            part = call.plain(_part(call, x, axis, length + low if low < 0 else low, 1))
            return as_onnx(call.reshaped(part, x.shape[:axis] + chosen.shape + x.shape[axis + 1 :]))
    if axis == 0 and (rows := fused_look_up(call, call.plain(x), chosen)):
        return rows
    node = call.add(
        Kind.SELECT,
        [call.plain(x), chosen],
        lambda builder, data, indices: movement.taken(builder, data, indices, axis),
        lambda data, indices: np.take(data, indices, axis),
    )
    return as_onnx(node)


@operator("GatherElements", "GatherND")
def gather_points(call: OnnxCall) -> OnnxTensor:
    function: Callable[[KernelBuilder, Tensor, Tensor, int], Tensor]
    if call.op == "GatherND":
        function, axis = movement.taken_at, call.attribute("batch_dims", 0)
    else:
        function, axis = movement.taken_along, axis_of(call.attribute("axis", 0), call[0].rank)
    nodes = [call.plain(call[0]), call.plain(call[1])]
    return as_onnx(
        call.add(Kind.SELECT, nodes, lambda builder, x, i: function(builder, x, i, axis))
    )


@operator("Trilu")
def triangle(call: OnnxCall) -> OnnxTensor:
    rows, columns = map(extent, call[0].shape[-2:])
    offset = np.ravel(call.setting("k", 1, 0, may_be_open=True)).tolist()[0]
    offset = offset if isinstance(offset, Index) else max(min(offset, columns), -rows)
    sign = 1 if call.attribute("upper", 1) else -1

    def compute(_: KernelBuilder, x: Tensor) -> Tensor:
        diagonal = Tensor(x.shape, i64, lambda p: index_value(p[-1] - p[-2] - offset))
        return replace(where(sign * diagonal >= 0, x, full((), 0, x.dtype)), walk=None)

    return as_onnx(call.add(Kind.SELECT, [call.plain(call[0])], compute))
