"""A small kernel, iteration by iteration: what each touches, and which depends on which."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from workbench.analysis.accesses import Access, Role, accesses
from workbench.ir.index import Var
from workbench.ir.program import Block, Kernel, Loop, Statement
from workbench.ir.tree import Site, site_of

#: A buffer's name, and a position in it.
Element: TypeAlias = tuple[str, tuple[int, ...]]


class Iteration(NamedTuple):
    """One run of a block."""

    site: Site[Block]
    #: The values of the loops around it, outermost first.
    loops: tuple[int, ...]
    #: The values of the block's iterators.
    point: tuple[int, ...]
    touches: tuple[tuple[Element, Role], ...]


class Dependence(NamedTuple):
    """Two iterations, by their place in the walk, that touch one element; one of them writes it."""

    first: int
    second: int
    buffer: str
    #: "flow" (write, then read), "anti" (read, then write), "output", or "reduction".
    kind: str


def _element(access: Access, values: dict[Var, int]) -> Element:
    def made_up(expr: object) -> int:
        # An index read from data: any value will do, if it is the same for the same load.
        point = [values[v] for v in sorted(expr.variables)]  # type: ignore[attr-defined]
        return zlib.crc32(repr(point).encode()) >> 8

    pairs = zip(access.indices, access.buffer.shape, strict=True)
    return access.buffer.name, tuple(x.evaluate(values, made_up) % max(n, 1) for x, n in pairs)


def _visits(
    kernel: Kernel, body: Sequence[Statement], values: dict[Var, int]
) -> Iterator[Iteration | None]:
    """Each visit to a block; None where its guards skip it."""
    for statement in body:
        if isinstance(statement, Loop):
            for value in range(statement.var.low, statement.var.high + 1):
                values[statement.var] = value
                yield from _visits(kernel, statement.body, values)
            continue
        touches = tuple(
            (_element(access, values), access.role)
            for access in accesses(statement)
            if all(guard.evaluate(values) >= 0 for guard in access.guards)
        )
        site = site_of(kernel, statement)
        point = tuple(binding.evaluate(values) for binding in statement.bindings)
        loops = tuple(values[variable] for variable in site.variables)
        yield Iteration(site, loops, point, touches) if touches else None


def walk(kernel: Kernel, limit: int) -> tuple[list[Iteration], bool]:
    """The first iterations in order, at most `limit`, and whether those are all."""
    visits = _visits(kernel, kernel.body, {})
    found = list(itertools.islice(filter(None, itertools.islice(visits, limit * 8)), limit))
    return found, all(False for _ in visits)


def dependences(iterations: Sequence[Iteration]) -> list[Dependence]:
    """The direct dependences: from the last write of an element, and the reads since then."""
    written: dict[Element, int] = {}
    read: dict[Element, list[int]] = {}
    found = []
    for now, iteration in enumerate(iterations):
        for element, role in iteration.touches:
            if (last := written.get(element, now)) != now:
                kind = "flow" if role in (Role.READ, Role.UPDATE) else "output"
                if role is Role.UPDATE and iterations[last].site.node is iteration.site.node:
                    kind = "reduction"
                found.append(Dependence(last, now, element[0], kind))
            if role is Role.READ:
                read.setdefault(element, []).append(now)
            else:
                earlier = (each for each in read.pop(element, ()) if each != now)
                found += (Dependence(each, now, element[0], "anti") for each in earlier)
                written[element] = now
    return list(dict.fromkeys(found))


def moments(
    iterations: Sequence[Iteration], reordered: Sequence[Loop] = (), at_once: Sequence[Loop] = ()
) -> list[int]:
    """When each iteration runs, counting from 0. Those of a concurrent loop share a moment.

    With `reordered` or `at_once`, it is when each would run if those loops were put in that
    order, or made concurrent, whether or not that is legal.
    """
    order, together = [loop.id for loop in reordered], {loop.id for loop in at_once}

    def time(iteration: Iteration) -> tuple[int, ...]:
        loops = iteration.site.loops
        values = {
            loop.id: 0 if loop.is_concurrent or loop.id in together else value
            for loop, value in zip(loops, iteration.loops, strict=True)
        }
        moved = iter(order if set(order) <= set(values) else [])
        in_order = [values[next(moved, x.id) if x.id in order else x.id] for x in loops]
        path = iteration.site.path
        return (*itertools.chain(*zip(path, in_order, strict=False)), path[-1])

    times = [time(each) for each in iterations]
    ranks = {each: rank for rank, each in enumerate(sorted(set(times)))}
    return [ranks[each] for each in times]


def is_broken(dependence: Dependence, when: Sequence[int]) -> bool:
    """Whether running at these moments violates a dependence. Sums may go in any order."""
    first, second = when[dependence.first], when[dependence.second]
    return first == second or (first > second and dependence.kind != "reduction")
