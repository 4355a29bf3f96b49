"""Tiling a large product for sm_90, whose tensor cores read shared memory themselves."""

from __future__ import annotations

from collections.abc import Mapping

from workbench.analysis import tensor_cores as wmma
from workbench.analysis.tensor_cores import GROUP_WIDTHS, TILE
from workbench.ir.dtypes import f16, f32
from workbench.lower.gpu.limits import capability
from workbench.lower.gpu.nodes import GROUP_WARPS, PANEL, WARP
from workbench.schedule.schedule import Schedule
from workbench.space.gpu.binding import bind_all
from workbench.space.gpu.groups import IntrinsicGroup
from workbench.space.gpu.launch_cost import launch_cycles
from workbench.space.gpu.matrices import MatrixProduct, bind_grid, fetch, stage
from workbench.space.gpu.tensor_cores import (
    STAGING_SKEW,
    TensorCores,
    into_tiles,
    unroll,
)
from workbench.space.sketch import Decisions, numbers
from workbench.target import Target

#: Smaller products have too few tiles of this size to be worth it.
MIN_EXTENT = 256


def suits_warp_groups(product: MatrixProduct, group: IntrinsicGroup, arch: str) -> bool:
    return (
        capability(arch) == 90
        and (group.is_built_in and group.in_dtype.is_half and group.out_dtype is f32)
        and group.trans_b == product.right.is_along_depth
        and min(map(product.size, "mnk")) >= MIN_EXTENT
    )


class WarpGroups(TensorCores):
    """It keeps the group's init and store. One instruction does the loads and the product."""

    def __init__(
        self, product: MatrixProduct, group: IntrinsicGroup, target: Target, has_epilogue: bool
    ) -> None:
        super().__init__(product, group, target, has_epilogue)
        self.name = f"warp groups ({group})"
        self.knobs = {
            "groups": (1, 2),
            "width": GROUP_WIDTHS,
            "stages": (2, 3, 4),
            "staged": (1, 2, 4),
        }

    def starts(self) -> list[Decisions]:
        return [{"groups": 2, "width": 128, "stages": 3, "staged": 2}]

    def tile(self, decisions: Decisions) -> tuple[int, int, int]:
        return int(decisions["groups"]) * GROUP_WARPS * TILE, int(decisions["width"]), PANEL

    def features(self, decisions: Decisions) -> Mapping[str, float]:
        m, n, depth = self.tile(decisions)
        blocks, steps = self.product.tile_counts(m, n, depth)
        fetched, warps = depth * (m + n) * f16.bytes, m // TILE
        row = TILE * int(decisions["staged"]) + STAGING_SKEW
        staging = (self.group.store_scope != "global") * warps * TILE * row * f32.bytes
        return {
            "blocks": blocks,
            "warps": warps,
            "steps": steps,
            "fetched": fetched,
            "shared": fetched * int(decisions["stages"]) + staging,
        }

    def cost(self, decisions: Decisions) -> float:
        m, n, depth = self.tile(decisions)
        blocks, warps, steps, fetched, shared = map(int, self.features(decisions).values())
        step = max(m * n * depth / 2048, fetched / 40) + self.fetching(m, n, depth) / 8
        gpu = self.target.gpu
        waiting = gpu.block_cycles + steps * gpu.memory_latency / int(decisions["stages"]) ** 1.5
        busy = steps * step + m * n / 8 + 8 * n / int(decisions["staged"])
        cycles = launch_cycles(
            self.target, blocks, warps * WARP, 56 + n // 2, shared, busy, waiting
        )
        return cycles + self.storing(blocks, m, n)

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        product, group, name = self.product, self.group, self.product.block.name
        groups, width, stages = numbers(decisions, "groups", "width", "stages")
        layouts = "mk", "nk" if group.trans_b else "kn"
        scope = None if group.store_scope == "global" else "global"
        staged = stage(sch, product, self.tile(decisions), layouts, scope)
        store = sch.cache_write(name, 0, wmma.ACCUMULATOR)
        *batch, m, n, k = sch.get_loops(name)
        down, *warps, rows = sch.split(m, [None, groups, GROUP_WARPS, TILE])
        across, columns = sch.split(n, [None, width])
        steps, deep, within = sch.split(k, [None, PANEL // TILE, TILE])
        sch.reorder(down, across, *warps, steps, deep, rows, columns, within)
        stored = self.place_store(sch, store, warps[1], staged.result, int(decisions["staged"]))

        bind_grid(sch, [*batch, down, across])
        bind_all(sch, warps, ["threadIdx.z", "threadIdx.y"])
        sizes = {"threadIdx.z": groups, "threadIdx.y": GROUP_WARPS, "threadIdx.x": WARP}
        fetch(sch, staged.left, steps, layouts[0], product.left, sizes, stages)
        fetch(sch, staged.right, steps, layouts[1], product.right, sizes, stages)

        filled = into_tiles(sch, sch.decompose_reduction(name, steps))
        unroll(sch, deep, *filled[:2], *stored[:2])
        sch.tensorize(filled[2], group.init)
        sch.tensorize(stored[2], group.store)
        sch.tensorize(rows, wmma.group_multiply_name(group.in_dtype, width, group.trans_b))
