"""Expressions and memory accesses, for all the threads that run together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from workbench.backends.emulator.counts import LaunchCounts
from workbench.backends.emulator.memory import DEFINED, UNWRITTEN, Memory, active
from workbench.backends.emulator.threads import Array, HazardError, Mask, Threads
from workbench.errors import BoundsError
from workbench.ir.expr import Buffer, Call, Const, Expr, Holds, IndexValue, Load
from workbench.ir.index import Div, Index, Opaque, Size, Var
from workbench.ir.operators import STRICT
from workbench.lower.nodes import Check

_ERF = np.vectorize(math.erf, otypes=[np.float64])
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **STRICT,
    "erf": lambda x: _ERF(x).astype(x.dtype),
    "sigmoid": lambda x: (1 / (1 + np.exp(-x.astype(np.float64)))).astype(x.dtype),
}
_COMBINERS: dict[str, Any] = {**STRICT, "and": np.logical_and, "or": np.logical_or}


def both(mask: Mask, test: Any) -> Array:
    return np.asarray(test if mask is None else mask & test)


class Evaluator:
    """Values are arrays whose last axis is the thread. Loops that run at once add axes before it.

    Using memory that nothing wrote is an error only once the value matters, since a staged tile
    may carry elements that nobody needs. Until then, `undefined` follows where it came from.
    """

    def __init__(
        self,
        threads: Threads,
        memory: Mapping[Buffer, Memory],
        checks: tuple[Check, ...],
        origins: list[str],
        counts: LaunchCounts | None,
    ) -> None:
        self.threads = threads
        self.memory = memory
        self.checks = checks
        self.origins = origins
        self.counts = counts
        self.variables: dict[Var, Any] = dict(threads.values)
        #: For the statement being run, the origin of each thread's value. None if all are defined.
        self.undefined: Array | None = None
        self._steady: dict[Index, tuple[Any, Index]] = {}

    def index(self, index: Index, mask: Mask) -> Any:
        if index not in self._steady:
            # The part that only the thread decides is worked out once.
            own = self.threads.values.keys()
            steady, rest = index.partition(lambda x: x.variables <= own and Index.of(x).is_affine)
            self._steady[index] = self._sum(steady, None), rest
        total, rest = self._steady[index]
        return total + self._sum(rest, mask)

    def _sum(self, index: Index, mask: Mask) -> Any:
        total = index.constant
        for atom, factor in index.terms:
            if isinstance(atom, Var):
                part = self.variables[atom]
            elif isinstance(atom, Opaque):
                part = self.decisive(atom.expr, mask)
            else:
                assert not isinstance(atom, Size), "the emulator runs specialized kernels"
                inner = self.index(atom.inner, mask)
                part = inner // atom.divisor if isinstance(atom, Div) else inner % atom.divisor
            total = total + part * factor
        return total

    def narrowed(self, mask: Mask, guards: Iterable[Index]) -> Mask:
        for guard in guards:
            holds = np.asarray(self.index(guard, mask) >= 0)
            mask = mask if holds.all() else both(mask, holds)
        return mask

    def decisive(self, value: Expr, mask: Mask) -> Any:
        """A value that decides an address or whether a store happens, and so must be defined."""
        outer, self.undefined = self.undefined, None
        result = self.value(value, mask)
        self._require_defined(mask)
        self.undefined = outer
        return result

    def _require_defined(self, mask: Mask) -> None:
        if self.undefined is not None and (origin := active(mask, self.undefined)[0]).any():
            raise HazardError(self.origins[int(origin.max()) - 1], "uninitialised")

    def value(self, value: Expr, mask: Mask) -> Any:
        if isinstance(value, Load):
            return self.read(value.buffer, self.index(value.indices[0], mask), mask)
        if isinstance(value, Const):
            return value.dtype.numpy.type(value.value)
        if isinstance(value, IndexValue):
            return np.asarray(self.index(value.index, mask), np.int64)
        if isinstance(value, Holds):
            return np.asarray(self.index(value.guard, mask) >= 0)
        assert isinstance(value, Call)
        first, rest = self.value(value.args[0], mask), value.args[1:]
        match value.op:
            case "cast":
                return first.astype(value.dtype.numpy)
            case "select":
                then = self.value(rest[0], both(mask, first))
                return np.where(first, then, self.value(rest[1], both(mask, ~first)))
            case "and":
                return first & self.value(rest[0], both(mask, first))
            case "or":
                return first | self.value(rest[0], both(mask, ~first))
            case "checked":
                check = self.checks[rest[1].as_index().constant]
                outside = both(mask, (first < 0) | (first >= check.extent))
                if outside.any():
                    self._require_defined(outside)
                    index, who = (each[0] for each in active(outside, first, self.threads.number))
                    raise BoundsError(
                        f"{check.message(index)} That was {self.threads.describe(who)}."
                    )
                return first
        return _ON_ARRAYS[value.op](first, *(self.value(arg, mask) for arg in rest))

    def _locate(self, memory: Memory, offset: Any, mask: Mask, kind: str, count: int) -> Array:
        """The addresses for a first element, with an axis in front if there are `count` of them."""
        threads, buffer = self.threads, memory.buffer
        offset = np.asarray(offset)
        if self.counts is not None and buffer.scope in ("global", "shared"):
            self.counts.access(buffer, kind, offset + 0 * threads.lane, mask, count)
        if count > 1:
            if (odd := both(mask, offset % count != 0)).any():
                where, who = (int(each[0]) for each in active(odd, offset, threads.number))
                raise HazardError(
                    f"Misaligned access: {threads.describe(who)} {kind}s {count} elements at "
                    f"once from {memory.element(where)} on.",
                    "misaligned",
                )
            depth = 1 + sum(np.ndim(each) > 1 for each in self.variables.values())
            offset = offset + np.arange(count).reshape(-1, *[1] * depth)
        if offset.min() < 0 or offset.max() >= buffer.size:
            memory.check_bounds(offset, mask, threads, f"{kind}s")
            offset = offset.clip(0, max(buffer.size - 1, 0))
        if buffer.scope == "global":
            return np.asarray(offset)
        if buffer.scope == "shared":
            return np.asarray(offset + threads.slot * buffer.size)
        return np.asarray(offset * threads.count + threads.lane)

    def read(self, buffer: Buffer, offset: Any, mask: Mask, count: int = 1) -> Any:
        memory = self.memory[buffer]
        address = self._locate(memory, offset, mask, "read", count)
        if not buffer.size:
            return buffer.dtype.numpy.type(0)  # No thread reads it, or the check above had failed.
        if memory.watch:
            memory.watch.read(self.threads, *active(mask, address, self.threads.stamp))
        if memory.origin is not None and (origin := memory.origin.take(address)).any():
            self._note_undefined(memory, address, origin if mask is None else origin * mask)
        return memory.data.take(address)

    def _note_undefined(self, memory: Memory, address: Array, origin: Array) -> None:
        threads = self.threads
        if (fresh := origin == UNWRITTEN).any():
            where, who = (int(each[0]) for each in active(fresh, address, threads.number))
            where = where // threads.count if memory.buffer.scope == "local" else where
            self.origins.append(
                f"Uninitialised memory: {threads.describe(who)} reads "
                f"{memory.element(where % memory.buffer.size)} before anything has written it."
            )
            origin = np.where(fresh, len(self.origins), origin)
        self.undefined = origin if self.undefined is None else np.maximum(self.undefined, origin)

    def update(self, buffer: Buffer, offset: Any, op: str, value: Any, mask: Mask) -> None:
        """Combine the statement's value with elements, atomically."""
        memory, threads = self.memory[buffer], self.threads
        address = self._locate(memory, offset, mask, "write", 1)
        if memory.origin is None:
            self._require_defined(mask)
        elif (old := memory.origin.take(address)).any():
            self._note_undefined(memory, address, old if mask is None else old * mask)
        origin = DEFINED if self.undefined is None else self.undefined
        where, stamp, value, origin = active(mask, address, threads.stamp, value, origin)
        if memory.watch:
            memory.watch.update(threads, where, stamp)
        _COMBINERS[op].at(memory.data, where, value)
        if memory.origin is not None:
            np.maximum.at(memory.origin, where, origin)
        self.undefined = None

    def write(self, buffer: Buffer, offset: Any, value: Any, mask: Mask, count: int = 1) -> Array:
        """Store the statement's value, and give the addresses."""
        memory, threads = self.memory[buffer], self.threads
        address = self._locate(memory, offset, mask, "write", count)
        if memory.is_argument:
            self._require_defined(mask)
        origin = DEFINED if self.undefined is None else self.undefined
        if memory.watch:
            memory.watch.write(threads, *active(mask, address, threads.stamp))
        if mask is None and np.broadcast(address, value, origin).shape == address.shape:
            where = address
        else:
            where, value, origin = active(mask, address, value, origin)
        memory.data[where] = value
        if memory.origin is not None:
            memory.origin[where] = origin
        self.undefined = None
        return address
