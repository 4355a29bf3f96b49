"""Lowered expressions as C, with numpy's corner cases. The text is valid C99 and C++ alike.

In memory, an `f16` is the dialect's `wb_half`, and a `bf16` is its bits. As a value either is a
`float`, which is rounded after each operation.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from workbench.analysis.intrinsics import Code, Intrinsic
from workbench.backends.c.names import Names
from workbench.ir.dtypes import (
    DType,
    bf16,
    boolean,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from workbench.ir.expr import Buffer, Call, Const, Expr, Holds, IndexValue, Load, call
from workbench.ir.index import Atom, Div, Index, Opaque, Size, Var
from workbench.ir.operators import MATH
from workbench.lower.addresses import Pitches, true_address
from workbench.lower.nodes import Gate, Invocation

#: The type of an element in memory.
STORAGE_TYPES = {
    f16: "wb_half",
    bf16: "unsigned short",
    f32: "float",
    f64: "double",
    i8: "signed char",
    u8: "unsigned char",
    i16: "short",
    u16: "unsigned short",
    i32: "int",
    u32: "unsigned",
    i64: "long long",
    u64: "unsigned long long",
    boolean: "unsigned char",
}
VALUE_TYPES = {**STORAGE_TYPES, f16: "float", bf16: "float"}
_SUFFIXES = {u32: "U", i64: "LL", u64: "ULL"}

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "bitand": "&", "bitor": "|"}
_SIGNS |= {"bitxor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&&", "or": "||"}

# The bodies of helper functions of `a` and `b`. T is their type, U its unsigned form, BITS its
# width, and F the suffix of its mathematical functions.
_FLOAT_HELPERS = {
    "min": "return a < b || a != a ? a : b;",
    "max": "return a > b || a != a ? a : b;",
    "sigmoid": "return 1 / (1 + exp{F}(-a));",
    "mod": "{T} r = fmod{F}(a, b); return r != 0 && (r < 0) != (b < 0) ? r + b : r;",
    "floordiv": "if (b == 0) return a / b; {T} r = fmod{F}(a, b); "
    "return rint{F}((a - r) / b) - (r != 0 && (r < 0) != (b < 0));",
}
_INTEGER_HELPERS = {
    "min": "return a < b ? a : b;",
    "max": "return a > b ? a : b;",
    "abs": "return a > 0 ? a : ({T})(0 - ({U})a);",
    "shl": "return ({U})b < {BITS} ? ({T})(({U})a << b) : 0;",
    "shr": "return ({U})b < {BITS} ? a >> b : a >> ({BITS} - 1) >> 1;",
    "mod": "if (b == 0 || b + 0LL == -1) return 0; {T} r = a % b; "
    "return r != 0 && (r ^ b) < 0 ? r + b : r;",
    "floordiv": "if (b == 0) return 0; if (b + 0LL == -1) return ({T})(0 - ({U})a); "
    "return a / b - (a % b != 0 && (a ^ b) < 0);",
}
_UNSIGNED_HELPERS = {
    **_INTEGER_HELPERS,
    "mod": "return b ? a % b : 0;",
    "floordiv": "return b ? a / b : 0;",
}
_HELPERS = {"float": _FLOAT_HELPERS, "uint": _UNSIGNED_HELPERS}
_INCLUDE = re.compile(r"^[ \t]*(#[ \t]*include\b.*)$", re.MULTILINE)
_WORD = "union { float f; unsigned u; } r;"
_CONVERSIONS = {
    "wb_from_bf16": f"float wb_from_bf16(unsigned a) {{ {_WORD} r.u = a << 16; return r.f; }}",
    "wb_to_bf16": f"unsigned short wb_to_bf16(float a) {{ {_WORD} r.f = a; return (unsigned short)"
    "((a != a ? r.u | 1U << 22 : r.u + 0x7fff + (r.u >> 16 & 1)) >> 16); }",
    # Rounding twice can miss. Rounding to odd first keeps what the second rounding needs.
    "wb_round_to_odd": f"float wb_round_to_odd(double a) {{ {_WORD} r.f = (float)a; "
    "if (r.f != a && a == a) r.u = (r.u - (fabs(r.f) > fabs(a))) | 1; return r.f; }",
    "wb_to_u64": "unsigned long long wb_to_u64(double a) "
    "{ return a < 0 ? (unsigned long long)(long long)a : (unsigned long long)a; }",
}


class Dialect:
    """What differs between kinds of C. This one is C99 with <math.h>.

    The text around the expressions must define `wb_half`, `float wb_from_half(wb_half)` and
    `wb_half wb_to_half(float)` if `ExpressionPrinter.uses_half`, and whatever `checked` calls.
    """

    #: What stands before the definition of a helper function.
    qualifier = "static inline"
    #: And before that of a global variable.
    storage = "static"
    infinity = "INFINITY"
    nan = "NAN"

    def checked(self, index: str, extent: str, number: str) -> str:
        """An index that is safe to use: `index` if it is in range, else 0, with a failure noted."""
        return f"wb_checked({index}, {extent}, {number}, wb_status)"


def helper_name(intrinsic: Intrinsic) -> str:
    return f"wb_intrinsic_{intrinsic.name}"


def tile_parameters(intrinsic: Intrinsic) -> str:
    """An intrinsic's code gets a pointer to a dense copy of each tile."""
    return ", ".join(
        f"{'' if x == intrinsic.output else 'const '}{STORAGE_TYPES[x.dtype]}* {x.name}"
        for x in intrinsic.description.params
    )


def is_wide(index: Index) -> bool:
    """Whether some step in computing an index may not fit 32 bits."""
    reach = sum(abs(factor) * max(-atom.low, atom.high, 1) for atom, factor in index.terms)
    return reach + abs(index.constant) >= 1 << 31


def counter_type(variable: Var) -> str:
    """The type for a loop variable."""
    return "long long" if is_wide(Index.of(variable) + 1) else "int"


def _bare(text: str) -> str:
    """The text without one pair of brackets around all of it."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if position == len(text) - 1 and position else text
    return text


class ExpressionPrinter:
    """Prints expressions over flat buffers, and collects the helper functions that they call."""

    def __init__(self, dialect: Dialect | None = None, names: Names | None = None) -> None:
        self.dialect = dialect or Dialect()
        self.names = names or Names()
        self.uses_half = False
        self.pitches: Pitches = {}
        #: The lines that the code of intrinsics needs at the top of the file.
        self.includes: dict[str, None] = {}
        self._helpers: dict[str, str] = {}

    def helpers(self) -> str:
        """The definitions of the helpers used so far."""
        return "".join(f"{text}\n" for text in self._helpers.values())

    def variable(self, variable: Var) -> str:
        return self.names(variable, variable.name)

    def size(self, size: Size) -> str:
        return self.names(size, size.name)

    def buffer(self, buffer: Buffer) -> str:
        return self.names(buffer, buffer.name)

    def storage_type(self, dtype: DType) -> str:
        self.uses_half |= dtype is f16
        return STORAGE_TYPES[dtype]

    def add_helper(self, name: str, definition: str) -> str:
        self._helpers[name] = f"{self.dialect.qualifier} {definition}"
        return name

    def _converted(self, function: str, text: str) -> str:
        return f"{self.add_helper(function, _CONVERSIONS[function])}({_bare(text)})"

    def as_stored(self, text: str, dtype: DType) -> str:
        """A value, as an element in memory."""
        self.uses_half |= dtype is f16
        if dtype is bf16:
            return self._converted("wb_to_bf16", text)
        return f"wb_to_half({_bare(text)})" if dtype is f16 else text

    def as_value(self, text: str, dtype: DType) -> str:
        """An element in memory, as a value."""
        self.uses_half |= dtype is f16
        if dtype is bf16:
            return self._converted("wb_from_bf16", text)
        return f"wb_from_half({text})" if dtype is f16 else text

    def element(self, load: Load) -> str:
        """An element as it lies in memory, which can be assigned to."""
        name, (index,) = self.buffer(load.buffer), load.indices
        place = self.index(true_address(index, self.pitches.get(load.buffer, ())))
        tests = (x.expr for x in index.opaque_atoms() if isinstance(x.expr, Call))
        lengths = [
            x.args[1] for x in tests if x.op == "checked" and not isinstance(x.args[1], Const)
        ]
        if not lengths:
            return f"{name}[{place}]"
        # Where an axis is empty, not even element 0 can stand in for a bad index.
        self._helpers["wb_nowhere"] = f"{self.dialect.storage} long long wb_nowhere[1];"
        exists = " && ".join(f"{self.operand(each)} > 0" for each in lengths)
        spare = f"({self.storage_type(load.dtype)}*)wb_nowhere"
        return f"({exists} ? {name} : {spare})[({exists}) * ({place})]"

    def define(self, intrinsic: Intrinsic, code: Code, parameters: str) -> str:
        """Make a helper of an intrinsic's code, and give its name."""
        name, body = helper_name(intrinsic), _INCLUDE.sub("", code.text).strip("\n")
        self.includes |= dict.fromkeys(f"{line}\n" for line in _INCLUDE.findall(code.text))
        self.uses_half |= any(param.dtype is f16 for param in intrinsic.description.params)
        return self.add_helper(name, f"void {name}({parameters}) {{\n{body}\n}}")

    def assignment(self, target: Load, value: Expr) -> str:
        """The statement `target = value;`."""
        if isinstance(value, Invocation):
            name = self.define(value.intrinsic, value.code, tile_parameters(value.intrinsic))
            return f"{name}({', '.join(map(self.buffer, value.operands))});"
        place = self.element(target)
        if isinstance(value, Load):
            return f"{place} = {self.element(value)};"
        if target.dtype.is_half:
            return f"{place} = {self.as_stored(self._unrounded(value), target.dtype)};"
        if isinstance(value, Call) and value.op == "add" and target.dtype.is_float:
            if value.args[0] == target and target.indices[0].is_affine:
                return f"{place} += {self.value(value.args[1])};"
        return f"{place} = {self.value(value)};"

    def value(self, value: Expr) -> str:
        return _bare(self.operand(value))

    def test(self, guards: Iterable[Index], condition: Expr | None = None) -> str:
        """That all guards hold, and then the condition. Empty if there is nothing to test."""
        parts = [self.guard(guard) for guard in guards]
        if condition is not None and not (isinstance(condition, Const) and condition.value):
            parts.append(self.operand(condition) if parts else self.value(condition))
        return " && ".join(parts)

    def leaving(self, gates: Iterable[Gate], failed: str = "") -> list[str]:
        """The line that ends a loop when no gate passes, or when a check has `failed`."""
        passes = " || ".join(f"({self.test(x.guards, x.condition) or 1})" for x in gates)
        return [f"if ({failed and f'{failed} || '}!({passes})) break;"] if passes else []

    def guard(self, guard: Index) -> str:
        terms = guard - guard.constant
        if guard.terms and guard.terms[0][1] < 0:
            if guard.constant == 0 and terms.high == 0:
                return f"{self.index(-terms)} == 0"
            return f"{self.index(-terms)} < {guard.constant + 1}"
        return f"{self.index(terms)} >= {-guard.constant}"

    def index(self, index: Index) -> str:
        suffix = "LL" if is_wide(index) else ""
        text = ""
        for atom, factor in index.terms:
            part = self._atom(atom)
            if abs(factor) != 1:
                part = f"{part} * {abs(factor)}{suffix}"
            elif suffix:
                part = f"(long long)({part})"
            elif factor < 0 and not text and " " in part:
                part = f"({part})"
            sign = "-" if factor < 0 else "+"
            text = f"{text} {sign} {part}" if text else part if factor > 0 else f"-{part}"
        if not text:
            return _integer(index.constant, suffix)
        if index.constant:
            text += f" {'-' if index.constant < 0 else '+'} {abs(index.constant)}{suffix}"
        return text

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self.variable(atom)
        if isinstance(atom, Opaque):
            return self.operand(atom.expr)
        if isinstance(atom, Size):
            parts = [f"(long long)({self.index(each)})" for each in atom.parts]
            if parts and atom.name == "mul":
                return f"({' * '.join(parts)})"
            return self._helper(atom.name, i64, parts) if parts else self.size(atom)
        inner = self.index(atom.inner)
        if atom.inner.low < 0:
            # C rounds a quotient towards zero, and Python rounds it down.
            op = "floordiv" if isinstance(atom, Div) else "mod"
            dtype = i64 if is_wide(atom.inner) or atom.divisor >= 1 << 31 else i32
            return self._helper(op, dtype, [inner, str(atom.divisor)])
        inner = inner if atom.inner.as_var else f"({inner})"
        return f"{inner} {'/' if isinstance(atom, Div) else '%'} {atom.divisor}"

    def operand(self, value: Expr) -> str:
        """A value, in brackets if an operator beside it could take it apart."""
        text = self._unrounded(value)
        is_exact = not isinstance(value, Call) or value.op in ("select", "min", "max", "neg", "abs")
        return text if is_exact else self.as_value(self.as_stored(text, value.dtype), value.dtype)

    def _unrounded(self, value: Expr) -> str:
        if isinstance(value, Const):
            return self._constant(value)
        if isinstance(value, Load):
            return self.as_value(self.element(value), value.dtype)
        if isinstance(value, IndexValue):
            return f"(long long)({self.index(value.index)})"
        if isinstance(value, Holds):
            return f"({self.guard(value.guard)})"
        assert isinstance(value, Call)
        op, dtype = value.op, value.args[0].dtype
        if op == "cast":
            return self._cast(value.args[0], value.dtype)
        if dtype is boolean and op in ("add", "mul"):
            return self.operand(call("or" if op == "add" else "and", *value.args))
        args = [self.operand(arg) for arg in value.args]
        if op == "select":
            return f"({args[0]} ? {args[1]} : {args[2]})"
        if op == "checked":
            return self.dialect.checked(*map(_bare, args))
        if op == "not":
            return f"(!{args[0]})"
        if not dtype.is_float and op in ("add", "sub", "mul", "neg"):
            # Signed overflow is undefined in C, and wraps in a kernel.
            wrapped = [f"({_unsigned(dtype)}){arg}" for arg in args]
            first, sign = ("0", "-") if op == "neg" else (wrapped[0], _SIGNS[op])
            return f"({VALUE_TYPES[dtype]})({first} {sign} {wrapped[-1]})"
        if op == "neg":
            return f"(-{args[0]})"
        if op in _SIGNS:
            return f"({args[0]} {_SIGNS[op]} {args[1]})"
        if dtype.is_float and op not in _FLOAT_HELPERS:
            assert op in MATH or op == "abs", op
            name = "fabs" if op == "abs" else op
            return f"{name}{'' if dtype is f64 else 'f'}({', '.join(map(_bare, args))})"
        return self._helper(op, f32 if dtype.is_half else dtype, list(map(_bare, args)))

    def _cast(self, source: Expr, dtype: DType) -> str:
        text = self.operand(source)
        if dtype is boolean:
            return f"({text} != 0)"
        if source.dtype.is_half and dtype is f32:
            return text
        if dtype.is_half and not f32.holds(source.dtype):
            wide = text if source.dtype is f64 else f"(double){text}"
            return self._converted("wb_round_to_odd", wide)
        if source.dtype.is_float and dtype is u64:
            return self._converted("wb_to_u64", text)
        if source.dtype.is_float and dtype.is_integer and dtype not in (i32, i64):
            text = f"({'int' if dtype.bits < 32 else 'long long'}){text}"
        return f"({VALUE_TYPES[dtype]}){text}"

    def _helper(self, op: str, dtype: DType, args: list[str]) -> str:
        name, own = f"wb_{op}_{dtype.name}", VALUE_TYPES[dtype]
        if name not in self._helpers:
            body = _HELPERS.get(dtype.kind, _INTEGER_HELPERS)[op].format(
                T=own, U=_unsigned(dtype), BITS=dtype.bits, F="" if dtype is f64 else "f"
            )
            params = ", ".join(f"{own} {each}" for each in "ab"[: len(args)])
            self._helpers[name] = f"{self.dialect.qualifier} {own} {name}({params}) {{ {body} }}"
        return f"{name}({', '.join(args)})"

    def _constant(self, value: Const) -> str:
        number = value.value
        if not value.dtype.is_float:
            text = _integer(number, _SUFFIXES.get(value.dtype, ""))
        elif math.isfinite(number):
            text = {f64: repr(number), f32: f"{value.text}f"}.get(value.dtype, f"{number!r}f")
        else:
            text = self.dialect.nan if math.isnan(number) else self.dialect.infinity
            text = f"{'-' if number < 0 else ''}{'(double)' if value.dtype is f64 else ''}{text}"
        return f"({text})" if text.startswith("-") else text


def _unsigned(dtype: DType) -> str:
    return "unsigned long long" if dtype.bits == 64 else "unsigned"


def _integer(number: int, suffix: str) -> str:
    if number in (-(1 << 31), -(1 << 63)):
        return f"({number + 1}{suffix} - 1)"  # C has no literal for the least integer.
    return f"{number}{suffix}"
