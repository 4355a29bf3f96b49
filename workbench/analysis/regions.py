"""The part of a buffer that accesses touch while some outer loops stand still.

`bounding_box` rounds up. `covers` and `reaching` round down: they prove that elements are written.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from workbench.analysis.accesses import Access
from workbench.ir.expr import TRUE
from workbench.ir.guards import Guards, equal, greatest, least, proves, tidy, within
from workbench.ir.index import ZERO, Div, Index, Var
from workbench.ir.solve import invert


class Span(NamedTuple):
    """`extent` consecutive positions, from `start`, which depends on the outer loops only."""

    start: Index
    extent: int


def _reach(index: Index, outer: Collection[Var], facts: Guards) -> tuple[Index, int, int]:
    """A base over the outer loops, and the bounds of the index's distance from it."""
    base, rest = index.partition(
        lambda atom: all(v in outer for v in atom.variables) and Index.of(atom).is_affine
    )
    slack = 0
    for atom, factor in rest.terms:
        if isinstance(atom, Div) and factor > 0 and any(v in outer for v in atom.variables):
            # A tile of a fused loop starts in one row and ends a few rows on.
            start, low, high = _reach(atom.inner, outer, facts)
            rows = -((low - high) // atom.divisor)
            if start.terms and rows < atom.high - atom.low:
                base += (start + low) // atom.divisor * factor
                rest -= Index.of(atom) * factor
                slack += rows * factor
    return base, least(rest, facts), greatest(rest, facts) + slack


def bounding_box(accesses: Sequence[Access], outer: Collection[Var]) -> tuple[Span, ...]:
    """A box around all that `accesses`, of one buffer, may touch. It may overhang the buffer."""
    box = []
    for axis, size in enumerate(accesses[0].buffer.shape):
        reaches = [_reach(each.indices[axis], outer, each.guards) for each in accesses]
        if len({base for base, _, _ in reaches}) > 1:
            reaches = [_reach(each.indices[axis], (), each.guards) for each in accesses]
        base = reaches[0][0]
        low, high = min(each[1] for each in reaches), max(each[2] for each in reaches)
        if not base.terms or high - low + 1 >= size:
            low, high = (0, size - 1) if base.terms else (max(low, 0), min(high, size - 1))
            base = ZERO
        box.append(Span(base + low, max(high - low + 1, 1)))
    return tuple(box)


def reaching(write: Access, inner: Collection[Var], element: Sequence[Index]) -> Guards | None:
    """Guards under which `write` surely touches `element` while the loops `inner` run."""
    if write.condition != TRUE or not write.is_certain:
        return None
    used = frozenset().union(*(index.variables for index in write.indices))
    unknowns = [v for v in inner if v in used]
    point = invert(write.indices, element, unknowns, write.guards)
    if len(point) < len(unknowns):
        # Of the iterations that share a quotient, as in a loop fused with a reduction, the first.
        terms = [atom for index in write.indices for atom, _ in index.terms]
        firsts = [
            atom.inner % atom.divisor
            for atom in terms
            if isinstance(atom, Div) and any(v not in point and v in inner for v in atom.variables)
        ]
        if firsts:
            wanted = [*element, *[ZERO] * len(firsts)]
            point = invert([*write.indices, *firsts], wanted, unknowns, write.guards)
    guards = [guard for variable, value in point.items() for guard in within(value, variable)]
    # Any point will do for a loop that the element does not decide.
    point |= {v: Index.of(v.start) for v in inner if v not in point}
    for index, position in zip(write.indices, element, strict=True):
        guards += equal(index.substitute(point), position)
    return tidy([*guards, *(guard.substitute(point) for guard in write.guards)])


@lru_cache(maxsize=1 << 12)
def covers(write: Access, inner: tuple[Var, ...], read: Access) -> bool:
    """Whether `write`, over the loops `inner`, surely touches whatever `read` touches.

    The other variables of `write` are loops around both, and have one value for both.
    """
    element = list(read.indices)
    facts = list(read.guards)
    for axis, (index, size) in enumerate(zip(read.indices, read.buffer.shape, strict=True)):
        anywhere = Var(f"#{axis}", size)
        if index.is_affine:
            facts += within(index, anywhere)  # A read outside its buffer never happens.
        else:
            element[axis] = Index.of(anywhere)
    needed = reaching(write, inner, element)
    known = tidy(facts)
    return needed is not None and all(proves(known, guard) for guard in needed)
