"""Sums of products, given by the subscripts of `numpy.einsum`."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import combinations
from operator import mul
from typing import NamedTuple

from workbench.builder.lengths import Length, are_equal, rough, shown
from workbench.builder.nests import NestBuilder
from workbench.builder.tensors import Position, Tensor, cast
from workbench.errors import ArgumentError
from workbench.ir.dtypes import DType
from workbench.ir.index import ZERO

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Factor(NamedTuple):
    #: The name of the loop that runs along each axis.
    labels: Sequence[str]
    tensor: Tensor


def contracted(
    nests: NestBuilder, subscripts: str, operands: Sequence[Tensor], dtype: DType, name: str = "T"
) -> Tensor:
    """What `numpy.einsum` computes, in `dtype`. Operands are taken in pairs, the cheapest first."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ArgumentError(f"{subscripts!r} has {len(terms)} operands, but got {len(operands)}.")
    pairs = zip(terms, operands, strict=True)
    factors = [_Factor(labels_of(term, x.rank), cast(x, dtype)) for term, x in pairs]
    extents = _extents(factors)
    output = _output(right if arrow else None, left, extents)
    while len(factors) > 2:
        factors = _with_one_pair_contracted(nests, factors, output, extents)
    return _product(nests, factors, output, extents, name)


def _loop_name(letter: str) -> str:
    return letter if letter.islower() else f"{letter.lower()}_upper"  # Capitals name buffers.


def _split(term: str) -> tuple[list[str], bool, list[str]]:
    found = _TERM.fullmatch(term)
    if not found:
        raise ArgumentError(f"Subscripts are letters with at most one '...', not {term!r}.")
    return [*map(_loop_name, found[1])], bool(found[2]), [*map(_loop_name, found[3])]


def labels_of(term: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    before, has_ellipsis, after = _split(term)
    spare = rank - len(before) - len(after)
    if spare < 0 or (spare and not has_ellipsis):
        raise ArgumentError(f"The subscripts {term!r} do not fit an operand with {rank} axes.")
    return [*before, *(f"batch{n}" for n in reversed(range(spare))), *after]


def _shown(label: str) -> str:
    return "..." if label.startswith("batch") else label[0].upper() if "_" in label else label


def _extents(factors: Sequence[_Factor]) -> dict[str, Length]:
    extents: dict[str, Length] = {}
    for labels, tensor in factors:
        own: dict[str, Length] = {}
        for label, size in zip(labels, tensor.shape, strict=True):
            # A size of 1 broadcasts between operands, but not along a diagonal.
            known = own.get(label, extents.get(label, 1))
            if (label in own or 1 not in (size, known)) and not are_equal([known], [size]):
                sizes = f"{shown(known)} and {shown(size)}"
                raise ArgumentError(f"The index {_shown(label)} has two sizes: {sizes}.")
            own[label] = size
            if extents.get(label, 1) == 1:
                extents[label] = size
    return extents


def _output(term: str | None, inputs: str, extents: Mapping[str, Length]) -> list[str]:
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
    nests: NestBuilder, factors: list[_Factor], output: Sequence[str], extents: Mapping[str, Length]
) -> list[_Factor]:
    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        first, second = (set(factors[position].labels) for position in pair)
        return first.isdisjoint(second), math.prod(rough(extents[x]) for x in first | second)

    chosen = min(combinations(range(len(factors)), 2), key=cost)
    pair = [factors[position] for position in chosen]
    rest = [each for position, each in enumerate(factors) if position not in chosen]
    needed = {*output, *(label for each in rest for label in each.labels)}
    kept = [*dict.fromkeys(label for each in pair for label in each.labels if label in needed)]
    product = _Factor(kept, nests.store("T", _product(nests, pair, kept, extents)))
    return [*rest[: chosen[0]], product, *rest[chosen[0] :]]


def _product(
    nests: NestBuilder,
    factors: Sequence[_Factor],
    kept: Sequence[str],
    extents: Mapping[str, Length],
    name: str = "T",
) -> Tensor:
    """The product of some factors, summed over every label that is not kept."""
    dtype, outer = factors[0].tensor.dtype, {label: extents[label] for label in kept}
    inner = {x: extents[x] for each in factors for x in each.labels if x not in outer}

    def term(position: Position, rest: Position = ()) -> Tensor:
        loops = dict(zip([*outer, *inner], [*position, *rest], strict=True))
        elements = (
            each[*(loops[x] if n != 1 else ZERO for x, n in zip(labels, each.shape, strict=True))]
            for labels, each in factors
        )
        return reduce(mul, elements)

    if inner:
        return nests.reduce(name, "add", dtype, outer, inner, term)
    return Tensor(tuple(outer.values()), dtype, lambda position: term(position).at(()))
