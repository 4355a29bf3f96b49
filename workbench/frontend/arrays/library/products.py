"""Products of vectors and matrices."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from string import ascii_lowercase
from typing import Any

from workbench.builder import tensors
from workbench.builder.contraction import contracted, labels_of
from workbench.builder.lengths import Length
from workbench.builder.tensors import Position, Tensor
from workbench.errors import ArgumentError
from workbench.frontend.arrays.indexing import IndexParser
from workbench.frontend.arrays.library.arranging import diagonal, ravel, transposed
from workbench.frontend.arrays.library.reducing import mean, total
from workbench.frontend.arrays.library.ufuncs import ufunc
from workbench.frontend.arrays.shapes import number_of, with_shape
from workbench.frontend.arrays.table import numpy
from workbench.frontend.arrays.values import Array, Layout
from workbench.ir.dtypes import promote
from workbench.ir.expr import holds
from workbench.ir.scalars import TypingError

GROUP = "Products"
_MANY_ROWS = 32


def _contracted(at: IndexParser, subscripts: str, arrays: list[Array], stretches: bool) -> Array:
    """`stretches` lets a length of 1 meet any other, as it always may under an ellipsis."""
    terms = subscripts.replace(" ", "").partition("->")[0].split(",")
    if len(terms) != len(arrays):
        raise ArgumentError(f"{subscripts!r} has {len(terms)} operands, but got {len(arrays)}")
    labels = [labels_of(term, x.rank) for term, x in zip(terms, arrays, strict=True)]
    shapes = [dict(enumerate(x.shape)) for x in arrays]
    for label in dict.fromkeys(each for own in labels for each in own):
        places = [
            (s, n) for s, own in zip(shapes, labels, strict=True) for n in s if own[n] == label
        ]
        if (stretches or label.startswith("batch")) and len(
            {at.assumed.here(s[n]) for s, n in places}
        ) > 1:
            for shape, n in places:
                shape[n] = 1 if at.is_one(shape[n]) else shape[n]
            places = [(shape, n) for shape, n in places if shape[n] != 1]
        common: Length | None = places[0][0][places[0][1]] if places else 1
        for shape, n in places[1:]:
            common = None if common is None else at.agreed(common, shape[n])
        if common is None:
            listed = " and ".join(at.shown(x.shape) for x in arrays)
            raise ArgumentError(f"the shapes {listed} do not fit in a product")
        for shape, n in places:
            shape[n] = common
    every = {
        x
        for own, s in zip(labels, shapes, strict=True)
        for n, x in enumerate(own)
        if at.assumed.here(s[n]) != 1
    }
    given = [with_shape(x, [*shape.values()]) for x, shape in zip(arrays, shapes, strict=True)]
    # An operand that lacks one of the loops is read many times.
    given = [x if every <= {*own} else at.cheap(x) for x, own in zip(given, labels, strict=True)]
    dtype = reduce(promote, (x.dtype for x in arrays))
    name = at.wanted or "_".join(x.name for x in arrays if x.name and len(arrays) == 2)
    name = name if at.wanted or all(x.name for x in arrays) and name else "product"
    with at.nests() as nests:
        made = contracted(nests, subscripts, [x.tensor for x in given], tensors.wide(dtype), name)
    at.unclaimed = made
    return Array(tensors.cast(made, dtype))


def _is_own_transpose(at: IndexParser, a: Array, b: Array) -> bool:
    """Whether `b` is `a.T`, and has rows enough that half of their product is worth saving."""
    rows = at.assumed.here(a.shape[0])
    is_alike = a.shape == b.shape[::-1] and rows is not None and rows >= _MANY_ROWS
    return is_alike and at.sample(a) == at.sample(transposed(at, b))


def _symmetric(at: IndexParser, a: Array) -> Array:
    """`a @ a.T`: one triangle, and its mirror image."""
    wanted, x, (rows, depth) = at.name_for(a, "products"), at.cheap(a), a.shape
    terms = tensors.widened(x.tensor)

    def term(position: Position, rest: Position) -> Tensor:
        return terms[position[0], rest[0]] * terms[position[1], rest[0]]

    with at.nests() as nests:
        outer = {"i": rows, "j": rows}
        made = nests.reduce(
            wanted, "add", terms.dtype, outer, {"k": depth}, term, lambda p: holds(p[0] - p[1])
        )
        nests.fill(made, transposed(at, Array(made)).tensor, where=lambda p: holds(p[1] - p[0] - 1))
    at.unclaimed = None
    return Array(tensors.cast(made, a.dtype))


@numpy(GROUP, "matmul")
def matmul(at: IndexParser, x1: Any, x2: Any) -> Array:
    a, b = at.as_array(x1), at.as_array(x2)
    if not a.rank or not b.rank:
        raise ArgumentError("@ takes arrays, not numbers; use *")
    if a.rank == b.rank == 2 and a.dtype.is_float and _is_own_transpose(at, a, b):
        return _symmetric(at, a)
    left, right = "...ik" if a.rank > 1 else "k", "...kj" if b.rank > 1 else "k"
    kept = "..." + "i" * (a.rank > 1) + "j" * (b.rank > 1)
    return _contracted(at, f"{left},{right}->{kept}", [a, b], False)


@numpy(GROUP, "dot", "dot")
def _dot(at: IndexParser, a: Any, b: Any) -> Any:
    x, y = at.as_array(a), at.as_array(b)
    if not x.rank or not y.rank:
        return ufunc("multiply", at, *(Array(replace(each.tensor, number=None)) for each in (x, y)))
    if y.rank <= 2:
        return matmul(at, x, y)
    first, second = ascii_lowercase[11:][: x.rank - 1], ascii_lowercase[: y.rank - 2]
    return _contracted(at, f"{first}k,{second}kj->{first}{second}j", [x, y], False)


@numpy(GROUP, "vdot")
def _flat_dot(at: IndexParser, a: Any, b: Any) -> Array:
    return matmul(at, ravel(at, a), ravel(at, b))


@numpy(GROUP, "outer")
def _outer(at: IndexParser, a: Any, b: Any) -> Any:
    x = ravel(at, a)
    return ufunc("multiply", at, x.view(x.tensor[:, None]), ravel(at, b))


@numpy(GROUP, "einsum")
def _einsum(at: IndexParser, subscripts: Any, *operands: Any, optimize: Any = False) -> Array:
    if not isinstance(subscripts, str):
        raise TypingError('einsum takes its subscripts as a string, such as "ik,kj->ij"')
    arrays = [*map(at.as_array, operands)]
    made = _contracted(at, subscripts, arrays, True)
    if len(arrays) == 1 and not made.tensor.buffer and arrays[0].owner:
        return arrays[0].view(replace(made.tensor, walk=None), Layout.UNKNOWN)  # As in numpy.
    return replace(made, layout=Layout.UNKNOWN if made.rank > 1 else Layout.DENSE)


@numpy("Reductions", "trace", "trace")
def _trace(at: IndexParser, a: Any) -> Array:
    return total(at, diagonal(at, a))


@numpy("Reductions", "cov")
def _covariance(at: IndexParser, m: Any, *, rowvar: Any = True) -> Any:
    x = at.as_array(m)
    if x.rank != 2:
        raise TypingError("cov takes a matrix here; for a vector, write x.var(ddof=1)")
    x = x if at.flag(rowvar, "rowvar") else transposed(at, x)
    if not at.always(number_of(x.shape[0]).expr.as_index() - 2):
        raise TypingError("cov needs two variables or more here; for one, write x.var(ddof=1)")
    centre = mean(at, x, number_of(1), "float64", keepdims=True)
    centred = at.stored(ufunc("subtract", at, x, centre), f"{x.name or 'array'}_centred")
    products = matmul(at, centred, transposed(at, centred))
    return ufunc("divide", at, products, number_of(x.shape[1] - 1))
