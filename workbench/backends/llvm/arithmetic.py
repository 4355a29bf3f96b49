"""The scalar operators in LLVM, for scalars and vectors alike, with numpy's corner cases."""

from __future__ import annotations

import math

from workbench.backends.llvm import elementary
from workbench.backends.llvm.builder import Builder, LlvmValue, constant
from workbench.ir.dtypes import DType, bf16, boolean, f16, f32, f64, i32, i64, u32, u64
from workbench.ir.operators import MATH

_PLAIN = {"add": "add", "sub": "sub", "mul": "mul", "bitand": "and", "bitor": "or", "bitxor": "xor"}
_FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INSTRUCTIONS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "rint": "rint",
}


def _rounded_to_odd(code: Builder, value: LlvmValue) -> LlvmValue:
    """An `f64` as the `f32` that rounds to the same float of 16 bits.

    x86 has no direct conversion, and LLVM's helper for it is missing from many machines.
    """
    near = code.convert("fptrunc", value, f32)
    sizes = [code.intrinsic("fabs", x) for x in (code.convert("fpext", near, f64), value)]
    is_beyond = cast(code, code.binary("fcmp ogt", *sizes), i32)
    is_inexact = cast(code, code.binary("fcmp one", *sizes), i32)
    truncated = code.binary("sub", code.viewed(near, i32), is_beyond)
    return code.viewed(code.binary("or", truncated, is_inexact), f32)


def _high_half(code: Builder, bits: LlvmValue) -> LlvmValue:
    return code.convert("trunc", code.with_constant("lshr", bits, 16), bf16)


def _to_bf16(code: Builder, value: LlvmValue) -> LlvmValue:
    """Rounded to the nearest even. The instruction that x86 has for it would flush denormals."""
    if value.dtype is f64 or (value.dtype.is_integer and value.dtype.bits > 16):
        value = _rounded_to_odd(code, cast(code, value, f64))
    value = cast(code, value, f32)
    bits = code.viewed(value, i32)
    is_odd = code.with_constant("and", code.with_constant("lshr", bits, 16), 1)
    rounded = code.binary("add", code.with_constant("add", bits, 0x7FFF), is_odd)
    quiet = code.with_constant("or", bits, 1 << 22)
    return _high_half(code, code.select(code.binary("fcmp uno", value, value), quiet, rounded))


def _to_integer(code: Builder, value: LlvmValue, dtype: DType) -> LlvmValue:
    """As in C, a float out of range gives some integer; `freeze` keeps that from spreading."""
    value = cast(code, value, f32) if value.dtype is f16 else value
    wide = code.convert("fptosi", value, i32 if i32.holds(dtype) else i64)
    if dtype is u64:
        is_large = code.with_constant("fcmp oge", value, 2.0**63)
        wide = code.select(is_large, code.convert("fptoui", value, i64), wide)
    return cast(code, code.frozen(wide), dtype)


def cast(code: Builder, value: LlvmValue, dtype: DType) -> LlvmValue:
    source = value.dtype
    if source is dtype:
        return value
    if source is bf16:
        bits = code.with_constant("shl", code.convert("zext", value, u32), 16)
        return cast(code, code.viewed(bits, f32), dtype)
    if dtype is bf16:
        return _to_bf16(code, value)
    if dtype is boolean:
        return code.with_constant("fcmp une" if source.is_float else "icmp ne", value, 0)
    if source is f64 and dtype is f16:
        return code.convert("fptrunc", _rounded_to_odd(code, value), f16)
    if source.is_float and dtype.is_float:
        return code.convert("fpext" if dtype.bits > source.bits else "fptrunc", value, dtype)
    if source.is_float:
        return _to_integer(code, value, dtype)
    if dtype is f16:
        # Every integer that `f16` does not overflow on is exact in `f32`.
        return cast(code, cast(code, value, f32), f16)
    if dtype.is_float:
        return code.convert("sitofp" if source.kind == "int" else "uitofp", value, dtype)
    if source is boolean or dtype.bits > source.bits:
        return code.convert("sext" if source.kind == "int" else "zext", value, dtype)
    if dtype.bits < source.bits:
        return code.convert("trunc", value, dtype)
    return value._replace(dtype=dtype)


def by_way_of_i32(code: Builder, value: LlvmValue) -> LlvmValue:
    """Floats as `i64`, for a vector unit that converts only to `i32`."""
    value = code.frozen(value)
    is_far = code.with_constant("fcmp uge", code.intrinsic("fabs", value), 2.0**31)
    near = cast(code, cast(code, value, i32), i64)
    return code.mostly(near, is_far, lambda: cast(code, value, i64))


def apply(code: Builder, op: str, args: list[LlvmValue]) -> LlvmValue:
    """An operator that evaluates all of its arguments."""
    if op == "not":
        return code.with_constant("xor", args[0], 1)
    return (_on_floats if args[0].dtype.is_float else _on_integers)(code, op, args)


def _on_floats(code: Builder, op: str, args: list[LlvmValue]) -> LlvmValue:
    first, second = args[0], args[-1]
    if first.dtype is bf16:
        wide = _on_floats(code, op, [cast(code, arg, f32) for arg in args])
        if op in ("min", "max", "neg", "abs"):  # These need no rounding.
            return _high_half(code, code.viewed(wide, i32))
        return wide if op in _FLOAT_COMPARISONS else cast(code, wide, bf16)
    if op in ("add", "sub", "mul", "div"):
        return code.binary(f"f{op}", first, second)
    if op in _FLOAT_COMPARISONS:
        return code.binary(f"fcmp {_FLOAT_COMPARISONS[op]}", first, second)
    if op == "neg":
        return first._replace(name=code.let(f"fneg {first}"))
    if op in ("min", "max"):
        if not first.name.startswith("%"):
            first, second = second, first
        # A NaN in the first loses the comparison and so is kept. One in the second needs a test.
        beats = code.binary("fcmp ogt" if op == "max" else "fcmp olt", second, first)
        result = code.select(beats, second, first)
        # The NaN is a constant: with `second` here, LLVM merges the two choices into slower code.
        is_nan = code.binary("fcmp uno", second, second)
        return code.select(is_nan, constant(math.nan, first.dtype), result)
    if first.dtype is f16:
        return cast(code, _on_floats(code, op, [cast(code, arg, f32) for arg in args]), f16)
    if op in _INSTRUCTIONS:
        return code.intrinsic(_INSTRUCTIONS[op], first)
    if op in MATH:
        return elementary.function(code, op, args)
    rest = elementary.function(code, "fmod", args)
    differs = code.binary(
        "xor", code.with_constant("fcmp olt", rest, 0), code.with_constant("fcmp olt", second, 0)
    )
    adjust = code.binary("and", code.with_constant("fcmp one", rest, 0), differs)
    if op == "mod":
        rest = code.select(adjust, code.binary("fadd", rest, second), rest)
        return code.intrinsic("copysign", rest, second)
    whole = code.intrinsic("rint", code.binary("fdiv", code.binary("fsub", first, rest), second))
    whole = code.select(adjust, code.with_constant("fsub", whole, 1), whole)
    exact = code.binary("fdiv", first, second)
    whole = code.intrinsic("copysign", whole, exact)
    return code.select(code.with_constant("fcmp oeq", second, 0), exact, whole)


def _on_integers(code: Builder, op: str, args: list[LlvmValue]) -> LlvmValue:
    first, second = args[0], args[-1]
    dtype = first.dtype
    sign = "s" if dtype.kind == "int" else "u"
    zero = constant(0, dtype)
    if op in _PLAIN:
        return code.binary(_PLAIN[op], first, second)
    if op in ("eq", "ne", "lt", "le"):
        return code.binary(f"icmp {sign if op[0] == 'l' else ''}{op}", first, second)
    if op in ("min", "max"):
        return code.intrinsic(sign + op, first, second)
    if op == "neg":
        return code.binary("sub", zero, first)
    if op == "abs":
        return (
            first if sign == "u" else code.intrinsic("smax", first, code.binary("sub", zero, first))
        )
    if op in ("shl", "shr"):
        count = code.intrinsic("umin", second, constant(dtype.bits - 1, dtype))
        if op == "shr" and sign == "s":
            return code.binary("ashr", first, count)
        shifted = code.binary("shl" if op == "shl" else "lshr", first, count)
        return code.select(code.with_constant("icmp ult", second, dtype.bits), shifted, zero)

    # Division by 0, and of the least integer by -1, would trap. numpy gives 0, and wraps.
    by_zero = special = code.with_constant("icmp eq", second, 0)
    if sign == "s":
        special = code.binary("or", by_zero, code.with_constant("icmp eq", second, -1))
    divisor = code.select(special, constant(1, dtype), second)
    rest = code.binary(f"{sign}rem", first, divisor)
    if sign == "u":
        return (
            rest if op == "mod" else code.select(by_zero, zero, code.binary("udiv", first, divisor))
        )
    differs = code.with_constant("icmp slt", code.binary("xor", rest, divisor), 0)
    adjust = code.binary("and", code.with_constant("icmp ne", rest, 0), differs)
    if op == "mod":
        return code.select(adjust, code.binary("add", rest, divisor), rest)
    whole = code.binary("sub", code.binary("sdiv", first, divisor), cast(code, adjust, dtype))
    return code.select(special, code.binary("mul", first, second), whole)
