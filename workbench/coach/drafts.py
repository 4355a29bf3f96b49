"""A few steps that are being tried on a kernel, around one of its blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from workbench.analysis.footprints import footprints
from workbench.coach.subject import Subject
from workbench.ir.program import Block, IteratorKind, Kernel, Loop, LoopKind, blocks_in
from workbench.ir.tree import named, site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.history import State
from workbench.schedule.schedule import Schedule
from workbench.tuner.estimate import Estimate, estimate
from workbench.tuner.named_steps import Revision

#: The most steps of one idea.
MAX_STEPS = 6

#: Takes steps on a draft, or raises `ScheduleError`.
Option: TypeAlias = "Callable[[Draft], object]"
#: Gives the options of one kind for a draft's block.
Move: TypeAlias = "Callable[[Draft], Iterable[Option]]"


class Draft:
    """Loops and blocks are read at the subject's sizes, and steps are taken for every size.

    Options name the loops around the block by depth, which `fission` leaves alone.
    """

    def __init__(self, subject: Subject, state: State, block: str = "") -> None:
        self.subject, self.target, self.name = subject, subject.target, block
        self.revision = Revision(state)

    @staticmethod
    def of(subject: Subject, kernel: Kernel) -> Draft:
        return Draft(subject, Schedule(kernel).state)

    def around(self, block: str) -> Draft:
        """An independent draft with the same steps so far."""
        return Draft(self.subject, self.state, block)

    def tried(self, options: Iterable[Option]) -> Iterator[Draft]:
        """A draft for each option that is accepted, and changes something in few enough steps."""
        for option in options:
            self.subject.checkpoint()
            draft = self.around(self.name)
            with suppress(ScheduleError):
                option(draft)
                if draft.kernel != self.kernel:
                    yield draft

    @property
    def state(self) -> State:
        return self.revision.sch.state

    @property
    def kernel(self) -> Kernel:
        return self.revision.kernel

    @property
    def sized(self) -> Kernel:
        return self.subject.sized(self.kernel)

    @property
    def estimate(self) -> Estimate:
        return estimate(self.sized, self.target)

    @property
    def shares(self) -> dict[str, float]:
        """Each block's share of the estimated time, the greatest first."""
        found = self.estimate
        costs = sorted(found.blocks, key=lambda each: -each.cycles)
        return {each.block.name: each.cycles / found.cycles for each in costs}

    @property
    def block(self) -> Block:
        if not (found := named(self.sized, Block, self.name)):
            raise ScheduleError(f"{self.name} is gone")
        return found[0]

    @property
    def loops(self) -> tuple[Loop, ...]:
        return site_of(self.sized, self.block).loops

    @property
    def lanes(self) -> int:
        return next(x.lanes for x in self.estimate.blocks if x.block.name == self.name)

    @property
    def depths(self) -> list[int]:
        """Those of the loops that run more than once."""
        return [depth for depth, loop in enumerate(self.loops) if loop.extent > 1]

    def depth_of(self, loop: Any) -> int:
        if loop.id not in (around := [each.id for each in self.loops]):
            raise ScheduleError(f"{loop.name} is not around {self.name}")
        return around.index(loop.id)

    def marked(self, *kinds: LoopKind) -> list[Loop]:
        return [loop for loop in self.loops if loop.kind in kinds]

    def is_reduced(self, depth: int) -> bool:
        block = self.block
        return self.loops[depth].var in block.loops_of(block.iterators_of(IteratorKind.REDUCE))

    def strides(self, depth: int) -> dict[str, int | None]:
        """The elements by which a loop moves in each buffer of the block. None if data decide."""
        own = {self.block.buffer, *self.block.reads}
        found = footprints(self.sized).get(self.loops[depth].id, ())
        return {each.buffer.name: each.stride for each in found if each.buffer in own}

    def take(self, name: str, **arguments: Any) -> Any:
        if self.state.steps >= MAX_STEPS:
            raise ScheduleError("that is too much for one idea")
        return self.revision.take(name, **arguments)

    def verify(self) -> None:
        """Raise unless a schedule that checks each step, as the user's does, accepts these."""
        *_, first = self.state.lineage()
        self.revision.sch.trace.apply_to_schedule(Schedule(first.mod))

    def attempt(self, option: Option) -> bool:
        """Take an option's steps if all of them are accepted."""
        name = self.name
        with suppress(ScheduleError), self.revision.sch.transaction():
            option(self)
            return True
        self.name = name
        return False

    def free(self, loops: Iterable[Loop]) -> None:
        """Make plain those that have a kind."""
        if marked := {loop.id: loop for loop in loops if loop.kind is not LoopKind.SERIAL}:
            self.take("serial", loops=[*marked.values()])

    def isolate(self, depth: int) -> None:
        """Unblock `reorder`: give the block loops of its own from a depth on."""
        if all(len(loop.body) == 1 for loop in self.loops[depth:-1]):
            return
        for is_ahead in (True, False):
            inside, own = blocks_in([self.loops[depth]]), blocks_in([self.loops[-1]])
            position = inside.index(own[0]) - 1 if is_ahead else inside.index(own[-1])
            if 0 <= position < len(inside) - 1:
                self.take("fission", loop=self.loops[depth], after=inside[position])

    def arrange(self, order: Sequence[Any]) -> None:
        """Reorder some loops, leaving out those at either end that are in place."""
        depths = [self.depth_of(each) for each in order]
        moved = [
            n for n, pair in enumerate(zip(depths, sorted(depths), strict=True)) if len({*pair}) > 1
        ]
        if moved:
            self.take("reorder", ordered_loops=[*order[moved[0] : moved[-1] + 1]])

    def sink(self, depth: int, keeps: int = 0) -> Loop:
        """Move a loop inside all others but the last few, and give it."""
        end = len(self.loops) - keeps
        if depth < end - 1:
            self.isolate(depth)
            self.arrange([*self.loops[depth + 1 : end], self.loops[depth]])
        return self.loops[end - 1]

    def split(self, depth: int, size: int) -> None:
        self.take("split", loop=self.loops[depth], factors=[None, size])
