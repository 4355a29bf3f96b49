"""Kernels from text."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from workbench.errors import ParseError
from workbench.frontend import declarations
from workbench.frontend.expressions import ExpressionParser
from workbench.frontend.source import Source
from workbench.frontend.statements import read_function
from workbench.ir.expr import Const
from workbench.ir.program import Kernel, Module


def parse(text: str | bytes, sizes: Mapping[str, int] | None = None, filename: str = "") -> Module:
    """Read kernels from source text, which is never executed.

    The text holds functions, with or without imports and decorators, and may set constants
    before them. Where some functions are decorated with `kernel`, only those are read, and other
    code is passed over, so a script that also runs its kernels can be read. `sizes` gives values
    to the names that the text declares with `wb.sizes`.
    """
    source = Source(text, filename)
    scope: dict[str, Any] = dict(sizes or {})
    parser = ExpressionParser(source, scope)
    functions = [node for node in source.body if isinstance(node, ast.FunctionDef)]
    decorated = [node for node in functions if _is_decorated(parser, node)]
    kernels: dict[str, Kernel] = {}
    for node in source.body:
        if isinstance(node, ast.FunctionDef) and node in (decorated or functions):
            kernel = read_function(source, node, scope)
            if kernel.name in kernels:
                raise source.error(node, f"two kernels are called {kernel.name}")
            kernels[kernel.name] = kernel
        elif isinstance(node, ast.Assign):
            _constants(parser, node, scope, sizes or {})
        elif isinstance(node, ast.Import | ast.ImportFrom):
            continue
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            if not decorated:
                raise source.error(
                    node, "expected a kernel, as in `def copy(A: f32[8], B: f32[8]):`"
                )
            _forget(node, scope)
    if not kernels:
        raise ParseError("the text holds no kernel; one starts with `def`", filename=filename)
    return Module(kernels)


def _is_decorated(parser: ExpressionParser, node: ast.FunctionDef) -> bool:
    named = (each.func if isinstance(each, ast.Call) else each for each in node.decorator_list)
    return any(parser.library_name(each) == "kernel" for each in named)


def _forget(node: ast.AST, scope: dict[str, Any]) -> None:
    """Code that is passed over may change a constant, whose value is then unknown."""
    if not isinstance(node, ast.FunctionDef | ast.ClassDef):
        for each in ast.walk(node):
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                scope.pop(each.id, None)


def _constants(
    parser: ExpressionParser, node: ast.Assign, scope: dict[str, Any], sizes: Mapping[str, int]
) -> None:
    value: Any
    if isinstance(node.value, ast.Call) and parser.library_name(node.value.func) == "sizes":
        names = [
            n
            for a in node.value.args
            for n in declarations.string(parser, a).replace(",", " ").split()
        ]
        if missing := [name for name in names if name not in sizes]:
            example = ", ".join(f'"{name}": 64' for name in missing)
            raise parser.error(node, f"these sizes need values; pass sizes={{{example}}}")
        value = tuple(sizes[name] for name in names)
        value = value[0] if len(value) == 1 and isinstance(node.targets[0], ast.Name) else value
    else:
        value = _static_value(parser, node.value)
    _forget(node, scope)
    for target in node.targets if value is not None else ():
        if isinstance(target, ast.Name):
            scope[target.id] = value
        elif isinstance(target, ast.Tuple) and isinstance(value, tuple):
            pairs = zip(target.elts, value, strict=False)
            scope |= {name.id: item for name, item in pairs if isinstance(name, ast.Name)}


def _static_value(parser: ExpressionParser, node: ast.expr) -> Any:
    """A number, a type or a tuple of them. None for what only running the text would tell."""
    if isinstance(node, ast.Tuple | ast.List):
        items = tuple(_static_value(parser, each) for each in node.elts)
        return None if None in items else items
    try:
        if dtype := parser.dtype(node):
            return dtype
        expr, weak = parser.value(node)
    except ParseError:
        return None
    if not isinstance(expr, Const):
        return None
    return expr.dtype(expr.value).item() if weak else expr.dtype(expr.value)
