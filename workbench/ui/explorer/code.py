"""A kernel's loops as lines for the page: with their facts, as a diff, or with a refusal marked."""

from __future__ import annotations

import difflib
from dataclasses import replace
from textwrap import dedent
from typing import Any, TypeAlias

from workbench.analysis.exits import has_data_loops, is_ended_by_data
from workbench.analysis.footprints import footprints, working_set
from workbench.ir.expr_text import index_text
from workbench.ir.index import LONG
from workbench.ir.origins import SourceLine
from workbench.ir.printer import Line, listing
from workbench.ir.program import Block, Kernel, Loop, Statement
from workbench.ir.tree import all_loops, sites
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import unique_name
from workbench.target import Target
from workbench.ui.explorer.sizes import Sizes, fixed
from workbench.ui.highlight import python_tokens

Json: TypeAlias = dict[str, Any]


def _listing(kernel: Kernel, exact: bool) -> list[Line]:
    alone = {loop.id for loop in all_loops(kernel)}
    lines = listing(replace(kernel, annotations=()), exact, alone)
    return [line for line in lines if line.text not in ("@wb.kernel", "")]


def _line(line: Line) -> Json:
    place = line.ids[0] if line.ids else None
    return {"depth": line.depth, "tokens": python_tokens(line.text), "place": place}


def lines(kernel: Kernel, exact: bool = False) -> list[Json]:
    """One line for each loop. `exact` spells out the blocks that steps have changed."""
    return [_line(line) for line in _listing(kernel, exact)]


def source_text(kernel: Kernel, original: Kernel) -> Json:
    """The user's lines, and for each loop and block that stands for one, which one."""
    numbered = [
        (SourceLine(each, each.first_line + n), line)
        for each in original.listings
        for n, line in enumerate(dedent("\n".join(each.lines)).expandtabs(4).split("\n"))
    ]
    rows = {line: n for n, (line, _) in enumerate(numbered)}
    first = {key: site.node.source for key, site in sites(original).items()}
    found = {key: site.node.source or first.get(key) for key, site in sites(kernel).items()}
    loop_lines = {loop.source for loop in all_loops(original)} - {None}
    return {
        "lines": [
            {
                "number": line.number,
                "depth": (len(text) - len(text.lstrip())) / 4,
                "tokens": python_tokens(text.strip()),
            }
            for line, text in numbered
        ],
        "rows": {str(key): rows[line] for key, line in found.items() if line in rows},
        # One line that is both a loop and a store is an array statement, whose loops are news.
        "hidesLoops": any(block.source in loop_lines for block in original.blocks),
    }


def diff(before: Kernel, after: Kernel, exact: bool = False) -> list[Json]:
    """The lines of both, each "same", "removed" or "added". Indentation is no difference."""
    old, new = _listing(before, exact), _listing(after, exact)
    texts = [line.text for line in old], [line.text for line in new]
    rows = []
    for tag, a, b, c, d in difflib.SequenceMatcher(None, *texts, autojunk=False).get_opcodes():
        if tag == "equal":
            pairs = zip(old[a:b], new[c:d], strict=True)
            rows += [_line(y) | {"change": "same", "oldDepth": x.depth} for x, y in pairs]
        else:
            rows += [_line(line) | {"change": "removed"} for line in old[a:b]]
            rows += [_line(line) | {"change": "added"} for line in new[c:d]]
    return rows


def known_length(kernel: Kernel, length: int) -> int | None:
    """A length in a kernel of fixed size, or None if it only stands for one that data decide."""
    return None if length >= LONG and has_data_loops(kernel) else length


def loop_length(kernel: Kernel, loop: Loop, sizes: Sizes) -> int | None:
    """How often a loop runs at some sizes, at most. None if only data can end it."""
    site = sites(sized := fixed(kernel, sizes)).get(loop.id)
    if site is None or not isinstance(site.node, Loop):
        return 0
    return known_length(sized, site.node.extent) if is_ended_by_data(loop) else site.node.extent


def _loop_facts(kernel: Kernel, loop: Loop, target: Target, sizes: Sizes) -> Json:
    sized, extent = fixed(kernel, sizes), loop_length(kernel, loop, sizes)
    # A value of each turn of a `while` is an endless array in the IR, and takes no room.
    found = [
        each
        for each in footprints(sized).get(loop.id, ())
        if each.buffer in sized.params
        or all(known_length(sized, n) is not None for n in each.buffer.shape)
    ]
    size, level = working_set(found, target.processor)
    buffers = [
        {
            "name": each.buffer.name,
            "stride": each.stride,
            "isRegular": each.is_regular,
            "box": extent and each.box,
            "bytes": extent and each.bytes,
        }
        for each in found
    ]
    return {
        "type": "loop",
        "extent": extent,
        "isEndedByData": is_ended_by_data(loop),
        "kind": loop.thread or loop.kind.value,
        "buffers": buffers,
        "bytes": extent and size,
        "level": "" if target.is_gpu or not extent else level,
    }


def _block_facts(sized: Kernel, block: Block) -> Json:
    site = sites(sized).get(block.id)
    own = site.node.iterators if site and isinstance(site.node, Block) else ()
    extents = {v.name: known_length(sized, v.extent) for v in own}
    iterators = [
        {
            "name": v.name,
            "kind": kind.value,
            "extent": extents.get(v.name, 0),
            "binding": index_text(x),
        }
        for v, kind, x in zip(block.iterators, block.kinds, block.bindings, strict=True)
    ]
    reads = [buffer.name for buffer in block.reads]
    return {"type": "block", "iterators": iterators, "reads": reads, "writes": block.buffer.name}


def places(kernel: Kernel, target: Target, sizes: Sizes) -> dict[str, Json]:
    """What there is to say of each loop and block at some sizes, by id."""

    def facts(node: Statement) -> Json:
        if isinstance(node, Loop):
            own = _loop_facts(kernel, node, target, sizes)
        else:
            own = _block_facts(fixed(kernel, sizes), node)
        return own | {"name": node.name, "uniqueName": unique_name(kernel, node)}

    return {str(key): facts(site.node) for key, site in sites(kernel).items()}


def refusal(error: ScheduleError) -> Json:
    return {
        "summary": error.summary,
        "hint": error.hint,
        "places": [place.id for place in error.places],
        "location": error.location,
        "isCertain": error.is_certain,
        "hasConflict": error.conflict is not None,
    }
