"""A schedule's steps, grouped by the idea that each of them serves.

A step's theme follows from what becomes of its loops: a `split` whose inner part is vectorized
later belongs to the vectors, and one whose parts stay plain loops is a tile for a cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from workbench.ir.program import Block, IteratorKind, Kernel, Loop, LoopKind, Statement, blocks_in
from workbench.ir.tree import find_site, named, site_of
from workbench.schedule.handles import Handle
from workbench.schedule.history import State
from workbench.tuner.named_steps import NamedStep, taken_steps


class Theme(StrEnum):
    """In the order in which they lead a title."""

    SKEW = "skew"
    REGISTERS = "registers"
    COPY = "copy"
    CACHE = "cache"
    FUSE = "fuse"
    INLINE = "inline"
    BIND = "bind"
    LANES = "lanes"
    THREADS = "threads"
    LAYOUT = "layout"
    UNROLL = "unroll"
    ORDER = "order"
    OTHER = "other"
    #: All that a long schedule does to the nests that take little time.
    REST = "rest"


COPIES = frozenset(
    "pack cache_read cache_write cache_inplace cache_index read_at write_at reindex "
    "reindex_cache_read reindex_cache_write".split()
)
#: The steps that say how a loop runs.
MARKS = frozenset({"parallel", "vectorize", "unroll", "bind", "tensorize"})
#: The steps that gain nothing themselves, and clear the way for a later one.
ENABLERS = frozenset(
    "serial fission hoist sink split_at peel loop_partition privatize private_bins rfactor fuse "
    "compose_reduction decompose_reduction add_unit_loop blockize pad_einsum".split()
)
_BY_NAME = {
    **dict.fromkeys(("skew", "wavefront", "affine_schedule"), Theme.SKEW),
    **dict.fromkeys(("compute_at", "reverse_compute_at", "merge", "merge_shifted"), Theme.FUSE),
    **dict.fromkeys(("fuse_reduction_epilogue", "rolling_buffer"), Theme.FUSE),
    **dict.fromkeys(("compute_inline", "reverse_compute_inline"), Theme.INLINE),
    **dict.fromkeys(("transform_layout", "storage_align", "set_scope"), Theme.LAYOUT),
    "parallel": Theme.THREADS,
    "bind": Theme.BIND,
}


@dataclass(frozen=True, eq=False)
class Step:
    named: NamedStep
    #: The state that it led to.
    state: State

    @property
    def name(self) -> str:
        return self.named.name

    @property
    def before(self) -> Kernel:
        assert self.state.parent is not None
        return self.state.parent.mod.kernels[0]

    @property
    def after(self) -> Kernel:
        return self.state.mod.kernels[0]

    @cached_property
    def places(self) -> list[Statement]:
        """The loops and blocks that it was given."""
        return [address.within(self.before) for address in self.named.addresses]

    @property
    def results(self) -> list[int]:
        """The ids of those that it gave."""
        return [each.id for each in self.state.outputs if isinstance(each, Handle)]

    @cached_property
    def made(self) -> list[str]:
        old = {block.name for block in self.before.blocks}
        return [block.name for block in self.after.blocks if block.name not in old]

    @cached_property
    def blocks(self) -> set[str]:
        return {*(name for each in self.named.addresses for name in each.blocks), *self.made}


#: A theme, and what sets a group apart from others of that theme.
Key = tuple[Theme, object]


class Group(NamedTuple):
    theme: Theme
    steps: list[Step]


def register_tile(kernel: Kernel, block: Block) -> list[Loop]:
    """The unrolled and vector loops over sums that stay in registers while a reduction runs."""
    reducing = block.loops_of(block.iterators_of(IteratorKind.REDUCE))
    loops = [loop for loop in site_of(kernel, block).loops if loop.extent > 1]
    tile: list[Loop] = []
    while loops and loops[-1].kind in (LoopKind.UNROLLED, LoopKind.VECTORIZED):
        tile.insert(0, loops.pop())
    tile = [loop for loop in tile if loop.var not in reducing]
    is_held = bool(loops) and loops[-1].var in reducing
    is_tile = len(tile) > 1 and any(x.kind is LoopKind.UNROLLED for x in tile)
    return tile if is_held and is_tile else []


def _nest(step: Step, final: Kernel) -> object:
    """Which of the finished kernel's nests a step has shaped."""
    blocks = (block for name in sorted(step.blocks) for block in named(final, Block, name))
    return next((site_of(final, block).path[0] for block in blocks), None)


def _of_mark(step: Step, final: Kernel) -> Key:
    site = find_site(final, step.places[0].id) if step.places else None
    for block in blocks_in([site.node]) if site else ():
        if site and any(loop.id == site.node.id for loop in register_tile(final, block)):
            return Theme.REGISTERS, _nest(step, final)
    return Theme.UNROLL if step.name == "unroll" else Theme.LANES, _nest(step, final)


def _of_split(step: Step, fates: dict[int, Key], final: Kernel) -> Key:
    found = [fates.get(each) for each in step.results]
    half = len(found) // 2
    is_bound = any(key and key[0] is Theme.BIND for key in found)
    if is_bound:
        return Theme.BIND, None
    if step.name == "split" and len(found) > 2:
        return Theme.CACHE, _nest(step, final)
    inner = [key for key in found[half:] if key]
    if len(inner) == len(found) - half:
        return min(inner, key=lambda key: [*Theme].index(key[0]))
    if step.name == "split" and found[0] == (Theme.THREADS, None) and _stays_whole(step, final):
        return found[0]
    return Theme.CACHE, _nest(step, final)


def _stays_whole(split: Step, final: Kernel) -> bool:
    """Whether no other loop has come between the two parts of a split."""
    inner = find_site(final, split.results[1])
    return not inner or not inner.loops or inner.loops[-1].kind is LoopKind.PARALLEL


def _copies(steps: Sequence[Step]) -> dict[int, Key]:
    """By position, the steps that make a copy or schedule one."""
    owners: dict[str, Key] = {}
    keys: dict[int, Key] = {}
    for position, step in enumerate(steps):
        addresses = step.named.addresses
        own = addresses[0].blocks if addresses else ()
        if step.name in COPIES and step.made:
            keys[position] = Theme.COPY, position
        elif own and all(name in owners for name in own):
            keys[position] = owners[own[0]]
        if position in keys:
            owners |= dict.fromkeys(step.made, keys[position])
    return keys


def steps_of(state: State) -> list[Step]:
    return [Step(step, after) for after, step in taken_steps(state)]


def groups_of(state: State) -> list[Group]:
    """The steps that led to a state of one kernel, each in one group, by the first of each."""
    steps = steps_of(state)
    final, keys = state.mod.kernels[0], _copies(steps)
    partials = {name for step in steps if step.name == "rfactor" for name in step.made}
    #: By id, the key of the step that gave a loop its kind, or made partial results along it.
    fates: dict[int, Key] = {}
    for position, step in reversed([*enumerate(steps)]):
        is_placing = step.name == "compute_at" and step.places[0].name in partials
        if position in keys or step.name == "reorder":
            continue
        if step.name in ENABLERS or is_placing:
            own = {step.places[0].name} if is_placing else {*step.made} or step.blocks
            later = [n for n in range(position + 1, len(steps)) if steps[n].blocks & own]
            later = [n for n in later if n in keys and keys[n][0] is not Theme.COPY]
            if step.name in ("rfactor", "private_bins") or is_placing:
                later = [n for n in later if steps[n].name in MARKS] or later
            if step.name == "rfactor":
                # A `compute_at` may have put a namesake in its loop's place.
                name = step.places[0].name
                marks = (n for n in range(position + 1, len(steps)) if steps[n].name in MARKS)
                later = [n for n in marks if steps[n].places[0].name == name and n in keys] or later
            key = next((fates[each] for each in step.results if each in fates), None)
            keys[position] = key or (keys[later[0]] if later else (Theme.OTHER, step.name))
        elif step.name in ("split", "tile"):
            keys[position] = _of_split(step, fates, final)
        elif step.name in _BY_NAME:
            keys[position] = _BY_NAME[step.name], None
        elif step.name in MARKS:
            keys[position] = _of_mark(step, final)
        else:
            keys[position] = Theme.OTHER, step.name
        if step.name in MARKS or step.name in ("rfactor", "fuse"):
            fates |= dict.fromkeys((each.id for each in step.places), keys[position])
    for position, step in enumerate(steps):
        if position not in keys:
            keys[position] = _of_reorder(position, steps, keys, fates, final)
    _adopt_enablers(steps, keys)
    found: dict[Key, Group] = {}
    for position, step in enumerate(steps):
        found.setdefault(keys[position], Group(keys[position][0], [])).steps.append(step)
    return [*found.values()]


def _of_reorder(
    position: int, steps: Sequence[Step], keys: dict[int, Key], fates: dict[int, Key], final: Kernel
) -> Key:
    """A reorder goes with the split whose parts it moves, or with the kind that one then gets."""
    moved = {each.id for each in steps[position].places}
    related = [keys[n] for n in range(position) if moved.intersection(steps[n].results)]
    related += [fates[each] for each in moved if fates.get(each, ("",))[0] is Theme.BIND]
    if not related:
        related = [key for each in moved if (key := fates.get(each)) and key[0] is not Theme.UNROLL]
    related = [key for key in related if key[0] is not Theme.OTHER]
    own = Theme.ORDER, _nest(steps[position], final)
    return min(related, key=lambda key: [*Theme].index(key[0]), default=own)


def _adopt_enablers(steps: Sequence[Step], keys: dict[int, Key]) -> None:
    """An enabler that no other step has claimed may have cleared the way for a reorder or copy."""
    for position, step in reversed([*enumerate(steps)]):
        if step.name in ENABLERS and keys[position][0] is Theme.OTHER:
            later = (n for n in range(position + 1, len(steps)) if steps[n].blocks & step.blocks)
            keys[position] = keys[next(later, position)]
