"""A kernel's assembly, with the block or loop that each instruction comes from."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.backends.llvm import jit
from workbench.backends.llvm.emit import emit_module
from workbench.backends.llvm.lines import LineTable
from workbench.errors import ArgumentError
from workbench.ir.program import Block, Kernel, Loop, Statement, statements
from workbench.ir.tree import find_site
from workbench.lower.nodes import For, Function, Instruction, Store, stores
from workbench.lower.pipeline import lower
from workbench.schedule.handles import find
from workbench.target import Target

_COMMENT = {False: re.compile(r"\s*#+( .*)?$"), True: re.compile(r"\s*(//|;)( .*)?$")}
_LABEL = re.compile(r"(\.?LBB\w+|_?(entry|body|report|task\d+(\.body)?)):")
_SPILL = re.compile(r"\b(Spill|Reload)\b")
#: x86 does scalar arithmetic in the registers of its narrowest vectors, and zeroes all by them.
_SCALAR = re.compile(
    r"\w*s[sdh](2\w+)?[lq]?\s|v?mov[dq]\s|v?p?xor\w*\s+(%\w+), \2\b|v?movap[sd]\s+%\w+, %"
)
_WIDTHS = (
    (512, re.compile(r"%zmm")),
    (256, re.compile(r"%ymm")),
    (128, re.compile(r"%xmm|\bq\d|\.(16b|8h|4s|2d)\b")),
    (64, re.compile(r"\.(8b|4h|2s)\b")),
)


class AssemblyLine(NamedTuple):
    text: str
    #: The id of the block or loop that it comes from.
    place: int | None = None
    #: The width of its vectors, or 0 if it has none.
    vector_bits: int = 0
    #: Whether it saves a register to the stack, or loads one back, for lack of registers.
    is_spill: bool = False
    #: Its share of a profile's samples.
    share: float = 0.0
    is_label: bool = False


class Code(NamedTuple):
    """The instructions of one block, or of one loop and all that is inside it."""

    #: Positions in `Assembly.lines`.
    lines: tuple[int, ...]
    vector_bits: int
    spills: int

    @property
    def summary(self) -> str:
        if not self.lines:
            return "no instructions of its own"
        count, width = len(self.lines), self.vector_bits
        return (
            f"{count:,} instruction{'s' * (count > 1)}, "
            f"{f'{width}-bit vectors' if width else 'scalar'}, "
            f"{self.spills or 'no'} spill{'s' * (self.spills != 1)}"
        )


@dataclass(frozen=True, repr=False)
class Assembly:
    kernel: Kernel
    lines: tuple[AssemblyLine, ...]

    def at(self, place: int | str) -> Code:
        """The code of a block or loop, by its id or its name."""
        inside = {each.id for each in statements(self._statements(place))}
        own = [n for n, line in enumerate(self.lines) if line.place in inside and not line.is_label]
        widest = max((self.lines[n].vector_bits for n in own), default=0)
        return Code(tuple(own), widest, sum(self.lines[n].is_spill for n in own))

    def _statements(self, place: int | str) -> list[Statement]:
        if isinstance(place, str):
            return [find([self.kernel], place, (Block, Loop))[1]]
        if (site := find_site(self.kernel, place)) is None:
            raise ArgumentError(f"{self.kernel.name} has no loop or block with the id {place}.")
        return [site.node]

    def __repr__(self) -> str:
        names = {each.id: each.name for each in statements(self.kernel.body)}
        return "\n".join(
            line.text
            if line.is_label
            else f"{f'{line.share:.0%}' * (line.share >= 0.005):>5}  {line.text:<56}"
            f"  {names.get(line.place or 0, '')}{' (spill)' * line.is_spill}".rstrip()
            for line in self.lines
        )


class Compiled(NamedTuple):
    function: Function
    llvm: str
    #: Each line for the assembler, and what it shows a reader. There `place` counts statements.
    rows: list[tuple[str, AssemblyLine | None]]


def _line_table(kernel: Kernel) -> LineTable:
    numbers = {each.id: number for number, each in enumerate(statements(kernel.body), 1)}
    # Lowering gives an init loops and a block of its own.
    inits = {x.buffer.name: numbers[x.id] for x in kernel.blocks if x.init is not None}

    def line_of(instruction: Instruction) -> int:
        if not isinstance(instruction, Store | For) or instruction.origin is None:
            return 0
        if instruction.origin in numbers:
            return numbers[instruction.origin]
        return next((inits.get(each.buffer.name, 0) for each in stores([instruction])), 0)

    return LineTable(line_of)


def _vector_bits(instruction: str) -> int:
    bits = next((bits for bits, pattern in _WIDTHS if pattern.search(instruction)), 0)
    return 0 if bits == 128 and _SCALAR.match(instruction) else bits


def _rows(text: str, is_arm: bool) -> Iterator[tuple[str, AssemblyLine | None]]:
    number = None
    for whole in text.splitlines():
        line = _COMMENT[is_arm].sub("", whole)
        word, *rest = line.split() or [""]
        if word == ".loc":
            number = int(rest[1]) or number  # Line 0 is what LLVM has moved or made up.
        elif label := _LABEL.fullmatch(line):
            number = None if label[2] else number
            yield line, AssemblyLine(line, is_label=True)
        elif word.startswith(".") or word.endswith(":"):
            if not word.startswith((".file", ".cfi_")):
                yield line, None
        elif word:
            shown, is_spill = f"{word} {' '.join(rest)}".strip(), bool(_SPILL.search(whole))
            yield line, AssemblyLine(shown, number, _vector_bits(f"{shown} "), is_spill)


def compiled(kernel: Kernel, target: Target) -> Compiled:
    if target.kind != "cpu":
        raise ArgumentError('Assembly is for the target "cpu". A GPU\'s build has source("ptx").')
    function, processor = lower(kernel, target), target.processor
    llvm = emit_module(function, processor, lines=_line_table(kernel))
    text = jit.compile_assembly(llvm, processor, with_comments=True)
    return Compiled(function, llvm, [*_rows(text, processor.is_arm)])


def placed(kernel: Kernel, lines: Sequence[AssemblyLine]) -> Assembly:
    """Assembly from lines whose `place` counts statements. Ids differ from process to process."""
    ids = dict(enumerate((each.id for each in statements(kernel.body)), 1))
    return Assembly(kernel, tuple(x._replace(place=ids.get(x.place or 0)) for x in lines))


def assembly(kernel: Kernel, target: Target) -> Assembly:
    """Nothing runs, so the target may be any CPU."""
    return placed(kernel, [line for _, line in compiled(kernel, target).rows if line])
