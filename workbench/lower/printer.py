"""Lowered code as text for people. It looks like Python, but nothing reads it back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from workbench.ir.expr import TRUE, Buffer, Load
from workbench.ir.expr_text import expr_text, guard_text, index_text, store_text
from workbench.ir.program import LoopKind
from workbench.ir.tree import identifier
from workbench.lower.addresses import with_true_addresses
from workbench.lower.nodes import For, Function, Gate, If, Instruction, Invocation, Prefetch, Store


def function_text(function: Function) -> str:
    rooms = {x.buffer: x.room // x.buffer.dtype.bytes for x in function.allocations if x.room}
    pitches = dict(function.pitches)

    def declared(buffer: Buffer) -> str:
        is_open = buffer in pitches or not buffer.size
        length = index_text(rooms[buffer]) if buffer in rooms else "..." if is_open else buffer.size
        return f"{buffer.name}: {buffer.dtype}[{length}]"

    params = ", ".join(map(declared, function.params))
    lines = [f"{declared(buffer)}  # {place}" for buffer, place, *_ in function.allocations]
    lines += instruction_lines(with_true_addresses(function.body, pitches))
    header = f"def {identifier(function.name)}({params}):\n"
    return header + "".join(f"    {line}\n" for line in lines or ["pass"])


def _indented(body: Sequence[Instruction]) -> list[str]:
    return [f"    {line}" for line in instruction_lines(body)] or ["    pass"]


def _test_text(asking: Store | Gate) -> str:
    rest = [] if asking.condition == TRUE else [expr_text(asking.condition)]
    return " and ".join([*map(guard_text, asking.guards), *rest])


def gate_lines(gates: Sequence[Gate]) -> list[str]:
    tests = [f"any({_test_text(x)})" if x.lane else _test_text(x) for x in gates]
    return [f"    if not ({' or '.join(tests)}): break"] if tests else []


def instruction_lines(body: Sequence[Instruction]) -> Iterator[str]:
    for each in body:
        if isinstance(each, For) and each.is_binding:
            yield f"{each.var.name} = {index_text(each.start)}"
            yield from instruction_lines(each.body)
        elif isinstance(each, For):
            name = "range" if each.kind is LoopKind.SERIAL else each.thread or each.kind.value
            bounds = f"{index_text(each.start)}, {index_text(each.stop)}"
            yield f"for {each.var.name} in {name}({bounds}):"
            yield from gate_lines(each.gates)
            yield from _indented(each.body)
        elif isinstance(each, If):
            yield f"if {' and '.join(map(guard_text, each.guards))}:"
            yield from _indented(each.then)
            if each.otherwise:
                yield "else:"
                yield from _indented(each.otherwise)
        elif isinstance(each, Prefetch):
            yield f"prefetch({expr_text(Load(each.buffer, (each.index,)))})"
        else:
            test = _test_text(each) and f"if {_test_text(each)}: "
            lanes = f"  # {each.lane.extent} lanes" if each.lane else ""
            yield f"{test}{_statement(each)}{lanes}"


def _statement(store: Store) -> str:
    if store.combiner:
        return f"atomic_{store.combiner}({expr_text(store.target)}, {expr_text(store.value)})"
    if isinstance(store.value, Invocation):
        return str(store.value)
    return store_text(store.target, store.value)
