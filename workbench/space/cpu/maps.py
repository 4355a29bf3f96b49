"""Elementwise nests: copies, epilogues, stencils and transposes."""

from __future__ import annotations

import math

from workbench.ir.expr import Holds, IndexValue, walk
from workbench.ir.index import Index, Var, flatten
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import arrange, fused, tiled
from workbench.space.cpu.block_sketch import BlockSketch, current_nest, run_in_parallel
from workbench.space.cpu.nests import Nest, load_cycles, volume
from workbench.space.prepare import selectors
from workbench.space.sketch import Decisions
from workbench.target import Target

#: A long vector loop is cut into pieces of about this many elements to share it among threads.
PIECE = 2048


def _vector_cycles(nest: Nest, axis: Var) -> float:
    """Rough cycles for each point, with `axis` in the lanes."""
    fetch = sum(load_cycles(each, axis, nest.lanes) for each in nest.inputs)
    fetch += 2 * load_cycles(nest.output, axis, nest.lanes)
    return (nest.cycles + fetch) * math.ceil(axis.extent / nest.lanes) / axis.extent


def _fresh_share(nest: Nest, axis: Var, rows: int) -> float:
    """The share of the loads of some neighbouring rows that no other of those rows has too."""
    moving = [each for each in nest.inputs if axis in each.moves_with]
    places = {(each.buffer, flatten(each.access.indices, each.buffer.shape)) for each in moving}
    shifted = {
        (buffer, place.substitute({axis: Index.of(axis) + row}))
        for buffer, place in places
        for row in range(rows)
    }
    return len(shifted) / (rows * len(places)) if places else 1.0


class Elementwise(BlockSketch):
    name = "elementwise"

    def __init__(self, nest: Nest, target: Target) -> None:
        super().__init__(nest, target)
        axes = nest.spatial
        self.vector = min(reversed(axes), key=lambda axis: _vector_cycles(nest, axis), default=None)
        woven = self._interleaved_axes()
        self.across = None if woven else self._transposed_axis()
        self.run = [] if self.across or woven else self._dense_run()
        tested = nest.block.loops_of(selectors(nest.block)) if self.across is None else ()
        #: Short loops that are unrolled around one register of the vector loop.
        self.unrolled = woven or [x for x in axes if x in tested and x != self.vector][-2:]
        self.jammed = None if self.across or self.unrolled else self._stencil_axis()
        self.knobs = {"parallel": self.parallel_choices}
        if self.across is not None:
            self.knobs = {
                **self.knobs,
                "rows": (32, 8, 16, 64, 128),
                "columns": (64, 16, 32, 256, 1024),
            }
        elif self.vector is not None and not self.unrolled:
            self.knobs = {**self.knobs, "vectors": (0, 1, 2, 4, 8)}
        if self.jammed is not None:
            heights = tuple(n for n in (1, 2, 3, 4, 6, 8) if n <= self.jammed.extent)
            self.knobs = {**self.knobs, "tile_rows": heights}

    @property
    def stays_scalar(self) -> bool:
        """Whether lanes fetched one by one gain too little for the code that open sizes need."""
        nest, axis = self.nest, self.vector
        if not nest.is_typical or axis is None or self.across or self.unrolled:
            return False
        fetches = sum(load_cycles(x, axis, nest.lanes) for x in (*nest.inputs, nest.output))
        return fetches > max(nest.cycles, (len(nest.inputs) + 1) * nest.lanes / 3)

    def _stencil_axis(self) -> Var | None:
        """An axis whose neighbouring rows read the same elements, and so go well together."""
        nest = self.nest
        if nest.has_borders or len(nest.inputs) < 2:
            return None
        axes = [x for x in nest.spatial if x not in self.run and _fresh_share(nest, x, 2) < 0.9]
        return axes[-1] if axes else None

    def _interleaved_axes(self) -> list[Var]:
        """A short last axis of the output, if the inputs are dense along the one before it."""
        nest, strides = self.nest, self.nest.output.strides
        for short in (x for x in nest.spatial if strides[x] == 1 and x.extent <= 4):
            for axis in (x for x in nest.spatial if strides[x] == short.extent):
                moves = {each.strides[axis] for each in nest.inputs}
                if axis.extent >= 4 and moves - {0} == {1}:
                    self.vector = axis
                    return [short]
        return []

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
        rate = (
            self.processor.near_bytes
            if size < self.processor.caches[1]
            else self.processor.far_bytes
        )
        each_point = 0.5 if self.across is not None else _vector_cycles(nest, self.vector)
        each_point /= volume(self.unrolled)
        streams = 1.0
        if self.jammed is not None:
            rows = int(decisions["tile_rows"])
            each_point *= _fresh_share(nest, self.jammed, rows)
            streams = 1 + 0.2 / rows + 0.006 * rows  # Each row is a stream to be read ahead.
        cycles = max(nest.points * each_point, size / rate) * streams
        return self.shared_out(
            cycles, max(nest.points // min(PIECE, self.vector.extent), 1), decisions["parallel"]
        )

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        if self.vector is None:
            return
        loops, nest = self.handles(sch), self.nest
        inner = [self.vector, self.across, *self.run, *self.unrolled]
        others = [axis for axis in nest.loops if axis not in inner]
        # Memory is walked in order: that of a lone input, to have it read ahead, or the output's.
        is_copy = len(nest.inputs) == 1 and self.across is None
        guide = (nest.inputs[0] if is_copy else nest.output).strides
        if all(guide[axis] or axis.extent == 1 for axis in others):
            others.sort(key=lambda axis: -abs(guide[axis] or 1 << 62))
        outer: list[Handle | None] = [loops[axis] for axis in others]
        if self.stays_scalar:
            outer += [loops[axis] for axis in nest.loops if axis not in others]
            arrange(sch, self.block, outer)
            outer = outer[:-1] or outer
        elif self.across is not None:
            outer += self._in_squares(sch, outer, loops[self.across], loops[self.vector], decisions)
        elif self.unrolled:
            chunks, lanes = tiled(sch, loops[self.vector], [nest.lanes])
            unrolled = [loops[axis] for axis in self.unrolled]
            arrange(sch, self.block, [*outer, chunks, *unrolled, lanes])
            for loop in unrolled:
                sch.unroll(loop)
            sch.vectorize(lanes)
        elif self.jammed is not None and int(decisions["tile_rows"]) > 1:
            place = others.index(self.jammed)
            outer[place], rows = tiled(sch, loops[self.jammed], [int(decisions["tile_rows"])])
            arrange(sch, self.block, [*outer, rows, *(loops[x] for x in self.run)])
            row = fused(sch, [loops[x] for x in self.run])
            chunks, lanes = tiled(sch, row, [(int(decisions["vectors"]) or 2) * nest.lanes])
            arrange(sch, self.block, [chunks, rows, lanes])
            sch.unroll(rows)
            sch.vectorize(lanes)
        else:
            is_short = bool(decisions["parallel"]) and volume(others) < 4 * self.threads
            outer += self._in_rows(sch, outer, [loops[x] for x in self.run], decisions, is_short)
        if decisions["parallel"]:
            run_in_parallel(sch, outer, self.threads)

    def _in_squares(
        self,
        sch: Schedule,
        outer: list[Handle | None],
        across: Handle,
        vector: Handle,
        decisions: Decisions,
    ) -> list[Handle | None]:
        """Blocks of squares that are turned in registers. Gives the loops over the blocks."""
        lanes = self.nest.lanes
        rows = tiled(sch, across, [max(int(decisions["rows"]), lanes), lanes])
        columns = tiled(sch, vector, [max(int(decisions["columns"]), lanes), lanes])
        levels = [loop for pair in zip(rows, columns, strict=True) for loop in pair]
        arrange(sch, self.block, [*outer, *levels])
        sch.unroll(rows[2])
        sch.vectorize(columns[2])
        return levels[:2]

    def _in_rows(
        self,
        sch: Schedule,
        outer: list[Handle | None],
        run: list[Handle],
        decisions: Decisions,
        in_pieces: bool,
    ) -> list[Handle | None]:
        """One long vector loop. With `in_pieces`, gives a loop over its parts, for the threads."""
        arrange(sch, self.block, [*outer, *run])
        row = fused(sch, run)
        unit = 8 * self.nest.lanes
        piece = min(PIECE, math.ceil(sch.get(row).extent / (4 * self.threads * unit)) * unit)
        width = int(decisions["vectors"]) * self.nest.lanes
        levels = tiled(sch, row, [piece] * in_pieces + [width] * bool(width))
        sch.vectorize(levels[-1])
        return levels[:in_pieces]


def schedule_map(sch: Schedule, name: str, target: Target, may_be_parallel: bool = True) -> None:
    """Give an elementwise block its default schedule, where it stands now."""
    sketch = Elementwise(current_nest(sch, name, target), target)
    decisions = sketch.default()
    sketch.apply(sch, decisions if may_be_parallel else {**decisions, "parallel": 0})
