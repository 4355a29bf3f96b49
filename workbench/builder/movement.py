"""Operators that move elements, and need a buffer to do it: joining, gathering and scattering."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from workbench.builder.lengths import (
    are_equal,
    extent,
    fixed,
    shape_text,
    total,
)
from workbench.builder.nests import NestBuilder
from workbench.builder.tensors import Position, Tensor, binary, cast, where
from workbench.builder.views import axis_of, shifted
from workbench.errors import ArgumentError
from workbench.ir.dtypes import i64
from workbench.ir.expr import Expr
from workbench.ir.index import ZERO, Index, Var


def concatenated(nests: NestBuilder, parts: Sequence[Tensor], axis: int) -> Tensor:
    """One nest for each part, so that no element has to test where it comes from."""
    if not parts:
        raise ArgumentError("There is nothing to concatenate.")
    axis = axis_of(axis, parts[0].rank)
    shape = list(parts[0].shape)
    for x in parts:
        others = (*shape[:axis], *x.shape[axis : axis + 1], *shape[axis + 1 :])
        if x.rank != len(shape) or not are_equal(others, x.shape):
            listed = ", ".join(shape_text(x.shape) for x in parts)
            raise ArgumentError(f"The shapes {listed} cannot be joined along axis {axis}.")
    shape[axis] = total(x.shape[axis] for x in parts)
    whole, start = nests.temporary("Joined", shape, parts[0].dtype), ZERO
    for x in parts:
        nests.fill(shifted(whole, axis, start, x.shape[axis]), x)
        start += x.shape[axis]
    return whole


def _table(nests: NestBuilder, x: Tensor) -> Tensor:
    """`x` as a whole buffer: only there is the check of an address also that of the index."""
    if x.buffer and not x.walk:
        return x
    table = nests.temporary("Table", x.shape, x.dtype, every_axis=True)
    nests.fill(table, x)
    return table


def _look_up(table: Tensor, before: Position, indices: Sequence[Tensor], after: Position) -> Expr:
    """A negative index counts from the end. One out of range stays as it is, for the message."""
    # A layer's table chooses its shape as it does for any variable, and is read first.
    lengths = table.shape[len(before) :][: len(indices)]
    axes = [Var(f"#index {n}", extent(length)) for n, length in enumerate(lengths)]
    element, chosen = table.at([*before, *map(Index.of, axes), *after]), {}
    for axis, length, index in zip(axes, lengths, (cast(x, i64) for x in indices), strict=True):
        wrapped = where((index >= -length) & (index < 0), index + length, index)
        chosen[axis] = wrapped.at(()).as_index()
    return element.substitute(chosen)


def _misfit(indices: Tensor, x: Tensor) -> str:
    return (
        f"Indices of shape {shape_text(indices.shape)} do not fit the shape {shape_text(x.shape)}."
    )


def taken(nests: NestBuilder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    x, indices = _table(nests, x), nests.cheap("Indices", indices)
    shape, end = x.shape[:axis] + indices.shape + x.shape[axis + 1 :], axis + indices.rank
    return Tensor(shape, x.dtype, lambda p: _look_up(x, p[:axis], [indices[*p[axis:end]]], p[end:]))


def taken_along(nests: NestBuilder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As `np.take_along_axis`, where `indices` may be smaller than `x` on any axis."""
    sizes = enumerate(zip(x.shape, indices.shape, strict=False))
    spare = (Index.of(own) - used for n, (own, used) in sizes if n != axis)
    if x.rank != indices.rank or any(each.high < 0 for each in spare):
        raise ArgumentError(_misfit(indices, x))
    x, at = _table(nests, x), nests.cheap("Indices", indices)
    return Tensor(at.shape, x.dtype, lambda p: _look_up(x, p[:axis], [at[*p]], p[axis + 1 :]))


def taken_at(nests: NestBuilder, x: Tensor, indices: Tensor, batch: int) -> Tensor:
    """The slices of `x` whose coordinates, after `batch` shared axes, the last axis lists."""
    x, indices = _table(nests, x), nests.cheap("Indices", indices)
    lead, (depth,) = indices.shape[:-1], fixed(indices.shape[-1:], "The number of coordinates")
    if batch + depth > x.rank or not are_equal(x.shape[:batch], indices.shape[:batch]):
        raise ArgumentError(_misfit(indices, x))

    def at(position: Position) -> Expr:
        row, rest = position[: len(lead)], position[len(lead) :]
        return _look_up(x, position[:batch], [indices[*row, n] for n in range(depth)], rest)

    return Tensor((*lead, *x.shape[batch + depth :]), x.dtype, at)


def scattered(
    nests: NestBuilder,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int | None,
    combiner: str | None,
) -> Tensor:
    """`x` with updates, in order, at the elements that `taken_along` an axis would read.

    With no axis, at those of `taken_at`. With no combiner, an update replaces the element.
    """
    result = nests.temporary("Scattered", x.shape, x.dtype, every_axis=True)
    nests.fill(result, x)
    table = replace(result, walk=None)
    if axis is None:
        places = taken_at(nests, table, indices, 0)
    else:
        places = taken_along(nests, table, indices, axis)
    if not are_equal(places.shape, updates.shape):
        raise ArgumentError(
            f"The updates must have the shape {shape_text(places.shape)}, "
            f"not {shape_text(updates.shape)}."
        )
    updates = replace(updates, walk=None)
    nests.fill(places, binary(combiner, places, updates) if combiner else updates)
    return result
