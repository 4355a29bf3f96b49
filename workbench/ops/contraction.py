"""`wb.einsum`: a kernel from subscripts."""

from __future__ import annotations

import math
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import ArgumentError
from workbench.frontend.foreign import borrowed
from workbench.ir.dtypes import DType, boolean, f32
from workbench.ir.index import ZERO
from workbench.ir.program import Kernel
from workbench.ops.draft import Draft
from workbench.ops.kernels import checked_dtype, checked_sizes
from workbench.ops.tensor import Point, Shape, Tensor, cast, wide

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Factor(NamedTuple):
    #: The name of the loop that runs along each axis.
    labels: Sequence[str]
    tensor: Tensor


def einsum(subscripts: str, *operands: Any, dtype: Any = None, out_dtype: Any = None) -> Kernel:
    """A kernel that computes what `numpy.einsum` does. It takes the operands, then the result.

    An operand is a shape, whose type is `dtype` or else f32, or an array, of which only the shape
    and type are used. Three or more are contracted in pairs, the cheapest first. Sums are taken
    in `out_dtype`, by default the operands' common type, but in f32 where that is f16.
    """
    if not isinstance(subscripts, str):
        raise ArgumentError(f'Subscripts are a string such as "ij,jk->ik", not {subscripts!r}.')
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ArgumentError(f"{subscripts!r} has {len(terms)} operands, but got {len(operands)}.")
    draft, factors = Draft(), []
    for number, (term, operand) in enumerate(zip(terms, operands, strict=True)):
        shape, own = _described(operand, dtype, number)
        name = string.ascii_uppercase[number % 24]
        factors.append(_Factor(_labels(term, len(shape)), draft.input(name, shape, own)))
    extents = _extents(factors)
    output = _output(right if arrow else None, left, extents)
    common = np.result_type(*(each.tensor.dtype.numpy for each in factors))
    result_type = checked_dtype(common if out_dtype is None else out_dtype)
    factors = [each._replace(tensor=cast(each.tensor, wide(result_type))) for each in factors]
    while len(factors) > 2:
        factors = _with_one_pair_contracted(draft, factors, output, extents)
    draft.output("Y", cast(_product(draft, factors, output, extents), result_type))
    return draft.kernel("einsum")


def _described(operand: Any, dtype: Any, number: int) -> tuple[Shape, DType]:
    if isinstance(operand, tuple | list):
        return checked_sizes(tuple(operand)), checked_dtype(f32 if dtype is None else dtype)
    array = borrowed(operand, f"Operand {number}")
    if not isinstance(array, np.ndarray | np.generic):
        raise ArgumentError(f"Operand {number} is a shape such as (4, 8) or an array: {operand!r}.")
    return array.shape, checked_dtype(array.dtype if dtype is None else dtype)


def _loop_name(letter: str) -> str:
    return letter if letter.islower() else f"{letter.lower()}_upper"  # Capitals name buffers.


def _split(term: str) -> tuple[list[str], bool, list[str]]:
    found = _TERM.fullmatch(term)
    if not found:
        raise ArgumentError(f"Subscripts are letters with at most one '...', not {term!r}.")
    return [*map(_loop_name, found[1])], bool(found[2]), [*map(_loop_name, found[3])]


def _labels(term: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    before, has_ellipsis, after = _split(term)
    spare = rank - len(before) - len(after)
    if spare < 0 or (spare and not has_ellipsis):
        raise ArgumentError(f"The subscripts {term!r} do not fit an operand with {rank} axes.")
    return [*before, *(f"batch{n}" for n in reversed(range(spare))), *after]


def _shown(label: str) -> str:
    return "..." if label.startswith("batch") else label[0].upper() if "_" in label else label


def _extents(factors: Sequence[_Factor]) -> dict[str, int]:
    extents: dict[str, int] = {}
    for labels, tensor in factors:
        own: dict[str, int] = {}
        for label, size in zip(labels, tensor.shape, strict=True):
            # A size of 1 broadcasts between operands, but not along a diagonal.
            known = own.get(label, extents.get(label, 1))
            if size != known and (label in own or 1 not in (size, known)):
                raise ArgumentError(f"The index {_shown(label)} has two sizes: {known} and {size}.")
            own[label] = size
            if extents.get(label, 1) == 1:
                extents[label] = size
    return extents


def _output(term: str | None, inputs: str, extents: Mapping[str, int]) -> list[str]:
    batch = [f"batch{n}" for n in reversed(range(sum(x.startswith("batch") for x in extents)))]
    if term is None:
        counts = Counter(filter(str.isalpha, inputs))
        return [*batch, *(_loop_name(each) for each in sorted(counts) if counts[each] == 1)]
    before, has_ellipsis, after = _split(term)
    if batch and not has_ellipsis:
        raise ArgumentError(f"The result {term!r} needs a '...' for the operands' further axes.")
    output = [*before, *batch, *after]
    for label in output:
        if label not in extents or output.count(label) > 1:
            problem = "twice" if label in extents else "but no operand has it"
            raise ArgumentError(f"The result has the index {_shown(label)} {problem}.")
    return output


def _with_one_pair_contracted(
    draft: Draft, factors: list[_Factor], output: Sequence[str], extents: Mapping[str, int]
) -> list[_Factor]:
    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        first, second = (set(factors[position].labels) for position in pair)
        return first.isdisjoint(second), math.prod(extents[label] for label in first | second)

    chosen = min(combinations(range(len(factors)), 2), key=cost)
    pair = [factors[position] for position in chosen]
    rest = [each for position, each in enumerate(factors) if position not in chosen]
    needed = {*output, *(label for each in rest for label in each.labels)}
    kept = [*dict.fromkeys(label for each in pair for label in each.labels if label in needed)]
    product = _Factor(kept, draft.store("T", _product(draft, pair, kept, extents)))
    return [*rest[: chosen[0]], product, *rest[chosen[0] :]]


def _product(
    draft: Draft, factors: Sequence[_Factor], kept: Sequence[str], extents: Mapping[str, int]
) -> Tensor:
    """The product of some factors, summed over every label that is not kept."""
    dtype, outer = factors[0].tensor.dtype, {label: extents[label] for label in kept}
    inner = {x: extents[x] for each in factors for x in each.labels if x not in outer}

    def term(point: Point, rest: Point = ()) -> str:
        loops = dict(zip([*outer, *inner], [*point, *rest], strict=True))
        return (" & " if dtype is boolean else " * ").join(
            tensor.at(
                [loops[x] if n > 1 else ZERO for x, n in zip(labels, tensor.shape, strict=True)]
            )
            for labels, tensor in factors
        )

    if inner:
        return draft.reduce("T", "sum", dtype, outer, inner, term)
    return Tensor(tuple(outer.values()), dtype, term)
