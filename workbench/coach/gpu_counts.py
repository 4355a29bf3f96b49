"""The emulator's estimate of a kernel, even of one that a GPU could not run yet."""

from __future__ import annotations

from typing import Any

from workbench.analysis.accesses import accesses
from workbench.analysis.work import expression_operations, points
from workbench.backends.emulator.counts import lone_thread_estimate
from workbench.coach.subject import Sizes
from workbench.ir.program import Kernel, as_kernel, blocks_in
from workbench.runtime.arguments import at_sizes
from workbench.runtime.emulated import SAMPLED_BLOCKS, EmulatedExecutable
from workbench.schedule.schedule import Schedule
from workbench.space.gpu.binding import bind_rest, unbound_nests
from workbench.target import Target


def estimated(kernel: Kernel, target: Target, sizes: Sizes) -> tuple[float, dict[str, Any] | None]:
    """The estimate and the counts. A nest with no bound loop is one thread's, and has none."""
    sch = Schedule(at_sizes(kernel, dict(sizes)))
    unbound = blocks_in(unbound_nests(sch))
    alone = sum(
        lone_thread_estimate(
            points(x) * expression_operations(x.value), points(x) * len(accesses(x))
        )
        for x in unbound
    )
    if len(unbound) == len(kernel.blocks):
        return alone, None
    bind_rest(sch)
    counts = EmulatedExecutable(as_kernel(sch), target).counts(blocks=SAMPLED_BLOCKS)
    return max(counts["estimate"], 1.0) + alone, None if unbound else counts
