"""Tiling a product for tensor cores, with any group of intrinsics that matches its types."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from workbench.analysis import tensor_cores as wmma
from workbench.analysis.tensor_cores import TILE
from workbench.lower.gpu.nodes import WARP
from workbench.lower.gpu.vectors import MAX_BYTES
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import block_of
from workbench.space.composition import NestSketch
from workbench.space.gpu.binding import bind_all
from workbench.space.gpu.groups import IntrinsicGroup
from workbench.space.gpu.launch_cost import launch_cycles, memory_cycles
from workbench.space.gpu.matrices import MatrixProduct, bind_grid, fetch, last_loops, stage
from workbench.space.gpu.tiling import is_wasteful
from workbench.space.sketch import Decisions, numbers, up_to
from workbench.target import Target

#: Elements added to each row of a warp's staging tile, against bank conflicts.
STAGING_SKEW = 8


def into_tiles(
    sch: Schedule, block: str | Handle, shape: Sequence[int] = (TILE, TILE)
) -> list[Handle]:
    """Split the last two loops of a block: tiles down, tiles across, and then a tile's rows."""
    loops = zip(last_loops(sch, block, 2), shape, strict=True)
    down, across = (sch.split(loop, [None, size]) for loop, size in loops)
    sch.reorder(across[0], down[1])
    return [down[0], across[0], down[1]]


def unroll(sch: Schedule, *loops: Handle) -> None:
    for loop in loops:
        if sch.get(loop).extent > 1:
            sch.unroll(loop)


class TensorCores(NestSketch):
    is_steepest = True

    def __init__(
        self, product: MatrixProduct, group: IntrinsicGroup, target: Target, has_epilogue: bool
    ) -> None:
        self.name = f"tensor cores ({group})"
        self.product = product
        self.group = group
        self.target = target
        self.has_epilogue = has_epilogue
        self.blocks = (product.block.name,)
        self.size = dict(zip("mnk", group.size, strict=True))
        m, n, k = (math.ceil(product.size(axis) / size) for axis, size in self.size.items())
        self.knobs = {
            "m_warps": up_to((1, 2, 4), m),
            "n_warps": up_to((1, 2, 4), n),
            "m_tiles": up_to((1, 2, 4), m),
            "n_tiles": up_to((1, 2, 4), n),
            "k_tiles": up_to((1, 2, 4), k),
            "stages": (1, 2, 3, 4),
            "padded_rows": (1, 0),
        }

    def tile(self, decisions: Decisions) -> tuple[int, int, int]:
        m, n = (math.prod(numbers(decisions, f"{x}_warps", f"{x}_tiles")) for x in "mn")
        return m * self.size["m"], n * self.size["n"], int(decisions["k_tiles"]) * self.size["k"]

    def starts(self) -> list[Decisions]:
        first = {**super().starts()[0], "stages": 2}
        for name in ("m_warps", "n_warps", "m_tiles", "n_tiles", "k_tiles"):
            if 2 in self.knobs[name] and self.cost(trial := {**first, name: 2}) < math.inf:
                first = trial
        return [first]

    def features(self, decisions: Decisions) -> Mapping[str, float]:
        product, (m, n, depth) = self.product, self.tile(decisions)
        warps = math.prod(numbers(decisions, "m_warps", "n_warps"))
        blocks, steps = product.tile_counts(m, n, depth)
        size, skew = self.group.in_dtype.bytes, MAX_BYTES * int(decisions["padded_rows"])
        rows = m + (n if self.group.trans_b else depth)
        shared = (depth * (m + n) * size + rows * skew) * int(decisions["stages"])
        staging = self.size["m"] * (self.size["n"] + STAGING_SKEW) * 4
        return {
            "blocks": blocks,
            "warps": warps,
            "steps": steps,
            "fetched": depth * (m + n) * size,
            "shared": shared + (self.group.store_scope != "global") * warps * staging,
        }

    def cost(self, decisions: Decisions) -> float:
        product, group, (m, n, depth) = self.product, self.group, self.tile(decisions)
        blocks, warps, steps, fetched, shared = map(int, self.features(decisions).values())
        down, across, deep, stages, is_padded = numbers(
            decisions, "m_tiles", "n_tiles", "k_tiles", "stages", "padded_rows"
        )
        if is_wasteful(product, (m, n, depth), max(group.size)) or fetched > 256 * WARP * warps:
            return math.inf
        size = group.in_dtype.bytes
        multiplying = warps * deep * down * across * 2 * size
        reading = warps * deep * (down + across) * 2 * size * (1 if is_padded else 4)
        fetching = self.fetching(m, n, depth)
        busy = steps * (max(multiplying, fetched / 48) + (reading + fetching) / 2 + 20) + m * n / 8
        gpu = self.target.gpu
        waiting = gpu.block_cycles + steps * (gpu.memory_latency / stages**1.5 + 10 * stages)
        registers = 40 + down * across * 2 * group.out_dtype.bytes + (down + across) * 4 * size
        cycles = launch_cycles(self.target, blocks, warps * WARP, registers, shared, busy, waiting)
        return cycles + self.storing(blocks, m, n)

    def fetching(self, m: int, n: int, depth: int) -> float:
        """About how many instructions of a warp one step's fetch takes."""
        product, group = self.product, self.group
        is_turned = not product.left.is_along_depth, group.trans_b != product.right.is_along_depth
        return sum(
            extent * depth / WARP * (2 / operand.lanes + 2 * turned)
            for extent, operand, turned in zip(
                (m, n), (product.left, product.right), is_turned, strict=True
            )
        )

    def storing(self, blocks: int, m: int, n: int) -> float:
        """A store to global memory leaves any epilogue or unpadding to another launch."""
        product = self.product
        if self.group.store_scope != "global":
            return 100
        is_exact = product.is_plain and product.size("m") % m == product.size("n") % n == 0
        moved = 2 * blocks * m * n * self.group.out_dtype.bytes
        is_final = is_exact and not self.has_epilogue
        return (
            0
            if is_final
            else self.target.gpu.launch_cycles + memory_cycles(self.target.gpu, moved, moved)
        )

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        product, group, name = self.product, self.group, self.product.block.name
        layouts = "mk", "nk" if group.trans_b else "kn"
        is_shared = group.store_scope != "global"
        # The staging tile gets its scope last, so that each warp's own part is placed.
        staged = stage(sch, product, self.tile(decisions), layouts, "global" if is_shared else None)
        store = sch.cache_write(name, 0, wmma.ACCUMULATOR)
        *batch, m, n, k = sch.get_loops(name)
        rows, columns = (
            sch.split(loop, [None, *numbers(decisions, f"{x}_warps", f"{x}_tiles"), self.size[x]])
            for x, loop in (("m", m), ("n", n))
        )
        steps, deep, within = sch.split(k, [None, int(decisions["k_tiles"]), self.size["k"]])
        grid, warps, tiles, inner = zip(rows, columns, strict=True)
        sch.reorder(*grid, *warps, steps, deep, *tiles, *inner, within)

        nests = [(self.place_store(sch, store, warps[1], staged.result), group.store)]
        for copy, axes, scope, intrinsic in (
            (staged.left, layouts[0], wmma.LEFT, group.load_a),
            (staged.right, layouts[1], wmma.RIGHT, group.load_b),
        ):
            load = sch.cache_read(name, block_of(sch, copy).buffer.name, scope)
            sch.compute_at(load, deep, preserve_unit_loops=True)
            nests.append((into_tiles(sch, load, [self.size[x] for x in axes]), intrinsic))

        bind_grid(sch, [*batch, *grid])
        bind_all(sch, warps, ["threadIdx.z", "threadIdx.y"])
        sizes = {
            f"threadIdx.{axis}": sch.get(x).extent for axis, x in zip("zy", warps, strict=True)
        }
        sizes["threadIdx.x"] = WARP
        for copy, axes, operand in zip(
            staged[:2], layouts, (product.left, product.right), strict=True
        ):
            assert copy is not None
            fetch(sch, copy, steps, axes, operand, sizes, int(decisions["stages"]))
            if decisions["padded_rows"]:
                lanes = MAX_BYTES // group.in_dtype.bytes
                sch.storage_align(copy, 0, -2, 2 * lanes, lanes)

        init = sch.decompose_reduction(name, steps)
        nests += [(last_loops(sch, init, 4)[:3], group.init), ([*tiles, inner[0]], group.compute)]
        unroll(sch, deep)
        for (down, across, tile), intrinsic in nests:
            unroll(sch, down, across)
            if intrinsic:
                sch.tensorize(tile, intrinsic)

    def place_store(
        self, sch: Schedule, store: Handle, warp: Handle, result: str | None, batch: int = 1
    ) -> list[Handle]:
        """Have each warp store its tiles, `batch` at a time if that is through shared memory."""
        sch.reverse_compute_at(store, warp, preserve_unit_loops=True)
        stored = into_tiles(sch, store, self.group.size[:2])
        if result and self.group.store_scope != "global":
            at = stored[1]
            if batch > 1:
                at, stored[1] = sch.split(at, [None, batch])
                unroll(sch, at)
            sch.reverse_compute_at(result, at, preserve_unit_loops=True)
            sch.set_scope(store, 0, self.group.store_scope)
            sch.storage_align(store, 0, -2, 2 * STAGING_SKEW, STAGING_SKEW)
            lanes = min(MAX_BYTES // self.group.out_dtype.bytes, 8)
            _, lane, vector = sch.split(sch.fuse(*last_loops(sch, result, 2)), [None, WARP, lanes])
            sch.bind(lane, "threadIdx.x")
            sch.vectorize(vector)
        return stored
