"""Typing by numpy's rules, in which a Python number takes on the type of what it meets."""

from __future__ import annotations

from typing import NamedTuple

from workbench.ir.dtypes import DType, boolean, f64, i64, promote, u64
from workbench.ir.expr import (
    Call,
    Const,
    Expr,
    call,
    cast,
    const,
    indices_of,
    select,
    value_range,
)
from workbench.ir.node import per_node
from workbench.ir.operators import COMPARISONS, MATH

#: The most operators in one expression, with every name and power written out.
MAX_SIZE = 20_000
#: A larger expression is computed once, not repeated where it is used.
REPEATABLE_SIZE = 100


class TypingError(Exception):
    """An operator that does not apply. The parser adds the place."""


class Scalar(NamedTuple):
    expr: Expr
    #: Whether it is a Python number, such as a literal or a loop variable, not a numpy scalar.
    weak: bool = False
    #: The same number but for rounding, in a narrower type: `math.exp` of an f32 is a Python
    #: float, yet it need not be computed as one where it only becomes an f32 again.
    narrow: Expr | None = None

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def cast(self, dtype: DType) -> Expr:
        return self.narrow if self.narrow and self.narrow.dtype is dtype else cast(self.expr, dtype)


@per_node
def size(expr: Expr) -> int:
    """About how many operators an expression prints as. Shared parts count each time."""
    if isinstance(expr, Call):
        return 1 + sum(map(size, expr.args))
    # A variable's key is only its name, but that of any other atom spells out its parts.
    atoms = [atom for index in indices_of(expr) for atom, _ in index.terms]
    return 1 + sum(1 if isinstance(atom, tuple) else 1 + len(atom.key) // 40 for atom in atoms)


def limited(value: Scalar) -> Scalar:
    if size(value.expr) > MAX_SIZE:
        raise TypingError(
            f"this expression has more than {MAX_SIZE:,} operators once written out; "
            "name some parts as locals"
        )
    return value


def number(value: bool | int | float) -> Scalar:
    if isinstance(value, bool):
        return Scalar(const(value, boolean), True)
    if not isinstance(value, int):
        return Scalar(const(value, f64), True)
    if not i64.limits[0] <= value <= u64.limits[1]:
        raise TypingError("this integer does not fit in 64 bits; write it as a float")
    return Scalar(const(value, i64 if value <= i64.limits[1] else u64), True)


def _rank(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def common_type(first: Scalar, second: Scalar) -> DType:
    if first.weak != second.weak:
        weak, strong = (first, second) if first.weak else (second, first)
        if _rank(weak.dtype) <= _rank(strong.dtype):
            return strong.dtype
    if first.weak and second.weak and {first.dtype, second.dtype} == {i64, u64}:
        # Python's integers have no type. They stay unsigned while the other cannot be negative.
        return u64 if fits(first, u64) and fits(second, u64) else i64
    return promote(first.dtype, second.dtype)


def fits(value: Scalar, dtype: DType) -> bool:
    if not (value.weak and value.dtype.is_integer and dtype.is_integer):
        return True
    low, high = value_range(value.expr)
    return dtype.limits[0] <= low and high <= dtype.limits[1]


def convert(value: Scalar, dtype: DType) -> Expr:
    """The value as a store to a buffer of `dtype` converts it."""
    if isinstance(value.expr, Const) and not fits(value, dtype):
        text = value.expr.text
        raise TypingError(f"{text} does not fit in {dtype}; widen the other side, as in i32(x)")
    return value.cast(dtype)


def truth(value: Scalar) -> Expr:
    if value.dtype is boolean:
        return value.expr
    return call("ne", value.expr, const(0, value.dtype))


def _exact_type(first: Scalar, second: Scalar) -> DType:
    """A type that holds both values, for operators that compare or choose and never wrap."""
    dtype = common_type(first, second)
    return dtype if dtype is u64 or (fits(first, dtype) and fits(second, dtype)) else i64


def _across_signs(op: str, first: Scalar, second: Scalar) -> Scalar | None:
    """A comparison, `min` or `max` of a `u64` and a signed integer: no type holds both."""
    unsigned, signed = (first, second) if first.dtype is u64 else (second, first)
    if unsigned.dtype is not u64 or signed.dtype.kind != "int":
        return None
    weak, zero = first.weak and second.weak, const(0, signed.dtype)
    is_never_negative = value_range(signed.expr)[0] >= 0
    if op in COMPARISONS:
        result = call(op, cast(first.expr, u64), cast(second.expr, u64))
        if is_never_negative:
            return Scalar(result, weak)
        if op == "ne" or (op != "eq" and signed is first):
            return Scalar(call("or", call("lt", signed.expr, zero), result), weak)
        return Scalar(call("and", call("le", zero, signed.expr), result), weak)
    if is_never_negative or not signed.weak:
        return None
    if op == "max":
        return Scalar(call(op, unsigned.expr, cast(call(op, signed.expr, zero), u64)), weak)
    capped = call(op, unsigned.expr, const(i64.limits[1], u64))
    return Scalar(call(op, cast(capped, i64), cast(signed.expr, i64)), weak)


def choose(condition: Expr, then: Scalar, otherwise: Scalar) -> Scalar:
    dtype = _exact_type(then, otherwise)
    expr = select(condition, convert(then, dtype), convert(otherwise, dtype))
    return Scalar(expr, then.weak and otherwise.weak)


def unary(op: str, value: Scalar) -> Scalar:
    dtype = value.dtype
    if op in MATH:
        if dtype.is_integer and op in ("floor", "ceil", "trunc"):
            return value
        # numpy would take the logarithm of a u8 in f16, and `math` in f64. The wider one is safe.
        return Scalar(call(op, cast(value.expr, dtype if dtype.is_float else f64)), value.weak)
    if op == "invert":
        if dtype.is_float:
            raise TypingError("~ needs an integer or a boolean")
        if dtype is boolean:
            return Scalar(call("not", value.expr), value.weak)
        return Scalar(call("bitxor", value.expr, const(-1, dtype)), value.weak)
    if dtype is boolean:
        if op == "abs":
            return value
        raise TypingError("a boolean cannot be negated; write `not x`, or cast it, as in i32(x)")
    if op == "neg" and value.weak and dtype is u64:
        if isinstance(value.expr, Const):
            return number(-value.expr.value)
        return Scalar(call(op, cast(value.expr, i64)), True)
    return Scalar(call(op, value.expr), value.weak, value.narrow and call(op, value.narrow))


def _power(base: Scalar, exponent: Scalar) -> Scalar | None:
    """Small powers that are whole or half are products, square roots and reciprocals."""
    if not (exponent.weak and isinstance(exponent.expr, Const)):
        return None
    power = exponent.expr.value
    base = Scalar(cast(base.expr, common_type(base, exponent)), base.weak)
    if power == 0.5:
        return unary("sqrt", base)
    if isinstance(base.expr, Const) and base.weak:
        if isinstance(power, int) and base.dtype.is_integer and abs(power) <= 64:
            if base.expr.value or power >= 0:
                return number(base.expr.value**power)
        return None
    if base.dtype.is_float and size(base.expr) > REPEATABLE_SIZE:
        return None
    if base.dtype.is_float and 2 * power in range(-8, 0):
        magnitude = _power(base, number(-power))
        return magnitude and binary("div", number(1.0), magnitude)
    if base.dtype.is_float and power in (1.5, 2.5, 3.5):
        whole = _power(base, number(power - 0.5))
        return whole and binary("mul", whole, unary("sqrt", base))
    if power not in range(5 if base.dtype.is_float else 9):
        return None
    result = base if power else Scalar(const(1, base.dtype), base.weak)
    for _ in range(int(power) - 1):
        result = binary("mul", result, base)
    return result


def _varying_power(base: Scalar, exponent: Scalar, dtype: DType) -> Scalar:
    """`2 ** n` is a shift, and `(-1) ** n` a sign."""
    if base.weak and isinstance(base.expr, Const) and value_range(exponent.expr)[0] >= 0:
        one = Scalar(const(1, dtype), exponent.weak)
        if base.expr.value == 2:
            return binary("shl", one, exponent)
        if base.expr.value == -1 and dtype.kind == "int":
            return binary("sub", one, binary("mul", binary("mod", exponent, number(2)), number(2)))
    raise TypingError("an integer can be raised only to a constant from 0 to 8; cast it to f32")


def binary(op: str, first: Scalar, second: Scalar) -> Scalar:
    weak = first.weak and second.weak
    if op == "pow" and (result := _power(first, second)):
        return result
    if op in COMPARISONS or op in ("min", "max"):
        if result := _across_signs(op, first, second):
            return result
        dtype = _exact_type(first, second)
    else:
        dtype = common_type(first, second)
        if weak and dtype.is_integer and u64 in (first.dtype, second.dtype):
            is_large = any(isinstance(x.expr, Const) and not fits(x, i64) for x in (first, second))
            dtype = u64 if op == "bitand" else i64 if op == "sub" and not is_large else dtype
    if dtype is boolean:
        logic = {"bitand": "and", "min": "and", "bitor": "or", "max": "or", "bitxor": "ne"}
        if not weak:
            logic |= {"mul": "and", "add": "or"}
        if op in logic or op in ("eq", "ne"):
            return Scalar(call(logic.get(op, op), first.expr, second.expr), weak)
        dtype = i64
    if op == "pow" and not dtype.is_float:
        return _varying_power(first, second, dtype)
    if (op == "div" or op in MATH) and not dtype.is_float:
        dtype = f64
    if op in ("bitand", "bitor", "bitxor", "shl", "shr") and dtype.is_float:
        raise TypingError("bit operations need integers; cast first, as in i32(x)")
    if op in ("div", "floordiv", "mod") and weak and isinstance(second.expr, Const):
        if second.expr.value == 0:
            raise TypingError("division by zero")
    return Scalar(call(op, convert(first, dtype), convert(second, dtype)), weak)
