"""Buffer types, keyword options and loop ranges: the parts of a kernel that are not values."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.builder.nests import MAX_ELEMENTS, size_problem
from workbench.frontend.captures import Unusable
from workbench.frontend.expressions import ExpressionParser
from workbench.frontend.libraries import PYTHON_TYPES
from workbench.ir.dtypes import DType, boolean
from workbench.ir.expr import TRUE, Buffer, Call, Const, Expr, call, index_value, loads
from workbench.ir.index import LONG, Index, Opaque, Var, counting
from workbench.ir.program import Annotations
from workbench.ir.sizes import size_atoms


def buffer_type(parser: ExpressionParser, name: str, annotation: ast.expr) -> Buffer:
    """The buffer that an annotation such as `f32[4, 8]` declares."""
    for part in ast.walk(annotation):
        if isinstance(part, ast.Constant) and isinstance(part.value, Unusable):
            raise parser.unusable(part, part.value)
    if not isinstance(annotation, ast.Subscript) or not (dtype := parser.dtype(annotation.value)):
        raise parser.error(
            annotation,
            f"{name} needs a type and shape, as in `{name}: f32[64, 64]`, or `f32` for one "
            "number. The types are f16 bf16 f32 f64 i8 u8 i16 u16 i32 u32 i64 u64 boolean",
        )
    inside = annotation.slice
    axes = inside.elts if isinstance(inside, ast.Tuple) else [inside]
    if any(isinstance(axis, ast.Slice) or getattr(axis, "value", 0) is ... for axis in axes):
        raise parser.error(
            inside,
            f"each axis of {name} needs a size. To take it from the arrays of a call, write "
            f'`N = wb.sizes("N")` above the kernel, and then `{name}: {dtype}[N]`',
        )
    return shaped(parser, Buffer(name, (), dtype), inside, parser.indices(axes))


def shaped(
    parser: ExpressionParser, buffer: Buffer, inside: ast.expr, lengths: list[Index]
) -> Buffer:
    if any(x.variables or x.high < 0 or loads(index_value(x)) for x in lengths):
        reason = (
            f"the sizes of {buffer.name} must be constants that are not negative, or open sizes"
        )
        raise parser.error(inside, reason)
    # Only a part of such a temporary is ever kept.
    is_endless = any(getattr(each, "attr", "") == "ENDLESS" for each in ast.walk(inside))
    fixed = tuple(1 if x.terms or (is_endless and x.high >= LONG) else x.high for x in lengths)
    if problem := size_problem(buffer.name, fixed):
        raise parser.error(inside, problem)
    return buffer.resized(lengths)


def scalar_type(parser: ExpressionParser, annotation: ast.expr) -> tuple[DType, bool] | None:
    """The type that an annotation such as `f32` or `int` gives a number, and whether it adapts."""
    if isinstance(annotation, ast.Subscript):
        return None
    if dtype := PYTHON_TYPES.get(parser.library_name(annotation) or ""):
        if parser.callee(annotation).library == "builtins":
            return dtype, True
    return (dtype, False) if (dtype := parser.dtype(annotation)) else None


def keywords(
    parser: ExpressionParser, node: ast.Call, allowed: Collection[str]
) -> dict[str, ast.expr]:
    for keyword in node.keywords:
        if keyword.arg not in allowed:
            raise parser.error(
                keyword, f"unknown option; this takes {', '.join(allowed) or 'none'}"
            )
    return {str(keyword.arg): keyword.value for keyword in node.keywords}


def literal(parser: ExpressionParser, node: ast.expr) -> Any:
    """A string, a number, or a list of them as a tuple."""
    if isinstance(node, ast.List | ast.Tuple):
        return tuple(literal(parser, each) for each in node.elts)
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bool):
        return node.value
    expr = parser.value(node).expr
    if not isinstance(expr, Const):
        raise parser.error(node, "a number, a string or a list of them is needed here")
    return bool(expr.value) if expr.dtype is boolean else expr.value


def string(parser: ExpressionParser, node: ast.expr) -> str:
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value):
        raise parser.error(node, "a string in quotes is needed here")
    return node.value


def notes(parser: ExpressionParser, node: ast.expr | None) -> Annotations:
    if node is None:
        return ()
    if not isinstance(node, ast.Dict) or None in node.keys:
        raise parser.error(node, 'annotations are a dictionary, as in {"key": 1}')
    pairs = zip(node.keys, node.values, strict=True)
    found = {string(parser, key): literal(parser, value) for key, value in pairs if key}
    return tuple(sorted(found.items(), key=lambda pair: pair[0]))


def storage_options(parser: ExpressionParser, buffer: Buffer, node: ast.expr) -> Buffer:
    """A temporary with the options of `= alloc(scope=..., align=...)`."""
    if not (isinstance(node, ast.Call) and parser.word(node.func) == "alloc") or node.args:
        raise parser.error(node, f"a temporary takes no value; fill {buffer.name} in a loop")
    options = keywords(parser, node, ("scope", "align"))
    scope = string(parser, options["scope"]) if "scope" in options else "global"
    aligns = literal(parser, options["align"]) if "align" in options else ()
    if not isinstance(aligns, tuple) or not all(
        isinstance(each, tuple)
        and [type(part) for part in each] == [int] * 3
        and 0 <= each[0] < len(buffer.shape)
        and 0 <= each[2] < each[1] <= 1 << 20
        for each in aligns
    ):
        raise parser.error(node, "align is a list of [axis, factor, offset], with offset < factor")
    return replace(buffer, scope=scope, alignments=aligns)


class Range(NamedTuple):
    """A Python range as a loop with constant bounds."""

    variable: Var
    #: What the name in the source stands for: the variable, unless the range has a step.
    value: Index
    guards: list[Index]
    #: Where data or a product of sizes gives the count: the test that ends the loop.
    test: Expr = TRUE


def _limits(bound: Index, op: str) -> list[Index]:
    """The operands of a bound that is a `min` or a `max`."""
    if len(bound.terms) == 1 and bound.terms[0][1] == 1:
        atom = bound.terms[0][0]
        if isinstance(atom, Opaque) and isinstance(atom.expr, Call) and atom.expr.op == op:
            return [x + bound.constant for a in atom.expr.args for x in _limits(a.as_index(), op)]
    return [bound]


def below(value: Index, stop: Index) -> list[Index]:
    return [each - 1 - value for each in _limits(stop, "min")]


def loop_range(
    parser: ExpressionParser, node: ast.expr, name: str, arguments: list[Index], backwards: bool
) -> Range:
    if not 1 <= len(arguments) <= 3:
        raise parser.error(node, "a range takes one to three arguments")
    start, stop, stride = ([Index(), *arguments] if len(arguments) == 1 else arguments)[:2] + [
        arguments[2] if len(arguments) == 3 else Index.of(1)
    ]
    step = stride.constant
    if stride.terms or step == 0:
        raise parser.error(node, "the step of a range must be a constant other than 0")
    count = -((start - stop) // step)
    is_plain = step == 1 and not backwards
    parts = [*_limits(start, "max"), *_limits(stop, "min")] if is_plain else [count]
    is_irregular = count.high >= LONG and not all(x.is_affine for x in parts)
    if any(loads(index_value(x)) for x in arguments) or (is_irregular and any(size_atoms(count))):
        variable = counting(name, count)
        turn = Index.of(variable)
        value = start + (count - 1 - turn if backwards else turn) * step
        return Range(variable, value, [], call("lt", index_value(turn), index_value(count)))
    # A start that a scalar argument can make very negative is counted from, as one in data is.
    if is_plain and (start.low > -LONG or not any(size_atoms(start))):
        variable = Var(name, max(stop.high - start.low, 0), start.low)
        value = Index.of(variable)
        guards = [*(value - each for each in _limits(start, "max")), *below(value, stop)]
    else:
        variable = Var(name, max(count.high, 0))
        turn = Index.of(variable)
        value = start + (count - 1 - turn if backwards else turn) * step
        guards = [count - 1 - turn]
    if max(abs(variable.low), abs(variable.high), abs(value.low), abs(value.high)) > MAX_ELEMENTS:
        raise parser.error(node, "this loop is too long: the limit is 2**56")
    return Range(variable, value, guards)
