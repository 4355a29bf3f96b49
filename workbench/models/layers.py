"""The kernel of each group of nodes. Groups with equal kernels are one task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from workbench.builder.kernels import KernelBuilder, Parameter
from workbench.builder.lengths import Shape, plain, rough
from workbench.builder.tensors import Tensor, full
from workbench.ir.expr import Call, Expr, indices_of
from workbench.ir.index import Index, Opaque, Size, Var
from workbench.ir.program import Kernel
from workbench.ir.sizes import sizes_in
from workbench.models.fusion import Group, fused
from workbench.models.graph import Graph, GraphNode, Kind
from workbench.target import Target

#: An expression that is larger is stored. One that is used twice at each step would grow for
#: ever. Tasks, and so the keys of their records, depend on this number.
LARGEST_EXPRESSION = 100
#: So is one that comes through more nodes, though they be only views. This bounds the recursion.
LONGEST_CHAIN = 64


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
    #: The kernel, under a name that is the same however the model is cut.
    layer: Kernel
    #: Usual values of its open sizes.
    sizes: Mapping[str, int] = field(default_factory=dict, hash=False)

    @cached_property
    def kernel(self) -> Kernel:
        return replace(self.layer, name=self.name)

    @property
    def text(self) -> str:
        return self.layer.script()

    def __repr__(self) -> str:
        return f"<task {self.name}: {' + '.join(self.ops)}, weight {self.weight}>"


class Layer(NamedTuple):
    """One call of a task's kernel. Each parameter's source is a node."""

    task: str
    node: str
    parameters: list[Parameter]
    result: GraphNode
    #: The shape in which the kernel writes it.
    result_shape: Shape


class Layers(NamedTuple):
    graph: Graph
    tasks: list[Task]
    calls: list[Layer]
    #: For each node that is only another's memory in a new shape, that other node.
    aliases: dict[GraphNode, GraphNode]


def _size(x: Expr | Index) -> int:
    """How many operators and operands there are, inside indices too."""
    if isinstance(x, Index):
        atoms = (atom for atom, _ in x.terms if not isinstance(atom, Var | Size))
        return sum(1 + _size(a.expr if isinstance(a, Opaque) else a.inner) for a in atoms)
    return 1 + sum(map(_size, x.args if isinstance(x, Call) else indices_of(x)))


def _built(graph: Graph, group: Group, target: Target, sizes: Collection[str]) -> KernelBuilder:
    builder = KernelBuilder(target, sizes)
    tensors: dict[GraphNode, Tensor] = {}
    chains: Counter[GraphNode] = Counter()
    # Scales and zero points differ from layer to layer. As literals, each would make a new task.
    has_literals = not any(node.attributes.get("is_quantized") for node in group.nodes)
    for node in group.nodes:
        for source in node.inputs:
            if source in tensors:
                continue
            if source.value is not None and source.size == 1 and has_literals:
                tensors[source] = full(source.shape, source.value.item(), source.dtype)
            else:
                is_constant = source.value is not None
                name = "K" if is_constant else "X"
                tensors[source] = builder.input(
                    name, source.shape, source.dtype, source, is_constant
                )
        result = node.tensor(builder, [tensors[source] for source in node.inputs])
        if node is not group.result:
            users = [user for user in graph.users[node] if user.kind is not Kind.HEAVY]
            size = rough(node.size)
            is_repeated = node.kind is Kind.MAP and any(rough(x.size) > size for x in users)
            chains[node] = 1 + max(chains[source] for source in node.inputs)
            is_large = _size(builder.sample(result)) > LARGEST_EXPRESSION
            if is_repeated or is_large or chains[node] > LONGEST_CHAIN:
                result, chains[node] = builder.store("V", result), 0
        tensors[node] = result
    builder.output("Y", tensors[group.result])
    return builder


def _names(graph: Graph) -> dict[str, int]:
    """A number for each ONNX node, counted within its type before any rewrite."""
    counts: Counter[str] = Counter()
    numbers: dict[str, int] = {}
    for node in graph.nodes:
        if node.compute and (key := f"{node.op} {node.name}") not in numbers:
            numbers[key] = counts[node.op]
            counts[node.op] += 1
    return numbers


def layers_of(
    imported: Graph, graph: Graph, target: Target, listed: Collection[str], sizes: Mapping[str, int]
) -> Layers:
    """The layers of `graph`, which is `imported` simplified for the same list."""
    numbers = _names(imported)
    equals: dict[tuple[Kernel, frozenset[str]], tuple[str, list[Group]]] = {}
    taken: set[str] = set()
    calls: list[Layer] = []
    aliases: dict[GraphNode, GraphNode] = {}
    for group in fused(graph, listed):
        if group.is_alias:
            source = group.nodes[0].inputs[0]
            aliases[group.result] = aliases.get(source, source)
            continue
        builder, leader = _built(graph, group, target, sizes), group.leader
        key = (builder.kernel("layer"), frozenset(op for op in group.ops if op in listed))
        if key not in equals:
            stem = leader.op.lower() or "layout"
            number = numbers.get(f"{leader.op} {leader.name}", 0)
            while (name := f"{stem}_{number}") in taken:
                number += 1
            taken.add(name)
            equals[key] = name, []
        name, groups = equals[key]
        groups.append(group)
        written = tuple(map(plain, key[0].params[-1].lengths))
        calls.append(Layer(name, leader.name, builder.inputs, group.result, written))
    tasks = []
    for (kernel, _), (name, groups) in equals.items():
        ops = tuple(dict.fromkeys(op for group in groups for op in group.ops))
        nodes, own = tuple(x.leader.name for x in groups), [x.name for x in sizes_in(kernel)]
        tasks.append(Task(name, ops, len(groups), nodes, kernel, {x: sizes[x] for x in own}))
    return Layers(graph, tasks, calls, aliases)
