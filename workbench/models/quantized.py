"""Quantized tensors in a graph, and the products that read their integers directly.

`DequantizeLinear` is a node even of constants, so that a product after it can look through it.
What no product took is folded to floats afterwards, by `rewrites`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.builder import movement
from workbench.builder.kernels import KernelBuilder
from workbench.builder.tensors import Position, Tensor, cast, wide
from workbench.ir.dtypes import DType, f32, i8, i32, i64, u8
from workbench.ir.index import ZERO
from workbench.models.graph import GraphNode, Kind, constant
from workbench.models.onnx_call import OnnxCall, OnnxTensor, as_onnx
from workbench.ops import block_weights, quantized
from workbench.ops.linear import SlidingWindow
from workbench.runtime.arguments import Array

#: A column with a single scale is cut into blocks of this many weights all the same.
LONGEST_BLOCK = 128


class Quantized(NamedTuple):
    """The floats `(values - zero) * scale`. All three have one rank, and broadcast."""

    values: GraphNode
    scale: GraphNode
    zero: GraphNode | None
    #: For each axis, how many neighbours share an element of `scale` and `zero`.
    blocks: tuple[int, ...]

    @property
    def nodes(self) -> list[GraphNode]:
        return [self.values, self.scale, *([self.zero] if self.zero else [])]

    @property
    def is_constant(self) -> bool:
        return all(each.value is not None for each in self.nodes)

    def mapped(self, change: Callable[[GraphNode], GraphNode], blocks: Sequence[int]) -> Quantized:
        zero = self.zero and change(self.zero)
        return Quantized(change(self.values), change(self.scale), zero, tuple(blocks))

    def varies_only_along(self, *axes: int) -> bool:
        lengths = (n for x in self.nodes[1:] for axis, n in enumerate(x.shape) if axis not in axes)
        return set(self.blocks) <= {1} and set(lengths) <= {1}

    def spread(self, factors: Sequence[Tensor], like: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tensors of the scale and the zero point, with one of each for every element."""
        scale, *zero = (_repeated(each, self.blocks, like) for each in factors)
        return scale, zero[0] if zero else None


def unless_zero(node: GraphNode | None) -> GraphNode | None:
    return None if node is None or (node.value is not None and not node.value.any()) else node


def _repeated(x: Tensor, blocks: Sequence[int], like: Tensor) -> Tensor:
    def at(position: Position) -> Any:
        parts = zip(position, blocks, x.shape, strict=True)
        return x.at([ZERO if length == 1 else index // block for index, block, length in parts])

    return Tensor(like.shape, x.dtype, at)


def dequantized(call: OnnxCall, source: Quantized, dtype: DType) -> GraphNode:
    held = source.values.dtype
    exact = f32 if held.is_float else i32 if held.bytes < 4 else i64

    def compute(_: KernelBuilder, values: Tensor, *factors: Tensor) -> Tensor:
        scale, zero = source.spread(factors, values)
        steps = quantized.centred(values, zero, exact)
        return cast(cast(steps, wide(dtype)) * cast(scale, wide(dtype)), dtype)

    def fold(values: Array, scale: Array, zero: Any = 0) -> Any:
        return (values.astype(exact.numpy) - zero).astype(wide(dtype).numpy) * scale

    folding = fold if set(source.blocks) <= {1} else None
    is_weights = held.bytes == 1 and len(source.blocks) > 1
    return call.add(
        Kind.MAP, source.nodes, compute, folding, may_fold=not is_weights, blocks=source.blocks
    )


def quantized_source(call: OnnxCall, node: GraphNode) -> Quantized | None:
    """The bytes that a node was dequantized from, moved as it has been since."""
    moves = []
    while node.kind in (Kind.TRANSPOSE, Kind.RESHAPE):
        moves.append(node)
        node = node.inputs[0]
    if "blocks" not in node.attributes or node.inputs[0].dtype not in (i8, u8):
        return None
    values, scale, *zero = node.inputs
    found = Quantized(values, scale, zero[0] if zero else None, node.attributes["blocks"])
    for move in reversed(moves):
        if move.kind is Kind.TRANSPOSE:
            axes = move.attributes["order"]
            turn = partial(call.transposed, axes=axes, is_layout=True)
            found = found.mapped(turn, [found.blocks[axis] for axis in axes])
        elif found.varies_only_along():
            ones, values = (1,) * len(move.shape), call.reshaped(found.values, move.shape, True)
            found = found._replace(values=found.scale)
            found = found.mapped(partial(call.reshaped, shape=ones, is_layout=True), ones)
            found = found._replace(values=values)
        else:
            return None
    return found


def _signed(w: GraphNode, zero: GraphNode | None) -> tuple[GraphNode, GraphNode | None]:
    """Constant weights as the signed bytes that dot-product instructions take."""
    known = np.zeros((), np.uint8) if zero is None else zero.value
    if w.dtype is not u8 or w.value is None or known is None:
        return w, unless_zero(zero)
    w, zero = (constant(np.asarray(each ^ 128).view(np.int8)) for each in (w.value, known))
    return w, unless_zero(zero)


def _integer_sums(
    call: OnnxCall,
    function: Callable[..., Tensor],
    operands: tuple[GraphNode, GraphNode],
    zeros: tuple[GraphNode | None, GraphNode | None],
) -> GraphNode:
    w, w_zero = _signed(operands[1], zeros[1])
    given = unless_zero(zeros[0]), w_zero

    def compute(builder: KernelBuilder, x: Tensor, weights: Tensor, *rest: Tensor) -> Tensor:
        remaining = iter(rest)
        return function(builder, x, weights, *(each and next(remaining) for each in given))

    return call.add(Kind.HEAVY, [operands[0], w, *filter(None, given)], compute, is_quantized=True)


def integer_product(
    call: OnnxCall, a: GraphNode, b: GraphNode, a_zero: GraphNode | None, b_zero: GraphNode | None
) -> OnnxTensor:
    return as_onnx(_integer_sums(call, quantized.matmul, (a, b), (a_zero, b_zero)))


def integer_convolution(
    call: OnnxCall,
    x: OnnxTensor,
    w: GraphNode,
    zeros: tuple[GraphNode | None, GraphNode | None],
    window: SlidingWindow,
) -> OnnxTensor:
    """`x` is kept with its channels last."""
    x_zero, w_zero = (each and call.reshaped(each, [each.size], True) for each in zeros)
    x_zero = x_zero and call.reshaped(x_zero, (), True)
    groups = call.attribute("group", 1)
    if groups != 1 and w.value is not None and (w_zero := unless_zero(w_zero)):
        if w_zero.value is not None:
            offsets = w_zero.value.reshape(-1, *[1] * (w.value.ndim - 1))
            w, w_zero = constant(w.value.astype(np.int16) - offsets), None
    function = partial(quantized.convolution, window=window, groups=groups)
    return OnnxTensor(_integer_sums(call, function, (x.node, w), (x_zero, w_zero)), x.order)


def scaled(
    call: OnnxCall, sums: OnnxTensor, first: OnnxTensor, second: OnnxTensor, dtype: DType
) -> OnnxTensor:
    """Integer sums as the floats that they stand for."""
    factor = call.map(lambda a, b: a * b, first, second, dtype=wide(dtype), fold=np.multiply)
    return call.map(lambda x, by: cast(x, by.dtype) * by, sums, factor, dtype=dtype)


def block_product(
    call: OnnxCall,
    a: GraphNode,
    codes: GraphNode,
    scale: GraphNode,
    zero: GraphNode,
    bits: int,
    may_round: bool = False,
) -> OnnxTensor:
    compute = partial(block_weights.matmul, bits=bits, may_round=may_round)
    return call.heavy([a, codes, scale, zero], compute)


def _as_blocks(w: Quantized) -> tuple[GraphNode, GraphNode, GraphNode, int] | None:
    """A constant matrix as `block_product` takes it, in as few bits as its values need."""
    values, scale, *zeros = (np.asarray(each.value) for each in w.nodes)
    depth, columns = values.shape
    least = min(int(values.min()), 0)
    bits = 4 if int(values.max()) - least < 16 else 8
    block = min(depth + -depth % 8, LONGEST_BLOCK) if len(scale) == 1 else w.blocks[0]
    if w.blocks[1] != 1 or block % 2:
        return None
    count = -(-depth // block)
    codes = np.pad(
        (values.T - values.dtype.type(least)).view(np.uint8), [(0, 0), (0, -depth % block)]
    )
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    zero: Any = (zeros[0] if zeros else np.zeros((), np.int16)).astype(np.int16) - least
    zero = zero.flat[0] if zero.min() == zero.max() else np.broadcast_to(zero.T, (columns, count))
    scale = np.broadcast_to(scale.T, (columns, count))
    return constant(codes.reshape(columns, count, -1)), constant(scale), constant(zero), bits


def fused_product(call: OnnxCall, a: GraphNode, b: GraphNode) -> OnnxTensor | None:
    """`a @ b` on the integers behind one or both, if their scales allow that."""
    if not a.shape or len(b.shape) < 2 or (w := quantized_source(call, b)) is None:
        return None
    x = quantized_source(call, a) if len(a.shape) > 1 else None
    if x and x.varies_only_along(len(a.shape) - 2) and w.varies_only_along(len(b.shape) - 1):
        sums = integer_product(call, x.values, w.values, x.zero, w.zero)
        return scaled(call, sums, as_onnx(x.scale), as_onnx(w.scale), a.dtype)
    if len(b.shape) == 2 and w.is_constant and a.shape[-1] == b.shape[0]:
        if parts := _as_blocks(w):
            return block_product(call, a, *parts)
    return None


def fused_convolution(
    call: OnnxCall, x: OnnxTensor, w: GraphNode, window: SlidingWindow
) -> OnnxTensor | None:
    data, weights = quantized_source(call, x.node), quantized_source(call, w)
    if not (data and weights and data.varies_only_along() and weights.varies_only_along(0)):
        return None
    values, zeros = OnnxTensor(data.values, x.order), (data.zero, weights.zero)
    sums = integer_convolution(call, values, weights.values, zeros, window)
    by_filter = call.along(as_onnx(weights.scale), 1, x.rank)
    return scaled(call, sums, as_onnx(data.scale), by_filter, x.dtype)


def fused_look_up(call: OnnxCall, table: GraphNode, rows: GraphNode) -> OnnxTensor | None:
    """Rows of a quantized table, of which only those are dequantized."""
    found = quantized_source(call, table) if len(table.shape) == 2 else None
    if found is None or found.blocks[0] != 1:
        return None

    def chosen(node: GraphNode) -> GraphNode:
        if node.shape[0] == 1 and node is not found.values:
            return call.reshaped(node, (*[1] * len(rows.shape), node.shape[1]), True)
        return call.add(Kind.SELECT, [node, rows], partial(movement.taken, axis=0))

    blocks = (*[1] * len(rows.shape), found.blocks[1])
    return as_onnx(dequantized(call, found.mapped(chosen, blocks), table.dtype))
