"""What an expression stands for, if it is an array."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

from workbench.builder.lengths import Shape
from workbench.builder.tensors import Tensor
from workbench.ir.dtypes import DType
from workbench.ir.expr import Buffer


@dataclass(eq=False)
class Memory:
    """The buffer that an array and its views share."""

    buffer: Buffer
    #: The number of loops around the place where it is made.
    depth: int = 0
    is_argument: bool = False


@dataclass(eq=False)
class Deferred:
    """A named array that is computed where it is used, until that proves wrong or wasteful."""

    key: Hashable
    uses: set[Hashable] = field(default_factory=set)


class Doubt(NamedTuple):
    """Says that only a run tells whether numpy would have an array share memory with others.

    That does not matter while neither it nor they are written. If one is, `settle` is called.
    """

    #: The names of their buffers.
    sources: frozenset[str]
    #: The count of stores before it arose.
    since: int
    settle: Callable[[], None]


class Layout(IntEnum):
    """How numpy would keep an array, which decides whether `reshape` gives a view."""

    UNKNOWN = 0
    #: Its axes are in row-major order, perhaps with gaps.
    ORDERED = 1
    DENSE = 2


@dataclass(frozen=True, eq=False)
class Array:
    tensor: Tensor
    #: None for the value of an expression, which nothing else refers to yet.
    owner: Memory | Deferred | None = None
    #: The variable that it comes from, for naming blocks.
    name: str = ""
    layout: Layout = Layout.DENSE
    doubt: Doubt | None = None

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    def view(self, tensor: Tensor, layout: Layout = Layout.DENSE) -> Array:
        """Another arrangement of the same elements, which at best has that layout."""
        return replace(self, tensor=tensor, layout=min(self.layout, layout))

    def copy(self) -> Array:
        return computed(replace(self.tensor, buffer=None), self)


def computed(tensor: Tensor, *operands: Array) -> Array:
    """A new array. As in numpy, its axes lie in the order of its operands'."""
    is_ordered = tensor.rank < 2 or all(x.layout or x.rank < 2 for x in operands)
    name = next((x.name for x in operands if x.name), "")
    return Array(tensor, None, name, Layout.DENSE if is_ordered else Layout.UNKNOWN)


@dataclass(frozen=True, eq=False)
class Selection:
    """`values[mask]`, of which only a run knows the length. Both have the same shape."""

    values: Array
    mask: Array
    #: How many leading axes the mask stands for, which in numpy's result are one. Else 0.
    axes: int


def arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, Array):
        yield value
    elif type(value) is tuple:
        for item in value:
            yield from arrays_in(item)
