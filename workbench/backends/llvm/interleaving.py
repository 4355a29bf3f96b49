"""Strided vector stores that fill each other's gaps, as one shuffle and one dense store."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.backends.llvm.values import ValueEmitter
from workbench.ir.dtypes import boolean
from workbench.ir.expr import TRUE
from workbench.ir.index import Index
from workbench.lower.nodes import Instruction, Store

STRIDES = (2, 3, 4)


def _group(body: Sequence[Instruction], start: int) -> list[Store]:
    """The stores from `start` on that write neighbours, as many as their lanes are apart."""
    first = body[start]
    if not isinstance(first, Store) or first.lane is None or not first.index.is_affine:
        return []
    stride = first.index.stride(first.lane)
    if stride not in STRIDES or first.buffer.dtype is boolean:
        return []
    group = [
        each
        for n, each in enumerate(body[start : start + stride])
        if isinstance(each, Store)
        and (each.buffer, each.lane, each.index) == (first.buffer, first.lane, first.index + n)
        and (each.guards, each.condition) == ((), TRUE)
        and all(load.buffer != first.buffer for load in each.loads)
    ]
    return group if len(group) == stride else []


def emit_interleaved(values: ValueEmitter, body: Sequence[Instruction], start: int) -> int:
    """Emit such a group if one begins at `start`. Gives the number of stores that it covers."""
    if not (group := _group(body, start)):
        return 0
    code, first, count = values.code, group[0], len(group)
    values.lane = lane = first.lane
    assert lane is not None
    width = values.width
    rows = [code.splat(values.expr(each.value), width) for each in group]
    whole = code.interleaved(rows, lane.extent)
    pointer = values.address(first.buffer, first.index - Index.of(lane) * count)
    code.do(f"store {whole}, ptr {pointer}, align {whole.dtype.bytes}")
    values.lane = None
    values.loaded.pop(first.buffer, None)
    return count
