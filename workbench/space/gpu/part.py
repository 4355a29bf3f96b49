"""A part of a plan: one way to schedule one launch, with its knobs. Also steps that parts share."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence

from workbench.ir.program import Block, Statement
from workbench.ir.tree import site_of
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.catalog import working_kernel
from workbench.space.sketch import Decisions, Sketch

#: The GPU that costs are guessed for. They are in rough cycles.
PROCESSORS = 108
BYTES_PER_CYCLE = 1200
LAUNCH_CYCLES = 4000


class Part(Sketch):
    """It finds its nest by the names of blocks, since other parts may have gone before it."""

    #: The blocks that it schedules.
    blocks: tuple[str, ...]

    @abstractmethod
    def cost(self, decisions: Decisions) -> float: ...

    def start(self) -> Decisions:
        """Where the search for the default begins."""
        return {name: values[0] for name, values in self.knobs.items()}

    def default(self) -> Decisions:
        """Improve one knob at a time until none helps."""
        best = self.start()
        while True:
            trials = [{**best, name: x} for name, values in self.knobs.items() for x in values]
            better = min(trials, key=self.cost, default=best)
            if not self.cost(better) < self.cost(best):
                return best
            best = better


def numbers(decisions: Decisions, *names: str) -> list[int]:
    return [int(decisions[name]) for name in names]


def up_to(values: Sequence[int], extent: int) -> tuple[int, ...]:
    """The values that are useful for a loop: those below its extent, and the next."""
    return tuple(x for n, x in enumerate(values) if n == 0 or values[n - 1] < extent)


def memory_cycles(moved: int, threads: int) -> float:
    """Moving bytes takes longer when too few threads ask for them."""
    return moved / BYTES_PER_CYCLE / math.sqrt(min(threads / (PROCESSORS * 1024), 1))


def find_block(sch: Schedule, name: str) -> Block | None:
    return next((block for block in working_kernel(sch).blocks if block.name == name), None)


def block_of(sch: Schedule, name: str) -> Block:
    """A block as it is now. Unlike `get_block`, this leaves no line in the trace."""
    block = find_block(sch, name)
    assert block is not None, name
    return block


def root_of(sch: Schedule, name: str) -> Statement:
    """The outermost statement around a block."""
    kernel = working_kernel(sch)
    return kernel.body[site_of(kernel, block_of(sch, name)).path[0]]


def fused(sch: Schedule, loops: Sequence[Handle]) -> Handle:
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def bind_all(sch: Schedule, loops: Sequence[Handle], axes: Sequence[str]) -> None:
    """Bind each loop that runs more than once."""
    for loop, axis in zip(loops, axes, strict=True):
        if sch.get(loop).extent > 1:
            sch.bind(loop, axis)
