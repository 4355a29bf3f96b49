"""Elementwise nests: copies, epilogues, stencils and transposes."""

from __future__ import annotations

import math

from workbench.ir.expr import Holds, IndexValue, walk
from workbench.ir.index import Var
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.cpu.nests import Nest, load_cycles, volume
from workbench.space.cpu.stage import (
    FAR_BYTES,
    NEAR_BYTES,
    Stage,
    arrange,
    current_nest,
    run_in_parallel,
    tiled,
)
from workbench.space.sketch import Decisions
from workbench.target import Target

#: A long vector loop is cut into pieces of about this many elements to share it among threads.
PIECE = 2048


def _vector_cycles(nest: Nest, axis: Var) -> float:
    """Rough cycles for each point, with `axis` in the lanes."""
    fetch = sum(load_cycles(each, axis, nest.lanes) for each in nest.inputs)
    fetch += 2 * load_cycles(nest.output, axis, nest.lanes)
    return (nest.cycles + fetch) * math.ceil(axis.extent / nest.lanes) / axis.extent


class MapStage(Stage):
    def __init__(self, nest: Nest, target: Target) -> None:
        super().__init__(nest, target)
        axes = nest.spatial
        self.vector = min(reversed(axes), key=lambda axis: _vector_cycles(nest, axis), default=None)
        self.across = self._transposed_axis()
        self.run = self._dense_run() if self.across is None else []
        self.knobs = {"parallel": self.parallel_choices}
        if self.across is not None:
            self.knobs = {
                **self.knobs,
                "rows": (32, 8, 16, 64, 128),
                "columns": (64, 16, 32, 256, 1024),
            }
        elif self.vector is not None:
            self.knobs = {**self.knobs, "vectors": (0, 1, 2, 4, 8)}

    def _transposed_axis(self) -> Var | None:
        """An axis along which an input is dense, while the output is dense along the vector."""
        nest = self.nest
        dense = [axis for axis in nest.spatial if nest.output.strides[axis] == 1]
        for operand in nest.inputs if dense and dense[0].extent >= 4 else ():
            stride = operand.strides[dense[0]]
            for axis in nest.spatial if stride and abs(stride) > 4 else ():
                if operand.strides[axis] == 1 and axis.extent >= nest.lanes:
                    self.vector = dense[0]
                    return axis
        return None

    def _dense_run(self) -> list[Var]:
        """Short inner loops that every operand crosses as one row, so that they can be fused."""
        nest, block = self.nest, self.nest.block
        if self.vector is None:
            return []
        run = [self.vector]
        parts = (*walk(block.value), *walk(block.condition))
        if block.guards or block.domain or any(isinstance(x, Holds | IndexValue) for x in parts):
            return run
        for axis in reversed(nest.spatial[: nest.spatial.index(self.vector)]):
            length = volume(run)
            if length >= 16 * nest.lanes or length % nest.lanes == 0:
                break
            for operand in (nest.output, *nest.inputs):
                stride = operand.strides[self.vector]
                if stride not in (0, 1) or operand.strides[axis] != stride * length:
                    return run
            run.insert(0, axis)
        return run

    def cost(self, decisions: Decisions) -> float:
        nest = self.nest
        if self.vector is None:
            return 1.0
        size = nest.bytes_touched
        rate = NEAR_BYTES if size < self.target.processor.caches[1] else FAR_BYTES
        each_point = 0.5 if self.across is not None else _vector_cycles(nest, self.vector)
        cycles = max(nest.points * each_point, size / rate)
        return self.shared_out(
            cycles, max(nest.points // min(PIECE, self.vector.extent), 1), decisions["parallel"]
        )

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        if self.vector is None:
            return
        loops = self.handles(sch)
        nest = self.nest
        inner = self.run or [self.across, self.vector]
        others = [axis for axis in nest.loops if axis not in inner]
        # Memory is walked in order: that of a lone input, which is then read ahead, or the output's.
        is_copy = len(nest.inputs) == 1 and self.across is None
        guide = (nest.inputs[0] if is_copy else nest.output).strides
        if all(guide[axis] or axis.extent == 1 for axis in others):
            others.sort(key=lambda axis: -abs(guide[axis] or 1 << 62))
        outer: list[Handle | None] = [loops[axis] for axis in others]
        if self.across is not None:
            rows = tiled(
                sch, loops[self.across], [max(int(decisions["rows"]), nest.lanes), nest.lanes]
            )
            columns = tiled(
                sch, loops[self.vector], [max(int(decisions["columns"]), nest.lanes), nest.lanes]
            )
            outer += [rows[0], columns[0]]
            arrange(sch, self.name, [*outer, rows[1], columns[1], rows[2], columns[2]])
            sch.unroll(rows[2])
            sch.vectorize(columns[2])
        else:
            run = [loops[axis] for axis in self.run]
            arrange(sch, self.name, [*outer, *run])
            lanes = sch.fuse(*run) if len(run) > 1 else run[0]
            is_long = decisions["parallel"] and volume(others) < 4 * self.threads
            width = int(decisions["vectors"]) * nest.lanes
            piece = min(
                PIECE,
                -(-sch.get(lanes).extent // (4 * self.threads * 8 * nest.lanes)) * 8 * nest.lanes,
            )
            sizes = [piece] * bool(is_long) + [width] * bool(width)
            levels = tiled(sch, lanes, sizes)
            sch.vectorize(levels[-1])
            outer += levels[:1] if is_long else []
        if decisions["parallel"]:
            run_in_parallel(sch, outer, self.threads)


def schedule_map(sch: Schedule, name: str, target: Target, may_be_parallel: bool = True) -> None:
    """Give an elementwise block its default schedule, where it stands now."""
    stage = MapStage(current_nest(sch, name, target), target)
    decisions = stage.default()
    stage.apply(sch, decisions if may_be_parallel else {**decisions, "parallel": 0})
