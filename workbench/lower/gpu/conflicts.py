"""Can two different threads touch one element?"""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from workbench.analysis import presburger
from workbench.analysis.accesses import Access, Role
from workbench.analysis.presburger import Point, UndecidedError
from workbench.ir.expr import TRUE, Buffer
from workbench.ir.guards import Guards
from workbench.ir.index import Index, Var
from workbench.ir.solve import determined


class ThreadAccess(NamedTuple):
    """An access, over the block and thread indices and the serial loops."""

    buffer: Buffer
    indices: tuple[Index, ...]
    guards: Guards
    writes: bool
    is_atomic: bool = False

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(each.variables for each in (*self.indices, *self.guards)))


def _anonymous(index: Index, keep: Collection[Var]) -> Index:
    """The index with each other variable named by its stride, so that like nests look alike."""
    others = [(v, c) for v, c in index.terms if isinstance(v, Var) and v not in keep]
    return index.substitute(
        {v: Index.of(v._replace(name=f"#{n}")) for n, (v, _) in enumerate(others)}
    )


def is_surely_one_thread(
    first: ThreadAccess, second: ThreadAccess, fixed: frozenset[Var], axes: frozenset[Var]
) -> bool:
    """Whether the quick rules show that an element decides the thread, the same way in both."""
    common = tuple(guard for guard in first.guards if guard in second.guards)
    pinned = {axis for axis in axes if -Index.of(axis) in common}
    if pinned == axes:
        return True
    if first.indices == second.indices:
        return axes <= determined(first.indices, fixed | pinned, common)
    keep = fixed | axes
    forms = []
    for number, (one, other) in enumerate(zip(first.indices, second.indices, strict=True)):
        if (form := _anonymous(one, keep)) == _anonymous(other, keep):
            own = {
                v: Index.of(v._replace(name=f"{v.name}.{number}")) for v in form.variables - keep
            }
            forms.append(form.substitute(own))
    facts = tuple(guard for guard in common if guard.variables <= keep)
    return axes <= determined(forms, fixed | pinned, facts)


def may_cross(
    first: ThreadAccess, second: ThreadAccess, fixed: Collection[Var], axes: Collection[Var]
) -> bool:
    """Whether two threads that agree on `fixed`, but differ on some of `axes`, may meet."""
    axes = frozenset(axis for axis in axes if axis.extent > 1)
    return bool(axes) and _may_cross(first, second, first.variables & frozenset(fixed), axes)


@lru_cache(maxsize=1 << 12)
def _may_cross(
    first: ThreadAccess, second: ThreadAccess, fixed: frozenset[Var], axes: frozenset[Var]
) -> bool:
    if is_surely_one_thread(first, second, fixed, axes):
        return False
    one, other = (
        Point(prefix, sorted(touch.variables | fixed | axes))
        for prefix, touch in (("a", first), ("b", second))
    )
    element = [f"e{axis}" for axis in range(len(first.indices))]
    constraints = [f"{one.name_of[v]} = {other.name_of[v]}" for v in fixed]
    constraints.append(" or ".join(f"{one.name_of[v]} != {other.name_of[v]}" for v in axes))
    for point, touch in ((one, first), (other, second)):
        access = Access(touch.buffer, touch.indices, touch.guards, TRUE, Role.READ, 0)
        constraints += point.touches(access, element)
    names = [*one.names, *other.names, *element]
    try:
        return presburger.decide(lambda: not presburger.make_set(names, constraints).is_empty())
    except UndecidedError:
        return True
