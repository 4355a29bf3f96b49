"""A model of the time of a register-tiled reduction, which needs no IR."""

from __future__ import annotations

import math

from workbench.space.cpu.nests import Operand, load_cycles, volume
from workbench.space.cpu.stage import FAR_BYTES, NEAR_BYTES
from workbench.space.cpu.tile_shape import Roles, Tiling, tiling
from workbench.space.sketch import Decisions

#: Cycles before a multiply-add's result can be used again.
LATENCY = 4
#: The lines of one set of the first level of cache.
WAYS = 8
#: Cycles lost on a line from a far cache that was not read ahead, with others in flight.
MISS = 10


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the tiles of an extent, each with its count."""
    return [(n, count) for n, count in ((size, extent // size), (extent % size, 1)) if n and count]


def _fits_registers(roles: Roles, sizes: Tiling) -> bool:
    processor = roles.processor
    vectors = math.ceil(min(sizes.tile_columns, roles.columns.extent) / roles.nest.lanes)
    operands = vectors + 1 if sizes.tile_rows > 1 else 1
    if roles.group == 2:
        operands += 1  # The products are added in a second instruction.
    elif roles.dot_product and processor.is_arm and "dotprod" not in processor.features:
        operands = 2 * operands + 2  # Both sides are widened into two halves.
    if any(roles.slides(each) for each in roles.nest.inputs):
        operands = max(operands, processor.vector_registers // 2)  # Room for the window.
    return sizes.tile_rows * vectors + operands <= processor.vector_registers


def _step(roles: Roles, decisions: Decisions, height: int, vectors: int) -> float:
    """Cycles for one step of the reduction on one register tile."""
    nest, columns = roles.nest, roles.columns
    loads = 0.0
    for each in nest.inputs:
        is_packed = decisions["pack"] != "no" and each is roles.panel
        count = float(height if roles.rows and roles.rows[-1] in each.moves_with else 1)
        if (distance := roles.slides(each)) and not decisions["fuse_rows"]:
            count = 1 + (height - 1) * distance / roles.window[-1].extent
        count *= vectors if each.strides[columns] != 0 else 1
        loads += count * (0.5 if is_packed else load_cycles(each, columns, nest.lanes))
    arithmetic = height * vectors * nest.cycles
    if roles.packed_type or roles.dot_product:
        # What was not widened as it was copied is converted at each step.
        arithmetic = height * vectors * 0.5
        if not roles.dot_product:
            arithmetic += vectors * (decisions["pack"] == "no")
            arithmetic += height * 1.5 * (decisions["copy"] == "no")
    issue = (arithmetic + loads) / 2
    # A tile that only just hides the latency stalls at every hiccup, unless the reduction is so
    # short that the next tile can start early. Many rows run out of address registers.
    stalls = LATENCY * (1.15 if volume(nest.reductions) > 9 else 0.5)
    crowding = 1 + 0.04 * max(height - roles.processor.vector_registers // 4 - 2, 0)
    cycles = max(arithmetic + 0.2 * loads, loads, issue, stalls) * crowding
    # Counting and jumping take slots too, above all on a core that runs a second thread.
    looping = 0.0 if roles.window else 0.3 / int(decisions["unroll"])
    return (cycles + looping) / roles.group


def _is_gathered(decisions: Decisions) -> bool:
    """Whether the shared operand's part of one register tile is copied to lie together."""
    return decisions["copy"] == "tile" and decisions["order"] == "rows"


def _spread(roles: Roles, operand: Operand, sizes: Tiling) -> float:
    """How much more cache than its size a block takes, when its rows all fall on the same sets."""
    element = operand.buffer.dtype.bytes
    gap = (operand.strides[roles.rows[-1]] or 1) * element if roles.rows else element
    used = min(sizes.block_depth, roles.depth.extent) * element
    return max(math.gcd(gap, 1 << 16) / used, 1) if operand.strides[roles.depth] == 1 else 1


def _copying(roles: Roles, decisions: Decisions, block: float, is_far: bool) -> float:
    """Cycles for each byte of the shared operand, to copy it as often as it needs."""
    if decisions["copy"] == "whole":
        return 2 / (FAR_BYTES if is_far else NEAR_BYTES)
    sizes = tiling(roles, decisions)
    if _is_gathered(decisions):
        block *= sizes.tile_rows / sizes.block_rows
    first, second, _ = roles.processor.caches
    rate = NEAR_BYTES if block < first / 2 else NEAR_BYTES / 2 if block < second / 4 else FAR_BYTES
    return math.ceil(roles.columns.extent / sizes.block_columns) / rate


def _traffic(roles: Roles, decisions: Decisions) -> dict[str, float]:
    """Cycles spent waiting for operands, and packing them."""
    nest, columns, sizes = roles.nest, roles.columns, tiling(roles, decisions)
    first, second, _ = roles.processor.caches
    row_blocks = math.ceil(volume(roles.rows) / sizes.block_rows)
    passes = math.ceil(roles.depth.extent / sizes.block_depth)
    block_columns = min(sizes.block_columns, columns.extent)
    block_depth = volume(nest.reductions) / passes
    rows_outside = decisions["order"] == "rows"
    sweeps = math.ceil(sizes.block_rows / sizes.tile_rows)
    parts = dict.fromkeys(("panel", "others", "packing"), 0.0)
    for each in nest.inputs:
        is_copied = decisions["pack" if each is roles.panel else "copy"] != "no"
        element = ((is_copied and roles.packed_type) or each.buffer.dtype).bytes
        size = min(volume(list(each.moves_with)), each.buffer.size) * element
        is_far = size > second / 2
        if each is not roles.panel:
            repeats = 1
            if each.strides[columns] == 0:
                block = size / volume(roles.batch) / row_blocks / passes
                across = math.ceil(columns.extent / sizes.tile_columns)
                repeats = math.ceil(columns.extent / block_columns)
                if not rows_outside:
                    room = block if is_copied else block * _spread(roles, each, sizes)
                    share = 0.1 if room <= second / 2 else 0.3 if room <= second else 1.0
                    parts["others"] += size * across / NEAR_BYTES * share * (block > first / 2)
                gap = abs(each.strides[nest.reductions[-1]] or 0) * element
                if gap > 64 and gap * block_depth > first:
                    # Each step reads another line, which the prefetcher does not foresee.
                    lines = size / element / sizes.tile_rows
                    if is_far and decisions["copy"] in ("no", "tile"):
                        parts["others"] += lines * repeats * MISS
                    if not _is_gathered(decisions):
                        parts["others"] += lines * across * (2.0 if gap % 512 == 0 else 0.5)
                if is_copied:
                    parts["packing"] += size * _copying(roles, decisions, block, is_far)
            elif (block_columns if rows_outside else sizes.tile_columns) < min(columns.extent, 256):
                repeats = 3  # Short pieces of each row are not read ahead.
            parts["others"] += size * repeats / FAR_BYTES * (0.4 if is_far else 0.1)
            continue
        # What the inner loop over tiles sweeps should stay in the second level of cache.
        width = block_columns if rows_outside else min(sizes.tile_columns, columns.extent)
        block, swept = block_depth * width * element, size * sweeps * row_blocks / NEAR_BYTES
        if block > first * 0.75 and sweeps > 1:
            parts["panel"] += swept * min(0.08 + max(block / second - 0.55, 0) * 1.5, 0.8)
        parts["panel"] += size * row_blocks / FAR_BYTES * (0.25 if is_far else 0.1)
        gap = abs(each.strides[nest.reductions[-1]] or 0) * element
        if decisions["pack"] != "no":
            speed = 0.3 if each.strides[columns] == 1 else 0.5
            copies = row_blocks if decisions["pack"] == "block" else 1.6 if is_far else 1.3
            parts["packing"] += size / element * copies * speed
            if decisions["pack"] == "block" and block_depth * block_columns * element > second:
                parts["packing"] += size * row_blocks / FAR_BYTES  # It leaves the cache unused.
        elif gap > 2 * sizes.tile_columns * element and (gap * block_depth > first or is_far):
            # Rows far apart defeat the prefetcher; a power of two also crowds the cache's sets.
            if block_depth > 16 or block_columns < 256:
                parts["panel"] += swept * (1.5 if gap % 512 == 0 else 0.6)
                parts["panel"] += size * row_blocks / 64 * MISS * is_far
            else:
                is_crowded = block_depth > WAYS and gap % 512 == 0
                parts["panel"] += swept * (0.8 * is_crowded + 256 / block_columns)
    return parts


def estimate(roles: Roles, decisions: Decisions) -> dict[str, float]:
    """Rough cycles by cause, and the number of `tasks`. Spilling makes `compute` infinite."""
    nest, columns, sizes = roles.nest, roles.columns, tiling(roles, decisions)
    second = roles.processor.caches[1]
    is_ragged = columns.extent % sizes.block_columns or roles.depth.extent % sizes.block_depth
    # An intrinsic has no masked form, so its blocks have to divide the loops.
    if not _fits_registers(roles, sizes) or (roles.dot_product and is_ragged):
        return {"compute": math.inf, "tasks": 1}
    rows, depth, batch = volume(roles.rows), volume(nest.reductions), volume(roles.batch)
    run = rows if len(roles.rows) <= 1 else sizes.run
    passes = math.ceil(roles.depth.extent / sizes.block_depth)
    inner_loops = 0 if roles.window else depth / nest.reductions[-1].extent
    element = nest.output.buffer.dtype.bytes
    block = sizes.block_rows * min(sizes.block_columns, columns.extent) * element
    # A later pass first has to wait for the tile's sums so far.
    waits = (passes - 1) * (40 if block > second / 8 else 0)
    compute = tiles = 0.0
    for height, down in _pieces(run, sizes.tile_rows):
        for width, across in _pieces(columns.extent, sizes.tile_columns):
            vectors, count = math.ceil(width / nest.lanes), down * across * (rows // run) * batch
            compute += _step(roles, decisions, height, vectors) * depth * count
            tiles += ((height * vectors + 20 + 10 * inner_loops) * passes + waits) * count
    if nest.has_borders:
        # A tile that touches a border tests each of its loads.
        share = 1 if decisions["fuse_rows"] else 2 * sizes.tile_rows / run + 2 * run / rows
        compute *= 1 + min(share, 1) * (1 if roles.window == nest.reductions else 3)

    result = rows * columns.extent * batch * element
    rate = 4 * NEAR_BYTES if block < second / 4 else FAR_BYTES
    # With more than one pass, the block of the result is also cleared first and read again.
    output = (passes if passes > 1 else decisions["fuse_rows"] == 1) * result / rate
    if nest.output.strides[columns] != 1:
        output += result / element * (1.5 if rate == FAR_BYTES else 0.8) + 0.03 * compute
    if decisions["order"] != "rows" and result > second / 2 and block > result / 8:
        output += result / FAR_BYTES * 0.5  # Narrow stripes of the result are not read ahead.
    tasks = (
        batch * math.ceil(rows / sizes.block_rows) * math.ceil(columns.extent / sizes.block_columns)
    )
    tiles += 300 * int(decisions["unroll"])  # Longer code has to be fetched, and compiled.
    parts = {"compute": compute, "tiles": tiles, "output": output, "tasks": tasks}
    return parts | _traffic(roles, decisions)
