"""Functions that move elements: views, and copies that join arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from workbench.builder import tensors, views
from workbench.builder.lengths import Length, Shape, extreme, plain, product, quotient, total
from workbench.builder.tensors import Tensor
from workbench.errors import ArgumentError
from workbench.frontend.arrays.indexing import IndexParser
from workbench.frontend.arrays.library.ufuncs import ufunc
from workbench.frontend.arrays.shapes import number_of, with_shape
from workbench.frontend.arrays.table import numpy
from workbench.frontend.arrays.values import Array, Layout, Memory, computed
from workbench.frontend.captures import NONE
from workbench.ir.dtypes import boolean, promote
from workbench.ir.expr import holds
from workbench.ir.index import Index
from workbench.ir.scalars import TypingError

GROUP = "Arranging"
_ALL = slice(None)


def _one_or_many(given: Sequence[Any]) -> Any:
    return given[0] if len(given) == 1 else tuple(given) or None


def _permuted(x: Array, order: Sequence[int]) -> Array:
    if len(order) != x.rank:
        raise ArgumentError(f"{tuple(order)} is not an order of {x.rank} axes")
    moved = views.transpose(replace(x.tensor, walk=None), order)
    return x if list(order) == sorted(order) else x.view(moved, Layout.UNKNOWN)


@numpy(GROUP, "transpose")
def transposed(at: IndexParser, a: Any, axes: Any = None) -> Array:
    x = at.as_array(a)
    return _permuted(x, range(x.rank)[::-1] if axes is None else at.axes(axes, x.rank))


@numpy(GROUP, methods="transpose")
def _transpose_method(at: IndexParser, a: Any, *axes: Any) -> Array:
    return transposed(at, a, _one_or_many(axes))


@numpy(GROUP, "swapaxes", "swapaxes")
def _swapped(at: IndexParser, a: Any, axis1: Any, axis2: Any) -> Array:
    x = at.as_array(a)
    (one,), (other,) = at.axes(axis1, x.rank), at.axes(axis2, x.rank)
    return _permuted(x, [{one: other, other: one}.get(n, n) for n in range(x.rank)])


@numpy(GROUP, "moveaxis")
def _moved(at: IndexParser, a: Any, source: Any, destination: Any) -> Array:
    x = at.as_array(a)
    old, new = at.axes(source, x.rank), at.axes(destination, x.rank)
    if len(old) != len(new):
        raise ArgumentError(f"there are {len(new)} places for {len(old)} axes")
    moved, rest = dict(zip(new, old, strict=True)), (n for n in range(x.rank) if n not in old)
    return _permuted(x, [moved[n] if n in moved else next(rest) for n in range(x.rank)])


@numpy(GROUP, "take", "take")
def _taken(at: IndexParser, a: Any, indices: Any, axis: Any = None) -> Any:
    x, places = ravel(at, a) if axis is None else at.as_array(a), at.as_array(indices)
    if not places.dtype.is_integer:
        raise TypingError("take needs integers")
    key = (*[_ALL] * at.axes(axis, x.rank)[0], places if places.rank else indices)
    return found.copy() if isinstance(found := at.indexed(x, key), Array) else found


@numpy(GROUP, "flip")
def _flipped(at: IndexParser, m: Any, axis: Any = None) -> Array:
    x = at.as_array(m)
    axes, back = at.axes(axis, x.rank), slice(None, None, number_of(-1))
    return at.viewed(x, [back if n in axes else _ALL for n in range(x.rank)])


@numpy(GROUP, "expand_dims")
def _expanded(at: IndexParser, a: Any, axis: Any) -> Array:
    x = at.as_array(a)
    rank = x.rank + (len(axis) if type(axis) is tuple else 1)
    return at.viewed(x, [NONE if n in at.axes(axis, rank) else _ALL for n in range(rank)])


@numpy(GROUP, "squeeze", "squeeze")
def _squeezed(at: IndexParser, a: Any, axis: Any = None) -> Array:
    x = at.as_array(a)
    gone = [n for n in at.axes(axis, x.rank) if at.is_one(x.shape[n])]
    if axis is not None and gone != at.axes(axis, x.rank):
        raise ArgumentError(f"only an axis of length 1 can be taken from {at.shown(x.shape)}")
    for length in (x.shape[n] for n in range(x.rank) if axis is None and n not in gone):
        if not at.always(Index.of(length) - 2) and not at.always(-Index.of(length)):
            raise TypingError("only a run can tell which lengths are 1; name the axis")
    return x.view(x.tensor[*(0 if n in gone else _ALL for n in range(x.rank))])


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in two shapes of one size."""
    rest = [list(range(len(old))), list(range(len(new)))]
    while rest[0] or rest[1]:
        run = [each[:1] for each in rest]
        while (gap := math.prod(old[n] for n in run[0]) - math.prod(new[n] for n in run[1])) != 0:
            run[gap > 0] = rest[gap > 0][: len(run[gap > 0]) + 1]
        yield run[0], run[1]
        rest = [each[len(taken) :] for each, taken in zip(rest, run, strict=True)]


def _matched(at: IndexParser, old: Shape, new: Sequence[Length]) -> tuple[Shape, Shape]:
    """Two shapes with the lengths fixed by which going between them multiplies or divides."""
    shapes = [list(old), list(new)]
    now = [[at.assumed.here(n) for n in shape] for shape in shapes]
    if views.is_affine_reshape(old, tuple(new)) and product(old) == product(new):
        return old, tuple(new)
    if None in now[0] or None in now[1]:
        raise TypingError("this reshape needs lengths that no loop changes, and fixed sizes")
    if 0 in now[0]:
        return tuple(tuple(plain(at.assumed.fixed(Index.of(n), "")) for n in x) for x in shapes)  # type: ignore[return-value]
    for shape, values in zip(shapes, now, strict=True):
        # A length of 1 may stand for a batch, and then stays open.
        first = int(now[0][:1] == now[1][:1])
        shape[first:] = [
            1 if n == 1 and at.is_one(x) else x
            for x, n in zip(shape[first:], values[first:], strict=True)
        ]
    kept = [[n for n, length in enumerate(shape) if length != 1] for shape in shapes]
    for run in _runs(*([x[n] or 0 for n in axes] for x, axes in zip(now, kept, strict=True))):
        sides = [[axes[n] for n in own] for axes, own in zip(kept, run, strict=True)]
        for shape, axes in zip(shapes, sides, strict=True):
            for axis in axes[1:]:
                shape[axis] = at.assumed.fixed(Index.of(shape[axis]), "this length").constant
        sizes = (product(shape[n] for n in axes) for shape, axes in zip(shapes, sides, strict=True))
        at.assumed.equate(*sizes)
    first_shape, second = ([plain(at.assumed.solved_in(Index.of(n))) for n in x] for x in shapes)
    return tuple(first_shape), tuple(second)


@numpy(GROUP, "reshape")
def _reshaped(at: IndexParser, a: Any, shape: Any) -> Array:
    x, items = at.as_array(a), shape if type(shape) is tuple else (shape,)
    new = [
        -1 if at.assumed.decided(holds(-at.position(n) - 1)) == holds(Index()) else at.length(n)
        for n in items
    ]
    problem = ArgumentError(f"the shape {at.shown(x.shape)} cannot become {at.shown(tuple(new))}")
    if -1 in new:
        known = product(n for n in new if n != -1)
        if (rest := quotient(x.tensor.size, known)) is None and at.assumed.here(known):
            rest = Index.of(x.tensor.size) // at.assumed.fixed(Index.of(known), "").constant
        if rest is None or new.count(-1) > 1:
            raise problem
        new[new.index(-1)] = plain(rest)
    if at.assumed.here(Index.of(product(new)) - x.tensor.size):
        raise problem
    old, matched = _matched(at, x.shape, new)
    if product(old) != product(matched):
        old, matched = (
            tuple(plain(at.assumed.fixed(Index.of(n), "")) for n in s) for s in (old, matched)
        )
    made = x.view(views.reshape(replace(with_shape(x, old).tensor, walk=None), matched))
    is_view = x.layout is Layout.DENSE or [n for n in old if n != 1] == [
        n for n in matched if n != 1
    ]
    return made if is_view or not x.owner else perhaps_a_copy(at, made)


def perhaps_a_copy(at: IndexParser, x: Array) -> Array:
    def refuse() -> None:
        raise TypingError(
            "of an array with gaps, or a transposed one, numpy may make a view or a copy here, "
            "which matters once either is written; add .copy() to it"
        )

    return at.doubted(x, [x.owner.buffer.name] if isinstance(x.owner, Memory) else [], refuse)


@numpy(GROUP, methods="reshape")
def _reshape_method(at: IndexParser, a: Any, *shape: Any) -> Array:
    return _reshaped(at, a, _one_or_many(shape))


@numpy(GROUP, "ravel", "ravel")
def ravel(at: IndexParser, a: Any) -> Array:
    x = at.as_array(a)
    return x if x.rank == 1 and x.layout is Layout.DENSE else _flat(at, x)


def _flat(at: IndexParser, x: Array) -> Array:
    if x.layout is Layout.DENSE or not x.owner:
        return _reshaped(at, x, number_of(-1))
    return perhaps_a_copy(at, x) if x.rank == 1 else _reshaped(at, x, number_of(-1))


@numpy(GROUP, methods="flatten")
def _flattened(at: IndexParser, a: Any) -> Array:
    return replace(_flat(at, at.as_array(a).copy()), layout=Layout.DENSE)


@numpy(GROUP, "diagonal", "diagonal")
def diagonal(at: IndexParser, a: Any) -> Array:
    x = at.as_array(a)
    if x.rank != 2:
        raise TypingError("only a matrix has a diagonal here")
    at.always(Index.of(x.shape[1]) - x.shape[0])
    length = extreme("min", x.shape[0], x.shape[1], at.assumed.guards)
    return x.view(Tensor((length,), x.dtype, lambda p: x.tensor.at([*p, *p])), Layout.ORDERED)


@numpy(GROUP, "diag")
def _diag(at: IndexParser, v: Any) -> Array:
    x = at.as_array(v)
    if x.rank != 1:
        return diagonal(at, x)
    return Array(
        tensors.where(band(x.shape * 2, 0, 0), x.tensor[:, None], tensors.full((), 0, x.dtype))
    )


def band(shape: Shape, first: Length | None, last: Length | None) -> Tensor:
    """Where a matrix is, from one diagonal to another."""

    def part(guard: Any) -> Tensor:
        return Tensor(shape, boolean, lambda p: holds(guard(p[-1] - p[-2])))

    above = part(lambda n: Index() if first is None else n - first)
    return above & part(lambda n: Index() if last is None else last - n)


def _triangle(at: IndexParser, m: Any, first: Length | None, last: Length | None) -> Array:
    x = at.as_array(m)
    if x.rank < 2:
        raise TypingError("a triangle is taken of a matrix")
    return computed(
        tensors.where(band(x.shape, first, last), x.tensor, tensors.full((), 0, x.dtype)), x
    )


@numpy(GROUP, "triu")
def _upper(at: IndexParser, m: Any, k: Any = None) -> Array:
    return _triangle(at, m, 0 if k is None else at.position(k), None)


@numpy(GROUP, "tril")
def _lower(at: IndexParser, m: Any, k: Any = None) -> Array:
    return _triangle(at, m, None, 0 if k is None else at.position(k))


def _arrays(at: IndexParser, given: Any) -> list[Array]:
    if type(given) is not tuple or not given:
        raise TypingError("this takes a tuple of arrays")
    return [*map(at.as_array, given)]


def _joined(at: IndexParser, arrays: Sequence[Array], axis: int) -> Array:
    parts = at.same_shape(arrays, axis)
    shape = [*parts[0].shape]
    shape[axis] = total(x.shape[axis] for x in parts)
    dtype, start = reduce(promote, (x.dtype for x in parts)), Index()
    whole = at.allocated(at.name_for(parts[0], "joined"), tuple(shape), dtype)
    for x in parts:
        at.write(whole.view(views.shifted(whole.tensor, axis, start, x.shape[axis])), x.tensor)
        start += x.shape[axis]
    return replace(whole, owner=None, layout=computed(whole.tensor, *parts).layout)


@numpy(GROUP, "concatenate")
def _concatenated(at: IndexParser, arrays: Any, axis: Any = number_of(0)) -> Array:  # noqa: B008
    parts = _arrays(at, arrays)
    parts = [ravel(at, x) for x in parts] if axis is None else parts
    return _joined(at, parts, at.axes(axis, parts[0].rank)[0])


@numpy(GROUP, "stack")
def _stacked(at: IndexParser, arrays: Any, axis: Any = number_of(0)) -> Array:  # noqa: B008
    return _concatenated(at, tuple(_expanded(at, x, axis) for x in _arrays(at, arrays)), axis)


def _at_least(rank: int, arrays: list[Array]) -> list[Array]:
    return [
        x.view(x.tensor[*[None] * (rank - x.rank), ...]) if x.rank < rank else x for x in arrays
    ]


@numpy(GROUP, "vstack")
def _below(at: IndexParser, tup: Any) -> Array:
    return _joined(at, _at_least(2, _arrays(at, tup)), 0)


@numpy(GROUP, "hstack")
def _beside(at: IndexParser, tup: Any) -> Array:
    parts = _at_least(1, _arrays(at, tup))
    return _joined(at, parts, min(parts[0].rank - 1, 1))


def cut(at: IndexParser, x: Array, axis: int, start: Any, stop: Any) -> Array:
    ends = (None if each is None else number_of(each) for each in (start, stop))
    return at.viewed(x, [slice(*ends) if n == axis else _ALL for n in range(x.rank)])


@numpy(GROUP, "roll")
def _rolled(at: IndexParser, a: Any, shift: Any, axis: Any = None) -> Array:
    x = at.as_array(a)
    if axis is None and x.rank > 1:
        return _reshaped(at, _rolled(at, ravel(at, x), shift), tuple(map(number_of, x.shape)))
    axes = at.axes(axis, x.rank)
    for along, by in zip(
        axes, shift if type(shift) is tuple else [shift] * len(axes), strict=False
    ):
        length, count = Index.of(x.shape[along]), at.position(by)
        if at.always(count) and at.always(length - count):
            count = length - count
        elif at.always(-count) and at.always(length + count):
            count = -count
        else:
            count = at.position(ufunc("remainder", at, number_of(-count), number_of(length)))
        parts = cut(at, x, along, count, None), cut(at, x, along, None, count)
        whole = at.allocated(at.name_for(x, "rolled"), x.shape, x.dtype)
        for part, start in zip(parts, (Index(), parts[0].shape[along]), strict=True):
            into = views.shifted(whole.tensor, along, start, part.shape[along])
            at.write(whole.view(into), part.tensor)
        x = replace(whole, owner=None, layout=x.copy().layout)
    return x


@numpy(GROUP, "diff")
def _differences(at: IndexParser, a: Any, *, axis: Any = number_of(-1)) -> Any:  # noqa: B008
    x = at.cheap(at.as_array(a))
    along, op = at.axes(axis, x.rank)[0], "not_equal" if x.dtype is boolean else "subtract"
    return ufunc(op, at, cut(at, x, along, 1, None), cut(at, x, along, None, -1))


@numpy(GROUP, "pad")
def _padded(
    at: IndexParser,
    array: Any,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = None,
) -> Array:
    x = at.as_array(array)
    if mode != "constant":
        raise TypingError('the only mode is "constant"; for another, assign to the border')
    widths = pad_width if type(pad_width) is tuple else (pad_width,)
    widths = widths if type(widths[0]) is tuple else (widths,)
    pads = [(at.length(each[0]), at.length(each[-1])) for each in widths] * (x.rank // len(widths))
    if len(pads) != x.rank:
        raise ArgumentError(f"there are {len(widths)} pairs of widths for {x.rank} axes")
    fill = at.as_array(at.scalar(constant_values or number_of(0))).tensor
    padded = views.padded(x.tensor, pads, tensors.cast(fill, x.dtype))
    return computed(replace(padded, buffer=None), x)
