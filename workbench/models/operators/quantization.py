"""ONNX operators that go between floats and integers, and multiply the integers."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx

from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import are_equal, shape_text
from workbench.builder.reductions import reduced
from workbench.builder.tensors import Tensor, cast, maximum, minimum, where, widened
from workbench.builder.views import axis_of
from workbench.ir.dtypes import DType, f32, i8, i32, u8
from workbench.models.graph import (
    NARROW,
    GraphNode,
    Kind,
    ModelError,
)
from workbench.models.onnx_call import OnnxCall, OnnxTensor, Results, as_onnx, operator
from workbench.models.operators.elementwise import onnx_dtype
from workbench.models.operators.networks import channels_last, sliding_window
from workbench.models.quantized import (
    Quantized,
    dequantized,
    integer_convolution,
    integer_product,
    unless_zero,
)
from workbench.ops.quantized import rounded, rounded_to_float


def _with_factors(call: OnnxCall) -> Quantized:
    """The first input, with the scale and zero point that follow it in the same layout."""
    x, block = call[0], call.attribute("block_size", 0)
    blocks = [1] * x.rank

    def fitted(factor: OnnxTensor) -> GraphNode:
        if factor.node.size == 1:
            return call.reshaped(factor.node, [1] * x.rank, True)
        axis = axis_of(call.attribute("axis", 1), x.rank)
        wanted = [x.shape[axis]]
        if block > 0:
            wanted = [-(-n // block) if each == axis else n for each, n in enumerate(x.shape)]
            blocks[x.stored(axis)] = block
        if not are_equal(factor.shape, wanted):
            raise ModelError(
                f"Its scale and zero point must have one element or the shape "
                f"{shape_text(wanted)}, not {shape_text(factor.shape)}."
            )
        return call.arranged(factor if block > 0 else call.along(factor, axis, x.rank), x.order)

    scale, zero = fitted(call[1]), call.optional(2)
    return Quantized(x.node, scale, unless_zero(zero and fitted(zero)), tuple(blocks))


def _chosen_type(call: OnnxCall, name: str, default: DType) -> DType:
    code = call.attribute(name, 0)
    return onnx_dtype(code, f"Its {name}") if code else default


@operator("DequantizeLinear")
def dequantize(call: OnnxCall) -> OnnxTensor:
    if not (call[0].dtype.is_integer or call[0].node.narrow):
        raise ModelError(f"It takes floats of at most 8 bits or integers, not {call[0].dtype}.")
    dtype = _chosen_type(call, "output_dtype", call[1].dtype)
    return OnnxTensor(dequantized(call, _with_factors(call), dtype), call[0].order)


@operator("QuantizeLinear")
def quantize(call: OnnxCall) -> OnnxTensor:
    name = "uint8"
    if code := call.attribute("output_dtype", 0):
        name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    elif given := call.optional(2):
        name = given.node.narrow or given.dtype.numpy_name
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))
    dtype = onnx_dtype(code, "Its result", may_widen=True)
    if name not in NARROW and (not dtype.is_integer or dtype.bytes > 2):
        raise ModelError(
            f"Its result must be integers of at most 16 bits or floats of at most 8, not {name}."
        )
    saturates = bool(call.attribute("saturate", 1))
    division = _chosen_type(call, "precision", call[1].dtype if call[1].dtype.is_float else f32)
    source = _with_factors(call)

    def compute(builder: KernelBuilder, x: Tensor, *factors: Tensor) -> Tensor:
        scale, zero = source.spread(factors, x)
        steps = cast(x, division) / cast(scale, division)
        if dtype.is_integer:
            limits = ml_dtypes.iinfo(name)  # type: ignore[no-untyped-call]
            return rounded(steps, zero, dtype, (limits.min, limits.max))
        steps = builder.store("Steps", widened(steps if zero is None else steps + zero))
        return cast(rounded_to_float(steps, name, saturates), dtype)

    kind = Kind.MAP if dtype.is_integer else Kind.HEAVY
    node = call.add(kind, source.nodes, compute, narrow=name if name in NARROW else None)
    return OnnxTensor(node, call[0].order)


def _scale_and_zero(builder: KernelBuilder, x: Tensor) -> Tensor:
    """The two floats that spread the values of `x`, and 0, over the range of a byte."""
    x = builder.cheap("Z", x)
    low = minimum(reduced(builder, "Low", "min", x, range(x.rank)), 0.0)
    high = maximum(reduced(builder, "High", "max", x, range(x.rank)), 0.0)
    scale = where(high == low, 1.0, (high - low) / 255.0)
    both = builder.temporary("Factors", [2], f32)
    builder.fill(both[0], scale)
    builder.fill(both[1], rounded(-low / scale, None, f32, u8.limits))
    return both


@operator("DynamicQuantizeLinear")
def quantize_dynamically(call: OnnxCall) -> Results:
    x = call[0]
    if x.dtype is not f32:
        raise ModelError(f"It takes f32, not {x.dtype}.")
    both = call.add(Kind.HEAVY, [x.node], _scale_and_zero)
    values = call.add(
        Kind.MAP, [x.node, both], lambda _, t, by: rounded(t / by[0], by[1], u8, u8.limits)
    )
    scale = call.add(Kind.SELECT, [both], lambda _, by: by[0])
    zero = call.add(Kind.SELECT, [both], lambda _, by: cast(by[1], u8))
    return OnnxTensor(values, x.order), as_onnx(scale), as_onnx(zero)


def _bytes(call: OnnxCall, position: int) -> OnnxTensor:
    if call[position].dtype not in (i8, u8):
        raise ModelError(f"Its input {position} must be i8 or u8, not {call[position].dtype}.")
    return call[position]


def _per_line(call: OnnxCall, position: int, summed: int) -> GraphNode | None:
    """A scale or zero point of a matrix, shaped to broadcast across its axis `summed`."""
    if (given := call.optional(position)) is None:
        return None
    node = call.plain(given)
    if node.size == 1:
        return call.reshaped(node, (), True)
    if given.rank == 1:
        return call.reshaped(node, (node.size, 1), True) if summed == -1 else node
    if given.shape[summed] != 1:
        raise ModelError(
            f"Its input {position}, of shape {shape_text(given.shape)}, varies along the sum."
        )
    return node


def _matrix_sums(call: OnnxCall, second: int, zeros: tuple[int, int]) -> OnnxTensor:
    a, b = call.plain(_bytes(call, 0)), call.plain(_bytes(call, second))
    return integer_product(call, a, b, _per_line(call, zeros[0], -1), _per_line(call, zeros[1], -2))


def _window_sums(call: OnnxCall, second: int, zeros: tuple[int, int]) -> OnnxTensor:
    _bytes(call, 0)
    x, w = OnnxTensor(*channels_last(call)), call.plain(_bytes(call, second))
    own, theirs = (each and each.node for each in map(call.optional, zeros))
    return integer_convolution(call, x, w, (own, theirs), sliding_window(call, w.shape[2:]))


def _requantized(
    call: OnnxCall, sums: OnnxTensor, first: OnnxTensor, second: OnnxTensor
) -> OnnxTensor:
    dtype = call[7].dtype
    factor = call.map(lambda a, b, y: a * b / y, first, second, call[6], dtype=f32)
    return call.map(
        lambda x, by, zero: rounded(cast(x, f32) * by, zero, dtype, dtype.limits),
        sums,
        factor,
        call[7],
        dtype=dtype,
    )


@operator("MatMulInteger")
def integer_matmul(call: OnnxCall) -> OnnxTensor:
    return _matrix_sums(call, 1, (2, 3))


@operator("QLinearMatMul")
def quantized_matmul(call: OnnxCall) -> OnnxTensor:
    first, second = (_per_line(call, n, axis) or call[n].node for n, axis in ((1, -1), (4, -2)))
    return _requantized(call, _matrix_sums(call, 3, (2, 5)), as_onnx(first), as_onnx(second))


@operator("ConvInteger")
def integer_conv(call: OnnxCall) -> OnnxTensor:
    return _window_sums(call, 1, (2, 3))


@operator("QLinearConv")
def quantized_conv(call: OnnxCall) -> OnnxTensor:
    sums = _window_sums(call, 3, (2, 5))
    if bias := call.optional(8):
        sums = call.map(lambda x, b: x + cast(b, i32), sums, call.along(bias, 1, sums.rank))
    return _requantized(call, sums, call[1], call.along(call[4], 1, sums.rank))
