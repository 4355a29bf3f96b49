"""Double buffering: shared buffers get several slots, and are filled ahead of their use.

    fill the first slots
    for k:
        wait for slot k; barrier
        start to fetch for k + slots - 1
        compute with slot k
        store what was fetched into registers

A plain copy goes straight to shared memory where the GPU can do that asynchronously. The one
barrier both publishes slot k and frees the slot that the last iteration read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from workbench.ir.expr import TRUE, Buffer, Expr, Load, map_loads
from workbench.ir.guards import tidy
from workbench.ir.index import Index, Var, flatten
from workbench.lower.gpu.nodes import (
    Await,
    Barrier,
    Body,
    Commit,
    Copy,
    FragmentMove,
    GroupMultiply,
    GroupPhase,
    Leaf,
    Serial,
    Step,
    When,
    are_group_products,
    leaves,
    map_leaves,
)
from workbench.lower.gpu.reductions import Allocate
from workbench.lower.gpu.vectors import plain_source, substituted
from workbench.lower.nodes import Store

ASYNC_BYTES = (4, 8, 16)


def slot_size(buffer: Buffer) -> int:
    """The elements in a slot, rounded up so that every slot is aligned as the first is."""
    return -(-buffer.size // 32) * 32


def _moved(body: Sequence[Step], change: Callable[[Load], Load]) -> Body:
    def on_leaf(leaf: Leaf) -> list[Step]:
        if isinstance(leaf, Store):
            target = map_loads(leaf.target, change)
            assert isinstance(target, Load)
            value, test = map_loads(leaf.value, change), map_loads(leaf.condition, change)
            return [Store(target.buffer, target.indices[0], value, leaf.guards, test)]
        if isinstance(leaf, Copy):
            return [leaf._replace(target=change(leaf.target), source=change(leaf.source))]
        if isinstance(leaf, FragmentMove):
            return [leaf._replace(memory=change(leaf.memory))]
        if isinstance(leaf, GroupMultiply):
            return [leaf._replace(left=change(leaf.left), right=change(leaf.right))]
        return [leaf]

    return map_leaves(body, on_leaf)


def _at(body: Sequence[Step], variable: Var, value: Index) -> Body:
    """Stores and copies as they are in another iteration of a loop."""
    values = {variable: value}

    def element(load: Load) -> Load:
        return Load(load.buffer, (load.indices[0].substitute(values),))

    def on_leaf(leaf: Leaf) -> list[Step]:
        if isinstance(leaf, Store):
            return [substituted(leaf, values)]
        assert isinstance(leaf, Copy)
        guards = tidy(guard.substitute(values) for guard in leaf.guards)
        present: Expr = leaf.present.substitute(values)
        return [
            Copy(
                element(leaf.target),
                element(leaf.source),
                leaf.count,
                guards,
                present,
                leaf.is_async,
            )
        ]

    return map_leaves(body, on_leaf)


def _as_async(leaf: Store | Copy) -> Copy | None:
    if isinstance(leaf, Store):
        plain = plain_source(leaf.value)
        if plain is None or leaf.condition != TRUE or not plain[0].indices[0].is_affine:
            return None
        leaf = Copy(leaf.target, plain[0], 1, leaf.guards, plain[1])
    fits = leaf.count * leaf.source.dtype.bytes in ASYNC_BYTES
    return leaf._replace(is_async=True) if fits and leaf.source.buffer.scope == "global" else None


def _halves(
    body: Sequence[Step], loops: tuple[Var, ...], has_async: bool, allocate: Allocate
) -> tuple[Body, Body]:
    """A fill as the steps that start it, and those that finish it."""
    starts: list[Step] = []
    ends: list[Step] = []
    for step in body:
        if isinstance(step, Serial):
            start, end = _halves(step.body, (*loops, step.var), has_async, allocate)
            starts.append(Serial(step.var, start, step.is_unrolled or bool(end)))
            ends += [Serial(step.var, end, True)] if end else []
            continue
        assert isinstance(step, Store | Copy)
        target = step.target
        if target.buffer.scope != "shared":
            starts.append(step)
        elif has_async and (copy := _as_async(step)):
            starts.append(copy)
        else:
            count = step.count if isinstance(step, Copy) else 1
            extents = [v.extent for v in loops]
            held = allocate(
                f"{target.buffer.name}_next", math.prod(extents) * count, target.dtype, "local"
            )
            place = Load(held, (flatten([Index.of(v) - v.start for v in loops], extents) * count,))
            if isinstance(step, Copy):
                starts.append(step._replace(target=place))
                ends.append(Copy(target, place, count, step.guards))
            else:
                starts.append(step._replace(buffer=held, index=place.indices[0]))
                ends.append(step._replace(value=place))
    return tuple(starts), tuple(ends)


def prefetch(
    loop: Serial,
    fills: Sequence[Step],
    buffers: Collection[Buffer],
    slots: int,
    has_async: bool,
    allocate: Allocate,
) -> tuple[list[Step], dict[Buffer, Buffer]]:
    """The loop, with the `fills` of some buffers running ahead of it; and their wider forms."""
    k = loop.var
    wider = {each: replace(each, shape=(slot_size(each) * slots,)) for each in buffers}

    def in_slot(load: Load) -> Load:
        if load.buffer not in wider:
            return load
        offset = (Index.of(k) - k.start) % slots * slot_size(load.buffer)
        return Load(wider[load.buffer], (load.indices[0] + offset,))

    work = _moved(loop.body, in_slot)
    start, end = _halves(_moved(fills, in_slot), (), has_async, allocate)
    is_async = any(isinstance(leaf, Copy) and leaf.is_async for leaf in leaves(start))
    commit: list[Step] = [Commit()] if is_async else []

    # Group products that run on into the next iteration keep their slot for that long.
    is_grouped = are_group_products(work)
    lag = int(is_grouped and slots > 3)
    distance = slots - 1 - lag

    first: list[Step] = []
    for number in range(distance):
        if number < k.extent:
            first += _at((*start, *end), k, Index.of(k.start + number))
        first += commit
    coming = Index.of(k) + distance

    def ahead(body: Body) -> list[Step]:
        exists = bool(body) and distance < k.extent
        return [When((k.high - coming,), _at(body, k, coming))] if exists else []

    names = ", ".join(each.name for each in buffers)
    middle = [*ahead(start), *commit, *work, *ahead(end)]
    if is_grouped:
        fetch = [*ahead(start), *commit, *ahead(end)]
        middle = [GroupPhase("begin"), *work, *fetch, GroupPhase("await", lag)]
    body = (
        *([Await(distance - 1)] if is_async else []),
        Barrier(f"this slot of {names} is full, and an earlier one is free"),
        *middle,
    )
    return [*first, loop._replace(body=body), *[GroupPhase("await")] * lag], wider
