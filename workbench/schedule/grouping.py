"""The steps of a schedule as a few groups, each of which is one idea: tile C, pack B.

A group is a run of steps, so the state after each group is a schedule of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

from workbench.ir.expr import Buffer
from workbench.ir.program import Block, IteratorKind, Loop, LoopKind, Statement, blocks_in
from workbench.ir.tree import site_of, sites
from workbench.schedule.editing import changed_kernel, given_arguments
from workbench.schedule.history import State

#: Beyond this many groups, the neighbours that work on the same block are joined.
MAX_GROUPS = 9


class StepGroup(NamedTuple):
    title: str
    #: The state after each of its steps.
    steps: tuple[State, ...]


class _Theme(Enum):
    ORDER = auto()
    INNERMOST = auto()
    THREADS = auto()
    FUSION = auto()
    PARTIAL_SUMS = auto()
    COPY = auto()
    #: Part of whatever stands beside it.
    DETAIL = auto()


_PRIMITIVES_OF = {
    _Theme.INNERMOST: "unroll vectorize tensorize blockize",
    _Theme.THREADS: "parallel bind",
    _Theme.FUSION: "compute_at reverse_compute_at compute_inline reverse_compute_inline merge "
    "merge_shifted fuse_reduction_epilogue rolling_buffer online_softmax",
    _Theme.PARTIAL_SUMS: "rfactor private_bins",
    _Theme.COPY: "cache_read cache_write reindex_cache_read reindex_cache_write read_at write_at "
    "cache_inplace reindex pack transform_layout",
    _Theme.DETAIL: "work_on annotate unannotate prefetch decompose_reduction set_scope privatize",
}
#: Any other primitive is taken to change the order of iteration.
_THEME_OF = {name: theme for theme, names in _PRIMITIVES_OF.items() for name in names.split()}


class _Topic(NamedTuple):
    """What a block is there for: one of the program's own, or a copy of a buffer."""

    name: str
    #: For a copy, where it is kept.
    scope: str | None = None


class _Reading(NamedTuple):
    state: State
    theme: _Theme
    topic: _Topic
    places: tuple[Statement, ...]
    #: By id, the topic of each block that the steps so far have added.
    added: dict[int, _Topic]

    @property
    def primitive(self) -> str:
        return self.state.instruction.name if self.state.instruction else ""


_READINGS: WeakKeyDictionary[State, tuple[_Theme, _Topic, tuple[Statement, ...], dict[int, _Topic]]]
_READINGS = WeakKeyDictionary()


def _topic(places: Sequence[Statement], added: dict[int, _Topic]) -> _Topic:
    """That of the block which is named, or else does the most work in the loop."""

    def weight(block: Block) -> tuple[bool, int]:
        is_copy = block.id in added and added[block.id].scope is not None
        return not is_copy, math.prod(v.extent for v in block.iterators)

    named = [each for each in places if isinstance(each, Block)]
    block = max(reversed(named[:1] or blocks_in(places[:1])), key=weight, default=None)
    return _Topic("") if block is None else added.get(block.id, _Topic(block.name))


def _copied(state: State, copy: Block, added: dict[int, _Topic]) -> _Topic:
    before = changed_kernel(state)
    names = {each.name for each in before.buffers}
    touched: list[Buffer] = [*copy.reads, copy.buffer]
    old = next((each for each in touched if each.name in names), touched[0])
    new = next((each for each in touched if each.name not in names), touched[-1])
    # A copy of a copy is still about the user's buffer.
    earlier = (
        added[block.id].name
        for block in before.blocks
        if block.id in added and added[block.id].scope and old.name == block.buffer.name
    )
    return _Topic(old.name if old in before.params else next(earlier, old.name), new.scope)


def _read(state: State, added: dict[int, _Topic]) -> _Reading:
    if state not in _READINGS:
        assert state.instruction is not None
        theme = _THEME_OF.get(state.instruction.name, _Theme.ORDER)
        given = [x if isinstance(x, list) else [x] for x in given_arguments(state).values()]
        places = tuple(x for each in given for x in each if isinstance(x, Loop | Block))
        topic = _topic(places, added)
        for block in (each for each in state.change.created if isinstance(each, Block)):
            if theme is _Theme.COPY and block.reads:
                topic = _copied(state, block, added)
            added = added | {block.id: topic}
        if topic.scope is not None:
            theme = _Theme.COPY
        elif theme is _Theme.COPY:
            theme = _Theme.DETAIL
        _READINGS[state] = theme, topic, places, added
    return _Reading(state, *_READINGS[state])


def _in_context(steps: list[_Reading]) -> list[_Reading]:
    """Steps that only serve a neighbour take its theme."""
    for n in reversed(range(len(steps) - 1)):
        step, following = steps[n : n + 2]
        made = {each.id for each in step.state.change.created} if step.theme is _Theme.ORDER else ()
        is_for_next = any(place.id in made for place in following.places)
        ends_tiling = step.primitive == "split" and n and steps[n - 1].theme is _Theme.ORDER
        if is_for_next and step.primitive in ("split", "fuse") and not ends_tiling:
            steps[n] = step._replace(theme=following.theme)
        elif step.primitive == "work_on":
            steps[n] = step._replace(theme=following.theme, topic=following.topic)
    for n in range(1, len(steps)):
        before, step = steps[n - 1 : n + 1]
        is_summing = (before.theme, before.topic) == (_Theme.PARTIAL_SUMS, step.topic)
        if step.theme is _Theme.DETAIL or (is_summing and step.theme is not _Theme.THREADS):
            steps[n] = step._replace(theme=before.theme, topic=before.topic)
    return steps


def _listed(steps: Sequence[_Reading]) -> str:
    *others, last = list(dict.fromkeys(x.topic.name for x in steps if x.topic.name)) or ["it"]
    if len(others) > 3:
        return f"{', '.join(others[:3])} and {len(others) - 2} more"
    return f"{', '.join(others)} and {last}" if others else last


def _register_tile(steps: Sequence[_Reading]) -> list[int]:
    """The extents of the unrolled and vector loops over the elements that a reduction makes."""
    kernel = steps[-1].state.mod[changed_kernel(steps[-1].state).name]
    inside = [sites(kernel)[x.id].node for x in steps[-1].places if x.id in sites(kernel)]
    for block in blocks_in(inside):
        if block.iterators_of(IteratorKind.REDUCE):
            spatial = block.loops_of(block.iterators_of(IteratorKind.SPATIAL))
            loops = [x for x in site_of(kernel, block).loops if x.var in spatial]
            return [x.extent for x in loops if x.kind in (LoopKind.UNROLLED, LoopKind.VECTORIZED)]
    return []


def _title(steps: Sequence[_Reading]) -> str:
    names, used = _listed(steps), {step.primitive for step in steps}
    themes = {step.theme for step in steps}
    match themes.pop() if len(themes) == 1 else None:
        case _Theme.COPY if used & {"transform_layout", "pack"}:
            return f"Pack {names}"
        case _Theme.COPY:
            scopes = dict.fromkeys(str(step.topic.scope).partition(".")[0] for step in steps)
            if [*scopes] == ["global"]:
                return f"Copy {names}"
            return f"Keep {names} in {' and '.join(scopes)} memory"
        case _Theme.THREADS:
            return (
                f"Spread {names} over GPU threads" if "bind" in used else f"Run {names} in parallel"
            )
        case _Theme.FUSION:
            return f"Fuse {names}"
        case _Theme.PARTIAL_SUMS:
            return f"Reduce {names} in parts"
        case _Theme.INNERMOST if "tensorize" in used:
            return f"Tensorize {names}"
        case _Theme.INNERMOST if len(tile := _register_tile(steps)) > 1:
            return f"{'×'.join(map(str, tile))} register tile of {names}"
        case _Theme.INNERMOST:
            return f"{'Vectorize' if 'vectorize' in used else 'Unroll'} {names}"
        case _Theme.ORDER:
            return f"Tile {names}" if used & {"split", "tile"} else f"Reorder {names}"
    return f"Schedule {names}"


def group_steps(state: State) -> list[StepGroup]:
    """Every step that led to a state, in order, in named groups."""
    readings: list[_Reading] = []
    for each in reversed([x for x in state.lineage() if x.action]):
        readings.append(_read(each, readings[-1].added if readings else {}))
    readings = _in_context(readings)

    def idea(step: _Reading) -> object:
        return step.theme, step.topic if step.theme is _Theme.PARTIAL_SUMS else None

    runs = [list(run) for _, run in groupby(readings, idea)]
    if len(runs) > MAX_GROUPS:
        by_topic = groupby(runs, lambda run: run[0].theme is _Theme.COPY or run[0].topic)
        runs = [[step for run in same for step in run] for _, same in by_topic]
    return [StepGroup(_title(run), tuple(step.state for step in run)) for run in runs]
