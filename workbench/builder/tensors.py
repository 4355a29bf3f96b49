"""Tensors that give the expression of any element, with numpy's operators and indexing.

Composing tensors composes their expressions, and that is all there is to fusing operators. Types
follow `ir.scalars`, as they do in a kernel's source.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from workbench.builder.lengths import (
    Length,
    Shape,
    are_equal,
    extent,
    is_open,
    plain,
    product,
    selection,
    shape_text,
    shown,
)
from workbench.errors import ArgumentError
from workbench.ir import expr, scalars
from workbench.ir.dtypes import DType, boolean, f32
from workbench.ir.expr import Buffer, Expr, Load
from workbench.ir.guards import Guards
from workbench.ir.index import ZERO, Index
from workbench.ir.scalars import Scalar

Position: TypeAlias = Sequence[Index]
Operand: TypeAlias = "Tensor | Index | float"
Subscript: TypeAlias = Index | int | slice | EllipsisType | None


class Walk(NamedTuple):
    """Loops that visit each element of a tensor once, in the order in which it was computed."""

    names: Sequence[str]
    extents: Shape
    element: Callable[[Position], Position] = lambda loops: loops


def _operator(op: str, step: int = 1) -> Callable[[Tensor, Operand], Tensor]:
    return lambda x, y: elementwise(lambda *pair: scalars.binary(op, *pair[::step]), x, y)


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: DType
    #: For a buffer or a view of one it gives a `Load`, which can be stored to.
    at: Callable[[Position], Expr]
    #: The buffer, if the tensor is exactly one.
    buffer: Buffer | None = None
    #: Following it lets an epilogue share the loops of the reduction before it.
    walk: Walk | None = None
    #: If its elements are Python numbers, whose type depends on their range: a typical one.
    number: Expr | None = None

    __add__, __radd__ = _operator("add"), _operator("add", -1)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", -1)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", -1)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", -1)
    __floordiv__, __mod__, __pow__ = _operator("floordiv"), _operator("mod"), _operator("pow")
    __and__, __or__, __xor__ = _operator("bitand"), _operator("bitor"), _operator("bitxor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", -1)
    __le__, __ge__ = _operator("le"), _operator("le", -1)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if is_open(self.shape):
            object.__setattr__(self, "shape", tuple(map(plain, self.shape)))

    def __neg__(self) -> Tensor:
        return unary("neg", self)

    def __abs__(self) -> Tensor:
        return unary("abs", self)

    def __invert__(self) -> Tensor:
        return unary("invert", self)

    def __bool__(self) -> bool:
        raise TypeError("A tensor has no value until its kernel runs; use `where`, `&` or `|`.")

    def __getitem__(self, key: Subscript | tuple[Subscript, ...]) -> Tensor:
        return self.view(key)

    def view(self, key: Subscript | tuple[Subscript, ...], facts: Guards = ()) -> Tensor:
        """What numpy's basic indexing gives, except that a lone `Index` does not wrap.

        The bounds of a slice may be indices. `facts` spare them wrapping and clamping as they run.
        """
        parts = list(key) if isinstance(key, tuple) else [key]
        spare = self.rank - len(parts) + parts.count(None) + parts.count(...)
        if spare < 0 or parts.count(...) > 1:
            raise ArgumentError(
                f"There are too many indices for the shape {shape_text(self.shape)}."
            )
        gap = parts.index(...) if ... in parts else len(parts)
        parts[gap : gap + 1] = [slice(None)] * spare
        shape: list[Length] = []
        moves: list[tuple[Index, int, int]] = []
        for part in parts:
            count: Length | None = 1
            if part is not None and part is not ...:
                start, step, count = _selected(part, self.shape[len(moves)], facts)
                moves.append((start, step, len(shape)))
            shape += [] if count is None else [count]

        def at(position: Position) -> Expr:
            return self.at([start + (step and position[n] * step) for start, step, n in moves])

        return Tensor(tuple(shape), self.dtype, at)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Length:
        return product(self.shape)

    def scalar(self, position: Position = ()) -> Scalar:
        return Scalar(self.at(position), self.number is not None)


def _selected(
    part: Index | int | slice, length: Length, facts: Guards
) -> tuple[Index, int, Length | None]:
    """Where a subscript starts, its step, and its length if it keeps the axis."""
    if isinstance(part, slice):
        return selection(part, length, facts)
    if isinstance(part, Index):
        return part, 0, None
    if not -extent(length) <= part < extent(length):
        raise ArgumentError(f"There is no element {part} on an axis of size {shown(length)}.")
    return Index.of(part + length if part < 0 else part), 0, None


def as_tensor(value: Operand | Scalar) -> Tensor:
    """A number or an index is a Python number, which takes on the type of what it meets."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Index):
        value = Scalar(expr.index_value(value), True)
    one = value if isinstance(value, Scalar) else scalars.number(value)
    return Tensor((), one.dtype, lambda _: one.expr, number=one.expr if one.weak else None)


def full(shape: Sequence[Length], value: Any, dtype: DType) -> Tensor:
    return Tensor(tuple(shape), dtype, lambda _: expr.const(value, dtype))


def broadcast_shape(*shapes: Shape) -> Shape:
    """An open length is never stretched, though it may turn out to be 1."""
    result: list[Length] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length not in (1, result[axis]) and not are_equal([result[axis]], [length]):
                listed = " and ".join(map(shape_text, shapes))
                raise ArgumentError(f"The shapes {listed} do not broadcast together.")
    return tuple(result)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    if not are_equal(broadcast_shape(shape, x.shape), shape):
        raise ArgumentError(
            f"The shape {shape_text(x.shape)} does not broadcast to {shape_text(shape)}."
        )

    def at(position: Position) -> Expr:
        own = zip(position[len(shape) - x.rank :], x.shape, strict=True)
        return x.at([ZERO if length == 1 else index for index, length in own])

    return Tensor(shape, x.dtype, at, number=x.number)


def elementwise(function: Callable[..., Scalar], *operands: Operand) -> Tensor:
    """A function of scalars, on operands that broadcast. They are read from first to last."""
    given = [as_tensor(each) for each in operands]
    shape = broadcast_shape(*(each.shape for each in given))
    spread = [broadcast(each, shape) for each in given]
    typical = function(
        *(Scalar(x.number or Load(Buffer("", (), x.dtype), ()), bool(x.number)) for x in given)
    )
    return Tensor(
        shape,
        typical.dtype,
        lambda position: function(*[each.scalar(position) for each in spread]).expr,
        walk=next((each.walk for each in spread if each.walk), None),
        number=typical.expr if typical.weak else None,
    )


def unary(op: str, x: Operand) -> Tensor:
    return elementwise(partial(scalars.unary, op), x)


def binary(op: str, x: Operand, y: Operand) -> Tensor:
    return elementwise(partial(scalars.binary, op), x, y)


maximum, minimum = partial(binary, "max"), partial(binary, "min")
exp, log, sqrt = partial(unary, "exp"), partial(unary, "log"), partial(unary, "sqrt")


def where(test: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    """`then if test else otherwise`. Only the chosen one is computed."""
    result = elementwise(
        lambda a, when, b: scalars.choose(scalars.truth(when), a, b), then, test, otherwise
    )
    return replace(result, walk=broadcast(test, result.shape).walk or result.walk)


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype and x.number is None:
        return x
    if dtype is boolean:
        return elementwise(lambda each: Scalar(scalars.truth(each)), x)
    return elementwise(lambda each: Scalar(expr.cast(each.expr, dtype)), x)


def wide(dtype: DType) -> DType:
    """The type in which to accumulate values of a type."""
    return f32 if dtype.is_half else dtype


def widened(x: Tensor) -> Tensor:
    return cast(x, wide(x.dtype))
