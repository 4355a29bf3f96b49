"""Values that an innermost loop need not fetch again: those that it never changes, and those that
it stored one iteration ago."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from workbench.ir.expr import (
    TRUE,
    Buffer,
    Call,
    Expr,
    Load,
    argument_conditions,
    guarded_loads,
    loads,
    replaced,
    walk,
)
from workbench.ir.index import Var
from workbench.ir.program import LoopKind
from workbench.lower.nodes import For, If, Instruction, Store, stores
from workbench.lower.registers import HELD, Apart, around, new_register

#: More values of either kind than these would only spill.
MAX_CARRIED = 12
MAX_INVARIANTS = 4

Body = tuple[Instruction, ...]


def tighten_loops(body: Sequence[Instruction], registers: list[Buffer], is_apart: Apart) -> Body:
    """The code with such values in registers, which are added to `registers`."""
    result: list[Instruction] = []
    for each in body:
        if isinstance(each, If):
            arms = (tighten_loops(arm, registers, is_apart) for arm in (each.then, each.otherwise))
            result.append(If(each.guards, *arms))
        elif not isinstance(each, For):
            result.append(each)
        elif each.kind is LoopKind.SERIAL and all(isinstance(x, Store) for x in each.body):
            ahead, loop = _without_invariants(each, registers, is_apart)
            first, loop = _carrying(loop, registers)
            result += around(loop, [*ahead, *first], [])
        else:
            result.append(each._replace(body=tighten_loops(each.body, registers, is_apart)))
    return tuple(result)


def _is_sure(store: Store) -> bool:
    """Only what a loop surely reads may be read ahead of it."""
    return not store.guards and store.condition == TRUE


def _reading(store: Store, lane: Var | None, old: Expr, new: Load) -> Store:
    """A store that takes a register in place of a value, if it has the register's lanes."""
    return store._replace(value=replaced(store.value, old, new)) if store.lane == lane else store


def _without_invariants(
    loop: For, registers: list[Buffer], is_apart: Apart
) -> tuple[list[Store], For]:
    body = stores(loop.body)
    written = {store.buffer for store in body}
    targets = {store.target for store in body}

    def is_steady(load: Load) -> bool:
        if load.buffer.scope in HELD or load in targets:
            return False
        return load.buffer not in written or is_apart(loop, load.buffer)

    def invariants(value: Expr) -> Iterator[Expr]:
        if loop.var not in value.variables and all(map(is_steady, loads(value))):
            is_checked = any(isinstance(x, Call) and x.op == "checked" for x in walk(value))
            if loads(value) and value.dtype.is_float and not is_checked:
                yield value
        elif isinstance(value, Call):
            for argument, when in zip(value.args, argument_conditions(value), strict=True):
                yield from invariants(argument) if when == TRUE else ()

    found: dict[tuple[Expr, Var | None], None] = {}
    for store in filter(_is_sure, body):
        found |= dict.fromkeys((value, store.lane) for value in invariants(store.value))
        if len(found) > MAX_INVARIANTS:
            return [], loop
    ahead = []
    for value, lane in found:
        held = new_register(registers, loads(value)[0].buffer.name, value.dtype, lane)
        ahead.append(Store(held.buffer, held.indices[0], value, lane=lane))
        body = [_reading(each, lane, value, held) for each in body]
    return ahead, loop._replace(body=tuple(body))


def _previous(loop: For, store: Store, writes: Sequence[Store]) -> Load | None:
    """The element that a store wrote one iteration ago, if nothing else can have changed it."""
    stride, lane = store.index.stride(loop.var), store.lane
    if not stride or not _is_sure(store) or not store.index.is_affine:
        return None
    reach = 1 if lane is None else lane.extent
    if abs(stride) < reach or (lane is not None and store.index.stride(lane) != 1):
        return None
    for other in writes:
        if other is not store:
            gap = other.index - store.index
            is_near = min(abs(gap.constant), abs(gap.constant + stride)) < reach
            if gap.terms or other.lane != lane or is_near:
                return None
    return Load(store.buffer, (store.index - stride,))


def _carrying(loop: For, registers: list[Buffer]) -> tuple[list[Store], For]:
    body = stores(loop.body)
    writes: dict[Buffer, list[Store]] = {}
    for store in body:
        writes.setdefault(store.buffer, []).append(store)
    sure = {
        (load, store.lane)
        for store in filter(_is_sure, body)
        if any(load.buffer in writes and load != store.target for load in loads(store.value))
        for load, when in guarded_loads(store.value)
        if when == TRUE
    }
    first: list[Store] = []
    for store in list(body) if sure else ():
        previous, lane = _previous(loop, store, writes[store.buffer]), store.lane
        if previous is None or (previous, lane) not in sure or len(first) >= MAX_CARRIED:
            continue
        old, new = (new_register(registers, store.buffer.name, previous.dtype, lane) for _ in "ab")
        changed = [Store(old.buffer, old.indices[0], new, lane=lane)]
        for each in body:
            each = _reading(each, lane, previous, old)
            if each.target == store.target:
                held = Store(new.buffer, new.indices[0], each.value, lane=lane, origin=each.origin)
                changed.append(held)
                each = each._replace(value=new)
            changed.append(each)
        body = changed
        start = previous.substitute({loop.var: loop.start})
        first.append(Store(new.buffer, new.indices[0], start, lane=lane))
    return first, loop._replace(body=tuple(body))
