"""The operators of ONNX Runtime's own domain that its quantizers write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import are_equal, fixed
from workbench.builder.tensors import Position, Tensor, cast
from workbench.builder.views import axis_of, reshape
from workbench.ir.dtypes import u8
from workbench.ir.expr import Expr
from workbench.models.graph import GraphNode, Kind, ModelError, UnsupportedError, constant
from workbench.models.onnx_call import OPERATORS, OnnxCall, OnnxTensor, as_onnx, known, operator
from workbench.models.quantized import block_product
from workbench.ops.block_weights import field


def _standard(
    call: OnnxCall, op: str, inputs: Sequence[OnnxTensor | None], **attributes: Any
) -> OnnxTensor:
    """A standard operator, as a part of this one."""
    result = OPERATORS[op](replace(call, op=op, inputs=inputs, attributes=attributes))
    assert isinstance(result, OnnxTensor)
    return result


def _floats(call: OnnxCall, first: int, **attributes: Any) -> OnnxTensor:
    """An input, dequantized by the two after it."""
    inputs = [call[first], call[first + 1], call.optional(first + 2)]
    return _standard(call, "DequantizeLinear", inputs, **attributes)


def _bytes(call: OnnxCall, x: OnnxTensor, scale: int) -> OnnxTensor:
    """The result, quantized by an input and the one after it."""
    zero = call.optional(scale + 1) or known(call[0].dtype(0))
    return _standard(call, "QuantizeLinear", [x, call[scale], zero])


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def quantized_pair(call: OnnxCall) -> OnnxTensor:
    op = call.op.removeprefix("QLinear")
    return _bytes(call, _standard(call, op, [_floats(call, 0), _floats(call, 3)]), 6)


@operator("com.microsoft.QLinearGlobalAveragePool")
def quantized_mean(call: OnnxCall) -> OnnxTensor:
    call.choice("channels_last", 0)
    return _bytes(call, _standard(call, "GlobalAveragePool", [_floats(call, 0)]), 3)


@operator("com.microsoft.QGemm")
def quantized_gemm(call: OnnxCall) -> OnnxTensor:
    inputs = [_floats(call, 0), _floats(call, 3, axis=0 if call.attribute("transB", 0) else 1)]
    if bias := call.optional(6):
        inputs.append(
            call.map(
                lambda x, a, b: cast(x, a.dtype) * a * b,
                bias,
                call[1],
                call[4],
                dtype=call[1].dtype,
            )
        )
    y = _standard(call, "Gemm", inputs, **call.attributes, beta=call.attribute("alpha", 1))
    return _bytes(call, y, 7) if call.optional(7) else y


def _unpacked(call: OnnxCall, packed: GraphNode, bits: int, shape: tuple[int, int]) -> GraphNode:
    """Numbers that share their bytes, as a byte each."""
    rows, count = shape
    fields = 8 // bits

    def compute(_: KernelBuilder, x: Tensor) -> Tensor:
        x = reshape(x, (rows, -(-count // fields)))

        def at(position: Position) -> Expr:
            row, n = position
            return cast(field(x[row, n // fields], n % fields, bits), u8).at(())

        return Tensor(shape, u8, at)

    return call.add(Kind.SELECT, [packed], compute)


@operator("com.microsoft.MatMulNBits")
def matmul_of_blocks(call: OnnxCall) -> OnnxTensor:
    depth, columns, block = (call.attribute(name) for name in ("K", "N", "block_size"))
    bits, _ = call.choice("bits", 4, 8, 2), call.choice("weight_prepacked", 0)
    a, shape = call.plain(call[0]), (columns, -(-depth // block))
    if call.optional(4):
        raise UnsupportedError("Weights that are reordered by g_idx are not supported.")
    if call[1].dtype is not u8 or not are_equal(a.shape[-1:], [depth]):
        raise ModelError(f"It multiplies rows of K={depth} elements by weights packed in u8.")
    codes = call.reshaped(call.plain(call[1]), (*shape, block * bits // 8), True)
    scale, zero = call.reshaped(call.plain(call[2]), shape, True), constant(np.uint8(1 << bits - 1))
    if given := call.optional(3):
        zero = call.plain(given)
        zero = _unpacked(call, zero, bits, shape) if zero.dtype is u8 else zero
        zero = call.reshaped(zero, shape, True)
    result = block_product(
        call, a, codes, scale, zero, bits, call.attribute("accuracy_level", 0) == 4
    )
    return call.map(lambda x, bias: x + bias, result, call[5]) if call.optional(5) else result


@operator("com.microsoft.GatherBlockQuantized")
def gather_of_blocks(call: OnnxCall) -> OnnxTensor:
    table, scale, zero = call[0], call[2], call.optional(3)
    axis, bits = (
        axis_of(call.attribute("quantize_axis", 1), table.rank),
        call.choice("bits", 4, 8, 2),
    )
    if not table.node.narrow:
        if table.dtype is not u8 or (table.rank, axis) != (2, 1):
            raise UnsupportedError("It takes 4-bit integers, or a matrix packed in u8 by rows.")
        rows, size, count = fixed([*table.shape, scale.shape[-1]], "The shape of its table")
        table = as_onnx(_unpacked(call, call.plain(table), bits, (rows, size * 8 // bits)))
        middle = np.broadcast_to(np.uint8(1 << bits - 1), (rows, count))
        zero = (
            as_onnx(_unpacked(call, call.plain(zero), bits, (rows, count)))
            if zero
            else known(middle)
        )
    block = call.attribute("block_size", 128)
    floats = _standard(call, "DequantizeLinear", [table, scale, zero], axis=axis, block_size=block)
    return _standard(call, "Gather", [floats, call[1]], axis=call.attribute("gather_axis", 0))
