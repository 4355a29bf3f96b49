"""LLVM values with Python's operators, so that a numerical method reads as its formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench.backends.llvm.builder import Builder, LlvmValue, constant, scalar_type
from workbench.ir.dtypes import DType, f64, i64


@dataclass(frozen=True, eq=False)
class Term:
    """A scalar or a vector. A comparison with NaN is false."""

    code: Builder
    value: LlvmValue

    def like(self, other: Term | float) -> Term:
        if isinstance(other, Term):
            return other
        return Term(self.code, constant(other, self.value.dtype))

    def op(self, opcode: str, other: Term | float) -> Term:
        return Term(self.code, self.code.binary(opcode, self.value, self.like(other).value))

    def _either(self, name: str, other: Term | float) -> Term:
        return self.op("f" * self.value.dtype.is_float + name, other)

    def __add__(self, other: Term | float) -> Term:
        return self._either("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self._either("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Term | float) -> Term:
        return self._either("mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.op("fdiv", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __lt__(self, other: Term | float) -> Term:
        return self.op("fcmp olt", other)

    def __gt__(self, other: Term | float) -> Term:
        return self.op("fcmp ogt", other)

    def __and__(self, other: Term | int) -> Term:
        return self.op("and", other)

    def __or__(self, other: Term | int) -> Term:
        return self.op("or", other)

    def __invert__(self) -> Term:
        return self.op("xor", 1)

    def __abs__(self) -> Term:
        return self.intrinsic("fabs")

    def equals(self, other: Term | float) -> Term:
        return self.op("fcmp oeq" if self.value.dtype.is_float else "icmp eq", other)

    def intrinsic(self, name: str, *others: Term | float) -> Term:
        operands = (self.like(each).value for each in others)
        return Term(self.code, self.code.intrinsic(name, self.value, *operands))

    def times_plus(self, factor: Term | float, addend: Term | float) -> Term:
        """One rounding where the CPU can do that, and else two."""
        return self.intrinsic("fmuladd", factor, addend)

    def polynomial(self, coefficients: Sequence[float]) -> Term:
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.times_plus(self, coefficient)
        return total

    def unless(self, condition: Term, other: Term | float) -> Term:
        """This, but `other` where a condition holds."""
        chosen = self.code.select(condition.value, self.like(other).value, self.value)
        return Term(self.code, chosen)

    def unless_rarely(self, condition: Term, other: Callable[[], Term]) -> Term:
        made = self.code.mostly(self.value, condition.value, lambda: other().value)
        return Term(self.code, made)

    def clamped(self, low: float, high: float) -> Term:
        """NaN stays."""
        raised = self.unless(self < low, low)
        return raised.unless(raised > high, high)

    def to(self, opcode: str, dtype: DType) -> Term:
        return Term(self.code, self.code.convert(opcode, self.value, dtype))

    @property
    def bits(self) -> Term:
        """Of an `f64`."""
        return self.to("bitcast", i64)

    @property
    def as_f64(self) -> Term:
        return self.to("bitcast", f64)


def from_library(name: str, *args: Term) -> Term:
    """A function of the C math library, called for one lane at a time."""
    code, dtype = args[0].code, args[0].value.dtype
    width, symbol = max(x.value.width for x in args), name if dtype is f64 else f"{name}f"
    kind = scalar_type(dtype)
    calls = (code.call(symbol, kind, [code.lane(x.value, n) for x in args]) for n in range(width))
    return Term(code, code.gathered([LlvmValue(each, dtype) for each in calls], width))
