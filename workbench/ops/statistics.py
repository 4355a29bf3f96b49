"""Reductions over axes and windows, and what is built from them: softmax, norms and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from workbench.ir.dtypes import i64
from workbench.ir.index import ZERO
from workbench.ops.draft import Draft, axis_names, identity
from workbench.ops.linear import Window
from workbench.ops.tensor import (
    Point,
    Tensor,
    apply,
    full,
    index_text,
    literal,
    padded,
    reshape,
    sliced,
    widened,
)


def reduced(draft: Draft, name: str, combiner: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` combined over `axes`, which the result lacks. Sums and products of f16 are f32."""
    x = widened(x) if combiner in ("sum", "prod") else x
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    outer = dict(zip(axis_names(shape, draft.target), shape, strict=True))
    inner = {"k" if len(axes) == 1 else f"k{n}": x.shape[axis] for n, axis in enumerate(axes)}

    def term(point: Point, rest: Point) -> str:
        by_axis = dict(zip([*kept, *axes], [*point, *rest], strict=True))
        return x.at([by_axis[axis] for axis in range(x.rank)])

    return draft.reduce(name, combiner, x.dtype, outer, inner, term)


def kept_axes(result: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction of `x`, with the reduced axes back at size 1."""
    return reshape(result, [1 if axis in axes else n for axis, n in enumerate(x.shape)])


def _spread(result: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction of `x`, repeated along the reduced axes."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return Tensor(x.shape, result.dtype, lambda point: result.at([point[axis] for axis in kept]))


def mean(draft: Draft, name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    total = reduced(draft, name, "sum", x, axes)
    return apply(f"{total.dtype}({{0}} / {count})", total)


def softmax(draft: Draft, x: Tensor, axes: Sequence[int], log: bool = False) -> Tensor:
    x = widened(draft.cheap("Z", x))
    shifted = apply("{0} - {1}", x, _spread(reduced(draft, "Max", "max", x, axes), x, axes))
    if log:
        # The greatest element's term, 1, is kept apart, so that it does not swallow tiny ones.
        rest = reduced(draft, "Sum", "sum", apply("0.0 if {0} == 0 else exp({0})", shifted), axes)
        ties = reduced(draft, "Ties", "sum", apply(f"{x.dtype}({{0}} == 0)", shifted), axes)
        logarithm = draft.store("Log", apply("log1p({0} + ({1} - 1.0))", rest, ties))
        return apply("{0} - {1}", shifted, _spread(logarithm, x, axes))
    powers = draft.store("Exp", apply("exp({0})", shifted))
    total = _spread(reduced(draft, "Sum", "sum", powers, axes), x, axes)
    # One division for each row. The sum is at least 1, so its reciprocal cannot overflow.
    return apply("{0} * (1 / {1})", powers, total)


def log_sum_exp(draft: Draft, x: Tensor, axes: Sequence[int]) -> Tensor:
    x = widened(draft.cheap("Z", x))
    top = apply("0.0 if isinf({0}) else {0}", reduced(draft, "Max", "max", x, axes))
    powers = apply("exp({0} - {1})", x, _spread(top, x, axes))
    return apply("log({0}) + {1}", reduced(draft, "Sum", "sum", powers, axes), top)


def standardised(
    draft: Draft, x: Tensor, axes: Sequence[int], epsilon: float, centre: bool = True
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon)` over `axes`; without `centre`, the mean is 0."""
    x = rest = widened(draft.cheap("Z", x))
    if centre:
        # Measured from the row's first element, the sums stay small however far from 0 it lies.
        first = Tensor(
            x.shape, x.dtype, lambda p: x.at([ZERO if n in axes else i for n, i in enumerate(p)])
        )
        offset = apply("{0} - {1}", x, first)
        middle = draft.store("Mean", mean(draft, "Sum", offset, axes))
        rest = apply("{0} - {1}", offset, _spread(middle, x, axes))
    variance = mean(draft, "Squares", apply("{0} * {0}", rest), axes)
    scale = apply(f"1.0 / sqrt({{0}} + {literal(epsilon, x.dtype)})", variance)
    return apply("{0} * {1}", rest, _spread(draft.store("Scale", scale), x, axes))


def position_of(draft: Draft, combiner: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where along `axis` the "max" or "min" of `x` first, or last, stands. NaN counts as one."""
    x = draft.cheap("Z", x)
    best = _spread(reduced(draft, "Best", combiner, x, [axis]), x, [axis])
    place = Tensor(x.shape, i64, lambda point: f"i64({index_text(point[axis])})")
    formula = f"{{2}} if {{0}} == {{1}} or {{0}} != {{0}} else {-1 if last else x.shape[axis]}"
    found = apply(formula, x, best, place, dtype=i64)
    return reduced(draft, "Place", "max" if last else "min", found, [axis])


def _windowed(draft: Draft, name: str, combiner: str, x: Tensor, window: Window) -> Tensor:
    def term(point: Point, taps: Point) -> str:
        n, place, channel = window.split(point)
        return x.at(window.join(n, window.under(place, taps), *channel))

    loops = window.loops(x, c=window.split(x.shape)[2][0])
    return draft.reduce(name, combiner, x.dtype, loops, window.taps, term)


def max_pool(draft: Draft, x: Tensor, window: Window) -> Tensor:
    return _windowed(draft, "T", "max", window.pad(draft, x, identity("max", x.dtype)), window)


def max_pool_places(draft: Draft, x: Tensor, places: Tensor, window: Window) -> Tensor:
    """For each window, the element of `places` at its first greatest element."""
    source = window.pad(draft, x, identity("max", x.dtype))
    best = _windowed(draft, "T", "max", source, window)
    nowhere = identity("min", i64)
    places = padded(places, window.join((0, 0), window.pads, (0, 0)), nowhere)

    def term(point: Point, taps: Point) -> str:
        n, place, channel = window.split(point)
        under = window.join(n, window.under(place, taps), *channel)
        return f"({places.at(under)} if {source.at(under)} == {best.at(point)} else {nowhere})"

    loops = window.loops(source, c=window.split(x.shape)[2][0])
    return draft.reduce("Place", "min", i64, loops, window.taps, term)


def average_pool(
    draft: Draft, x: Tensor, window: Window, counted: Sequence[tuple[int, int]]
) -> Tensor:
    """`counted` is the part of the window's padding that counts towards the divisor."""
    source = widened(window.pad(draft, x, literal(0, x.dtype)))
    if tuple(counted) == window.pads:
        divisor = full((), math.prod(window.size), source.dtype)
    else:
        space = [n + sum(pad) for n, pad in zip(window.split(x.shape)[1], counted, strict=True)]
        rest = tuple((a - c, b - d) for (a, b), (c, d) in zip(window.pads, counted, strict=True))
        ones = full(window.join(1, space, 1), 1, source.dtype)
        ones = padded(ones, window.join((0, 0), rest, (0, 0)), literal(0, source.dtype))
        divisor = replace(_windowed(draft, "Count", "sum", ones, window), walk=None)
    return apply("{0} / {1}", _windowed(draft, "T", "sum", source, window), divisor)


def response_norm(
    draft: Draft, x: Tensor, axis: int, size: int, alpha: float, beta: float, bias: float
) -> Tensor:
    """Local response normalisation, over `size` neighbours along `axis`."""
    x = widened(draft.cheap("Z", x))
    pads = [((size - 1) // 2, size // 2) if n == axis else (0, 0) for n in range(x.rank)]
    squares = draft.store("P", padded(apply("{0} * {0}", x), pads, literal(0, x.dtype)))
    total = draft.reduce(
        "T",
        "sum",
        x.dtype,
        dict(zip(axis_names(x.shape, draft.target), x.shape, strict=True)),
        {"k": size},
        lambda p, k: squares.at([i + k[0] if n == axis else i for n, i in enumerate(p)]),
    )
    base = apply(f"{bias!r} + {alpha / size!r} * {{0}}", total)
    power = "sqrt({0} * sqrt({0}))" if beta == 0.75 else f"pow({{0}}, {beta!r})"
    return apply("{1} / {0}", apply(power, base), x)


def running_sum(draft: Draft, x: Tensor, axis: int, backwards: bool, exclusive: bool) -> Tensor:
    """The sum so far along `axis`, without the element itself if `exclusive`."""

    def part(whole: Tensor, chosen: slice) -> Tensor:
        ranges = [range(extent) for extent in whole.shape]
        ranges[axis] = ranges[axis][:: -1 if backwards else 1][chosen]
        return sliced(whole, ranges)

    x = widened(x)
    total = draft.temporary("Total", x.shape, x.dtype)
    first, before, after = slice(1), slice(-1), slice(1, None)
    start = part(x, first)
    draft.fill(part(total, first), full(start.shape, 0, x.dtype) if exclusive else start)
    step = apply("{0} + {1}", part(total, before), part(x, before if exclusive else after))
    draft.fill(part(total, after), step)
    return total
