"""The places of the greatest or least elements along the last axis, in order.

Of equal elements the earlier comes first, and NaN counts as infinity.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from workbench.builder.lengths import Length, extent
from workbench.builder.nests import NestBuilder, identity
from workbench.builder.reductions import reduced
from workbench.builder.tensors import (
    Tensor,
    as_tensor,
    binary,
    broadcast,
    cast,
    full,
    maximum,
    where,
)
from workbench.builder.views import padded
from workbench.ir.dtypes import boolean, i64
from workbench.ir.expr import holds, index_value
from workbench.ir.index import Index, Var
from workbench.ir.tree import nest


@contextmanager
def _repeated(nests: NestBuilder, name: str, count: int) -> Iterator[tuple[NestBuilder, Index]]:
    """A builder for the body of a loop, and the loop's variable."""
    variable = Var(nests.names.take(name), count)
    inside = NestBuilder([*nests.loops, variable], nests.conditions)
    inside.names, inside.is_compact = nests.names, nests.is_compact
    yield inside, Index.of(variable)
    nests.body += nest([variable], inside.body)


def _places(shape: tuple[Length, ...]) -> Tensor:
    return Tensor(shape, i64, lambda position: index_value(position[-1]))


def _precedes(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], best: str) -> Tensor:
    (key, place), (other, later) = first, second
    return (key > other if best == "max" else key < other) | ((key == other) & (place < later))


def _one_at_a_time(nests: NestBuilder, keys: Tensor, count: int, best: str) -> Tensor:
    """Each round finds the first of the elements that come after the last one found."""
    rows, axis, places = keys.shape[:-1], keys.rank - 1, _places(keys.shape)
    found_keys = nests.temporary("Found", (*rows, count + 1), keys.dtype)
    found = nests.temporary("Place", (*rows, count + 1), i64)
    opposite = "min" if best == "max" else "max"
    nests.fill(found_keys[..., 0], broadcast(identity(opposite, keys.dtype), rows))
    nests.fill(found[..., 0], full(rows, -1, i64))
    with _repeated(nests, "rank", count) as (inside, rank):
        is_left = _precedes(
            (found_keys[..., rank, None], found[..., rank, None]), (keys, places), best
        )
        top = reduced(
            inside, "Best", best, where(is_left, keys, identity(best, keys.dtype)), [axis]
        )
        ties = where(is_left & (keys == top[..., None]), places, identity("min", i64))
        first = reduced(inside, "First", "min", ties, [axis])
        inside.fill(found_keys[..., rank + 1], top)
        inside.fill(found[..., rank + 1], first)
    return found[..., 1:]


def _sorted(nests: NestBuilder, keys: Tensor, levels: int, best: str) -> Tensor:
    """Batcher's bitonic network in Stone's form, where every pass pairs the same places."""
    size, rows = 1 << levels, keys.shape[:-1]
    half, shape = size // 2, (*rows, size)
    pads = [*[(0, 0)] * len(rows), (0, size - keys.shape[-1])]
    now, then = (
        [
            nests.temporary(name, shape, dtype)
            for name, dtype in zip(names, (keys.dtype, i64), strict=True)
        ]
        for names in (("Key", "Place"), ("NextKey", "NextPlace"))
    )
    nests.fill(now[0], padded(keys, pads, identity(best, keys.dtype)))
    nests.fill(now[1], _places(shape))
    with (
        _repeated(nests, "phase", levels) as (outer, phase),
        _repeated(outer, "turn", levels) as (inside, turn),
    ):
        low, high = (
            (now[0][..., part], now[1][..., part]) for part in (slice(half), slice(half, None))
        )
        # A phase merges runs of 2 ** (phase + 1). Its other passes only bring the places round.
        merging = turn + phase + 1 - levels
        is_merging = Tensor((), boolean, lambda _: holds(merging))
        bit = binary("shr", _places((half,)), cast(maximum(as_tensor(merging), 0), i64)) & 1
        is_backward = (bit == 1) & (as_tensor(phase) < levels - 1)
        swaps = is_merging & (_precedes(high, low, best) != is_backward)
        for into, first, second in zip(then, low, high, strict=True):
            inside.fill(into[..., 0::2], where(swaps, second, first))
            inside.fill(into[..., 1::2], where(swaps, first, second))
        for into, source in zip(now, then, strict=True):
            inside.fill(into, source)
    return now[1]


def best_places(nests: NestBuilder, x: Tensor, count: int, best: str) -> Tensor:
    """Where the `count` elements stand that are the "max" or the "min" along the last axis."""
    keys = nests.cheap("Z", where(x != x, math.inf, x) if x.dtype.is_float else x)
    levels = (extent(x.shape[-1]) - 1).bit_length()
    if isinstance(x.shape[-1], Index) or count <= max(levels**2, 1):
        return _one_at_a_time(nests, keys, count, best)
    return _sorted(nests, keys, levels, best)[..., :count]
