"""Pictures as SVG text, which a page can show live, and a saved or exported notebook keeps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import accumulate
from typing import Any
from xml.etree import ElementTree

#: Has the extension show the picture in a notebook that is not trusted, too.
_PICTURE = "application/vnd.loop-workbench.picture+json"


def text(x: float, y: float, words: str, style: str = "") -> str:
    printable = "".join(each if each.isprintable() else " " for each in words)
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(printable)}</text>'


def short(words: str, limit: int) -> str:
    return words if len(words) <= limit else words[: limit - 1] + "…"


def box(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<path d="M{x:.1f} {y:.1f}h{width:.1f}v{height:.1f}H{x:.1f}z" {style}/>'


def svg(content: str, width: float, height: float, name: str = "") -> str:
    """Text and what has no fill take the colour of the text around the picture."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="{name}" width="{width:g}" '
        f'height="{height:g}" viewBox="0 0 {width:g} {height:g}" font-family="sans-serif" '
        f'font-size="12" fill="currentColor">{content}</svg>'
    )


def _size(picture: str) -> tuple[float, float]:
    found = ElementTree.fromstring(picture).attrib
    return float(found["width"]), float(found["height"])


def on_paper(picture: str) -> str:
    """With a white ground, for use as an image, which cannot follow the page's theme."""
    width, height = _size(picture)
    ground = box(0, 0, width, height, 'fill="#fff"')
    return svg(f'{ground}<g color="#1e293b">{picture}</g>', width, height)


def arranged(pictures: Sequence[str], columns: int = 1, name: str = "") -> str:
    """Several pictures as one, row by row. `name` is its class."""
    sizes = [_size(each) for each in pictures]
    width = max((each[0] for each in sizes), default=1)
    heights = [max(x for _, x in sizes[n : n + columns]) for n in range(0, len(sizes), columns)]
    tops = [0.0, *accumulate(heights)]
    content = "".join(
        f'<g transform="translate({n % columns * width:g} {tops[n // columns]:g})">{each}</g>'
        for n, each in enumerate(pictures)
    )
    return svg(content, width * min(columns, len(pictures) or 1), tops[-1] or 1, name)


def picture_bundle(picture: str) -> dict[str, Any]:
    """An output of its own, since Jupyter's export keeps no picture that is inside HTML."""
    return {"image/svg+xml": picture, _PICTURE: {}, "text/plain": ""}


@dataclass(frozen=True)
class Picture:
    """A cell's value that shows as a picture, and in a terminal as what the picture says."""

    svg: str
    words: str

    def __repr__(self) -> str:
        return self.words

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return picture_bundle(self.svg) | {"text/plain": self.words}
