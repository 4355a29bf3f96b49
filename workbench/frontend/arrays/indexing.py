"""Subscripts: views, integer arrays and masks, by numpy's rules."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from workbench.builder.lengths import Length, apply, plain, room, selection, unclamped
from workbench.builder.tensors import Position, Tensor
from workbench.errors import ArgumentError, BoundsError
from workbench.frontend.arrays.assumptions import is_of_sizes
from workbench.frontend.arrays.shapes import ShapeParser, number_of, with_shape
from workbench.frontend.arrays.storage import reads_memory
from workbench.frontend.arrays.values import Array, Layout, Memory, Selection, computed
from workbench.frontend.captures import NONE
from workbench.ir.dtypes import boolean
from workbench.ir.expr import Expr, call, const, holds, index_value, loads, select
from workbench.ir.index import Index
from workbench.ir.scalars import TypingError

_ALL = slice(None)


def _is_mask(part: Any) -> bool:
    return isinstance(part, Array) and part.dtype is boolean


def _is_gather(part: Any) -> bool:
    return isinstance(part, Array) and part.rank > 0


class IndexParser(ShapeParser):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: The locals that hold some indices, and since when. They serve in this pass of one loop.
        self._steady: dict[tuple[Any, ...], tuple[Index, int]] = {}
        self._steady_scope: object = None

    def subscripts(self, x: Array, key: Any) -> list[Any]:
        """One part for each axis and each None, with no `...`."""
        parts = [self.as_array(p) if type(p) is tuple else p for p in key]
        used = sum(p.rank if _is_mask(p) else p is not NONE and p is not ... for p in parts)
        gaps = [n for n, part in enumerate(parts) if part is ...]
        if used > x.rank or len(gaps) > 1:
            raise BoundsError(f"too many indices for an array of {x.rank} axes")
        gap = gaps[0] if gaps else len(parts)
        parts[gap : gap + 1] = [_ALL] * (x.rank - used)
        return parts

    def indexed(self, x: Array, key: tuple[Any, ...]) -> Any:
        """`x[key]`, as it is read."""
        found = self.place_of(x, key)
        if isinstance(found, Selection):
            if not found.axes:
                raise TypingError(
                    "the shape of this depends on the data; keep the whole shape with np.where"
                )
            return replace(found, values=found.values.copy())
        if any(_is_gather(each) or type(each) is tuple for each in key):
            return found.copy()
        return found if found.rank or any(each is ... for each in key) else found.tensor.scalar()

    def place_of(self, x: Array, key: tuple[Any, ...]) -> Array | Selection:
        """The elements that a subscript names."""
        parts = self.subscripts(x, key)
        masks = [n for n, part in enumerate(parts) if _is_mask(part)]
        if not masks:
            return (self.gathered if any(map(_is_gather, parts)) else self.viewed)(x, parts)
        if sum(map(_is_gather, parts)) > 1:
            raise TypingError("a mask cannot share a subscript with another array; use np.where")
        mask, before = parts[masks[0]], parts[: masks[0]]
        view = self.viewed(x, [*before, *[_ALL] * mask.rank, *parts[masks[0] + 1 :]])
        first = sum(part is NONE or isinstance(part, slice) for part in before)
        shape: list[Any] = list(view.shape)
        for axis, length in enumerate(mask.shape, first):
            if (common := self.agreed(shape[axis], length)) is None:
                shapes = f"{self.shown(mask.shape)} does not fit {self.shown(x.shape)}"
                raise BoundsError(f"a mask of shape {shapes}")
            shape[axis] = common
        own = slice(first, first + mask.rank)
        spread = Tensor(tuple(shape), boolean, lambda position: mask.tensor.at(position[own]))
        return Selection(with_shape(view, shape), computed(spread, mask), 0 if first else mask.rank)

    def viewed(self, x: Array, parts: list[Any]) -> Array:
        """What integers, slices and None give."""
        shape: list[Length] = []
        moves: list[tuple[Index, int, int]] = []
        is_element = all(part is not NONE and not isinstance(part, slice) for part in parts)
        is_dense = True
        for part in parts:
            if part is NONE:
                shape.append(1)
                continue
            length, is_first = x.shape[len(moves)], all(each == 1 for each in shape)
            if isinstance(part, slice):
                start, step, count = self.sliced(part, length)
                is_dense &= step == 1 and (is_first or count == length)
                moves.append((start, step, len(shape)))
                shape.append(count)
            else:
                index = self.element_at(self.position(part), length, x)
                is_dense &= is_first
                moves.append((index if is_element else self.steady_index(index), 0, 0))

        def at(position: Position) -> Expr:
            return x.tensor.at([start + (step and position[n] * step) for start, step, n in moves])

        if tuple(shape) == x.shape and all(part == _ALL for part in parts):
            return x
        return x.view(
            Tensor(tuple(shape), x.dtype, at), Layout.DENSE if is_dense else Layout.ORDERED
        )

    def steady_index(self, index: Index, name: str = "place") -> Index:
        if not reads_memory(index_value(index)):
            return index
        # Two slices by the same bounds are then seen to be as long as each other.
        key, names = (index, self.conditions, *self.loops), loads(index_value(index))
        known = self._steady.get(key) if self._steady_scope is self.loops else None
        if known is None or self.times_written(known[1], (x.buffer.name for x in names)):
            kept = self.keep(name, self.place, number_of(index), self.before).expr.as_index()
            self._steady = self._steady if self._steady_scope is self.loops else {}
            known = self._steady[key] = kept, self.clock
            self._steady_scope = self.loops
        return known[0]

    def element_at(self, index: Index, length: Length, x: Array) -> Index:
        """An index that may count from the end, as one that does not, and that is checked."""
        value, size = self.assumed.here(index), self.assumed.here(length)
        if value is not None and size is not None and not -size <= value < size:
            if not self.loops and self.conditions.rest == const(True, boolean):
                raise BoundsError(f"there is no element {value} on an axis of length {size}")
        end = unclamped(length)
        if not self.always(index):
            if self.always(-index - 1):
                index += end
            else:
                wrapped = select(holds(index), index_value(index), index_value(index + end))
                index = wrapped.as_index()
        if self.always(index) and self.always(end - 1 - index):
            return index
        if x.tensor.buffer and not index.is_affine and is_of_sizes(index_value(end)):
            return index  # Lowering checks it against the buffer, whose name the error then has.
        limit = Index.of(room(length, self.facts))
        inside = index_value(index)
        if limit != Index.of(length):
            inside = select(holds(end - 1 - index), inside, index_value(limit))
        return call("checked", inside, index_value(limit)).as_index()

    def sliced(self, part: slice, length: Length) -> tuple[Index, int, Length]:
        """The first position, the step and the length of a slice."""
        if part == _ALL:
            return Index(), 1, length
        step = 1 if part.step is None else self.whole(part.step, "the step of a slice")
        end, facts, ends = unclamped(length), list(self.facts), list[Index | None]()

        def knows(guard: Index) -> bool:
            is_true = self.always(guard)
            facts.extend([guard] if is_true else [-guard - 1] if self.always(-guard - 1) else [])
            return is_true

        # `selection` has to hold a bound in on one side: that on which the slice is not empty.
        for given, is_upper in zip((part.start, part.stop), (step < 0, step > 0), strict=True):
            index = None if given is None else self.affine(self.position(given), "this bound")
            ends.append(index)
            if index is not None:
                place = index if knows(index) else index + end
                knows(end - (step < 0) - place if is_upper else place + (step < 0))
        start, _, count = selection(slice(ends[0], ends[1], step), length, tuple(facts))
        count = plain(unclamped(count)) if self.always(unclamped(count)) else count
        if is_of_sizes(index_value(Index.of(count))) and self.always(-unclamped(count)):
            count = 0
        if loads(index_value(Index.of(count))):
            kept = self.steady_index(Index.of(count), "length")
            count = apply("min", kept, room(length, self.facts))
        if loads(index_value(start)):
            # Unless the slice is empty this changes nothing, but it shows that no sum overflows.
            kept = self.steady_index(start, "start")
            start = apply("min", apply("max", kept, 0), room(length, self.facts))
        return start, step, count

    def gathered(self, x: Array, parts: list[Any]) -> Array:
        """What a subscript with integer arrays names. A store to it scatters."""
        is_advanced = [part is not NONE and not isinstance(part, slice) for part in parts]
        pairs = list(zip(parts, is_advanced, strict=True))
        view = self.viewed(x, [_ALL if advanced else part for part, advanced in pairs])
        axes = [axis for axis, advanced in enumerate(is_advanced) if advanced]
        given = [self.as_array(parts[axis]) for axis in axes]
        if not all(each.dtype.is_integer for each in given):
            raise TypingError("an array in a subscript must hold integers or booleans")
        if isinstance(memory := x.owner, Memory):
            # A store through them must not change them.
            uses = [memory.buffer in [y.buffer for y in loads(self.sample(i))] for i in given]
            given = [
                self.stored(i, "indices") if it else i for i, it in zip(given, uses, strict=True)
            ]
        try:
            indices = self.broadcast(given)
        except ArgumentError as error:
            raise BoundsError(str(error)) from None
        rest = [axis for axis in range(view.rank) if axis not in axes]
        # Their axes stand where they do if they stand together, and otherwise first.
        first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        own = slice(first, first + indices[0].rank)
        shape = [view.shape[axis] for axis in rest]
        shape[first:first] = indices[0].shape
        checker = x if view.shape == x.shape else view

        def at(position: Position) -> Expr:
            others = [*position[: own.start], *position[own.stop :]]
            chosen = dict(zip(rest, others, strict=True))
            for axis, index in zip(axes, indices, strict=True):
                found = index.tensor.at(position[own]).as_index()
                chosen[axis] = self.element_at(found, view.shape[axis], checker)
            return view.tensor.at([chosen[axis] for axis in range(view.rank)])

        return replace(x, tensor=Tensor(tuple(shape), x.dtype, at), layout=Layout.UNKNOWN)
