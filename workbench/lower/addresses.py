"""Flat addresses in buffers whose strides are known only at run time.

Each such stride stands in the address as a constant of its own, a power of `PITCH`, so great that
nothing else reaches it. The address stays affine for all passes, and only a back end puts the true
strides back.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum

from workbench.ir.expr import Buffer, Expr, Load, call, index_value, map_index_loads, map_loads
from workbench.ir.index import MAX_SIZE, Index, Size
from workbench.lower.nodes import For, If, Instruction, Prefetch

PITCH = 1 << 96
#: The distances of so many rows can stay in registers.
_GROUP = 8
#: The run-time strides of each buffer that has some.
Pitches = Mapping[Buffer, Sequence[Index]]


class Spacing(IntEnum):
    """Which strides of an argument each call passes."""

    DENSE = 0
    #: All but that of the last axis, which is 1.
    ROWS = 1
    ANY = 2


def stride_sizes(param: Buffer, spacing: Spacing) -> list[Size]:
    count = spacing and len(param.shape) - (spacing is Spacing.ROWS)
    return [Size(f"{param.name}.stride{axis}", -MAX_SIZE) for axis in range(count)]


def stand_in(number: int) -> int:
    """The constant for a buffer's run-time stride with some number."""
    return PITCH ** (number + 1)  # type: ignore[no-any-return]


def near_part(number: int) -> int:
    """What a constant holds besides run-time strides."""
    return (number + PITCH // 2) % PITCH - PITCH // 2


def row_steps(rows: int) -> tuple[int, int]:
    """A constant of run-time strides as whole groups of rows, and the few that are left."""
    left = int(math.fmod(near_part(rows // PITCH), _GROUP)) * PITCH
    return rows - left, left


def true_address(address: Index, pitches: Sequence[Index]) -> Index:
    """An address with the run-time strides of its buffer in place of their constants."""
    total = Index()
    for pitch in (Index.of(1), *pitches) if pitches else ():
        parts = [(Index.of(atom), near_part(factor)) for atom, factor in address.terms]
        digit = Index.sum(parts, near_part(address.constant))
        rest = address - digit
        address = Index(tuple((atom, c // PITCH) for atom, c in rest.terms), rest.constant // PITCH)
        if digit != Index():
            is_first = not pitch.terms
            total += (
                digit
                if is_first
                else call("mul", index_value(digit), index_value(pitch)).as_index()
            )
    return total if pitches else address


def with_true_addresses(body: Sequence[Instruction], pitches: Pitches) -> tuple[Instruction, ...]:
    """Finished code with every address true, for people to read."""

    def element(load: Load) -> Load:
        return Load(load.buffer, (true_address(load.indices[0], pitches.get(load.buffer, ())),))

    def expr(value: Expr) -> Expr:
        return map_loads(value, element)

    def index(form: Index) -> Index:
        return map_index_loads(form, element)

    def changed(each: Instruction) -> Instruction:
        if isinstance(each, For):
            gates = tuple(x._replace(condition=expr(x.condition)) for x in each.gates)
            body = tuple(map(changed, each.body))
            return each._replace(
                start=index(each.start), stop=index(each.stop), body=body, gates=gates
            )
        if isinstance(each, If):
            return If(
                each.guards, tuple(map(changed, each.then)), tuple(map(changed, each.otherwise))
            )
        address = element(Load(each.buffer, (index(each.index),))).indices[0]
        if isinstance(each, Prefetch):
            return each._replace(index=address)
        return each._replace(index=address, value=expr(each.value), condition=expr(each.condition))

    return tuple(map(changed, body) if pitches else body)
