"""A stage: one way to schedule one nest, with its knobs. Also the steps that stages share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from workbench.ir.index import Var
from workbench.ir.tree import site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.catalog import working_kernel
from workbench.space.cpu.nests import Nest, block_named, nest_of
from workbench.space.sketch import Choice, Decisions
from workbench.target import Target

#: Rough cycles to hand a loop to the other threads and collect them again.
DISPATCH_CYCLES = 6000
#: Rough bytes that one core moves in a cycle, from the second level of cache and from beyond it.
NEAR_BYTES = 32
FAR_BYTES = 10


class Stage(ABC):
    """Made from the nest as it first stands. Under a shared tile, it may later be smaller."""

    knobs: Mapping[str, tuple[Choice, ...]]

    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest = nest
        self.target = target
        self.name = nest.block.name
        self._default: Decisions | None = None
        self.threads = target.threads if nest.is_outermost else 1

    @abstractmethod
    def cost(self, decisions: Decisions) -> float:
        """Rough cycles."""

    @abstractmethod
    def apply(self, sch: Schedule, decisions: Decisions) -> None: ...

    def search_default(self) -> Decisions:
        return descend(
            self.knobs, {name: values[0] for name, values in self.knobs.items()}, self.cost
        )

    def default(self) -> Decisions:
        if self._default is None:
            self._default = self.search_default()
        return self._default

    def features(self, decisions: Decisions) -> Mapping[str, float]:
        return {}

    @property
    def parallel_choices(self) -> tuple[int, ...]:
        return (1, 0) if self.threads > 1 else (0,)

    def shared_out(self, cycles: float, tasks: int, is_parallel: Choice) -> float:
        """The time of equal tasks, on all threads or on one."""
        if not is_parallel:
            return cycles
        # Threads rarely run at one speed, so a few large tasks finish less evenly than many.
        rounds = math.ceil(tasks / self.threads) + 0.06
        return cycles * min(rounds / tasks, 1.0) + DISPATCH_CYCLES

    def handles(self, sch: Schedule) -> dict[Var, Handle]:
        """The loops of the block now, by the variables that they first had."""
        count = len(self.nest.loops)
        loops = sch.get_loops(self.name)
        return dict(zip(self.nest.loops, loops[len(loops) - count :], strict=True))


def descend(
    knobs: Mapping[str, Sequence[Choice]], start: Decisions, cost: Callable[[Decisions], float]
) -> Decisions:
    """Improve one knob at a time until none helps."""
    best, least = start, cost(start)
    improved = True
    while improved:
        improved = False
        for name, values in knobs.items():
            for value in values:
                trial = {**best, name: value}
                if (guess := cost(trial)) < least * 0.999:
                    best, least, improved = trial, guess, True
    return best


def attempt(sch: Schedule, step: Callable[..., Any], *arguments: Any) -> bool:
    """Take a step, or several, if that is legal."""
    with suppress(ScheduleError), sch.transaction():
        step(*arguments)
        return True
    return False


def present(loops: Iterable[Handle | None]) -> list[Handle]:
    return [loop for loop in loops if loop is not None]


def tiled(sch: Schedule, loop: Handle, sizes: Sequence[int]) -> list[Handle | None]:
    """Split a loop into tiles of some sizes, each a multiple of the next, outermost first.

    Gives one loop more than there are sizes. A level that would run once is None.
    """
    extent = sch.get(loop).extent
    spans = [extent, *(min(size, extent) for size in sizes), 1]
    factors = [-(-outer // inner) for outer, inner in zip(spans, spans[1:], strict=False)]
    real = [factor for factor in factors if factor > 1]
    if not real:
        return [*([None] * len(sizes)), loop]
    made = iter(sch.split(loop, [None, *real[1:]]) if len(real) > 1 else [loop])
    return [next(made) if factor > 1 else None for factor in factors]


def arrange(sch: Schedule, block: str, order: Sequence[Handle | None]) -> None:
    """Reorder, unless the loops are in that order already."""
    kernel = working_kernel(sch)
    loops = present(order)
    wanted = [loop.id for loop in loops]
    now = [
        loop.id for loop in site_of(kernel, block_named(kernel, block)).loops if loop.id in wanted
    ]
    if now != wanted:
        sch.reorder(*loops)


def run_in_parallel(sch: Schedule, loops: Sequence[Handle | None], threads: int) -> None:
    """Fuse just enough of some nested outer loops to keep the threads evenly busy."""
    chosen: list[Handle] = []
    tasks = 1
    for loop in present(loops):
        is_nested = not chosen or [each.id for each in sch.get(chosen[-1]).body] == [loop.id]
        if tasks >= 16 * threads or not is_nested:
            break
        chosen.append(loop)
        tasks *= sch.get(loop).extent
    while chosen and sch.get(chosen[0]).extent == 1:
        chosen.pop(0)
    if chosen:
        sch.parallel(sch.fuse(*chosen) if len(chosen) > 1 else chosen[0])


def current_nest(sch: Schedule, name: str, target: Target) -> Nest:
    return nest_of(working_kernel(sch), name, target)
