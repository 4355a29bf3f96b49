"""A model of the time of a register-tiled reduction, which needs no IR."""

from __future__ import annotations

import math
from collections.abc import Sequence

from workbench.ir.index import Var
from workbench.space.cpu.nests import StridedAccess, load_cycles, volume
from workbench.space.cpu.tile_shape import SHORT_REDUCTION, Roles, TileSizes, tile_sizes
from workbench.space.sketch import Decisions

# The constants were fitted to timings of the operator suite. In cycles:
#: One vector load or multiply-add; the widening of a broadcast value; counting and jumping.
ISSUE, WIDEN_SHARED, LOOPING = 0.5, 1.5, 0.3
#: Entering a tile, and each inner loop of its reduction; waiting for its sums from a far cache.
TILE_START, LOOP_START, RELOAD = 20, 10, 40
#: Fetching and compiling one more unrolled step.
CODE = 300
#: Compiling one store of the edge tiles that open sizes need: in cycles, and as a share of all.
EDGE_CODE, EDGE_SHARE = 30, 4e-5
#: Packing an element that lies along the columns, or across them.
PACK_DENSE, PACK_TURNED = 0.3, 0.5
#: Turning an element of the result, in a far cache or a near one.
TURN_FAR, TURN_NEAR = 1.5, 0.8

# As shares of the plain cost:
#: Loads beside arithmetic; each row past the address registers; a result that has to be turned.
LOADS_SHOWN, CROWDING, TURNING = 0.2, 0.04, 0.03
#: The latency that a tile must hide, in a long reduction and in a short one.
LONG_STALL, SHORT_STALL = 1.15, 0.5
#: A stream that is read ahead: from a near cache; from a far one, as the panel or another operand.
NEAR_STREAM, FAR_PANEL, FAR_STREAM = 0.1, 0.25, 0.4
#: A panel that is read once, as a single stream. Several side by side keep more lines in flight.
LONE_STREAM = 0.5
#: Sweeping a block again that fills the second level of cache, and stripes of the result.
TIGHT_SWEEP, STRIPES = 0.3, 0.5
#: Sweeping the panel's block: at least and at most, and the rise past a share of the second level.
LEAST_SWEEP, MOST_SWEEP, SWEEP_RISE, SWEEP_ROOM = 0.08, 0.8, 1.5, 0.55
#: Rows far apart, of the panel and of the shared operand, and where they crowd the cache's sets.
PANEL_GAPS, CROWDED_PANEL_GAPS, SHARED_GAPS, CROWDED_SHARED_GAPS = 0.6, 1.5, 0.5, 2.0
#: Packing the whole panel at once, into a far cache or a near one.
WHOLE_FAR, WHOLE_NEAR = 1.6, 1.3
#: Rows too short to be read ahead; a tile on a border, unless its window is unrolled.
SHORT_ROWS, BORDER_TESTS = 3, 3

#: The share of the first level of cache that a panel can keep to itself.
PANEL_ROOM = 0.75
#: The prefetcher follows this many rows at once, if each has at least this many elements.
STREAMS, LONG_ROW = 16, 256
#: Rows that lie a multiple of this many bytes apart share few sets of the first level of cache.
CROWDED_GAP = 512
#: The bytes of one way of the second level.
WAY_BYTES = 1 << 16


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the tiles of an extent, each with its count."""
    return [(n, count) for n, count in ((size, extent // size), (extent % size, 1)) if n and count]


def _fits_registers(roles: Roles, sizes: TileSizes) -> bool:
    processor = roles.processor
    vectors = math.ceil(min(sizes.tile_columns, roles.columns.extent) / roles.nest.lanes)
    operands = vectors + 1 if sizes.tile_rows > 1 else 1
    if roles.dot_product and roles.dot_product.widened:
        operands += 1  # The products are added in a second instruction.
    elif roles.dot_product and processor.is_arm and "dotprod" not in processor.features:
        operands = 2 * operands + 2  # Both sides are widened into two halves.
    if any(roles.slides(each) for each in roles.nest.inputs):
        operands = max(operands, processor.vector_registers // 2)  # Room for the window.
    return sizes.tile_rows * vectors + operands <= processor.vector_registers


def _is_wide(roles: Roles, operand: StridedAccess | None) -> bool:
    return operand is not None and not roles.widens(operand)


def _step(roles: Roles, decisions: Decisions, height: int, vectors: int) -> float:
    """Cycles for one step of the reduction on one register tile."""
    nest, columns = roles.nest, roles.columns
    loads = 0.0
    for each in nest.inputs:
        is_packed = (decisions["pack"] != "no" or roles.is_grouped) and each is roles.panel
        count = float(height if roles.rows and roles.rows[-1] in each.moves_with else 1)
        if (distance := roles.slides(each)) and not decisions["fuse_rows"]:
            count = 1 + (height - 1) * distance / roles.window[-1].extent
        count *= vectors if each.strides[columns] != 0 else 1
        loads += count * (ISSUE if is_packed else load_cycles(each, columns, nest.lanes))
    arithmetic = height * vectors * nest.cycles
    if roles.packed_type or roles.dot_product:
        # What was not widened as it was copied is converted at each step.
        arithmetic = height * vectors * ISSUE
        if not roles.dot_product:
            arithmetic += vectors * (decisions["pack"] == "no" and not _is_wide(roles, roles.panel))
            arithmetic += (
                height
                * WIDEN_SHARED
                * (decisions["copy"] == "no" and not _is_wide(roles, roles.shared))
            )
    issue = (arithmetic + loads) / 2
    # A tile that only just hides the latency stalls at every hiccup, unless the reduction is so
    # short that the next tile can start early. Many rows run out of address registers.
    stalls = roles.processor.latency * (
        LONG_STALL if volume(nest.reductions) > SHORT_REDUCTION else SHORT_STALL
    )
    crowding = 1 + CROWDING * max(height - roles.processor.vector_registers // 4 - 2, 0)
    cycles = max(arithmetic + LOADS_SHOWN * loads, loads, issue, stalls) * crowding
    # Counting and jumping take slots too, above all on a core that runs a second thread.
    looping = 0.0 if roles.window else LOOPING / int(decisions["unroll"])
    return (cycles + looping) / roles.group


def _is_gathered(decisions: Decisions) -> bool:
    """Whether the shared operand's part of one register tile is copied to lie together."""
    return decisions["copy"] == "tile" and decisions["order"] == "rows"


def _spread(roles: Roles, operand: StridedAccess, sizes: TileSizes) -> float:
    """How much more cache than its size a block takes, when its rows all fall on the same sets."""
    element = operand.buffer.dtype.bytes
    gap = (operand.strides[roles.rows[-1]] or 1) * element if roles.rows else element
    used = min(sizes.block_depth, roles.depth.extent) * element
    return max(math.gcd(gap, WAY_BYTES) / used, 1) if operand.strides[roles.depth] == 1 else 1


def _copying(roles: Roles, decisions: Decisions, block: float, is_far: bool) -> float:
    """Cycles for each byte of the shared operand, to copy it as often as it needs."""
    cpu = roles.processor
    if decisions["copy"] == "whole":
        return 2 / (cpu.far_bytes if is_far else cpu.near_bytes)
    sizes = tile_sizes(roles, decisions)
    if _is_gathered(decisions):
        block *= sizes.tile_rows / sizes.block_rows
    first, second, _ = cpu.caches
    rate = (
        cpu.near_bytes
        if block < first / 2
        else cpu.near_bytes / 2
        if block < second / 4
        else cpu.far_bytes
    )
    return math.ceil(roles.columns.extent / sizes.block_columns) / rate


def _traffic(roles: Roles, decisions: Decisions) -> dict[str, float]:
    """Cycles spent waiting for operands, and packing them."""
    nest, columns, sizes = roles.nest, roles.columns, tile_sizes(roles, decisions)
    cpu = roles.processor
    first, second, _ = cpu.caches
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
                    share = (
                        NEAR_STREAM if room <= second / 2 else TIGHT_SWEEP if room <= second else 1
                    )
                    parts["others"] += size * across / cpu.near_bytes * share * (block > first / 2)
                gap = abs(each.strides[nest.reductions[-1]] or 0) * element
                if gap > cpu.line_bytes and gap * block_depth > first:
                    # Each step reads another line, which the prefetcher does not foresee.
                    lines = size / element / sizes.tile_rows
                    if is_far and decisions["copy"] in ("no", "tile"):
                        parts["others"] += lines * repeats * cpu.miss_cycles
                    if not _is_gathered(decisions):
                        parts["others"] += (
                            lines
                            * across
                            * (SHARED_GAPS if gap % CROWDED_GAP else CROWDED_SHARED_GAPS)
                        )
                if is_copied:
                    parts["packing"] += size * _copying(roles, decisions, block, is_far)
            elif (block_columns if rows_outside else sizes.tile_columns) < min(
                columns.extent, LONG_ROW
            ):
                repeats = SHORT_ROWS
            parts["others"] += (
                size * repeats / cpu.far_bytes * (FAR_STREAM if is_far else NEAR_STREAM)
            )
            continue
        # What the inner loop over tiles sweeps should stay in the second level of cache.
        width = block_columns if rows_outside else min(sizes.tile_columns, columns.extent)
        block, swept = block_depth * width * element, size * sweeps * row_blocks / cpu.near_bytes
        if block > first * PANEL_ROOM and sweeps > 1:
            rise = max(block / second - SWEEP_ROOM, 0) * SWEEP_RISE
            parts["panel"] += swept * min(LEAST_SWEEP + rise, MOST_SWEEP)
        parts["panel"] += size * row_blocks / cpu.far_bytes * (FAR_PANEL if is_far else NEAR_STREAM)
        if is_far and roles.is_streamed:
            streams = max(sizes.tile_columns / each.buffer.shape[-1], 1)
            parts["panel"] += size / cpu.far_bytes * LONE_STREAM / streams
            # A short last block leaves its thread idle.
            parts["panel"] *= 1 + -columns.extent % block_columns / columns.extent
        gap = abs(each.strides[nest.reductions[-1]] or 0) * element
        if decisions["pack"] != "no":
            speed = PACK_DENSE if each.strides[columns] == 1 else PACK_TURNED
            whole = WHOLE_FAR if is_far else WHOLE_NEAR
            copies = row_blocks if decisions["pack"] == "block" else whole
            parts["packing"] += size / element * copies * speed
            if decisions["pack"] == "block" and block_depth * block_columns * element > second:
                parts["packing"] += size * row_blocks / cpu.far_bytes  # It leaves the cache unused.
        elif gap > 2 * sizes.tile_columns * element and (gap * block_depth > first or is_far):
            # Rows far apart defeat the prefetcher; a power of two also crowds the cache's sets.
            if block_depth > STREAMS or block_columns < LONG_ROW:
                parts["panel"] += swept * (PANEL_GAPS if gap % CROWDED_GAP else CROWDED_PANEL_GAPS)
                parts["panel"] += size * row_blocks / cpu.line_bytes * cpu.miss_cycles * is_far
            else:
                is_crowded = block_depth > cpu.ways and gap % CROWDED_GAP == 0
                parts["panel"] += swept * (MOST_SWEEP * is_crowded + LONG_ROW / block_columns)
    return parts


def edge_stores(rows: int, vectors: int, window: Sequence[Var] = ()) -> int:
    """About how many a register tile comes to, with a version for each way to cut it short."""
    versions = math.comb(rows + 1, 2) * (math.comb(vectors + 1, 2) + vectors)
    return versions * (volume(window) + 3)


def estimate(roles: Roles, decisions: Decisions) -> dict[str, float]:
    """Rough cycles by cause, and the number of `tasks`. Spilling makes `compute` infinite."""
    nest, columns, sizes = roles.nest, roles.columns, tile_sizes(roles, decisions)
    cpu = roles.processor
    second = cpu.caches[1]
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
    waits = (passes - 1) * (RELOAD if block > second / 8 else 0)
    compute = tiles = 0.0
    for height, down in _pieces(run, sizes.tile_rows):
        for width, across in _pieces(columns.extent, sizes.tile_columns):
            vectors, count = math.ceil(width / nest.lanes), down * across * (rows // run) * batch
            compute += _step(roles, decisions, height, vectors) * depth * count
            tiles += (
                (height * vectors + TILE_START + LOOP_START * inner_loops) * passes + waits
            ) * count
    if nest.has_borders:
        # A tile that touches a border tests each of its loads.
        share = 1 if decisions["fuse_rows"] else 2 * sizes.tile_rows / run + 2 * run / rows
        compute *= 1 + min(share, 1) * (1 if roles.window == nest.reductions else BORDER_TESTS)

    result = rows * columns.extent * batch * element
    rate = 4 * cpu.near_bytes if block < second / 4 else cpu.far_bytes
    # With more than one pass, the block of the result is also cleared first and read again.
    output = (passes if passes > 1 else decisions["fuse_rows"] == 1) * result / rate
    if nest.output.strides[columns] != 1:
        output += result / element * (TURN_FAR if rate == cpu.far_bytes else TURN_NEAR)
        output += TURNING * compute
    if decisions["order"] != "rows" and result > second / 2 and block > result / 8:
        output += result / cpu.far_bytes * STRIPES  # Narrow ones are not read ahead.
    tasks = (
        batch * math.ceil(rows / sizes.block_rows) * math.ceil(columns.extent / sizes.block_columns)
    )
    tiles += CODE * int(decisions["unroll"])
    if nest.is_typical:
        stores = edge_stores(sizes.tile_rows, sizes.tile_columns // nest.lanes, roles.window)
        tiles += stores * (EDGE_CODE + EDGE_SHARE * compute)
    parts = {"compute": compute, "tiles": tiles, "output": output, "tasks": tasks}
    return parts | _traffic(roles, decisions)
