"""A built model before its sizes are known. Laying it out for some gives a plan."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from operator import add
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from workbench.builder.kernels import Parameter
from workbench.builder.lengths import Length, Shape, fixed, shown
from workbench.errors import ArgumentError
from workbench.ir.dtypes import DType
from workbench.ir.expr import holds
from workbench.ir.expr_text import expr_text
from workbench.ir.index import MAX_SIZE, Index, Size
from workbench.ir.program import Kernel
from workbench.ir.sizes import products_in, size_atoms, unmet_requirement
from workbench.models.graph import GraphNode, Table
from workbench.models.layers import Layers
from workbench.models.open_sizes import Domain
from workbench.models.plan import ALIGNMENT, Plan, Slot, Step, rounded
from workbench.runtime.arguments import Array, aligned_empty
from workbench.runtime.by_size import Sizes, Variant, distance


class Place(NamedTuple):
    """A slot with open lengths. In the arena, `start` is the number of a tensor."""

    space: Literal["arena", "weights"]
    start: int
    shape: Shape
    dtype: DType


class Life(NamedTuple):
    """A tensor of the arena."""

    shape: Shape
    dtype: DType
    #: The tensors that are no longer needed once it is computed.
    frees: tuple[int, ...] = ()


def _offsets(lives: Sequence[Life], needs: Sequence[int]) -> list[int]:
    """First fit, so that a new tensor tends to take memory that is still in the cache."""
    offsets: list[int] = []
    #: The free stretches in order, each as its start and end. The last has no end.
    edges = [0]
    for life, size in zip(lives, needs, strict=True):
        gap = 0
        while gap + 1 < len(edges) and edges[gap] + size > edges[gap + 1]:
            gap += 2
        offsets.append(edges[gap])
        _toggle(edges, edges[gap], size)
        for each in life.frees:
            _toggle(edges, offsets[each], needs[each])
    return offsets


def _toggle(edges: list[int], start: int, size: int) -> None:
    """Take a stretch that is free, or free one that is taken."""
    for edge in (start, start + size):
        place = bisect_left(edges, edge)
        if place < len(edges) and edges[place] == edge:
            del edges[place]
        else:
            edges.insert(place, edge)


def _with_room_to_grow(size: int) -> int:
    """Up to half as much again, so that the tensors need new places only every so many tokens."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return -(-size // unit) * unit


class Stepping(NamedTuple):
    """Kernels for the calls in which a model with a cache takes one token."""

    #: The sizes of those calls, which are fixed in the kernels.
    sizes: Sizes
    kernels: Mapping[str, Kernel]


@dataclass(frozen=True, eq=False, repr=False)
class Outline:
    name: str
    domain: Domain
    #: The scheduled kernels of each task, with the sizes that each was chosen for.
    variants: Mapping[str, Sequence[Variant]]
    steps: tuple[tuple[str, str, tuple[Place, ...]], ...]
    inputs: Mapping[str, Place]
    outputs: tuple[tuple[str, Place], ...]
    lives: tuple[Life, ...]
    tables: tuple[tuple[Place, Table], ...]
    weights: Array
    #: The types of the inputs and outputs that callers know by a narrower one.
    narrow: Mapping[str, str]
    #: A call takes the first that has its sizes.
    steppings: tuple[Stepping, ...]

    @cached_property
    def _demands(self) -> tuple[list[Kernel], dict[Index, Kernel]]:
        """The tasks that do not run at every size, and one for each product that has a limit."""
        first = [variants[0].kernel for variants in self.variants.values()]
        products = {Index.of(x): kernel for kernel in first for x in products_in(kernel)}
        return [kernel for kernel in first if kernel.requires], products

    @cached_property
    def kinds(self) -> list[tuple[Shape, DType]]:
        """The distinct shapes and types in the arena."""
        return [*dict.fromkeys((x.shape, x.dtype) for x in self.lives)]

    @cached_property
    def arrangement(self) -> Callable[[tuple[int, ...]], tuple[list[int], int]]:
        """From the bytes of each kind: the offset of each tensor, and the size of the arena."""
        numbers = {kind: number for number, kind in enumerate(self.kinds)}
        lives, chosen = self.lives, [numbers[x.shape, x.dtype] for x in self.lives]

        @lru_cache(1)
        def arranged(rooms: tuple[int, ...]) -> tuple[list[int], int]:
            offsets = _offsets(lives, needs := [rooms[kind] for kind in chosen])
            return offsets, max(map(add, offsets, needs), default=0)

        return arranged

    def __reduce__(self) -> tuple[Any, ...]:
        return Outline, tuple(getattr(self, each.name) for each in fields(self))

    def check(self, values: Mapping[Size, int], sizes: Sizes) -> None:
        for fact in self.domain.facts:
            if fact.evaluate(values) < 0:
                raise ArgumentError(
                    f"{self.name} needs {expr_text(holds(fact))}, but {_told(fact, sizes)}."
                )
        demanding, products = self._demands
        excessive = (x for product, x in products.items() if product.evaluate(values) > MAX_SIZE)
        for kernel in (*demanding, *excessive):
            if reason := unmet_requirement(kernel, sizes):
                raise ArgumentError(f"In {self.name}, the task {reason}.")

    def at(self, sizes: Sizes) -> Plan:
        """Nothing is compiled, and the weights are shared."""
        return Layout(self, sizes).plan


class Layout:
    """An outline at some sizes. A decoder needs a new one for each token, so it is kept light."""

    def __init__(self, outline: Outline, sizes: Sizes) -> None:
        self.outline, self.sizes = outline, dict(sizes)
        self.values = {Size(name): number for name, number in sizes.items()}
        self._shapes: dict[Shape, tuple[int, ...]] = {}
        self._lengths: dict[Length, int] = {}
        rooms = [math.prod(self.numbers(shape)) * dtype.bytes for shape, dtype in outline.kinds]
        outline.check(self.values, sizes)
        step = next((x for x in outline.steppings if x.sizes.items() <= sizes.items()), None)
        if step:
            rooms = [*map(_with_room_to_grow, rooms)]
        self.offsets, self.arena_bytes = outline.arrangement(tuple(map(rounded, rooms)))
        self.tables = tuple(
            (self.slot(x), table.made([*map(self._value, table.lengths)], self.numbers(x.shape)))
            for x, table in outline.tables
        )
        stepping = step.kernels if step else {}
        #: The scheduled kernel of each task.
        self.kernels = {
            name: stepping.get(name) or min(each, key=lambda x: distance(x.sizes, sizes)).kernel
            for name, each in outline.variants.items()
        }

    def _value(self, length: Length) -> int:
        if not isinstance(length, Index):
            return length
        if (found := self._lengths.get(length)) is None:
            found = self._lengths[length] = length.evaluate(self.values)
        return found

    def _length(self, length: Length) -> int:
        if (number := self._value(length)) < 0:
            raise ArgumentError(
                f"The inputs are too small for {self.outline.name}: one of its tensors has the "
                f"length {shown(length)}, and {_told(Index.of(length), self.sizes)}."
            )
        return number

    def numbers(self, shape: Shape) -> tuple[int, ...]:
        if (found := self._shapes.get(shape)) is None:
            found = self._shapes[shape] = tuple(map(self._length, shape))
        return found

    def slot(self, place: Place) -> Slot:
        offset = self.offsets[place.start] if place.space == "arena" else place.start
        return Slot(place.space, offset, self.numbers(place.shape), place.dtype)

    @cached_property
    def plan(self) -> Plan:
        outline, slot = self.outline, self.slot
        return Plan(
            outline.name,
            self.kernels,
            tuple(Step(task, node, tuple(map(slot, at))) for task, node, at in outline.steps),
            {name: slot(place) for name, place in outline.inputs.items()},
            tuple((name, slot(place)) for name, place in outline.outputs),
            self.arena_bytes,
            outline.weights,
            self.sizes,
            self.tables,
        )


def _told(index: Index, sizes: Sizes) -> str:
    names = dict.fromkeys(size.name for size in size_atoms(index) if not size.parts)
    return " and ".join(f"{name} is {sizes[name]}" for name in names)


def outline_of(
    name: str,
    layers: Layers,
    variants: Mapping[str, Sequence[Variant]],
    domain: Domain,
    steppings: tuple[Stepping, ...],
) -> Outline:
    graph = layers.graph
    packed: dict[Any, tuple[Slot, Parameter]] = {}
    weight_bytes = 0

    def owner(source: Any) -> GraphNode:
        return layers.aliases.get(source, cast(GraphNode, source))

    def place(wanted: Parameter) -> Place:
        nonlocal weight_bytes
        if wanted.source is None:  # It has no elements.
            return Place("weights", 0, wanted.shape, wanted.dtype)
        node = owner(wanted.source)
        if node.value is None:
            return Place("arena", numbers[node], wanted.shape, wanted.dtype)
        if (key := (node, wanted.pack)) not in packed:
            shape = fixed(wanted.shape, "The shape of a constant")
            packed[key] = Slot("weights", weight_bytes, shape, wanted.dtype), wanted
            weight_bytes += rounded(packed[key][0].bytes)
        return Place("weights", packed[key][0].offset, wanted.shape, wanted.dtype)

    def whole(node: GraphNode) -> Place:
        return place(Parameter("", node.shape, node.dtype, node))

    used = [[*dict.fromkeys(owner(x.source) for x in call.parameters)] for call in layers.calls]
    last_use = {node: n for n, nodes in enumerate(used) for node in nodes}
    tables = {node: node.table for node in graph.nodes if node.table}
    first = [*graph.inputs.values(), *tables]
    kept = {*first, *map(owner, graph.results)}
    numbers = {node: n for n, node in enumerate([*first, *(x.result for x in layers.calls)])}
    lives = [Life(node.shape, node.dtype) for node in first]
    steps = []
    for n, call in enumerate(layers.calls):
        done = (x for x in used[n] if x in numbers and last_use[x] == n and x not in kept)
        lives.append(Life(call.result.shape, call.result.dtype, tuple(numbers[x] for x in done)))
        result = whole(call.result)._replace(shape=call.result_shape)
        steps.append((call.task, call.node, (*map(place, call.parameters), result)))
    inputs = {label: whole(node) for label, node in graph.inputs.items()}
    outputs = tuple((label, whole(node)) for label, node in graph.outputs)

    weights = aligned_empty([weight_bytes], np.uint8, ALIGNMENT)
    for slot, wanted in packed.values():
        value = owner(wanted.source).value
        array = np.asarray(wanted.pack(value) if wanted.pack else value)
        slot._replace(shape=array.shape).within(weights)[...] = array
        weights[slot.offset + slot.bytes : slot.offset + rounded(slot.bytes)] = 0
    placed = tuple((whole(node), table) for node, table in tables.items())
    return Outline(
        name,
        domain,
        variants,
        tuple(steps),
        inputs,
        outputs,
        tuple(lives),
        placed,
        weights,
        graph.narrow,
        steppings,
    )
