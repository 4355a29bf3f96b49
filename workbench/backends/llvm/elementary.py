"""Elementary functions in LLVM."""

from __future__ import annotations

from workbench.backends.llvm.builder import Builder, Value, constant, scalar_type
from workbench.ir.dtypes import f32


def from_library(code: Builder, name: str, args: list[Value]) -> Value:
    """A function of the C math library, called for one lane at a time."""
    dtype, width = args[0].dtype, max(arg.width for arg in args)
    symbol = f"{name}f" if dtype is f32 else name
    lanes = [
        Value(code.call(symbol, scalar_type(dtype), [code.lane(arg, n) for arg in args]), dtype)
        for n in range(width)
    ]
    return code.gathered(lanes, width)


def function(code: Builder, name: str, args: list[Value]) -> Value:
    if name == "sigmoid":
        x = args[0]
        decay = function(code, "exp", [code.with_constant("fmul", x, -1)])
        return code.binary("fdiv", constant(1, x.dtype), code.with_constant("fadd", decay, 1))
    return from_library(code, name, args)
