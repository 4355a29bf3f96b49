"""A kernel's loops as lines for the page: with their facts, as a diff, or with a refusal marked."""

from __future__ import annotations

import difflib
from typing import Any, TypeAlias

from workbench.analysis.footprints import footprints, working_set
from workbench.ir.expr_text import index_text
from workbench.ir.printer import Line, listing
from workbench.ir.program import Block, Kernel, Loop, Statement
from workbench.ir.tree import all_loops, sites
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import unique_name
from workbench.target import Target
from workbench.ui.highlight import python_tokens

Json: TypeAlias = dict[str, Any]


def _listing(kernel: Kernel, exact: bool) -> list[Line]:
    lines = listing(kernel, exact, alone={loop.id for loop in all_loops(kernel)})
    return [line for line in lines if line.text != "@wb.kernel"]


def _line(line: Line) -> Json:
    place = line.ids[0] if line.ids else None
    return {"depth": line.depth, "tokens": python_tokens(line.text), "place": place}


def lines(kernel: Kernel, exact: bool = False) -> list[Json]:
    """One line for each loop. `exact` spells out the blocks that steps have changed."""
    return [_line(line) for line in _listing(kernel, exact)]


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


def _loop_facts(kernel: Kernel, loop: Loop, target: Target) -> Json:
    found = footprints(kernel)[loop.id]
    size, level = working_set(found, target.processor)
    buffers = [
        {
            "name": each.buffer.name,
            "stride": each.stride,
            "isRegular": each.is_regular,
            "box": each.box,
            "bytes": each.bytes,
        }
        for each in found
    ]
    return {
        "type": "loop",
        "extent": loop.extent,
        "kind": loop.thread or loop.kind.value,
        "buffers": buffers,
        "bytes": size,
        "level": "" if target.is_gpu else level,
    }


def _block_facts(block: Block) -> Json:
    iterators = [
        {"name": v.name, "kind": kind.value, "extent": v.extent, "binding": index_text(binding)}
        for v, kind, binding in zip(block.iterators, block.kinds, block.bindings, strict=True)
    ]
    reads = [buffer.name for buffer in block.reads]
    return {"type": "block", "iterators": iterators, "reads": reads, "writes": block.buffer.name}


def places(kernel: Kernel, target: Target) -> dict[str, Json]:
    """What there is to say of each loop and block, by id."""

    def facts(node: Statement) -> Json:
        own = _loop_facts(kernel, node, target) if isinstance(node, Loop) else _block_facts(node)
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
