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
from workbench.ir.program import Block
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import arrange, attempt, present, tiled
from workbench.space.cpu.block_sketch import BlockSketch, current_nest, run_in_parallel
from workbench.space.cpu.maps import schedule_map
from workbench.space.cpu.nests import Nest, StridedAccess, volume
from workbench.space.cpu.tile_cost import estimate
from workbench.space.cpu.tile_shape import roles_for, tile_sizes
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


class RegisterTiles(BlockSketch):
    """`prologue` is a block that feeds only this one, and `epilogue` one that it feeds."""

    def __init__(
        self,
        nest: Nest,
        target: Target,
        columns: Var,
        prologue: Block | None,
        epilogue: Block | None,
    ) -> None:
        roles = self.roles = roles_for(nest, columns, target.processor)
        nest = roles.nest
        super().__init__(nest, target)
        self.name = f"tiles-{nest.loops.index(columns)}"
        self.blocks += tuple(block.name for block in (prologue, epilogue) if block)
        self.prologue = prologue
        self.epilogue = epilogue.name if epilogue else None
        rows = volume(roles.rows)
        most = math.ceil(columns.extent / nest.lanes)
        steps = nest.reductions[-1].extent // roles.group
        # LLVM regroups integer sums, and with four steps to regroup it runs out of registers.
        unrolls: tuple[int, ...] = (2, 4) if nest.output.buffer.dtype.is_float else (2,)
        unrolls = () if roles.window or nest.is_typical else unrolls
        tallest = min(rows, 8) if nest.is_typical else rows
        # A dense panel that is read only once would come from memory just as it does for a copy.
        is_read_once = rows == 1 and not roles.dot_product and roles.is_dense
        is_kept = roles.panel_axis is None or roles.is_grouped or is_read_once
        packs = ("no",) if is_kept else ("no", "block", "whole")
        shared, is_wide = roles.shared, roles.widens(roles.shared)
        # A dense operand of the right type is as fast where it lies.
        is_strided = shared is not None and shared.strides[nest.reductions[-1]] not in (0, 1)
        is_copyable = is_wide or (is_strided and not prologue and not roles.window)
        copies = ("no", "block", "tile", "whole") if is_copyable else ("no",)
        widths = (1, 2, 3, 4, 5, 6, 8, *((12, 16) if roles.is_streamed else ()))
        self.knobs = {
            "tile_rows": tuple(n for n in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14) if n <= tallest),
            "vectors": tuple(n for n in widths if n <= most),
            "rows": _up_to(rows, 16),
            "columns": _up_to(columns.extent, nest.lanes * 2),
            "depth": _up_to(roles.depth.extent, 32 if rows > 16 else 4),
            "order": ("rows", "columns") if rows > 1 else ("rows",),
            "fuse_rows": (0, 1) if len(roles.rows) > 1 else (0,),
            "pack": packs[1:] if roles.dot_product and not roles.is_grouped else packs,
            "copy": copies[1:] if roles.dot_product and is_wide else copies,
            "unroll": (1, *(n for n in unrolls if steps % n == 0)),
            "prefetch": (0, 16, 64) if roles.panel and steps >= 16 else (0,),
            "prefetch_result": (0, 1) if rows > 1 and steps >= 16 else (0,),
            "prologue": ("before", "block") if prologue else ("before",),
            "parallel": self.parallel_choices,
        }

    def features(self, decisions: Decisions) -> Mapping[str, float]:
        parts = estimate(self.roles, decisions)
        return {**parts, **tile_sizes(self.roles, decisions)._asdict()}

    def cost(self, decisions: Decisions) -> float:
        parts = estimate(self.roles, decisions)
        tasks = int(parts.pop("tasks"))
        before, inside = self._prologue_cycles(decisions)
        cycles = (sum(parts.values()) + inside) * (1.005 if decisions["prefetch"] else 1)
        if decisions["prefetch_result"]:
            cycles *= 0.995 if parts.get("output", 0) > 0.01 * cycles else 1.002
        return before + self.shared_out(cycles, tasks, decisions["parallel"])

    def _prologue_cycles(self, decisions: Decisions) -> tuple[float, float]:
        """What the prologue costs before the nest, and within it."""
        source = self.prologue.buffer if self.prologue else None
        fed = next((x for x in self.nest.inputs if x.buffer == source), None)
        if fed is None:
            return 0.0, 0.0
        roles, sizes = self.roles, tile_sizes(self.roles, decisions)
        size = fed.buffer.size * fed.buffer.dtype.bytes
        second = self.processor.caches[1]
        if decisions["prologue"] == "before":
            cycles = size / (
                self.processor.far_bytes / 2 if size > second / 4 else self.processor.near_bytes / 2
            )
            return self.shared_out(cycles, 16 * self.threads, decisions["parallel"]), 0.0
        # Each block repeats the halo, and whatever its columns or its batch do not select.
        repeats = volume([axis for axis in roles.batch if axis not in fed.moves_with])
        if roles.columns not in fed.moves_with:
            repeats *= math.ceil(roles.columns.extent / sizes.block_columns)
        if roles.rows and roles.rows[0] not in fed.moves_with:
            repeats *= math.ceil(volume(roles.rows) / sizes.block_rows)
        halo = 1 + 2 / sizes.block_outer if len(roles.rows) > 1 else 3 if roles.batch else 1
        share = sizes.block_rows / volume(roles.rows)
        rate = (
            self.processor.near_bytes / 2
            if size * share * halo < second / 4
            else self.processor.far_bytes / 2
        )
        return 0.0, size * repeats * halo / rate

    def starts(self) -> list[Decisions]:
        knobs = self.knobs
        whole: dict[str, Choice] = {name: values[-1] for name, values in knobs.items()}
        plain = ("unroll", "prefetch", "prefetch_result", "order", "copy", "parallel")
        whole |= {knob: knobs[knob][0] for knob in plain}
        # The two sides of the register tile only make sense together, so all pairs are tried.
        tiles = [
            {**whole, "tile_rows": rows, "vectors": vectors, "fuse_rows": fuse}
            for fuse in knobs["fuse_rows"]
            for rows in knobs["tile_rows"]
            for vectors in knobs["vectors"]
        ]
        tile = min(tiles, key=self.cost)
        return [
            {
                **tile,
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

    def _near(self, knob: str, size: int) -> Choice:
        return min(self.knobs[knob], key=lambda value: abs(int(value) - size))

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        roles, nest = self.roles, self.nest
        sizes = tile_sizes(roles, decisions)
        epilogue = self._make_columns_dense(sch)
        loops = self.handles(sch)
        columns = tiled(sch, loops[roles.columns], [sizes.block_columns, sizes.tile_columns])
        row_block, row_loops, row_tile = self._tile_rows(sch, loops, decisions)
        depth_block, loops[roles.depth] = tiled(sch, loops[roles.depth], [sizes.block_depth])  # type: ignore[assignment]
        *steps, innermost = (loops[axis] for axis in nest.reductions)
        unrolled = [loops[axis] for axis in roles.window if not roles.dot_product]
        dot: list[Handle | None] = []
        if roles.dot_product:
            innermost, group = sch.split(innermost, [None, roles.group])
            columns[2], lanes = sch.split(columns[2], [None, nest.lanes])
            dot = [lanes, group]
        if not unrolled and int(decisions["unroll"]) > 1:
            innermost, part = sch.split(innermost, [None, int(decisions["unroll"])])
            unrolled = [part]
        steps = [loop for loop in (*steps, innermost) if loop not in unrolled]

        units = [loops[axis] for axis in nest.loops if axis.extent == 1]
        blocks = [*units, *(loops[axis] for axis in roles.batch), columns[0], row_block]
        tiles = (
            [*row_loops, columns[1]] if decisions["order"] == "rows" else [columns[1], *row_loops]
        )
        inner = [*steps, *unrolled, row_tile, columns[2], *dot]
        arrange(sch, self.block, [*blocks, depth_block, *tiles, *inner])
        for loop in present([*unrolled, row_tile]):
            sch.unroll(loop)
        (sch.unroll if dot else sch.vectorize)(columns[2])

        if decisions["pack"] != "no":
            places = present([*blocks, depth_block]) if decisions["pack"] == "block" else []
            self._pack(sch, sizes.tile_columns, places[-1] if places else None)
        if decisions["copy"] != "no":
            depths = {"whole": [], "block": [*blocks, depth_block]}
            around = [*blocks, depth_block, *(row_loops if decisions["order"] == "rows" else ())]
            self._copy_shared(sch, present(depths.get(str(decisions["copy"]), around)))
        if self.prologue is not None:
            places = present(blocks) if decisions["prologue"] == "block" else []
            is_moved = bool(places) and attempt(sch, sch.compute_at, self.prologue.name, places[-1])
            schedule_map(sch, self.prologue.name, self.target, may_be_parallel=not is_moved)
        if epilogue is not None:
            # Straight after the register tile if that is final, and a plain box of the output.
            is_box = not decisions["fuse_rows"] and nest.output.strides[roles.columns] == 1
            at_tile = depth_block is None and is_box
            self._finish(sch, epilogue, present([*blocks, *tiles] if at_tile else blocks), at_tile)
        if decisions["parallel"]:
            run_in_parallel(sch, blocks, self.threads)
        if roles.dot_product:
            sch.tensorize(dot[0], roles.dot_product.intrinsic)
        if decisions["prefetch_result"] and present(tiles):
            attempt(sch, sch.prefetch, present(tiles)[-1], sch.get(self.block).buffer.name)
        if decisions["prefetch"] and steps and roles.panel is not None:
            position = nest.block.reads.index(roles.panel.buffer)
            distance = int(decisions["prefetch"]) // int(decisions["unroll"])
            attempt(
                sch, sch.prefetch, steps[-1], sch.get(self.block).reads[position].name, distance
            )

    def _tile_rows(
        self, sch: Schedule, loops: dict[Var, Handle], decisions: Decisions
    ) -> tuple[Handle | None, list[Handle | None], Handle | None]:
        """The loop over blocks of rows, those over tiles, and the one within a tile."""
        rows = [loops[axis] for axis in self.roles.rows]
        sizes = tile_sizes(self.roles, decisions)
        if not rows:
            return None, [], None
        if len(rows) == 1:
            size = -(-sizes.block_rows // sizes.tile_rows) * sizes.tile_rows
            block, tiles, tile = tiled(sch, rows[0], [size, sizes.tile_rows])
            return block, [tiles], tile
        block, first = tiled(sch, rows[0], [sizes.block_outer])
        rest = present([first, *rows[1:]])
        if decisions["fuse_rows"] and len(rest) > 1:
            around = sch.get_loops(self.block)
            between = [loop for loop in around[around.index(rest[0]) :] if loop not in rest]
            arrange(sch, self.block, [*rest, *between])
            rest = [sch.fuse(*rest)]
        tiles, tile = tiled(sch, rest[-1], [sizes.tile_rows])
        return block, [*rest[:-1], tiles], tile

    def _make_columns_dense(self, sch: Schedule) -> str | None:
        """Accumulate in a layout whose last axis is the columns. Gives the block that follows."""
        output, columns = self.nest.output, self.roles.columns
        if output.strides[columns] == 1:
            return self.epilogue
        epilogue = self.epilogue or sch.cache_write(self.block).name
        names = [f"x{axis}" for axis in range(len(output.access.indices))]
        axis = next(n for n, x in enumerate(output.access.indices) if x.as_var == columns)
        order = ", ".join([*names[:axis], *names[axis + 1 :], names[axis]])
        sch.transform_layout(self.block, ("write", 0), f"lambda {', '.join(names)}: ({order},)")
        return str(epilogue)

    def _copied(self, sch: Schedule, operand: StridedAccess) -> Handle:
        copy: Handle = sch.cache_read(self.block, operand.buffer.name, "global", [self.block])
        if self.roles.widens(operand):
            sch.set_dtype(copy, 0, str(self.roles.packed_type))
        return copy

    def _copy_shared(self, sch: Schedule, around: list[Handle]) -> None:
        """Copy the operand that the lanes share, so that its rows lie close and need no cast."""
        assert self.roles.shared is not None
        copy = self._copied(sch, self.roles.shared)
        if around:
            sch.compute_at(copy, around[-1])
        schedule_map(sch, copy.name, self.target, may_be_parallel=not around)

    def _pack(self, sch: Schedule, width: int, place: Handle | None) -> None:
        """Copy the panel operand so that the innermost loops read it in one sweep."""
        roles, panel = self.roles, self.roles.panel
        assert panel is not None and roles.panel_axis is not None
        copy = self._copied(sch, panel)
        names = [f"x{axis}" for axis in range(len(panel.access.indices))]
        across = names[roles.panel_axis]

        def position(axis: int) -> int:
            moving = panel.access.indices[axis].variables
            return max((n for n, v in enumerate(self.nest.reductions) if v in moving), default=-1)

        axes = sorted((n for n in range(len(names)) if n != roles.panel_axis), key=position)
        batch = [names[axis] for axis in axes if position(axis) < 0]
        depth = [names[axis] for axis in axes if position(axis) >= 0]
        places = [*batch, f"{across} // {width}", *depth, f"{across} % {width}"]
        if roles.dot_product:
            last, group = depth[-1], roles.group
            places[-2:] = [f"{last} // {group}", places[-1], f"{last} % {group}"]
        layout = ", ".join(places)
        sch.transform_layout(copy, ("write", 0), f"lambda {', '.join(names)}: ({layout})")
        if place is not None:
            sch.compute_at(copy, place)
        else:
            own = sch.get_loops(copy)[-len(names) :]
            tiled(sch, own[roles.panel_axis], [width])
            if roles.dot_product:
                tiled(sch, own[axes[-1]], [roles.group])
        schedule_map(sch, copy.name, self.target, may_be_parallel=place is None)

    def _finish(self, sch: Schedule, epilogue: str, places: list[Handle], at_tile: bool) -> None:
        is_moved = bool(places) and attempt(sch, sch.reverse_compute_at, epilogue, places[-1])
        schedule_map(sch, epilogue, self.target, may_be_parallel=not is_moved)
        if is_moved and at_tile and current_nest(sch, epilogue, self.target).cycles <= 2:
            # Constant positions let the tile go from registers to the output with no stop between.
            own = sch.get_loops(epilogue)
            for rows in own[own.index(places[-1]) + 1 : -1]:
                sch.unroll(rows)
