"""Sketches for whole kernels: a stage for each nest, and perhaps one tile that they all share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from workbench.analysis.accesses import readers
from workbench.ir.program import Block, Kernel, blocks_in
from workbench.ir.tree import site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.catalog import working_kernel
from workbench.space.cpu.dependent import DependentStage
from workbench.space.cpu.lanewise import LanewiseStage, dense_reductions
from workbench.space.cpu.maps import MapStage
from workbench.space.cpu.nests import block_named, nest_of, volume
from workbench.space.cpu.prepare import inline, is_unscheduled, separate, simple_block
from workbench.space.cpu.stage import DISPATCH_CYCLES, Stage, attempt, run_in_parallel
from workbench.space.cpu.tiling import TiledStage, vector_axes
from workbench.space.sketch import Choice, Decisions, Sketch
from workbench.target import Target

#: The most sketches that differ only in the stage of one nest.
MAX_VARIANTS = 3
#: A producer joins a shared tile only if that makes it compute at most this many times as much.
MAX_RECOMPUTATION = 1.6


class Plan(Sketch):
    """Prepares the kernel, then applies a stage to each nest."""

    def __init__(self, name: str, stages: Sequence[Stage], separates: bool, eagerly: bool) -> None:
        self.name = name
        self.stages = stages
        self.separates = separates
        self.eagerly = eagerly
        self.knobs = {
            f"{number}.{knob}": values
            for number, stage in enumerate(stages)
            for knob, values in stage.knobs.items()
        }
        self._default: Decisions | None = None

    def parts(self, decisions: Decisions) -> Iterator[tuple[Stage, Decisions]]:
        for number, stage in enumerate(self.stages):
            yield stage, {knob: decisions[f"{number}.{knob}"] for knob in stage.knobs}

    def default(self) -> Decisions:
        if self._default is None:
            self._default = {
                f"{number}.{knob}": value
                for number, stage in enumerate(self.stages)
                for knob, value in stage.default().items()
            }
        return self._default

    def cost(self, decisions: Decisions) -> float:
        return sum(stage.cost(part) for stage, part in self.parts(decisions))

    def features(self, decisions: Decisions) -> Mapping[str, float]:
        return {
            f"{number}.{name}": value
            for number, (stage, part) in enumerate(self.parts(decisions))
            for name, value in stage.features(part).items()
        }

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        prepare(sch, self.separates, self.eagerly)
        for stage, part in self.parts(decisions):
            stage.apply(sch, part)


def prepare(sch: Schedule, separates: bool, eagerly: bool) -> None:
    if separates:
        separate(sch)
    inline(sch, eagerly)


def _epilogue(kernel: Kernel, block: Block, simple: Sequence[Block]) -> str | None:
    """The elementwise block that alone reads a reduction's result, one element at a time."""
    users = [user for user in readers(kernel, block.buffer) if user is not block]
    if len(users) != 1 or block.buffer in kernel.params or not any(users[0] is x for x in simple):
        return None
    (user,) = users
    reads = {load for load in user.loads if load.buffer == block.buffer}
    is_next = site_of(kernel, user).path[0] > site_of(kernel, block).path[0]
    is_whole = volume(user.iterators) <= block.buffer.size
    return (
        user.name
        if is_next and is_whole and len(reads) == 1 and "reduce" not in user.kinds
        else None
    )


def stage_options(
    kernel: Kernel, name: str, target: Target, epilogue: str | None = None
) -> list[Stage]:
    """The ways to schedule a plain map or reduction, most promising first."""
    nest = nest_of(kernel, name, target)
    if not nest.reductions:
        return [MapStage(nest, target)]
    options: list[Stage] = [TiledStage(nest, target, axis, epilogue) for axis in vector_axes(nest)]
    if nest.block.init is not None:
        options += [LanewiseStage(nest, target, axis, epilogue) for axis in dense_reductions(nest)]
    costs = {stage: stage.cost(stage.default()) for stage in options}
    ranked = sorted(options, key=costs.__getitem__)
    return [stage for stage in ranked if costs[stage] <= 2.5 * costs[ranked[0]]][:MAX_VARIANTS]


def nest_plans(kernel: Kernel, target: Target, separates: bool, eagerly: bool) -> list[Plan]:
    """Plans that schedule each nest of a prepared kernel by itself."""
    roots = [root for root in kernel.body if is_unscheduled(root)]
    simple = [block for root in roots if (block := simple_block(root))]
    choices: list[list[Stage]] = []
    followers: set[str | None] = set()
    for root in roots:
        block = simple_block(root)
        options: list[Stage] = []
        if block is not None and block.name in followers:
            continue
        if block is not None:
            epilogue = _epilogue(kernel, block, simple)
            is_reduction = bool(nest_of(kernel, block.name, target).reductions)
            epilogue = epilogue if is_reduction and epilogue not in followers else None
            options = stage_options(kernel, block.name, target, epilogue)
            followers |= {epilogue} if options else set()
        first = blocks_in([root])[0].name
        choices.append(options or [DependentStage(nest_of(kernel, first, target), target, root)])
    # Only the nest with the most work varies, so that the number of sketches stays small.
    heaviest = max(choices, key=lambda options: options[0].nest.points, default=None)
    stem = "nests" + "-inlined" * eagerly + "-as-written" * (not separates)
    variants = product(*(options if options is heaviest else options[:1] for options in choices))
    return [
        Plan(f"{stem}-{number}" if number else stem, stages, separates, eagerly)
        for number, stages in enumerate(variants)
    ]


class SharedTilePlan(Plan):
    """Every stage works on a few rows at a time, so that what passes between them stays in cache."""

    def __init__(self, kernel: Kernel, target: Target, axis: int, eagerly: bool) -> None:
        self.target = target
        self.axis = axis
        self.last = kernel.blocks[-1].name
        loops = site_of(kernel, kernel.blocks[-1]).loops
        self.extent = loops[axis].extent
        self.outer = math.prod(loop.extent for loop in loops[:axis])
        has_products = any(nest_of(kernel, b.name, target).has_reuse for b in kernel.blocks)
        sizes = [n for n in (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128) if n <= self.extent]
        self.members: list[str] = []
        self.rows = self._default_rows(
            kernel, [n for n in sizes if n >= min(24 * has_products, sizes[-1])]
        )
        sch = Schedule(kernel, verify_steps=False)
        self._gather(sch, self.rows, self.members)
        tiled_kernel = working_kernel(sch)
        stages = [
            (stage_options(tiled_kernel, b.name, target) or [None])[0] for b in tiled_kernel.blocks
        ]
        self.is_useful = bool(self.members) and None not in stages
        super().__init__(
            f"shared-tile-{axis}" + "-inlined" * eagerly, [s for s in stages if s], True, eagerly
        )
        threads: tuple[Choice, ...] = (1, 0) if target.threads > 1 else (0,)
        self.knobs = {
            **self.knobs,
            "rows": tuple(n for n in sizes if n > 1 or self.rows == 1),
            "parallel": threads,
        }

    def _default_rows(self, kernel: Kernel, sizes: list[int]) -> int:
        """As many rows as fit in cache, while leaving the threads enough tiles."""
        first, second, _ = self.target.processor.caches
        row = (
            sum(each.size * each.dtype.bytes for each in kernel.temporaries)
            / self.outer
            / self.extent
        )
        has_halo = any(
            len({load.indices for load in block.loads if load.buffer == buffer}) > 1
            for block in kernel.blocks
            for buffer in kernel.temporaries
        )
        row += (
            2
            * kernel.blocks[-1].buffer.size
            * kernel.blocks[-1].buffer.dtype.bytes
            / self.outer
            / self.extent
            * (not has_halo)
        )
        room = second / 2 if has_halo or sizes[0] > 1 else first
        tiles = 4 * self.target.threads if self.target.threads > 1 else 1
        fitting = [n for n in sizes if n * row <= room and self.outer * self.extent >= n * tiles]
        least = min(8 if has_halo else 2, sizes[-1])
        return max([*fitting, next(n for n in sizes if n >= least)])

    def _gather(self, sch: Schedule, rows: int, found: list[str] | None = None) -> list[Handle]:
        """Tile the last block and move producers in. Gives the loops over the tiles."""
        loops = sch.get_loops(self.last)
        outer = [*loops[: self.axis], sch.split(loops[self.axis], [None, rows])[0]]
        tiles = math.prod(sch.get(loop).extent for loop in outer)

        def join(name: str) -> None:
            sch.compute_at(name, outer[-1], True)
            kernel = working_kernel(sch)
            block = block_named(kernel, name)
            each = volume(site_of(kernel, block).variables[len(outer) :])
            padding = tiles * rows / self.outer / self.extent
            if found is not None and each * tiles > MAX_RECOMPUTATION * padding * volume(
                block.iterators
            ):
                raise ScheduleError("it would be computed too often")

        if found is None:
            for name in self.members:
                join(name)
        else:
            names = [block.name for block in reversed(working_kernel(sch).blocks[:-1])]
            found += [name for name in names if attempt(sch, join, name)]
        return outer

    def default(self) -> Decisions:
        decisions = {**super().default(), "rows": self.rows, "parallel": 0}
        return min(decisions, {**decisions, "parallel": self.knobs["parallel"][0]}, key=self.cost)

    def cost(self, decisions: Decisions) -> float:
        tiles = self.outer * math.ceil(self.extent / int(decisions["rows"]))
        inside = outside = 0.0
        for stage, part in self.parts(decisions):
            if stage.nest.is_outermost:
                outside += stage.cost(part)
            else:
                inside += stage.cost(part) * self.outer * self.extent / self.rows
        if decisions["parallel"]:
            inside = inside * math.ceil(tiles / self.target.threads) / tiles + DISPATCH_CYCLES
        return inside + outside

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        prepare(sch, self.separates, self.eagerly)
        outer = self._gather(sch, int(decisions["rows"]))
        for stage, part in self.parts(decisions):
            stage.apply(sch, part)
        if decisions["parallel"]:
            run_in_parallel(sch, outer, self.target.threads)


def _shared_tile_plans(kernel: Kernel, target: Target, eagerly: bool) -> list[Plan]:
    if len(kernel.body) < 2 or not all(is_unscheduled(x) and simple_block(x) for x in kernel.body):
        return []
    reductions = [
        nest for b in kernel.blocks if (nest := nest_of(kernel, b.name, target)).reductions
    ]
    if len(reductions) == 1 and reductions[0].has_reuse:
        return []  # A lone product has tiles of its own, which also take in its epilogue.
    last = nest_of(kernel, kernel.blocks[-1].name, target)
    axes = [n for n, axis in enumerate(last.loops) if axis in last.spatial[:-1]]
    for axis in reversed(axes):
        if not any(each in last.reductions for each in last.loops[:axis]):
            plan = SharedTilePlan(kernel, target, axis, eagerly)
            if plan.is_useful:
                return [plan]
    return []


def plans(kernel: Kernel, target: Target) -> list[Plan]:
    """The rule for CPUs: every plan for a kernel, the likely best first."""
    found: list[Plan] = []
    seen: set[Kernel] = set()
    for separates, eagerly in ((True, False), (True, True), (False, False)):
        sch = Schedule(kernel, verify_steps=False)
        prepare(sch, separates, eagerly)
        prepared = working_kernel(sch)
        if prepared not in seen:
            seen.add(prepared)
            found += _shared_tile_plans(prepared, target, eagerly) if separates else []
            found += nest_plans(prepared, target, separates, eagerly)
    return found


def cautious_plan(kernel: Kernel, target: Target) -> Plan:
    """A plan that only takes whichever single steps turn out to be legal."""
    sch = Schedule(kernel, verify_steps=False)
    prepare(sch, False, False)
    kernel = working_kernel(sch)
    stages = [
        DependentStage(nest_of(kernel, blocks_in([root])[0].name, target), target, root)
        for root in kernel.body
        if is_unscheduled(root)
    ]
    return Plan("cautious", stages, False, False)
