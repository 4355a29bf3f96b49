"""A simulator of one core's caches: sets of lines, of which the least recently used goes.

It follows the accesses that the loops state. It knows of no prefetcher and no registers, and takes
an index that is read from data to be random.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from workbench import host
from workbench.analysis.accesses import Role, accesses
from workbench.analysis.walk import Iteration
from workbench.analysis.work import typical_extent
from workbench.coach.faults import format_bytes
from workbench.frontend.text import parse
from workbench.ir.expr import Buffer, Call, Const, Expr, IndexValue, loads
from workbench.ir.index import Div, Index, Mod, Opaque, Var
from workbench.ir.program import Block, Kernel, Loop, LoopKind, Statement
from workbench.lower.storage import plan_storage
from workbench.runtime.arguments import Array
from workbench.runtime.build import build_kernel
from workbench.runtime.executable import Executable
from workbench.target import Target

#: The most accesses that are simulated, and the most that are worked out at once.
BUDGET, CHUNK = 1 << 24, 1 << 17
#: The registers' worth of iterations that a vector loop runs together, as lowering has it.
_TOGETHER = 4
#: A temporary that only data bound is taken to be no larger.
_LARGEST = 1 << 40

# Each set holds its lines from the most recently used on.
_REPLAY = """
N, SETS, WAYS = wb.sizes("N SETS WAYS")
def replay(lines: i64[N], sets: i64[N], tags: i64[SETS, WAYS], missed: u8[N]):
    for n in range(N):
        carried = lines[n]
        missed[n] = 1
        for way in range(WAYS):
            old = tags[sets[n], way]
            tags[sets[n], way] = carried
            if old == lines[n]:
                missed[n] = 0
                break
            carried = old
"""


class Cache(NamedTuple):
    name: str
    size: int
    line: int
    ways: int

    def __str__(self) -> str:
        return f"{self.name}: {format_bytes(self.size)}, {self.line}-byte lines, {self.ways} ways"


def caches_of(target: Target) -> tuple[Cache, ...]:
    """This machine's. Where the system does not tell a line's size or the ways, usual ones."""
    processor, shapes = target.processor, host.cache_shapes()
    return tuple(
        Cache(f"L{level}", size, line or processor.line_bytes, ways or processor.ways)
        for level, size in enumerate(processor.caches, 1)
        for line, ways in [shapes.get(level, (0, 0))]
    )


def toy_cache(kernel: Kernel) -> Cache:
    """A cache for a scaled-down kernel: lines of four elements, and room for a quarter of them."""
    line = 4 * max((each.dtype.bytes for each in kernel.params), default=4)
    lines = sum(-(-each.size * each.dtype.bytes // line) for each in kernel.params)
    ways = min(max(lines // 4, len(kernel.buffers) + 1), 8)
    return Cache("A toy cache", ways * line, line, ways)


@cache
def _replay() -> Executable:
    return build_kernel(parse(_REPLAY).kernels[0], Target("cpu", 1))


class _Level:
    def __init__(self, shape: Cache) -> None:
        self._shape, self._sets = shape, max(shape.size // (shape.line * shape.ways), 1)
        self._tags = np.full((self._sets, shape.ways), -1, np.int64)

    def missed(self, addresses: Array) -> Array:
        """Make some accesses in turn, and give which of them missed."""
        lines, missed = addresses // self._shape.line, np.empty(len(addresses), np.uint8)
        _replay().run([lines, lines - lines // self._sets * self._sets, self._tags, missed])
        return missed.view(bool)


@dataclass(frozen=True, repr=False)
class Misses:
    caches: tuple[Cache, ...]
    #: By buffer: its accesses in one run, and how many of them miss each cache.
    accesses: dict[str, int]
    misses: dict[str, tuple[int, ...]]
    #: Whether every access was simulated, and not only stretches from which they are scaled up.
    is_whole: bool

    @property
    def label(self) -> str:
        how = "from empty caches" if self.is_whole else "scaled up from stretches of the loops"
        return f"Simulated for one core with no prefetching, {how}."

    def __repr__(self) -> str:
        rows = [["buffer", "accesses", *(f"{each.name} misses" for each in self.caches)]]
        rows += [[x, *(f"{n:,}" for n in (self.accesses[x], *self.misses[x]))] for x in self.misses]
        return "\n".join([table(rows), self.label, "; ".join(map(str, self.caches))])


def table(rows: Sequence[Sequence[str]]) -> str:
    """Names to the left, and numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    )


def _evaluate(index: Index, values: Mapping[Var, Any]) -> Any:
    total: Any = index.constant
    for atom, factor in index.terms:
        if isinstance(atom, Div | Mod):
            inner = _evaluate(atom.inner, values)
            value = inner // atom.divisor if isinstance(atom, Div) else inner % atom.divisor
        else:
            value = _made_up(atom.expr, values) if isinstance(atom, Opaque) else values[atom]  # type: ignore[index]
        total = total + factor * value
    return total


def _made_up(value: Expr, values: Mapping[Var, Any]) -> Any:
    """A clamped index is worked out. For any other, equal loop values give an equal number."""
    if isinstance(value, IndexValue):
        return _evaluate(value.index, values)
    if isinstance(value, Const) and value.dtype.is_integer:
        return int(value.value)
    if isinstance(value, Call) and value.op in ("min", "max") and not loads(value):
        first, second = (_made_up(each, values) for each in value.args)
        return (np.minimum if value.op == "min" else np.maximum)(first, second)
    mixed: Any = 1
    for variable in sorted(value.variables):
        mixed = (mixed + values[variable]) % 65521 * 40503 + 12345
        mixed = mixed % 65521 * (mixed % 32749)
    return mixed


def _volume(statement: Statement) -> int:
    if isinstance(statement, Block):
        return sum(x.role is not Role.INIT for x in accesses(statement))
    return typical_extent(statement.var) * sum(map(_volume, statement.body))


class _Memory:
    """Where each buffer lies: one after the other, each from the start of a line."""

    def __init__(self, kernel: Kernel, line: int) -> None:
        self.layouts = plan_storage(kernel).layouts
        self.sizes = {
            x: min(self.layouts[x].flat.size or _LARGEST, _LARGEST) for x in kernel.buffers
        }
        room = [-(-size * x.dtype.bytes // line) * line for x, size in self.sizes.items()]
        self.starts = np.cumsum([0, *room])
        self._start_of = dict(zip(kernel.buffers, self.starts.tolist(), strict=False))

    def address(self, buffer: Buffer, indices: Sequence[Index], values: Mapping[Var, Any]) -> Any:
        flat = self.layouts[buffer].address(indices)
        position = _evaluate(flat, values)
        position = position if flat.is_affine else position % self.sizes[buffer]
        return self._start_of[buffer] + position * buffer.dtype.bytes


class _Simulation:
    def __init__(self, kernel: Kernel, target: Target, caches: Sequence[Cache]) -> None:
        self._memory, self._target = _Memory(kernel, max(x.line for x in caches)), target
        self._levels = [*map(_Level, caches)]
        #: For each buffer, its accesses, and then its misses at each level.
        self.counts = np.zeros((len(caches) + 1, len(kernel.buffers)))
        self.is_whole = True

    def _addresses(
        self, body: Sequence[Statement], values: dict[Var, Any], shape: tuple[int, ...]
    ) -> Array:
        """In order along the last axis, with an axis of `shape` for each loop. -1 is no access."""
        parts = []
        for each in body:
            if isinstance(each, Loop):
                parts.append(self._turns(each, range(typical_extent(each.var)), values, shape))
                continue
            for access in accesses(each):
                address = self._memory.address(access.buffer, access.indices, values)
                for guard in access.guards:
                    address = np.where(_evaluate(guard, values) >= 0, address, -1)
                parts.append(np.broadcast_to(address, shape)[..., None])
        return np.concatenate(parts, axis=-1)

    def _turns(
        self, loop: Loop, turns: range, values: dict[Var, Any], shape: tuple[int, ...]
    ) -> Array:
        inner = {variable: np.asarray(x)[..., None] for variable, x in values.items()}
        inner[loop.var] = np.arange(turns.start, turns.stop) + loop.var.start
        found = self._addresses(loop.body, inner, (*shape, len(turns)))
        if (lanes := self._together(loop)) > 1:
            found = np.pad(
                found,
                [*[(0, 0)] * len(shape), (0, -len(turns) % lanes), (0, 0)],
                constant_values=-1,
            )
            found = found.reshape(*shape, -1, lanes, found.shape[-1]).swapaxes(-1, -2)
        return found.reshape(*shape, -1)

    def _together(self, loop: Loop) -> int:
        """The iterations of a loop that go side by side through the loops inside it."""
        is_outer = loop.kind is LoopKind.VECTORIZED and any(isinstance(x, Loop) for x in loop.body)
        return min(_TOGETHER * self._target.lanes(4), loop.extent) if is_outer else 1

    def _make(self, addresses: Array, weight: float) -> None:
        addresses = addresses[addresses >= 0]
        for counts, level in zip(self.counts, [None, *self._levels], strict=True):
            addresses = addresses[level.missed(addresses)] if level else addresses
            below = [np.count_nonzero(addresses < end) for end in self._memory.starts]
            counts += weight * np.diff(below)

    def _stretch(self, loop: Loop, turns: range, values: dict[Var, Any], weight: float) -> None:
        each, together = max(sum(map(_volume, loop.body)), 1), self._together(loop)
        count = max(CHUNK // each // together, 1) * together
        for first in range(turns.start, turns.stop, count):
            if each * together > 8 * CHUNK:
                for turn in range(first, min(first + count, turns.stop)):
                    self.run(
                        loop.body, values | {loop.var: turn + loop.var.start}, math.inf, weight
                    )
            else:
                some = range(first, min(first + count, turns.stop))
                self._make(self._turns(loop, some, values, ()), weight)

    def run(
        self, body: Sequence[Statement], values: dict[Var, Any], budget: float, weight: float
    ) -> None:
        """Simulate about `budget` accesses at most, each of which stands for `weight`."""
        total = max(sum(map(_volume, body)), 1)
        for each in body:
            if isinstance(each, Block):
                self._make(self._addresses([each], values, ()), weight)
                continue
            extent, volume = typical_extent(each.var), max(_volume(each), 1)
            share = max(budget * volume / total, CHUNK)
            if volume <= share:
                self._stretch(each, range(extent), values, weight)
                continue
            self.is_whole = False
            # From the middle, where a triangle has its mean width. The first half stands only for
            # itself, since it has the misses that come just once.
            middle, half = extent // 2, int(share * extent / volume) // 2
            if half:
                self._stretch(each, range(middle - half, middle), values, weight)
                scale = (extent - half) / half
                self._stretch(each, range(middle, middle + half), values, weight * scale)
            else:
                inner = values | {each.var: middle + each.var.start}
                self.run(each.body, inner, share, weight * extent)


def simulate(kernel: Kernel, target: Target, caches: Sequence[Cache] | None = None) -> Misses:
    """The misses of one run of a kernel whose sizes are fixed, in the target's caches or others."""
    caches = tuple(caches or caches_of(target))
    simulation = _Simulation(kernel, target, caches)
    simulation.run(kernel.body, {}, BUDGET, 1.0)
    columns = zip(kernel.buffers, simulation.counts.round().astype(int).T.tolist(), strict=True)
    found = {buffer.name: counts for buffer, counts in columns if counts[0]}
    return Misses(
        caches,
        {name: counts[0] for name, counts in found.items()},
        {name: tuple(counts[1:]) for name, counts in found.items()},
        simulation.is_whole,
    )


def hits(kernel: Kernel, iterations: Sequence[Iteration], shape: Cache) -> list[tuple[bool, ...]]:
    """For each of some iterations in turn, which of its `touches` find their line in a cache."""
    memory, buffers = _Memory(kernel, shape.line), {x.name: x for x in kernel.buffers}

    def addresses(iteration: Iteration) -> Iterator[int]:
        values = dict(zip(iteration.site.variables, iteration.loops, strict=True))
        for (name, position), _ in iteration.touches:
            yield memory.address(buffers[name], [*map(Index.of, position)], values)

    flat = np.array([x for each in iterations for x in addresses(each)], np.int64)
    found = iter((~_Level(shape).missed(flat)).tolist())
    return [tuple(next(found) for _ in each.touches) for each in iterations]
