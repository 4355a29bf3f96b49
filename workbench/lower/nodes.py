"""The low-level IR. Its expressions are the block IR's, over one-dimensional buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from workbench.analysis.intrinsics import Code, Intrinsic
from workbench.ir.dtypes import DType
from workbench.ir.expr import TRUE, Buffer, Expr, Load, loads
from workbench.ir.guards import Guards
from workbench.ir.index import MAX_SIZE, Index, Size, Var
from workbench.ir.node import node
from workbench.ir.program import Annotations, LoopKind

#: The scope of the dense copies that an `Invocation` works on. It reads and writes all of each.
OPERAND = "operand"


@node
class Invocation(Expr):
    """A call of an intrinsic's code, as the value of a store to the first element of its result."""

    intrinsic: Intrinsic
    code: Code
    #: One for each parameter of the description.
    operands: tuple[Buffer, ...]
    dtype: DType

    def __str__(self) -> str:
        return f"{self.intrinsic.name}({', '.join(each.name for each in self.operands)})"


class Store(NamedTuple):
    """`buffer[index] = value`, where `guards` and then `condition` hold.

    With a `lane`, it is a vector statement: it happens for each value of that variable, at once.
    """

    buffer: Buffer
    index: Index  # type: ignore[assignment]
    value: Expr
    guards: Guards = ()
    condition: Expr = TRUE
    lane: Var | None = None
    #: Whether the first lane is known to pass the guards, so that what all lanes read exists.
    is_led: bool = False
    #: The id of the block that it comes from, if there is one.
    origin: int | None = None
    #: On a GPU: if there is one, the value is combined with the element by it, atomically.
    combiner: str = ""

    @property
    def target(self) -> Load:
        return Load(self.buffer, (self.index,))

    @property
    def loads(self) -> tuple[Load, ...]:
        inside = () if self.index.is_affine else loads(self.target)[1:]
        return (*loads(self.condition), *loads(self.value), *inside)


class Gate(NamedTuple):
    """A test that passes if `guards` and then `condition` hold, in any lane."""

    guards: Guards
    condition: Expr
    lane: Var | None = None


class For(NamedTuple):
    """A loop from `start` up to `stop`, which both lie within the range of `var`."""

    var: Var
    start: Index
    stop: Index
    body: tuple[Instruction, ...]
    kind: LoopKind = LoopKind.SERIAL
    thread: str = ""
    annotations: Annotations = ()
    #: The id of the loop in the block IR that it runs all or a part of, if there is one.
    origin: int | None = None
    #: If there are any, the loop ends at the first iteration before which none of them passes.
    gates: tuple[Gate, ...] = ()
    #: Whether it surely runs once, and only gives its variable a value that comes from memory.
    is_binding: bool = False
    #: For a parallel loop, a test of the open sizes: whether it has work enough to share.
    is_worth_sharing: Expr = TRUE

    @property
    def may_be_empty(self) -> bool:
        return self.start.high >= self.stop.low and not self.is_binding


class If(NamedTuple):
    guards: Guards
    then: tuple[Instruction, ...]
    otherwise: tuple[Instruction, ...] = ()


class Prefetch(NamedTuple):
    """A hint that an element will soon be used. The index may lie outside the buffer."""

    buffer: Buffer
    index: Index  # type: ignore[assignment]


Instruction: TypeAlias = Store | For | If | Prefetch


class Place(StrEnum):
    #: One scalar or vector, which is always read and written whole.
    REGISTER = "register"
    STACK = "stack"
    #: In the scratch memory: one copy for each thread, or one for all.
    PRIVATE = "private"
    SHARED = "shared"


class Allocation(NamedTuple):
    buffer: Buffer
    place: Place
    #: Bytes from the start of the shared scratch memory, or of a thread's part.
    offset: int = 0
    #: The bytes of one copy, if open sizes decide them. Such buffers follow all the others in turn.
    room: Index | None = None


class Check(NamedTuple):
    """An index that is checked at run time: the third argument of a "checked" call numbers it."""

    #: Empty for the check of a loop's bound.
    block: str
    buffer: str
    #: A number, or the text of an open length.
    extent: int | str

    def message(self, index: int) -> str:
        if not self.block:
            return f"A loop's bounds, and its length, must be at most {MAX_SIZE:,}."
        where = f" of {self.buffer}" if self.buffer else ""
        axis = f"an axis{where} of size {self.extent}"
        return f"Block {self.block} used the index {index}, outside {axis}."


class Function(NamedTuple):
    name: str
    params: tuple[Buffer, ...]
    body: tuple[Instruction, ...]
    allocations: tuple[Allocation, ...]
    shared_bytes: int
    private_bytes: int
    checks: tuple[Check, ...]
    #: The numbers that a call passes after the parameters.
    sizes: tuple[Size, ...] = ()
    #: The run-time strides of each buffer that has some. See `addresses`.
    pitches: tuple[tuple[Buffer, tuple[Index, ...]], ...] = ()

    @property
    def open_bytes(self) -> tuple[Index, Index]:
        """The scratch memory that open sizes decide: for all threads together, and for each."""
        shared, private = (
            Index.sum((x.room, 1) for x in self.allocations if x.room and x.place is place)
            for place in (Place.SHARED, Place.PRIVATE)
        )
        return shared, private


def instructions(body: Iterable[Instruction]) -> Iterator[Instruction]:
    """Every instruction, in textual order."""
    for each in body:
        yield each
        if isinstance(each, For):
            yield from instructions(each.body)
        elif isinstance(each, If):
            yield from instructions((*each.then, *each.otherwise))


def stores(body: Iterable[Instruction]) -> list[Store]:
    return [each for each in instructions(body) if isinstance(each, Store)]
