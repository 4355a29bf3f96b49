"""Kernels from text."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any, cast

from workbench.errors import ArgumentError, ParseError
from workbench.frontend import declarations, tvmscript
from workbench.frontend.captures import imports, is_sequence
from workbench.frontend.expressions import BINARY, ExpressionParser
from workbench.frontend.sizes import SIGNS, Size, open_names
from workbench.frontend.source import Source
from workbench.frontend.templates import OpenModule, Template, define
from workbench.ir.expr import Const
from workbench.ir.program import Kernel, Module

#: The most items in a constant tuple. Each line that spreads one into another can double it.
MAX_ITEMS = 4096


def parse(text: str | bytes, sizes: Mapping[str, int] | None = None, filename: str = "") -> Module:
    """Read kernels from source text or TVMScript, which is never executed.

    The text holds functions, with or without imports and decorators, and may set constants
    before them. Where some functions are decorated as kernels, only those are read, and other
    code is passed over, so a script that also runs its kernels can be read. `sizes` gives values
    to the names that the text declares with `wb.sizes`; where it does not, call `specialize` on
    the result, or on one of its kernels.
    """
    source = Source(text, filename)
    if not isinstance(sizes, Mapping | None):
        raise ArgumentError('sizes is a dictionary, as in sizes={"N": 64}.')
    scope: dict[str, Any] = dict(sizes or {})
    parser = ExpressionParser(source, scope)
    for node in source.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            scope |= imports(node)
    body = [each for node in source.body for each in tvmscript.members(source, node)]
    marked = {x for x in body if isinstance(x, ast.FunctionDef) and _is_marked(parser, x)}
    kernels: dict[str, Kernel | Template] = {}
    for node in body:
        if isinstance(node, ast.FunctionDef) and (node in marked or not marked):
            read = tvmscript.read_prim_func if tvmscript.is_prim_func(node) else define
            kernel = read(source, node, scope)
            if kernel.name in kernels:
                raise source.error(node, f"two kernels are called {kernel.name}; rename one")
            kernels[kernel.name] = kernel
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            _constants(parser, node, scope, sizes or {})
        elif isinstance(node, ast.Import | ast.ImportFrom):
            continue
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            if not marked:
                raise source.error(
                    node, "expected a kernel, as in `def copy(A: f32[8], B: f32[8]):`"
                )
            _forget(node, scope)
    if not kernels:
        raise ParseError("the text holds no kernel; one starts with `def`", filename=filename)
    fixed = {name: kernel for name, kernel in kernels.items() if isinstance(kernel, Kernel)}
    return Module(fixed) if len(fixed) == len(kernels) else cast(Module, OpenModule(kernels))


def _is_marked(parser: ExpressionParser, node: ast.FunctionDef) -> bool:
    named = (each.func if isinstance(each, ast.Call) else each for each in node.decorator_list)
    return any(parser.library_name(each) == "kernel" for each in named) or (
        bool(node.decorator_list) and tvmscript.is_prim_func(node)
    )


def _forget(node: ast.AST, scope: dict[str, Any]) -> None:
    """Code that is passed over may change a constant, whose value is then unknown."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return
    for each in ast.walk(node):
        if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store):
            scope.pop(getattr(each.value, "id", ""), None)
        elif isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            scope.pop(each.id, None)


def _constants(
    parser: ExpressionParser,
    node: ast.Assign | ast.AnnAssign,
    scope: dict[str, Any],
    sizes: Mapping[str, int],
) -> None:
    if node.value is None:
        return
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    value: Any
    if isinstance(node.value, ast.Call) and parser.library_name(node.value.func) == "sizes":
        words = " ".join(declarations.string(parser, each) for each in node.value.args)
        names = words.replace(",", " ").split()
        if not names or not all(name.isidentifier() for name in names):
            raise parser.error(node.value, 'sizes takes names in one string, as in "M N"')
        value = tuple(sizes.get(name, Size(name)) for name in names)
        value = value[0] if len(value) == 1 and isinstance(targets[0], ast.Name) else value
    else:
        try:
            value = _static_value(parser, node.value)
        except (ArgumentError, RecursionError):
            raise parser.error(node, "this constant is too long; give it a plain value") from None
    _forget(node, scope)
    for target in targets if value is not None else ():
        if isinstance(target, ast.Name):
            scope[target.id] = value
        elif isinstance(target, ast.Tuple) and is_sequence(value):
            if len(target.elts) != len(value) or ast.Starred in map(type, target.elts):
                raise parser.error(target, f"give one plain name to each of {len(value)} values")
            pairs = zip(target.elts, value, strict=True)
            scope |= {name.id: item for name, item in pairs if isinstance(name, ast.Name)}


def _count(value: Any) -> int:
    return 1 + sum(map(_count, value)) if isinstance(value, tuple) else 1


def _static_value(parser: ExpressionParser, node: ast.expr) -> Any:
    """A number, a size, a type or a tuple of them. None for what only running it would tell."""
    if isinstance(node, ast.Tuple | ast.List):
        items = tuple(_static_value(parser, each) for each in node.elts)
        return None if any(x is None for x in items) or _count(items) > MAX_ITEMS else items
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    if isinstance(node, ast.Name) and node.id in parser.captured:
        return parser.captured[node.id]
    if isinstance(node, ast.BinOp) and _has_open_size(parser, node):
        op = {**BINARY, ast.Div: "truediv"}.get(type(node.op), "")
        parts = _static_value(parser, node.left), _static_value(parser, node.right)
        is_known = op in SIGNS and all(isinstance(each, int | float | Size) for each in parts)
        return Size(op, parts) if is_known else None
    try:
        if dtype := parser.dtype(node):
            return dtype
        expr, weak = parser.value(node)
    except ParseError:
        return None
    if not isinstance(expr, Const):
        return None
    return expr.dtype(expr.value).item() if weak else expr.dtype(expr.value)


def _has_open_size(parser: ExpressionParser, node: ast.expr) -> bool:
    names = (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    return any(open_names(parser.captured.get(name)) for name in names)
