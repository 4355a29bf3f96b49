"""The states of a schedule. Each is immutable and points to the one before it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from workbench.ir.program import Kernel, Loop, Module, Statement
from workbench.ir.tree import sites
from workbench.schedule.handles import Output
from workbench.schedule.trace import Instruction


class Change(NamedTuple):
    """The loops and blocks that a step created, removed and changed."""

    created: list[Statement]
    removed: list[Statement]
    changed: list[Statement]


@dataclass(frozen=True, eq=False)
class State:
    mod: Module
    working_on: str | None
    parent: State | None = None
    #: The call that led here, and what it returned.
    instruction: Instruction | None = None
    outputs: tuple[Output, ...] = ()
    #: That call in words, as in "split i". Empty for a look-up, which `undo` passes over.
    action: str = ""
    #: How many steps, look-ups aside, led here.
    steps: int = 0
    #: How many outputs the trace has so far.
    defined: int = 0

    def lineage(self) -> Iterator[State]:
        """This state, then each earlier one."""
        state: State | None = self
        while state is not None:
            yield state
            state = state.parent

    @property
    def change(self) -> Change:
        total = Change([], [], [])
        for name, kernel in self.mod.items() if self.parent else ():
            assert self.parent is not None
            for part, more in zip(total, difference(self.parent.mod[name], kernel), strict=True):
                part.extend(more)
        return total


def _header(statement: Statement) -> object:
    if isinstance(statement, Loop):
        return statement.var, statement.kind, statement.thread, statement.annotations
    return statement


def difference(before: Kernel, after: Kernel) -> Change:
    old, new = sites(before), sites(after)
    return Change(
        [site.node for key, site in new.items() if key not in old],
        [site.node for key, site in old.items() if key not in new],
        [
            site.node
            for key, site in new.items()
            if key in old
            and (_header(site.node), site.variables) != (_header(old[key].node), old[key].variables)
        ],
    )
