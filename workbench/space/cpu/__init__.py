"""The design space for CPUs.

`rules` gives each nest its sketches: `tiling` for reductions with a register tile, `lanewise` for
those along a dense axis, `maps` for elementwise work, and `dependent` for the rest. `shared_tile`
puts a chain of nests under one loop, and `attention` makes a softmax and its products one pass.
"""

from __future__ import annotations

from workbench.analysis.verify import verify
from workbench.ir.program import Kernel
from workbench.schedule.errors import ScheduleError
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import attempt, working_kernel
from workbench.space.cpu.attention import one_pass_sketches
from workbench.space.cpu.intrinsics import IntrinsicRule
from workbench.space.cpu.rules import cautious_sketch, nest_sketches
from workbench.space.cpu.shared_tile import shared_tiles
from workbench.space.online import with_rest
from workbench.space.prepare import prepare
from workbench.space.sketch import Acceptance, Postprocessor, Rule, Sketch
from workbench.target import Target


def all_sketches(kernel: Kernel, target: Target) -> list[Sketch]:
    """Every sketch for a kernel, the likely best first."""
    found: list[Sketch] = []
    seen: set[Kernel] = set()
    for separates, eagerly in ((True, False), (True, True), (False, False)):
        sch = Schedule(kernel, verify_steps=False)
        prepare(sch, separates, eagerly)
        prepared = working_kernel(sch)
        if prepared not in seen:
            seen.add(prepared)
            found += shared_tiles(prepared, target, eagerly) if separates else []
            found += nest_sketches(prepared, target, separates, eagerly)
    passes = one_pass_sketches(kernel, target)
    online = with_rest(passes, kernel, target, all_sketches)
    first, others = (online, []) if all(x.is_sure_gain for x in passes) else ([], online)
    return first + sorted(found + others, key=lambda sketch: sketch.cost(sketch.default()))


RULES: list[Rule] = [all_sketches, IntrinsicRule()]
POSTPROCESSORS: dict[str, Postprocessor] = {}


def schedule_by_default(sch: Schedule, target: Target, accept: Acceptance | None = None) -> None:
    """Schedule whatever is still unscheduled in the kernel being worked on."""

    def apply(sketch: Sketch) -> None:
        sketch.apply(sch, sketch.default())
        if violation := verify(working_kernel(sch)):
            raise ScheduleError(violation.reason)
        if accept:
            accept(sch)

    kernel = working_kernel(sch)
    if not any(attempt(sch, apply, sketch) for sketch in all_sketches(kernel, target)):
        attempt(sch, apply, cautious_sketch(kernel, target))
