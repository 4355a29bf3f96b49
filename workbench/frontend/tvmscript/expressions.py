"""TVMScript's expressions. They are typed as in C, not as in numpy."""

from __future__ import annotations

import ast
import math
from functools import reduce

from workbench.frontend import libraries
from workbench.frontend.libraries import Imported
from workbench.frontend.statements import FunctionParser
from workbench.ir import scalars
from workbench.ir.dtypes import ALL, DType, boolean, f32, i32, i64
from workbench.ir.expr import Const, IndexValue, call, cast, const, loads, value_range
from workbench.ir.operators import MATH
from workbench.ir.scalars import Scalar, TypingError

TYPES = {dtype.numpy_name: dtype for dtype in ALL}
OPERATORS = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Min", "Max", "FloorDiv")},
    **{name: name.lower() for name in ("LT", "LE", "EQ", "NE", "GT", "GE")},
    **dict.fromkeys(("Div", "div"), "div"),
    **dict.fromkeys(("floordiv", "indexdiv"), "floordiv"),
    **dict.fromkeys(("FloorMod", "floormod", "indexmod"), "mod"),
    **dict.fromkeys(("Mod", "truncmod", "fmod"), "truncmod"),
    **dict.fromkeys(("pow", "power"), "pow"),
    **{name: name for name in ("truncdiv", "ceildiv", "atan2")},
    **{f"bitwise_{name}": f"bit{name}" for name in ("and", "or", "xor")},
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "shift_left": "shl",
    "shift_right": "shr",
}
LOGIC = {"And": "and", "all": "and", "Or": "or", "any": "or"}
SPELLINGS = {"fabs": "abs", "nearbyint": "rint", "round": "rint"}


def dotted(node: ast.expr) -> list[str]:
    """The words of a name such as `T.axis.remap`. Empty for anything else."""
    if isinstance(node, ast.Attribute):
        return [*words, node.attr] if (words := dotted(node.value)) else []
    return [node.id] if isinstance(node, ast.Name) else []


def _is_index(value: Scalar) -> bool:
    return value.dtype in (i32, i64) and (value.weak or isinstance(value.expr, Const | IndexValue))


def _is_literal(value: Scalar) -> bool:
    return value.weak and isinstance(value.expr, Const)


def _matched(first: Scalar, second: Scalar) -> tuple[Scalar, Scalar]:
    """Two operands in one type: a float wins over an integer, and a literal adapts."""
    if _is_literal(first) and _is_literal(second):
        return first, second
    if _is_index(first) and _is_index(second):
        weak = all(each.weak or each.dtype is i32 for each in (first, second))
        return Scalar(cast(first.expr, i64), weak), Scalar(cast(second.expr, i64), weak)
    # Loop variables are 32 bits wide, and so is a float literal beside an integer.
    own = [(f32 if x.dtype.is_float else i32) if x.weak else x.dtype for x in (first, second)]
    dtype = max(own, key=lambda each: (each.is_float, each is not boolean, each.bits, each.kind))
    for literal, other in ((first, second), (second, first)):
        if _is_literal(literal) and not other.weak and other.dtype is not boolean:
            if other.dtype.is_float or not literal.dtype.is_float:
                dtype = other.dtype
    if first.dtype is second.dtype is boolean:
        return first, second
    return Scalar(scalars.convert(first, dtype)), Scalar(scalars.convert(second, dtype))


def _truncated(op: str, first: Scalar, second: Scalar) -> Scalar:
    """Division that rounds toward zero, or its remainder."""
    if first.dtype.is_float:
        if op == "truncdiv":
            return scalars.unary("trunc", scalars.binary("div", first, second))
        rest = scalars.binary("mod", scalars.unary("abs", first), scalars.unary("abs", second))
        negative = scalars.binary("lt", first, scalars.number(0))
        return scalars.choose(negative.expr, scalars.unary("neg", rest), rest)
    floored = scalars.binary("floordiv" if op == "truncdiv" else "mod", first, second)
    if value_range(first.expr)[0] >= 0 and value_range(second.expr)[0] >= 0:
        return floored
    zero = scalars.number(0)
    inexact = scalars.binary("ne", scalars.binary("mod", first, second), zero)
    signs = (scalars.binary("lt", each, zero) for each in (first, second))
    differs = call("and", inexact.expr, scalars.binary("ne", *signs).expr)
    if op == "truncdiv":
        return scalars.choose(differs, scalars.binary("add", floored, scalars.number(1)), floored)
    return scalars.choose(differs, scalars.binary("sub", floored, second), floored)


class ScalarParser(FunctionParser):
    #: The names under which the text has TVM's `T`.
    prefixes: frozenset[str] = frozenset(("T", "Tx", "tir", "tirx"))

    def library_name(self, node: ast.expr) -> str | None:
        """`axis.remap` for `T.axis.remap`, and `name` for a bare name."""
        words = dotted(node)
        if words[:2] == ["tvm", "script"]:
            words = words[2:]
        if len(words) > 1 and words[0] in self.prefixes:
            return ".".join(words[1:])
        return super().library_name(node)

    def called(self, node: ast.AST | None) -> str:
        """The name of the function that a node calls, or ""."""
        return (self.library_name(node.func) or "") if isinstance(node, ast.Call) else ""

    def bind(self, node: ast.Call, *names: str, required: int = 1) -> dict[str, ast.expr]:
        """The arguments of a call by name, without those that are None."""
        given = dict(zip(names, node.args, strict=False))
        given |= {str(each.arg): each.value for each in node.keywords}
        if len(given) != len(node.args) + len(node.keywords) or not {*given} <= {*names}:
            raise self.error(node, f"{ast.unparse(node.func)} takes only {', '.join(names)}")
        given = {k: v for k, v in given.items() if getattr(v, "value", v) is not None}
        if missing := [name for name in names[:required] if name not in given]:
            raise self.error(node, f"{ast.unparse(node.func)} needs its argument {missing[0]}")
        return given

    def element_type(self, node: ast.expr) -> DType:
        name = node.value if isinstance(node, ast.Constant) else self.outside(node)
        name = name if isinstance(name, str) else self.library_name(node)
        if name not in TYPES:
            raise self.error(
                node, f"the type {ast.unparse(node)} is not supported; there are {', '.join(TYPES)}"
            )
        return TYPES[name]

    def binary(self, op: str, first: Scalar, second: Scalar) -> Scalar:
        if op == "pow" and _is_literal(second):
            return scalars.binary(op, first, second)
        if op in ("gt", "ge"):
            op, first, second = f"l{op[1]}", second, first
        is_python = _is_literal(first) and _is_literal(second)
        first, second = _matched(first, second)
        if op == "div" and not first.dtype.is_float and not is_python:
            op = "truncdiv"
        if op in ("truncdiv", "truncmod"):
            return _truncated(op, first, second)
        if op == "ne" and first.dtype.is_float and not is_python:
            # In TVM, NaN is neither equal nor unequal to anything.
            sides = (scalars.binary("lt", *pair) for pair in ((first, second), (second, first)))
            return scalars.binary("bitor", *sides)
        if op == "ceildiv":
            rounded_up = scalars.binary(
                "sub", scalars.binary("add", first, second), scalars.number(1)
            )
            return scalars.binary("floordiv", rounded_up, second)
        return scalars.binary(op, first, second)

    def inverted(self, value: Scalar) -> Scalar:
        return scalars.unary("invert", value)

    def converted(self, value: Scalar, dtype: DType) -> Scalar:
        if dtype is i32 and value.dtype is i64 and not loads(value.expr):
            # An index that fits stays one, so that analyses still see through it.
            if not isinstance(value.expr, Const) and scalars.fits(Scalar(value.expr, True), i32):
                return Scalar(value.expr, True)
        return Scalar(cast(value.expr, dtype))

    def chosen(self, condition: ast.expr, then: ast.expr, otherwise: ast.expr) -> Scalar:
        arms = _matched(self.value(then), self.value(otherwise))
        return scalars.choose(self.condition(condition), *arms)

    def read_call(self, node: ast.Call) -> Scalar:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "astype":
            dtype = self.element_type(self.bind(node, "dtype")["dtype"])
            return self.converted(self.value(node.func.value), dtype)
        name = self.called(node)
        if name in ("Cast", "cast"):
            order = ("dtype", "value") if name == "Cast" else ("value", "dtype")
            given = self.bind(node, *order, required=2)
            return self.converted(self.value(given["value"]), self.element_type(given["dtype"]))
        if name in ("min_value", "max_value", "infinity"):
            return _limit(name, self.element_type(self.bind(node, "dtype")["dtype"]))
        # Older text gives each call the type of its result, which follows from the operands.
        if any(each.arg != "dtype" for each in node.keywords):
            raise self.error(node, f"pass the arguments of {name or 'this call'} by position")
        return self.applied(node, SPELLINGS.get(name, name))

    def applied(self, node: ast.Call, name: str) -> Scalar:
        first = node.args[0] if len(node.args) == 1 else None
        if name in (*TYPES, "float") and isinstance(text := getattr(first, "value", None), str):
            try:
                return Scalar(const(float(text), TYPES.get(name, f32)))
            except ValueError:
                raise TypingError('this is not a number; try "inf", "-inf" or "nan"') from None
        if name in TYPES:
            if isinstance(getattr(first, "operand", first), ast.Constant) and TYPES[name].is_float:
                return Scalar(const(self.wide_number(node.args[0]), TYPES[name]))
            return self.converted(self.arguments(node, name, 1)[0], TYPES[name])
        if name in ("if_then_else", "Select"):
            if len(node.args) != 3:
                raise TypingError(f"{name} takes a condition and two values")
            return self.chosen(*node.args)
        if name in OPERATORS:
            return self.binary(OPERATORS[name], *self.arguments(node, name, 2))
        if name in LOGIC and node.args:
            conditions = map(self.condition, node.args)
            return Scalar(reduce(lambda a, b: call(LOGIC[name], a, b), conditions))
        if name in ("Not", "bitwise_not", "likely", "meta_var"):
            (operand,) = self.arguments(node, name, 1)
            if name == "Not":
                return Scalar(call("not", scalars.truth(operand)))
            return scalars.unary("invert", operand) if name == "bitwise_not" else operand
        if name in MATH or name in ("rsqrt", "exp10"):
            (operand,) = self.arguments(node, name, 1)
            if not operand.dtype.is_float and name in ("floor", "ceil", "trunc", "rint"):
                return operand
            if operand.weak or not operand.dtype.is_float:
                operand = Scalar(cast(operand.expr, f32))
            if name == "rsqrt":
                return scalars.binary("div", scalars.number(1.0), scalars.unary("sqrt", operand))
            if name == "exp10":
                return scalars.binary("pow", scalars.number(10.0), operand)
            return scalars.unary(name, operand)
        if name in ("min", "max"):
            operands = self.arguments(node, name, max(len(node.args), 2))
            return reduce(lambda a, b: self.binary(name, a, b), operands)
        if name in ("abs", "isnan", "isinf"):
            return libraries.applied(Imported("workbench", name), self.operands(node.args))
        raise TypingError(
            f"{ast.unparse(node.func)[:60]} is not supported; "
            "write its work out with scalar arithmetic and loops"
        )

    def wide_number(self, node: ast.expr) -> float:
        """A float literal, which older text prints as an integer of any length."""
        match node:
            case ast.Constant(value=int(number)) if abs(number) < 10**308:
                return float(number)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int()) as operand):
                return -self.wide_number(operand)
        expr = self.value(node).expr
        assert isinstance(expr, Const)
        return float(expr.value)


def _limit(name: str, dtype: DType) -> Scalar:
    if dtype.is_float:
        greatest = math.inf if name == "infinity" else float(dtype.precision.max)
        return Scalar(const(-greatest if name == "min_value" else greatest, dtype))
    return Scalar(const(dtype.limits[name != "min_value"], dtype))
