"""Separating a reduction's initial store from its updates."""

from __future__ import annotations

from typing import Any

from workbench.analysis.reductions import detach_init, init_obstacle
from workbench.ir.program import Block, Kernel, Loop
from workbench.ir.tree import site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import unique_name
from workbench.schedule.primitive import Rewrite, primitive


def _possible_loops(kernel: Kernel, block: Block) -> list[Loop]:
    if block.init is None:
        raise ScheduleError(f"{block.name} is not a reduction with an init", block)
    return [x for x in site_of(kernel, block).loops if not init_obstacle(kernel, block, x)]


def _suggest_loop(kernel: Kernel, block: Block) -> dict[str, Any]:
    loops = _possible_loops(kernel, block) or site_of(kernel, block).loops
    return {"loop": loops[-1]} if loops else {}


@primitive("decompose {block} at {loop}", _suggest_loop)
def decompose_reduction(kernel: Kernel, block: Block, loop: Loop) -> Rewrite:
    """Move a reduction's init into a block of its own, just before a loop, and give that block.

    The two are named `C_init` and `C_update`. Legal when no reduction loop lies outside `loop`,
    and nothing else under it is affected by the earlier store.
    """
    if block.init is None:
        raise ScheduleError(f"{block.name} is not a reduction with an init", block)
    if reason := init_obstacle(kernel, block, loop):
        raise ScheduleError(
            reason,
            loop,
            alternatives=lambda: [unique_name(kernel, x) for x in _possible_loops(kernel, block)],
            alternatives_are="It would work at",
        )
    return Rewrite(*detach_init(kernel, block, loop))
