"""Tiling a nest for an intrinsic that the user has declared.

for blocks of tiles:                  in parallel
    for the rest of the reduction:
        unrolled tiles:               their results stay in registers
            the intrinsic
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice, permutations, product

from workbench.analysis.intrinsics import INTRINSICS, Intrinsic, declared, is_like
from workbench.errors import ArgumentError
from workbench.ir.index import Var
from workbench.ir.plain import only_block
from workbench.ir.program import Kernel
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import (
    arrange,
    attempt,
    block_of,
    present,
    tiled,
    working_kernel,
)
from workbench.space.cpu.block_sketch import BlockSketch, run_in_parallel
from workbench.space.cpu.maps import schedule_map
from workbench.space.cpu.nests import Nest, nest_of, volume
from workbench.space.cpu.rules import nest_sketches
from workbench.space.prepare import is_unscheduled, prepare, simple_block
from workbench.space.sketch import Decisions, Sketch, up_to
from workbench.target import Target

#: Of the ways to lay an intrinsic's loops along those of a nest, so many are tried.
MAX_PLACEMENTS = 64


class Tensorized(BlockSketch):
    """`sizes` has the nest's loops that the intrinsic runs along, in its order, and how far."""

    def __init__(
        self, nest: Nest, target: Target, intrinsic: Intrinsic, sizes: dict[Var, int]
    ) -> None:
        super().__init__(nest, target)
        self.name = f"{intrinsic.name} in {self.block}"
        self.intrinsic, self.sizes = intrinsic, sizes
        #: The last two spatial loops, over which results are kept in registers.
        self.repeated = dict(zip(("columns", "rows"), nest.spatial[::-1], strict=False))
        counts = (1, 2, 3, 4, 6, 8) if nest.reductions else (1, 2, 4)
        self.knobs = {
            **{name: up_to(counts, self.steps(axis)) for name, axis in self.repeated.items()},
            "order": ("rows", "columns")[: max(len(self.repeated), 1)],
            "pack": (0, 1) if nest.has_reuse else (0,),
            "parallel": self.parallel_choices,
        }

    def steps(self, axis: Var) -> int:
        return -(-axis.extent // self.sizes.get(axis, 1))

    def cost(self, decisions: Decisions) -> float:
        """Nothing is known of the instruction, so only its loads and its latency count."""
        counts = {axis: int(decisions[name]) for name, axis in self.repeated.items()}
        calls, size = math.prod(counts.values()), self.processor.vector_bytes
        if (
            calls > 1
            and calls * self.intrinsic.output.size * self.nest.output.buffer.dtype.bytes
            > (self.processor.vector_registers * size * 3 // 4)
        ):
            return math.inf
        loads = sum(
            math.prod(n for axis, n in counts.items() if axis in each.moves_with)
            for each in self.nest.inputs
        )
        total = math.prod(map(self.steps, self.nest.loops)) / calls
        cycles = total * max(calls + loads, 2 * self.processor.latency)
        cycles *= math.prod(-(-self.steps(v) // n) * n / self.steps(v) for v, n in counts.items())
        cycles *= 0.9 if decisions["pack"] and volume(self.nest.loops) > 1 << 21 else 1
        tasks = math.prod(map(self.steps, self.nest.spatial)) // calls
        return self.shared_out(cycles, max(tasks, 1), decisions["parallel"])

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        prepare(sch, separates=True)
        self.tensorize(sch, decisions)
        # The other nests have no knobs here: this sketch is about the instruction.
        for rest in nest_sketches(working_kernel(sch), self.target, False, False)[:1]:
            attempt(sch, rest.apply, sch, rest.default())

    def tensorize(self, sch: Schedule, decisions: Decisions) -> None:
        nest, name = self.nest, self.block
        if any(axis.extent % size for axis, size in self.sizes.items()):
            sch.pad_einsum(name, [self.sizes.get(axis, 1) for axis in nest.loops])
        if decisions["pack"]:
            self._pack(sch)
        counts = {axis: int(decisions[key]) for key, axis in self.repeated.items()}
        levels = {}
        for axis, loop in self.handles(sch).items():
            size = self.sizes.get(axis, 1)
            levels[axis] = tiled(sch, loop, [size * counts.get(axis, 1), size])
        spatial = [axis for axis in nest.loops if axis not in nest.reductions]
        outer = [levels[axis][0] for axis in spatial]
        if decisions["order"] == "columns":
            outer[-2:] = outer[:-3:-1]
        unrolled = [levels[axis][1] for axis in spatial]
        units = [levels[axis][2] for axis in nest.loops if axis not in self.sizes]
        inner = present(levels[axis][2] for axis in self.sizes)
        steps = [levels[axis][0] for axis in nest.reductions]
        arrange(sch, name, [*units, *outer, *steps, *unrolled, *inner])
        self._stage(sch, present([*outer, *steps]), present(outer))
        for loop in present(unrolled):
            sch.unroll(loop)
        if decisions["parallel"]:
            run_in_parallel(sch, outer, self.threads)
        sch.tensorize(inner[0], self.intrinsic.name)

    def _pack(self, sch: Schedule) -> None:
        """Copy each operand that has several rows in a tile, so that its tiles are dense."""
        for each in self.nest.inputs:
            if sum(axis in self.sizes for axis in each.moves_with) < 2:
                continue
            position = self.nest.block.reads.index(each.buffer)
            source = block_of(sch, self.block).reads[position]
            copy = sch.cache_read(self.block, source.name, "global", [self.block])
            axes = [index.as_var for index in each.access.indices]
            names = [f"x{n}" for n in range(len(axes))]
            lengths = [self.sizes.get(axis, 1) if axis else 1 for axis in axes]
            tiles = [f"{x} // {n}" for x, n in zip(names, lengths, strict=True)]
            # The reduction's tiles follow each other, as the loop over them reads them.
            order = sorted(range(len(axes)), key=lambda n: axes[n] in self.nest.reductions)
            within = [f"{names[axes.index(v)]} % {n}" for v, n in self.sizes.items() if v in axes]
            layout = ", ".join([*(tiles[n] for n in order), *within])
            sch.transform_layout(copy, ("write", 0), f"lambda {', '.join(names)}: ({layout})")
            schedule_map(sch, copy.name, self.target, may_be_parallel=True)

    def _stage(self, sch: Schedule, steps: Sequence[Handle], tiles: Sequence[Handle]) -> None:
        """Give each operand the scope that the intrinsic asks for."""
        block = block_of(sch, self.block)
        scopes = dict(self.intrinsic.scopes)
        for param, buffer in (is_like(block, self.intrinsic) or {}).items():
            if scopes.get(param, buffer.scope) == buffer.scope:
                continue
            if buffer == block.buffer:
                copy = sch.cache_write(self.block, 0, scopes[param])
                if tiles:
                    sch.reverse_compute_at(copy, tiles[-1])
            else:
                copy = sch.cache_read(self.block, buffer.name, scopes[param], [self.block])
                if steps:
                    sch.compute_at(copy, steps[-1])


def _placements(nest: Nest, intrinsic: Intrinsic) -> list[dict[Var, int]]:
    """The loops of a nest that could stand for the description's, the likely best first."""
    loops, model = only_block(intrinsic.description.body[0])
    assert model is not None
    written = [v for x in model.indices for v in x.substitute(model.binding_of).variables]
    theirs = [loop.var for loop in loops if loop.extent > 1]
    # The result's rows are best along those of the buffer, so loops are chosen in that order.
    spatial = [v for v in written[::-1] if v in theirs]
    reduced = [v for v in theirs[::-1] if v not in spatial]
    dense_first = sorted(nest.spatial, key=lambda v: abs(nest.output.strides[v] or 0))
    ways = product(
        islice(permutations(dense_first, len(spatial)), MAX_PLACEMENTS),
        islice(permutations(nest.reductions[::-1], len(reduced)), MAX_PLACEMENTS),
    )
    chosen = (dict(zip([*spatial, *reduced], [*a, *b], strict=True)) for a, b in ways)
    return [{mine[v]: v.extent for v in theirs} for mine in islice(chosen, MAX_PLACEMENTS)]


class IntrinsicRule:
    """The CPU design rule for intrinsics from `wb.intrinsic`: all of them, or those in `names`."""

    def __init__(self, names: Sequence[str] | None = None) -> None:
        self.names = [names] if isinstance(names, str) else names
        if unknown := [name for name in self.names or () if name not in INTRINSICS]:
            raise ArgumentError(f"There is no intrinsic called {unknown[0]!r}.")

    def __call__(self, kernel: Kernel, target: Target) -> Sequence[Sketch]:
        wanted = declared() if self.names is None else [INTRINSICS[x] for x in self.names]
        wanted = [each for each in wanted if not each.fragments]
        if target.is_gpu or not wanted:
            return ()
        sch = Schedule(kernel, verify_steps=False)
        prepare(sch, separates=True)
        kernel = working_kernel(sch)
        blocks = filter(None, map(simple_block, filter(is_unscheduled, kernel.body)))
        found = [
            _fitted(sch, nest_of(kernel, block.name, target), target, intrinsic)
            for block in blocks
            for intrinsic in wanted
            if is_like(block, intrinsic)
        ]
        return sorted(filter(None, found), key=lambda sketch: -sketch.nest.points)


def _fitted(sch: Schedule, nest: Nest, target: Target, intrinsic: Intrinsic) -> Tensorized | None:
    """The sketch for the first placement that `tensorize` accepts."""
    for sizes in _placements(nest, intrinsic):
        sketch, trial = Tensorized(nest, target, intrinsic, sizes), sch.copy()
        if sizes and attempt(trial, sketch.tensorize, trial, sketch.starts()[0]):
            return sketch
    return None
