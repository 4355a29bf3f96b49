"""The design space for CPUs.

`prepare` separates and inlines blocks. Each nest then gets a stage: `tiling` for reductions with a
register tile, `lanewise` for those along a dense axis, `maps` for elementwise work, and
`dependent` for the rest. `plans` combines stages into sketches.
"""

from __future__ import annotations

from workbench.analysis.verify import verify
from workbench.schedule.errors import ScheduleError
from workbench.schedule.schedule import Schedule
from workbench.space.catalog import Postprocessor, Rule, working_kernel
from workbench.space.cpu.plans import Plan, cautious_plan, plans
from workbench.space.cpu.stage import attempt
from workbench.target import Target

RULES: list[Rule] = [plans]
POSTPROCESSORS: dict[str, Postprocessor] = {}


def schedule_by_default(sch: Schedule, target: Target) -> None:
    """Schedule whatever is still unscheduled in the kernel being worked on."""

    def apply(plan: Plan) -> None:
        plan.apply(sch, plan.default())
        if violation := verify(working_kernel(sch)):
            raise ScheduleError(violation.reason)

    kernel = working_kernel(sch)
    if not any(attempt(sch, apply, plan) for plan in plans(kernel, target)):
        attempt(sch, apply, cautious_plan(kernel, target))
