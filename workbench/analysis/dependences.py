"""Dependences between iterations: may they run at once, or in another order?"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from workbench.analysis import presburger
from workbench.analysis.accesses import Access, Role, Use, uses, uses_under, with_fewer_loops
from workbench.analysis.lifetimes import home, is_self_contained
from workbench.analysis.presburger import Point, UndecidedError, Witness
from workbench.ir.expr import Buffer
from workbench.ir.guards import greatest, least
from workbench.ir.index import Index, Var
from workbench.ir.plain import has_separate_reduction
from workbench.ir.program import Kernel, Loop, Statement
from workbench.ir.solve import determined
from workbench.ir.tree import site_of


class ConflictSide(NamedTuple):
    """One side of a conflict: a block, its iteration, and what it does to the element."""

    block: str
    iteration: dict[str, int]
    role: Role


@dataclass(frozen=True)
class Conflict:
    """Two iterations that touch one element, of which at least one writes it."""

    buffer: str
    #: The element and the two iterations, in their present order. None if the analysis gave up.
    element: tuple[int, ...] | None = None
    first: ConflictSide | None = None
    second: ConflictSide | None = None
    #: False if it depends on data whether the two meet, or if the analysis gave up.
    is_certain: bool = False
    #: The open sizes at which they meet, as the end of a sentence.
    at_sizes: str = ""

    @property
    def is_reduction(self) -> bool:
        """Whether the two are steps of one accumulation."""
        sides = [side for side in (self.first, self.second) if side]
        return bool(sides) and all(side.role in (Role.INIT, Role.UPDATE) for side in sides)

    def __str__(self) -> str:
        if self.first is None or self.second is None or self.element is None:
            return f"the accesses to {self.buffer} are too intricate to follow"
        element = f"{self.buffer}[{', '.join(map(str, self.element)) or '()'}]"
        first, second = (_iteration_text(side.iteration) for side in (self.first, self.second))
        if self.first.role is self.second.role:
            verb = self.first.role.value.removesuffix("s")
            both = "both" if self.is_certain else "may both"
            text = f"iterations {first} and {second} {both} {verb} {element}"
        else:
            text = (
                f"iteration {first} {self.first.role} {element}, "
                f"then iteration {second} {self.second.role} it"
            )
        text += self.at_sizes
        return text if self.is_certain else f"{text}, depending on the data"


@dataclass(frozen=True)
class Violation:
    """Why a kernel cannot be built as it is scheduled."""

    reason: str
    place: Statement
    conflict: Conflict | None = None


def _iteration_text(iteration: dict[str, int]) -> str:
    text = ", ".join(f"{name}={value}" for name, value in iteration.items())
    return f"({text})" if len(iteration) != 1 else text


#: Given the names of two points' shared loops, the constraints that make the pair a problem.
Clash = Callable[[list[str], list[str]], list[str]]


def _written_under(kernel: Kernel, loop: Loop) -> Iterator[tuple[Buffer, tuple[Use, ...]]]:
    """The buffers written under a loop, each with its uses there."""
    for buffer, inside in uses_under(kernel, loop).items():
        if any(use.access.writes for use in inside):
            yield buffer, inside


def decided_loops(group: Sequence[Use], fixed: int, depth: int) -> frozenset[Var]:
    """The loops, among the outer `depth`, on which all uses of one element agree.

    The outer `fixed` loops are taken to agree.
    """
    shared = group[0].site.variables[:depth]
    common = tuple(g for g in group[0].access.guards if all(g in u.access.guards for u in group))
    first = group[0]
    if all(u.site is first.site and u.access.indices == first.access.indices for u in group):
        return determined(first.access.indices, shared[:fixed], common)
    forms = []
    outer = frozenset(shared)
    for axis in range(len(first.access.indices)):
        # What the inner loops add to the index is one more digit, over the range of them all.
        indices = [use.access.indices[axis] for use in group]
        parts = [index.partition(lambda atom: atom.variables <= outer) for index in indices]
        if all(index.is_affine for index in indices) and len({base for base, _ in parts}) == 1:
            rests = [(rest, use.access.guards) for (_, rest), use in zip(parts, group, strict=True)]
            low, high = min(least(*each) for each in rests), max(greatest(*each) for each in rests)
            forms.append(parts[0][0] + Index.of(Var(f"#{axis}", max(high - low + 1, 1))))
    return determined(forms, shared[:fixed], tuple(g for g in common if g.variables <= outer))


def _pairs(group: Sequence[Use]) -> Iterator[tuple[Use, Use]]:
    # An update of a reduction makes a clearer example than its init, so those come first.
    ordered = sorted(group, key=lambda use: use.access.role is Role.INIT)
    for first in ordered:
        for second in ordered:
            if first.access.writes or second.access.writes:
                yield first, second


@lru_cache(maxsize=1 << 10)
def _example(
    first: Access,
    first_loops: tuple[Var, ...],
    second: Access,
    second_loops: tuple[Var, ...],
    clash: tuple[str, ...],
) -> tuple[Witness | None, bool]:
    one, other = Point("a", first_loops), Point("b", second_loops)
    element = presburger.element_names(first)

    def relation(source: Sequence[str], target: Sequence[str], constraints: Sequence[str]) -> Any:
        return presburger.make_map(f"[{', '.join(source)}]", f"[{', '.join(target)}]", constraints)

    def touched(access: Access, loops: tuple[Var, ...]) -> Any:
        point = Point("a", loops)
        return relation(point.names, element, point.touches(access, element))

    def question() -> Witness | None:
        # Each part is parsed once for all the pairs that it is in: parsing is most of the cost.
        mine, theirs = touched(first, first_loops), touched(second, second_loops)
        order = relation(one.names, other.names, clash)
        found = mine.domain_product(theirs).intersect_domain(order.wrap())
        return None if found.is_empty() else presburger.first_point(found.wrap().as_set().flatten())

    point = presburger.decide(question)
    return point, one.is_exact(first) and other.is_exact(second)


def _shortened(use: Use, depth: int) -> tuple[tuple[Var, ...], Access]:
    access, inner, _ = with_fewer_loops(use.access, use.site.variables[depth:])
    return use.site.variables[:depth] + inner, access


def find_conflict(first: Use, second: Use, fixed: int, depth: int, clash: Clash) -> Conflict | None:
    """Two iterations, equal in the outer `fixed` loops, that share an element and `clash`.

    `clash` is given the loops from `fixed` to `depth`, which the conflict reports.
    """
    (mine, one_access), (theirs, other_access) = (_shortened(x, depth) for x in (first, second))
    one, other = Point("a", mine).names, Point("b", theirs).names
    constraints = [f"{a} = {b}" for a, b in zip(one[:fixed], other, strict=False)]
    constraints += clash(one[fixed:depth], other[fixed:depth])
    name = first.access.buffer.name
    try:
        point, exact = _example(one_access, mine, other_access, theirs, tuple(constraints))
    except UndecidedError:
        return Conflict(name)
    if point is None:
        return None

    def touch(use: Use, values: list[int]) -> ConflictSide:
        pairs = list(zip(use.site.variables, values, strict=False))[fixed:depth]
        return ConflictSide(use.block.name, {v.name: value for v, value in pairs}, use.access.role)

    element = tuple(point[len(mine) + len(theirs) :])
    sides = touch(first, point), touch(second, point[len(mine) :])
    return Conflict(name, element, *sides, exact, point.at_sizes)


def carried_conflict(
    kernel: Kernel, loop: Loop, allow_reduction: bool = False, allow_updates: bool = False
) -> Conflict | None:
    """Why the iterations of `loop` cannot run at once, if they cannot.

    A temporary that each iteration can own does not count. With `allow_reduction`, neither do the
    steps of one reduction block, which the caller then has to combine. `allow_updates` is the same
    for a block with no init, whose updates the caller has to make atomic.
    """
    if loop.extent == 1:
        return None
    fixed = len(site_of(kernel, loop).loops)
    for buffer, group in _written_under(kernel, loop):
        if loop.var in decided_loops(group, fixed, fixed + 1) or len(home(kernel, buffer)) > fixed:
            continue
        for first, second in _pairs(group):
            is_allowed = allow_reduction or (allow_updates and first.block.init is None)
            if is_allowed and first.site is second.site and first.block.accumulation:
                continue
            conflict = find_conflict(
                first, second, fixed, fixed + 1, lambda a, b: [f"{a[0]} < {b[0]}"]
            )
            if conflict:
                return conflict
    return None


def _commute(first: Use, second: Use) -> bool:
    return first.site is second.site and first.access.role is second.access.role is Role.UPDATE


def reorder_conflict(
    kernel: Kernel, band: Sequence[Loop], order: Sequence[Loop]
) -> Conflict | None:
    """Why a perfect nest of loops, `band`, cannot run as `order`, if it cannot."""
    fixed = len(site_of(kernel, band[0]).loops)
    depth = fixed + len(band)
    positions = [[loop.id for loop in band].index(loop.id) for loop in order]

    def reversed_pair(one: list[str], other: list[str]) -> list[str]:
        new_one, new_other = ([names[n] for n in positions] for names in (one, other))
        return [presburger.precedes(one, other), presburger.precedes(new_other, new_one)]

    for buffer, group in _written_under(kernel, band[0]):
        decided = decided_loops(group, fixed, depth)
        free = [n for n in positions if band[n].var not in decided and band[n].extent > 1]
        if free == sorted(free):
            continue
        block = group[0].block
        if block.accumulation and all(use.block is block for use in group):
            if block.init is None or (
                has_separate_reduction(block)
                and all(band[n].var in block.loops_of(block.reduced) for n in free)
            ):
                continue
        if buffer not in kernel.params and group == uses(kernel)[buffer]:
            if is_self_contained(group, depth):
                continue
        for first, second in _pairs(group):
            if not _commute(first, second):
                if conflict := find_conflict(first, second, fixed, depth, reversed_pair):
                    return conflict
    return None


def fission_conflict(kernel: Kernel, loop: Loop, piece_of: Mapping[int, int]) -> Conflict | None:
    """Why a loop cannot run as several in turn, each with the blocks that have its number."""
    fixed = len(site_of(kernel, loop).loops)
    for _, group in _written_under(kernel, loop):
        if loop.extent == 1 or loop.var in decided_loops(group, fixed, fixed + 1):
            continue
        for first, second in _pairs(group):
            if piece_of[first.block.id] > piece_of[second.block.id]:
                clash: Clash = lambda a, b: [f"{a[0]} < {b[0]}"]  # noqa: E731
                if conflict := find_conflict(first, second, fixed, fixed + 1, clash):
                    return conflict
    return None
