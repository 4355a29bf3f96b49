"""ONNX operators that write at places given by data, or find such places."""

from __future__ import annotations

from workbench.builder import movement
from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import are_equal, extent, extreme, shown
from workbench.builder.ordering import best_places
from workbench.builder.tensors import Tensor, cast, full, wide
from workbench.builder.views import axis_of, transpose
from workbench.ir.dtypes import i64
from workbench.models.graph import Kind, ModelError
from workbench.models.onnx_call import OnnxCall, OnnxTensor, Results, as_onnx, operator


@operator("ScatterElements", "ScatterND", "Scatter")
def scatter(call: OnnxCall) -> OnnxTensor:
    call.same_type([call[0], call[2]])
    reduction = call.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    combiner = {"none": None, "mean": "add"}.get(reduction, reduction)
    axis = None if call.op == "ScatterND" else axis_of(call.attribute("axis", 0), call[0].rank)

    def compute(builder: KernelBuilder, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        if reduction != "mean":
            return movement.scattered(builder, x, indices, updates, axis, combiner)
        total = wide(x.dtype) if x.dtype.is_float else i64
        sums = movement.scattered(
            builder, cast(x, total), indices, cast(updates, total), axis, "add"
        )
        first, each = full(x.shape, 1, total), full(updates.shape, 1, total)
        counts = movement.scattered(builder, first, indices, each, axis, "add")
        return sums / counts if total.is_float else sums // counts

    return call.heavy([call.plain(call[position]) for position in range(3)], compute)


@operator("TopK")
def top_k(call: OnnxCall) -> Results:
    x, axis = call.plain(call[0]), axis_of(call.attribute("axis", -1), call[0].rank)
    count = call.array(1).item() if call.optional(1) else call.attribute("k")
    length, best = x.shape[axis], "max" if call.attribute("largest", 1) else "min"
    if not 0 <= count <= extent(length):
        raise ModelError(f"It cannot take {count} of {shown(length)} elements.")
    are_equal([extreme("min", length, count, call.facts)], [count])  # Calls will check it.
    order = [*(n for n in range(call[0].rank) if n != axis), axis]

    def compute(builder: KernelBuilder, t: Tensor) -> Tensor:
        found = best_places(builder, transpose(t, order), count, best)
        return transpose(found, [order.index(n) for n in range(t.rank)])

    places = call.add(Kind.HEAVY, [x], compute)
    values = call.add(
        Kind.SELECT, [x, places], lambda builder, t, at: movement.taken_along(builder, t, at, axis)
    )
    return as_onnx(values), as_onnx(places)
