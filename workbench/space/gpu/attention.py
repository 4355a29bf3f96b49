"""Attention as one launch, whose scores never leave the chip.

A block of threads takes a block of queries through all the keys. Queries, keys, values and weights
lie in shared memory, and each thread keeps a tile of both products in registers. Threads go along
the keys or the values on x, and along the queries on y.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from workbench.analysis.accesses import accesses
from workbench.analysis.attention import Attention
from workbench.ir.index import flatten
from workbench.ir.program import IteratorKind, Kernel
from workbench.lower.gpu.nodes import WARP
from workbench.schedule.handles import Handle
from workbench.schedule.primitives.packing import operands
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import arrange, block_of, fused
from workbench.space.gpu.launch_cost import launch_cycles
from workbench.space.online import OnlineSketch, Pass, attentions
from workbench.space.sketch import Decisions, numbers, up_to
from workbench.target import Target

#: Instructions for a score, beside its products: for `exp` or the like, and for its other stages.
_FUNCTION, _PASSES = 10, 8
#: The most sums of a product that a thread keeps.
_MOST_TOTALS = 128


class FusedAttention(OnlineSketch):
    is_steepest = True

    def __init__(self, kernel: Kernel, found: Attention, target: Target) -> None:
        super().__init__(kernel, found, target)
        self.knobs = {
            "rows": up_to((8, 16, 32, 64, 128), self.queries),
            "keys": up_to((8, 16, 32, 64, 128), self.keys),
            "x_threads": (8, 16, 32),
            "y_threads": (4, 8, 16, 32),
        }

    def starts(self) -> list[Decisions]:
        every = itertools.product(*self.knobs.values())
        return [min((dict(zip(self.knobs, each, strict=True)) for each in every), key=self.cost)]

    def cost(self, decisions: Decisions) -> float:
        rows, keys, across, down = numbers(decisions, "rows", "keys", "x_threads", "y_threads")
        threads, gpu = across * down, self.target.gpu
        height, scores, values = -(-rows // down), -(-keys // across), -(-self.width // across)
        if height * max(scores, values) > _MOST_TOTALS:
            return math.inf
        instructions = self.depth * (height * scores + 3 * (-(-height // 4) + -(-scores // 4)))
        instructions += keys * (height * values + 3 * (-(-height // 4) + -(-values // 4)))
        instructions += height * (scores * (_FUNCTION * self.functions + _PASSES) + values)
        fetched = keys * (self.depth + self.width)
        instructions += 6 * fetched // threads
        steps = math.ceil(self.keys / keys) * self.live_share(rows)
        busy = steps * instructions * math.ceil(threads / WARP) / gpu.schedulers
        # One thread for each row takes its maximum and its total, while the others wait.
        waiting = gpu.block_cycles + steps * (2 * gpu.memory_latency + 16 * keys)
        shared = (fetched + rows * (self.depth + 2 * keys + 8)) * self.found.top.dtype.bytes
        registers = 40 + height * (scores + values)
        blocks = self.batch * math.ceil(self.queries / rows)
        return launch_cycles(self.target, blocks, threads, registers, shared, busy, waiting)

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        rows, keys, *threads = numbers(decisions, "rows", "keys", "x_threads", "y_threads")
        made = self.begin(sch, keys, rows)
        for name in (*made.stages, made.last):
            self._share(sch, name, made, threads)
        sch.bind(fused(sch, made.outer), "blockIdx.x")

    def _share(self, sch: Schedule, name: str, made: Pass, threads: Sequence[int]) -> None:
        """Share a stage among the threads. Stages with the same axes share them alike."""
        block, own = block_of(sch, name), made.own_loops(sch, name)
        is_by_key = made.key in block.target.variables
        reduced = [own.pop(v) for v in block.iterators_of(IteratorKind.REDUCE) if v in own]
        lane, others = own.pop(made.lane, None), [*own.values()]
        if lane is None or not others:
            spatial = [*others, *filter(None, [lane])] or [sch.add_unit_loop(name)]
            arrange(sch, name, [*spatial, *reduced])
            _in_turns(sch, fused(sch, spatial), threads)
            return
        if reduced:
            order = [*reduced, *others, lane]
            arrange(sch, name, order)
            self._fetch(sch, name, made, order[0], threads)
        is_held = bool(reduced) and is_by_key
        result = sch.cache_write(name, 0, "local") if is_held else None
        x, columns = sch.split(others[-1], [threads[0], None])
        y, rows = sch.split(lane, [threads[1], None])
        arrange(sch, name, [y, x, *reduced, *others[:-1], rows, columns])
        if result is not None:
            sch.reverse_compute_at(result, x, True)
        if is_by_key:
            _pad(sch, result or name)
        elif name != made.last and not block.loads:
            sch.set_scope(name, 0, "local")
        for loop in (*others[:-1], rows, columns, *(sch.get_loops(result)[-2:] if result else ())):
            sch.unroll(loop)
        sch.bind(y, "threadIdx.y")
        sch.bind(x, "threadIdx.x")

    def _fetch(
        self, sch: Schedule, name: str, made: Pass, place: Handle, threads: Sequence[int]
    ) -> None:
        """Bring the operands of a product that threads have in common into shared memory."""
        block = block_of(sch, name)
        own = {block_of(sch, each).buffer for each in made.stages}
        moving = {*block.iterators[len(made.outer) :]} - {made.key_block}
        for operand, load in reversed(list(enumerate(operands(block)))):
            if load.buffer not in own and load.variables & moving and moving - load.variables:
                is_kept = made.key_block in {*block.iterators} - load.variables
                copy = sch.pack(name, operand, made.key_blocks if is_kept else place)
                sch.set_scope(copy, 0, "shared")
                made_copy = block_of(sch, copy.name)
                rank = len(made_copy.buffer.shape)
                if rank > 1:
                    _pad(sch, copy)
                # Neighbouring threads read neighbouring elements, whichever way the copy lies.
                source = next(each for each in accesses(made_copy) if not each.writes)
                address = flatten(source.indices, source.buffer.shape)
                loops = sch.get_loops(copy)[-rank:]
                loops.sort(key=lambda each: -abs(address.stride(sch.get(each).var) or 0))
                arrange(sch, copy.name, loops)
                _in_turns(sch, fused(sch, loops), threads)


def _pad(sch: Schedule, block: Handle | str) -> None:
    """Threads write down its columns. Padding spreads those over the banks, and keeps alignment."""
    sch.storage_align(block, 0, -2, 8, 4)


def _in_turns(sch: Schedule, loop: Handle, threads: Sequence[int]) -> None:
    """Give neighbouring iterations to neighbouring threads."""
    _, y, x = sch.split(loop, [None, threads[1], threads[0]])
    sch.bind(y, "threadIdx.y")
    sch.bind(x, "threadIdx.x")


def fused_attention(kernel: Kernel, target: Target) -> list[OnlineSketch]:
    """The sketch for the first attention in a kernel that is still unscheduled, if there is one."""
    first = itertools.islice(attentions(kernel, target), 1)
    return [FusedAttention(kernel, found, target) for found in first]
