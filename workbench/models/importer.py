"""An ONNX model as a graph, with every shape known and every constant folded."""

from __future__ import annotations

import numbers
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from workbench.builder.lengths import (
    Length,
    NotFixedError,
    OpenLengthError,
    Shape,
    is_open,
    shape_text,
)
from workbench.errors import ArgumentError, Error
from workbench.ir.guards import Guards
from workbench.ir.index import Index, Size
from workbench.ir.scalars import TypingError
from workbench.ir.tree import FreshNames, identifier
from workbench.models.caches import sizes_of_masks
from workbench.models.graph import (
    NARROW,
    Graph,
    GraphNode,
    Kind,
    ModelError,
    UnsupportedError,
    constant,
    narrow_note,
)
from workbench.models.onnx_call import OnnxCall, OnnxTensor, as_onnx
from workbench.models.onnx_files import read_attribute, read_tensor
from workbench.models.open_sizes import Domain
from workbench.models.operators import OPERATORS
from workbench.models.operators.elementwise import onnx_dtype

OLDEST_OPSET = 9
STANDARD_DOMAINS = ("", "ai.onnx")


def _label(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def _qualified(node: onnx.NodeProto) -> str:
    return str(node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}")


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its own functions written out where they are called."""
    if not model.functions:
        return model
    from onnx.inliner import inline_local_functions

    try:
        return inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"The model's functions cannot be inlined: {error}") from None


def unsupported_operators(model: onnx.ModelProto) -> dict[str, list[str]]:
    """The names of the nodes of each operator type that has no definition."""
    missing: dict[str, list[str]] = {}
    for node in all_nodes(_inlined(model).graph):
        if (op := _qualified(node)) not in OPERATORS:
            missing.setdefault(op, []).append(_label(node))
    return missing


def check_operators(model: onnx.ModelProto) -> None:
    if missing := unsupported_operators(model):
        lines = "".join(f"\n  {op}: {', '.join(names)}" for op, names in sorted(missing.items()))
        raise UnsupportedError(f"The model has unsupported operators, at these nodes:{lines}")


def _opset(model: onnx.ModelProto) -> int:
    """The version of the standard operators, if each one used means what it does from opset 9."""
    versions = [each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS]
    if not versions:
        raise ModelError("The model does not say which ONNX opset it uses.")
    opset = int(versions[0])

    def is_current(op: str) -> bool:
        known = onnx.defs.has(op, OLDEST_OPSET)
        return known and onnx.defs.get_schema(op, OLDEST_OPSET).since_version <= opset

    if opset < OLDEST_OPSET and not all(is_current(n.op_type) for n in all_nodes(model.graph)):
        raise UnsupportedError(
            f"The model uses opset {opset}, and the oldest supported is {OLDEST_OPSET}. "
            "Convert it with onnx.version_converter."
        )
    return opset


def _is_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _declared(info: onnx.ValueInfoProto) -> list[int | str] | None:
    """A size, or a name, for each axis. None if not even the rank is known."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in info.type.tensor_type.shape.dim
    ]


def _input_shapes(
    inputs: Sequence[onnx.ValueInfoProto], shapes: Mapping[str, Any]
) -> dict[str, Shape]:
    """A named size that one input's shape fixes holds for the other inputs too."""
    declared = {info.name: _declared(info) for info in inputs}
    names = {dim for dims in declared.values() for dim in dims or () if isinstance(dim, str)}
    sizes: dict[int | str, Length] = {}
    found: dict[str, Shape] = {}
    for name, given in shapes.items():
        if name in names and _is_size(given):
            sizes[name] = int(given)
            continue
        if name not in declared:
            raise ArgumentError(f"shapes names {name!r}, but the inputs are {', '.join(declared)}.")
        if not isinstance(given, Sequence | np.ndarray) or not all(map(_is_size, given)):
            raise ArgumentError(f"The shape of {name} must be whole numbers, not {given!r}.")
        found[name] = shape = tuple(map(int, given))
        dims = [*map(int, given)] if declared[name] is None else declared[name] or []
        pairs = list(zip(dims, shape, strict=False))
        if len(dims) != len(shape) or any(isinstance(d, int) and d != n for d, n in pairs):
            raise ArgumentError(f"The input {name} has the shape {dims}, which {shape} is not.")
        sizes |= {dim: n for dim, n in pairs if dim != "?" and dim not in sizes}
    taken = FreshNames()

    def length(name: str, axis: int, dim: int | str) -> Length:
        key = f"{name}_{axis}" if dim == "?" else dim
        if isinstance(key, str) and key not in sizes:
            sizes[key] = Index.of(Size(taken.take(identifier(key))))
        return key if isinstance(key, int) else sizes[key]

    for name, axes in declared.items():
        if name not in found and axes is None:
            raise ModelError(
                f"The model does not say how many axes its input {name} has. "
                f"Give its shape, as in shapes={{{name!r}: (1, 8)}}."
            )
        if name not in found:
            found[name] = tuple(length(name, axis, dim) for axis, dim in enumerate(axes or ()))
    return {name: found[name] for name in declared}


class _Importer:
    def __init__(self, opset: int, folder: Path | None, winograd: bool) -> None:
        self.winograd = winograd
        self.opset = opset
        self.folder = folder
        self.layouts: dict[tuple[GraphNode, tuple[int, ...]], GraphNode] = {}
        self.facts: Guards = ()
        #: The node that is being imported, for messages.
        self.about = ""

    def stored(self, graph: onnx.GraphProto, hidden: Container[str]) -> dict[str, OnnxTensor]:
        return {
            proto.name: as_onnx(constant(read_tensor(proto, self.folder), proto.name))
            for proto in graph.initializer
            if proto.name not in hidden
        }

    def graph(self, graph: onnx.GraphProto, outer: ChainMap[str, OnnxTensor]) -> list[OnnxTensor]:
        scope = outer.new_child(self.stored(graph, outer.maps[0]))
        for node in graph.node:
            self.about = about = f"{node.op_type} node {_label(node)!r}"
            try:
                self.node(node, scope)
            except (OpenLengthError, NotFixedError):
                raise
            except ModelError as error:
                error.args = (f"{about}: {error}",)
                raise
            except (
                Error,
                TypingError,
                ValueError,
                LookupError,
                TypeError,
                ArithmeticError,
            ) as error:
                shapes = ", ".join(shape_text(scope[x].shape) for x in node.input if x in scope)
                raise ModelError(f"{about}, with inputs {shapes}, is not valid: {error}") from error
        if missing := [each.name for each in graph.output if each.name not in scope]:
            raise ModelError(f"Nothing in the model computes its output {', '.join(missing)}.")
        return [scope[each.name] for each in graph.output]

    def node(self, node: onnx.NodeProto, scope: ChainMap[str, OnnxTensor]) -> None:
        if missing := [name for name in node.input if name and name not in scope]:
            raise ModelError(f"No earlier node computes its input {', '.join(missing)}.")
        call = OnnxCall(
            node.op_type,
            _label(node),
            self.opset,
            {each.name: read_attribute(each, self.folder) for each in node.attribute},
            [scope[name] if name else None for name in node.input],
            [bool(name) for name in node.output],
            lambda graph: self.graph(graph, scope),
            self.layouts,
            self.winograd,
            self.facts,
        )
        results = OPERATORS[_qualified(node)](call)
        values = [results] if isinstance(results, OnnxTensor) else results
        scope.update(zip(node.output, values, strict=False))

    def plain(self, name: str, value: OnnxTensor) -> GraphNode:
        return OnnxCall("", name, self.opset, {}, (), (), lambda _: [], self.layouts).plain(value)


def _narrow_types(graph: onnx.GraphProto) -> dict[str, str]:
    names = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in NARROW}
    codes = {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    return {tensor: names[code] for tensor, code in codes.items() if code in names}


def switch_of(graph: onnx.GraphProto, fixed: Container[str]) -> str | None:
    """The input, of one bool, that is the condition of the graph's first such `If`."""
    stored = {proto.name for proto in graph.initializer}
    flags = {
        info.name
        for info in graph.input
        if info.type.tensor_type.elem_type == onnx.TensorProto.BOOL
        and info.name not in stored
        and info.name not in fixed
    }
    tests = (name for node in graph.node if node.op_type == "If" for name in node.input[:1])
    return next((name for name in tests if name in flags), None)


def unread_inputs(graph: onnx.GraphProto, switch: str, value: bool) -> set[str]:
    """Those that are read only by the branches that a value of the switch does not take."""

    def reads(part: onnx.GraphProto, skipped: str) -> Iterator[str]:
        yield from (info.name for info in part.output)
        for node in part.node:
            yield from node.input
            for each in node.attribute:
                if each.HasField("g") and not (each.name == skipped and switch in node.input):
                    yield from reads(each.g, skipped)

    taken = reads(graph, "else_branch" if value else "then_branch")
    return {info.name for info in graph.input}.intersection(reads(graph, "")).difference(taken)


def import_graph(
    model: onnx.ModelProto,
    folder: Path | None,
    shapes: Mapping[str, Any],
    constants: Mapping[str, Any],
    winograd: bool,
    unread: Container[str] = (),
) -> tuple[Graph, Domain]:
    """The `unread` inputs are left out, so that their lengths bind nothing."""
    model = _inlined(model)
    check_operators(model)
    declared = {info.name: info for info in model.graph.input}
    if unknown := [name for name in constants if name not in declared]:
        raise ArgumentError(f"constants names {', '.join(unknown)}, which is no input.")
    for info in declared.values():
        if not info.type.HasField("tensor_type"):
            raise UnsupportedError(f"The input {info.name} is not a tensor.")
    dtypes = {
        name: onnx_dtype(info.type.tensor_type.elem_type, f"The input {name}", may_widen=True)
        for name, info in declared.items()
    }
    narrow = _narrow_types(model.graph)
    stored = {proto.name for proto in model.graph.initializer} | set(constants)
    fed = [info for name, info in declared.items() if name not in stored]
    domain = Domain({n: x for n, x in _input_shapes(fed, shapes).items() if n not in unread})
    importer = _Importer(_opset(model), folder, winograd)
    known = {
        name: as_onnx(constant(np.array(array, narrow.get(name, dtypes[name].numpy)), name))
        for name, array in constants.items()
    }
    known |= importer.stored(model.graph, known)
    while True:
        inputs = {
            n: GraphNode(Kind.INPUT, x, dtypes[n], name=n, attributes=narrow_note(narrow.get(n)))
            for n, x in domain.shapes.items()
        }
        scope = ChainMap(known | {name: as_onnx(node) for name, node in inputs.items()})
        importer.facts = domain.facts
        try:
            values = zip(model.graph.output, importer.graph(model.graph, scope), strict=True)
            outputs = [(info.name, importer.plain(info.name, value)) for info, value in values]
        except (OpenLengthError, NotFixedError) as error:
            narrower = isinstance(error, OpenLengthError) and domain.narrowed(*error.lengths)
            if not narrower:
                raise _needs_shapes(f"{importer.about}: {error}", domain) from None
            domain = narrower
        else:
            narrow |= {name: node.narrow for name, node in outputs if node.narrow}
            graph = Graph(inputs, outputs, narrow)
            return graph, replace(domain, usual=sizes_of_masks(graph, domain.typical))


def _needs_shapes(cause: str, domain: Domain) -> ModelError:
    usual = {Size(name): number for name, number in domain.typical.items()}
    example = {
        name: tuple(Index.of(length).evaluate(usual) for length in shape)
        for name, shape in domain.shapes.items()
        if is_open(shape)
    }
    return UnsupportedError(f"{cause} Fix the open dimensions, as in shapes={example}.")
