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
from typing import NamedTuple

from workbench.analysis.attention import Attention
from workbench.ir.expr import loads
from workbench.ir.index import Var, flatten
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
#: Instructions that a core keeps up in a cycle. So a tile with fewer loads is faster.
_ISSUED = 3


class _Walk(NamedTuple):
    """The outermost loop of a stage: what it goes through, and in tiles of what size, if any."""

    axis: Var
    tile: int | None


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
            "prefetch": (0, 1),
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

    @property
    def is_sure_gain(self) -> bool:
        """Whether it beats separate stages, whose costs leave out the trips of the scores."""
        return bool(self.depth and self.width) and self.queries >= self.lanes

    def _step(self, vectors: int, tile: int) -> float:
        """Cycles for one step of a register tile's sum."""
        processor = self.target.processor
        if vectors * tile + vectors + 1 > processor.vector_registers:
            return math.inf
        products, reads = vectors * tile, vectors + tile
        issued = (products + reads + 2) / _ISSUED
        return max(products / 2, reads / 1.5, issued, processor.latency + 1)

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
        doublings = min(max(math.log2(kept / (0.7 * processor.caches[0])), 0), 3)
        block *= 1 + 0.04 * doublings + 0.002 * (unroll != 1)
        block *= 1 + 0.06 * (not decisions["merge"]) + 0.02 * int(decisions["prefetch"])
        block *= 1.0 if decisions["copy"] == self.best_copy else 1.1
        blocks = self.keys / keys * self.shares[vectors] * (1.03 if self.keys % keys else 1.0)
        task = blocks * block + 3 * vectors * (self.depth + self.width)
        if self.found.live and keys % rows:
            task *= 1.05  # The edge of a mask crosses more blocks.
        # A last block of few queries has fewer vectors, but as many broadcasts.
        whole, rest = divmod(math.ceil(self.queries / self.lanes), vectors)
        task *= (whole + bool(rest) * (rest + 0.5) / (vectors + 0.5)) / (whole + bool(rest))
        task *= 1.03 if self.queries % rows else 1.0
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
        walks: dict[int, _Walk] = {}
        for name in made.stages:
            if made.lane in block_of(sch, name).iterators:
                walks |= self._in_lanes(sch, name, made, decisions)
        schedule_map(sch, made.last, self.target, may_be_parallel=False)
        body = sch.get(made.key_blocks).body if decisions["merge"] else ()
        for axis, run in itertools.groupby(body, lambda x: x.id in walks and walks[x.id].axis):
            if axis and len(loops := [(each, walks[each.id].tile) for each in run]) > 1:
                attempt(sch, self._merge, sch, loops)
        if decisions["parallel"]:
            run_in_parallel(sch, made.outer, self.target.threads)
        if decisions["prefetch"]:
            self._prefetch(sch, made)

    def _in_lanes(
        self, sch: Schedule, name: str, made: Pass, decisions: Decisions
    ) -> dict[int, _Walk]:
        block, own = block_of(sch, name), made.own_loops(sch, name)
        key, variables = own.get(made.key), {loop: v for v, loop in own.items()}
        reduced = [own.pop(v) for v in block.iterators_of(IteratorKind.REDUCE) if v in own]
        lanes = own.pop(made.lane)
        others = [*own.values()]
        order: list[Handle | None] = [*others, *reduced, lanes]
        unrolled: list[Handle | None] = []
        tile = None
        if reduced and others:
            is_score = others[-1] is key
            if decisions["copy"] == "both" or (decisions["copy"] == "values" and not is_score):
                self._copy_shared(
                    sch, name, made, [*others, *reduced] if is_score else [*reduced, *others]
                )
            tile = int(decisions["key_tile" if is_score else "value_tile"])
            tiles, rows = tiled(sch, others[-1], [tile])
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
        if len(others) > 1 or first is not order[0] or first is lanes:
            return {}
        return {first.id: _Walk(variables[[*others, *reduced][0]], tile)}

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

    def _merge(self, sch: Schedule, loops: list[tuple[Statement, int | None]]) -> None:
        """One loop for neighbouring stages, so that one finds the other's tile in registers."""
        merged, tile = [], max(each or 0 for _, each in loops)
        for loop, own in loops:
            if tile and not own:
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


def one_pass_sketches(kernel: Kernel, target: Target) -> list[QueryLanes]:
    """The sketch for the first attention in a kernel that is still unscheduled, if there is one."""
    return [QueryLanes(kernel, x, target) for x in itertools.islice(attentions(kernel, target), 1)]
