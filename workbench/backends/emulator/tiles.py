"""Tensor-core instructions in the emulator. Each warp holds whole tiles."""

from __future__ import annotations

import numpy as np

from workbench.analysis.tensor_cores import ACCUMULATOR, TILE
from workbench.backends.emulator.counts import LaunchCounts
from workbench.backends.emulator.memory import DEFINED, UNWRITTEN
from workbench.backends.emulator.threads import Array, HazardError, Mask
from workbench.backends.emulator.values import Evaluator, both
from workbench.ir.dtypes import f32, promote
from workbench.ir.expr import Buffer, Load
from workbench.lower.gpu import nodes
from workbench.lower.gpu.fragments import row_piece
from workbench.lower.gpu.nodes import GROUP_WARPS, PANEL, WARP, Launch, is_fragment

_PER_LANE = TILE * TILE // WARP


def _as_tf32(values: Array) -> Array:
    """Rounded to 11 significant bits, with ties away from zero."""
    rounded = (values.view(np.uint32) + 0x1000) & 0xFFFFE000
    return np.where(np.isnan(values), values, rounded.view(np.float32))


class Tiles:
    """The fragment buffers of some blocks."""

    def __init__(self, launch: Launch, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.threads = evaluator.threads
        self.warps = self.threads.count // WARP
        self.is_tf32 = launch.tiles.is_tf32
        fragments = filter(is_fragment, launch.allocations)
        shapes = {x: (self.warps, x.size, *launch.tiles.shape(x)) for x in fragments}
        self.data = {x: np.zeros(shape, x.dtype.numpy) for x, shape in shapes.items()}
        self.origin = {x: np.full(shape[:2], UNWRITTEN, np.int32) for x, shape in shapes.items()}
        #: What each batch of group products that is still running reads. The last is open.
        self.batches: list[list[tuple[Buffer, Array, Mask]]] = [[]]

    def await_products(self, pending: int) -> None:
        """Products may read their operands at any time until they end, so they count again now."""
        evaluator = self.evaluator
        counts, evaluator.counts = evaluator.counts, None
        for batch in self.batches[:-1]:
            for buffer, offset, mask in batch:
                evaluator.read(buffer, offset, mask, _PER_LANE)
        evaluator.counts, evaluator.undefined = counts, None
        self.batches = [*self.batches[len(self.batches) - pending :], []]

    def _place(self, tile: Load, warps: Array) -> tuple[Array, Array]:
        number = self.evaluator.index(tile.indices[0], None)
        number = np.broadcast_to(number, self.threads.count)[warps * WARP]
        if (outside := (number < 0) | (number >= tile.buffer.size)).any():
            who = self.threads.describe(self.threads.number[warps[outside][0] * WARP])
            raise HazardError(
                f"Out of bounds: the warp of {who} uses tile {number[outside][0]} of "
                f"{tile.buffer.name}, which has {tile.buffer.size}.",
                "out of bounds",
            )
        return warps, number

    def _read(self, tile: Load, warps: Array) -> tuple[Array, Array]:
        place = self._place(tile, warps)
        origin = self.origin[tile.buffer][place]
        if (fresh := origin == UNWRITTEN).any():
            who = self.threads.describe(self.threads.number[warps[fresh][0] * WARP])
            self.evaluator.origins.append(
                f"Uninitialised memory: the warp of {who} uses tile {place[1][fresh][0]} of "
                f"{tile.buffer.name} before anything has written it."
            )
            origin = np.where(fresh, len(self.evaluator.origins), origin)
        return self.data[tile.buffer][place], origin

    def _write(self, tile: Load, warps: Array, value: Array, origin: Array | int) -> None:
        place = self._place(tile, warps)
        self.data[tile.buffer][place] = value
        self.origin[tile.buffer][place] = origin

    def _keeper(self, warps: Array) -> LaunchCounts | None:
        """The counts, if they keep what the first warp does, and it is among these."""
        counts = self.evaluator.counts
        return counts if counts and counts.is_keeping and warps[0] == 0 else None

    def _note_product(self, warps: Array, *tiles: Load) -> None:
        if counts := self._keeper(warps):
            index = self.evaluator.index
            places = ((x.buffer, int(np.ravel(index(x.indices[0], None))[0])) for x in tiles)
            counts.products.append(tuple(places))

    def run(self, step: nodes.TileStep, mask: Mask) -> None:
        warps = np.arange(self.warps)
        if mask is not None:
            warps = warps[np.broadcast_to(mask, self.threads.count)[::WARP]]
        if isinstance(step, nodes.FragmentFill):
            self._write(step.fragment, warps, self.evaluator.value(step.value, mask), DEFINED)
        elif isinstance(step, nodes.FragmentMove):
            self._move(step, warps, mask)
            if (counts := self._keeper(warps)) and step.fragment.buffer.scope != ACCUMULATOR:
                counts.tile_loads += 1
        elif isinstance(step, nodes.GroupMultiply):
            self._multiply_as_group(step, warps, mask)
        else:
            self._note_product(warps, step.total, step.left, step.right)
            parts = [self._read(each, warps) for each in (step.total, step.left, step.right)]
            own = step.total.dtype
            wide = promote(own, f32) if own.is_float else own
            total, left, right = (value.astype(wide.numpy) for value, _ in parts)
            left, right = (_as_tf32(left), _as_tf32(right)) if self.is_tf32 else (left, right)
            left = left.swapaxes(1, 2) if step.left_is_column_major else left
            right = right.swapaxes(1, 2) if step.right_is_column_major else right
            total += np.einsum("wik,wkj->wij", left, right)
            self._write(step.total, warps, total, np.max([origin for _, origin in parts], axis=0))

    def _shared_tile(self, first: Load, skip: Array | int, mask: Mask) -> tuple[Array, Array]:
        """For each warp, a tile of a panel. The swizzle makes these reads free of conflicts."""
        evaluator, count = self.evaluator, _PER_LANE
        row, half = np.divmod(self.threads.lane % WARP, TILE // count)
        offset = evaluator.index(first.indices[0], mask) + skip + row * PANEL + half * count
        counts, evaluator.counts = evaluator.counts, None
        self.batches[-1].append((first.buffer, offset, mask))
        values = evaluator.read(first.buffer, offset, mask, count)
        origins = np.zeros(self.warps, np.int32)
        if evaluator.undefined is not None:
            origins = evaluator.undefined.reshape(-1, self.warps, WARP).max(axis=(0, 2))
        evaluator.counts, evaluator.undefined = counts, None
        return values.T.reshape(self.warps, TILE, TILE).astype(np.float32), origins

    def _multiply_as_group(self, step: nodes.GroupMultiply, warps: Array, mask: Mask) -> None:
        own_rows = self.threads.thread // WARP % GROUP_WARPS * TILE * PANEL
        left, left_origin = self._shared_tile(step.left, own_rows, mask)
        for column in range(0, step.width, TILE):
            skip = column // PANEL * step.stride + column % PANEL
            skip = column * PANEL if step.right_is_column_major else skip
            right, right_origin = self._shared_tile(step.right, skip, mask)
            right = right.swapaxes(1, 2) if step.right_is_column_major else right
            tile = Load(step.total.buffer, (step.total.indices[0] + column // TILE,))
            operand = Load(step.right.buffer, (step.right.indices[0] + skip,))
            self._note_product(warps, tile, step.left, operand)
            total, origin = self._read(tile, warps)
            origin = np.max([origin, left_origin[warps], right_origin[warps]], axis=0)
            self._write(tile, warps, total + np.einsum("wik,wkj->wij", left, right)[warps], origin)

    def _move(self, step: nodes.FragmentMove, warps: Array, mask: Mask) -> None:
        """Lanes take 16 bytes each, going down the rows first, as the hardware's loads do."""
        evaluator, buffer = self.evaluator, step.memory.buffer
        rows, columns = step.shape
        count = row_piece(columns, buffer.dtype)
        pieces = rows * columns // count
        first = evaluator.index(step.memory.indices[0], mask)
        tiles = np.zeros((self.warps, rows, columns), buffer.dtype.numpy)
        origins = np.zeros(self.warps, np.int32)
        if step.is_store:
            tiles[warps], origins[warps] = self._read(step.fragment, warps)
        warp, lane = np.divmod(self.threads.lane, WARP)
        for start in range(0, pieces, WARP):
            piece = (start + lane) % pieces
            row, column = piece % rows, piece // rows * count
            offset = first + row * step.stride + column
            place = warp, row, column + np.arange(count)[:, None] if count > 1 else column
            if step.is_store:
                evaluator.undefined = origins[warp] if origins.any() else None
                storing = mask if start + WARP <= pieces else both(mask, start + lane < pieces)
                evaluator.write(buffer, offset, tiles[place], storing, count)
            else:
                tiles[place] = evaluator.read(buffer, offset, mask, count)
                if evaluator.undefined is not None:
                    found = evaluator.undefined.reshape(-1, self.warps, WARP).max(axis=(0, 2))
                    origins, evaluator.undefined = np.maximum(origins, found), None
        if not step.is_store:
            self._write(step.fragment, warps, tiles[warps], origins[warps])
