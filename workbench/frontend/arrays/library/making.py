"""Functions that make an array, or say something of one."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from workbench.builder import tensors
from workbench.builder.lengths import Shape, extreme, steps_between
from workbench.builder.tensors import Tensor
from workbench.frontend.arrays.indexing import IndexParser
from workbench.frontend.arrays.library.arranging import band, diagonal, perhaps_a_copy
from workbench.frontend.arrays.library.ufuncs import converted, tensor_of
from workbench.frontend.arrays.shapes import number_of
from workbench.frontend.arrays.table import numpy
from workbench.frontend.arrays.values import Array, Layout, Selection, computed
from workbench.ir.dtypes import DType, f64, i64
from workbench.ir.expr import Const, index_value
from workbench.ir.index import Index
from workbench.ir.scalars import Scalar, TypingError, common_type, number

GROUP = "Making"


def _filled(at: IndexParser, shape: Shape, value: Any, dtype: DType) -> Array:
    if value is not None:
        whole = Array(tensors.full(shape, 0, dtype))
        return Array(replace(at.fitting(converted(at, value, dtype), whole)[1], buffer=None))
    key = (*at.calls, at.place, "zeros")
    if key in at.findings.stored:
        return _filled(at, shape, number(0), dtype)
    made = at.allocated(at.name_for(None, "empty"), shape, dtype)
    assert made.tensor.buffer is not None
    at.unfilled[made.tensor.buffer.name] = key
    return replace(made, owner=None)


def _new(value: Any, at: IndexParser, shape: Any, dtype: Any = None) -> Array:
    return _filled(at, at.shape_of(shape), value, at.dtype_of(dtype, f64))


def _like(value: Any, at: IndexParser, a: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    x = at.as_array(a)
    lengths = x.shape if shape is None else at.shape_of(shape)
    made = _filled(at, lengths, value, at.dtype_of(dtype, x.dtype))
    return replace(made, layout=computed(made.tensor, x).layout)


for _name, _value in (("zeros", number(0)), ("ones", number(1)), ("empty", None)):
    numpy(GROUP, _name + " ndarray" * (_value is None))(partial(_new, _value))
    numpy(GROUP, f"{_name}_like")(partial(_like, _value))


@numpy(GROUP, "full")
def _full(at: IndexParser, shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    wanted = at.dtype_of(dtype, at.as_array(fill_value).dtype)
    return _filled(at, at.shape_of(shape), fill_value, wanted)


@numpy(GROUP, "full_like")
def _full_like(at: IndexParser, a: Any, fill_value: Any, dtype: Any = None) -> Array:
    return _like(fill_value, at, a, dtype)


@numpy(GROUP, "copy")
def _copy(at: IndexParser, a: Any) -> Any:
    return a if isinstance(a, Selection) else _array(at, a)


@numpy(GROUP, methods="copy")
def _copy_method(at: IndexParser, a: Any) -> Any:
    return replace(_array(at, a), layout=Layout.DENSE) if isinstance(a, Array) else a


@numpy(GROUP, "array")
def _array(at: IndexParser, object: Any, dtype: Any = None) -> Array:
    x = at.as_array(object)
    wanted = at.dtype_of(dtype, x.dtype)
    if x.owner is None and x.tensor.buffer and wanted is x.dtype:
        return x
    return computed(tensor_of(at, x, wanted), x)


@numpy(GROUP, "asarray")
def _as_array(at: IndexParser, a: Any, dtype: Any = None) -> Array:
    is_kept = isinstance(a, Array) and at.dtype_of(dtype, a.dtype) is a.dtype
    return a if is_kept else _array(at, a, dtype)


@numpy(GROUP, "ascontiguousarray")
def _contiguous(at: IndexParser, a: Any, dtype: Any = None) -> Array:
    x = _as_array(at, a, dtype)
    if x.layout is not Layout.DENSE and x.owner:
        x = perhaps_a_copy(at, x)
    return replace(x if x.rank else x.view(x.tensor[None]), layout=Layout.DENSE)


@numpy(GROUP, "identity")
def _identity(at: IndexParser, n: Any, dtype: Any = None) -> Array:
    return _eye(at, n, dtype=dtype)


@numpy(GROUP, "eye")
def _eye(at: IndexParser, N: Any, M: Any = None, k: Any = None, dtype: Any = None) -> Array:
    shape, offset = at.shape_of((N, N if M is None else M)), 0 if k is None else at.position(k)
    return Array(tensors.cast(band(shape, offset, offset), at.dtype_of(dtype, f64)))


def _counting(length: Any) -> Tensor:
    return Tensor((length,), i64, lambda position: index_value(position[0]))


@numpy(GROUP, "arange")
def _arange(
    at: IndexParser, start: Any, stop: Any = None, step: Any = None, dtype: Any = None
) -> Array:
    first, last = map(at.scalar, (number(0), start) if stop is None else (start, stop))
    stride = number(1) if step is None else at.scalar(step)
    if all(each.dtype.is_integer for each in (first, last, stride)):
        by, begin = at.whole(stride, "the step of arange"), at.position(first)
        if not by:
            raise TypingError("the step of arange cannot be 0")
        count = at.affine(steps_between(begin, at.position(last), by), "this length")
        length = at.length(number_of(count if at.always(count) else extreme("max", count, 0)))
        values = Tensor((length,), i64, lambda position: index_value(begin + position[0] * by))
        return Array(tensors.cast(values, at.dtype_of(dtype, i64)))
    numbers = [x.expr.value for x in (first, last, stride) if isinstance(x.expr, Const)]
    if len(numbers) < 3 or not numbers[2] or not all(map(math.isfinite, numbers)):
        raise TypingError(
            "the length of this depends on floats; write start + step * np.arange(count)"
        )
    counted = _counting(max(math.ceil((numbers[1] - numbers[0]) / numbers[2]), 0))
    wanted = at.dtype_of(dtype, f64)
    begun, following = wanted(numbers[0]), wanted(numbers[0] + numbers[2])
    return Array(tensors.cast(counted * (following - begun).item() + begun.item(), wanted))


@numpy(GROUP, "linspace")
def _linspace(
    at: IndexParser,
    start: Any,
    stop: Any,
    num: Any = None,
    endpoint: Any = True,
    *,
    dtype: Any = None,
) -> Array:
    ends = [at.scalar(start), at.scalar(stop)]
    working = reduce(
        lambda x, y: Scalar(x.cast(common_type(x, y)), x.weak and y.weak), ends, number(0.0)
    )
    first, last = (tensor_of(at, each, working.dtype) for each in ends)
    length = 50 if num is None else at.length(num)
    has_end, turn = at.flag(endpoint, "endpoint"), _counting(length)
    steps = tensors.maximum(Index.of(length) - has_end, 1)
    values = tensors.cast(turn, working.dtype) * ((last - first) / steps) + first
    values = tensors.where(turn == steps, last, values) if has_end else values
    wanted = at.dtype_of(dtype, working.dtype)
    return Array(
        tensors.cast(values if wanted.is_float else tensors.unary("floor", values), wanted)
    )


@numpy(GROUP, "meshgrid")
def _meshgrid(at: IndexParser, *xi: Any, indexing: Any = "xy") -> tuple[Array, ...]:
    arrays = [*map(at.as_array, xi)]
    if any(x.rank != 1 for x in arrays) or indexing not in ("xy", "ij"):
        raise TypingError('meshgrid takes vectors, and indexing is "xy" or "ij"')
    axes = list(range(len(arrays)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    shape = tuple(arrays[axis].shape[0] for axis in axes)

    def spread(x: Array, axis: int) -> Array:
        return Array(Tensor(shape, x.dtype, lambda position: x.tensor.at([position[axis]])))

    return tuple(map(spread, arrays, axes))


@numpy(GROUP, methods="fill")
def _fill(at: IndexParser, a: Any, value: Any) -> None:
    at.write(*at.fitting(at.scalar(value), at.as_array(a)))


@numpy(GROUP, "fill_diagonal")
def _fill_diagonal(at: IndexParser, a: Any, val: Any) -> None:
    at.write(*at.fitting(val, diagonal(at, a)))


@numpy("Asking", "shape")
def shape_of(at: IndexParser, a: Any) -> tuple[Scalar, ...]:
    return tuple(map(number_of, at.as_array(a).shape))


@numpy("Asking", methods="item")
def _item(at: IndexParser, a: Any) -> Scalar:
    x = at.scalar(a)
    return Scalar(x.cast(f64 if x.dtype.is_float else i64 if x.dtype.is_integer else x.dtype), True)


@numpy("Asking", "finfo iinfo")
def _limits(at: IndexParser, dtype: Any) -> Any:
    wanted = at.dtype_of(dtype)
    return wanted.precision if wanted.is_float else np.iinfo(wanted.numpy)
