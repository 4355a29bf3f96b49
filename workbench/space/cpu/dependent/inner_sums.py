"""Whole products and row sums under a loop that keeps its order, as in a step of a solver."""

from __future__ import annotations

from dataclasses import replace

from workbench.ir.plain import only_block
from workbench.ir.program import Loop, Statement, blocks_in
from workbench.ir.tree import site_of
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import attempt, blocks_by_name, working_kernel
from workbench.space.cpu.dependent.facts import guards_of
from workbench.space.cpu.dependent.products import TileChoices, as_product, schedule_product
from workbench.space.cpu.dependent.threads import is_worth_sharing
from workbench.space.cpu.lanewise import Lanewise, dense_reductions
from workbench.space.cpu.nests import nest_of
from workbench.target import Target

#: A row is summed in the lanes if it fills this many registers.
LONG_ROW = 4


def _row_sums(sch: Schedule, statement: Statement, target: Target) -> Lanewise | None:
    """The sketch for a rectangle whose rows are summed as they lie, if that is what it is."""
    loops, block = only_block(statement)
    if block is None or block.init is None or guards_of(block):
        return None
    nest = nest_of(working_kernel(sch), block.name, target)
    axes = [axis for axis in dense_reductions(nest) if axis.extent >= LONG_ROW * nest.lanes]
    if not axes or not nest.spatial or len(nest.loops) != len(loops):
        return None
    nest = replace(nest, is_outermost=is_worth_sharing(sch, loops[0], target))
    return Lanewise(nest, target, axes[-1], ())


def schedule_inner_sums(
    sch: Schedule, loop: Loop, target: Target, tiles: TileChoices, may_share: bool
) -> set[str]:
    """Schedule them as if each stood alone. Gives their blocks."""
    made: set[str] = set()
    for each in loop.body:
        kernel = working_kernel(sch)
        each, is_done = site_of(kernel, each).node, False
        if product := as_product(kernel, each, target):
            is_whole = product.block.init is not None
            is_done = is_whole and attempt(
                sch, schedule_product, sch, product, target, tiles, may_share
            )
        elif may_share and (rows := _row_sums(sch, each, target)):
            is_done = attempt(sch, rows.apply, sch, rows.default())
        elif isinstance(each, Loop):
            made |= schedule_inner_sums(sch, each, target, tiles, may_share)
        if is_done:
            new = blocks_by_name(working_kernel(sch)).keys() - blocks_by_name(kernel).keys()
            made |= {block.name for block in blocks_in([each])} | new
    return made
