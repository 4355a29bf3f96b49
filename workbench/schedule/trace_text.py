"""Reading a trace from Python text, without executing it."""

from __future__ import annotations

import ast
from typing import Any

from workbench.frontend.source import Source
from workbench.schedule.arguments import WrongTypeError
from workbench.schedule.errors import ScheduleError
from workbench.schedule.index_map import IndexMap
from workbench.schedule.primitive import PRIMITIVES
from workbench.schedule.schedule import bind_arguments
from workbench.schedule.trace import Instruction, Ref, Trace


def read_trace(text: str | bytes) -> Trace:
    source = Source(text)
    reader = _Reader(source)
    body = source.body
    if len(body) == 1 and isinstance(body[0], ast.FunctionDef):
        body = body[0].body
    for statement in body:
        reader.statement(statement)
    return Trace(tuple(reader.instructions))


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.instructions: list[Instruction] = []
        self.names: dict[str, Ref] = {}
        self.count = 0

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
                return
            case ast.Expr(value=ast.Call() as call):
                self.call(call, [], False)
            case ast.Assign(targets=[target], value=ast.Call() as call):
                is_list = isinstance(target, ast.Tuple | ast.List)
                targets = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
                names = [each.id for each in targets if isinstance(each, ast.Name)]
                if len(names) < len(targets):
                    raise self.source.error(target, "give each result a plain name")
                self.call(call, names, is_list)
            case _:
                raise self.source.error(node, 'expected a step, as in `sch.split("i", [None, 8])`')

    def call(self, node: ast.Call, outputs: list[str], returns_list: bool) -> None:
        if not (isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Name)):
            raise self.source.error(node, "a trace holds only calls of a schedule's methods")
        name = node.func.attr
        positional = [self.value(each) for each in node.args]
        named = {str(each.arg): self.value(each.value) for each in node.keywords}
        try:
            arguments = bind_arguments(name, positional, named)
        except (ScheduleError, WrongTypeError) as error:
            raise self.source.error(node, getattr(error, "reason", str(error))) from None
        decision = arguments.pop("decision", None)
        name = PRIMITIVES[name].name if name in PRIMITIVES else name
        self.instructions.append(
            Instruction(name, arguments, tuple(outputs), returns_list, decision)
        )
        for output in outputs:
            self.names[output] = Ref(self.count)
            self.count += 1

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=None | str() | int() | float()):
                return node.value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return -number
            case ast.List() | ast.Tuple():
                return [self.value(each) for each in node.elts]
            case ast.Name():
                if node.id not in self.names:
                    raise self.source.error(node, f"{node.id} is no result of an earlier step")
                return self.names[node.id]
            case ast.Call(
                func=ast.Name(id="float"), args=[ast.Constant(value="inf" | "-inf" | "nan" as text)]
            ):
                return float(text)
            case ast.Call(func=ast.Attribute(attr="get_block" | "get_sblock")):
                self.call(node, ["block"], False)
                return Ref(self.count - 1)
            case ast.Lambda():
                try:
                    return str(IndexMap.from_text(ast.unparse(node)))
                except ScheduleError as error:
                    raise self.source.error(node, error.reason) from None
        raise self.source.error(
            node, "an argument must be a constant, a list, or an earlier result"
        )
