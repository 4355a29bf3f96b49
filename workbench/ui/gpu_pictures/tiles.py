"""The tensor-core tiles of one warp: its part of the result, and the operands that it needs."""

from __future__ import annotations

from collections.abc import Iterator

from workbench.analysis.tensor_cores import TILE
from workbench.lower.gpu.nodes import WARP
from workbench.ui.display import counted
from workbench.ui.gpu_pictures.requests import WarpTiles
from workbench.ui.gpu_pictures.warps import HEIGHT, NOTE, WIDTH
from workbench.ui.shared.drawing import box, short, svg, text

_LEFT_COLOUR, _RIGHT_COLOUR, _TOTAL_COLOUR = "#3b82f6", "#14b8a6", "#f97316"
_LEFT, _TOP, _ROOM, _GAP, _WORDS = 8, 34, 212, 8, 244


def _tile(x: float, y: float, side: float, colour: str, is_working: bool) -> Iterator[str]:
    side -= min(side / 8, 3)
    yield box(x, y, side, side, f'fill="{colour}" opacity="{0.9 if is_working else 0.35}"')
    if is_working and side >= 2 * TILE:
        steps = [side * n / TILE for n in range(1, TILE)]
        rules = "".join(
            f"M{x + at:.1f} {y:.1f}v{side:.1f}M{x:.1f} {y + at:.1f}h{side:.1f}" for at in steps
        )
        yield f'<path d="{rules}" stroke="#fff" stroke-opacity=".6" stroke-width=".5"/>'


def tiles_svg(tiles: WarpTiles, label: str = "") -> str:
    down, across = tiles.down, tiles.across
    side = min(_ROOM / (max(down, across) + 1), 70)
    x, y = _LEFT + side + _GAP, _TOP + side + _GAP
    title = (
        f"{label}{': o' if label else 'O'}ne warp owns {down} × {across} tiles of {TILE} × {TILE}"
    )
    parts = [text(_LEFT, 17, short(title, 60), 'font-weight="600" font-size="13"')]
    for column in range(across):
        parts += _tile(x + column * side, _TOP, side, _RIGHT_COLOUR, column == 0)
    for row in range(down):
        parts += _tile(_LEFT, y + row * side, side, _LEFT_COLOUR, row == 0)
        for column in range(across):
            parts += _tile(x + column * side, y + row * side, side, _TOTAL_COLOUR, not row + column)
    uses = (
        (
            _LEFT_COLOUR,
            tiles.left,
            f"{counted(down, 'tile')}, each in {counted(across, 'product')}",
        ),
        (
            _RIGHT_COLOUR,
            tiles.right,
            f"{counted(across, 'tile')}, each in {counted(down, 'product')}",
        ),
        (
            _TOTAL_COLOUR,
            tiles.total,
            f"{down * across * TILE**2 // WARP} sums in each lane's registers",
        ),
    )
    for n, (colour, buffer, use) in enumerate(uses):
        top = _TOP + 34 * n
        parts += [
            box(_WORDS, top + 2, 10, 10, f'fill="{colour}"'),
            text(_WORDS + 16, top + 11, short(f"{buffer.name} ({buffer.dtype.name})", 34)),
            text(_WORDS + 16, top + 25, use, NOTE),
        ]
    verdict = f"{tiles.loads / tiles.products:.2g} loads a product"
    work = f"It loads {tiles.loads:,} tiles for {counted(tiles.products, 'product')}."
    if not tiles.loads:
        verdict, work = "No loads", "Its operands stay in shared memory."
    parts += [
        text(_WORDS, 166, verdict, 'font-weight="700" font-size="15"'),
        text(_WORDS, 182, work, NOTE),
        text(_WORDS, 212, "This is one step along the sum. The bright", NOTE),
        text(_WORDS, 226, "tiles are one product: a single instruction,", NOTE),
        text(_WORDS, 240, f"and {TILE**3:,} multiplications.", NOTE),
    ]
    return svg("".join(parts), WIDTH, HEIGHT)
