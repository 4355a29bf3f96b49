"""Register tiles for a product whose loops are cut by guards, or that reads its own buffer.

for blocks of columns:                          in parallel, or else the tiles of rows are
    pack the operands that move with the columns
    for blocks of the sum, tiles of rows, tiles of columns:
        for the rest of the sum:                the tile stays in registers
            unrolled rows, vectors of columns

Lowering parts the whole tiles from those that a guard cuts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from workbench.analysis.accesses import accesses
from workbench.analysis.ordering import dependence, uses_in
from workbench.analysis.updates import is_of_target, update_of
from workbench.ir.expr import Call, Expr, Load
from workbench.ir.index import Var, flatten
from workbench.ir.plain import only_block
from workbench.ir.program import Block, Kernel, Loop, Statement
from workbench.ir.tree import site_of
from workbench.schedule.handles import Handle, handle_for
from workbench.schedule.primitives.packing import made_from, operands
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import (
    arrange,
    attempt,
    is_typical,
    present,
    tiled,
    working_kernel,
)
from workbench.space.cpu.dependent.facts import lanes_for, reducing_loops, runs, stride
from workbench.space.cpu.dependent.threads import is_worth_sharing
from workbench.space.cpu.tile_cost import EDGE_SHARE, edge_stores
from workbench.target import Target

#: Cycles for one vector load, or one operation.
ISSUE = 0.5
#: A copy pays only if it is read at least this often.
REUSES = 3


class TileChoices(NamedTuple):
    #: The rows and vectors of the register tile. With 0, the best guess for each product.
    rows: int = 0
    vectors: int = 0
    #: The columns and the steps of the sum that are worked through together.
    columns: int = 48
    depth: int = 256
    #: Whether to pack the operand that the lanes share: "yes", "no" or "if strided".
    pack_shared: str = "if strided"


class Product(NamedTuple):
    """A perfect nest that adds up terms made from a row's operands and a column's."""

    block: Block
    #: Its loops, outermost first, and the three that have a role in the tile.
    loops: tuple[Loop, ...]
    rows: Loop
    columns: Loop
    depth: Loop
    lanes: int
    is_typical: bool

    def moves(self, load: Load, loop: Loop) -> bool:
        return loop.var in load.substitute(self.block.binding_of).variables

    def step_cycles(self, rows: int, vectors: int, target: Target) -> float:
        """For one step of the sum on a register tile. Infinite if that does not fit."""
        panels = sum(self.moves(load, self.columns) for load in operands(self.block))
        shared = len(operands(self.block)) - panels
        if rows * vectors + panels * vectors + shared > target.processor.vector_registers:
            return math.inf
        fetches = (panels * vectors + shared * rows) * ISSUE
        arithmetic = rows * vectors * self.operations * ISSUE
        return max(arithmetic, fetches, target.processor.latency) + 0.1 * fetches

    @property
    def operations(self) -> float:
        """In one term, after what packing takes over. A multiply and an add are one."""
        packed = {part for x in operands(self.block) for part in made_from(self.block.value, x)}

        def count(value: Expr) -> float:
            if value in packed or not isinstance(value, Call):
                return 0
            own = {"mul": 0.5, "add": 0.5, "sub": 0.5, "min": 2, "max": 2}.get(value.op, 1)
            return own + sum(map(count, value.args))

        return max(count(self.block.value), 1)

    def cycles(self, rows: int, vectors: int, target: Target) -> float:
        """For each term, with what the tiles at the edges waste."""
        height, width = self.rows.extent, self.columns.extent
        tiles = math.ceil(height / rows) * math.ceil(width / (vectors * self.lanes))
        code = 1 + self.is_typical * EDGE_SHARE * edge_stores(rows, vectors)
        return tiles * code * self.step_cycles(rows, vectors, target) / (height * width)

    def tile(self, choices: TileChoices, target: Target) -> tuple[int, int]:
        rows = [choices.rows] if choices.rows else (8, 6, 4, 3, 2, 1)
        vectors = [choices.vectors] if choices.vectors else (4, 3, 2, 1)
        shapes = [(height, width) for height in rows for width in vectors]
        return min(shapes, key=lambda shape: self.cycles(shape[0], shape[1], target))


def as_product(kernel: Kernel, statement: Statement, target: Target) -> Product | None:
    loops, block = only_block(statement)
    if block is None or update_of(block) is None:
        return None
    if not all(index.is_affine for each in accesses(block) for index in each.indices):
        return None
    sums = [x for x in loops if any(x is each for each in reducing_loops(kernel, block))]
    spatial = [x for x in loops if x.extent > 1 and not any(x is each for each in sums)]
    columns = next((x for x in spatial if stride(accesses(block)[-1], x.var) == 1), None)
    for rows in reversed(spatial) if sums and columns else ():
        assert columns is not None
        lanes = lanes_for(block, target)
        found = Product(block, tuple(loops), rows, columns, sums[-1], lanes, is_typical(kernel))
        kinds = {
            (found.moves(load, rows), found.moves(load, columns))
            for load in operands(block)
            if found.moves(load, sums[-1])
        }
        if kinds - {(False, False)} == {(True, False), (False, True)}:
            return None if _waits_for_itself(kernel, statement, block) else found
    return None


def _waits_for_itself(kernel: Kernel, statement: Statement, block: Block) -> bool:
    """Whether an operand reads what the nest has stored."""
    group, fixed = uses_in(kernel, [statement])[block.buffer], len(site_of(kernel, statement).loops)
    return any(dependence(group[-1], use, fixed) for use in group if not is_of_target(use))


def product_cycles(kernel: Kernel, product: Product, choices: TileChoices, target: Target) -> float:
    return runs(kernel, product.block) * product.cycles(*product.tile(choices, target), target)


def schedule_product(
    sch: Schedule, product: Product, target: Target, choices: TileChoices, may_share: bool
) -> None:
    name, (height, vectors) = product.block.name, product.tile(choices, target)
    width, reads = vectors * product.lanes, operands(product.block)
    is_shared = may_share and is_worth_sharing(sch, product.loops[0], target)
    handle = partial(handle_for, working_kernel(sch))
    rows, depth = handle(product.rows), handle(product.depth)
    roles = rows, depth, handle(product.columns)
    others = [each for each in map(handle, product.loops) if each not in roles]
    size = max(round(choices.columns / width), 1) * width
    # Threads take blocks of columns if there are enough of those, and else tiles of rows.
    by_columns = product.columns.extent >= min(4 * target.threads * size, product.rows.extent)
    size = size if by_columns or product.columns.extent > 2 * size else product.columns.extent
    block, column_tiles, lanes = tiled(sch, roles[2], [-(-size // width) * width, width])
    arrange(sch, name, [*others, block, column_tiles, rows, depth, lanes])

    # The panel is packed first: if it lies in the buffer being written, that frees the rows.
    panels = [n for n, load in enumerate(reads) if product.moves(load, product.columns)]
    place = column_tiles or rows
    copies: list[list[Handle]] = []
    for position in panels:
        is_dense = _stride(product, reads[position], product.columns.var) == 1
        if product.rows.extent >= REUSES * height or not is_dense:
            copies += _packed(sch, name, position, place, is_dense)
    row_tiles, row = tiled(sch, rows, [height])
    parts = max(round(product.depth.extent / choices.depth), 1) if column_tiles else 1
    blocks, step = tiled(sch, depth, [-(-product.depth.extent // parts)])
    order = present([*others, block, blocks, row_tiles, column_tiles, step, row, lanes])
    arrange(sch, name, order[len(others) + (block is not None) :])
    whole: list[list[Handle]] = []
    for position, load in enumerate(reads):
        is_strided = _stride(product, load, product.depth.var) not in (0, 1, -1)
        has_factor = set(made_from(product.block.value, load)) != {load}
        wanted = {"yes": True, "no": False}.get(choices.pack_shared, is_strided or has_factor)
        is_reused = product.columns.extent >= REUSES * width
        if position not in panels and product.moves(load, product.depth) and wanted and is_reused:
            whole += _packed(sch, name, position, order[0], False)

    for copy in (*copies, *whole):
        sch.vectorize(copy[-1])
    for loop in present([row]):
        sch.unroll(loop)
    sch.vectorize(lanes)
    if is_shared:
        for copy in whole:
            attempt(sch, sch.parallel, max(copy[:2], key=lambda loop: sch.get(loop).extent))
        for loop in present([block, column_tiles] if by_columns else [row_tiles])[:1]:
            sch.parallel(loop)


def _stride(product: Product, load: Load, variable: Var) -> int | None:
    indices = [index.substitute(product.block.binding_of) for index in load.indices]
    return flatten(indices, load.buffer.shape).stride(variable)


def _packed(
    sch: Schedule, name: str, position: int, place: Handle, is_dense: bool
) -> Sequence[list[Handle]]:
    """The loops of the copy, if it is legal. A dense operand is read row by row."""
    depth = len(site_of(working_kernel(sch), sch.get(place)).loops)
    made: list[Handle] = []
    if not attempt(sch, lambda: made.append(sch.pack(name, position, place))):
        return []
    loops = sch.get_loops(made[0])[depth:]
    if is_dense and len(loops) > 2:
        arrange(sch, made[0].name, [*loops[1:-1], loops[0], loops[-1]])
    return [loops] if loops else []
