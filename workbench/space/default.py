"""Schedules chosen without measuring."""

from __future__ import annotations

from workbench.schedule.schedule import Schedule
from workbench.space.catalog import space_for
from workbench.target import Target, as_target


def default_schedule(program: object, target: Target | str = "cpu") -> Schedule:
    """A fast schedule for a kernel or module, with no measuring.

    Given a `Schedule`, it goes on from a copy, and leaves alone the nests that are scheduled.
    """
    target = as_target(target)
    sch = program.copy() if isinstance(program, Schedule) else Schedule(program)
    chosen = sch.func_working_on
    for name in sch.mod:
        if sch.func_working_on != name:
            sch.work_on(name)
        space_for(target).schedule_by_default(sch, target)
    if chosen is not None and sch.func_working_on != chosen:
        sch.work_on(chosen)
    return sch
