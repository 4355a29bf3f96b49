"""Combining the partial results of several threads, so that each of them has the total."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from workbench.ir.dtypes import DType
from workbench.ir.expr import Buffer, Const, Load, call, const
from workbench.ir.index import ZERO, Index, Var, flatten
from workbench.lower.gpu.nodes import WARP, Geometry, Serial, Shuffle, Step
from workbench.lower.nodes import Store

#: Makes a buffer from a name, a size, a type and a scope.
Allocate = Callable[[str, int, DType, str], Buffer]


def identity(op: str, dtype: DType) -> Const:
    """The value that changes nothing when combined with another."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return const({"mul": 1, "and": 1, "min": high, "max": low, "bitand": -1}.get(op, 0), dtype)


def all_reduce(
    op: str, part: Load, axes: Collection[Var], geometry: Geometry, allocate: Allocate
) -> list[Step]:
    """Steps after which `part` holds the total over the threads that differ only along `axes`.

    Lanes of a warp trade values by shuffles. What is left goes through shared memory.
    """
    name, dtype = part.buffer.name, part.dtype
    threads = [v for v in geometry.thread_variables if v.extent > 1]
    # Neighbouring threads that belong together, in a number that tiles a warp.
    together = next((n for n, v in enumerate(threads) if v not in axes), len(threads))
    neighbours = math.prod(v.extent for v in threads[:together])
    has_whole_warps = geometry.threads % WARP == 0 or geometry.threads < WARP
    lanes = math.gcd(neighbours, WARP) if has_whole_warps else 1

    steps: list[Step] = []
    if lanes > 1:
        other = Load(allocate(f"{name}_other", 1, dtype, "local"), (ZERO,))
        for shift in reversed(range(lanes.bit_length() - 1)):
            steps.append(Shuffle(other, part, 1 << shift))
            steps.append(Store(part.buffer, ZERO, call(op, part, other)))
    remaining = math.prod(axis.extent for axis in axes) // lanes
    if remaining == 1:
        return steps

    def position(variables: list[Var]) -> Index:
        return flatten(map(Index.of, reversed(variables)), [v.extent for v in reversed(variables)])

    member = position([v for v in threads if v in axes])
    group = position([v for v in threads if v not in axes])
    parts = allocate(f"{name}s", geometry.threads // lanes, dtype, "shared")
    each = Var(f"{name}.index", remaining)
    fetched = Load(parts, (group * remaining + Index.of(each),))
    first_lane = (-(member % lanes),) if lanes > 1 else ()
    return [
        *steps,
        Store(parts, group * remaining + member // lanes, part, first_lane),
        Store(part.buffer, ZERO, identity(op, dtype)),
        Serial(each, (Store(part.buffer, ZERO, call(op, part, fetched)),), remaining <= WARP),
    ]
