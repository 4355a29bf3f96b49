"""One request of one warp: where its lanes fall in the buffer, and in sectors or in banks."""

from __future__ import annotations

from collections.abc import Iterator

from workbench.backends.emulator.counts import BANK_BYTES, BANKS, SECTOR_BYTES
from workbench.lower.gpu.nodes import WARP
from workbench.ui.gpu_pictures.requests import Request
from workbench.ui.shared.drawing import box, short, svg, text

WIDTH, HEIGHT = 480, 262
RED, GREEN = "#ef4444", "#16a34a"
NOTE = 'font-size="10.5" opacity=".7"'
_GROUND = 'opacity=".1"'
_WASTE = f'fill="{RED}" opacity=".3"'
#: Where the two drawings begin, and the room of the buffer's.
_LEFT, _RIGHT, _TOP, _SIDE = 8, 184, 66, 160
_BANK = 9
#: A row of at most this many elements is drawn whole, so that its padding shows.
_WHOLE_ROW = 48


def _colour(lane: int) -> str:
    """No lane is red, which is kept for waste."""
    return f'fill="hsl({265 - 220 * lane // (WARP - 1)},70%,50%)"'


def _elements(request: Request) -> Iterator[str]:
    """The rows that are touched, and the columns with their gaps, which spoil coalescing."""
    length = (request.accesses.shape or (1,))[-1]
    places = {lane: divmod(start, length) for lane, start in request.starts.items()}
    rows = sorted({row for row, _ in places.values()})
    first = 0 if length <= _WHOLE_ROW else min(column for _, column in places.values())
    last = max(column for _, column in places.values()) + request.count
    columns = max(last - first, length if length <= _WHOLE_ROW else min(WARP, length - first))
    width, height = min(_SIDE / columns, 14), min(_SIDE / len(rows), 14)
    span = f"row {rows[0]}" if len(rows) == 1 else f"{len(rows)} rows"
    yield text(_LEFT, _TOP - 7, f"{span} of {length:,} elements", NOTE)
    for n in range(len(rows)):
        yield box(_LEFT, _TOP + n * height, columns * width, height - 0.7, _GROUND)
    for lane, (row, column) in reversed(places.items()):
        corner = _LEFT + (column - first) * width, _TOP + rows.index(row) * height
        yield box(*corner, max(request.count * width - 0.7, 1.5), height - 0.7, _colour(lane))


def _sectors(request: Request) -> Iterator[str]:
    sectors, room = request.sectors(), BANKS * _BANK / 4
    scale = (room - 6) / SECTOR_BYTES
    yield text(_RIGHT, _TOP - 7, f"the sectors that are moved, {SECTOR_BYTES} bytes each", NOTE)
    unused = _WASTE if request.cost > request.ideal else _GROUND
    for n, wanted in enumerate(sectors.values()):
        x, y = _RIGHT + n % 4 * room, _TOP + n // 4 * 20
        yield box(x, y, room - 6, 15, unused)
        for offset, lane in wanted.items():
            yield box(x + offset * scale, y, request.lane_bytes * scale - 0.5, 15, _colour(lane))
        yield box(x, y, room - 6, 15, 'fill="none" stroke="currentColor" stroke-opacity=".5"')
    used = sum(map(len, sectors.values())) * request.lane_bytes
    moved = len(sectors) * SECTOR_BYTES
    waste = "; the red ones are wasted" if unused == _WASTE else ""
    yield text(_RIGHT, HEIGHT - 10, f"{used:,} of {moved:,} bytes are used{waste}.", NOTE)


def _banks(request: Request) -> Iterator[str]:
    passes = request.passes()
    height, width = min(_SIDE / len(passes), 16), max(request.lane_bytes // BANK_BYTES, 1) * _BANK
    yield text(_RIGHT, _TOP - 7, f"{BANKS} banks across, and a row for each pass", NOTE)
    bottom = _TOP + len(passes) * height
    for bank in range(BANKS):
        yield box(_RIGHT + bank * _BANK, _TOP, _BANK - 1, bottom - _TOP, _GROUND)
    for bank in (0, 8, 16, 24, 31):
        middle = _RIGHT + (bank + 0.5) * _BANK
        yield text(middle, bottom + 11, str(bank), f'text-anchor="middle" {NOTE}')
    for n, (is_conflict, lanes) in enumerate(passes):
        y = _TOP + n * height
        if is_conflict:
            yield box(_RIGHT, y, BANKS * _BANK - 1, height - 0.7, _WASTE)
        for bank, lane in lanes.items():
            yield box(_RIGHT + bank * _BANK, y, width - 1, height - 0.7, _colour(lane))
    if request.cost > request.ideal:
        note = "A bank gives one word a pass. Red passes are conflicts."
    elif request.cost > 1:
        note = f"At {request.lane_bytes} bytes a lane, a pass serves a part of the warp."
    elif len(passes[0][1]) < len(request.starts):
        note = "Lanes that want the same word share it."
    else:
        note = "Each lane has a bank of its own."
    yield text(_RIGHT, HEIGHT - 10, note, NOTE)


def request_svg(request: Request, label: str = "") -> str:
    accesses = request.accesses
    title = f"{label}{': w' if label else 'W'}arp {request.warp} {accesses.title}"
    colour = RED if request.cost > request.ideal else GREEN
    parts = [
        text(_LEFT, 17, short(title, 60), 'font-weight="600" font-size="13"'),
        text(_LEFT, 37, f"{accesses.buffer.scope} memory", NOTE),
        text(_RIGHT, 38, request.verdict, f'font-weight="700" font-size="15" fill="{colour}"'),
        text(_LEFT, HEIGHT - 10, "lane 0", NOTE),
        *(box(_LEFT + 38 + n * 3, HEIGHT - 18, 3.3, 8, _colour(n)) for n in range(WARP)),
        text(_LEFT + 138, HEIGHT - 10, str(WARP - 1), NOTE),
    ]
    if request.starts:
        parts += _elements(request)
        parts += _banks(request) if accesses.buffer.scope == "shared" else _sectors(request)
    return svg("".join(parts), WIDTH, HEIGHT)
