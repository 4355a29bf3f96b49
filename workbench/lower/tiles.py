"""What the stores under a loop ask of the loops outside: the summary that `specialise` acts on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from workbench.ir.expr import Holds, walk
from workbench.ir.guards import Guards
from workbench.ir.index import Index, Var
from workbench.ir.program import LoopKind
from workbench.lower.nodes import For, Instruction, Store


class Edge(NamedTuple):
    """A condition over a tile: all of it is inside if `whole >= 0`, none if `whole + depth < 0`."""

    whole: Index
    depth: int


class Summary(NamedTuple):
    #: Guards without which nothing happens. None if no store is there.
    needs: Guards | None
    edges: tuple[Edge, ...]
    #: How many stores it comes to once it is unrolled.
    size: int


def _without(index: Index, variable: Var) -> tuple[Index, int, int]:
    """The part of an index free of a variable, and the bounds of the other part."""
    own, rest = index.partition(lambda atom: variable in atom.variables)
    return rest, own.low, own.high


def merged(edges: Iterable[Edge]) -> tuple[Edge, ...]:
    """One edge for each sum of terms, wide enough for all."""
    spans: dict[object, tuple[Index, int]] = {}
    for whole, depth in edges:
        if whole.low < 0 and whole.terms:
            known, top = spans.get(whole.terms, (whole, whole.constant + depth))
            lowest = min(known, whole, key=lambda index: index.constant)
            spans[whole.terms] = lowest, max(top, whole.constant + depth)
    return tuple(Edge(whole, top - whole.constant) for whole, top in spans.values())


def _common(first: Guards | None, second: Guards | None) -> Guards | None:
    if first is None or second is None:
        return second if first is None else first
    others = {guard.terms: guard for guard in second}
    return tuple(
        max(guard, others[guard.terms], key=lambda index: index.constant)
        for guard in first
        if guard.terms in others
    )


class Summaries:
    def __init__(self) -> None:
        self._inside: dict[int, tuple[For, Summary]] = {}

    def inside(self, loop: For) -> Summary:
        """The summary of a loop's body, for one iteration."""
        if id(loop) not in self._inside:
            self._inside[id(loop)] = loop, self.of_body(loop.body)
        return self._inside[id(loop)][1]

    def of_body(self, body: Sequence[Instruction]) -> Summary:
        parts = [self.of(each) for each in body]
        needs = None
        for part in parts:
            needs = _common(needs, part.needs)
        edges = merged(edge for part in parts for edge in part.edges)
        return Summary(needs, edges, sum(part.size for part in parts))

    def of(self, instruction: Instruction) -> Summary:
        if isinstance(instruction, Store):
            parts = (*walk(instruction.value), *walk(instruction.condition))
            chosen = [Edge(part.guard, 1) for part in parts if isinstance(part, Holds)]
            edges = (*(Edge(guard, 0) for guard in instruction.guards), *chosen)
            return Summary(instruction.guards, edges, 1)
        if not isinstance(instruction, For):
            return Summary(None, (), 1)
        needs, edges, size = self.inside(instruction)
        variable = instruction.var
        if needs is not None:
            relaxed = (_without(guard, variable) for guard in needs)
            needs = tuple(rest + high for rest, _, high in relaxed if rest.low + high < 0)
        if instruction.kind in (LoopKind.UNROLLED, LoopKind.VECTORIZED) or variable.extent == 1:
            folded = ((_without(whole, variable), depth) for whole, depth in edges)
            edges = merged(
                Edge(rest + low, depth + high - low) for (rest, low, high), depth in folded
            )
        else:
            edges = tuple(edge for edge in edges if variable not in edge.whole.variables)
        copies = variable.extent if instruction.kind is LoopKind.UNROLLED else 1
        return Summary(needs, edges, size * copies)
