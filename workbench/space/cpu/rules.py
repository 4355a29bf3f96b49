"""Which sketches each nest can have on a CPU, and the sketches of whole kernels made of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from workbench.analysis.accesses import producers, readers, uses
from workbench.analysis.exits import data_loops
from workbench.ir.expr import Buffer
from workbench.ir.program import Block, Kernel, Statement
from workbench.ir.tree import site_of
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import working_kernel
from workbench.space.composition import AllOf, NestSketch, combinations
from workbench.space.cpu.block_sketch import BlockSketch
from workbench.space.cpu.data_loops import DataLoops
from workbench.space.cpu.dependent.lanes import LONG_SUM
from workbench.space.cpu.dependent.sketches import Dependent, dependent_options
from workbench.space.cpu.grouped_sums import GroupedSums, sum_of_sums
from workbench.space.cpu.lanewise import Lanewise, dense_reductions
from workbench.space.cpu.maps import Elementwise
from workbench.space.cpu.nests import nest_of, volume
from workbench.space.cpu.strips.passes import one_pass
from workbench.space.cpu.strips.sketches import strip_options
from workbench.space.cpu.tiling import RegisterTiles, vector_axes
from workbench.space.prepare import is_unscheduled, prepare, simple_block
from workbench.space.sketch import Sketch
from workbench.target import Target

#: A reduction keeps so many of its structures, of those at most so many times slower than the best.
MAX_STRUCTURES, MAX_SLOWDOWN = 3, 2.5


def _is_open_map(kernel: Kernel, block: Block) -> bool:
    root = kernel.body[site_of(kernel, block).path[0]]
    return is_unscheduled(root) and bool(simple_block(root)) and "reduce" not in block.kinds


def _others_at(kernel: Kernel, buffer: Buffer, *blocks: Block) -> list[Block]:
    """The blocks that touch a buffer, apart from some."""
    return list(dict.fromkeys(use.block for use in uses(kernel)[buffer] if use.block not in blocks))


def _lone_reader(kernel: Kernel, block: Block) -> Block | None:
    """The elementwise block that alone reads a reduction's result, one element at a time."""
    if "reduce" not in block.kinds or block.buffer in kernel.params:
        return None
    if len(users := [x for x in readers(kernel, block.buffer) if x != block]) != 1:
        return None
    (user,) = users
    reads = {load for load in user.loads if load.buffer == block.buffer}
    is_next = site_of(kernel, user).path[0] > site_of(kernel, block).path[0]
    is_whole = volume(user.iterators) <= block.buffer.size
    return user if is_next and is_whole and len(reads) == 1 and _is_open_map(kernel, user) else None


def _epilogue(kernel: Kernel, block: Block) -> Block | None:
    """A reduction's lone reader, unless that goes with an earlier reduction."""
    if (user := _lone_reader(kernel, block)) is None:
        return None
    first = next(each for each in producers(kernel, user) if _lone_reader(kernel, each))
    return user if first is block else None


def _prologue(kernel: Kernel, block: Block) -> Block | None:
    """An elementwise block, such as padding, that feeds a reduction and nothing else."""
    for producer in producers(kernel, block):
        buffer = producer.buffer
        is_private = buffer not in (*kernel.params, block.buffer, *producer.reads)
        is_private = is_private and not _others_at(kernel, buffer, producer, block)
        if is_private and _is_open_map(kernel, producer) and not producers(kernel, producer):
            return producer
    return None


def block_options(
    kernel: Kernel,
    block: Block,
    target: Target,
    prologue: Block | None = None,
    epilogue: Block | None = None,
) -> list[BlockSketch]:
    """The ways to schedule the loops that hold one map or reduction, the likely best first."""
    nest = nest_of(kernel, block.name, target)
    if not nest.reductions:
        return [Elementwise(nest, target)]
    axes = vector_axes(nest)
    if any(x.extent >= LONG_SUM * nest.lanes for x in dense_reductions(nest)):
        # Long rows that are each read once are summed as they lie, and never turned.
        once = [x for x in nest.inputs if x.moves_with >= {*nest.spatial, *nest.reductions}]
        axes = [x for x in axes if all(each.strides[x] in (0, 1) for each in once)]
    options: list[BlockSketch] = [RegisterTiles(nest, target, x, prologue, epilogue) for x in axes]
    if block.init is not None:
        beside = [each for each in (prologue, epilogue) if each]
        options += [Lanewise(nest, target, axis, beside) for axis in dense_reductions(nest)]
    ranked = sorted(options, key=lambda each: each.least_cost)[:MAX_STRUCTURES]
    return [each for each in ranked if each.least_cost <= MAX_SLOWDOWN * ranked[0].least_cost]


def plain_nest(kernel: Kernel, root: Statement, target: Target) -> Sequence[NestSketch]:
    """The rule for a perfect nest around a map or a reduction."""
    if (block := simple_block(root)) is None:
        return []
    return block_options(kernel, block, target, _prologue(kernel, block), _epilogue(kernel, block))


def grouped_sums(kernel: Kernel, root: Statement, target: Target) -> Sequence[NestSketch]:
    """The rule for a reduction whose results are scaled and summed again."""
    if (block := simple_block(root)) is None or not (nests := sum_of_sums(kernel, block, target)):
        return []
    return [GroupedSums(*nests, target, _epilogue(kernel, nests[1].block))]


def any_nest(kernel: Kernel, root: Statement, target: Target) -> Sequence[NestSketch]:
    return [] if simple_block(root) else [Dependent(kernel, root, target)]


#: Each gives the sketches that it can make for one unscheduled top-level nest; perhaps none.
NEST_RULES: list[Callable[[Kernel, Statement, Target], Sequence[NestSketch]]] = [
    plain_nest,
    grouped_sums,
    any_nest,
    dependent_options,
    strip_options,
    one_pass,
]


def nest_sketches(kernel: Kernel, target: Target, separates: bool, eagerly: bool) -> list[Sketch]:
    """Sketches that schedule each nest of a prepared kernel by itself."""

    def alone(root: Statement) -> NestSketch:
        if data_loops(root):
            return DataLoops(kernel, root, target)
        block = simple_block(root)
        options = block_options(kernel, block, target) if block else []
        return options[0] if options else Dependent(kernel, root, target)

    def options(root: Statement) -> list[NestSketch]:
        rules = [] if data_loops(root) else NEST_RULES
        return [each for rule in rules for each in rule(kernel, root, target)]

    stem = "nests" + "-inlined" * eagerly + "-as-written" * (not separates)
    roots = [root for root in kernel.body if is_unscheduled(root)]
    return [
        AllOf(
            f"{stem}-{number}" if number else stem,
            [(f"{n}.", part) for n, part in enumerate(parts)],
            partial(prepare, separates=separates, eagerly=eagerly),
        )
        for number, parts in enumerate(combinations(roots, options, alone))
    ]


def cautious_sketch(kernel: Kernel, target: Target) -> Sketch:
    """One that only takes whichever single steps turn out to be legal."""
    sch, first = Schedule(kernel, verify_steps=False), partial(prepare, separates=False)
    first(sch)
    kernel = working_kernel(sch)
    roots = enumerate(filter(is_unscheduled, kernel.body))
    return AllOf("cautious", [(f"{n}.", Dependent(kernel, x, target)) for n, x in roots], first)
