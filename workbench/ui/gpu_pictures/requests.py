"""What the warps of a kernel's first block ask of memory and of the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from workbench.backends.emulator.counts import (
    BANK_BYTES,
    BANKS,
    SECTOR_BYTES,
    LaunchCounts,
    global_traffic,
    shared_traffic,
)
from workbench.ir.expr import Buffer
from workbench.lower.gpu.nodes import WARP
from workbench.runtime.arguments import Array
from workbench.runtime.emulated import EmulatedExecutable


@dataclass(frozen=True)
class Request:
    """One instruction of one warp: each lane that takes part touches `count` elements."""

    accesses: Accesses
    number: int
    warp: int
    count: int
    #: By lane: its first element.
    starts: dict[int, int]
    #: The sectors or passes that it takes, as the emulator counts them, and the fewest possible.
    cost: int
    ideal: int

    @property
    def excess(self) -> float:
        return self.cost / self.ideal if self.ideal else 1.0

    @property
    def lane_bytes(self) -> int:
        return self.count * self.accesses.buffer.dtype.bytes

    @property
    def addresses(self) -> dict[int, int]:
        return {lane: x * self.accesses.buffer.dtype.bytes for lane, x in self.starts.items()}

    @property
    def verdict(self) -> str:
        if not self.starts:
            return "no lane takes part"
        is_shared = self.accesses.buffer.scope == "shared"
        one, many, good = (
            ("pass", "passes", "no conflict") if is_shared else ("sector", "sectors", "coalesced")
        )
        cost = f"{self.cost} {one if self.cost == 1 else many}"
        return f"{cost}, {good}" if self.cost == self.ideal else f"{cost}, {self.ideal} at best"

    def sectors(self) -> dict[int, dict[int, int]]:
        """For each sector that is moved, the offsets in it that are wanted, each with a lane."""
        found: dict[int, dict[int, int]] = {}
        for lane, address in self.addresses.items():
            sector, offset = divmod(address, SECTOR_BYTES)
            found.setdefault(sector, {}).setdefault(offset, lane)
        return dict(sorted(found.items()))

    def passes(self) -> list[tuple[bool, dict[int, int]]]:
        """For each pass, whether only a conflict makes it needed, and by first bank, its lanes."""
        unit = max(self.lane_bytes, BANK_BYTES)
        together = BANKS * BANK_BYTES // unit
        queues: dict[int, dict[int, dict[int, int]]] = {}
        for lane, address in self.addresses.items():
            word = address // unit
            banks = queues.setdefault(lane // together, {})
            banks.setdefault(word % together * unit // BANK_BYTES, {}).setdefault(word, lane)
        return [
            (n > 0, {bank: list(x.values())[n] for bank, x in banks.items() if n < len(x)})
            for banks in queues.values()
            for n in range(max(map(len, banks.values())))
        ]


@dataclass(frozen=True, eq=False)
class Accesses:
    """The first reads, or writes, of one buffer."""

    buffer: Buffer
    kind: str
    shape: tuple[int, ...]
    rows: Sequence[tuple[int, Array]]
    #: The launch's name, if there are several.
    launch: str

    @property
    def title(self) -> str:
        return f"{self.kind}s {self.buffer.name}{self.launch and f' in {self.launch}'}"

    @property
    def warps(self) -> int:
        return len(self.rows[0][1]) // WARP

    def _traffic(self, count: int, row: Array) -> tuple[int, int]:
        size = self.buffer.dtype.bytes
        measure = shared_traffic if self.buffer.scope == "shared" else global_traffic
        return measure(np.where(row < 0, -1, row * size).reshape(-1, WARP), count * size)

    def request(self, number: int, warp: int) -> Request:
        count, row = self.rows[number]
        lanes = row[warp * WARP : (warp + 1) * WARP]
        starts = {lane: start for lane, start in enumerate(lanes.tolist()) if start >= 0}
        return Request(self, number, warp, count, starts, *self._traffic(count, lanes))

    @cached_property
    def worst(self) -> Request:
        """The first of the requests that waste the most."""
        costs = [self._traffic(*row) for row in self.rows]
        number = max(range(len(costs)), key=lambda n: costs[n][0] - costs[n][1])
        requests = [self.request(number, warp) for warp in range(self.warps)]
        return max(requests, key=lambda each: (each.cost - each.ideal, bool(each.starts)))


class WarpTiles(NamedTuple):
    """The tiles of a result that the first warp owns, and what it loads for them."""

    total: Buffer
    left: Buffer
    right: Buffer
    down: int
    across: int
    products: int
    #: 0 where the tensor cores read shared memory themselves.
    loads: int

    @property
    def title(self) -> str:
        return f"tiles of {self.total.name}"

    @property
    def verdict(self) -> str:
        rate = f", {self.loads / self.products:.2g} loads a product" if self.loads else ""
        return f"{self.down} × {self.across}{rate}"


def _tiles(counts: LaunchCounts) -> WarpTiles:
    """Totals that are given the same left operands lie in one row."""
    first = counts.products[0]
    lefts: dict[object, set[object]] = {}
    for total, left, _ in counts.products:
        if total[0] == first[0][0]:
            lefts.setdefault(total, set()).add(left)
    down = len({frozenset(each) for each in lefts.values()})
    total_buffer, left_buffer, right_buffer = (buffer for buffer, _ in first)
    work = len(counts.products), counts.tile_loads
    return WarpTiles(total_buffer, left_buffer, right_buffer, down, len(lefts) // down, *work)


class FirstBlock(NamedTuple):
    accesses: list[Accesses]
    tiles: list[WarpTiles]


def first_block(run: EmulatedExecutable, arrays: Sequence[Array]) -> FirstBlock:
    launches, shapes = run.first_block(arrays)
    return FirstBlock(
        [
            Accesses(buffer, kind, shapes[buffer], x.rows, each.launch.name * (len(launches) > 1))
            for each in launches
            for (buffer, kind), x in each.traffic.items()
            if x.rows
        ],
        [_tiles(each) for each in launches if each.products],
    )
