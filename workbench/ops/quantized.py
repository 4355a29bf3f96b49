"""Products and convolutions of bytes that have zero points."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import Length, fixed, product
from workbench.builder.tensors import (
    Position,
    Tensor,
    cast,
    full,
    maximum,
    minimum,
    unary,
    where,
    wide,
)
from workbench.builder.views import padded, reshape, shifted
from workbench.ir.dtypes import DType, float_limits, i8, i16, i32, u8
from workbench.ops import linear
from workbench.ops.linear import SlidingWindow, as_rows, pack_panels

#: The bytes that a dot-product instruction sums into one lane.
GROUP = 4


def rounded(x: Tensor, zero: Tensor | None, dtype: DType, limits: tuple[int, int]) -> Tensor:
    """The nearest whole number, moved by a zero point and saturated."""
    whole = unary("rint", cast(x, wide(x.dtype)))
    whole = whole if zero is None else whole + cast(zero, whole.dtype)
    return cast(minimum(maximum(whole, float(limits[0])), float(limits[1])), dtype)


def rounded_to_float(x: Tensor, layout: Any, saturates: bool) -> Tensor:
    """The nearest value of a numpy float type of at most 8 bits. `x` is read many times."""
    facts = float_limits(layout)
    step = full((), 2.0 ** (facts.minexp - facts.nmant), x.dtype)
    for power in range(facts.minexp + 1, facts.maxexp):
        step = where(abs(x) >= 2.0**power, 2.0 ** (power - facts.nmant), step)
    near, top = unary("rint", x / step) * step, float(facts.max)
    # What the type makes of these: an infinity, a NaN, or its greatest number.
    beyond, unknown = np.array([np.inf, np.nan], np.float32).astype(layout).astype(float).tolist()
    beyond = top if saturates else beyond
    return where(x != x, unknown, where(near > top, beyond, where(near < -top, -beyond, near)))


def centred(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return x if zero is None else cast(x, dtype) - cast(zero, dtype)


def filled(x: Tensor, unit: int, fill: Tensor) -> Tensor:
    """With its last axis made a multiple of `unit`."""
    (length,) = fixed(x.shape[-1:], "The depth of a product with constant weights")
    return padded(x, [*[(0, 0)] * (x.rank - 1), (0, -length % unit)], fill)


def trimmed(x: Tensor, length: Length) -> Tensor:
    return x if x.shape[-1] == length else shifted(x, x.rank - 1, 0, length)


def _for_the_instruction(
    builder: KernelBuilder, x: Tensor, zero: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The same numbers in the kind of byte that the CPU multiplies by signed ones."""
    assert builder.target is not None
    dtype, step = (i8, -128) if builder.target.processor.is_arm else (u8, 128)
    zero = None if zero is None else cast(zero, i32)
    if x.dtype is dtype:
        return x, zero
    return cast(cast(x, i32) + step, dtype), full((), step, i32) if zero is None else zero + step


def _is_packed(builder: KernelBuilder, w: Tensor) -> bool:
    return w.dtype is i8 and builder.panel_width(w) is not None


def _with_packed_bytes(
    builder: KernelBuilder,
    rows: Mapping[str, Length],
    inner: Mapping[str, Length],
    element: Callable[[Position, Position], Tensor],
    w: Tensor,
    arranged: Callable[[Any], Any],
    zeros: tuple[Tensor | None, Tensor | None],
    shape: Sequence[Length],
) -> Tensor:
    """Sums over `inner` of `(element - zeros[0]) * (weight - zeros[1])`, in a `shape`.

    `arranged` gives the constant's array the axes of `inner`, then the columns. The bytes are
    multiplied as they are, and the zero points come in afterwards, through sums of each side.
    Where the last of `inner` is longer than the weights, the elements must be 0.
    """
    assert builder.target is not None
    width, lanes = builder.target.panel_width(i32.bytes), builder.target.lanes(i32.bytes)
    *taps, depth = fixed(inner.values(), "The depth of a product")
    (columns,) = fixed(shape[-1:], "The columns of a constant")

    def pack(array: Any) -> Any:
        matrix = arranged(array)
        matrix = np.pad(matrix, [*[(0, 0)] * len(taps), (0, depth - matrix.shape[-2]), (0, 0)])
        return pack_panels(matrix.reshape(*taps, -1, GROUP, columns), width).swapaxes(-1, -2)

    def term(position: Position, rest: Position) -> Tensor:
        j, k = position[-1], rest[-1]
        weight = panels[j // width, *rest[:-1], k // GROUP, j % width, k % GROUP]
        return cast(element(position[:-1], rest), i32) * cast(weight, i32)

    own, theirs = zeros
    panels = builder.packed(w, (-(-columns // width), *taps, depth // GROUP, width, GROUP), pack)
    if theirs is not None:
        sums = builder.reduce("Sum", "add", i32, rows, inner, lambda p, k: cast(element(p, k), i32))
    # An instruction fills all its lanes.
    outer = {**rows, "j": columns + -columns % lanes}
    total = reshape(trimmed(builder.reduce("T", "add", i32, outer, inner, term), columns), shape)
    if own is not None:
        totals = builder.packed(
            w, (columns,), lambda a: arranged(a).reshape(-1, columns).sum(0, np.int32), i32
        )
        count = product(w.shape) // columns
        total -= own * (totals if theirs is None else totals - cast(theirs, i32) * count)
    if theirs is not None:
        total -= cast(theirs, i32) * reshape(sums, (*shape[:-1], 1))
    return total


def matmul(
    builder: KernelBuilder, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None
) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` of bytes, in `i32`. No zero point varies along the sum."""
    if not _is_packed(builder, b) or a.rank < 2 or b.rank != 2 or a.shape[-1] != b.shape[0]:
        return linear.matmul(builder, centred(a, a_zero, i16), centred(b, b_zero, i16), i32)
    return _rows_times(builder, a, b, lambda array: array, (a_zero, b_zero), b.shape[1])


def _rows_times(
    builder: KernelBuilder,
    a: Tensor,
    w: Tensor,
    arranged: Callable[[Any], Any],
    zeros: tuple[Tensor | None, Tensor | None],
    columns: Length,
) -> Tensor:
    a, zero = _for_the_instruction(builder, a, zeros[0])
    x = as_rows(builder, filled(a, GROUP, full((), 0, a.dtype)))
    return _with_packed_bytes(
        builder,
        row_loops(x),
        {"k": x.shape[-1]},
        lambda row, k: x[*row, *k],
        w,
        arranged,
        (zero, zeros[1]),
        (*a.shape[:-1], columns),
    )


def row_loops(x: Tensor) -> dict[str, Length]:
    return {**{f"b{axis}": n for axis, n in enumerate(x.shape[:-2])}, "i": x.shape[-2]}


def convolution(
    builder: KernelBuilder,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    window: SlidingWindow,
    groups: int,
) -> Tensor:
    """Of bytes with channels last, in `i32`. `w_zero` has one element, or one for each filter."""
    if not _is_packed(builder, w) or groups != 1:
        if w_zero is not None:
            w_zero = reshape(w_zero, (w_zero.size, *[1] * (w.rank - 1)))
        operands = centred(x, x_zero, i16), centred(w, w_zero, i16)
        return linear.convolution(builder, *operands, window, groups, i32)
    filters = w.shape[0]
    if window.is_pointwise:
        zeros = x_zero, w_zero
        return _rows_times(builder, x, w, lambda a: a.reshape(a.shape[:2]).T, zeros, filters)
    x, zero = _for_the_instruction(builder, x, x_zero)
    nothing = full((), 0, x.dtype)
    border = nothing if zero is None else cast(reshape(zero, ()), x.dtype)
    wider = filled(padded(x, window.join((0, 0), window.pads, (0, 0)), border), GROUP, nothing)
    source = builder.cheap("P", wider, window.join("n", window.names, "c"))
    rows = window.loops(source)

    def element(place: Position, rest: Position) -> Tensor:
        return source[place[0], *window.under(place[1:], rest[:-1]), rest[-1]]

    return _with_packed_bytes(
        builder,
        rows,
        {**window.taps, "c": source.shape[-1]},
        element,
        w,
        lambda array: array.transpose(*range(2, array.ndim), 1, 0),
        (zero, w_zero),
        (*rows.values(), filters),
    )
