"""A network as a graph of nodes, each of which gives one tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import Length, Shape, fixed, is_open, product, shown
from workbench.builder.tensors import Tensor
from workbench.errors import Error
from workbench.ir.dtypes import DType, f16, find_dtype, i8, u8
from workbench.runtime.arguments import Array

#: Types that no kernel has, with their bits and the type that holds their values in a graph.
#: Products pack the integers again.
NARROW = {
    **{f"{sign}int{n}": (n, held) for sign, held in (("", i8), ("u", u8)) for n in (2, 4)},
    **{f"float8_{layout}": (8, f16) for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    "float4_e2m1fn": (4, f16),
}


class ModelError(Error, ValueError):
    """A model that cannot be read, or that holds something that cannot be compiled."""


class UnsupportedError(ModelError):
    """A valid model that needs an operator, a type or a mode that is not supported."""


class Kind(Enum):
    """What fusion needs to know of a node."""

    INPUT = auto()
    CONSTANT = auto()
    #: Elementwise, with broadcasting.
    MAP = auto()
    #: The same memory in another shape.
    RESHAPE = auto()
    TRANSPOSE = auto()
    #: Each element is one of the input's, or a fill value: slices, padding, gathers.
    SELECT = auto()
    #: It has loop nests of its own, and heads a task.
    HEAVY = auto()


class Table(NamedTuple):
    """A constant that depends on the open sizes. It is made when memory is planned."""

    lengths: tuple[Length, ...]
    #: Makes it from their values. With none, they are its elements.
    function: Callable[..., Any] | None
    shape: Shape
    dtype: DType

    def made(self, numbers: Sequence[int], shape: Sequence[int]) -> Array:
        """From the values of its `lengths` and its `shape`."""
        array = np.asarray(self.function(*numbers) if self.function else numbers)
        return array.astype(self.dtype.numpy).reshape(shape)


@dataclass(frozen=True, eq=False, repr=False)
class GraphNode:
    kind: Kind
    shape: Shape
    dtype: DType
    inputs: tuple[GraphNode, ...] = ()
    #: Called with a builder and a tensor for each input; gives the node's tensor.
    compute: Callable[..., Tensor] | None = None
    #: The ONNX operator types that it stands for. A change of layout stands for none.
    ops: tuple[str, ...] = ()
    #: The name of the ONNX node or input.
    name: str = ""
    #: What passes match on, such as the axes of a reduction.
    attributes: Mapping[str, Any] = field(default_factory=dict)
    value: Array | None = None
    table: Table | None = None
    #: Gives its value from those of its inputs, with nothing to compile.
    fold: Callable[..., Any] | None = None

    @property
    def op(self) -> str:
        return self.ops[0] if self.ops else ""

    @property
    def narrow(self) -> str | None:
        """The type of `NARROW` that the model gives it."""
        return self.attributes.get("narrow")

    @property
    def size(self) -> Length:
        return product(self.shape)

    @property
    def type_text(self) -> str:
        return f"{self.dtype}[{', '.join(str(shown(length)) for length in self.shape)}]"

    def tensor(self, builder: KernelBuilder, operands: Sequence[Tensor]) -> Tensor:
        assert self.compute is not None, "inputs and constants are not computed"
        return self.compute(builder, *operands)

    def __repr__(self) -> str:
        return f"<{self.op or self.kind.name} {self.name!r}: {self.type_text}>"


def supported_dtype(numpy_type: Any, what: str, may_widen: bool = False) -> DType:
    """With `may_widen`, a type of `NARROW` gives the one that holds it."""
    if may_widen and (name := np.dtype(numpy_type).name) in NARROW:
        return NARROW[name][1]
    if (dtype := find_dtype(numpy_type)) is None:
        raise UnsupportedError(f"{what} has the type {numpy_type}, which is not supported.")
    return dtype


def narrow_note(numpy_type: Any) -> dict[str, str]:
    """The attributes of a node that remember a type of `NARROW`."""
    name = np.dtype(numpy_type).name
    return {"narrow": name} if name in NARROW else {}


def constant(value: Any, name: str = "") -> GraphNode:
    array = np.asarray(value)
    dtype = supported_dtype(array.dtype, f"The constant {name!r}" if name else "A constant", True)
    note, array = narrow_note(array.dtype), array.astype(dtype.numpy, copy=False)
    return GraphNode(Kind.CONSTANT, array.shape, dtype, name=name, attributes=note, value=array)


def tabulated(table: Table) -> GraphNode:
    if not is_open(table.lengths + table.shape):
        return constant(table.made(*(fixed(x, "A length") for x in (table.lengths, table.shape))))
    return GraphNode(Kind.CONSTANT, table.shape, table.dtype, table=table)


def in_order(outputs: Iterable[GraphNode]) -> list[GraphNode]:
    """Every node that the outputs need, each after its inputs."""
    done: dict[GraphNode, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        waiting = [each for each in stack[-1].inputs if each not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


class Graph:
    def __init__(
        self,
        inputs: Mapping[str, GraphNode],
        outputs: Sequence[tuple[str, GraphNode]],
        narrow: Mapping[str, str],
    ) -> None:
        #: The types of the inputs and outputs that callers know by a type of `NARROW`.
        self.narrow = narrow
        self.inputs = dict(inputs)
        self.outputs = list(outputs)
        self.results = {node for _, node in outputs}
        self.nodes = in_order(node for _, node in outputs)
        self.users: dict[GraphNode, list[GraphNode]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                self.users[source].append(node)

    def rewritten(self, change: Callable[[GraphNode, GraphNode], GraphNode | None]) -> Graph:
        """`change(old, new)` sees each node, also with its inputs rewritten, and may replace it."""
        made: dict[GraphNode, GraphNode] = {}
        for old in self.nodes:
            inputs = tuple(made[each] for each in old.inputs)
            new = old if inputs == old.inputs else replace(old, inputs=inputs)
            made[old] = change(old, new) or new
        outputs = [(name, made[node]) for name, node in self.outputs]
        return Graph(self.inputs, outputs, self.narrow)
