"""Which loads of an array assignment may see what the assignment itself stores."""

from __future__ import annotations

from collections.abc import Iterable

from workbench.analysis import presburger
from workbench.analysis.accesses import Access, Role
from workbench.analysis.presburger import Point, UndecidedError
from workbench.ir.expr import TRUE, Load, split_condition
from workbench.ir.guards import Guards
from workbench.ir.program import Block


def scatters(block: Block, depth: int) -> bool:
    """Whether data decides where it stores, so that its own loops may meet an element twice."""
    own = block.iterators[depth:]
    return any(not x.variables.isdisjoint(own) for i in block.indices for x in i.opaque_atoms())


def overlapping(
    block: Block, depth: int, candidates: Iterable[Load], assumed: Guards, anywhere: bool = False
) -> list[Load]:
    """The loads that may meet a store at another point of the loops inside the outer `depth`.

    With `anywhere`, the same point counts too.
    """
    is_plain = not anywhere and not scatters(block, depth)
    return [
        load
        for load in dict.fromkeys(candidates)
        if load.buffer == block.buffer and not (is_plain and load == block.target)
        if _meets(block, depth, load, assumed, anywhere)
    ]


def _meets(block: Block, depth: int, load: Load, assumed: Guards, anywhere: bool) -> bool:
    if len(block.iterators) == depth and not anywhere:
        return False
    stores, reads = (Point(prefix, block.iterators, depth) for prefix in "ab")
    guards = (*block.domain, *assumed)
    write = Access(block.buffer, block.indices, guards, TRUE, Role.WRITE, 1)
    read = write._replace(
        indices=load.indices, guards=(*guards, *split_condition(block.condition)[0])
    )
    element = presburger.element_names(write)
    constraints = [*stores.touches(write, element), *reads.touches(read, element)]
    if not anywhere:
        pairs = zip(stores.names[depth:], reads.names[depth:], strict=True)
        constraints.append(" or ".join(f"{a} < {b} or {a} > {b}" for a, b in pairs))
    names = [*stores.names, *reads.names[depth:], *element]
    try:
        return not presburger.decide(lambda: presburger.make_set(names, constraints).is_empty())
    except UndecidedError:
        return True
