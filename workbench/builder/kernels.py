"""A whole kernel: parameters around the nests of a builder."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.analysis.fitting import with_requirements
from workbench.builder.lengths import (
    Length,
    Shape,
    extent,
    product,
    quotient,
)
from workbench.builder.nests import NestBuilder, divides, shaped
from workbench.builder.tensors import Position, Tensor
from workbench.builder.views import respelled
from workbench.ir.dtypes import DType, u8
from workbench.ir.expr import Buffer, Load
from workbench.ir.index import ZERO, Index, flatten
from workbench.ir.program import Kernel
from workbench.ir.sizes import sizes_in, untold_sizes
from workbench.ir.tree import FreshNames, map_blocks
from workbench.target import Target


class Parameter(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    #: What the caller of `KernelBuilder.input` said stands behind it.
    source: Hashable = None
    is_constant: bool = False
    #: Turns the source's array into the one that the kernel reads.
    pack: Callable[[Any], Any] | None = None


def _undivided(position: Position, shape: Shape) -> tuple[Position, Shape]:
    """The same element of the same memory, in a shape that needs no division, if there is one."""
    if not divides(position):
        return position, shape
    if cut := next((n for n in range(1, len(shape)) if isinstance(shape[n], Index)), 0):
        first, rest = (
            _undivided(position[:cut], shape[:cut]),
            _undivided(position[cut:], shape[cut:]),
        )
        return [*first[0], *rest[0]], first[1] + rest[1]
    if divides([offset := flatten(position, map(extent, shape))]):
        return position, shape
    strides = sorted({1, *(abs(c) for _, c in offset.terms)}, reverse=True)
    outermost = quotient(product(shape), strides[0])
    if outermost is None or any(outer % inner for outer, inner in itertools.pairwise(strides)):
        return position, shape
    other = (outermost, *(outer // inner for outer, inner in itertools.pairwise(strides)))
    moved = respelled(position, shape, other)
    return (position, shape) if divides(moved) else (moved, other)


def _simplest(position: Position, shape: Shape) -> tuple[tuple[Index, ...], Shape]:
    """`_undivided`, and without axes of size 1, so that more layers come out equal."""
    kept = [pair for pair in zip(*_undivided(position, shape), strict=True) if pair != (ZERO, 1)]
    return tuple(index for index, _ in kept), tuple(length for _, length in kept)


class KernelBuilder(NestBuilder):
    """Collects the parameters and stages of a kernel.

    With a `target`, it is a layer of a model. That is compact, and its constants are packed for the
    target. It has only the inputs that it reads, in the order in which it first does, and each
    takes whichever shape makes its indices simplest.
    """

    def __init__(self, target: Target | None = None, taken: Collection[str] = ()) -> None:
        super().__init__(taken=set(taken))
        self.target = target
        self.is_compact = target is not None
        #: The parameters before the outputs.
        self.inputs: list[Parameter] = []
        self._outputs: list[Buffer] = []
        self._declared: dict[Buffer | None, Parameter] = {}

    def input(
        self,
        name: str,
        shape: Sequence[Length],
        dtype: DType,
        source: Hashable = None,
        is_constant: bool = False,
    ) -> Tensor:
        return self._declare(Parameter(name, tuple(shape), dtype, source, is_constant))

    def _declare(self, wanted: Parameter) -> Tensor:
        by_shape: dict[Shape, Buffer] = {}

        def parameter(shape: Shape) -> Buffer:
            if shape not in by_shape:
                by_shape[shape] = self.buffer(wanted.name, shape, wanted.dtype)
                self.inputs.append(wanted._replace(name=by_shape[shape].name, shape=shape))
            return by_shape[shape]

        def at(position: Position) -> Load:
            indices, shape = tuple(position), wanted.shape
            if self.target and not wanted.pack:
                indices, shape = _simplest(position, shape)
            return Load(own if self.is_sampling else parameter(shape), indices)

        stand_in = shaped(f"#{len(self._declared)}", wanted.shape, wanted.dtype)
        own = stand_in if self.target else parameter(wanted.shape)
        self._declared[own] = wanted
        return Tensor(wanted.shape, wanted.dtype, at, own)

    def is_constant(self, x: Tensor) -> bool:
        return x.buffer in self._declared and self._declared[x.buffer].is_constant

    def panel_width(self, x: Tensor, sums: DType | None = None) -> int | None:
        """The width of the panels in which to pack `x`, if it should be packed.

        They suit a tile of the type `sums`, or else of its own.
        """
        if self.target and not self.target.is_gpu and self.is_constant(x):
            return self.target.panel_width((sums or x.dtype).bytes)
        return None

    def packed(
        self,
        x: Tensor,
        shape: Sequence[Length],
        pack: Callable[[Any], Any],
        dtype: DType | None = None,
    ) -> Tensor:
        """A parameter that holds the constant `x` as `pack` rearranges it, perhaps in a `dtype`."""
        own = self._declared[x.buffer]._replace(name="W", dtype=dtype or x.dtype)
        return self._declare(own._replace(shape=tuple(shape), pack=pack))

    def output(self, name: str, x: Tensor) -> None:
        """Make `x` the next parameter that the kernel writes."""
        result = self.buffer(name, x.shape, x.dtype)

        def at(position: Position) -> Load:
            nonlocal result
            indices, shape = _simplest(position, x.shape) if self.target else (position, x.shape)
            result = shaped(result.name, shape, x.dtype)
            return Load(result, tuple(indices))

        def moved(load: Load) -> Load:
            return Load(result, load.indices) if load.buffer == x.buffer else load

        if x.buffer and x.buffer not in self._declared:
            # A temporary needs no copy: it becomes the parameter.
            result = result.resized(x.buffer.lengths)
            self.body = list(map_blocks(self.body, lambda block: block.map_accesses(moved)))
        else:
            self.fill(replace(x, at=at), x)
        self._outputs.append(result)

    def kernel(self, name: str) -> Kernel:
        """If no shape tells some open sizes, a last input without elements does: `Sizes`."""
        names = FreshNames()
        body = map_blocks(self.body, lambda x: replace(x, name=names.take(x.buffer.name)))
        params = (*(shaped(*each[:3]) for each in self.inputs), *self._outputs)
        made = Kernel(name, params, body, requires=tuple(dict.fromkeys(self.requires)))
        if untold := untold_sizes(made):
            self.inputs.append(Parameter(self.names.take("Sizes"), (0, *map(Index.of, untold)), u8))
            return self.kernel(name)
        return with_requirements(made) if sizes_in(made) else made
