"""The plots as one SVG picture, which a saved notebook keeps.

Plotly needs a browser to draw, and a search may run with none, so this draws by itself. The
picture has its own white ground, since an image cannot follow the page's theme.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from workbench.ui.dashboard.tally import Tally

_BLUE, _ORANGE, _RED, _GREY = "#3b82f6", "#f97316", "#ef4444", "#64748b"
_ROWS = 8


class _Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float


def _text(x: float, y: float, words: str, style: str = "") -> str:
    printable = "".join(each if each.isprintable() else " " for each in words)
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(printable)}</text>'


def _short(words: str, limit: int) -> str:
    return words if len(words) <= limit else words[: limit - 1] + "…"


def _frame(box: _Box, title: str, note: str = "") -> Iterator[str]:
    yield _text(box.left, box.top - 10, title, 'font-size="13" font-weight="600"')
    if note:
        style = f'text-anchor="middle" fill="{_GREY}"'
        yield _text(box.left + box.width / 2, box.top + box.height / 2, note, style)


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
        marks.append(_text(box.left + 54, place(value) + 4, label(value), 'text-anchor="end"'))
    return place, list(dict.fromkeys(marks))


def _measured(tally: Tally) -> tuple[dict[int, float], Callable[[float], str]]:
    """Each trial's time by position; with several tasks, as a multiple of the task's baseline."""
    several = sum(task.trials > 0 for task in tally.tasks.values()) > 1
    values = {}
    for position, trial in enumerate(tally.trials):
        if trial.seconds and math.isfinite(trial.seconds):
            unit = tally.tasks[trial.task].unit or trial.seconds
            values[position] = trial.seconds / unit if several else trial.seconds
    return values, (lambda value: f"{value:.2f}×") if several else tally.amount


def _best_so_far(tally: Tally, values: dict[int, float]) -> dict[int, float]:
    """With several tasks, their weighted total as a share of what it was at the start."""
    tasks = [task for task in tally.tasks.values() if task.trials]
    shares = {task.name: task.weight * (task.unit or 0) for task in tasks}
    whole = sum(shares.values()) or 1
    best = dict.fromkeys(shares, 1.0 if len(tasks) > 1 else math.inf)
    line: dict[int, float] = {}
    for position, value in values.items():
        name = tally.trials[position].task
        if value < best[name] or not line:
            best[name] = min(value, best[name])
            total = sum(shares[each] * best[each] for each in shares) / whole
            line[position] = (total or 1.0) if len(tasks) > 1 else value
    return line


def _latency(tally: Tally, box: _Box) -> Iterator[str]:
    values, label = _measured(tally)
    yield from _frame(box, "Each trial, and the best so far", "" if values else "No trials")
    if not values:
        return
    line = _best_so_far(tally, values)
    y, marks = _log_axis(box, [*values.values(), *line.values()], label)
    count = len(tally.trials)

    def x(position: float) -> float:
        return box.left + 66 + (box.width - 72) * position / max(count - 1, 1)

    yield from marks
    yield _dots([(x(position), y(value)) for position, value in values.items()], _BLUE)
    yield _dots([(x(each), box.top) for each in range(count) if each not in values], _RED)
    first = next(iter(line))
    steps = "".join(f"H{x(position):.0f}V{y(value):.0f}" for position, value in line.items())
    path = f"M{x(first):.0f} {y(line[first]):.0f}{steps}H{x(count - 1):.0f}"
    yield f'<path d="{path}" fill="none" stroke="{_ORANGE}" stroke-width="2"/>'
    yield _text(x(0), box.top + box.height + 14, "trial 1")
    yield _text(box.left + box.width, box.top + box.height + 14, f"{count:,}", 'text-anchor="end"')


def _predictions(tally: Tally, box: _Box) -> Iterator[str]:
    values, label = _measured(tally)
    pairs = [
        (predicted, value)
        for position, value in values.items()
        if (predicted := tally.trials[position].predicted) is not None and math.isfinite(predicted)
    ]
    yield from _frame(box, "Predicted against measured", "" if pairs else "No predictions")
    if not pairs:
        return
    y, marks = _log_axis(box, [value for _, value in pairs], label)
    low, high = min(pairs)[0], max(pairs)[0]
    scale = (box.width - 72) / (high - low or 1)
    yield from marks
    yield _dots([(box.left + 66 + (at - low) * scale, y(value)) for at, value in pairs], _BLUE)
    yield _text(box.left + 66, box.top + box.height + 14, "predicted fast")
    yield _text(box.left + box.width, box.top + box.height + 14, "slow", 'text-anchor="end"')


def _bars(box: _Box, rows: Sequence[tuple[str, int, int, str]], colour: str) -> Iterator[str]:
    """For each row, a name, a bar inside a longer pale one, and a note."""
    scale = (box.width - 260) / max(max((whole for _, _, whole, _ in rows), default=1), 1)
    for number, (name, part, whole, note) in enumerate(rows[:_ROWS]):
        left, top = box.left + 140, box.top + number * 18
        yield _text(left - 6, top + 11, _short(name, 22), 'text-anchor="end"')
        for length, fill in ((whole, "#e2e8f0"), (part, colour)):
            size = f'width="{length * scale:.0f}" height="14"'
            yield f'<rect x="{left}" y="{top}" {size} rx="2" fill="{fill}"/>'
        yield _text(left + whole * scale + 6, top + 11, note)
    if len(rows) > _ROWS:
        yield _text(box.left + 140, box.top + _ROWS * 18 + 11, f"and {len(rows) - _ROWS} more")


def _tasks(tally: Tally, box: _Box) -> Iterator[str]:
    yield from _frame(box, "Trials used of each budget, and speed-up")
    rows = []
    for task in sorted(tally.tasks.values(), key=lambda task: -task.trials):
        gain = f" · {task.speedup:.2f}×" if task.speedup else ""
        rows.append((task.name, task.trials, task.budget, f"{task.trials}/{task.budget}{gain}"))
    yield from _bars(box, rows, _BLUE)


def _failures(tally: Tally, box: _Box) -> Iterator[str]:
    rows = [(cause, count, count, f"{count:,}") for cause, count in tally.failures.most_common()]
    yield from _frame(box, "Failures by cause", "" if rows else "No failures")
    yield from _bars(box, rows, _RED)


def picture(tally: Tally, title: str, status: str) -> str:
    rows = min(max(len(tally.tasks), len(tally.failures), 2), _ROWS + 1)
    height = 340 + 18 * rows
    parts = [
        f'<rect x=".5" y=".5" width="899" height="{height - 1}" rx="8" fill="#fff" stroke="#ccd"/>',
        _text(16, 26, _short(title, 90), 'font-size="15" font-weight="600"'),
        _text(16, 45, status, f'font-size="12" fill="{_GREY}"'),
        *_latency(tally, _Box(16, 88, 500, 180)),
        *_predictions(tally, _Box(544, 88, 340, 180)),
        *_tasks(tally, _Box(16, 324, 500, 18 * rows)),
        *_failures(tally, _Box(544, 324, 420 if tally.failures else 340, 18 * rows)),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{height}" '
        f'viewBox="0 0 900 {height}" font-family="sans-serif" font-size="11" fill="#1e293b">'
        f"{''.join(parts)}</svg>"
    )
