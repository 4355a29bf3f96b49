"""The threads that run together, as the last axis of every array in the emulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from workbench.errors import RunError
from workbench.ir.index import Var
from workbench.lower.gpu.nodes import WARP, Geometry

Array: TypeAlias = NDArray[Any]
#: Which threads take part in an instruction. None means all.
Mask: TypeAlias = Array | None


class HazardError(RunError):
    """Something whose outcome a real GPU leaves undefined.

    `kind` is "race", "divergent barrier", "uninitialised", "out of bounds" or "misaligned".
    """

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message, kind)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[0])


def _coordinates(position: Any, sizes: Sequence[int]) -> list[Any]:
    return [position % sizes[0], position // sizes[0] % sizes[1], position // (sizes[0] * sizes[1])]


def _shown(position: int, sizes: Sequence[int]) -> str:
    count = max((n + 1 for n, size in enumerate(sizes) if size > 1), default=1)
    text = ", ".join(map(str, _coordinates(position, sizes)[:count]))
    return f"({text})" if count > 1 else text


def padded_threads(geometry: Geometry) -> int:
    """The threads of a block, rounded up to whole warps."""
    return -(-geometry.threads // WARP) * WARP


class Threads:
    """The threads of some blocks of a launch."""

    def __init__(self, geometry: Geometry, blocks: Sequence[int]) -> None:
        self.geometry = geometry
        self.width = padded_threads(geometry)
        self.blocks = len(blocks)
        self.count = self.blocks * self.width
        self.lane = np.arange(self.count)
        #: Each thread's block among these, its number in that block, and its number in the grid.
        self.slot, self.thread = np.divmod(self.lane, self.width)
        block = np.asarray(blocks, np.int64)[self.slot]
        self.number = block * self.width + self.thread
        self.total = geometry.blocks * self.width
        self.exists: Mask = (
            None if self.width == geometry.threads else self.thread < geometry.threads
        )
        values = [*_coordinates(block, geometry.grid), *_coordinates(self.thread, geometry.block)]
        self.values: dict[Var, Any] = dict(zip(geometry.variables.values(), values, strict=True))
        #: Each thread's number, plus `total` for each barrier that its block has passed.
        self.stamp = self.number.copy()

    def describe(self, number: int) -> str:
        block, thread = divmod(int(number) % self.total, self.width)
        geometry = self.geometry
        return f"thread {_shown(thread, geometry.block)} of block {_shown(block, geometry.grid)}"
