"""Writing one LLVM function as text: names, basic blocks, types and constants."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workbench.ir.dtypes import DType, bf16, boolean, f16, f32, f64, i64

#: A `bf16` travels as its bits: LLVM's own type for it calls helpers that many machines lack.
_FLOATS = {f16: "half", f32: "float", f64: "double"}
#: The most lines of a loop that is aligned.
SHORT_LOOP = 24


def scalar_type(dtype: DType) -> str:
    """The type of a value. A boolean is one bit here, and a byte in memory."""
    return _FLOATS.get(dtype) or ("i1" if dtype is boolean else f"i{dtype.bits}")


def vector_type(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def suffix(dtype: DType, width: int) -> str:
    """How a type is spelled in the name of an intrinsic."""
    element = f"f{dtype.bits}" if dtype in _FLOATS else scalar_type(dtype)
    return element if width == 1 else f"v{width}{element}"


class LlvmValue(NamedTuple):
    """A scalar, if `width` is 1, or a vector."""

    name: str
    dtype: DType
    width: int = 1

    @property
    def type(self) -> str:
        return vector_type(scalar_type(self.dtype), self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def _literal(value: Any, dtype: DType) -> str:
    if dtype is bf16:
        return str(struct.unpack(">Hxx", struct.pack(">f", float(dtype(value))))[0])
    if dtype.is_float:
        return "0x" + struct.pack(">d", float(dtype(value))).hex().upper()
    return str(int(value))


def constant(value: Any, dtype: DType, width: int = 1) -> LlvmValue:
    text = _literal(value, dtype)
    return LlvmValue(text if width == 1 else f"splat ({scalar_type(dtype)} {text})", dtype, width)


def constant_vector(values: Sequence[Any], dtype: DType) -> LlvmValue:
    items = ", ".join(f"{scalar_type(dtype)} {_literal(value, dtype)}" for value in values)
    return LlvmValue(f"<{items}>", dtype, len(values))


class Builder:
    def __init__(self, declarations: set[str]) -> None:
        self.lines: list[str] = []
        #: Lines for the very start of the function. They stand apart so that no other line moves.
        self.allocas: list[str] = []
        self.declarations = declarations
        self.block = "entry"
        #: What follows each instruction, to say which line it comes from: see `LineTable`.
        self.location = ""
        self._count = 0

    def fresh(self, prefix: str = "%t") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}{self.location}")

    def let(self, instruction: str) -> str:
        name = self.fresh()
        self.lines.append(f"  {name} = {instruction}{self.location}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, condition: LlvmValue, then: str, otherwise: str) -> None:
        self.do(f"br {condition}, label %{then}, label %{otherwise}")

    def repeat(
        self,
        start: LlvmValue,
        stop: LlvmValue,
        step: Callable[[LlvmValue], LlvmValue],
        may_be_empty: bool = False,
    ) -> None:
        """A loop. `step` emits its body, and gives the next counter."""
        head, done, counter = self.fresh("loop"), self.fresh("done"), self.fresh("%i")
        if may_be_empty:
            self.branch(self.binary("icmp slt", start, stop), head, done)
        else:
            self.jump(head)
        before = self.block
        self.start(head)
        position = len(self.lines)
        following = step(LlvmValue(counter, i64))
        self.branch(self.binary("icmp ne", following, stop), head, done)
        if self.block == head and len(self.lines) - position <= SHORT_LOOP:
            # A loop of a few instructions runs at half speed if it straddles two lines of code.
            node = f"!{len(self.declarations)}"
            self.declarations.add(f'{node} = distinct !{{{node}, !{{!"llvm.loop.align", i32 64}}}}')
            self.lines[-1] += f", !llvm.loop {node}"
        sources = f"[{start.name}, %{before}], [{following.name}, %{self.block}]"
        self.lines.insert(position, f"  {counter} = phi i64 {sources}")
        self.start(done)

    def frozen(self, value: LlvmValue) -> LlvmValue:
        """Some fixed value, even if this one came from memory that nothing has written."""
        return value._replace(name=self.let(f"freeze {value}"))

    def splat(self, value: LlvmValue, width: int) -> LlvmValue:
        if value.width == width:
            return value
        if not value.name.startswith("%"):
            return LlvmValue(f"splat ({value})", value.dtype, width)
        wide = LlvmValue("poison", value.dtype, width)
        first = self.let(f"insertelement {wide}, {value}, i32 0")
        mask = f"<{width} x i32> zeroinitializer"
        return wide._replace(name=self.let(f"shufflevector {wide.type} {first}, {wide}, {mask}"))

    def alike(self, *values: LlvmValue) -> list[LlvmValue]:
        width = max(value.width for value in values)
        return [self.splat(value, width) for value in values]

    def binary(self, opcode: str, first: LlvmValue, second: LlvmValue) -> LlvmValue:
        first, second = self.alike(first, second)
        dtype = boolean if opcode.startswith(("icmp", "fcmp")) else first.dtype
        return LlvmValue(self.let(f"{opcode} {first}, {second.name}"), dtype, first.width)

    def with_constant(self, opcode: str, value: LlvmValue, number: Any) -> LlvmValue:
        return self.binary(opcode, value, constant(number, value.dtype))

    def select(self, condition: LlvmValue, then: LlvmValue, otherwise: LlvmValue) -> LlvmValue:
        width = max(condition.width, then.width, otherwise.width)
        then, otherwise = self.splat(then, width), self.splat(otherwise, width)
        return then._replace(name=self.let(f"select {condition}, {then}, {otherwise}"))

    def convert(self, opcode: str, value: LlvmValue, dtype: DType) -> LlvmValue:
        result = LlvmValue("", dtype, value.width)
        return result._replace(name=self.let(f"{opcode} {value} to {result.type}"))

    def viewed(self, value: LlvmValue, dtype: DType) -> LlvmValue:
        """The same bits as elements of another type."""
        result = LlvmValue("", dtype, value.width * value.dtype.bytes // dtype.bytes)
        return result._replace(name=self.let(f"bitcast {value} to {result.type}"))

    def shuffle(self, first: LlvmValue, second: LlvmValue, picks: Sequence[int]) -> LlvmValue:
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        name = self.let(f"shufflevector {first}, {second}, <{len(picks)} x i32> <{mask}>")
        return LlvmValue(name, first.dtype, len(picks))

    def any_lane(self, test: LlvmValue) -> LlvmValue:
        bits = self.let(f"bitcast {test} to i{test.width}")
        return LlvmValue(self.let(f"icmp ne i{test.width} {bits}, 0"), boolean)

    def lane_bits(self, test: LlvmValue) -> LlvmValue:
        """An integer with a bit for each lane."""
        kind = f"i{test.width}"
        bits = self.let(f"bitcast {test} to {kind}")
        return LlvmValue(bits if test.width == 64 else self.let(f"zext {kind} {bits} to i64"), i64)

    def lowest_bit(self, bits: LlvmValue) -> LlvmValue:
        """The position of the first that is set. There has to be one."""
        return LlvmValue(self.call("llvm.cttz.i64", "i64", [bits, "i1 1"]), i64)

    def mostly(
        self, usual: LlvmValue, is_rare: LlvmValue, rare: Callable[[], LlvmValue]
    ) -> LlvmValue:
        """A choice for each lane, in which `rare` is computed only if some lane needs it."""
        before, slow, join = self.block, self.fresh("rare"), self.fresh("join")
        self.branch(self.any_lane(is_rare), slow, join)
        self.start(slow)
        mixed = self.select(is_rare, rare(), usual)
        self.jump(join)
        self.start(join)
        sources = f"[{usual.name}, %{before}], [{mixed.name}, %{slow}]"
        return usual._replace(name=self.let(f"phi {usual.type} {sources}"))

    def interleaved(self, rows: Sequence[LlvmValue], lanes: int) -> LlvmValue:
        """The first lane of each of two to four vectors, then the second of each, and so on."""
        width, (a, b, c, d, *_) = rows[0].width, [*rows, *rows]
        low, high = (self.shuffle(*pair, range(2 * width)) for pair in ((a, b), (c, d)))
        picks = [row * width + n for n in range(lanes) for row in range(len(rows))]
        return self.shuffle(low, high, picks)

    def lane(self, value: LlvmValue, position: int | LlvmValue) -> LlvmValue:
        if value.width == 1:
            return value
        place = constant(position, i64) if isinstance(position, int) else position
        return LlvmValue(self.let(f"extractelement {value}, {place}"), value.dtype)

    def gathered(self, lanes: Sequence[LlvmValue], width: int) -> LlvmValue:
        """A vector of some scalars, and then zeros."""
        if width == 1:
            return lanes[0]
        result = LlvmValue("zeroinitializer", lanes[0].dtype, width)
        for position, lane in enumerate(lanes):
            result = result._replace(
                name=self.let(f"insertelement {result}, {lane}, i32 {position}")
            )
        return result

    def call(self, function: str, returns: str, arguments: Sequence[object]) -> str:
        """Call a function, declaring it. Each argument prints as a type and a value."""
        texts = [str(argument) for argument in arguments]
        types = [
            text[: text.index(">") + 1] if text[0] == "<" else text.split(" ")[0] for text in texts
        ]
        self.declarations.add(f"declare {returns} @{function}({', '.join(types)})")
        instruction = f"call {returns} @{function}({', '.join(texts)})"
        if returns == "void":
            self.do(instruction)
            return ""
        return self.let(instruction)

    def intrinsic(self, name: str, *values: LlvmValue) -> LlvmValue:
        """An intrinsic whose arguments and result all have one type."""
        alike = self.alike(*values)
        first = alike[0]
        function = f"llvm.{name}.{suffix(first.dtype, first.width)}"
        return first._replace(name=self.call(function, first.type, alike))
