"""Winograd's F(4×4, 3×3): a 3×3 convolution with a quarter of the multiplications.

Each 6×6 patch of the input and each filter is transformed, the two are multiplied as 36 matrices,
and the products are transformed back into 4×4 outputs. The interpolation points are 0, ±1, ±2 and
infinity. In f32 the result is within 2e-5 of the largest output, against about 1e-6 for the direct
sum, and an infinite input makes its whole patch NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.ir.dtypes import f32
from workbench.ir.index import Index, flatten
from workbench.ops.draft import Draft
from workbench.ops.linear import Window, pack_panels
from workbench.ops.tensor import Point, Tensor, Walk, index_text, literal, padded

OUTPUTS, PATCH = 4, 6

#: Formulas for each row of the transformed input, and of the output, from six values.
_INPUT = (
    "4 * {0} + {4} - 5 * {2}",
    "({4} - 4 * {2}) + ({3} - 4 * {1})",
    "({4} - 4 * {2}) - ({3} - 4 * {1})",
    "({4} - {2}) + 2 * ({3} - {1})",
    "({4} - {2}) - 2 * ({3} - {1})",
    "4 * {1} + {5} - 5 * {3}",
)
_OUTPUT = (
    "{0} + ({1} + {2}) + ({3} + {4})",
    "({1} - {2}) + 2 * ({3} - {4})",
    "({1} + {2}) + 4 * ({3} + {4})",
    "({1} - {2}) + 8 * ({3} - {4}) + {5}",
)
_FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


def _tiles(x: Tensor, window: Window) -> tuple[list[int], list[int]]:
    """The size of the output, and the tiles along each of its axes."""
    sides = [n + sum(pad) - 2 for n, pad in zip(x.shape[1:3], window.pads, strict=True)]
    return sides, [-(-side // OUTPUTS) for side in sides]


def is_worthwhile(draft: Draft, x: Tensor, w: Tensor, window: Window, groups: int) -> bool:
    """Whether it applies, and the products are large enough to pay for the transforms."""
    is_plain = (window.size, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    if not (is_plain and window.channels_last and groups == 1 and x.rank == 4 and x.dtype is f32):
        return False
    if not draft.panel_width(w) or w.shape[1:] != (x.shape[3], 3, 3):
        return False
    # The weights grow fourfold, so few tiles would spend their time fetching them.
    sides = _tiles(x, window)[0]
    return min(sides) >= 7 and x.shape[0] * sides[0] * sides[1] >= 144 and min(w.shape[:2]) >= 32


def _transformed_filters(weights: Any, width: int) -> Any:
    """`[o, c, 3, 3]` as `[36, o // width, c, o % width]`."""
    both = np.kron(_FILTER, _FILTER).astype(np.float32)
    panels = pack_panels(weights.transpose(2, 3, 1, 0).reshape(9, weights.shape[1], -1), width)
    count, _, channels, _ = panels.shape
    return (both @ panels.swapaxes(0, 1).reshape(9, -1)).reshape(-1, count, channels, width)


def _chosen(formulas: Sequence[str], row: Index, item: Callable[[Index], str]) -> str:
    """The formula that `row` selects. Unrolling its loop leaves one for each copy."""
    *first, last = (each.format(*(item(Index.of(n)) for n in range(PATCH))) for each in formulas)
    tests = (f"{text} if {index_text(row)} <= {n} else " for n, text in enumerate(first))
    return f"({''.join(tests)}{last})"


def convolution(draft: Draft, x: Tensor, w: Tensor, window: Window) -> Tensor:
    """What `linear.convolution` gives, for operands that `is_worthwhile` accepts."""
    batch, channels, filters = x.shape[0], x.shape[3], w.shape[0]
    sides, (down, across) = _tiles(x, window)
    tiles, width = batch * down * across, draft.panel_width(w)
    assert width is not None
    pads = [(a, b + -side % OUTPUTS) for (a, b), side in zip(window.pads, sides, strict=True)]
    source = draft.cheap("P", padded(x, [(0, 0), *pads, (0, 0)], literal(0, f32)), "nyxc")
    shape = (PATCH * PATCH, -(-filters // width), channels, width)
    weights = draft.packed(w, shape, lambda array: _transformed_filters(array, width))

    def stage(
        name: str,
        shape: Sequence[int],
        loops: dict[str, int],
        place: Callable[..., Point],
        formula: Callable[..., str],
    ) -> Tensor:
        """A temporary that is set, at `place(*point)`, to `formula(*point)`."""
        into = draft.temporary(name, shape, f32)
        walk = Walk(list(loops), tuple(loops.values()), lambda point: point)
        values = Tensor(walk.extents, f32, lambda point: formula(*point), walk=walk)
        draft.fill(replace(into, at=lambda point: into.at(place(*point))), values)
        return into

    def tile(*point: Index) -> Index:
        return flatten(point, (batch, down, across))

    rows = {"n": batch, "y": down, "r": PATCH, "x": source.shape[2], "c": channels}
    half = stage(
        "U",
        list(rows.values()),
        rows,
        lambda *point: point,
        lambda n, y, a, x, c: _chosen(_INPUT, a, lambda r: source.at([n, y * OUTPUTS + r, x, c])),
    )
    patches = stage(
        "V",
        (PATCH * PATCH, tiles, channels),
        {"n": batch, "y": down, "r": PATCH, "x": across, "q": PATCH, "c": channels},
        lambda n, y, a, x, b, c: [a * PATCH + b, tile(n, y, x), c],
        lambda n, y, a, x, b, c: _chosen(
            _INPUT, b, lambda q: half.at([n, y, a, x * OUTPUTS + q, c])
        ),
    )
    products = draft.reduce(
        "M",
        "sum",
        f32,
        {"p": PATCH * PATCH, "t": tiles, "o": filters},
        {"c": channels},
        lambda p, c: (
            f"{patches.at([*p[:2], *c])} * {weights.at([p[0], p[2] // width, *c, p[2] % width])}"
        ),
    )
    columns = {"i": OUTPUTS, "q": PATCH, "t": tiles, "o": filters}
    folded = stage(
        "R",
        list(columns.values()),
        columns,
        lambda *point: point,
        lambda i, b, t, o: _chosen(_OUTPUT, i, lambda a: products.at([a * PATCH + b, t, o])),
    )
    result = stage(
        "T",
        (batch, down * OUTPUTS, across * OUTPUTS, filters),
        {"n": batch, "y": down, "i": OUTPUTS, "x": across, "j": OUTPUTS, "o": filters},
        lambda n, y, i, x, j, o: [n, y * OUTPUTS + i, x * OUTPUTS + j, o],
        lambda n, y, i, x, j, o: _chosen(_OUTPUT, j, lambda b: folded.at([i, b, tile(n, y, x), o])),
    )
    shape = (batch, sides[0], sides[1], filters)
    return Tensor(shape, f32, result.at, walk=Walk("nyxo", shape, lambda point: point))
