"""What a GPU's memory system would have to do for the accesses that the emulator sees."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from workbench.backends.emulator.threads import Array, Mask, padded_threads
from workbench.ir.expr import Buffer
from workbench.lower.gpu.limits import max_shared_bytes
from workbench.lower.gpu.nodes import WARP, Launch

#: Global memory moves in sectors. Shared memory has banks, each one word wide.
SECTOR_BYTES = 32
BANKS = 32
BANK_BYTES = 4
#: How many accesses of each buffer, and how many elements, are kept for pictures.
MAX_ROWS, MAX_TOUCHES = 512, 4096

# A made-up GPU, for ranking only: the cost of each event, and how much runs at once.
_COSTS = {"instruction": 0.25, "tile product": 4.0, "barrier": 2.0, "global": 1.5, "shared": 1.0}
_PROCESSORS = 64
_WARPS_TO_HIDE_LATENCY = 8
_LAUNCH_COST = 2000.0


def lone_thread_estimate(instructions: int, accesses: int) -> float:
    """The score of a launch of one thread, which would take far too long to emulate."""
    work = _COSTS["instruction"] * instructions + _COSTS["global"] * accesses
    return work * math.sqrt(_WARPS_TO_HIDE_LATENCY) + _LAUNCH_COST


def _distinct(rows: Array) -> tuple[Array, Array]:
    """Rows sorted, and which entries are the first of their value. -1 is no entry."""
    rows = np.sort(rows, axis=1)
    is_first = rows >= 0
    is_first[:, 1:] &= rows[:, 1:] != rows[:, :-1]
    return rows, is_first


def global_traffic(starts: Array, size: int) -> tuple[int, int]:
    """The sectors that warps touch, and the fewest that could hold as many bytes."""
    useful = _distinct(starts)[1].sum(axis=1) * size
    sectors = _distinct(starts // SECTOR_BYTES)[1].sum()
    return int(sectors), int((-(-useful // SECTOR_BYTES)).sum())


def shared_traffic(starts: Array, size: int) -> tuple[int, int]:
    """The passes through the banks that warps need, and how many they would with no conflicts.

    A pass serves one word of each bank. Wide accesses go a half or a quarter of a warp at a time.
    """
    unit = max(size, BANK_BYTES)
    groups = BANKS * BANK_BYTES // unit
    words, is_first = _distinct((starts // unit).reshape(-1, groups))
    places = np.arange(len(words))[:, None] * groups + words % groups
    depth = np.bincount(places[is_first], minlength=words.size).reshape(-1, groups).max(axis=1)
    return int(depth.sum()), int((depth > 0).sum())


@dataclass
class Traffic:
    """The reads, or the writes, of one buffer."""

    requests: int = 0
    transactions: int = 0
    ideal: int = 0
    #: The first accesses of the first block: how many elements each thread takes, and for each
    #: thread where they begin, or -1.
    rows: list[tuple[int, Array]] = field(default_factory=list)

    @property
    def touches(self) -> list[list[int]]:
        """The thread, the element, and the number of the access."""
        found = (
            [thread, start + n, number]
            for number, (count, row) in enumerate(self.rows)
            for thread, start in enumerate(row.tolist())
            for n in range(count if start >= 0 else 0)
        )
        return list(islice(found, MAX_TOUCHES))


class LaunchCounts:
    """The counts of one function, over all of its launches. Instructions count once for a warp."""

    def __init__(self, launch: Launch, keeps_touches: bool = False) -> None:
        self.launch = launch
        self.keeps_touches = keeps_touches
        self.traffic: dict[tuple[Buffer, str], Traffic] = {}
        self.events: Counter[str] = Counter()
        #: How many launches there were, and the blocks that they had and that were emulated.
        self.launches = 0
        self.emulated_blocks = 0
        #: For the first warp, if touches are kept: where the total and the two operands of each
        #: tile product lie, and how many operands it has loaded into fragments.
        self.products: list[tuple[tuple[Buffer, int], ...]] = []
        self.tile_loads = 0

    @property
    def is_keeping(self) -> bool:
        return self.keeps_touches and self.emulated_blocks == 0

    def access(self, buffer: Buffer, kind: str, offset: Array, mask: Mask, count: int) -> None:
        """Each thread, on the last axis, touches `count` elements from its `offset` on."""
        starts = offset * buffer.dtype.bytes
        starts = (starts if mask is None else np.where(mask, starts, -1)).reshape(-1, WARP)
        measure = global_traffic if buffer.scope == "global" else shared_traffic
        transactions, ideal = measure(starts, count * buffer.dtype.bytes)
        traffic = self.traffic.setdefault((buffer, kind), Traffic())
        traffic.requests += int((starts.max(axis=1) >= 0).sum())
        traffic.transactions += transactions
        traffic.ideal += ideal
        if self.is_keeping and (room := MAX_ROWS - len(traffic.rows)):
            rows = offset if mask is None else np.where(mask, offset, -1)
            rows = rows.reshape(-1, rows.shape[-1])[:, : padded_threads(self.launch.geometry)]
            traffic.rows += [(count, row) for row in rows[rows.max(axis=1) >= 0][:room]]

    def _scaled(self, number: float) -> int:
        blocks = self.launches * self.launch.geometry.blocks
        return round(number * blocks / max(self.emulated_blocks, 1))

    def _total(self, space: str, what: str) -> int:
        found = [each for (buffer, _), each in self.traffic.items() if buffer.scope == space]
        return self._scaled(sum(getattr(each, what) for each in found))

    def estimate(self, arch: str) -> float:
        """A score in no unit: the work, over how much of the made-up GPU it keeps busy."""
        geometry = self.launch.geometry
        work = sum(_COSTS[name] * self._scaled(number) for name, number in self.events.items())
        work += sum(_COSTS[x] * self._total(x, "transactions") for x in ("global", "shared"))
        fitting = max_shared_bytes(arch) // max(self.launch.shared_bytes, 1)
        resident = min(math.ceil(geometry.blocks / _PROCESSORS), fitting, 32)
        warps = resident * math.ceil(geometry.threads / WARP)
        busy = min(geometry.blocks, _PROCESSORS) * math.sqrt(min(warps / _WARPS_TO_HIDE_LATENCY, 1))
        return work / busy + _LAUNCH_COST * self.launches

    def summary(self, arch: str) -> dict[str, Any]:
        launch = self.launch
        transactions, ideal = (self._total("global", x) for x in ("transactions", "ideal"))
        return {
            "name": launch.name,
            "grid": list(launch.geometry.grid),
            "block": list(launch.geometry.block),
            "shared_bytes": launch.shared_bytes,
            "global_requests": self._total("global", "requests"),
            "global_transactions": transactions,
            "ideal_transactions": ideal,
            "coalescing": ideal / transactions if transactions else 1.0,
            "shared_requests": self._total("shared", "requests"),
            "bank_conflicts": self._total("shared", "transactions")
            - self._total("shared", "ideal"),
            "barriers": self._scaled(
                self.events["barrier"] / math.ceil(launch.geometry.threads / WARP)
            ),
            "tile_products": self._scaled(self.events["tile product"]),
            "estimate": self.estimate(arch),
            "accesses": [
                {"buffer": buffer.name, "space": buffer.scope, "kind": kind}
                | {x: self._scaled(getattr(each, x)) for x in ("requests", "transactions", "ideal")}
                for (buffer, kind), each in self.traffic.items()
            ],
        }


_SUMMED = (
    "global_requests",
    "global_transactions",
    "ideal_transactions",
    "shared_requests",
    "bank_conflicts",
    "barriers",
    "tile_products",
    "estimate",
)


def summarise(counts: list[LaunchCounts], arch: str) -> dict[str, Any]:
    """The counts of a whole program, as JSON data."""
    launches = [each.summary(arch) for each in counts]
    totals = {key: sum(each[key] for each in launches) for key in _SUMMED}
    moved = totals["global_transactions"]
    coalescing = totals["ideal_transactions"] / moved if moved else 1.0
    return {**totals, "coalescing": coalescing, "launches": launches}
