"""Tensors that are formulas: elementwise maps and rearrangements, which store nothing.

A tensor gives the text of one element, in the kernel language. Composing tensors composes that
text, and that is all there is to fusing operators.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench.errors import ArgumentError
from workbench.ir.dtypes import DType, boolean, f16, f32
from workbench.ir.index import ZERO, Div, Index, Mod, Var, flatten, unflatten

Shape: TypeAlias = tuple[int, ...]
Point: TypeAlias = Sequence[Index]


class Walk(NamedTuple):
    """Loops that visit each element of a tensor once, in the order in which it was computed."""

    names: Sequence[str]
    extents: Shape
    element: Callable[[Point], Point]


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    dtype: DType
    at: Callable[[Point], str]
    #: The name of the buffer, if the tensor is exactly one.
    buffer: str | None = None
    #: Following it lets an epilogue share the loops of the reduction before it.
    walk: Walk | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def index_text(index: Index) -> str:
    parts = []
    for atom, factor in index.terms:
        if isinstance(atom, Div | Mod):
            text = f"(({index_text(atom.inner)}) {'//' if isinstance(atom, Div) else '%'} "
            text += f"{atom.divisor})"
        else:
            text = atom.key
        parts.append(text if factor == 1 else f"{text} * {factor}")
    if index.constant or not parts:
        parts.append(str(index.constant))
    return " + ".join(parts)


def from_data(text: str, extent: int) -> Index:
    """An index that the kernel computes from its data, and checks when it runs."""
    return Index.of(Var(f"({text})", extent))


def literal(value: Any, dtype: DType) -> str:
    number = dtype(value).item()
    return f"{dtype}({int(number) if dtype is boolean else number!r})"


def full(shape: Sequence[int], value: Any, dtype: DType) -> Tensor:
    return Tensor(tuple(shape), dtype, lambda _: literal(value, dtype))


def wide(dtype: DType) -> DType:
    """The type in which to accumulate values of a type."""
    return f32 if dtype is f16 else dtype


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ArgumentError(f"There is no axis {axis} in a tensor of rank {rank}.")
    return int(axis) % rank


def axes_of(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    listed = [axes] if isinstance(axes, int) else axes
    return tuple(sorted({axis_of(axis, rank) for axis in listed}))


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ArgumentError(f"The shapes {listed} do not broadcast together.") from None


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    if broadcast_shape(x.shape, shape) != shape:
        raise ArgumentError(f"The shape {x.shape} does not broadcast to {shape}.")

    def at(point: Point) -> str:
        own = zip(point[len(shape) - x.rank :], x.shape, strict=True)
        return x.at([ZERO if extent == 1 else index for index, extent in own])

    return Tensor(shape, x.dtype, at)


def apply(formula: str, *operands: Tensor, dtype: DType | None = None) -> Tensor:
    """An elementwise map, such as `apply("max({0}, {1})", x, y)`. Operands broadcast."""
    shape = broadcast_shape(*(each.shape for each in operands))
    spread = [broadcast(each, shape) for each in operands]
    return Tensor(
        shape,
        dtype or operands[0].dtype,
        lambda point: f"({formula.format(*(each.at(point) for each in spread))})",
        walk=next((each.walk for each in spread if each.walk), None),
    )


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype:
        return x
    return apply("{0} != 0" if dtype is boolean else f"{dtype}({{0}})", x, dtype=dtype)


def widened(x: Tensor) -> Tensor:
    return cast(x, wide(x.dtype))


def _moved(
    x: Tensor, shape: Shape, back: Callable[[Point], Point], forth: Callable[[Point], Point]
) -> Tensor:
    walk = x.walk
    moved = walk and walk._replace(element=lambda loops: forth(walk.element(loops)))
    return Tensor(shape, x.dtype, lambda point: x.at(back(point)), walk=moved)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise ArgumentError(f"{tuple(order)} is not an order of the axes of shape {x.shape}.")
    if list(order) == sorted(order):
        return x
    return _moved(
        x,
        tuple(x.shape[axis] for axis in order),
        lambda point: [point[list(order).index(axis)] for axis in range(x.rank)],
        lambda point: [point[axis] for axis in order],
    )


def respelled(point: Point, shape: Shape, other: Shape) -> list[Index]:
    """The element at the same row-major position in another shape."""
    if 0 in shape:
        return [ZERO] * len(other)
    position = flatten((ZERO if n == 1 else i for i, n in zip(point, shape, strict=True)), shape)
    found = iter(unflatten(position, [extent for extent in other if extent != 1]))
    return [ZERO if extent == 1 else next(found) for extent in other]


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    new = tuple(shape)
    if math.prod(new) != x.size:
        raise ArgumentError(f"The shape {x.shape} cannot be reshaped to {new}.")
    if new == x.shape:
        return x
    return _moved(
        x,
        new,
        lambda point: respelled(point, new, x.shape),
        lambda point: respelled(point, x.shape, new),
    )


def sliced(x: Tensor, ranges: Sequence[range]) -> Tensor:
    def at(point: Point) -> str:
        return x.at([i * each.step + each.start for i, each in zip(point, ranges, strict=True)])

    return Tensor(tuple(map(len, ranges)), x.dtype, at)


def padded(
    x: Tensor, pads: Sequence[tuple[int, int]], fill: str, spacing: Sequence[int] | None = None
) -> Tensor:
    """`x` with `fill` around it, and between its elements if `spacing` sets them apart."""
    steps = spacing or [1] * x.rank
    if not any(before or after for before, after in pads) and set(steps) <= {1}:
        return x
    spans = [max((n - 1) * step + 1, 0) for n, step in zip(x.shape, steps, strict=True)]

    def at(point: Point) -> str:
        tests, inner = [], []
        for index, (before, after), span, step in zip(point, pads, spans, steps, strict=True):
            tests += [f"{before} <= {index_text(index)}"] * (before > 0)
            tests += [f"{index_text(index)} < {before + span}"] * (after > 0)
            tests += [f"{index_text((index - before) % step)} == 0"] * (step > 1)
            inner.append((index - before) // step)
        if not x.size:
            return fill
        return f"({x.at(inner)} if {' and '.join(tests)} else {fill})" if tests else x.at(inner)

    shape = tuple(span + sum(pad) for span, pad in zip(spans, pads, strict=True))
    if min(shape) < 0:
        raise ArgumentError(f"The padding {list(pads)} removes more than the shape {x.shape} has.")
    return Tensor(shape, x.dtype, at)


#: Formulas of one float. Each is right at the infinities, and keeps NaN.
ACTIVATIONS = {
    "relu": "max({0}, 0)",
    "sigmoid": "sigmoid({0})",
    "tanh": "tanh({0})",
    "silu": "{0} * sigmoid({0})",
    "gelu": "0.5 * {0} * (1.0 + erf({0} * 0.7071067811865476))",
    "gelu_tanh": "0.5 * {0} * (1.0 + tanh({0} * (0.7978845608028654 "
    "+ 0.035677408136300125 * {0} * {0})))",
}


def activated(x: Tensor, name: str | None) -> Tensor:
    if name is None:
        return x
    if name not in ACTIVATIONS:
        raise ArgumentError(f"Unknown activation {name!r}. Choose from: {', '.join(ACTIVATIONS)}.")
    return apply(ACTIVATIONS[name], x)
