"""Reductions with a register tile: products, convolutions, pooling, and sums down columns.

for batch, blocks of columns, blocks of rows:   in parallel
    for blocks of the reduction:
        pack the operand that moves with the columns
        for tiles of rows, tiles of columns:
            for the rest of the reduction:      the tile stays in registers
                unrolled rows, vectors of columns
    the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from workbench.ir.index import Var
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.cpu.maps import schedule_map
from workbench.space.cpu.nests import Nest, volume
from workbench.space.cpu.stage import (
    Stage,
    arrange,
    attempt,
    current_nest,
    descend,
    present,
    run_in_parallel,
    tiled,
)
from workbench.space.cpu.tile_cost import estimate, roles_for, tiling
from workbench.space.sketch import Choice, Decisions
from workbench.target import Target

_SIZES = (4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)


def _up_to(extent: int, least: int) -> tuple[int, ...]:
    return (*(size for size in _SIZES if least <= size < extent), extent)


def vector_axes(nest: Nest) -> list[Var]:
    """The spatial axes that are worth trying in the lanes."""
    return [
        axis
        for axis in nest.spatial
        if nest.output.strides[axis] == 1
        or (
            axis.extent >= nest.lanes
            and any(index.as_var == axis for index in nest.output.access.indices)
            and (nest.has_reuse or any(each.strides[axis] == 1 for each in nest.inputs))
        )
    ]


class TiledStage(Stage):
    def __init__(self, nest: Nest, target: Target, columns: Var, epilogue: str | None) -> None:
        super().__init__(nest, target)
        roles = self.roles = roles_for(nest, columns)
        self.epilogue = epilogue
        rows = volume(roles.rows)
        most = math.ceil(columns.extent / nest.lanes)
        innermost = nest.reductions[-1].extent
        self.knobs = {
            "tile_rows": tuple(n for n in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14) if n <= rows),
            "vectors": tuple(n for n in (1, 2, 3, 4, 5, 6, 8) if n <= most),
            "rows": _up_to(rows, 16),
            "columns": _up_to(columns.extent, nest.lanes * 2),
            "depth": _up_to(roles.depth.extent, 32 if rows > 4 else 4),
            "order": ("rows", "columns") if rows > 1 else ("rows",),
            "fuse_rows": (0, 1) if len(roles.rows) > 1 else (0,),
            "pack": ("no",) if roles.panel_axis is None else ("no", "block", "whole"),
            "unroll": tuple(
                n for n in (1, 2, 4) if n == 1 or (innermost > 4 and innermost % n == 0)
            ),
            "parallel": self.parallel_choices,
        }

    def features(self, decisions: Decisions) -> Mapping[str, float]:
        parts = estimate(self.roles, decisions, self.target.processor)
        return {**parts, **tiling(self.roles, decisions)._asdict()}

    def cost(self, decisions: Decisions) -> float:
        parts = estimate(self.roles, decisions, self.target.processor)
        tasks = int(parts.pop("tasks"))
        return self.shared_out(sum(parts.values()), tasks, decisions["parallel"])

    def default(self) -> Decisions:
        knobs = self.knobs
        whole: dict[str, Choice] = {name: values[-1] for name, values in knobs.items()}
        whole |= {"unroll": 1, "order": "rows", "parallel": knobs["parallel"][0]}
        # The two sides of the register tile only make sense together, so all pairs are tried.
        tiles = [
            {**whole, "tile_rows": rows, "vectors": vectors}
            for rows in knobs["tile_rows"]
            for vectors in knobs["vectors"]
        ]
        tile = min(tiles, key=self.cost)
        blocks: list[dict[str, Choice]] = [
            {
                "pack": pack,
                "order": order,
                "columns": self._near("columns", width),
                "depth": self._near("depth", depth),
            }
            for pack in knobs["pack"][:2]
            for order, width, depth in (
                ("rows", 128, 384),
                (knobs["order"][-1], 32, 1024),
                ("rows", 1024, 8),
            )
        ]
        return min((descend(knobs, {**tile, **each}, self.cost) for each in blocks), key=self.cost)

    def _near(self, knob: str, size: int) -> Choice:
        return min(self.knobs[knob], key=lambda value: abs(int(value) - size))

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        roles, nest = self.roles, self.nest
        sizes = tiling(roles, decisions)
        epilogue = self._make_columns_dense(sch)
        loops = self.handles(sch)
        columns = tiled(sch, loops[roles.columns], [sizes.block_columns, sizes.tile_columns])
        row_block, row_loops, row_tile = self._tile_rows(sch, loops, decisions)
        depth_block, loops[roles.depth] = tiled(sch, loops[roles.depth], [sizes.block_depth])  # type: ignore[assignment]
        *steps, innermost = (loops[axis] for axis in nest.reductions)
        extent, factor = sch.get(innermost).extent, int(decisions["unroll"])
        last, unrolled = tiled(sch, innermost, [extent if extent <= 4 else factor])

        units = [loops[axis] for axis in nest.loops if axis.extent == 1]
        blocks = [*units, *(loops[axis] for axis in roles.batch), columns[0], row_block]
        tiles = (
            [*row_loops, columns[1]] if decisions["order"] == "rows" else [columns[1], *row_loops]
        )
        inner = [*steps, last, unrolled, row_tile, columns[2]]
        arrange(sch, self.name, [*blocks, depth_block, *tiles, *inner])
        for loop in present([unrolled, row_tile]):
            sch.unroll(loop)
        sch.vectorize(columns[2])

        if decisions["pack"] != "no":
            places = present([*blocks, depth_block]) if decisions["pack"] == "block" else []
            self._pack(sch, sizes.tile_columns, places[-1] if places else None)
        if epilogue is not None:
            # Straight after the register tile if that is final, and a plain box of the output.
            is_box = not decisions["fuse_rows"] and nest.output.strides[roles.columns] == 1
            at_tile = depth_block is None and is_box
            self._finish(sch, epilogue, present([*blocks, *tiles] if at_tile else blocks), at_tile)
        if decisions["parallel"]:
            run_in_parallel(sch, blocks, self.threads)

    def _tile_rows(
        self, sch: Schedule, loops: dict[Var, Handle], decisions: Decisions
    ) -> tuple[Handle | None, list[Handle | None], Handle | None]:
        """The loop over blocks of rows, those over tiles, and the one within a tile."""
        rows = [loops[axis] for axis in self.roles.rows]
        sizes = tiling(self.roles, decisions)
        if not rows:
            return None, [], None
        if len(rows) == 1:
            size = -(-sizes.block_rows // sizes.tile_rows) * sizes.tile_rows
            block, tiles, tile = tiled(sch, rows[0], [size, sizes.tile_rows])
            return block, [tiles], tile
        block, first = tiled(sch, rows[0], [sizes.block_outer])
        rest = present([first, *rows[1:]])
        if decisions["fuse_rows"] and len(rest) > 1:
            around = sch.get_loops(self.name)
            between = [loop for loop in around[around.index(rest[0]) :] if loop not in rest]
            arrange(sch, self.name, [*rest, *between])
            rest = [sch.fuse(*rest)]
        tiles, tile = tiled(sch, rest[-1], [sizes.tile_rows])
        return block, [*rest[:-1], tiles], tile

    def _make_columns_dense(self, sch: Schedule) -> str | None:
        """Accumulate in a layout whose last axis is the columns. Gives the block that follows."""
        output, columns = self.nest.output, self.roles.columns
        if output.strides[columns] == 1:
            return self.epilogue
        epilogue = self.epilogue or sch.cache_write(self.name).name
        names = [f"x{axis}" for axis in range(len(output.access.indices))]
        axis = next(n for n, x in enumerate(output.access.indices) if x.as_var == columns)
        order = ", ".join([*names[:axis], *names[axis + 1 :], names[axis]])
        sch.transform_layout(self.name, ("write", 0), f"lambda {', '.join(names)}: ({order},)")
        return str(epilogue)

    def _pack(self, sch: Schedule, width: int, place: Handle | None) -> None:
        """Copy the panel operand so that the innermost loops read it in one sweep."""
        roles, panel = self.roles, self.roles.panel
        assert panel is not None and roles.panel_axis is not None
        copy = sch.cache_read(self.name, panel.buffer.name, "global", [self.name])
        names = [f"x{axis}" for axis in range(len(panel.access.indices))]
        across = names[roles.panel_axis]

        def position(axis: int) -> int:
            moving = panel.access.indices[axis].variables
            return max((n for n, v in enumerate(self.nest.reductions) if v in moving), default=-1)

        axes = sorted((n for n in range(len(names)) if n != roles.panel_axis), key=position)
        batch = [names[axis] for axis in axes if position(axis) < 0]
        depth = [names[axis] for axis in axes if position(axis) >= 0]
        layout = ", ".join([*batch, f"{across} // {width}", *depth, f"{across} % {width}"])
        sch.transform_layout(copy, ("write", 0), f"lambda {', '.join(names)}: ({layout})")
        if place is not None:
            sch.compute_at(copy, place)
        else:
            own = sch.get_loops(copy)[-len(names) :]
            tiled(sch, own[roles.panel_axis], [width])
        schedule_map(sch, copy.name, self.target, may_be_parallel=place is None)

    def _finish(self, sch: Schedule, epilogue: str, places: list[Handle], at_tile: bool) -> None:
        is_moved = bool(places) and attempt(sch, sch.reverse_compute_at, epilogue, places[-1])
        schedule_map(sch, epilogue, self.target, may_be_parallel=not is_moved)
        if is_moved and at_tile and current_nest(sch, epilogue, self.target).cycles <= 2:
            # Constant positions let the tile go from registers to the output with no stop between.
            own = sch.get_loops(epilogue)
            for rows in own[own.index(places[-1]) + 1 : -1]:
                sch.unroll(rows)
