"""Guards: affine conditions, each held as an index that must not be negative."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import gcd

from workbench.ir.index import MAX_SIZE, Div, Index, Var

Guards = tuple[Index, ...]
NEVER: Guards = (Index.of(-1),)
#: So large a bound stems from the greatest length of an open size, which is itself a nearer one.
_VAST = MAX_SIZE >> 8


def reduced(guard: Index) -> Index:
    """The same condition with no common factor."""
    common = gcd(*(factor for _, factor in guard.terms))
    guard = guard // common if common > 1 else guard
    if len(guard.terms) == 1 and isinstance(atom := guard.terms[0][0], Div):
        # A bound on a quotient is a bound on what was divided.
        if guard.terms[0][1] > 0:
            return reduced(atom.inner + guard.constant * atom.divisor)
        return reduced((guard.constant + 1) * atom.divisor - 1 - atom.inner)
    return guard


def tidy(guards: Iterable[Index]) -> Guards:
    """A conjunction in canonical form: sorted, without what is trivial or repeated."""
    tightest: dict[object, Index] = {}
    for guard in guards:
        if guard.low >= 0:
            continue
        if guard.high < 0:
            return NEVER
        guard = reduced(guard)
        known = tightest.get(guard.terms)
        if known is None or guard.constant < known.constant:
            tightest[guard.terms] = guard
    kept = list(tightest.values())
    if any(guard.constant >= _VAST for guard in kept):
        real = [guard for guard in kept if guard.constant < _VAST]
        kept = [x for x in kept if x.constant < _VAST or all((x - y).low < 0 for y in real)]
    return tuple(sorted(kept, key=repr))


def essential(guards: Guards) -> Guards:
    """A conjunction without the guards that the others are shown to imply."""
    kept = guards
    for guard in guards if len(guards) > 1 else ():
        others = tuple(each for each in kept if each != guard)
        kept = others if proves(others, guard) else kept
    return kept


def within(index: Index, variable: Var) -> list[Index]:
    """The guards that keep `index` in the range of `variable`."""
    return [index - variable.low, variable.high - index]


def equal(first: Index, second: Index | int) -> list[Index]:
    return [first - second, -first + second]


def least(index: Index, facts: Sequence[Index] = ()) -> int:
    """A lower bound of `index` wherever the guards `facts` hold."""
    return _least(index, tuple(facts), 2) if facts and index.terms else index.low


def greatest(index: Index, facts: Sequence[Index] = ()) -> int:
    """An upper bound of `index` wherever the guards `facts` hold."""
    return -least(-index, facts) if facts else index.high


def proves(facts: Sequence[Index], guard: Index) -> bool:
    """Whether `guard` surely holds where `facts` do. False may only mean "not shown"."""
    return guard.low >= 0 or least(guard, facts) >= 0


@lru_cache(maxsize=1 << 14)
def _least(index: Index, facts: Guards, depth: int) -> int:
    best = index.low
    if depth == 0 or not index.terms:
        return best
    factors = dict(index.terms)
    for position, fact in enumerate(facts):
        # Subtracting a multiple of something that is not negative can only lower the index.
        for atom, factor in fact.terms:
            scale = factors.get(atom, 0) // factor if factors.get(atom, 0) * factor > 0 else 0
            if scale:
                others = facts[:position] + facts[position + 1 :]
                best = max(best, _least(index - fact * scale, others, depth - 1))
                break
    # Facts about what is divided narrow the range of a quotient.
    narrowed = index.low
    for atom, factor in index.terms:
        if isinstance(atom, Div) and factor > 0:
            narrowed += (_least(atom.inner, facts, depth) // atom.divisor - atom.low) * factor
        elif isinstance(atom, Div):
            narrowed += (-_least(-atom.inner, facts, depth) // atom.divisor - atom.high) * factor
    return max(best, narrowed)
