"""Accumulators stay in registers across the loops that do not move them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from workbench.ir.dtypes import DType
from workbench.ir.expr import (
    TRUE,
    Buffer,
    Expr,
    Holds,
    Load,
    index_value,
    loads,
    map_index_loads,
    map_loads,
    walk,
)
from workbench.ir.guards import Guards
from workbench.ir.index import Index, Var
from workbench.ir.program import LoopKind
from workbench.lower.nodes import OPERAND, For, If, Instruction, Store, instructions, stores

#: More accumulators than this would only spill.
MAX_SLOTS = 64
#: The scopes whose buffers end up in registers as they are.
HELD = ("register", OPERAND)

Body = tuple[Instruction, ...]
#: Whether the stores under a loop surely miss the other elements of a buffer that are read there.
Apart = Callable[[For, Buffer], bool]


class _Elements(NamedTuple):
    """A scalar or a vector of consecutive elements."""

    buffer: Buffer
    index: Index  # type: ignore[assignment]
    lane: Var | None


def keep_in_registers(body: Body, is_apart: Apart) -> tuple[Body, list[Buffer]]:
    """The code with accumulators loaded before their loops and stored after, and the registers."""
    registers: list[Buffer] = []
    return _promote(body, registers, is_apart), registers


def new_register(registers: list[Buffer], name: str, dtype: DType, lane: Var | None) -> Load:
    """Add a register to a list, and give all of it."""
    lanes = lane.extent if lane else 1
    registers.append(Buffer(f"{name}.r{len(registers)}", (lanes,), dtype, "register"))
    return Load(registers[-1], (Index.of(lane or 0),))


def around(loop: For, before: Sequence[Store], after: Sequence[Store]) -> Body:
    """A loop between stores that happen only if it runs at all."""
    whole: Body = (*before, loop, *after)
    if len(whole) == 1 or not loop.may_be_empty:
        return whole
    return (If((loop.stop - loop.start - 1,), whole),)


def _promote(body: Sequence[Instruction], registers: list[Buffer], is_apart: Apart) -> Body:
    result: list[Instruction] = []
    for each in body:
        if isinstance(each, If):
            arms = (_promote(arm, registers, is_apart) for arm in (each.then, each.otherwise))
            result.append(If(each.guards, *arms))
        elif isinstance(each, For):
            result += _promote_loop(each, registers, is_apart)
        else:
            result.append(each)
    return tuple(result)


def _may_always_store(store: Store) -> bool:
    """Where data decide, the place only has to exist: no other thread may count on it."""
    if store.condition == TRUE:
        return True
    is_inside = store.index.low >= 0 and store.index.high < store.buffer.size
    return is_inside and not any(isinstance(part, Holds) for part in walk(store.condition))


def _sure_stores(body: Sequence[Instruction]) -> Iterator[Store]:
    """The stores that are reached whenever the body runs."""
    for each in body:
        if isinstance(each, Store) and _may_always_store(each):
            yield each
        elif isinstance(each, For) and not each.may_be_empty:
            yield from _sure_stores(each.body)


def _steady_slots(loop: For, is_apart: Apart) -> dict[_Elements, Guards]:
    """The places that the loop surely writes and never moves, each with its mask."""
    candidates = [each for each in _sure_stores(loop.body) if loop.var not in each.index.variables]
    if not candidates:
        return {}
    inner = [each for each in instructions([loop]) if isinstance(each, For)]
    if any(each.kind is not LoopKind.SERIAL for each in inner):
        return {}
    moving = {each.var for each in inner}
    slots: dict[_Elements, Guards] = {}
    for each in candidates:
        is_steady = all(part.variables.isdisjoint(moving) for part in (each.index, *each.guards))
        is_dense = each.lane is None or each.index.stride(each.lane) == 1
        if is_steady and is_dense and each.index.is_affine and each.buffer.scope not in HELD:
            slots[_Elements(each.buffer, each.index, each.lane)] = each.guards
    buffers = {slot.buffer for slot in slots}
    buffers -= {load.buffer for each in inner for load in loads(index_value(each.start))}
    for each in stores(loop.body) if buffers else ():
        for load in (each.target, *each.loads):
            if load.buffer in buffers:
                mask = slots.get(_Elements(load.buffer, load.indices[0], each.lane))
                is_operand = mask is None and load != each.target
                if mask != each.guards and not (is_operand and is_apart(loop, load.buffer)):
                    buffers.discard(load.buffer)
    for buffer in list(buffers):
        own = sorted(
            (slot for slot in slots if slot.buffer == buffer), key=lambda s: s.index.constant
        )
        bases = {slot.index.partition(lambda atom, slot=slot: atom != slot.lane)[0] for slot in own}  # type: ignore[misc]
        overlaps = any(
            first.index.constant + (first.lane.extent if first.lane else 1) > second.index.constant
            for first, second in zip(own, own[1:], strict=False)
        )
        if len(bases) > 1 or overlaps or len(own) > MAX_SLOTS:
            buffers.discard(buffer)
    return {slot: mask for slot, mask in slots.items() if slot.buffer in buffers}


def _promote_loop(loop: For, registers: list[Buffer], is_apart: Apart) -> Body:
    slots = _steady_slots(loop, is_apart)
    held = {
        slot: new_register(registers, slot.buffer.name, slot.buffer.dtype, slot.lane)
        for slot in slots
    }
    loop = _redirected(loop, held) if held else loop
    loop = loop._replace(body=_promote(loop.body, registers, is_apart))
    fill, drain = [], []
    for slot, register in held.items():
        memory = Load(slot.buffer, (slot.index,))
        fill.append(
            Store(register.buffer, register.indices[0], memory, slots[slot], TRUE, slot.lane)
        )
        drain.append(Store(slot.buffer, slot.index, register, slots[slot], TRUE, slot.lane))
    return around(loop, fill, drain)


def _moved(held: dict[_Elements, Load], lane: Var | None, load: Load) -> Load:
    return held.get(_Elements(load.buffer, load.indices[0], lane), load)


def _redirected(loop: For, held: dict[_Elements, Load]) -> For:
    gates = tuple(
        gate._replace(condition=map_loads(gate.condition, partial(_moved, held, gate.lane)))
        for gate in loop.gates
    )
    return loop._replace(body=_redirect(loop.body, held), gates=gates)


def _redirect(body: Sequence[Instruction], held: dict[_Elements, Load]) -> Body:
    result: list[Instruction] = []
    for each in body:
        if isinstance(each, For):
            each = _redirected(each, held)
        elif isinstance(each, If):
            each = If(each.guards, _redirect(each.then, held), _redirect(each.otherwise, held))
        elif isinstance(each, Store):
            moved = partial(_moved, held, each.lane)
            target = moved(each.target)
            value: Expr = map_loads(each.value, moved)
            index = target.indices[0]
            index = index if index.is_affine else map_index_loads(index, moved)
            condition = map_loads(each.condition, moved)
            each = each._replace(
                buffer=target.buffer, index=index, value=value, condition=condition
            )
        result.append(each)
    return tuple(result)
