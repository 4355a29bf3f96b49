"""The kernel of each group of nodes. Groups with equal kernels are one task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from workbench.ir.program import Kernel
from workbench.models.fusion import Group, fused
from workbench.models.graph import Graph, Kind, Node
from workbench.ops.draft import Draft, Parameter, read_kernel, sample_text
from workbench.ops.tensor import Tensor, full
from workbench.runtime import cache
from workbench.target import Target

#: A formula with longer text is stored. One that is used twice at each step would grow for ever.
LONGEST_FORMULA = 400


@dataclass(frozen=True)
class Task:
    """A kernel of a model, which stands for one or more equal layers."""

    name: str
    #: The ONNX operator types fused in it, the one that heads it first.
    ops: tuple[str, ...]
    #: How many times one run of the model calls it.
    weight: int
    #: The name of the ONNX node that heads each of those layers.
    nodes: tuple[str, ...]
    text: str

    @cached_property
    def kernel(self) -> Kernel:
        return replace(cache.parsed(self.text, read_kernel), name=self.name)

    def __repr__(self) -> str:
        return f"<task {self.name}: {' + '.join(self.ops)}, weight {self.weight}>"


class Layer(NamedTuple):
    """One call of a task's kernel. Each parameter's source is a node."""

    task: str
    node: str
    parameters: list[Parameter]
    result: Node


class Layers(NamedTuple):
    graph: Graph
    tasks: list[Task]
    calls: list[Layer]
    #: For each node that is only another's memory in a new shape, that other node.
    aliases: dict[Node, Node]


def _draft(graph: Graph, group: Group, target: Target) -> Draft:
    draft = Draft(target)
    tensors: dict[Node, Tensor] = {}
    for node in group.nodes:
        for source in node.inputs:
            if source in tensors:
                continue
            if source.value is not None and source.size == 1:
                tensors[source] = full(source.shape, source.value.item(), source.dtype)
            else:
                is_constant = source.value is not None
                name = "K" if is_constant else "X"
                tensors[source] = draft.input(name, source.shape, source.dtype, source, is_constant)
        result = node.tensor(draft, [tensors[source] for source in node.inputs])
        if node is not group.result:
            users = [user for user in graph.users[node] if user.kind is not Kind.HEAVY]
            is_repeated = node.kind is Kind.MAP and any(user.size > node.size for user in users)
            if is_repeated or len(sample_text(result)) > LONGEST_FORMULA:
                result = draft.store("V", result)
        tensors[node] = result
    draft.output("Y", tensors[group.result])
    return draft


def _names(graph: Graph) -> dict[str, int]:
    """A number for each ONNX node, counted within its type before any rewrite."""
    counts: Counter[str] = Counter()
    numbers: dict[str, int] = {}
    for node in graph.nodes:
        if node.compute and (key := f"{node.op} {node.name}") not in numbers:
            numbers[key] = counts[node.op]
            counts[node.op] += 1
    return numbers


def layers_of(imported: Graph, graph: Graph, target: Target, listed: Collection[str]) -> Layers:
    """The layers of `graph`, which is `imported` simplified for the same list."""
    numbers = _names(imported)
    tasks: dict[tuple[str, frozenset[str]], Task] = {}
    calls: list[Layer] = []
    aliases: dict[Node, Node] = {}
    for group in fused(graph, listed):
        if group.is_alias:
            source = group.nodes[0].inputs[0]
            aliases[group.result] = aliases.get(source, source)
            continue
        draft, leader = _draft(graph, group, target), group.leader
        key = (draft.text(), frozenset(op for op in group.ops if op in listed))
        if key not in tasks:
            taken = {task.name for task in tasks.values()}
            stem = leader.op.lower() or "layout"
            number = numbers.get(f"{leader.op} {leader.name}", 0)
            while f"{stem}_{number}" in taken:
                number += 1
            tasks[key] = Task(f"{stem}_{number}", (), 0, (), key[0])
        task = tasks[key]
        ops = tuple(dict.fromkeys(task.ops + group.ops))
        tasks[key] = Task(task.name, ops, task.weight + 1, (*task.nodes, leader.name), task.text)
        calls.append(Layer(task.name, leader.name, draft.inputs, group.result))
    return Layers(graph, list(tasks.values()), calls, aliases)
