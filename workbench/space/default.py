"""Schedules chosen without measuring."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from workbench.ir.sizes import sizes_in
from workbench.schedule.errors import ScheduleError
from workbench.schedule.schedule import Schedule
from workbench.space.catalog import RejectedError, postprocess, schedule_by_default
from workbench.space.common_steps import at_typical_sizes, working_kernel
from workbench.space.opening import follow, sizes_for_each
from workbench.space.scratch import outgrows
from workbench.space.sketch import Rule
from workbench.target import Target, as_target


def default_schedule(
    program: object,
    target: Target | str = "cpu",
    sizes: Mapping[str, Any] | None = None,
    *,
    rules: Sequence[Rule] = (),
) -> Schedule:
    """A fast schedule for a kernel or module, with no measuring.

    Given a `Schedule`, it goes on from a copy, and leaves alone the nests that are scheduled.
    `sizes` are typical values of open sizes. They guide it, and the result serves every size.
    If one of `rules` has a sketch that works, the schedule is its default.
    """
    target = as_target(target)
    sch = program.copy() if isinstance(program, Schedule) else Schedule(program)
    chosen = sch.func_working_on
    for name, typical in sizes_for_each(sch.mod, sizes).items():
        if sch.func_working_on != name:
            sch.work_on(name)
        if sizes_in(sch.mod[name]):
            _schedule_open(sch, target, typical, rules)
        else:
            schedule_by_default(sch, target, rules)
    if chosen is not None and sch.func_working_on != chosen:
        sch.work_on(chosen)
    return sch


def _schedule_open(
    sch: Schedule, target: Target, typical: Mapping[str, int], rules: Sequence[Rule]
) -> None:
    def accept(fixed: Schedule) -> None:
        with sch.transaction():
            follow(sch, fixed)
            try:
                postprocess(sch, target)
            except RejectedError as error:
                raise ScheduleError(error.reason) from None
            if not target.is_gpu and outgrows(working_kernel(sch), start, typical):
                raise ScheduleError("its temporaries would grow faster than its arguments")

    start = working_kernel(sch)
    twin = at_typical_sizes(start, typical)
    schedule_by_default(Schedule(twin, verify_steps=False), target, rules, accept)
