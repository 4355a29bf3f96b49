"""A schedule's steps in a form that survives editing: each names its loops, and refers to no other.

A trace passes handles from step to step, so that dropping one breaks all that follow. Here a later
step finds its loop by name, and is passed over if that is gone or if it is refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from workbench.ir.program import Block, Kernel, Loop, Statement, blocks_in
from workbench.ir.tree import named, sites
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import ROOT, ROOT_ID, Handle, find, unique_name
from workbench.schedule.history import State
from workbench.schedule.primitive import PRIMITIVES
from workbench.schedule.schedule import Schedule
from workbench.schedule.trace import Ref
from workbench.space.common_steps import working_kernel


class NodeName(NamedTuple):
    """A loop or block by name. The blocks that it holds tell a loop from its namesakes."""

    name: str
    is_loop: bool
    blocks: tuple[str, ...]

    @staticmethod
    def of(statement: Statement) -> NodeName:
        blocks = tuple(block.name for block in blocks_in([statement]))
        return NodeName(statement.name, isinstance(statement, Loop), blocks)

    def within(self, kernel: Kernel) -> Statement:
        def shared(each: Statement) -> int:
            return sum(block.name in self.blocks for block in blocks_in([each]))

        namesakes: list[Statement] = [
            *(named(kernel, Loop, self.name) if self.is_loop else named(kernel, Block, self.name))
        ]
        if len(namesakes) > 1:
            namesakes = sorted(filter(shared, namesakes), key=shared, reverse=True)
        if not namesakes:
            raise ScheduleError(f"{self.name} is gone")
        return namesakes[0]


def _mapped(value: Any, change: Any) -> Any:
    return [_mapped(x, change) for x in value] if isinstance(value, list) else change(value)


class NamedStep(NamedTuple):
    name: str
    #: Constants, `NodeName`es, and lists of those.
    arguments: Mapping[str, Any]

    @property
    def addresses(self) -> list[NodeName]:
        listed = (x if isinstance(x, list) else [x] for x in self.arguments.values())
        return [each for values in listed for each in values if isinstance(each, NodeName)]

    @property
    def subject(self) -> tuple[Any, ...]:
        """Equal for steps of two schedules that do the same thing, if with other numbers."""
        return self.name, *sorted((x.name, x.blocks[-1]) for x in self.addresses)


def taken_steps(state: State, kernel_name: str = "") -> Iterator[tuple[State, NamedStep]]:
    """The steps that led to a state, each with the state after it. Of a module, name a kernel."""
    values: list[Any] = []
    for each in reversed(list(state.lineage())):
        if each.action and each.parent and each.instruction and each.instruction.name != "work_on":
            kernel = each.parent.mod[kernel_name] if kernel_name else each.parent.mod.kernels[0]
            types = PRIMITIVES[each.instruction.name].types
            if len(each.mod) > 1 and each.mod[kernel.name] is kernel:
                values += each.outputs
                continue
            arguments = {
                name: _addressed(value, types[name].names, kernel, values)
                for name, value in each.instruction.arguments.items()
            }
            yield each, NamedStep(each.instruction.name, arguments)
        values += each.outputs


def _addressed(value: Any, kinds: tuple[type, ...], kernel: Kernel, values: list[Any]) -> Any:
    if isinstance(value, list):
        return [_addressed(each, kinds, kernel, values) for each in value]
    if isinstance(value, Ref):
        value = values[value.number]
        if not isinstance(value, Handle):
            return int(value)
        return ROOT if value.id == ROOT_ID else NodeName.of(sites(kernel)[value.id].node)
    if isinstance(value, str) and {Loop, Block} & {*kinds}:
        with suppress(ScheduleError):  # It is the whole kernel.
            return NodeName.of(find([kernel], value, kinds)[1])
    return value


class Revision:
    """A schedule of one kernel while it is being edited."""

    def __init__(self, state: State) -> None:
        self.sch = Schedule(state.mod, seed=0, verify_steps=False)
        self.sch.restore(state)

    @property
    def kernel(self) -> Kernel:
        return working_kernel(self.sch)

    @property
    def steps(self) -> list[NamedStep]:
        return [step for _, step in taken_steps(self.sch.state)]

    def take(self, name: str, **arguments: Any) -> Any:
        """Add a step. Loops and blocks may be given as nodes, handles or addresses."""
        handles = {
            each.id: each
            for state in self.sch.state.lineage()
            for each in state.outputs
            if isinstance(each, Handle)
        }

        def spelt(value: Any) -> Any:
            value = value.within(self.kernel) if isinstance(value, NodeName) else value
            if isinstance(value, Loop | Block):
                return handles.get(value.id) or unique_name(self.kernel, self.sch.get(value))
            return value

        return self.sch.apply(name, {key: _mapped(x, spelt) for key, x in arguments.items()})

    def attempt(self, steps: Iterable[NamedStep]) -> None:
        """Add those that apply, and that change something."""
        for step in steps:
            state, kernel = self.sch.state, self.kernel
            with suppress(ScheduleError):
                self.take(step.name, **step.arguments)
            if self.kernel == kernel:
                self.sch.restore(state)

    def rewrite(self, steps: list[NamedStep]) -> None:
        """Have these steps in place of the present ones. Those that both begin with stay done."""
        for number, (after, step) in enumerate(taken := list(taken_steps(self.sch.state))):
            if steps[number : number + 1] != [step]:
                assert after.parent is not None
                self.sch.restore(after.parent)
                return self.attempt(steps[number:])
        return self.attempt(steps[len(taken) :])
