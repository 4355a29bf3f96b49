"""The Order picture as SVG, for a notebook that is saved or exported.

The page draws it on a canvas, but a notebook may be run with no page.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from workbench.ui.explorer.code import Json
from workbench.ui.shared.drawing import on_paper, svg, text

_SIDE, _CAPTION = 220, 26


def _grid(left: int, title: str, hues: Mapping[tuple[int, int], float], path: bool = False) -> str:
    """A square for each (row, column), and with `path`, a line through them in their order."""
    rows, columns = (sorted({cell[axis] for cell in hues}) for axis in (0, 1))
    columns = list(range(columns[0], columns[-1] + 1))
    size = min(_SIDE / max(len(rows), len(columns)), 28)
    corners = {
        (row, column): (left + (column - columns[0]) * size, _CAPTION + rows.index(row) * size)
        for row, column in hues
    }
    squares = "".join(
        f'<path d="M{x:.0f} {y:.0f}h{size * 0.9:.1f}v{size * 0.9:.1f}H{x:.0f}z" '
        f'fill="hsl({hues[cell]:.0f},70%,62%)"/>'
        for cell, (x, y) in corners.items()
    )
    points = " ".join(f"{x + size * 0.45:.0f},{y + size * 0.45:.0f}" for x, y in corners.values())
    line = f'<polyline points="{points}" fill="none" stroke="#334155"/>' if path else ""
    return text(left, 17, title) + squares + line


def order_still(picture: Json) -> list[str]:
    """The iterations of the busiest block, in the order in which they are first reached."""
    counts = Counter(block for _, block, *_ in picture["iterations"])
    if not counts:
        return []
    number = max(counts, key=lambda each: (counts[each], each))
    block = picture["blocks"][number]
    by_worth = sorted(range(len(block["kinds"])), key=lambda n: block["kinds"][n] != "reduce")
    axes = sorted(by_worth[-2:])
    first: dict[tuple[int, int], int] = {}
    for moment, owner, point, *_ in sorted(picture["iterations"], key=lambda each: each[0]):
        if owner == number:
            *_, row, column = 0, 0, *(point[axis] for axis in axes)
            first.setdefault((row, column), moment)
    ranks = {moment: n for n, moment in enumerate(dict.fromkeys(first.values()))}
    hues = {cell: 215 - 175 * ranks[moment] / len(ranks) for cell, moment in first.items()}
    names = " × ".join(block["iterators"][axis] for axis in axes)
    scale = ", scaled down" if picture["isScaled"] else ""
    title = f"The order of {block['name']} over {names}, from blue to orange{scale}"
    return [on_paper(svg(_grid(8, title, hues, len(ranks) == len(first)), 520, _SIDE + 34))]
