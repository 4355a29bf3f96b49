"""The plots as one SVG picture, which a saved notebook keeps.

Plotly needs a browser to draw, and a search may run with none, so this draws by itself. The
picture has its own white ground, since an image cannot follow the page's theme.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from workbench.ui.search.scene import Dot, Scene
from workbench.ui.shared.drawing import short, text

_BLUE, _ORANGE, _RED, _GREY = "#3b82f6", "#f97316", "#ef4444", "#64748b"
_ROWS = 8


class _Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float


def _frame(box: _Box, title: str, note: str = "") -> Iterator[str]:
    yield text(box.left, box.top - 10, title, 'font-size="13" font-weight="600"')
    if note:
        style = f'text-anchor="middle" fill="{_GREY}"'
        yield text(box.left + box.width / 2, box.top + box.height / 2, note, style)


def _dots(places: Sequence[tuple[float, float]], colour: str) -> str:
    """Dots that fall within two pixels of each other are drawn once, which bounds the size."""
    cells = dict.fromkeys((round(x / 2) * 2, round(y / 2) * 2) for x, y in places)
    path = "".join(f"M{x} {y}h0" for x, y in cells)
    return (
        f'<path d="{path}" stroke="{colour}" stroke-width="6" stroke-linecap="round" opacity=".6"/>'
    )


def _log_axis(
    box: _Box, values: Sequence[float], label: Callable[[float], str]
) -> tuple[Callable[[float], float], list[str]]:
    low, high = math.log(min(values)) - 0.1, math.log(max(values)) + 0.1

    def place(value: float) -> float:
        return box.top + box.height * (high - math.log(value)) / (high - low)

    marks = []
    for step in range(5):
        value = math.exp(low + 0.1 + (high - low - 0.2) * step / 4)
        line = f"M{box.left + 60} {place(value):.0f}H{box.left + box.width}"
        marks.append(f'<path d="{line}" stroke="#e2e8f0"/>')
        marks.append(text(box.left + 54, place(value) + 4, label(value), 'text-anchor="end"'))
    return place, list(dict.fromkeys(marks))


def _measured(scene: Scene) -> tuple[dict[Dot, float], Callable[[float], str]]:
    """Each dot's time; with several tasks, as a multiple of its task's baseline."""
    units = [(scene.is_relative and unit) or 1 for unit in scene.units]
    values = {dot: dot.seconds / units[dot.task] for dot in scene.dots if dot.seconds < math.inf}
    return values, (lambda value: f"{value:.2f}×") if scene.is_relative else scene.amount


def _latency(scene: Scene, box: _Box) -> Iterator[str]:
    (values, label), line = _measured(scene), scene.line()
    yield from _frame(box, "Each trial, and the best so far", "" if values else "No times")
    if not values:
        return
    y, marks = _log_axis(box, [*values.values(), *(value for _, value in line)], label)
    earlier, count = max(-scene.dots[0].number, 0), max(scene.trials, 1)
    band = 70 if earlier else 0

    def x(number: int) -> float:
        along = band * number / earlier if number < 0 else (box.width - 72 - band) * number / count
        return box.left + 66 + band + along

    yield from marks
    yield _dots([(x(dot.number), y(v)) for dot, v in values.items() if dot.number < 0], _GREY)
    yield _dots([(x(dot.number), y(v)) for dot, v in values.items() if dot.number > 0], _BLUE)
    yield _dots([(x(dot.number), box.top) for dot in scene.dots if dot not in values], _RED)
    if line:
        steps = "".join(f"H{x(number):.0f}V{y(value):.0f}" for number, value in line)
        path = f"M{x(line[0][0]):.0f} {y(line[0][1]):.0f}{steps}H{x(count):.0f}"
        yield f'<path d="{path}" fill="none" stroke="{_ORANGE}" stroke-width="2"/>'
    below = box.top + box.height + 14
    yield text(box.left + 66, below, "earlier" if earlier else "")
    yield text(box.left + box.width, below, f"trial {scene.trials:,}", 'text-anchor="end"')


def _predictions(scene: Scene, box: _Box) -> Iterator[str]:
    values, label = _measured(scene)
    pairs = [
        (dot.predicted, value)
        for dot, value in values.items()
        if dot.predicted is not None and math.isfinite(dot.predicted)
    ]
    yield from _frame(box, "Predicted against measured", "" if pairs else "No predictions")
    if not pairs:
        return
    y, marks = _log_axis(box, [value for _, value in pairs], label)
    low, high = min(pairs)[0], max(pairs)[0]
    scale = (box.width - 72) / (high - low or 1)
    yield from marks
    yield _dots([(box.left + 66 + (at - low) * scale, y(value)) for at, value in pairs], _BLUE)
    yield text(box.left + 66, box.top + box.height + 14, "predicted fast")
    yield text(box.left + box.width, box.top + box.height + 14, "slow", 'text-anchor="end"')


def _bars(box: _Box, rows: Sequence[tuple[str, int, int, str]], colour: str) -> Iterator[str]:
    """For each row, a name, a bar inside a longer pale one, and a note."""
    scale = (box.width - 260) / max(max((whole for _, _, whole, _ in rows), default=1), 1)
    for number, (name, part, whole, note) in enumerate(rows[:_ROWS]):
        left, top = box.left + 140, box.top + number * 18
        yield text(left - 6, top + 11, short(name, 22), 'text-anchor="end"')
        for length, fill in ((whole, "#e2e8f0"), (part, colour)):
            size = f'width="{length * scale:.0f}" height="14"'
            yield f'<rect x="{left}" y="{top}" {size} rx="2" fill="{fill}"/>'
        yield text(left + whole * scale + 6, top + 11, note)
    if len(rows) > _ROWS:
        yield text(box.left + 140, box.top + _ROWS * 18 + 11, f"and {len(rows) - _ROWS} more")


def _tasks(scene: Scene, box: _Box) -> Iterator[str]:
    yield from _frame(box, "Trials used of each budget, and speed-up")
    rows = []
    for task in sorted(scene.tasks, key=lambda task: -task.trials):
        before, now = task.baseline_seconds, task.best_seconds
        gain = f" · {before / now:.2f}×" if before and now else ""
        rows.append((task.name, task.trials, task.budget, f"{task.trials}/{task.budget}{gain}"))
    yield from _bars(box, rows, _BLUE)


def _failures(counts: Counter[str], box: _Box) -> Iterator[str]:
    rows = [(cause, count, count, f"{count:,}") for cause, count in counts.most_common()]
    yield from _frame(box, "Failures by cause", "" if rows else "No failures")
    yield from _bars(box, rows, _RED)


def picture(scene: Scene) -> str:
    failures = sum((Counter(task.failures) for task in scene.tasks), Counter[str]())
    rows = min(max(len(scene.tasks), len(failures), 2), _ROWS + 1)
    height = 340 + 18 * rows
    parts = [
        f'<rect x=".5" y=".5" width="899" height="{height - 1}" rx="8" fill="#fff" stroke="#ccd"/>',
        text(16, 26, short(scene.title, 90), 'font-size="15" font-weight="600"'),
        text(16, 45, scene.status, f'font-size="12" fill="{_GREY}"'),
        *_latency(scene, _Box(16, 88, 500, 180)),
        *_predictions(scene, _Box(544, 88, 340, 180)),
        *_tasks(scene, _Box(16, 324, 500, 18 * rows)),
        *_failures(failures, _Box(544, 324, 420 if failures else 340, 18 * rows)),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{height}" '
        f'viewBox="0 0 900 {height}" font-family="sans-serif" font-size="11" fill="#1e293b">'
        f"{''.join(parts)}</svg>"
    )
