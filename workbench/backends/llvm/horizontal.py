"""An unrolled reduction over neighbouring elements, as one load and a tree of shuffles."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.backends.llvm import arithmetic
from workbench.backends.llvm.values import ValueEmitter
from workbench.ir.dtypes import boolean
from workbench.ir.expr import TRUE, Call, Load
from workbench.ir.operators import COMBINERS
from workbench.lower.nodes import Instruction, Store

WIDTHS = (16, 8, 4)


def _update(store: Instruction) -> tuple[Load, str, Load] | None:
    """The target, combiner and element of `target = combiner(target, element)`."""
    if not isinstance(store, Store) or store.lane or store.guards or store.condition != TRUE:
        return None
    value = store.value
    if not isinstance(value, Call) or value.op not in COMBINERS or value.dtype is boolean:
        return None
    own, element = value.args
    if own != store.target or not isinstance(element, Load) or element.buffer == store.buffer:
        return None
    is_plain = store.index.is_affine and element.indices[0].is_affine
    is_in_memory = "register" not in (store.buffer.scope, element.buffer.scope)
    return (store.target, value.op, element) if is_plain and is_in_memory else None


def emit_horizontal(values: ValueEmitter, body: Sequence[Instruction], start: int) -> int:
    """Emit such a reduction if one begins at `start`. Gives the number of stores that it covers."""
    if (first := _update(body[start])) is None:
        return 0
    target, op, element = first
    (index,) = element.indices
    count = 1
    for store in body[start + 1 : start + WIDTHS[0]]:
        if _update(store) != (target, op, Load(element.buffer, (index + count,))):
            break
        count += 1
    width = next((each for each in WIDTHS if each <= count), 0)
    if width:
        code = values.code
        total = values.read_run(element.buffer, index, width)
        while total.width > 2:
            half = total.width // 2
            halves = [code.shuffle(total, total, range(n, n + half)) for n in (0, half)]
            total = arithmetic.apply(code, op, halves)
        total = arithmetic.apply(code, op, [code.lane(total, 0), code.lane(total, 1)])
        total = arithmetic.apply(code, op, [values.load(target), total])
        pointer = values.address(target.buffer, target.indices[0])
        code.do(f"store {total}, ptr {pointer}, align {total.dtype.bytes}")
        values.loaded.pop(target.buffer, None)
    return width
