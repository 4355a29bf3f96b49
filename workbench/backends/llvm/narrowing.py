"""64-bit integer arithmetic that provably fits in 32 bits.

Python's `int(pixel)` is an `i64`, for which most vector units lack a multiply and a conversion to
float. The same value in 32-bit lanes has both.
"""

from __future__ import annotations

from workbench.ir.dtypes import i32, i64
from workbench.ir.expr import Call, Const, Expr, call, cast, value_range

_EXACT = ("add", "sub", "mul", "neg", "abs", "min", "max")


def narrowed(value: Expr) -> Expr | None:
    """An `i32` expression with the value of an `i64` one, if every part of that fits."""
    if value.dtype is not i64:
        return None
    low, high = value_range(value)
    if low < i32.limits[0] or high > i32.limits[1]:
        return None
    if isinstance(value, Const):
        return cast(value, i32)
    if not isinstance(value, Call):
        return None
    if value.op == "cast":
        return cast(value.args[0], i32)
    args = [narrowed(arg) for arg in value.args] if value.op in _EXACT else [None]
    return None if None in args else call(value.op, *(arg for arg in args if arg is not None))
