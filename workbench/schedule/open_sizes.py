"""What a step has to keep where sizes or data decide lengths: an end to each loop and temporary."""

from __future__ import annotations

import math

from workbench.analysis.accesses import uses
from workbench.analysis.exits import has_data_loops, is_ended_by_data
from workbench.analysis.fitting import fitted, with_ends
from workbench.ir.expr import Buffer, loads
from workbench.ir.index import LONG, Div, Index, Mod
from workbench.ir.limits import loop_stop
from workbench.ir.node import per_node
from workbench.ir.program import Block, Kernel, Loop, blocks_in
from workbench.ir.sizes import sizes_in
from workbench.ir.tree import all_loops, site_of
from workbench.schedule.errors import ScheduleError

_HINT = (
    "Split an open loop as [None, ...] first, and take the step on the parts of fixed length. "
    "Open loops need no fusing to share threads: each can be parallel."
)


@per_node
def _unbounded_loops(kernel: Kernel) -> list[Loop]:
    return [
        loop
        for loop in all_loops(kernel)
        if loop.extent >= LONG and loop_stop(loop, site_of(kernel, loop).variables) is None
    ]


def endless_loops(kernel: Kernel) -> list[Loop]:
    return [loop for loop in _unbounded_loops(kernel) if not is_ended_by_data(loop)]


def is_open(kernel: Kernel, loop: Loop) -> bool:
    """Whether only a call tells the length of a loop."""
    if loop.extent < LONG:
        return False
    stop = loop_stop(loop)
    return bool(stop.terms) if stop else is_ended_by_data(loop)


def known_size(kernel: Kernel, buffer: Buffer) -> int:
    """The elements of a new temporary, with one for each axis that a call will give a length."""
    return math.prod(x for x in buffer.shape if x < LONG or not sizes_in(kernel))


def open_refusal(loop: Loop, consequence: str) -> ScheduleError:
    return ScheduleError(f"the length of {loop.name} is open, so {consequence}", loop, hint=_HINT)


def _has_long_number(index: Index) -> bool:
    return abs(index.constant) >= LONG or any(
        abs(factor) >= LONG
        or (isinstance(atom, Div | Mod) and (atom.divisor >= LONG or _has_long_number(atom.inner)))
        for atom, factor in index.terms
    )


def _counts_on_length(kernel: Kernel) -> Block | None:
    """A block whose place or elements go by the greatest length of something open."""
    for block in kernel.blocks:
        indices = (x for load in (block.target, *block.loads) for x in load.indices)
        if any(map(_has_long_number, (*block.bindings, *indices))):
            return block
    return None


def _unmeasured(kernel: Kernel) -> list[Buffer]:
    """The temporaries with an axis that has the greatest length at every size.

    An axis along a loop that data ends has no other, and lowering keeps one element of it.
    """

    def follows_data(buffer: Buffer, axis: int) -> bool:
        return any(
            loop.var in use.access.indices[axis].variables and is_ended_by_data(loop)
            for use in uses(kernel)[buffer]
            for loop in use.site.loops
        )

    return [
        buffer
        for buffer in kernel.temporaries
        for axis, length in enumerate(buffer.lengths)
        if not length.terms and length.constant >= LONG and not follows_data(buffer, axis)
    ]


def kept_open(before: Kernel, after: Kernel) -> Kernel:
    """The result of a step, cut to the open sizes. Refuses one that only a fixed length allows."""
    if after is before or (not sizes_in(before) and not has_data_loops(before)):
        return after
    if (block := _counts_on_length(after)) and not _counts_on_length(before):
        raise ScheduleError(
            f"{block.name} would need the length of a loop or an axis as a number, and only a call "
            "tells that",
            block,
            hint=_HINT,
        )
    after = fitted(after, before)
    if len(vast := _unmeasured(after)) > len(_unmeasured(before)):
        reason = f"cannot prove how long {vast[-1].name} has to be at each size"
        raise ScheduleError(reason, hint=_HINT, is_certain=False)
    for loop in reversed(endless_loops(after)):
        after = with_ends(after, site_of(after, loop).node)
    if len(endless := endless_loops(after)) <= len(endless_loops(before)):
        return after
    loop = endless[-1]
    if any(loads(block.condition) for block in blocks_in(loop.body)):
        raise ScheduleError(
            f"data decides where {loop.name} ends, and after the step no one test would tell that "
            "for all that runs under it",
            loop,
            hint="Keep the loops that its end depends on outside it, where they can be split, run "
            "in parallel and vectorized.",
        )
    raise open_refusal(loop, "after the step nothing would tell where it ends")
