"""Running the launches of a program."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from workbench.analysis.tensor_cores import TILE
from workbench.backends.emulator.counts import LaunchCounts
from workbench.backends.emulator.memory import Memory, Watch, active
from workbench.backends.emulator.threads import Array, HazardError, Mask, Threads, padded_threads
from workbench.backends.emulator.tiles import Tiles
from workbench.backends.emulator.values import Evaluator, both
from workbench.ir.expr import TRUE, Call, walk
from workbench.ir.index import LONG, Var
from workbench.ir.solve import determined
from workbench.lower.gpu import nodes
from workbench.lower.gpu.nodes import WARP, Launch, Program, is_fragment
from workbench.lower.nodes import Gate, Store

#: About the most threads that run together, and the most elements in one numpy operation.
MAX_THREADS = 1 << 13
MAX_ELEMENTS = 1 << 18
_MAX_BLOCK_STATE = 1 << 22


def emulate(
    program: Program,
    arrays: Sequence[Array],
    counts: Sequence[LaunchCounts] | None = None,
    sample: int | None = None,
) -> None:
    """Run a program in place. Raises `HazardError`.

    With `sample`, only that many blocks of each launch run, unchecked: enough for `counts`.
    """
    shapes = program.shapes
    memory = {
        buffer: Memory(buffer, shapes[buffer], data=array.reshape(-1))
        for buffer, array in zip(program.params, arrays, strict=True)
    }
    for buffer in program.scratch:
        blank = None if sample is None else np.zeros(buffer.size, buffer.dtype.numpy)
        memory[buffer] = Memory(buffer, shapes[buffer], data=blank)
    origins: list[str] = []
    launches = program.launches
    for number, values in program.sequence():
        launch, count = launches[number], counts[number] if counts else None
        watched = launch.written if sample is None else ()
        for buffer in launch.buffers:
            memory[buffer].watch = Watch(memory[buffer]) if buffer in watched else None
        for blocks in _batches(launch, sample):
            threads = Threads(launch.geometry, blocks)
            own = dict(memory)
            for buffer in launch.allocations:
                if not is_fragment(buffer):
                    copies = threads.blocks if buffer.scope == "shared" else threads.count
                    own[buffer] = Memory(buffer, shapes[buffer], copies)
                    if buffer.scope == "shared" and sample is None:
                        own[buffer].watch = Watch(own[buffer])
            evaluator = Evaluator(threads, own, program.checks, origins, count)
            evaluator.variables.update(zip(launch.counters, values, strict=True))
            with np.errstate(all="ignore"):
                _Batch(launch, evaluator).run(launch.body, threads.exists)
            if count:
                count.emulated_blocks += len(blocks)
        if count:
            count.launches += 1


def _batches(launch: Launch, sample: int | None) -> list[range]:
    blocks, width = launch.geometry.blocks, padded_threads(launch.geometry)
    if sample is not None:
        return [range(0, blocks, -(-blocks // sample))]
    state = sum(x.size * (1 if x.scope == "shared" else width) for x in launch.allocations)
    size = max(min(MAX_THREADS // width, _MAX_BLOCK_STATE // max(state, 1)), 1)
    return [range(first, min(first + size, blocks)) for first in range(0, blocks, size)]


@lru_cache(maxsize=1 << 10)
def _operations(store: Store) -> int:
    """The arithmetic instructions in a store. A product and its sum are one."""
    calls = [each for each in walk(store.value) if isinstance(each, Call)]
    products = sum(each.op == "mul" for each in calls)
    fused = min(products, sum(each.op in ("add", "sub") for each in calls))
    return max(len(calls) - fused + len(store.guards), 1)


def _independent_size(loop: nodes.Serial, outer: frozenset[Var]) -> int | None:
    """If a nest around one store can do all of its iterations at once, how many there are."""
    loops, guards = [loop.var], ()
    step: nodes.Step = loop
    while isinstance(step, nodes.Serial | nodes.When) and len(step.body) == 1:
        step = step.body[0]
        loops += [step.var] if isinstance(step, nodes.Serial) else []
        guards += step.guards if isinstance(step, nodes.When) else ()  # type: ignore[assignment]
    if not isinstance(step, Store | nodes.Copy) or any(v.extent >= LONG for v in loops):
        return None
    target = step.target
    if any(load.buffer == target.buffer and load != target for load in nodes.reads(step)):
        return None
    is_injective = set(loops) <= determined(target.indices, outer, guards)
    return math.prod(v.extent for v in loops) if is_injective else None


class _Batch:
    """Some blocks of a launch, in lockstep."""

    def __init__(self, launch: Launch, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.threads = evaluator.threads
        self.counts = evaluator.counts
        self.tiles = Tiles(launch, evaluator)
        #: Groups of asynchronous copies that are under way. The last one is still open.
        self.copies: deque[list[tuple[Watch, Array, Array]]] = deque([[]])
        #: The extents of the loops that are running all of their iterations at once.
        self.spread: list[int] = []
        self._sizes: dict[int, int | None] = {}

    def run(self, body: Sequence[nodes.Step], mask: Mask) -> None:
        for step in body:
            if isinstance(step, nodes.Serial):
                self._loop(step, mask)
            elif isinstance(step, nodes.Barrier):
                self._barrier(mask)
            elif isinstance(step, nodes.Commit):
                self.copies.append([])
            elif isinstance(step, nodes.Await):
                while len(self.copies) - 1 > step.pending:
                    for watch, address, lane in self.copies.popleft():
                        watch.arrive(address, self.threads.stamp[lane])
            elif isinstance(step, nodes.Shuffle):
                self._shuffle(step, mask)
            elif isinstance(step, nodes.GroupPhase):
                if step.phase == "await":
                    self.tiles.await_products(step.pending)
            elif (inner := self.evaluator.narrowed(mask, step.guards)) is None or inner.any():
                self._guarded(step, inner)

    def _guarded(self, step: nodes.Guarded | nodes.When, mask: Mask) -> None:
        evaluator = self.evaluator
        if isinstance(step, nodes.When):
            self.run(step.body, mask)
        elif isinstance(step, Store):
            self._count("instruction", mask, _operations(step) if self.counts else 0)
            if step.condition != TRUE:
                mask = both(mask, evaluator.decisive(step.condition, mask))
            value = evaluator.value(step.value, mask)
            offset = evaluator.index(step.index, mask)
            if step.combiner:
                evaluator.update(step.buffer, offset, step.combiner, value, mask)
            else:
                evaluator.write(step.buffer, offset, value, mask)
        elif isinstance(step, nodes.Copy):
            self._count("instruction", mask)
            self._copy(step, mask)
        else:
            self._require_whole(mask, WARP, "a tensor-core instruction")
            is_product = isinstance(step, nodes.FragmentMultiply | nodes.GroupMultiply)
            tiles = step.width // TILE if isinstance(step, nodes.GroupMultiply) else 1
            self._count("tile product" if is_product else "instruction", mask, tiles)
            self.tiles.run(step, mask)

    def _count(self, event: str, mask: Mask, times: int = 1) -> None:
        if self.counts is not None:
            warps = math.prod(self.spread) * self.threads.count // WARP
            if mask is not None:
                spread = np.broadcast_to(mask, (*mask.shape[:-1], self.threads.count))
                warps = round(warps * spread.reshape(-1, WARP).any(axis=1).mean())
            self.counts.events[event] += warps * times

    def _loop(self, loop: nodes.Serial, mask: Mask) -> None:
        variables, variable = self.evaluator.variables, loop.var
        if id(loop) not in self._sizes:
            self._sizes[id(loop)] = _independent_size(loop, frozenset(variables))
        size = self._sizes[id(loop)]
        if loop.gates and not self.spread:
            for variables[variable] in range(variable.start, variable.high + 1):  # noqa: B020
                if not (mask := self._passing(loop.gates, mask)).any():
                    break
                self.run(loop.body, mask)
        elif self.spread or (size and size * self.threads.count <= MAX_ELEMENTS):
            values = np.arange(variable.start, variable.high + 1)
            variables[variable] = values.reshape(-1, *[1] * (len(self.spread) + 1))
            self.spread.append(variable.extent)
            self.run(loop.body, mask)
            self.spread.pop()
        else:
            for variables[variable] in range(variable.start, variable.high + 1):  # noqa: B020
                self.run(loop.body, mask)
        del variables[variable]

    def _passing(self, gates: Sequence[Gate], mask: Mask) -> Array:
        """The threads that stay in a loop."""
        staying = np.zeros(self.threads.count, bool)
        for gate in gates:
            asked = self.evaluator.narrowed(mask, gate.guards)
            staying = staying | both(asked, self.evaluator.decisive(gate.condition, asked))
        return staying

    def _copy(self, copy: nodes.Copy, mask: Mask) -> None:
        evaluator, source, target = self.evaluator, copy.source, copy.target
        present = None if copy.present == TRUE else evaluator.value(copy.present, mask)
        reading = mask if present is None else both(mask, present)
        offset = evaluator.index(source.indices[0], reading)
        value = evaluator.read(source.buffer, offset, reading, copy.count)
        if present is not None:
            value = np.where(present, value, source.dtype(0))
        offset = evaluator.index(target.indices[0], mask)
        address = evaluator.write(target.buffer, offset, value, mask, copy.count)
        if copy.is_async and (watch := evaluator.memory[target.buffer].watch):
            address, lane = active(mask, address, self.threads.lane)
            watch.in_flight[address] = True
            self.copies[-1].append((watch, address, lane))

    def _require_whole(self, mask: Mask, group: int, what: str) -> None:
        """Of each group of threads, all or none must take part."""
        threads = self.threads
        if mask is None or mask is threads.exists:
            return
        here = np.broadcast_to(mask, threads.count).reshape(-1, group)
        missing = both(threads.exists, ~here.reshape(-1)).reshape(-1, group)
        if (torn := here.any(axis=1) & missing.any(axis=1)).any():
            row = int(torn.argmax())
            first, second = (threads.number[row * group + x[row].argmax()] for x in (here, missing))
            raise HazardError(
                f"Divergent barrier: {threads.describe(first)} waits at {what} that "
                f"{threads.describe(second)} does not reach.",
                "divergent barrier",
            )

    def _barrier(self, mask: Mask) -> None:
        threads = self.threads
        self._require_whole(mask, threads.width, "a barrier")
        self._count("barrier", mask)
        threads.stamp = threads.stamp + threads.total * (1 if mask is None else mask)

    def _shuffle(self, step: nodes.Shuffle, mask: Mask) -> None:
        evaluator, threads = self.evaluator, self.threads
        self._require_whole(mask, WARP, "a shuffle")
        self._count("instruction", mask, 4)
        partner = threads.lane ^ step.distance
        value = evaluator.value(step.source, mask)[partner]
        if evaluator.undefined is not None:
            evaluator.undefined = evaluator.undefined[partner]
        evaluator.write(
            step.target.buffer, evaluator.index(step.target.indices[0], mask), value, mask
        )
