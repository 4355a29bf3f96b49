"""Reductions and running sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.builder import tensors
from workbench.builder.lengths import product, unclamped
from workbench.builder.nests import identity
from workbench.builder.reductions import position_of, reduced, spread
from workbench.builder.tensors import Tensor
from workbench.errors import ArgumentError
from workbench.frontend.arrays.indexing import IndexParser
from workbench.frontend.arrays.library.arranging import cut, ravel
from workbench.frontend.arrays.library.ufuncs import tensor_of
from workbench.frontend.arrays.shapes import number_of
from workbench.frontend.arrays.table import numpy
from workbench.frontend.arrays.values import Array, Selection, computed
from workbench.ir.dtypes import BY_NAME, DType, boolean, f64, i64
from workbench.ir.expr import call, const, index_value
from workbench.ir.scalars import Scalar, TypingError

GROUP = "Reductions"


class _Terms(NamedTuple):
    """What a reduction runs over."""

    x: Array
    axes: Sequence[int]
    #: Of a selection: which elements count.
    mask: Tensor | None
    keeps_axes: bool

    def combined(self, at: IndexParser, word: str, combiner: str, terms: Tensor) -> Tensor:
        if self.mask is not None:
            terms = tensors.where(self.mask, terms, identity(combiner, terms.dtype))
        if not self.axes:
            return replace(terms, buffer=None)
        with at.nests() as nests:
            made = reduced(nests, at.name_for(self.x, word), combiner, terms, self.axes)
        at.unclaimed = made
        return made

    def counted(self, at: IndexParser) -> Tensor:
        if self.mask is None:
            return tensors.as_tensor(number_of(product(self.x.shape[n] for n in self.axes)))
        return self.combined(at, "count", "add", tensors.full(self.x.shape, 1, i64))

    def mean(self, at: IndexParser, word: str, terms: Tensor, fewer: Any = None) -> Tensor:
        total, count = self.combined(at, word, "add", terms), self.counted(at)
        if fewer is not None:
            count = tensors.maximum(count - at.as_array(fewer).tensor, 0)
        return total / tensors.cast(count, total.dtype)

    def result(self, value: Tensor, dtype: DType) -> Array:
        value = tensors.cast(value, dtype)
        if self.keeps_axes:
            value = value[*(None if n in self.axes else slice(None) for n in range(self.x.rank))]
        return computed(value, self.x)


def _terms(at: IndexParser, a: Any, axis: Any, keepdims: Any) -> _Terms:
    keeps_axes = at.flag(keepdims, "keepdims")
    if not isinstance(a, Selection):
        x = at.as_array(a)
        return _Terms(x, sorted(at.axes(axis, x.rank)), None, keeps_axes)
    axes = sorted(at.axes(axis, a.values.rank - a.axes + 1))
    if axes[:1] != [0] or (keeps_axes and a.axes > 1):
        at.as_array(a)
    own = [*range(a.axes), *(each + a.axes - 1 for each in axes[1:])]
    return _Terms(a.values, own, a.mask.tensor, keeps_axes)


def _sum_type(at: IndexParser, x: Array, dtype: Any) -> DType:
    return at.dtype_of(dtype, BY_NAME[np.zeros(0, x.dtype.numpy).sum().dtype.name])


def _total(
    combiner: str,
    at: IndexParser,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
) -> Array:
    terms = _terms(at, a, axis, keepdims)
    wanted, word = _sum_type(at, terms.x, dtype), "sum" if combiner == "add" else "product"
    return terms.result(terms.combined(at, word, combiner, tensor_of(at, terms.x, wanted)), wanted)


def _require_elements(at: IndexParser, terms: _Terms, what: str) -> None:
    """numpy raises for the extreme of nothing. Where only a run can tell, the kernel does."""
    for length in (unclamped(terms.x.shape[axis]) for axis in terms.axes):
        if not at.always(length - 1):
            if at.assumed.here(length) is not None:
                raise ArgumentError(f"an empty array has no {what}")
            at.require(call("lt", const(0, i64), index_value(length)), f"{what}_of_nothing")
    if terms.mask is not None:
        every = terms._replace(axes=range(terms.x.rank), mask=None)
        at.require(every.combined(at, "any", "max", terms.mask).at(()), f"{what}_of_nothing")


def _extreme(op: str, at: IndexParser, a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    terms = _terms(at, a, axis, keepdims)
    wanted, at.wanted = at.wanted, ""
    _require_elements(at, terms, op)
    at.wanted = wanted
    return terms.result(terms.combined(at, op, op, terms.x.tensor), terms.x.dtype)


def _place(op: str, at: IndexParser, a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    terms = _terms(at, at.as_array(a), axis, keepdims)
    _require_elements(at, terms, f"arg{op}")
    names = f"{terms.x.name or 'array'}_{op}", at.name_for(terms.x, f"arg{op}")
    values = at.cheap(terms.x).tensor
    with at.nests() as nests:
        return terms.result(position_of(nests, op, values, terms.axes, False, names), i64)


def _truth(word: str, at: IndexParser, a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    terms = _terms(at, a, axis, keepdims)
    op = "max" if word == "any" else "min"
    return terms.result(terms.combined(at, word, op, tensor_of(at, terms.x, boolean)), boolean)


@numpy(GROUP, "count_nonzero")
def _count(at: IndexParser, a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    terms = _terms(at, a, axis, keepdims)
    ones = tensors.cast(tensor_of(at, terms.x, boolean), i64)
    return terms.result(terms.combined(at, "count", "add", ones), i64)


def _mean_type(at: IndexParser, x: Array, dtype: Any) -> DType:
    wanted = at.dtype_of(dtype, x.dtype if x.dtype.is_float else f64)
    if not wanted.is_float:
        raise TypingError("a mean is a float; convert it afterwards")
    return wanted


@numpy(GROUP, "mean", "mean")
def mean(
    at: IndexParser, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False
) -> Array:
    terms = _terms(at, a, axis, keepdims)
    wanted, at.wanted = _mean_type(at, terms.x, dtype), ""
    return terms.result(terms.mean(at, "sum", tensor_of(at, terms.x, wanted)), wanted)


def _scatter(
    takes_root: bool,
    at: IndexParser,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = None,
    keepdims: Any = False,
) -> Array:
    terms = _terms(at, a, axis, keepdims)
    wanted, at.wanted = _mean_type(at, terms.x, dtype), ""
    x = tensors.widened(tensor_of(at, at.cheap(terms.x), wanted))
    centre = at.stored(Array(terms.mean(at, "sum", x)), at.name_for(terms.x, "mean"))
    gap = x - spread(centre.tensor, x, terms.axes)
    variance = terms.mean(at, "squares", gap * gap, ddof)
    return terms.result(tensors.sqrt(variance) if takes_root else variance, wanted)


def _running(combiner: str, at: IndexParser, a: Any, axis: Any = None, dtype: Any = None) -> Array:
    x = ravel(at, a) if axis is None else at.as_array(a)
    wanted, along = _sum_type(at, x, dtype), at.axes(axis, x.rank)[0]
    terms, at.unclaimed = Array(tensor_of(at, x, wanted)), None  # They are read twice.
    made = at.allocated(at.name_for(x, "so_far"), x.shape, wanted)
    at.write(*at.fitting(cut(at, terms, along, None, 1), cut(at, made, along, None, 1)))
    before, rest = cut(at, made, along, None, -1), cut(at, made, along, 1, None)
    earlier, term = at.same_shape([before, cut(at, terms, along, 1, None), rest])[:2]
    with at.nests() as nests:
        # Each step reads what the one before has stored, so no copy is made.
        nests.fill(rest.tensor, tensors.binary(combiner, earlier.tensor, term.tensor))
    return computed(made.tensor, x)


def length_of(at: IndexParser, a: Selection, is_size: bool) -> Scalar:
    """`a.size`, or else `len(a)`."""
    mask = a.mask if is_size else a.mask.view(a.mask.tensor[..., *[0] * (a.mask.rank - a.axes)])
    return Scalar(_count(at, mask).tensor.at(()), True)


total, extreme = partial(_total, "add"), _extreme
numpy(GROUP, "sum", "sum")(total)
numpy(GROUP, "prod", "prod")(partial(_total, "mul"))
numpy(GROUP, "var", "var")(partial(_scatter, False))
numpy(GROUP, "std", "std")(partial(_scatter, True))
numpy(GROUP, "cumsum", "cumsum")(partial(_running, "add"))
numpy(GROUP, "cumprod", "cumprod")(partial(_running, "mul"))
for _op in ("min", "max"):
    numpy(GROUP, f"{_op} a{_op}", _op)(partial(_extreme, _op))
    numpy(GROUP, f"arg{_op}", f"arg{_op}")(partial(_place, _op))
for _op in ("any", "all"):
    numpy(GROUP, _op, _op)(partial(_truth, _op))
