"""Reading a trace from Python text, without executing it."""

from __future__ import annotations

import ast
import re
from typing import Any

from workbench.errors import ParseError
from workbench.frontend.source import Source
from workbench.schedule.errors import ScheduleError
from workbench.schedule.index_map import IndexMap
from workbench.schedule.primitive import PRIMITIVES
from workbench.schedule.schedule import bind_arguments
from workbench.schedule.trace import Instruction, Ref, Trace


def read_trace(text: str | bytes) -> Trace:
    source = Source(text)
    reader = _Reader(source)
    body = [each for each in source.body if not isinstance(each, ast.Import | ast.ImportFrom)]
    if len(body) == 1 and isinstance(body[0], ast.FunctionDef):
        body = body[0].body
    for statement in body:
        try:
            reader.statement(_WithoutTypes().visit(statement))
        except RecursionError:
            raise source.error(statement, "this nests too deeply; write one step a line") from None
    return Trace(tuple(reader.instructions))


def _respelled(name: str, named: dict[str, Any]) -> dict[str, Any]:
    """TVM prints some first arguments as `block=` or `loop=`, whatever its methods call them."""
    parameters = list(PRIMITIVES[name].signature.parameters) if name in PRIMITIVES else []
    first = next(iter(named), "")
    if parameters and first in ("block", "loop") and not {first, parameters[0]} <= {*named}:
        if first not in parameters:
            return {parameters[0] if key == first else key: value for key, value in named.items()}
    return named


def _is_constructor(function: ast.expr) -> bool:
    return "Schedule" in (getattr(function, "attr", ""), getattr(function, "id", ""))


class _WithoutTypes(ast.NodeTransformer):
    """Removes what TVM wraps around the numbers and index maps that it prints."""

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        self.generic_visit(node)
        match node.arg, node.value:
            case "pad_value", ast.Lambda(body=ast.Tuple(elts=[value])) | ast.Lambda(body=value):
                node.value = value
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match getattr(node.func, "attr", ""), node.args:
            case "index_map" | "from_func", [ast.Lambda() as function, *_]:
                return function
            case ("Cast" | "IntImm" | "FloatImm", [ast.Constant(value=str()), value]):
                return value
            case name, [ast.Constant(value="inf" | "-inf" | "nan" as text)] if "float" in name:
                return ast.copy_location(ast.Constant(float(text)), node)
            case name, [value] if re.fullmatch(r"(u?int|float)\d+|bool", name):
                return value
        return node


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.instructions: list[Instruction] = []
        self.names: dict[str, Any] = {}
        self.count = 0

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
                return
            case ast.Assign(value=ast.Call(func=function)) if _is_constructor(function):
                return  # The schedule is the one that the trace is applied to.
            case ast.Assign(targets=[ast.Name(id=name)]) if not isinstance(node.value, ast.Call):
                self.names[name] = self.value(node.value)
            case ast.Expr(value=ast.Call() as call):
                self.call(call, [], False)
            case ast.Assign(targets=[target], value=ast.Call() as call):
                is_list = isinstance(target, ast.Tuple | ast.List)
                targets = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
                names = [each.id for each in targets if isinstance(each, ast.Name)]
                if len(names) < len(targets):
                    raise self.source.error(target, "give each result a name, as in `i, j, _ =`")
                self.call(call, names, is_list)
            case _:
                raise self.source.error(node, 'expected a step, as in `sch.split("i", [None, 8])`')

    def call(self, node: ast.Call, outputs: list[str], returns_list: bool) -> None:
        if not (isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Name)):
            raise self.source.error(node, "a trace holds only calls of a schedule's methods")
        name = node.func.attr
        if name in ("get_loops", "split") and outputs and not returns_list:
            raise self.source.error(node, f"name each loop, as in `i, j = sch.{name}(...)`")
        if any(each.arg is None for each in node.keywords):
            raise self.source.error(node, "write the arguments out, as in `factors=[None, 8]`")
        positional = [self.value(each) for each in node.args]
        named = {str(each.arg): self.value(each.value) for each in node.keywords}
        try:
            arguments = bind_arguments(name, positional, _respelled(name, named))
        except ScheduleError as error:
            close = f"; did you mean {error.alternatives[0]}?" if error.alternatives else ""
            raise self.source.error(node, error.reason + close) from None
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
                items = [self.value(each) for each in node.elts]
                pairs = zip(node.elts, items, strict=True)
                if any(isinstance(x, ast.Name) and isinstance(item, list) for x, item in pairs):
                    raise self.source.error(node, "write the inner list out in place")
                return items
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
                except ParseError as error:
                    raise self.source.error(node, f"in this index map, {error.reason}") from None
        raise self.source.error(
            node, "an argument must be a constant, a list, or an earlier result"
        )
