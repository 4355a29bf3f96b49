"""The open sizes of a model, and what its operators ask of them.

A file names the dimensions of its inputs, but not how they are related. Where an operator needs two
lengths to be equal, the domain is narrowed to the sizes at which they are, and calls check that.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from workbench.builder.lengths import Length, Shape, choices, plain
from workbench.ir.guards import Guards, proves
from workbench.ir.index import ZERO, Atom, Div, Index, Mod, Size
from workbench.ir.sizes import size_atoms, with_sizes
from workbench.ir.tree import FreshNames

#: A size may be asked to be a multiple of a number up to this.
_LARGEST_UNIT = 1 << 12
#: What schedules are chosen for: a batch alone, a batch of sequences or images, and their lengths.
_LONE_BATCH, _BATCH, _SEQUENCE, _SIDE = 96, 1, 192, 224


def _plain_sizes(length: Length | Atom) -> list[Size]:
    return [size for size in size_atoms(Index.of(length)) if not size.parts]


def _closing_facts(gap: Index, facts: Guards) -> Iterator[Guards]:
    """The facts, with one more for each least or greatest of two, such that the gap is 0."""
    if gap == ZERO:
        yield facts
    extremes = ((x, c, op) for x, c in gap.terms for op in ("min", "max") if choices(x, op))
    for atom, factor, op in islice(extremes, 1):
        first, second = choices(atom, op)
        for chosen, other in ((first, second), (second, first)):
            rest = gap + (chosen - Index.of(atom)) * factor
            fact = other - chosen if op == "min" else chosen - other
            for found in _closing_facts(rest, facts):
                yield found if proves(found, fact) else (*found, fact)


@dataclass(frozen=True)
class Domain:
    #: The shape of each input.
    shapes: Mapping[str, Shape]
    #: Each is not negative, as in `512 - tokens`.
    facts: Guards = ()
    #: Typical values that the place of an axis does not tell.
    usual: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        lengths = (length for shape in self.shapes.values() for length in shape)
        return tuple(dict.fromkeys(size for each in lengths for size in _plain_sizes(each)))

    @cached_property
    def typical(self) -> dict[str, int]:
        """A usual value of each size, by the place of its first axis."""
        found: dict[str, int] = {}
        for shape in self.shapes.values():
            sides = sum(isinstance(length, Index) for length in shape[1:]) > 1
            for axis, length in enumerate(map(Index.of, shape)):
                usual = (_SIDE if sides else _SEQUENCE) if axis else _BATCH
                usual = _LONE_BATCH if len(self.sizes) == 1 and not axis else usual
                for size, factor in length.terms:
                    if isinstance(size, Size) and not size.parts:
                        found.setdefault(size.name, max(usual // abs(factor), 1))
        found |= self.usual
        for fact in self.facts * 2:
            # The sizes that count against a fact shrink, and else the others grow, until it holds.
            for _ in range(32):
                if fact.evaluate({Size(name): n for name, n in found.items()}) >= 0:
                    break
                factors = {x.name: c for atom, c in fact.terms for x in _plain_sizes(atom)}
                shrinking = {x: found[x] // 2 for x, c in factors.items() if c < 0 and found[x] > 1}
                found |= shrinking or {x: found[x] * 2 for x, c in factors.items() if c > 0}
        return found

    def _with(self, size: Size, value: Index) -> Domain:
        def changed(length: Length) -> Index:
            return with_sizes(Index.of(length), {size.name: value})

        shapes = {name: tuple(plain(changed(n)) for n in x) for name, x in self.shapes.items()}
        facts = (*map(changed, self.facts), value)
        return Domain(shapes, tuple(dict.fromkeys(x for x in facts if x.low < 0)))

    def _narrowings(self, gap: Index) -> Iterator[Domain]:
        # A slice that was cut to its axis: take it that it was not.
        for facts in _closing_facts(gap, self.facts):
            if facts != self.facts:
                yield replace(self, facts=facts)
        # Two names for one length. The one that the file gives first stays.
        for size in reversed(self.sizes):
            factor = dict(gap.terms).get(size, 0)
            rest = gap - Index.of(size) * factor
            is_linear = all(isinstance(x, Size) and not x.parts for x, _ in rest.terms)
            if factor and is_linear and not (rest % abs(factor)).high:
                yield self._with(size, (-rest if factor > 0 else rest) // abs(factor))
        # A length that was halved and doubled again: take it to be even.
        for atom, _ in gap.terms:
            if isinstance(atom, Div | Mod):
                for size in _plain_sizes(atom):
                    name = FreshNames({x.name for x in self.sizes}).take(
                        f"{size.name}_over_{atom.divisor}"
                    )
                    yield self._with(size, Index.of(Size(name)) * atom.divisor)

    def narrowed(self, first: Length, second: Length) -> Domain | None:
        """A part of the domain in which two lengths are equal, or are a step nearer to that."""
        for found in self._narrowings(Index.of(first) - second):
            lengths = (Index.of(length) for shape in found.shapes.values() for length in shape)
            is_sane = all(abs(c) <= _LARGEST_UNIT for each in lengths for _, c in each.terms)
            if is_sane and all(fact.high >= 0 for fact in found.facts):
                return found
        return None
