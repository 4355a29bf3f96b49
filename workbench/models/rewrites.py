"""Rewrites of a graph: folding batch norm, and recognising operators that were written out.

`listed` holds the operator types of a tuning list. No rewrite hides one of them inside an
operator that is not listed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from workbench.builder.kernels import KernelBuilder
from workbench.builder.tensors import Tensor, cast, widened
from workbench.models.graph import Graph, GraphNode, Kind, constant
from workbench.models.onnx_call import folded
from workbench.ops import statistics
from workbench.ops.activations import activated

#: A name that captures a node, a number that matches a constant, an operator type with patterns
#: for its inputs, or a list of alternatives.
Pattern: TypeAlias = str | float | tuple[Any, ...] | list[Any]
#: The nodes captured by name, and the operators that the pattern covers.
Found: TypeAlias = tuple[dict[str, GraphNode], tuple[GraphNode, ...]]


def _scalar(node: GraphNode) -> float | None:
    return float(node.value.item()) if node.value is not None and node.size == 1 else None


def _matches(pattern: Pattern, node: GraphNode, found: Found) -> Iterator[Found]:
    named, covered = found
    if isinstance(pattern, list):
        for alternative in pattern:
            yield from _matches(alternative, node, found)
    elif isinstance(pattern, str):
        if named.get(pattern, node) is node:
            yield {**named, pattern: node}, covered
    elif isinstance(pattern, tuple):
        op, *parts = pattern
        if node.ops == (op,) and len(parts) == len(node.inputs):
            for inputs in [node.inputs, node.inputs[::-1]][: 2 if op in ("Add", "Mul") else 1]:
                partial = [(named, (node, *covered))]
                for part, source in zip(parts, inputs, strict=True):
                    partial = [new for old in partial for new in _matches(part, source, old)]
                yield from partial
    elif (number := _scalar(node)) is not None and math.isclose(number, pattern, rel_tol=1e-6):
        yield found


def _halved_product(gate: Pattern) -> Pattern:
    """`0.5 * x * (1 + gate)`, grouped in any way."""
    opened = ("Add", gate, 1.0)
    return [
        ("Mul", ("Mul", "x", opened), 0.5),
        ("Mul", ("Mul", "x", 0.5), opened),
        ("Mul", ("Mul", opened, 0.5), "x"),
    ]


_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_SQUARE = [("Pow", _CENTRED, 2.0), ("Mul", _CENTRED, _CENTRED)]
_DEVIATION = ("Sqrt", ("Add", ("ReduceMean", _SQUARE), "epsilon"))
_SHIFTED = ("Sub", "x", ("ReduceMax", "x"))
_POWERS = ("Exp", _SHIFTED)
_CUBE = [("Pow", "x", 3.0), ("Mul", ("Mul", "x", "x"), "x")]
_SCALED = [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))]
_CUBIC = ("Mul", ("Add", "x", ("Mul", _CUBE, 0.044715)), math.sqrt(2 / math.pi))

#: Each formula is given the builder, `x`, the axes that are reduced, and epsilon.
Formula: TypeAlias = Callable[[KernelBuilder, Tensor, Any, Any], Tensor]
PATTERNS: list[tuple[str, Pattern, Formula]] = [
    (
        "LayerNormalization",
        [("Div", _CENTRED, _DEVIATION), ("Mul", _CENTRED, ("Reciprocal", _DEVIATION))],
        statistics.standardised,
    ),
    (
        "Softmax",
        [
            ("Div", _POWERS, ("ReduceSum", _POWERS)),
            ("Div", ("Exp", "x"), ("ReduceSum", ("Exp", "x"))),
        ],
        lambda builder, x, axes, _: statistics.softmax(builder, x, axes),
    ),
    (
        "LogSoftmax",
        ("Sub", _SHIFTED, ("Log", ("ReduceSum", _POWERS))),
        lambda builder, x, axes, _: statistics.softmax(builder, x, axes, is_log=True),
    ),
    ("Gelu", _halved_product(("Erf", _SCALED)), lambda _, x, *__: activated(widened(x), "gelu")),
    (
        "Gelu",
        _halved_product(("Tanh", _CUBIC)),
        lambda _, x, *__: activated(widened(x), "gelu_tanh"),
    ),
]


def _may_merge(ops: tuple[str, ...], listed: Collection[str]) -> bool:
    return ops[0] in listed or not any(op in listed for op in ops)


def _as_one(node: GraphNode, op: str, formula: Formula, match: Found) -> GraphNode | None:
    """The one node that a match amounts to, if its reductions agree and nothing broadcasts."""
    named, covered = match
    reduced = {each.attributes.get("axes") for each in covered if each.kind is Kind.HEAVY}
    epsilon = _scalar(named["epsilon"]) if "epsilon" in named else 0.0
    if len(reduced) > 1 or None in reduced or epsilon is None or named["x"].shape != node.shape:
        return None
    axes = next(iter(reduced), None)
    return replace(
        node,
        kind=Kind.HEAVY if reduced else Kind.MAP,
        inputs=(named["x"],),
        compute=lambda builder, x: cast(formula(builder, x, axes, epsilon), node.dtype),
        ops=tuple(dict.fromkeys([op, *(each.op for each in covered)])),
    )


def _recognised(node: GraphNode, listed: Collection[str]) -> GraphNode | None:
    for op, pattern, formula in PATTERNS if node.kind is Kind.MAP and node.dtype.is_float else ():
        for match in _matches(pattern, node, ({}, ())):
            if (found := _as_one(node, op, formula, match)) and _may_merge(found.ops, listed):
                return found
    return None


def _folded_batch_norm(norm: GraphNode, listed: Collection[str]) -> GraphNode | None:
    """A convolution and the batch norm of its channels, as one convolution."""
    conv, *factors = norm.inputs
    ops = (*conv.ops, *norm.ops)
    if conv.op != "Conv" or conv.kind is not Kind.HEAVY or not _may_merge(ops, listed):
        return None
    if conv.dtype.bytes < 4 or any(each.shape[-1] != each.size for each in factors):
        return None
    arrays = [each.value for each in (*factors, *conv.inputs[1:]) if each.value is not None]
    if len(arrays) < len(factors) + len(conv.inputs) - 1:
        return None
    mean, scale, shift = (np.ravel(each).astype(np.float64) for each in arrays[:3])
    weights, *bias = arrays[3:]
    with np.errstate(all="ignore"):
        scaled = weights * scale.astype(weights.dtype).reshape(-1, *[1] * (weights.ndim - 1))
        offset = ((sum(bias) - mean) * scale + shift).astype(weights.dtype)
    offset = np.broadcast_to(offset, len(weights))
    return replace(conv, inputs=(conv.inputs[0], constant(scaled), constant(offset)), ops=ops)


def simplified(graph: Graph, listed: Collection[str] = ()) -> Graph:
    def change(old: GraphNode, new: GraphNode) -> GraphNode | None:
        if value := folded(new):  # Quantized weights that no product took, and what follows them.
            return value
        if old.op == "BatchNormalization" and len(old.inputs) == 4:
            is_private = graph.users[old.inputs[0]] == [old] and old.inputs[0] not in graph.results
            return _folded_batch_norm(new, listed) if is_private else None
        return _recognised(new, listed)

    return graph.rewritten(change)
