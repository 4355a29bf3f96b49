"""Finding a loop for the vector lanes of each block in a nest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from workbench.analysis.accesses import Access, accesses
from workbench.analysis.updates import update_of
from workbench.backends.llvm.transposes import RUN
from workbench.ir.expr import Load
from workbench.ir.index import Var
from workbench.ir.program import Block, Kernel, Loop, LoopKind, blocks_in
from workbench.ir.tree import site_of
from workbench.lower.tiles import MAX_VECTORS
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import attempt, blocks_by_name, is_typical, tiled, working_kernel
from workbench.space.cpu.dependent.facts import (
    footprint,
    guards_of,
    is_independent,
    is_scatter,
    lanes_for,
    loops_in,
    reducing_loops,
    runs,
    stride,
)
from workbench.space.cpu.nests import arithmetic
from workbench.space.cpu.tile_cost import CROWDED_GAP
from workbench.target import Target

#: A sum goes into the lanes only if it has this many registers of terms.
LONG_SUM = 6
#: A block that runs so much less often than another is not worth the time to compile vectors.
NEGLIGIBLE, MINOR = 1 / 2500, 1 / 30
#: The cycles that a store costs besides, if the data choose its place.
SCATTER = 1.5


class LaneChoices(NamedTuple):
    #: For a loop with others inside: "inside" moves it there, "in place" does not, and "by size"
    #: moves it if the nest walks through more than the cache holds. "no" leaves all scalar.
    placement: str = "by size"
    #: The registers that run side by side where it stays in place, or over a sum.
    vectors: int = 4
    #: The iterations that move inside together.
    strip: int = 256


@lru_cache(maxsize=64)
def irregular_share(loop: Loop) -> float:
    """The share of a loop's accesses that would be neither dense nor the same in all lanes."""
    strides = [stride(x, loop.var) for block in blocks_in(loop.body) for x in accesses(block)]
    return sum(each not in (0, 1, -1) for each in strides) / len(strides)


def strip_width(extent: int, target: Target, most: int) -> int:
    """Whole cache lines, and few enough of them that each thread gets several strips."""
    return max(min(most, -(-extent // (16 * 4 * target.threads)) * 16), 32)


def vectorize_blocks(
    sch: Schedule, names: Sequence[str], depth: int, target: Target, choices: LaneChoices
) -> None:
    """Give lanes to some blocks, from their loops inside the outer `depth`."""
    kernel = working_kernel(sch)
    known = blocks_by_name(kernel)
    heaviest_first = sorted((known[name] for name in names), key=lambda x: -runs(kernel, x))
    least = NEGLIGIBLE * max(runs(kernel, block) for block in kernel.blocks)
    heaviest_first = [block for block in heaviest_first if runs(kernel, block) > least]
    for name in [block.name for block in heaviest_first] if choices.placement != "no" else ():
        _Lanes(sch, depth, target, choices).give(name)


class _Lanes(NamedTuple):
    sch: Schedule
    depth: int
    target: Target
    choices: LaneChoices

    def give(self, name: str) -> None:
        sch, kernel = self.sch, working_kernel(self.sch)
        if (block := blocks_by_name(kernel).get(name)) is None:
            return  # It was cut into pieces along with a neighbour.
        around = site_of(kernel, block).loops[self.depth :]
        loops = [loop for loop in reversed(around) if loop.extent >= 4]
        if not loops or any(loop.kind is not LoopKind.SERIAL for loop in around):
            return
        innermost = loops[0]
        free = [
            loop
            for loop in sorted(loops, key=irregular_share)
            if all(each.kind is LoopKind.SERIAL for each in loops_in(loop))
            and (irregular_share(loop) <= 0.5 or not _bounds_another(loop))
        ]
        for loop in free:
            if irregular_share(loop) <= 0.5 and self.spread(loop):
                return
        if irregular_share(innermost) <= 0.5 and innermost is around[-1]:
            is_sum = any(innermost is each for each in reducing_loops(kernel, block))
            if is_sum and innermost.extent < LONG_SUM * lanes_for(block, self.target):
                return
            if attempt(sch, self.partial_sums if is_sum else self.in_pieces, innermost):
                return
        # Fetching lane by lane still pays, above all where the innermost loop waits for itself.
        for loop in () if _is_too_costly(kernel, block, innermost) else free:
            if irregular_share(loop) > 0.5 and self.spread(loop):
                return

    def spread(self, loop: Loop) -> bool:
        kernel = working_kernel(self.sch)
        return is_independent(kernel, loop) and attempt(self.sch, self._spread, loop)

    def _spread(self, loop: Loop) -> None:
        sch, choices = self.sch, self.choices
        if not any(isinstance(each, Loop) for each in loop.body):
            # In straight code, each statement would keep a register for every vector of the loop.
            lanes = lanes_for(loop, self.target)
            is_crowded = len(loop.body) > 2 and 2 * lanes < loop.extent <= MAX_VECTORS * lanes
            sch.vectorize(sch.split(loop, [None, 2 * lanes])[1] if is_crowded else loop)
            return
        is_dense = irregular_share(loop) <= 0.5
        is_large = footprint(loop) > self.target.processor.caches[1]
        moves = ("inside", "by size") if is_large else ("inside",)
        # Lanes that step through inner loops together need those to have the same bounds.
        if _bounds_another(loop) or (is_dense and choices.placement in moves):
            width = strip_width(loop.extent, self.target, choices.strip)
            self._innermost(tiled(sch, loop, [width])[1])
        else:
            vectors = choices.vectors if is_dense else max(choices.vectors // 2, 1)
            sch.vectorize(tiled(sch, loop, [vectors * lanes_for(loop, self.target)])[1])

    def _innermost(self, handle: Handle | Loop | None) -> None:
        """Move a loop inside all others, and vectorize it there."""
        sch = self.sch
        loop = sch.get(handle)
        if not any(isinstance(each, Loop) for each in loop.body):
            sch.vectorize(handle)
        elif len(loop.body) == 1:
            sch.reorder(loop.body[0], handle)
            self._innermost(handle)
        else:
            # Blocks that follow each other stay together.
            first = next(n for n, each in enumerate(loop.body) if isinstance(each, Loop))
            for piece in sch.fission(handle, loop.body[max(first - 1, 0)]):
                self._innermost(piece)

    def in_pieces(self, loop: Loop) -> None:
        for piece in self.sch.split_at(loop):
            if self.sch.get(piece).extent > 1:
                self.sch.vectorize(piece)

    def partial_sums(self, loop: Loop) -> None:
        sch, lanes = self.sch, lanes_for(loop, self.target)
        vectors = max(min(self.choices.vectors, loop.extent // (4 * lanes)), 1)
        _, lane = sch.split(loop, [None, vectors * lanes])
        before = len(working_kernel(sch).blocks)
        partial = sch.rfactor(lane, -1)
        if len(working_kernel(sch).blocks) > before + 1:
            raise ScheduleError("each lane would get a copy of the whole buffer")
        sch.vectorize(sch.get_loops(partial)[-1])
        sch.unroll(lane)


def _is_too_costly(kernel: Kernel, block: Block, innermost: Loop) -> bool:
    """Whether lanes fetched one by one gain too little for the code that open sizes need."""
    if not is_typical(kernel):
        return False
    is_light = arithmetic(block) < len(block.loads) and is_independent(kernel, innermost)
    return is_light or runs(kernel, block) < MINOR * max(runs(kernel, x) for x in kernel.blocks)


def _bounds_another(loop: Loop) -> bool:
    inner = {each.var for each in loops_in(loop)} - {loop.var}
    return any(
        loop.var in guard.variables and guard.variables & inner
        for block in blocks_in(loop.body)
        for guard in guards_of(block)
    )


def _fetch_cycles(access: Access, lane: Var, unrolled: Sequence[Var], lanes: int) -> float:
    """Rough cycles to load or store one register of elements."""
    step = stride(access, lane)
    if step is None:
        return 1.5 * lanes
    if abs(step) <= RUN:
        return max(0.5 * abs(step) * (abs(step) > 1), 0.25)
    is_turned = not access.writes and not access.indices[-1].variables.isdisjoint(unrolled)
    size = access.buffer.dtype.bytes
    if is_turned:
        return lanes * size / (3 * RUN)
    return lanes * (0.6 if step * size % CROWDED_GAP else 1.5)


def cycles_of(kernel: Kernel, block: Block, target: Target) -> float:
    """Rough cycles of one thread for all runs of a block, as it is scheduled."""
    loops, found = site_of(kernel, block).loops, accesses(block)
    vector = next((loop for loop in loops if loop.kind is LoopKind.VECTORIZED), None)
    lanes = min(lanes_for(block, target), vector.extent) if vector else 1
    rolled = (x for x in reversed(loops) if x.kind is LoopKind.SERIAL and x.extent > 1)
    step = next(rolled, None)
    inside = loops[len(site_of(kernel, step).loops) :] if step else ()
    unrolled = [loop.var for loop in inside if loop.kind is LoopKind.UNROLLED]
    fetches = 0.0
    for access in found:
        cycles = _fetch_cycles(access, vector.var, unrolled, lanes) if vector else 0.25
        moving = Load(access.buffer, access.indices).variables
        is_held = step is not None and step.var not in moving and cycles < 1
        fetches += (
            0 if is_held else cycles / math.prod(v.extent for v in unrolled if v not in moving)
        )
    cycles = arithmetic(block) + fetches / 2 + SCATTER * is_scatter(block)
    written = Load(block.buffer, found[-1].indices).variables
    if step and update_of(block) and step.var not in written:
        # Each update waits for the last one, unless enough others come between them.
        chains = math.prod(v.extent for v in unrolled if v in written) * len(blocks_in(step.body))
        chains *= vector.extent // lanes if vector else 1
        cycles = max(cycles, target.processor.latency / chains)
    return cycles / lanes * runs(kernel, block)
