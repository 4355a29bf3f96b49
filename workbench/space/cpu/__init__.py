"""The design space for CPUs.

`prepare` separates and inlines blocks. Each nest then gets a stage: `tiling` for reductions with a
register tile, `lanewise` for those along a dense axis, `maps` for elementwise work, and
`dependent` for the rest. `plans` and `shared_tile` combine stages into sketches.
"""

from __future__ import annotations

from workbench.analysis.verify import verify
from workbench.ir.program import Kernel
from workbench.schedule.errors import ScheduleError
from workbench.schedule.schedule import Schedule
from workbench.space.catalog import Postprocessor, Rule, working_kernel
from workbench.space.cpu.plans import Plan, cautious_plan, nest_plans
from workbench.space.cpu.prepare import prepare
from workbench.space.cpu.shared_tile import shared_tile_plans
from workbench.space.cpu.stage import attempt
from workbench.target import Target


def all_plans(kernel: Kernel, target: Target) -> list[Plan]:
    """Every plan for a kernel, the likely best first."""
    found: list[Plan] = []
    seen: set[Kernel] = set()
    for separates, eagerly in ((True, False), (True, True), (False, False)):
        sch = Schedule(kernel, verify_steps=False)
        prepare(sch, separates, eagerly)
        prepared = working_kernel(sch)
        if prepared not in seen:
            seen.add(prepared)
            found += shared_tile_plans(prepared, target, eagerly) if separates else []
            found += nest_plans(prepared, target, separates, eagerly)
    return sorted(found, key=lambda plan: plan.cost(plan.default()))


RULES: list[Rule] = [all_plans]
POSTPROCESSORS: dict[str, Postprocessor] = {}


def schedule_by_default(sch: Schedule, target: Target) -> None:
    """Schedule whatever is still unscheduled in the kernel being worked on."""

    def apply(plan: Plan) -> None:
        plan.apply(sch, plan.default())
        if violation := verify(working_kernel(sch)):
            raise ScheduleError(violation.reason)

    kernel = working_kernel(sch)
    if not any(attempt(sch, apply, plan) for plan in all_plans(kernel, target)):
        attempt(sch, apply, cautious_plan(kernel, target))
