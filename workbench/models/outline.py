"""A built model before its sizes are known. Laying it out for some gives a plan."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from workbench.builder.kernels import Parameter
from workbench.builder.lengths import Length, Shape, fixed, shown
from workbench.errors import ArgumentError
from workbench.ir.dtypes import DType
from workbench.ir.expr import holds
from workbench.ir.expr_text import expr_text
from workbench.ir.index import Index, Size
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
    live: dict[int, tuple[int, int]] = {}
    for number, (life, size) in enumerate(zip(lives, needs, strict=True)):
        offset = 0
        for start, end in sorted(live.values()):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets.append(offset)
        live[number] = offset, offset + size
        for each in life.frees:
            del live[each]
    return offsets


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
    #: The types of the inputs and outputs that callers know as integers of less than a byte.
    sub_byte: Mapping[str, str]

    @cached_property
    def _demanding(self) -> list[str]:
        """The tasks that do not run at every size."""
        first = {name: variants[0].kernel for name, variants in self.variants.items()}
        return [name for name, x in first.items() if x.requires or products_in(x)]

    def _check(self, values: Mapping[Size, int], sizes: Sizes) -> None:
        for fact in self.domain.facts:
            if fact.evaluate(values) < 0:
                raise ArgumentError(
                    f"{self.name} needs {expr_text(holds(fact))}, but {_told(fact, sizes)}."
                )
        for name in self._demanding:
            if reason := unmet_requirement(self.variants[name][0].kernel, sizes):
                raise ArgumentError(f"In {self.name}, the task {reason}.")

    def at(self, sizes: Sizes) -> Plan:
        """Nothing is compiled, and the weights are shared."""
        values = {Size(name): number for name, number in sizes.items()}

        @cache
        def length(open_length: Length) -> int:
            if (number := Index.of(open_length).evaluate(values)) < 0:
                raise ArgumentError(
                    f"The inputs are too small for {self.name}: one of its tensors has the length "
                    f"{shown(open_length)}, and {_told(Index.of(open_length), sizes)}."
                )
            return number

        @cache
        def numbers(shape: Shape) -> tuple[int, ...]:
            return tuple(map(length, shape))

        needs = [rounded(math.prod(numbers(x.shape)) * x.dtype.bytes) for x in self.lives]
        self._check(values, sizes)
        offsets = _offsets(self.lives, needs)

        def slot(place: Place) -> Slot:
            offset = offsets[place.start] if place.space == "arena" else place.start
            return Slot(place.space, offset, numbers(place.shape), place.dtype)

        return Plan(
            self.name,
            {
                name: min(variants, key=lambda each: distance(each.sizes, sizes)).kernel
                for name, variants in self.variants.items()
            },
            tuple(Step(task, node, tuple(map(slot, places))) for task, node, places in self.steps),
            {name: slot(place) for name, place in self.inputs.items()},
            tuple((name, slot(place)) for name, place in self.outputs),
            max(map(sum, zip(offsets, needs, strict=True)), default=0),
            self.weights,
            dict(sizes),
            tuple((slot(place), table.at(values)) for place, table in self.tables),
        )


def _told(index: Index, sizes: Sizes) -> str:
    names = dict.fromkeys(size.name for size in size_atoms(index) if not size.parts)
    return " and ".join(f"{name} is {sizes[name]}" for name in names)


def outline_of(
    name: str, layers: Layers, variants: Mapping[str, Sequence[Variant]], domain: Domain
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
        graph.sub_byte,
    )
