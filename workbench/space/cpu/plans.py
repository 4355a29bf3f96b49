"""Sketches for whole kernels: a stage for each nest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from workbench.analysis.accesses import producers, readers, writers
from workbench.ir.program import Block, Kernel, blocks_in
from workbench.ir.tree import site_of
from workbench.schedule.schedule import Schedule
from workbench.space.catalog import working_kernel
from workbench.space.cpu.dependent import DependentStage
from workbench.space.cpu.lanewise import LanewiseStage, dense_reductions
from workbench.space.cpu.maps import MapStage
from workbench.space.cpu.nests import nest_of, volume
from workbench.space.cpu.prepare import is_unscheduled, prepare, simple_block
from workbench.space.cpu.stage import Stage
from workbench.space.cpu.tiling import TiledStage, vector_axes
from workbench.space.sketch import Decisions, Sketch
from workbench.target import Target

#: The most sketches that differ only in the stage of one nest.
MAX_VARIANTS = 3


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

    def parts(self, decisions: Decisions) -> Iterator[tuple[Stage, Decisions]]:
        for number, stage in enumerate(self.stages):
            yield stage, {knob: decisions[f"{number}.{knob}"] for knob in stage.knobs}

    def default(self) -> Decisions:
        return {
            f"{number}.{knob}": value
            for number, stage in enumerate(self.stages)
            for knob, value in stage.default().items()
        }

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


def _prologue(kernel: Kernel, block: Block, simple: Sequence[Block]) -> str | None:
    """An elementwise block, such as padding, that feeds a reduction and nothing else."""
    for producer in producers(kernel, block):
        is_map = any(producer is each for each in simple) and "reduce" not in producer.kinds
        is_private = (
            readers(kernel, producer.buffer) == [block] and producer.buffer not in kernel.params
        )
        is_first = not producers(kernel, producer) and writers(kernel, producer.buffer) == [
            producer
        ]
        if is_map and is_private and is_first and producer.name == producer.buffer.name:
            return producer.name
    return None


def stage_options(
    kernel: Kernel,
    name: str,
    target: Target,
    prologue: str | None = None,
    epilogue: str | None = None,
) -> list[Stage]:
    """The ways to schedule a plain map or reduction, most promising first."""
    nest = nest_of(kernel, name, target)
    if not nest.reductions:
        return [MapStage(nest, target)]
    options: list[Stage] = [
        TiledStage(nest, target, axis, prologue, epilogue) for axis in vector_axes(nest)
    ]
    if nest.block.init is not None:
        options += [
            LanewiseStage(nest, target, axis, [prologue, epilogue])
            for axis in dense_reductions(nest)
        ]
    costs = {stage: stage.cost(stage.default()) for stage in options}
    ranked = sorted(options, key=costs.__getitem__)
    return [stage for stage in ranked if costs[stage] <= 2.5 * costs[ranked[0]]][:MAX_VARIANTS]


def nest_plans(kernel: Kernel, target: Target, separates: bool, eagerly: bool) -> list[Plan]:
    """Plans that schedule each nest of a prepared kernel by itself."""
    roots = [root for root in kernel.body if is_unscheduled(root)]
    simple = [block for root in roots if (block := simple_block(root))]
    options: dict[str, list[Stage]] = {}
    taken: set[str | None] = set()
    for block in simple:
        if nest_of(kernel, block.name, target).reductions:
            beside = [_prologue(kernel, block, simple), _epilogue(kernel, block, simple)]
            beside = [None if name in taken else name for name in beside]
            options[block.name] = stage_options(kernel, block.name, target, *beside)
            taken.update(beside if options[block.name] else ())
        else:
            options[block.name] = stage_options(kernel, block.name, target)
    choices = [
        options.get(first) or [DependentStage(nest_of(kernel, first, target), target, kernel)]
        for root in roots
        if (first := blocks_in([root])[0].name) not in taken
    ]
    # Only the nest with the most work varies, so that the number of sketches stays small.
    heaviest = max(choices, key=lambda options: options[0].nest.points, default=None)
    stem = "nests" + "-inlined" * eagerly + "-as-written" * (not separates)
    variants = product(*(options if options is heaviest else options[:1] for options in choices))
    return [
        Plan(f"{stem}-{number}" if number else stem, stages, separates, eagerly)
        for number, stages in enumerate(variants)
    ]


def cautious_plan(kernel: Kernel, target: Target) -> Plan:
    """A plan that only takes whichever single steps turn out to be legal."""
    sch = Schedule(kernel, verify_steps=False)
    prepare(sch, False, False)
    kernel = working_kernel(sch)
    stages = [
        DependentStage(nest_of(kernel, blocks_in([root])[0].name, target), target, kernel)
        for root in kernel.body
        if is_unscheduled(root)
    ]
    return Plan("cautious", stages, False, False)
