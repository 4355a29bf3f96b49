"""Reductions along a dense axis, such as row sums: each lane keeps a partial result."""

from __future__ import annotations

import math
from collections.abc import Sequence

from workbench.ir.index import Var
from workbench.ir.program import Block
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import arrange, cut_into_runs, present, tiled
from workbench.space.cpu.block_sketch import BlockSketch, run_in_parallel
from workbench.space.cpu.maps import schedule_map
from workbench.space.cpu.nests import Nest, load_cycles, volume
from workbench.space.sketch import Decisions
from workbench.target import Target


def dense_reductions(nest: Nest) -> list[Var]:
    return [
        axis
        for axis in nest.reductions
        if axis.extent >= nest.lanes and all(each.strides[axis] in (0, 1) for each in nest.inputs)
    ]


class Lanewise(BlockSketch):
    def __init__(self, nest: Nest, target: Target, axis: Var, beside: Sequence[Block]) -> None:
        super().__init__(nest, target)
        self.name = f"lanewise-{nest.loops.index(axis)}"
        self.axis = axis
        # Elementwise blocks before and after stay where they are.
        self.blocks += tuple(block.name for block in beside)
        rows = nest.spatial[-1].extent if nest.spatial else 1
        rows = min(rows, 4) if nest.is_typical else rows
        self.knobs = {
            "vectors": tuple(n for n in (1, 2, 3, 4, 6, 8) if n * nest.lanes <= axis.extent),
            "tile_rows": tuple(n for n in (1, 2, 4, 8) if n <= rows),
            "parallel": self.parallel_choices,
        }

    def cost(self, decisions: Decisions) -> float:
        nest = self.nest
        vectors, rows = int(decisions["vectors"]), int(decisions["tile_rows"])
        if vectors * rows > self.processor.vector_registers - 4:
            return math.inf
        row = nest.spatial[-1] if nest.spatial else None
        loads = sum(
            load_cycles(each, self.axis, nest.lanes) * (rows if row in each.moves_with else 1)
            for each in nest.inputs
        )
        # Rows from beyond L2 arrive too slowly to need every chain, and open ones end in a mask.
        is_paced = nest.is_typical and nest.bytes_touched > self.processor.caches[1] and rows > 1
        latency = self.processor.latency / (2 if is_paced else 1)
        step = max(vectors * max(rows * nest.cycles, loads), latency)
        steps = nest.points / self.axis.extent * math.ceil(self.axis.extent / vectors / nest.lanes)
        outputs = volume(nest.spatial)
        cycles = steps / rows * step + outputs * (nest.lanes * 1.5 + vectors * 2)
        cycles += nest.bytes_touched / self.processor.far_bytes * 0.5
        return self.shared_out(
            cycles, max(outputs // rows, 8 * self.threads), decisions["parallel"]
        )

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        nest = self.nest
        loops = self.handles(sch)
        shared = len(sch.get_loops(self.block)) - len(nest.loops)
        vectors = int(decisions["vectors"])
        reducing = nest.block.loops_of(nest.block.reduced)
        spatial = [loops[axis] for axis in nest.loops if axis not in reducing]
        others = [loops[axis] for axis in nest.loops if axis in reducing and axis != self.axis]
        arrange(sch, self.block, [*spatial, *others, loops[self.axis]])
        name = self.block
        if decisions["parallel"] and volume(nest.spatial) < self.threads:
            # Too few results to share out, so each thread takes a part of the reduction.
            first = loops[next((x for x in nest.reductions if x != self.axis), self.axis)]
            size = -(-sch.get(first).extent // (4 * self.threads))
            unit = 1 if len(nest.reductions) > 1 else vectors * nest.lanes
            part = cut_into_runs(sch, first, 4 * self.threads, -(-size // unit) * unit, unit)
            if part is not None:
                name = sch.rfactor(part, 0).name
                spatial = [*spatial, part]
        self._by_lanes(sch, name, shared, len(spatial), decisions)
        for other in self.blocks[1:]:
            schedule_map(sch, other, self.target)

    def _by_lanes(
        self, sch: Schedule, name: str, shared: int, spatial: int, decisions: Decisions
    ) -> None:
        lanes, vectors = self.nest.lanes, int(decisions["vectors"])
        width = min(vectors * lanes, sch.get(sch.get_loops(name)[-1]).extent)
        partial = sch.rfactor(tiled(sch, sch.get_loops(name)[-1], [width])[1], -1)
        stages = [partial]
        if width > lanes and width % lanes == 0:
            # Whole registers are combined first, so that only one is left to take apart.
            stages.append(sch.rfactor(sch.split(sch.get_loops(name)[-1], [None, lanes])[1], -1))
        own = sch.get_loops(name)[shared:]
        outer: list[Handle | None] = list(own[:spatial])
        rows = int(decisions["tile_rows"]) if name == self.block else 1
        if outer and rows > 1:
            last = max(
                n for n, loop in enumerate(own[:spatial]) if sch.get(loop).extent > 1 or n == 0
            )
            outer[last] = tiled(sch, own[last], [rows])[0]
            outer = outer[: last + 1]
        place = present(outer)[-1] if present(outer) else None
        for stage in reversed(stages):
            if place is not None:
                sch.compute_at(stage, place)
            self._vectorize(sch, stage, place, shared)
        sch.unroll(own[-1])
        if decisions["parallel"]:
            run_in_parallel(sch, outer, self.threads)

    def _vectorize(self, sch: Schedule, stage: Handle, place: Handle | None, shared: int) -> None:
        loops = sch.get_loops(stage)
        loops = loops[shared if place is None else loops.index(place) + 1 :]
        block = sch.get(stage)
        reducing = block.loops_of(block.reduced)
        lane = block.indices[-1].substitute(block.binding_of).variables
        steps = [loop for loop in loops if sch.get(loop).var in reducing]
        (vector,) = [loop for loop in loops if sch.get(loop).var in lane]
        rows = [loop for loop in loops if loop not in steps and loop != vector]
        arrange(sch, stage.name, [*steps, *rows, vector])
        for loop in rows:
            if sch.get(loop).extent <= 8:
                sch.unroll(loop)
        sch.vectorize(vector)
