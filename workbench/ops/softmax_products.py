"""Attention, as the plain stages that `online_softmax` makes one pass of."""

from __future__ import annotations

import math
from collections.abc import Callable

from workbench.builder.kernels import KernelBuilder
from workbench.builder.reductions import spread
from workbench.builder.tensors import Position, Tensor, cast, exp, where, wide
from workbench.ir.dtypes import boolean
from workbench.ir.expr import Expr
from workbench.ir.index import Index


def _grouped(x: Tensor, heads: int | Index) -> Tensor:
    """Keys or values, with each head repeated for the heads of queries that share it."""
    *batch, own, length, width = x.shape
    if own == heads:
        return x
    assert isinstance(heads, int) and isinstance(own, int)

    def at(position: Position) -> Expr:
        *first, head, key, column = position
        return x.at([*first, head // (heads // own), key, column])

    return Tensor((*batch, heads, length, width), x.dtype, at)


def _loops(x: Tensor) -> list[str]:
    return [*(f"b{n or ''}" for n in range(x.rank - 3)), "h", "i"]


def scores_of(builder: KernelBuilder, q: Tensor, k: Tensor, scale: float) -> Tensor:
    """`scale * q @ k.T`, for operands of the shape `[..., heads, length, width]`."""
    k, dtype = _grouped(k, q.shape[-3]), wide(q.dtype)
    q = cast(q, dtype) if scale == 1 else cast(q, dtype) * scale
    outer = dict(zip([*_loops(q), "j"], [*q.shape[:-1], k.shape[-2]], strict=True))

    def term(position: Position, rest: Position) -> Tensor:
        *heads, i, j = position
        return q[*heads, i, *rest] * cast(k[*heads, j, *rest], dtype)

    return builder.reduce("S", "add", dtype, outer, {"k": q.shape[-1]}, term)


def by_place(scores: Tensor, is_seen: Callable[[Position], Expr]) -> Tensor:
    """Scores that are -inf wherever a test of their position fails."""
    return where(Tensor(scores.shape, boolean, is_seen), scores, -math.inf)


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    """A mask of booleans tells which keys count, and any other is added."""
    if mask.dtype is boolean:
        return where(mask, scores, -math.inf)
    return scores + cast(mask, scores.dtype)


def _over_keys(builder: KernelBuilder, name: str, combiner: str, x: Tensor) -> Tensor:
    outer = dict(zip(_loops(x), x.shape[:-1], strict=True))
    return builder.reduce(
        name, combiner, x.dtype, outer, {"j": x.shape[-1]}, lambda row, key: x[*row, *key]
    )


def weights_of(builder: KernelBuilder, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The weights before they are normalised, and their sum for each query, which may be 0."""
    scores = builder.cheap("Z", scores)
    top = spread(_over_keys(builder, "Max", "max", scores), scores, [scores.rank - 1])
    weights = builder.store("Exp", exp(scores - where(top == -math.inf, 0.0, top)))
    return weights, _over_keys(builder, "Sum", "add", weights)


def normalised(x: Tensor, totals: Tensor) -> Tensor:
    """`x` over the total of its row. A query that no key counts for gets zeros."""
    total = spread(totals, x, [x.rank - 1])
    return x * where(total == 0, 0.0, 1 / total)


def attended(builder: KernelBuilder, scores: Tensor, v: Tensor) -> Tensor:
    """`softmax(scores) @ v`."""
    v, (weights, totals) = _grouped(v, scores.shape[-3]), weights_of(builder, scores)
    outer = dict(zip([*_loops(v), "d"], [*scores.shape[:-1], v.shape[-1]], strict=True))

    def term(position: Position, rest: Position) -> Tensor:
        *heads, i, d = position
        return weights[*heads, i, *rest] * cast(v[*heads, *rest, d], weights.dtype)

    mixed = builder.reduce("Mixed", "add", weights.dtype, outer, {"j": v.shape[-2]}, term)
    return normalised(mixed, totals)
