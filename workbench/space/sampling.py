"""Random candidates from the design space."""

from __future__ import annotations

from random import Random

from workbench.errors import ArgumentError
from workbench.ir.program import Module
from workbench.schedule.errors import ScheduleError
from workbench.schedule.schedule import Schedule
from workbench.space.catalog import RejectedError, postprocess, sketches, space_for
from workbench.space.sketch import Sketch
from workbench.target import Target, as_target

#: Draws for each kernel before it falls back on its default schedule.
ATTEMPTS = 32


def sample_schedules(
    program: object, target: Target | str = "cpu", count: int = 1, seed: int = 0
) -> list[Schedule]:
    """`count` valid, finished candidates. They differ as far as the space allows."""
    if isinstance(count, bool) or not isinstance(count, int) or count < 0:
        raise ArgumentError(f"count must be a whole number, not {count!r}.")
    target = as_target(target)
    start = program if isinstance(program, Schedule) else Schedule(program)
    spaces = {name: sketches(kernel, target) for name, kernel in start.mod.items()}
    rng = Random(seed)
    found: list[Schedule] = []
    seen: set[Module] = set()
    repeats = 0
    while len(found) < count:
        sch = start.copy()
        for name, space in spaces.items():
            if sch.func_working_on != name:
                sch.work_on(name)
            _draw(sch, space, target, rng)
        repeats = repeats + 1 if sch.mod in seen else 0
        if repeats == 0 or repeats > ATTEMPTS:
            seen.add(sch.mod)
            found.append(sch)
    return found


def _draw(sch: Schedule, space: list[Sketch], target: Target, rng: Random) -> None:
    for _ in range(ATTEMPTS if space else 0):
        sketch = rng.choice(space)
        try:
            with sch.transaction():
                sketch.apply(sch, sketch.sample(rng))
                postprocess(sch, target)
            return
        except (ScheduleError, RejectedError):
            continue
    space_for(target).schedule_by_default(sch, target)
