"""Reductions and running sums along axes."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.builder.lengths import (
    apply,
    product,
)
from workbench.builder.nests import NestBuilder
from workbench.builder.tensors import Position, Tensor, cast, full, where, widened
from workbench.builder.views import along, reshape
from workbench.ir.dtypes import i64
from workbench.ir.expr import Expr, index_value
from workbench.ir.index import ZERO


def reduced(nests: NestBuilder, name: str, combiner: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` combined over `axes`, which the result lacks. Sums and products of f16 are f32."""
    x = widened(x) if combiner in ("add", "mul") else x
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    outer = dict(zip(nests.axis_names(shape), shape, strict=True))
    inner = {"k" if len(axes) == 1 else f"k{n}": x.shape[axis] for n, axis in enumerate(axes)}

    def term(position: Position, rest: Position) -> Tensor:
        by_axis = dict(zip([*kept, *axes], [*position, *rest], strict=True))
        return x[*(by_axis[axis] for axis in range(x.rank))]

    return nests.reduce(name, combiner, x.dtype, outer, inner, term)


def kept_axes(result: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction of `x`, with the reduced axes back at size 1."""
    return reshape(result, [1 if axis in axes else n for axis, n in enumerate(x.shape)])


def spread(result: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction of `x`, repeated along the reduced axes."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return Tensor(x.shape, result.dtype, lambda p: result.at([p[axis] for axis in kept]))


def mean(nests: NestBuilder, name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    total = reduced(nests, name, "add", x, axes)
    return cast(total / product(x.shape[axis] for axis in axes), total.dtype)


def position_of(
    nests: NestBuilder,
    combiner: str,
    x: Tensor,
    axis: int | Sequence[int],
    last: bool,
    names: tuple[str, str] = ("Best", "Place"),
) -> Tensor:
    """Where along `axis` the "max" or "min" of `x` first, or last, stands. NaN counts as one.

    Several axes count as one, in row-major order.
    """
    x, axes = nests.cheap("Z", x), [axis] if isinstance(axis, int) else axis
    best = spread(reduced(nests, names[0], combiner, x, axes), x, axes)

    def offset(position: Position) -> Expr:
        found = ZERO
        for each in axes:
            found = apply("mul", found, x.shape[each]) + position[each]
        return index_value(found)

    end = -1 if last else product(x.shape[each] for each in axes)
    found = where((x == best) | (x != x), Tensor(x.shape, i64, offset), end)
    return reduced(nests, names[1], "max" if last else "min", found, axes)


def running_sum(nests: NestBuilder, x: Tensor, axis: int, reverse: bool, exclusive: bool) -> Tensor:
    """The sum so far along `axis`, without the element itself if `exclusive`."""

    def part(whole: Tensor, chosen: slice) -> Tensor:
        return along(along(whole, [axis], slice(None, None, -1 if reverse else 1)), [axis], chosen)

    x = widened(x)
    total = nests.temporary("Total", x.shape, x.dtype)
    first, before, after = slice(1), slice(-1), slice(1, None)
    start = part(x, first)
    nests.fill(part(total, first), full(start.shape, 0, x.dtype) if exclusive else start)
    nests.fill(part(total, after), part(total, before) + part(x, before if exclusive else after))
    return total
