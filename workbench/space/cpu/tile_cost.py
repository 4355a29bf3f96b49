"""The shape of a register-tiled reduction, and a model of its time that needs no IR."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from workbench.ir.index import Var
from workbench.space.cpu.nests import Nest, Operand, load_cycles, volume
from workbench.space.cpu.stage import FAR_BYTES, NEAR_BYTES
from workbench.space.sketch import Decisions
from workbench.target import Processor

#: Cycles before a multiply-add's result can be used again.
LATENCY = 4


@dataclass(frozen=True)
class Roles:
    """The loops of a reduction, named as in a matrix product `C[rows, columns]`."""

    nest: Nest
    #: The axis in the vector lanes.
    columns: Var
    #: The axes along which `panel` stands still, so that one load of it serves several rows.
    rows: tuple[Var, ...]
    batch: tuple[Var, ...]
    #: The reduction loop that is cut into blocks.
    depth: Var
    #: The operand that moves with the columns, and the axis of its buffer that they index.
    panel: Operand | None
    panel_axis: int | None


def roles_for(nest: Nest, columns: Var) -> Roles:
    others = [axis for axis in nest.spatial if axis != columns]
    moving = [each for each in nest.inputs if each.strides[columns] != 0]
    panel = min(
        moving, key=lambda x: volume([v for v in others if v in x.moves_with]), default=None
    )
    rows = tuple(axis for axis in others if panel is None or axis not in panel.moves_with)
    axes = (
        [n for n, index in enumerate(panel.access.indices) if columns in index.variables]
        if panel
        else []
    )
    is_packable = (
        panel is not None
        and len(axes) == 1
        and panel.access.indices[axes[0]].as_var == columns
        and columns.start == 0
        and all(index.is_affine for index in panel.access.indices)
        and sum(each.buffer == panel.buffer for each in nest.inputs) == 1
    )
    batch = tuple(axis for axis in others if axis not in rows)
    depth = max(nest.reductions, key=lambda axis: axis.extent)
    return Roles(nest, columns, rows, batch, depth, panel, axes[0] if is_packable else None)


class Tiling(NamedTuple):
    """Decisions as sizes, each cut down to what the nest has."""

    tile_rows: int
    tile_columns: int
    #: Of the outermost row axis, and of all row axes together.
    block_outer: int
    block_rows: int
    block_columns: int
    block_depth: int
    #: The rows that the register tiles run over without a break.
    run: int


def even(extent: int, size: int, unit: int) -> int:
    """A multiple of `unit` near `size` that cuts an extent into blocks of nearly equal size."""
    count = math.ceil(extent / max(size, unit))
    return math.ceil(extent / count / unit) * unit


def tiling(roles: Roles, decisions: Decisions) -> Tiling:
    rows, columns = roles.rows, roles.columns.extent
    tile_columns = int(decisions["vectors"]) * roles.nest.lanes
    block_columns = even(columns, int(decisions["columns"]), tile_columns)
    depth = even(roles.depth.extent, int(decisions["depth"]), int(decisions["unroll"]))
    tile_rows, wanted = int(decisions["tile_rows"]), int(decisions["rows"])
    if len(rows) <= 1:
        outer = block = run = min(even(volume(rows), wanted, tile_rows), volume(rows))
    else:
        inner = volume(rows[1:])
        outer = max(
            n
            for n in range(1, max(min(wanted // inner, rows[0].extent), 1) + 1)
            if rows[0].extent % n == 0
        )
        block = outer * inner
        run = block if decisions["fuse_rows"] else rows[-1].extent
    return Tiling(min(tile_rows, run), tile_columns, outer, block, block_columns, depth, run)


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the tiles of an extent, each with its count."""
    return [(n, count) for n, count in ((size, extent // size), (extent % size, 1)) if n and count]


def estimate(roles: Roles, decisions: Decisions, processor: Processor) -> dict[str, float]:
    """Rough cycles by cause, and the number of `tasks`. Spilling makes `compute` infinite."""
    nest, panel, columns, lanes = roles.nest, roles.panel, roles.columns, roles.nest.lanes
    sizes = tiling(roles, decisions)
    first, second, _ = processor.caches
    pack = decisions["pack"]
    rows, depth, batch = volume(roles.rows), volume(nest.reductions), volume(roles.batch)
    row_axis = roles.rows[-1] if roles.rows else None

    tall = processor.vector_registers // 4 + 2

    def step(height: int, vectors: int) -> float:
        loads = sum(
            (0.5 if pack != "no" and each is panel else load_cycles(each, columns, lanes))
            * (vectors if each.strides[columns] != 0 else 1)
            * (height if row_axis in each.moves_with else 1)
            for each in nest.inputs
        )
        arithmetic = height * vectors * nest.cycles
        issue = (arithmetic + loads) / 2 + 0.5 / int(decisions["unroll"])
        # A tile that only just hides the latency stalls at every hiccup.
        stalls = LATENCY * 1.15
        # Many rows also run out of address registers, and of ways in one set of the cache.
        return max(arithmetic + 0.2 * loads, loads, issue, stalls) * (
            1 + 0.04 * max(height - tall, 0)
        )

    vectors = math.ceil(min(sizes.tile_columns, columns.extent) / lanes)
    held = sizes.tile_rows * vectors + (vectors + 1 if sizes.tile_rows > 1 else 1)
    if held > processor.vector_registers:
        return {"compute": math.inf, "tasks": 1}
    run = rows if len(roles.rows) <= 1 else sizes.run
    tiles = [
        (height, math.ceil(width / lanes), down * across * (rows // run) * batch)
        for height, down in _pieces(run, sizes.tile_rows)
        for width, across in _pieces(columns.extent, sizes.tile_columns)
    ]
    passes = math.ceil(roles.depth.extent / sizes.block_depth)
    inner_loops = depth / nest.reductions[-1].extent * (nest.reductions[-1].extent > 4)
    parts = {
        "compute": sum(step(height, width) * count for height, width, count in tiles) * depth,
        "tiles": sum(((h * w + 12) * passes + 4 * inner_loops) * count for h, w, count in tiles),
    }

    row_blocks = math.ceil(rows / sizes.block_rows)
    column_blocks = math.ceil(columns.extent / sizes.block_columns)
    block_columns, block_depth = min(sizes.block_columns, columns.extent), depth / passes
    element = nest.output.buffer.dtype.bytes
    result = rows * columns.extent * batch * element
    is_near = sizes.block_rows * block_columns * element < second / 4
    parts["output"] = (passes - 1) * result / (4 * NEAR_BYTES if is_near else FAR_BYTES)
    if nest.output.strides[columns] != 1:
        parts["output"] += result / element * 0.6

    # The operand that the inner loop over tiles sweeps should stay in the second level of cache.
    rows_outside = decisions["order"] == "rows"
    sweeps = math.ceil(sizes.block_rows / sizes.tile_rows)
    parts["panel"] = parts["others"] = parts["packing"] = 0.0
    for each in nest.inputs:
        size = min(volume(list(each.moves_with)), each.buffer.size) * each.buffer.dtype.bytes
        if each is not panel:
            block = size / batch / row_blocks / passes
            repeats = 1 if each.strides[columns] != 0 else column_blocks
            if not rows_outside and each.strides[columns] == 0:
                across = math.ceil(columns.extent / sizes.tile_columns)
                repeats = across if block > second / 2 else repeats
                parts["others"] += size * across / NEAR_BYTES * 0.15 * (block > first / 2)
            parts["others"] += size * repeats / FAR_BYTES * (0.4 if size > second / 2 else 0.1)
            continue
        width = block_columns if rows_outside else min(sizes.tile_columns, columns.extent)
        block = block_depth * width * each.buffer.dtype.bytes
        all_sweeps = size * sweeps * row_blocks
        if block > first * 0.75 and sweeps > 1:
            parts["panel"] += all_sweeps / NEAR_BYTES * (0.08 if block <= second * 0.55 else 0.8)
        parts["panel"] += size * row_blocks / FAR_BYTES * (0.5 if size > second / 2 else 0.1)
        if pack == "no":
            gap = abs(each.strides[nest.reductions[-1]] or 0) * each.buffer.dtype.bytes
            if gap > 2 * sizes.tile_columns * element and gap * block_depth > first:
                # Rows far apart defeat the prefetcher; a power of two also crowds the cache's sets.
                streams = block_depth <= 16 and block_columns >= 256
                parts["panel"] += (
                    0 if streams else all_sweeps / NEAR_BYTES * (1.5 if gap % 512 == 0 else 0.6)
                )
        else:
            speed = 0.3 if each.strides[columns] == 1 else 0.7
            copies = row_blocks if pack == "block" else 1.6
            parts["packing"] = size / each.buffer.dtype.bytes * copies * speed
            parts["packing"] += 3000 * (pack == "whole")
    return {**parts, "tasks": batch * row_blocks * column_blocks}
