"""What the definition of an ONNX operator works with: its node, and ways to extend the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench.builder import views
from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import (
    Length,
    NotFixedError,
    Shape,
    fixed,
    is_open,
    plain,
    rough,
    shape_text,
)
from workbench.builder.tensors import Tensor, broadcast, broadcast_shape, cast, widened
from workbench.ir.dtypes import DType
from workbench.ir.guards import Guards
from workbench.ir.sizes import sizes_in_expression
from workbench.models.graph import (
    GraphNode,
    Kind,
    ModelError,
    Table,
    UnsupportedError,
    constant,
    in_order,
    narrow_note,
    tabulated,
)
from workbench.models.length_arrays import MOST_LENGTHS, UndecidedError, length_array, mapped
from workbench.runtime.arguments import Array
from workbench.runtime.build import build_kernel
from workbench.target import Target

REQUIRED: Any = object()


class OnnxTensor(NamedTuple):
    """An ONNX tensor, and the layout in which it is kept.

    Axis `n` of the node is axis `order[n]` of the tensor. A layout changes only when an operator
    asks for another, so channels stay last from one convolution to the next.
    """

    node: GraphNode
    order: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return tuple(self.node.shape[self.order.index(axis)] for axis in range(self.rank))

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def stored(self, axis: int) -> int:
        """Where an axis of the tensor stands in the node."""
        return self.order.index(views.axis_of(axis, self.rank))


def as_onnx(node: GraphNode, order: Sequence[int] | None = None) -> OnnxTensor:
    return OnnxTensor(node, tuple(range(len(node.shape)) if order is None else order))


def known(array: Any) -> OnnxTensor:
    return as_onnx(constant(array))


def of_lengths(array: Array, dtype: DType) -> GraphNode:
    """The node for an array of objects that are lengths."""
    return tabulated(Table(tuple(array.ravel().tolist()), None, array.shape, dtype))


def _elements(node: GraphNode) -> Array | None:
    """The value of a constant, or of a tensor of open lengths."""
    if node.table and not node.table.function:
        return length_array(node.table.lengths, fixed(node.shape, "A list of lengths"))
    return node.value


class NotConstantError(UnsupportedError):
    """A shape or a setting that depends on the values of the model's `inputs`."""

    def __init__(self, message: str, inputs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.inputs = tuple(inputs)


Results: TypeAlias = OnnxTensor | Sequence[OnnxTensor]
Definition: TypeAlias = Callable[["OnnxCall"], Results]

#: The definition of each supported operator type. Importing `operators` fills it.
OPERATORS: dict[str, Definition] = {}


def operator(*names: str) -> Callable[[Definition], Definition]:
    """Define ONNX operator types."""

    def register(definition: Definition) -> Definition:
        OPERATORS.update(dict.fromkeys(names, definition))
        return definition

    return register


def _evaluated(node: GraphNode) -> Array:
    """The value of a node whose inputs are constants, by compiling it."""
    builder = KernelBuilder()
    operands = [builder.input("X", each.shape, each.dtype) for each in node.inputs]
    builder.output("Y", node.tensor(builder, operands))
    result = np.empty(fixed(node.shape, "The shape of a constant"), node.dtype.numpy)
    arrays = (np.array(each.value, order="C") for each in node.inputs)
    build_kernel(builder.kernel("constant"), Target("cpu", threads=1))(*arrays, result)
    return result


def folded(node: GraphNode) -> GraphNode | None:
    """The constant that a node amounts to, if its inputs are constants and no size matters."""
    if not node.compute or is_open(node.shape) or any(x.value is None for x in node.inputs):
        return None
    if _reads_sizes(node):
        return None
    with np.errstate(all="ignore"):
        value = node.fold(*(each.value for each in node.inputs)) if node.fold else _evaluated(node)
        value = np.asarray(value).astype(node.dtype.numpy, copy=False)
    return replace(constant(value), attributes=narrow_note(node.narrow))


def _reads_sizes(node: GraphNode) -> bool:
    if node.kind is not Kind.SELECT:
        return False
    builder = KernelBuilder()
    result = node.tensor(builder, [builder.input("X", x.shape, x.dtype) for x in node.inputs])
    return any(sizes_in_expression(builder.sample(result)))


@dataclass
class OnnxCall:
    """One ONNX node that is being imported."""

    op: str
    name: str
    opset: int
    attributes: Mapping[str, Any]
    inputs: Sequence[OnnxTensor | None]
    #: For each output, whether it has a name.
    wanted: Sequence[bool]
    #: Imports a graph attribute in the scope of this node.
    inline: Callable[[Any], list[OnnxTensor]]
    #: Changes of layout made so far in the model, so that each is made once.
    layouts: dict[tuple[GraphNode, tuple[int, ...]], GraphNode]
    #: Whether a convolution may use Winograd's algorithm.
    winograd: bool = False
    #: What is known of the open sizes.
    facts: Guards = ()

    def optional(self, position: int) -> OnnxTensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def __getitem__(self, position: int) -> OnnxTensor:
        if (value := self.optional(position)) is None:
            raise ModelError(f"Its input {position} is missing.")
        return value

    @property
    def given(self) -> list[OnnxTensor]:
        return [self[position] for position in range(max(len(self.inputs), 1))]

    def attribute(self, name: str, default: Any = REQUIRED) -> Any:
        if default is REQUIRED and name not in self.attributes:
            raise ModelError(f"Its attribute {name} is missing.")
        return self.attributes.get(name, default)

    def choice(self, name: str, *choices: Any) -> Any:
        """An attribute that is one of `choices`: the first, by default."""
        if (chosen := self.attribute(name, choices[0])) not in choices:
            listed = ", ".join(map(repr, choices))
            raise UnsupportedError(f"{name}={chosen!r} is not supported, only {listed}.")
        return chosen

    def lengths(self, position: int) -> Array:
        """An input that has to be known before the model runs. It may hold open lengths."""
        node = self.plain(self[position])
        if (found := _elements(node)) is not None:
            return found
        if names := [each.name for each in in_order([node]) if each.kind is Kind.INPUT]:
            raise NotConstantError(
                f"Its input {position} must be known when the model is loaded, but depends on "
                f"the values of {', '.join(names)}. Fix them with constants={{name: array}}.",
                names,
            )
        raise NotFixedError(f"Its input {position} depends on open sizes.")

    def array(self, position: int) -> Array:
        """An input whose numbers have to be known when the model is loaded."""
        if (found := self.lengths(position)).dtype == object:
            raise NotFixedError(
                f"Its input {position} must be fixed, not {shape_text(found.flat)}."
            )
        return found

    def setting(
        self, name: str, position: int, default: Any = REQUIRED, may_be_open: bool = False
    ) -> Any:
        """Numbers that older opsets give as an attribute, and newer ones as an input."""
        if self.optional(position) is None:
            return self.attribute(name, default)
        return (self.lengths if may_be_open else self.array)(position).tolist()

    def add(
        self,
        kind: Kind,
        inputs: Sequence[GraphNode],
        compute: Callable[..., Tensor],
        fold: Callable[..., Any] | None = None,
        is_layout: bool = False,
        may_fold: bool = True,
        **attributes: Any,
    ) -> GraphNode:
        """A new node. If its inputs are constants it is one too; `fold` is a short cut to that."""
        builder = KernelBuilder()
        result = compute(builder, *(builder.input("X", each.shape, each.dtype) for each in inputs))
        ops = () if is_layout else (self.op,)
        if kind in (Kind.RESHAPE, Kind.TRANSPOSE, Kind.SELECT):
            attributes |= narrow_note(inputs[0].narrow)
        node = GraphNode(
            kind,
            result.shape,
            result.dtype,
            tuple(inputs),
            compute,
            ops,
            self.name,
            attributes,
            fold=fold,
        )
        if is_open(node.shape):
            return node
        if not node.size:
            return constant(np.empty(fixed(node.shape, "A shape"), node.dtype.numpy))
        if all(each.value is not None for each in inputs):
            return (folded(node) if may_fold else None) or node
        return self._folded_lengths(node, fold) or node

    def _folded_lengths(self, node: GraphNode, fold: Callable[..., Any] | None) -> GraphNode | None:
        arrays = [x for each in node.inputs if (x := _elements(each)) is not None]
        is_wide = node.dtype.bytes >= 4
        if fold is None or len(arrays) < len(node.inputs) or rough(node.size) > MOST_LENGTHS:
            return None
        if _reads_sizes(node):
            return None
        if node.kind is Kind.MAP:
            fold = partial(mapped, self.op, self.facts, node.dtype.is_float)
        with suppress(UndecidedError, TypeError):  # The second, for open lengths as indices.
            found = np.asarray(fold(*arrays), object)
            # A narrow type might not hold a length, and a cast to bool tests it.
            if is_wide or not is_open(found.flat):
                return of_lengths(found, node.dtype)
        return None

    def reshaped(
        self, node: GraphNode, shape: Sequence[Length], is_layout: bool = False
    ) -> GraphNode:
        new: Any = tuple(map(plain, shape))
        if new == node.shape:
            return node
        return self.add(
            Kind.RESHAPE,
            [node],
            lambda _, x: views.reshape(x, new),
            lambda array: array.reshape(new),
            is_layout,
        )

    def transposed(
        self, node: GraphNode, axes: Sequence[int], is_layout: bool = False
    ) -> GraphNode:
        moved = [axis for axis in axes if node.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshaped(node, [node.shape[axis] for axis in axes], is_layout)
        return self.add(
            Kind.TRANSPOSE,
            [node],
            lambda _, x: views.transpose(x, axes),
            lambda array: array.transpose(axes),
            is_layout,
            order=tuple(axes),
        )

    def arranged(self, value: OnnxTensor, order: Sequence[int]) -> GraphNode:
        """The value in a layout, with leading axes of size 1 added if it has fewer."""
        key = (value.node, (*value.order, -1, *order))
        if key not in self.layouts:
            extra = len(order) - value.rank
            node = self.reshaped(value.node, (1,) * extra + value.node.shape, True)
            own = [*range(extra), *(axis + extra for axis in value.order)]
            self.layouts[key] = self.transposed(node, [own.index(axis) for axis in order], True)
        return self.layouts[key]

    def plain(self, value: OnnxTensor) -> GraphNode:
        """The value in ONNX's own layout."""
        return self.arranged(value, range(value.rank))

    def along(self, value: OnnxTensor, axis: int, rank: int) -> OnnxTensor:
        """A vector, shaped to broadcast along one axis of a tensor."""
        shape = [value.node.size if n == axis else 1 for n in range(rank)]
        return as_onnx(self.reshaped(self.plain(value), shape, True))

    def together(self, values: Sequence[OnnxTensor]) -> tuple[list[GraphNode], tuple[int, ...]]:
        """The values in one layout: that of the largest which is computed."""
        rank = max(each.rank for each in values)
        plain_order = tuple(range(rank))
        leaders = [each for each in values if each.rank == rank and each.node.value is None]
        order = max(leaders, key=lambda v: rough(v.node.size)).order if leaders else plain_order
        return [self.arranged(each, order) for each in values], order

    def map(
        self,
        formula: Callable[..., Tensor],
        *values: OnnxTensor,
        dtype: DType | None = None,
        fold: Callable[..., Any] | None = None,
    ) -> OnnxTensor:
        """An elementwise formula over values that broadcast. f16 is computed in f32."""
        broadcast_shape(*(each.shape for each in values))
        nodes, order = self.together(values)
        result, shape = dtype or values[0].dtype, broadcast_shape(*(x.shape for x in nodes))

        def compute(_: KernelBuilder, *operands: Tensor) -> Tensor:
            computed = cast(formula(*map(widened, operands)), result)
            return replace(broadcast(computed, shape), buffer=None)

        return OnnxTensor(self.add(Kind.MAP, nodes, compute, fold), order)

    def heavy(
        self,
        inputs: Sequence[GraphNode],
        compute: Callable[..., Tensor],
        order: Sequence[int] | None = None,
        **attributes: Any,
    ) -> OnnxTensor:
        """An operator with loops of its own, whose result has the type of its first input."""
        dtype = inputs[0].dtype

        def narrowed(builder: KernelBuilder, *operands: Tensor) -> Tensor:
            return cast(compute(builder, *operands), dtype)

        return as_onnx(self.add(Kind.HEAVY, inputs, narrowed, **attributes), order)

    def same_type(self, values: Sequence[OnnxTensor]) -> None:
        if len(types := dict.fromkeys(str(each.dtype) for each in values)) > 1:
            raise ModelError(f"Its inputs must have one type, not {' and '.join(types)}.")
