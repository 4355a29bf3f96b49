"""Steps that bring the loops of a nest into shape before one of them takes the lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from workbench.analysis.lifetimes import scratch_buffers
from workbench.analysis.recurrences import reduces
from workbench.ir.program import Block, Kernel, Loop, LoopKind, Statement, blocks_in
from workbench.ir.tree import site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import attempt, cut_into_runs, working_kernel
from workbench.space.cpu.dependent.facts import is_independent, is_scatter, only_loop
from workbench.space.cpu.nests import arithmetic
from workbench.space.prepare import distribute

#: A loop this short is unrolled, and never has the lanes to itself.
SHORT = 4
#: Unrolling stops before a loop has this many cycles of arithmetic in its body.
MAX_UNROLLED = 160
RUN_UNIT = 64


def may_be_freed(kernel: Kernel, loop: Loop) -> bool:
    """Whether a loop's iterations are independent, or may become so with copies of their own."""
    return loop.extent > 1 and bool(
        is_independent(kernel, loop) or scratch_buffers(kernel, loop) or reduces(kernel, loop)
    )


def privatize_scratch(sch: Schedule, loop: Loop | Handle) -> None:
    for buffer in scratch_buffers(working_kernel(sch), sch.get(loop)):
        attempt(sch, sch.privatize, loop, buffer.name)


def factored(sch: Schedule, loop: Handle, axis: int) -> Loop:
    """A reduction loop with partial results for each iteration. Gives the loop that makes them."""
    variable = sch.get(loop).var
    partial = sch.get(sch.rfactor(loop, axis))
    around = site_of(working_kernel(sch), partial).loops
    return next(each for each in around if each.var == variable)


def in_runs(sch: Schedule, loop: Loop, count: int) -> Loop:
    """Cut a reduction into runs with results of their own. Gives the loop over the runs."""
    count = min(count, loop.extent)
    if any(map(is_scatter, blocks_in(loop.body))):
        runs: Loop = sch.get(sch.private_bins(loop, count))
    else:
        # Whole groups of rows, or whole strips, so that only the last run has an edge.
        has_loops = any(isinstance(each, Loop) for each in loop.body)
        unit = 1 if loop.extent < RUN_UNIT * count else RUN_UNIT // 8 if has_loops else RUN_UNIT
        length = -(-loop.extent // (count * unit)) * unit
        run = cut_into_runs(sch, loop, count, length, unit)
        if run is None:
            raise ScheduleError("the loop is too short to cut")
        runs = factored(sch, run, 0)
    if not is_independent(working_kernel(sch), runs):
        raise ScheduleError("the runs depend on each other")
    return runs


def in_batches(sch: Schedule, loop: Loop, size: int, steps: int) -> None:
    """Work out a batch of places in the lanes, and then store to them one by one."""
    first = next(n for n, each in enumerate(loop.body) if any(map(is_scatter, blocks_in([each]))))
    rest: list[Loop | Handle] = [loop]

    def part() -> None:
        batch = sch.split(loop, [None, size])[1] if size < loop.extent else loop
        places, stores = sch.fission(batch, sch.get(batch).body[first - 1])
        sch.vectorize(places)
        rest.append(stores)

    if first and size > 1:
        attempt(sch, part)
    unroll_inside(sch, [sch.get(rest[-1])], 1, steps, 1)


def jam(sch: Schedule, loop: Loop, rows: int) -> None:
    """Have some iterations of a loop go through the long loops inside it together."""
    _sink(sch, sch.get(sch.split(loop, [None, rows])[1]))


def _sink(sch: Schedule, loop: Loop) -> None:
    if inner := only_loop(loop):
        if inner.extent > SHORT and attempt(sch, sch.reorder, inner, loop):
            _sink(sch, sch.get(loop))
    elif any(isinstance(each, Loop) and each.extent > SHORT for each in loop.body):
        pieces: list[Handle | Statement] = []
        if not attempt(sch, lambda: pieces.extend(sch.fission(loop))):
            attempt(sch, lambda: pieces.extend(distribute(sch, loop)))
        for piece in pieces if len(pieces) > 1 else ():
            _sink(sch, sch.get(piece))


def unroll_inside(
    sch: Schedule, body: Sequence[Statement], short: int, steps: int, vectors: int
) -> float:
    """Unroll the short loops from the inside out, and then the next by `steps`, as code allows.

    Gives the cycles of the straight code that the body has become. Infinite if it holds a loop.
    """
    total = 0.0
    for each in body:
        if isinstance(each, Block):
            total += arithmetic(each) * vectors
            continue
        size = unroll_inside(sch, each.body, short, steps, vectors)
        count = each.extent if each.extent <= max(short, steps) else steps
        while count > 1 and count * size > MAX_UNROLLED:
            count = min(count // 2, steps)
        if each.kind is LoopKind.SERIAL and count > 1:
            sch.unroll(each if count == each.extent else sch.split(each, [None, count])[1])
        total += size * count if count == each.extent else math.inf
    return total
