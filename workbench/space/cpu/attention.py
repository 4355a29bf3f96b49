"""Attention in one pass over the keys, with a query in each lane.

for batch, blocks of queries:       in parallel
    pack the queries, turned
    for blocks of keys:
        scores[key, query], by register tiles
        maxima, weights and totals
        mixed[value, query], by register tiles
    the result, turned back

So maxima and sums never cross lanes, and keys and values are broadcast from where they lie.
"""

from __future__ import annotations

import itertools
import math

from workbench.analysis.attention import Attention
from workbench.ir.expr import loads
from workbench.ir.index import flatten
from workbench.ir.program import IteratorKind, Kernel, LoopKind, Statement, blocks_in
from workbench.ir.tree import site_of
from workbench.schedule.handles import Handle
from workbench.schedule.primitives.packing import operands
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import arrange, attempt, block_of, present, tiled, working_kernel
from workbench.space.cpu.block_sketch import run_in_parallel
from workbench.space.cpu.maps import schedule_map
from workbench.space.online import OnlineSketch, Pass, attentions
from workbench.space.sketch import Decisions, numbers, up_to
from workbench.target import Target

#: Rough cycles for a vector of scores: for `exp` or the like, and for its maximum and its sum.
_FUNCTION, _PASSES = 8.0, 3.0


class QueryLanes(OnlineSketch):
    def __init__(self, kernel: Kernel, found: Attention, target: Target) -> None:
        super().__init__(kernel, found, target)
        self.lanes = target.lanes(found.top.dtype.bytes)
        most = math.ceil(self.queries / self.lanes)
        self.knobs = {
            "vectors": up_to((1, 2, 3, 4, 6), most),
            "keys": up_to((16, 32, 48, 64, 96, 128, 192, 256), self.keys),
            "key_tile": up_to((2, 3, 4, 5, 6, 8, 12), self.keys),
            "value_tile": up_to((2, 3, 4, 5, 6, 8, 12), self.width),
            "unroll": (1, 2, 4),
            "copy": ("no", "values", "both"),
            "merge": (1, 0),
            "prefetch": (1, 0),
            "parallel": (1, 0) if target.threads > 1 else (0,),
        }
        read = [found.score, *(each.term for each in found.sums.values())]
        types = {load.dtype for each in read for load in loads(each)}
        is_narrow = any(each.is_float and each.bits < found.top.dtype.bits for each in types)
        is_tested = any(
            found.query in each.tested.variables or loads(each.tested)
            for each in found.sums.values()
        )
        #: A narrow operand is best widened once, and one under a test be where any read is safe.
        self.best_copy = "both" if is_narrow else "values" if is_tested else "no"
        self.shares = {n: self.live_share(int(n) * self.lanes) for n in self.knobs["vectors"]}

    def _step(self, vectors: int, tile: int) -> float:
        """Cycles for one step of a register tile's sum."""
        processor = self.target.processor
        if vectors * tile + vectors + 1 > processor.vector_registers:
            return math.inf
        return max(vectors * tile / 2, (vectors + tile) / 1.5, processor.latency + 1)

    def _product(self, vectors: int, tile: int, extent: int, steps: int) -> float:
        """Cycles for `extent` sums of some steps, in each lane of a block."""
        heights = [tile] * (extent // tile) + [extent % tile] * (extent % tile > 0)
        cycles = sum(self._step(vectors, n) * steps + vectors * n + 10 for n in heights)
        # An edge tile doubles the code, and the versions that a mask's edge needs.
        return cycles * (1.03 if extent % tile else 1.0)

    def cost(self, decisions: Decisions) -> float:
        vectors, keys, key_tile, value_tile, unroll = numbers(
            decisions, "vectors", "keys", "key_tile", "value_tile", "unroll"
        )
        processor, size = self.target.processor, self.found.top.dtype.bytes
        rows, keys = vectors * self.lanes, min(keys, self.keys)
        block = self._product(vectors, key_tile, keys, self.depth) if self.depth else 0.0
        block += self._product(vectors, value_tile, self.width, keys)
        block += vectors * (keys * (_FUNCTION * self.functions + _PASSES) + self.width + 40)
        # Keys and values come in order, so most of their time is hidden.
        block += keys * (self.depth + self.width) * size / processor.near_bytes / 4
        kept = (2 * keys + self.depth + self.width) * rows * size
        block *= 1 + 0.04 * (kept > 0.7 * processor.caches[0]) + 0.002 * (unroll != 1)
        block *= 1 + 0.06 * (not decisions["merge"]) + 0.02 * (not decisions["prefetch"])
        block *= 1.0 if decisions["copy"] == self.best_copy else 1.1
        blocks = self.keys / keys * self.shares[vectors] * (1.03 if self.keys % keys else 1.0)
        task = blocks * block + 3 * vectors * (self.depth + self.width)
        if self.found.live and keys % rows:
            task *= 1.05  # The edge of a mask crosses more blocks.
        tasks = self.batch * math.ceil(self.queries / rows)
        if not decisions["parallel"]:
            return task * tasks
        return task * (math.ceil(tasks / self.target.threads) + 0.06) + processor.dispatch_cycles

    def starts(self) -> list[Decisions]:
        """The two sides of a register tile only make sense together."""
        first = {name: values[0] for name, values in self.knobs.items()}
        first["keys"] = min(self.knobs["keys"], key=lambda value: abs(int(value) - 64))
        names = ("vectors", "key_tile", "value_tile")
        tiles = itertools.product(*(self.knobs[name] for name in names))
        return [min(({**first, **dict(zip(names, x, strict=True))} for x in tiles), key=self.cost)]

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        vectors, keys = numbers(decisions, "vectors", "keys")
        made = self.begin(sch, keys, vectors * self.lanes)
        #: The outermost loop of each stage that goes through the keys, and whether in tiles.
        walks: dict[int, bool] = {}
        for name in made.stages:
            if made.lane in block_of(sch, name).iterators:
                walks |= self._in_lanes(sch, name, made, decisions)
        schedule_map(sch, made.last, self.target, may_be_parallel=False)
        body = sch.get(made.key_blocks).body if decisions["merge"] else ()
        for is_walk, run in itertools.groupby(body, lambda each: each.id in walks):
            if is_walk and len(loops := [(each, walks[each.id]) for each in run]) > 1:
                attempt(sch, self._merge, sch, loops, int(decisions["key_tile"]))
        if decisions["parallel"]:
            run_in_parallel(sch, made.outer, self.target.threads)
        if decisions["prefetch"]:
            self._prefetch(sch, made)

    def _in_lanes(
        self, sch: Schedule, name: str, made: Pass, decisions: Decisions
    ) -> dict[int, bool]:
        block, own = block_of(sch, name), made.own_loops(sch, name)
        key = own.get(made.key)
        reduced = [own.pop(v) for v in block.iterators_of(IteratorKind.REDUCE) if v in own]
        lanes = own.pop(made.lane)
        others = [*own.values()]
        order: list[Handle | None] = [*others, *reduced, lanes]
        unrolled: list[Handle | None] = []
        if reduced and others:
            is_score = others[-1] is key
            if decisions["copy"] == "both" or (decisions["copy"] == "values" and not is_score):
                self._copy_shared(
                    sch, name, made, [*others, *reduced] if is_score else [*reduced, *others]
                )
            tile = decisions["key_tile" if is_score else "value_tile"]
            tiles, rows = tiled(sch, others[-1], [int(tile)])
            steps, part = reduced[-1], None
            if (count := int(decisions["unroll"])) > 1 and sch.get(steps).extent % count == 0:
                steps, part = tiled(sch, steps, [count])  # type: ignore[assignment]
            unrolled = [part, rows]
            order = [*others[:-1], tiles, steps, *unrolled, lanes]
        arrange(sch, name, order)

        # An operand with a row for each query, as the queries and a mask have, is turned.
        first = present(order)[0]
        for operand, load in reversed(list(enumerate(operands(block_of(sch, name))))):
            if flatten(load.indices, load.buffer.shape).stride(made.lane) not in (0, 1):
                is_kept = made.key_block in {*block.iterators} - load.variables
                attempt(sch, self._pack, sch, name, operand, made.key_blocks if is_kept else first)
        for loop in present(unrolled):
            sch.unroll(loop)
        sch.vectorize(lanes)
        if unrolled:
            return {first.id: True} if others == [key] and first is order[0] else {}
        return {first.id: False} if first is key else {}

    def _copy_shared(self, sch: Schedule, name: str, made: Pass, order: list[Handle]) -> None:
        """Copy a block's keys or values, row by row, for all the lanes to share."""
        arrange(sch, name, [*order, made.own_loops(sch, name)[made.lane]])
        for operand, load in enumerate(operands(block_of(sch, name))):
            if made.lane not in load.variables and made.key in load.variables:
                attempt(sch, self._pack, sch, name, operand, order[0])

    def _pack(self, sch: Schedule, name: str, operand: int, place: Handle) -> None:
        copy = sch.pack(name, operand, place).name
        # Bytes cannot be turned in registers, and gathering them takes seconds to compile.
        if block_of(sch, copy).buffer.dtype.bytes > 1:
            schedule_map(sch, copy, self.target, may_be_parallel=False)

    def _merge(self, sch: Schedule, loops: list[tuple[Statement, bool]], tile: int) -> None:
        """One loop for neighbouring stages, so that a slow chain of one hides behind another."""
        merged = []
        for loop, is_tiled in loops:
            if not is_tiled and any(each for _, each in loops):
                loop, rows = sch.split(loop, [None, tile])
                sch.unroll(rows)
            merged.append(loop)
        sch.merge(*merged)

    def _prefetch(self, sch: Schedule, made: Pass) -> None:
        """Ask early for the next tile of keys, and for the next block's queries and results."""
        kernel = working_kernel(sch)
        around = site_of(kernel, sch.get(made.key_blocks)).loops
        ahead = [self.found.result.target.buffer]
        for block in blocks_in(around[-1].body):
            inputs = [each.buffer for each in block.loads if each.buffer in kernel.params]
            own = site_of(kernel, block).loops[len(around) :]
            if own and own[0].id != made.key_blocks.id:
                ahead += inputs
            elif block.init is not None and own[1].kind is LoopKind.SERIAL:
                for buffer in inputs:
                    attempt(sch, sch.prefetch, own[1], buffer.name)
        for buffer in dict.fromkeys(ahead):
            attempt(sch, sch.prefetch, around[-1], buffer.name)


def one_pass_sketches(kernel: Kernel, target: Target) -> list[OnlineSketch]:
    """The sketch for the first attention in a kernel that is still unscheduled, if there is one."""
    return [QueryLanes(kernel, x, target) for x in itertools.islice(attentions(kernel, target), 1)]
