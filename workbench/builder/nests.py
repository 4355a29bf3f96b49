"""Tensors as loop nests: one perfect nest for each stage, alone or inside other loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from workbench.builder.lengths import (
    Length,
    OpenLengthError,
    Shape,
    extent,
    is_below,
    is_open,
    plain,
    room,
)
from workbench.builder.tensors import Position, Tensor, Walk, binary, full
from workbench.errors import ArgumentError
from workbench.ir import scalars
from workbench.ir.dtypes import DType
from workbench.ir.expr import FALSE, TRUE, Buffer, Expr, Load, all_of, call, holds, split_condition
from workbench.ir.guards import NEVER, Guards, tidy
from workbench.ir.index import LONG, ZERO, Index, Var
from workbench.ir.plain import fold_init
from workbench.ir.program import Block, Statement
from workbench.ir.tree import FreshNames, nest

MAX_ELEMENTS = 1 << 56
MAX_RANK = 32
#: Which positions of a tensor a nest covers.
Part = Callable[[Position], Expr]


def _whole(_: Position) -> Expr:
    return TRUE


def size_problem(name: str, shape: Shape) -> str | None:
    fits = math.prod(max(n, 1) for n in shape if isinstance(n, int)) <= MAX_ELEMENTS
    fits = fits and len(shape) <= MAX_RANK
    return None if fits else f"{name} is too large: the limits are 2**56 elements and 32 axes"


class Conditions(NamedTuple):
    """What holds where a statement stands: affine guards, and what else was tested."""

    guards: Guards = ()
    rest: Expr = TRUE

    def also(self, condition: Expr) -> Conditions:
        guards, rest = split_condition(condition)
        return Conditions(tidy([*self.guards, *guards]), call("and", self.rest, rest))

    def store(self, loops: Sequence[Var], target: Load, value: Expr) -> list[Statement]:
        """The block of an assignment there, not yet named. There is none if it can never run."""
        if self.guards == NEVER or self.rest == FALSE:
            return []
        parts = tuple(loops), tuple(map(Index.of, loops)), target.buffer, target.indices, value
        return [Block("", *parts, domain=self.guards, condition=self.rest)]


ALWAYS = Conditions()


def per_iteration(
    buffer: Buffer, loops: Sequence[Var], facts: Guards | None = None
) -> tuple[Buffer, tuple[Index, ...]]:
    """A buffer with a leading axis for each loop, and the indices of those axes.

    `facts` tell where open loops end. Without them, `fitted` has to find that out later.
    """
    aligns = tuple((axis + len(loops), n, offset) for axis, n, offset in buffer.alignments)
    prefix = tuple(Index.of(each) - each.start for each in loops)
    lengths = (
        Index.of(each.extent if each.extent < LONG or facts is None else room(index + 1, facts))
        for each, index in zip(loops, prefix, strict=True)
    )
    return replace(buffer, alignments=aligns).resized([*lengths, *buffer.lengths]), prefix


def shaped(name: str, shape: Sequence[Length], dtype: DType) -> Buffer:
    """A buffer whose lengths are numbers or open sizes."""
    return Buffer(name, (), dtype).resized([Index.of(length) for length in shape])


def identity(combiner: str, dtype: DType) -> Tensor:
    """The value that a reduction starts from."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return full((), {"add": 0, "mul": 1, "max": low, "min": high}[combiner], dtype)


def divides(position: Iterable[Index]) -> bool:
    return any(not isinstance(atom, Var) for index in position for atom, _ in index.terms)


class NestBuilder:
    """Collects in `body` the statements for a place inside `loops`, `where` some conditions hold.

    A temporary is fresh in each iteration of those loops. New buffers and loops avoid the names in
    `taken`, and the buffers' are added to it.
    """

    #: Whether loops of one iteration, and temporaries' axes of size 1, are left out.
    is_compact = False

    def __init__(
        self, loops: Sequence[Var] = (), where: Conditions = ALWAYS, taken: set[str] | None = None
    ) -> None:
        self.loops, self.conditions, self.names = tuple(loops), where, FreshNames(taken)
        self.body: list[Statement] = []
        #: What the sizes have to meet, for the kernel's `requires`.
        self.requires: list[Expr] = []
        self.is_sampling = False

    def agreed(self, first: Length, second: Length) -> Length:
        """One length for two that must be equal. If the sizes decide that, calls will check it."""
        gap = Index.of(first) - second
        if gap.low > 0 or gap.high < 0 or gap.variables or not gap.is_affine:
            raise OpenLengthError(first, second)
        if gap.terms:
            self.requires.append(all_of([holds(gap), holds(-gap)]))
        return second if isinstance(second, int) else first

    def aligned(self, *tensors: Tensor) -> list[Tensor]:
        """Tensors that are to broadcast together, with each axis's open lengths `agreed`."""
        shapes = [list(x.shape) for x in tensors]
        for axis in range(-max(map(len, shapes)), 0):
            sharing = [shape for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
            if is_open(lengths := [shape[axis] for shape in sharing]):
                common = reduce(self.agreed, lengths)
                for shape in sharing:
                    shape[axis] = common
        return [
            x if x.shape == tuple(shape) else Tensor(tuple(shape), x.dtype, x.at, number=x.number)
            for x, shape in zip(tensors, shapes, strict=True)
        ]

    def buffer(self, name: str, shape: Shape, dtype: DType) -> Buffer:
        if problem := size_problem(name, shape):
            raise ArgumentError(problem)
        return shaped(
            self.names.take(name), [room(n, self.conditions.guards) for n in shape], dtype
        )

    def axis_names(self, shape: Shape) -> list[str]:
        """Names for loops over a shape. Those that will be left out come last."""
        order = sorted(range(len(shape)), key=lambda axis: self.is_compact and shape[axis] == 1)
        names = [*"ijlm", *(f"i{n}" for n in range(4, len(shape)))]
        return [names[order.index(axis)] for axis in range(len(shape))]

    def sample(self, x: Tensor) -> Expr:
        """A typical element, only to be looked at."""
        self.is_sampling = True
        extents = enumerate(map(extent, x.shape))
        found = x.at([Index.of(Var(f"#{n}", e)) if e > 1 else ZERO for n, e in extents])
        self.is_sampling = False
        return found

    def _open(
        self,
        outer: Sequence[Var],
        where: Conditions,
        lengths: Mapping[str, Length],
        at_least: int = 0,
    ) -> tuple[list[Var], list[Index], Conditions]:
        """New loops inside `outer`, the position that they stand for, and what holds in them."""
        names, loops = FreshNames({each.name for each in outer}), []
        for name, length in lengths.items():
            while (own := names.take(name)) in self.names.taken:
                pass
            loops.append(Var(own, extent(length)))
        kept = [x for x in loops if x.extent != 1 or not self.is_compact] or loops[:at_least]
        position = [Index.of(each) if each in kept else ZERO for each in loops]
        for index, length in zip(position, lengths.values(), strict=True):
            where = where.also(is_below(index, length)) if isinstance(length, Index) else where
        return kept, position, where

    def _store(
        self, loops: Sequence[Var], where: Conditions, into: Tensor, x: Tensor
    ) -> tuple[Statement, ...]:
        if not isinstance(target := into.at(()), Load):
            raise ArgumentError("Only a buffer, or a view of one, can be stored to.")
        value = scalars.convert(x.scalar(), into.dtype)
        return tuple(where.store([*self.loops, *loops], target, value))

    def temporary(
        self,
        name: str,
        shape: Sequence[Length],
        dtype: DType,
        names: Sequence[str] | None = None,
        every_axis: bool = False,
    ) -> Tensor:
        """A new buffer. With `every_axis`, even a compact builder's has its axes of size 1."""
        shape = tuple(map(plain, shape))
        kept = [n for n, size in enumerate(shape) if size != 1 or every_axis or not self.is_compact]
        own = self.buffer(name, tuple(shape[axis] for axis in kept), dtype)
        own, prefix = per_iteration(own, self.loops, self.conditions.guards)
        walk = Walk(names or self.axis_names(shape), shape)
        return Tensor(
            shape, dtype, lambda p: Load(own, (*prefix, *(p[n] for n in kept))), own, walk
        )

    def fill(
        self, into: Tensor, x: Tensor, names: Sequence[str] | None = None, where: Part = _whole
    ) -> None:
        """One nest that writes `x`, element by element, to a view `into` of the same shape."""
        if x.size:
            walk = x.walk or Walk(names or self.axis_names(x.shape), x.shape)
            lengths = dict(zip(walk.names, walk.extents, strict=True))
            loops, steps, inside = self._open(self.loops, self.conditions, lengths)
            position = walk.element(steps)
            inside = inside.also(where(position))
            if blocks := self._store(loops, inside, into[*position], x[*position]):
                self.body += nest(loops, blocks)

    def store(self, name: str, x: Tensor, names: Sequence[str] | None = None) -> Tensor:
        """`x` in a buffer: its own if it is one, else a new temporary."""
        if x.buffer:
            return x
        into = self.temporary(name, x.shape, x.dtype, names)
        self.fill(into, x, names)
        return into

    def cheap(self, name: str, x: Tensor, names: Sequence[str] | None = None) -> Tensor:
        """`x` in a form fit to read many times: as it is if that takes one plain load."""
        if not x.size or (isinstance(one := self.sample(x), Load) and not divides(one.indices)):
            return x
        return self.store(name, x, names)

    def reduce(
        self,
        name: str,
        combiner: str,
        dtype: DType,
        outer: Mapping[str, Length],
        inner: Mapping[str, Length],
        term: Callable[[Position, Position], Tensor],
        where: Part = _whole,
    ) -> Tensor:
        """A temporary over the loops `outer` that combines `term` over the loops `inner`.

        The combiner is "add", "mul", "max" or "min".
        """
        result = self.temporary(name, list(outer.values()), dtype, list(outer))
        loops, position, inside = self._open(self.loops, self.conditions, outer)
        total, inside = result[*position], inside.also(where(position))
        if result.size and (body := self._store(loops, inside, total, identity(combiner, dtype))):
            if all(inner.values()):
                more, rest, inside = self._open([*self.loops, *loops], inside, inner, at_least=1)
                update = binary(combiner, total, term(position, rest))
                if blocks := self._store([*loops, *more], inside, total, update):
                    body += nest(more, blocks)
                body = (folded,) if len(body) == 2 and (folded := fold_init(*body)) else body
            self.body += nest(loops, body)
        return result
