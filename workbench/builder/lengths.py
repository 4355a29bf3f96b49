"""Lengths of axes: numbers, or indices over open sizes and the loops around.

Two lengths are the same if their normal forms are, so products and extremes are made here, in one
form. `facts` are guards that are known to hold.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import TypeAlias

from workbench.errors import ArgumentError
from workbench.ir.expr import Call, Expr, all_of, call, holds, index_value, select
from workbench.ir.expr_text import index_text
from workbench.ir.guards import Guards, proves, tidy
from workbench.ir.index import MAX_SIZE, ZERO, Atom, Div, Index, Opaque, Size, combined
from workbench.ir.projection import upper_bounds
from workbench.ir.sizes import size_atoms, with_sizes

#: An `Index` here always has terms; `plain` sees to that.
Length: TypeAlias = int | Index
Shape: TypeAlias = tuple[Length, ...]
#: The factor of each product of atoms.
_Polynomial: TypeAlias = Counter[tuple[Atom, ...]]

#: What an open size counts as, where only the order of two amounts matters.
_ROUGH_SIZE = 100


class OpenLengthError(ArgumentError):
    """Two lengths that must be equal are so only at some sizes. A caller may go on with those."""

    def __init__(self, first: Length, second: Length) -> None:
        super().__init__(f"The lengths {shown(first)} and {shown(second)} must be equal.")
        self.lengths = first, second


class NotFixedError(ArgumentError):
    """An open length, where only a number will do."""


def plain(length: Length) -> Length:
    return length.constant if isinstance(length, Index) and not length.terms else length


def shown(length: Length) -> int | str:
    return index_text(length) if isinstance(length, Index) else length


def shape_text(shape: Iterable[Length]) -> str:
    return str(tuple(map(shown, shape))).replace("'", "")


def is_open(shape: Iterable[Length]) -> bool:
    return any(isinstance(length, Index) for length in shape)


def fixed(shape: Iterable[Length], what: str) -> tuple[int, ...]:
    """Lengths that have to be numbers."""
    lengths = tuple(map(plain, shape))
    if is_open(lengths):
        raise NotFixedError(f"{what} must be fixed, not {shape_text(lengths)}.")
    return tuple(length for length in lengths if not isinstance(length, Index))


def extent(length: Length) -> int:
    """That of a loop over the length."""
    return max(min(length.high, MAX_SIZE), 0) if isinstance(length, Index) else length


def rough(length: Length) -> int:
    """A number to compare costs by."""
    if not isinstance(length, Index):
        return length
    typical = {size.name: Index.of(_ROUGH_SIZE) for size in size_atoms(length)}
    return extent(with_sizes(length, typical))


def are_equal(first: Sequence[Length], second: Sequence[Length]) -> bool:
    """Whether two shapes are equal. Raises `OpenLengthError` if that depends on the sizes."""
    if len(first) != len(second):
        return False
    pairs = [(a, b, Index.of(a) - b) for a, b in zip(first, second, strict=True) if a != b]
    if any(gap.low > 0 or gap.high < 0 for _, _, gap in pairs):
        return False
    for a, b, gap in pairs:
        if gap.terms:
            raise OpenLengthError(a, b)
    return True


def total(lengths: Iterable[Length]) -> Length:
    return plain(Index.sum((Index.of(length), 1) for length in lengths))


def _polynomial(lengths: Iterable[Length]) -> _Polynomial:
    """The product of some lengths, multiplied out."""
    result: _Polynomial = Counter({(): 1})
    for length in map(Index.of, lengths):
        terms: list[tuple[tuple[Atom, ...], int]] = [((), length.constant)]
        for atom, factor in length.terms:
            is_product = isinstance(atom, Size) and atom.name == "mul" and atom.parts
            inner = (
                _polynomial(atom.parts) if isinstance(atom, Size) and is_product else {(atom,): 1}
            )
            terms += [(atoms, scale * factor) for atoms, scale in inner.items()]
        before, result = result, Counter()
        for atoms, scale in before.items():
            for more, factor in terms:
                result[tuple(sorted((*atoms, *more), key=lambda x: x.key))] += scale * factor
    return Counter({atoms: factor for atoms, factor in result.items() if factor})


def _monomial(atoms: Iterable[Atom]) -> Index:
    return reduce(partial(apply, "mul"), map(Index.of, atoms), Index.of(1))


def apply(op: str, first: Length, second: Length) -> Index:
    """An operator on integers. What the normal form cannot hold becomes an opaque atom."""
    return call(op, index_value(Index.of(first)), index_value(Index.of(second))).as_index()


def product(lengths: Iterable[Length]) -> Length:
    given = list(lengths)
    if not is_open(given):
        return math.prod(given)
    return plain(Index.sum((_monomial(atoms), c) for atoms, c in _polynomial(given).items()))


def quotient(whole: Length, part: Length) -> Length | None:
    """The length that makes `whole` when multiplied by `part`, if there is one at every size."""

    def leading(length: Length) -> tuple[tuple[Atom, ...], int]:
        terms = _polynomial([length]).items()
        return max(terms, key=lambda term: (len(term[0]), [atom.key for atom in term[0]]))

    found: Length = 0
    while part and whole:
        (atoms, factor), (others, divisor) = leading(whole), leading(part)
        if factor % divisor or Counter(others) - Counter(atoms):
            return None
        term = _monomial((Counter(atoms) - Counter(others)).elements()) * (factor // divisor)
        found, whole = plain(term + found), plain(product([whole]) - product([term, part]))
    return found if part else None


def extreme(op: str, first: Length, second: Length, facts: Guards = ()) -> Length:
    """The "min" or "max" of two lengths."""
    gap = Index.of(second) - first
    if proves(facts, gap) or proves(facts, -gap):
        return plain(first if proves(facts, gap) == (op == "min") else second)
    return plain(apply(op, first, second))


def choices(atom: Atom, op: str) -> Sequence[Index]:
    """The operands of an atom that is their "min" or "max", as `op` asks. Else nothing."""
    if isinstance(atom, Size) and atom.name == op:
        return atom.parts
    if isinstance(atom, Opaque) and isinstance(atom.expr, Call) and atom.expr.op == op:
        return [each.as_index() for each in atom.expr.args]
    return ()


def unclamped(length: Length) -> Index:
    """The same length, except that it may be negative where the axis is empty."""
    index = Index.of(length)
    if len(index.terms) == 1 and index == Index.of(atom := index.terms[0][0]):
        if ZERO in (parts := choices(atom, "max")):
            return parts[parts.index(ZERO) - 1]
    return index


def _expanded(guard: Index) -> Iterator[Index]:
    """Guards that together say the same, and that proofs can use: `i < min(a, b)` is two."""
    for atom, factor in guard.terms:
        rest = guard - Index.of(atom) * factor
        if parts := choices(atom, "min" if factor > 0 else "max"):
            yield from (each for part in parts for each in _expanded(rest + part * factor))
            return
        if isinstance(atom, Div) and factor == 1 and atom.variables and guard.is_affine:
            yield from _expanded(rest * atom.divisor + atom.inner)
            return
    yield guard


def is_below(index: Index, length: Length) -> Expr:
    """`index < length`, for an index that is not negative."""
    parts = _expanded(unclamped(length) - 1 - index)
    # The form that says to later passes where a loop ends that no guard does.
    return all_of(
        holds(x) if x.is_affine else call("lt", index_value(index), index_value(x + index + 1))
        for x in parts
    )


def room(length: Length, facts: Guards) -> Length:
    """The most that a length can be in one call. That is how long a buffer for it is."""
    index = unclamped(length)
    if index.is_affine and not index.variables:
        return plain(length)
    for atom in index.opaque_atoms():
        facts += tuple(part - Index.of(atom) for part in choices(atom, "min"))
        facts += tuple(Index.of(atom) - part for part in choices(atom, "max"))
    bounds = upper_bounds(index, tidy(facts)) or (Index.of(extent(index)),)
    return extreme("max", reduce(partial(combined, "min"), bounds), 0)


def selection(part: slice, length: Length, facts: Guards = ()) -> tuple[Index, int, Length]:
    """The first position, the step and the length of a slice, by Python's rules."""
    (step,) = fixed([1 if part.step is None else part.step], "The step of a slice")
    if not step:
        raise ArgumentError("The step of a slice cannot be 0.")
    if not is_open([length, part.start, part.stop]):
        chosen = range(extent(length))[part.start : part.stop : step]
        return Index.of(chosen.start), step, len(chosen)
    end = unclamped(length)
    # Past the other end the slice is empty, so each bound needs holding in on one side only.
    limits = [("max", ZERO), ("min", end)] if step > 0 else [("min", end - 1), ("max", ZERO - 1)]

    def bound(given: Length | None, op: str, limit: Index) -> Index:
        if given is None:
            return limit
        place = Index.of(given)
        if proves(facts, -place - 1):
            place += end
        elif not proves(facts, place):
            place = select(holds(place), index_value(place), index_value(place + end)).as_index()
        return Index.of(extreme(op, place, limit, facts))

    start, stop = bound(part.start, *limits[0]), bound(part.stop, *limits[1])
    return start, step, extreme("max", steps_between(start, stop, step), 0, facts)


def steps_between(start: Index, stop: Index, step: int) -> Index:
    """The length of a range, or 0 or less if it is empty. `n // 2` comes out as just that."""
    return ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
