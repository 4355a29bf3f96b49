"""Buffers in the emulator, with the shadow state that finds races and undefined values."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.backends.emulator.threads import Array, HazardError, Mask, Threads
from workbench.backends.reference import poisoned
from workbench.ir.expr import Buffer

#: In `Memory.origin`. A positive number stands for the read that an undefined value came from.
DEFINED, UNWRITTEN = 0, -1
_NOBODY = -1


def active(mask: Mask, *arrays: Any) -> list[Array]:
    """The arrays, broadcast together and flattened, where a mask holds."""
    if mask is None:
        return [each.reshape(-1) for each in np.broadcast_arrays(*arrays)]
    mask, *spread = np.broadcast_arrays(mask, *arrays)
    return [each[mask] for each in spread]


class Memory:
    """The elements of one flat buffer: `copies` of it, if each block or thread has its own."""

    def __init__(
        self, buffer: Buffer, shape: tuple[int, ...], copies: int = 1, data: Array | None = None
    ) -> None:
        self.buffer = buffer
        self.shape = shape
        self.is_argument = data is not None
        size = buffer.size * copies
        self.data = poisoned(Buffer("", (size,), buffer.dtype)) if data is None else data
        self.origin = None if data is not None else np.full(size, UNWRITTEN, np.int32)
        self.watch: Watch | None = None

    def element(self, offset: int) -> str:
        """An element by name. A tile's indices count from its own corner."""
        if not 0 <= offset < self.buffer.size:
            return f"{self.buffer.name} at offset {offset}"
        place = ", ".join(map(str, np.unravel_index(offset, self.shape))) if self.shape else "()"
        return f"{self.buffer.name}[{place}]"

    def check_bounds(self, offset: Array, mask: Mask, threads: Threads, verb: str) -> None:
        outside = (offset < 0) | (offset >= self.buffer.size)
        outside = outside if mask is None else outside & mask
        if outside.any():
            where, who = (int(each[0]) for each in active(outside, offset, threads.number))
            raise HazardError(
                f"Out of bounds: {threads.describe(who)} {verb} {self.element(where)}, which has "
                f"{self.buffer.size} elements.",
                "out of bounds",
            )


def _mirrored(stamp: Array, threads: Threads) -> Array:
    flipped = stamp + (threads.total - 1 - 2 * (stamp % threads.total))
    return np.where(stamp == _NOBODY, _NOBODY, flipped)


class _Sharers:
    """Who has used each element in a way that others may at the same time.

    The least and the greatest of them are enough to tell whether any is another than some thread.
    """

    def __init__(self, size: int, is_global: bool) -> None:
        #: Stamps from the latest barrier interval in which the element was used. The second counts
        #: threads backwards, so that a maximum finds both ends.
        self.greatest = np.full(size, _NOBODY, np.int64)
        self.least = np.full(size, _NOBODY, np.int64)
        #: The same over the whole launch, for other blocks.
        self.ever = np.full((2, size), _NOBODY, np.int64) if is_global else None

    def note(self, threads: Threads, address: Array, stamp: Array) -> None:
        np.maximum.at(self.greatest, address, stamp)
        np.maximum.at(self.least, address, _mirrored(stamp, threads))
        if self.ever is not None:
            number = stamp % threads.total
            np.maximum.at(self.ever[0], address, number)
            np.maximum.at(self.ever[1], address, threads.total - 1 - number)

    def stamps(self, threads: Threads, address: Array, stamp: Array) -> list[Array]:
        """Those of the uses that might not be ordered before some accesses."""
        found = [self.greatest[address], _mirrored(self.least[address], threads)]
        if self.ever is not None:
            own = stamp % threads.total // threads.width
            for ever in (self.ever[0][address], _mirrored(self.ever[1][address], threads)):
                found.append(np.where(ever // threads.width == own, _NOBODY, ever))
        return found


class Watch:
    """Who last wrote each element of a shared or global buffer in this launch, and who used it.

    Two accesses are ordered if one thread makes both, or one block with a barrier between. Reads
    need no order among themselves, and neither do atomic updates.
    """

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        size = memory.data.size
        self.writer = np.full(size, _NOBODY, np.int64)
        self.is_global = memory.buffer.scope == "global"
        #: By their verb, for those that there have been.
        self.sharers: dict[str, _Sharers] = {}
        self.in_flight = np.zeros(size, bool)

    def _race(
        self, threads: Threads, address: int, first: int, second: int, verbs: str
    ) -> HazardError:
        is_one_block = len({each % threads.total // threads.width for each in (first, second)}) == 1
        why = "with no barrier between" if is_one_block else "and nothing orders two blocks"
        one, other = verbs.split()
        return HazardError(
            f"Data race on {self.memory.element(address % self.memory.buffer.size)}: "
            f"{threads.describe(first)} {one} it and {threads.describe(second)} {other} it, {why}.",
            "race",
        )

    def _check(
        self, threads: Threads, address: Array, earlier: Array, stamp: Array, verbs: str
    ) -> None:
        suspect = (earlier != _NOBODY) & (earlier != stamp)
        if not suspect.any():
            return
        clash = earlier // threads.total == stamp // threads.total
        if self.is_global:
            blocks = [each % threads.total // threads.width for each in (earlier, stamp)]
            clash |= blocks[0] != blocks[1]
        if (clash := clash & suspect).any():
            n = int(clash.argmax())
            raise self._race(threads, int(address[n]), int(earlier[n]), int(stamp[n]), verbs)

    def _check_arrived(self, threads: Threads, address: Array, stamp: Array, verb: str) -> None:
        if (flying := self.in_flight[address]).any():
            n = int(flying.argmax())
            raise HazardError(
                f"Data race on {self.memory.element(int(address[n]) % self.memory.buffer.size)}: "
                f"{threads.describe(stamp[n])} {verb} it, but the asynchronous copy that "
                f"{threads.describe(self.writer[address[n]])} started has not been awaited.",
                "race",
            )

    def _check_earlier(self, threads: Threads, address: Array, stamp: Array, verb: str) -> None:
        self._check_arrived(threads, address, stamp, verb)
        self._check(threads, address, self.writer[address], stamp, f"writes {verb}")
        for kind, sharers in self.sharers.items():
            for earlier in sharers.stamps(threads, address, stamp) if kind != verb else ():
                self._check(threads, address, earlier, stamp, f"{kind} {verb}")

    def _share(self, threads: Threads, address: Array, stamp: Array, verb: str) -> None:
        self._check_earlier(threads, address, stamp, verb)
        if verb not in self.sharers:
            self.sharers[verb] = _Sharers(self.writer.size, self.is_global)
        self.sharers[verb].note(threads, address, stamp)

    def read(self, threads: Threads, address: Array, stamp: Array) -> None:
        self._share(threads, address, stamp, "reads")

    def update(self, threads: Threads, address: Array, stamp: Array) -> None:
        self._share(threads, address, stamp, "updates")

    def write(self, threads: Threads, address: Array, stamp: Array) -> None:
        self._check_earlier(threads, address, stamp, "writes")
        self.writer[address] = stamp
        self._check(threads, address, self.writer[address], stamp, "writes writes")

    def arrive(self, address: Array, stamp: Array) -> None:
        """An asynchronous copy ends. Other threads still need a barrier before they see it."""
        self.in_flight[address] = False
        self.writer[address] = stamp
