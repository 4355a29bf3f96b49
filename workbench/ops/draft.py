"""A kernel in the making: loop nests as text, one perfect nest for each stage."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from workbench.frontend.text import parse
from workbench.ir.dtypes import DType, boolean
from workbench.ir.index import ZERO, Index, Var, flatten
from workbench.ir.program import Kernel
from workbench.ir.tree import fresh_name
from workbench.ops.tensor import Point, Shape, Tensor, Walk, index_text, literal, respelled
from workbench.target import Target

_UPDATES = {
    "sum": "{0} += {1}",
    "prod": "{0} *= {1}",
    "max": "{0} = max({0}, {1})",
    "min": "{0} = min({0}, {1})",
}
_PLAIN_LOAD = re.compile(r"\w+\[[^\[\]/%]*\]")


class Parameter(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    #: What the caller of `Draft.input` said stands behind it.
    source: Hashable = None
    is_constant: bool = False
    #: Turns the source's array into the one that the kernel reads.
    pack: Callable[[Any], Any] | None = None


def identity(combiner: str, dtype: DType) -> str:
    """The value that a reduction starts from."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return literal({"sum": 0, "prod": 1, "max": low, "min": high}[combiner], dtype)


def axis_names(shape: Shape, target: Target | None) -> list[str]:
    """Names for loops over a shape. In a layer, those that will be left out come last."""
    order = sorted(range(len(shape)), key=lambda axis: bool(target) and shape[axis] == 1)
    names = [*"ijlm", *(f"i{n}" for n in range(4, len(shape)))]
    return [names[order.index(axis)] for axis in range(len(shape))]


def sample_text(x: Tensor) -> str:
    """The formula of a typical element."""
    return x.at([Index.of(Var(f"i{n}", e)) if e > 1 else ZERO for n, e in enumerate(x.shape)])


def _element(name: str, point: Point) -> str:
    return f"{name}[{', '.join(map(index_text, point)) or '()'}]"


def _typed(name: str, shape: Shape, dtype: DType) -> str:
    return f"{name}: {dtype}[{', '.join(map(str, shape)) or '()'}]"


def _divides(point: Iterable[Index]) -> bool:
    return any(not isinstance(atom, Var) for index in point for atom, _ in index.terms)


def _undivided(point: Point, shape: Shape) -> tuple[Point, Shape]:
    """The same element of the same memory, in a shape that needs no division, if there is one."""
    if not _divides(point) or _divides([position := flatten(point, shape)]):
        return point, shape
    strides = sorted({math.prod(shape), 1, *(abs(c) for _, c in position.terms)}, reverse=True)
    if any(outer % inner for outer, inner in itertools.pairwise(strides)):
        return point, shape
    other = tuple(outer // inner for outer, inner in itertools.pairwise(strides))
    moved = respelled(point, shape, other)
    return (point, shape) if _divides(moved) else (moved, other)


def _simplest(point: Point, shape: Shape) -> tuple[Point, Shape]:
    """`_undivided`, and without axes of size 1, so that more layers come out equal."""
    kept = [(i, n) for i, n in zip(*_undivided(point, shape), strict=True) if (i, n) != (ZERO, 1)]
    return [index for index, _ in kept], tuple(extent for _, extent in kept)


@lru_cache(maxsize=1024)
def read_kernel(text: str) -> Kernel:
    return parse(text).kernels[0]


class Draft:
    """Collects the parameters and stages of a kernel.

    With a `target`, it is a layer of a model: constants are packed for that target, loops of one
    iteration are left out, and a parameter takes whichever shape makes its indices simplest.
    """

    def __init__(self, target: Target | None = None) -> None:
        self.target = target
        self._parameters: dict[str, Parameter] = {}
        self._temporaries: dict[str, tuple[Shape, DType]] = {}
        self._outputs: list[Parameter] = []
        self._lines: list[str] = []

    def _fresh(self, name: str) -> str:
        outputs = (each.name for each in self._outputs)
        return fresh_name(name, {*self._parameters, *self._temporaries, *outputs})

    def input(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DType,
        source: Hashable = None,
        is_constant: bool = False,
    ) -> Tensor:
        return self._declare(Parameter(name, tuple(shape), dtype, source, is_constant))

    def _declare(self, wanted: Parameter) -> Tensor:
        own = wanted._replace(name=self._fresh(wanted.name))
        self._parameters[own.name] = own
        names = {own.shape: own.name}

        def at(point: Point) -> str:
            shape = own.shape
            if self.target and not own.pack:
                point, shape = _simplest(point, shape)
            if shape not in names:
                names[shape] = str(self._declare(own._replace(shape=shape)).buffer)
            return _element(names[shape], point)

        return Tensor(own.shape, own.dtype, at, own.name)

    def is_constant(self, x: Tensor) -> bool:
        return x.buffer in self._parameters and self._parameters[str(x.buffer)].is_constant

    def panel_width(self, x: Tensor) -> int | None:
        """The width of the panels in which to pack `x`, if it should be packed."""
        if self.target and not self.target.is_gpu and self.is_constant(x):
            return self.target.panel_width(x.dtype.bytes)
        return None

    def packed(self, x: Tensor, shape: Sequence[int], pack: Callable[[Any], Any]) -> Tensor:
        """A parameter that holds the constant `x` as `pack` rearranges it."""
        own = self._parameters[str(x.buffer)]
        return self._declare(own._replace(name="W", shape=tuple(shape), pack=pack))

    def _loops(
        self, names: Sequence[str], extents: Sequence[int], depth: int, keep: bool = False
    ) -> tuple[list[Index], int]:
        """Open loops. Gives their variables, and the depth of their body."""
        loops = [Var(name, extent) for name, extent in zip(names, extents, strict=True)]
        shown = [each for each in loops if each.extent != 1 or not self.target]
        shown = shown or loops[:keep]
        if shown:
            over = f"{'grid' if len(shown) > 1 else 'range'}"
            over += f"({', '.join(str(each.extent) for each in shown)})"
            self._write(depth, f"for {', '.join(each.name for each in shown)} in {over}:")
        return [Index.of(each) if each in shown else ZERO for each in loops], depth + bool(shown)

    def _write(self, depth: int, line: str) -> None:
        self._lines.append("    " * depth + line)

    def temporary(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DType,
        names: Sequence[str] | None = None,
        every_axis: bool = False,
    ) -> Tensor:
        """A new buffer. In a layer it has no axes of size 1, unless `every_axis` is set."""
        own, shape = self._fresh(name), tuple(shape)
        kept = [
            axis
            for axis, extent in enumerate(shape)
            if extent != 1 or every_axis or not self.target
        ]
        self._temporaries[own] = tuple(shape[axis] for axis in kept), dtype
        walk = Walk(names or axis_names(shape, self.target), shape, lambda loops: loops)
        return Tensor(shape, dtype, lambda p: _element(own, [p[axis] for axis in kept]), own, walk)

    def fill(self, into: Tensor, x: Tensor, names: Sequence[str] | None = None) -> None:
        """One nest that writes `x` to `into`, which is a buffer or a part of one."""
        if x.size:
            names = names or axis_names(x.shape, self.target)
            walk = x.walk or Walk(names, x.shape, lambda loops: loops)
            loops, depth = self._loops(walk.names, walk.extents, 1)
            point = walk.element(loops)
            self._write(depth, f"{into.at(point)} = {x.at(point)}")

    def store(self, name: str, x: Tensor, names: Sequence[str] | None = None) -> Tensor:
        """`x` in a buffer: its own if it is one, else a new temporary."""
        if x.buffer:
            return x
        into = self.temporary(name, x.shape, x.dtype, names)
        self.fill(into, x, names)
        return into

    def cheap(self, name: str, x: Tensor, names: Sequence[str] | None = None) -> Tensor:
        """`x` in a form fit to read many times: as it is if that takes one plain load."""
        return (
            x if not x.size or _PLAIN_LOAD.fullmatch(sample_text(x)) else self.store(name, x, names)
        )

    def reduce(
        self,
        name: str,
        combiner: str,
        dtype: DType,
        outer: dict[str, int],
        inner: dict[str, int],
        term: Callable[[Point, Point], str],
    ) -> Tensor:
        """A temporary over the loops `outer` that combines `term` over the loops `inner`."""
        result = self.temporary(name, list(outer.values()), dtype, list(outer))
        if result.size:
            point, depth = self._loops(list(outer), result.shape, 1)
            self._write(depth, f"{result.at(point)} = {identity(combiner, dtype)}")
            if all(inner.values()):
                rest, depth = self._loops(list(inner), list(inner.values()), depth, keep=True)
                update = _UPDATES[combiner]
                if dtype is boolean:
                    update = "{0} |= {1}" if combiner in ("sum", "max") else "{0} &= {1}"
                self._write(depth, update.format(result.at(point), term(point, rest)))
        return result

    def output(self, name: str, x: Tensor) -> None:
        """Make `x` the next parameter that the kernel writes."""
        if x.buffer in self._temporaries:
            shape, _ = self._temporaries.pop(str(x.buffer))
            name = self._fresh(name)
            self._lines = [re.sub(rf"\b{x.buffer}\[", f"{name}[", line) for line in self._lines]
            self._outputs.append(Parameter(name, shape, x.dtype))
            return
        name, shapes = self._fresh(name), [x.shape]

        def at(point: Point) -> str:
            if self.target:
                point, shapes[0] = _simplest(point, x.shape)
            return _element(name, point)

        self.fill(replace(x, at=at), x)
        self._outputs.append(Parameter(name, shapes[0], x.dtype))

    def _mentioned(self) -> dict[str, None]:
        return dict.fromkeys(re.findall(r"(\w+)\[", "\n".join(self._lines)))

    @property
    def inputs(self) -> list[Parameter]:
        """The parameters before the outputs. A layer has only those that it reads."""
        used = self._mentioned() if self.target else self._parameters
        return [self._parameters[name] for name in used if name in self._parameters]

    def text(self) -> str:
        params = ", ".join(_typed(*each[:3]) for each in [*self.inputs, *self._outputs])
        used = self._mentioned()
        declared = [f"    {_typed(n, *it)}" for n, it in self._temporaries.items() if n in used]
        text = "\n".join([f"def layer({params}):", *declared, *(self._lines or ["    pass"])])
        # Parameters that went unused leave gaps in the numbering, which would set equals apart.
        names: dict[str, str] = {}
        for each in self.inputs:
            taken = {*names.values(), *self._temporaries, *(out.name for out in self._outputs)}
            names[each.name] = fresh_name(re.sub(r"(_\d+)+$", "", each.name), taken)
        return re.sub(r"\w+(?=[\[:])", lambda found: names.get(found[0], found[0]), text)

    def kernel(self, name: str) -> Kernel:
        return replace(read_kernel(self.text()), name=name)
