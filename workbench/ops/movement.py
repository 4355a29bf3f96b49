"""Operators that move elements, and need a buffer to do it: joining and gathering."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.errors import ArgumentError
from workbench.ir.dtypes import i64
from workbench.ir.index import Index
from workbench.ops.draft import Draft
from workbench.ops.tensor import Point, Tensor, axis_of, cast, from_data, sliced


def concatenated(draft: Draft, parts: Sequence[Tensor], axis: int) -> Tensor:
    """One nest for each part, so that no element has to test where it comes from."""
    if not parts:
        raise ArgumentError("There is nothing to concatenate.")
    axis = axis_of(axis, parts[0].rank)
    if len({(x.rank, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        listed = ", ".join(str(x.shape) for x in parts)
        raise ArgumentError(f"The shapes {listed} cannot be joined along axis {axis}.")
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    whole, start = draft.temporary("Joined", shape, parts[0].dtype), 0
    for x in parts:
        ranges = [range(extent) for extent in shape]
        ranges[axis] = range(start, start := start + x.shape[axis])
        draft.fill(sliced(whole, ranges), x)
    return whole


def _chosen(indices: Tensor, point: Point, extent: int) -> Index:
    """A negative index counts from the end. One out of range stays as it is, for the message."""
    text = cast(indices, i64).at(point)
    return from_data(f"{text} + {extent} if {-extent} <= {text} < 0 else {text}", extent)


def _table(draft: Draft, x: Tensor) -> Tensor:
    """`x` as a whole buffer: only there is the check of an address also that of the index."""
    if x.buffer and not x.walk:
        return x
    table = draft.temporary("Table", x.shape, x.dtype, every_axis=True)
    draft.fill(table, x)
    return table


def taken(draft: Draft, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    x, indices = _table(draft, x), draft.cheap("Indices", indices)
    end = axis + indices.rank
    return Tensor(
        x.shape[:axis] + indices.shape + x.shape[axis + 1 :],
        x.dtype,
        lambda p: x.at([*p[:axis], _chosen(indices, p[axis:end], x.shape[axis]), *p[end:]]),
    )


def taken_along(draft: Draft, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As `np.take_along_axis`, where `indices` may be smaller than `x` on any axis."""
    if x.rank != indices.rank:
        raise ArgumentError(f"Indices of shape {indices.shape} do not fit the shape {x.shape}.")
    x, indices = _table(draft, x), draft.cheap("Indices", indices)
    return Tensor(
        indices.shape,
        x.dtype,
        lambda p: x.at([*p[:axis], _chosen(indices, p, x.shape[axis]), *p[axis + 1 :]]),
    )


def taken_at(draft: Draft, x: Tensor, indices: Tensor, batch: int) -> Tensor:
    """The slices of `x` whose coordinates, after `batch` shared axes, the last axis lists."""
    x, indices = _table(draft, x), draft.cheap("Indices", indices)
    *lead, depth = indices.shape
    if batch + depth > x.rank:
        raise ArgumentError(f"Indices of shape {indices.shape} do not fit the shape {x.shape}.")

    def at(point: Point) -> str:
        row = point[: len(lead)]
        found = [_chosen(indices, [*row, Index.of(n)], x.shape[batch + n]) for n in range(depth)]
        return x.at([*point[:batch], *found, *point[len(lead) :]])

    return Tensor((*lead, *x.shape[batch + depth :]), x.dtype, at)
