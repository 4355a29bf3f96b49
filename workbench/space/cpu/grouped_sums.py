"""Sums of scaled partial sums, as in a product with weights that are quantized in groups.

for batch, blocks of rows, tiles of columns:     in parallel
    for tiles of rows:
        for groups:
            for the steps of a group:            the partial sums stay in registers
                unrolled rows, vectors of columns
            add them to the tile's totals
        the epilogue
"""

from __future__ import annotations

import math

from workbench.analysis.accesses import readers
from workbench.analysis.dot_products import NIBBLE_PRODUCTS
from workbench.ir.dtypes import i32
from workbench.ir.expr import Call, walk
from workbench.ir.program import Block, Kernel
from workbench.ir.tree import site_of
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import arrange, attempt, present, tiled
from workbench.space.cpu.block_sketch import BlockSketch, run_in_parallel
from workbench.space.cpu.maps import schedule_map
from workbench.space.cpu.nests import Nest, nest_of, volume
from workbench.space.cpu.tile_cost import CROWDING, ISSUE
from workbench.space.prepare import is_unscheduled, simple_block
from workbench.space.sketch import Decisions
from workbench.target import Target

#: The innermost steps are unrolled up to so many rows in all. More would get no edge versions.
_MOST_COPIES = 16
#: Instructions that add one vector of partial sums to its totals.
_FOLDING = 5


def sum_of_sums(kernel: Kernel, block: Block, target: Target) -> tuple[Nest, Nest] | None:
    """The nests of a reduction, and of the one that sums its results along one more axis.

    The first must take the fields of its operand apart.
    """
    users = [each for each in readers(kernel, block.buffer) if each != block]
    if len(users) != 1 or block.buffer in kernel.params or None in (block.init, users[0].init):
        return None
    root = kernel.body[site_of(kernel, users[0]).path[0]]
    if not (is_unscheduled(root) and simple_block(root)):
        return None
    parts, totals = (nest_of(kernel, each.name, target) for each in (block, users[0]))
    reads = [each for each in totals.inputs if each.buffer == block.buffer]
    if len(reads) != 1 or len(totals.reductions) != 1 or not (parts.reductions and totals.spatial):
        return None
    columns, axes = totals.spatial[-1], [x.as_var for x in reads[0].access.indices]
    fits = (
        {*axes} >= {*totals.spatial, *totals.reductions}
        and volume(parts.spatial) == totals.points
        and columns.extent % totals.lanes == 0
        and reads[0].strides[columns] == parts.output.strides[parts.spatial[-1]] == 1
        and all(x.strides[columns] in (0, 1) for x in (*totals.inputs, totals.output))
    )
    # One operand gives a word to each lane. A plain product is better off with its own tiles.
    words = [x for x in parts.inputs if fits and parts.spatial[-1] in x.moves_with]
    is_dense = all((x.strides[parts.spatial[-1]] or 0) * x.buffer.dtype.bytes == 4 for x in words)
    is_packed = any(isinstance(x, Call) and x.op == "bitand" for x in walk(block.value))
    return (parts, totals) if words and is_dense and is_packed else None


class GroupedSums(BlockSketch):
    name = "grouped-sums"

    def __init__(self, parts: Nest, totals: Nest, target: Target, epilogue: Block | None) -> None:
        super().__init__(totals, target)
        self.parts, self.epilogue = parts, epilogue
        self.blocks = (parts.block.name, self.block, *([epilogue.name] if epilogue else ()))
        *others, self.columns = totals.spatial
        self.rows = others[-1] if others else None
        self.height = self.rows.extent if self.rows else 1
        vectors = self.columns.extent // totals.lanes
        self.weights = max(parts.inputs, key=lambda x: parts.spatial[-1] in x.moves_with).buffer
        is_far = self.weights.size * self.weights.dtype.bytes > self.processor.caches[0]
        self.knobs = {
            "tile_rows": tuple(n for n in (1, 2, 3, 4, 5, 6, 8) if n <= self.height),
            "vectors": tuple(n for n in (4, 2, 1) if vectors % n == 0),
            "row_tiles": (32, 8, 2) if self.height > 16 else (32,),
            "prefetch": (2, 0, 4, 8) if is_far else (0, 2),
            "parallel": self.parallel_choices,
        }

    def starts(self) -> list[Decisions]:
        first = super().starts()[0]
        return [{**first, "vectors": vectors} for vectors in self.knobs["vectors"]]

    def cost(self, decisions: Decisions) -> float:
        cpu, nest = self.processor, self.nest
        rows, vectors = int(decisions["tile_rows"]), int(decisions["vectors"])
        # The packed words and their fields, and a mask and a value of the other operand.
        if (rows + 2 * (rows > 1)) * vectors + 3 > cpu.vector_registers:
            return math.inf
        steps = volume(self.parts.reductions) / (1 if self.parts.block.buffer.dtype.is_float else 2)

        def tile(height: int) -> float:
            step = max((height + 1.5) * vectors * ISSUE + height * 0.1, cpu.latency)
            crowding = 1 + CROWDING * max(height - 6, 0)
            return (step * steps * crowding + _FOLDING * ISSUE * height * vectors) * (height > 0)

        across = self.columns.extent // (vectors * nest.lanes)
        down = self.height // rows * tile(rows) + tile(self.height % rows)
        count = nest.points / self.height / self.columns.extent
        blocks = math.ceil(self.height / rows / int(decisions["row_tiles"]))
        cycles = down * across * count * (1 + 0.01 * blocks)
        return self.shared_out(cycles, across * blocks, decisions["parallel"])

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        nest, loops = self.nest, self.handles(sch)
        height = int(decisions["tile_rows"])
        across, lanes = tiled(sch, loops[self.columns], [int(decisions["vectors"]) * nest.lanes])
        block, down, rows = None, None, None
        if self.rows is not None:
            sizes = [height * int(decisions["row_tiles"]), height]
            block, down, rows = tiled(sch, loops[self.rows], sizes)
        (groups,) = nest.reductions
        batch = [loops[x] for x in nest.loops if x not in (self.rows, self.columns, groups)]
        outer = [*batch, block, across]
        arrange(sch, self.block, [*outer, down, loops[groups], rows, lanes])
        sch.compute_at(self.parts.block.name, loops[groups], True)
        self._sum_a_group(sch)
        if rows is not None:
            sch.unroll(rows)
        sch.vectorize(lanes)
        if self.epilogue is not None:
            places, name = present([*outer, down]), self.epilogue.name
            is_moved = bool(places) and attempt(sch, sch.reverse_compute_at, name, places[-1])
            schedule_map(sch, name, self.target, may_be_parallel=not is_moved)
        if decisions["parallel"]:
            run_in_parallel(sch, outer, self.threads)
        if distance := int(decisions["prefetch"]):
            attempt(sch, sch.prefetch, loops[groups], self.weights.name, distance)

    def _sum_a_group(self, sch: Schedule) -> None:
        parts, name = self.parts, self.parts.block.name
        own: list[Handle] = sch.get_loops(name)[-len(parts.loops) :]
        steps = [
            loop for axis, loop in zip(parts.loops, own, strict=True) if axis in parts.reductions
        ]
        *rows, columns = (x for x in own if x not in steps and sch.get(x).extent > 1)
        units = [x for x in own if sch.get(x).extent == 1]
        arrange(sch, name, [*units, *steps, *rows, columns])
        is_dot = parts.block.buffer.dtype is i32 and attempt(
            sch, self._dot, sch, steps[-1], rows, columns
        )
        for loop in rows:
            sch.unroll(loop)
        if not is_dot:
            if (
                sch.get(steps[-1]).extent * math.prod(sch.get(x).extent for x in rows)
                <= _MOST_COPIES
            ):
                sch.unroll(steps[-1])
            sch.vectorize(columns)

    def _dot(self, sch: Schedule, step: Handle, rows: list[Handle], columns: Handle) -> None:
        registers, lanes = sch.split(columns, [None, self.nest.lanes])
        arrange(sch, self.parts.block.name, [*rows, registers, lanes, step])
        sch.unroll(registers)
        sch.tensorize(lanes, NIBBLE_PRODUCTS[self.nest.lanes])
