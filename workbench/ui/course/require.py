"""Structures that an exercise can require. Each is judged on the scheduled loops, not the steps.

A loop is named as the plain kernel names it, and stands for whatever splitting, fusing or skewing
has made of it. It is looked for around the statement with the most work among those that it runs,
or around `block`: a vectorized copy beside a scalar product is no vectorized product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

from workbench.analysis.accesses import uses
from workbench.analysis.dependences import carried_conflict
from workbench.analysis.footprints import footprints
from workbench.analysis.intrinsics import TENSORIZE
from workbench.analysis.lifetimes import home
from workbench.analysis.regions import bounding_box
from workbench.analysis.work import expression_operations, points, typical_extent
from workbench.errors import ArgumentError, Error
from workbench.ir.program import Block, Kernel, Loop, LoopKind
from workbench.ir.tree import Site, all_loops, block_sites
from workbench.runtime.emulated import SAMPLED_BLOCKS, EmulatedExecutable
from workbench.target import Target

__all__ = [
    "Requirement",
    "coalesced",
    "contiguous",
    "fused",
    "independent",
    "innermost",
    "no_threads",
    "parallel",
    "temporaries_within",
    "tensorized",
    "that",
    "tiled",
    "vectorized",
]

_THREADED = (LoopKind.PARALLEL, LoopKind.THREAD)


@dataclass(frozen=True, repr=False)
class Requirement:
    """A sentence about an answer, and whether it holds of the answer and the plain kernel."""

    text: str
    holds: Callable[[Kernel, Kernel], bool]
    #: The loops, blocks and buffers that it speaks of, by their kind.
    names: tuple[tuple[str, str | None], ...] = ()
    #: Whether its text is all that a student needs to meet it.
    is_plain: bool = False

    def __repr__(self) -> str:
        return f"<requirement: {self.text}>"

    def check_names(self, plain: Kernel) -> None:
        """A misspelt name would make an exercise that nobody can solve."""
        known = {
            "loop": [v.name for block in plain.blocks for v in block.iterators],
            "block": [block.name for block in plain.blocks],
            "array": [buffer.name for buffer in plain.buffers],
            "temporary": [buffer.name for buffer in plain.temporaries],
        }
        for kind, name in self.names:
            if name is not None and name not in known[kind]:
                listed = ", ".join(dict.fromkeys(known[kind])) or "none"
                raise ArgumentError(
                    f'Cannot require "{self.text}": {plain.name} has no {kind} called {name!r}. '
                    f"It has: {listed}."
                )


def _moving(loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if loop.extent > 1]


def _made_of(site: Site[Block], name: str | None) -> list[Loop]:
    """The loops around a block that run through a plain loop. With no name, all of them."""
    block, loops = site.node, _moving(site.loops)
    if name is None:
        return loops
    used = {v.name: block.loops_of([v]) for v in block.iterators}

    def is_owned(loop: Loop) -> bool:
        # After a skew, j is computed from i's loop as well. That is still i's, which needs fewer.
        counts = {key: len(each) for key, each in used.items() if loop.var in each}
        return name in counts and counts[name] == min(counts.values())

    return [loop for loop in loops if is_owned(loop)]


def _about(
    text: str,
    loops: Sequence[str | None],
    block: str | None,
    holds: Callable[[Kernel, Site[Block]], bool],
    *more: tuple[str, str | None],
) -> Requirement:
    """A requirement on the costliest statement that some loops run."""

    def of_costliest(kernel: Kernel, _plain: Kernel) -> bool:
        candidates = [
            site
            for site in block_sites(kernel)
            if block in (None, site.node.name)
            and {*loops} <= {None, *(v.name for v in site.node.iterators)}
        ]
        costliest = max(candidates, key=_work, default=None)
        return costliest is not None and holds(kernel, costliest)

    names = (*(("loop", each) for each in loops), ("block", block), *more)
    return Requirement(text + (f", in {block}" if block else ""), of_costliest, names)


def _work(site: Site[Block]) -> tuple[bool, int]:
    operations = expression_operations(site.node.value)
    # A piece of a block keeps the iterators of the whole, but has shorter loops.
    runs = min(points(site.node), math.prod(map(typical_extent, site.variables)))
    return operations > 0, runs * max(operations, 1)


def _subject(loop: str | None) -> str:
    return f"The loop over {loop}" if loop else "The main work"


def parallel(loop: str | None = None, *, block: str | None = None) -> Requirement:
    """The loop, or a part of it, runs on threads. With no name, any loop around the main work."""
    return _about(
        f"{_subject(loop)} runs on several threads",
        [loop],
        block,
        lambda _, site: any(x.kind in _THREADED for x in _made_of(site, loop)),
    )


def no_threads() -> Requirement:
    """No loop is parallel."""
    return Requirement(
        "It uses no threads",
        lambda kernel, _: not any(x.kind in _THREADED for x in _moving(all_loops(kernel))),
        is_plain=True,
    )


def vectorized(
    loop: str | None = None, *, at_least: int = 2, block: str | None = None
) -> Requirement:
    """The loop, or a part of it with `at_least` iterations, is vectorized."""

    def holds(_: Kernel, site: Site[Block]) -> bool:
        found = _made_of(site, loop)
        return any(x.kind is LoopKind.VECTORIZED and x.extent >= at_least for x in found)

    width = f", {at_least} or more at a time" if at_least > 2 else ""
    return _about(f"{_subject(loop)} is vectorized{width}", [loop], block, holds)


def _innermost(site: Site[Block], name: str | None) -> Loop | None:
    """The innermost loop around a block, if it runs through the named one."""
    loops, own = _moving(site.loops), _made_of(site, name)
    return loops[-1] if own and own[-1] is loops[-1] else None


def innermost(loop: str, *, block: str | None = None) -> Requirement:
    """The loop, or a part of it, is the innermost."""
    return _about(
        f"{_subject(loop)} is innermost",
        [loop],
        block,
        lambda _, site: _innermost(site, loop) is not None,
    )


def independent(loop: str, *, block: str | None = None) -> Requirement:
    """The loop, or a part of it, is innermost, and none of its iterations needs another."""

    def holds(kernel: Kernel, site: Site[Block]) -> bool:
        found = _innermost(site, loop)
        return found is not None and carried_conflict(kernel, found) is None

    text = f"{_subject(loop)} is innermost, and its iterations are independent"
    return _about(text, [loop], block, holds)


def contiguous(array: str | None = None, *, block: str | None = None) -> Requirement:
    """The vectorized loop, or else the innermost, has a stride of 0 or 1 in one array or in all."""

    def holds(kernel: Kernel, site: Site[Block]) -> bool:
        lanes = (x for x in _moving(site.loops) if x.kind is LoopKind.VECTORIZED)
        found = next(lanes, _innermost(site, None))
        prints = footprints(kernel)[found.id] if found else ()
        return all(x.stride in (-1, 0, 1) for x in prints if array in (None, x.buffer.name))

    text = (
        f"The vectorized or else innermost loop has a stride of 0 or 1 in {array or 'every array'}"
    )
    return _about(text, [], block, holds, ("array", array))


def tiled(first: str, second: str, *, block: str | None = None) -> Requirement:
    """One of the two loops is split, and the other, or a part of it, stands between the parts."""

    def holds(_: Kernel, site: Site[Block]) -> bool:
        one, other = ({x.id for x in _made_of(site, name)} for name in (first, second))
        return any(
            a.id in split and b.id in between - split and c.id in split
            for a, b, c in combinations(site.loops, 3)
            for split, between in ((one, other), (other, one))
        )

    return _about(
        f"The loops over {first} and {second} run in tiles", [first, second], block, holds
    )


def fused(stage: str) -> Requirement:
    """The temporary is inlined, or is computed within a loop of the statements that read it."""

    def holds(kernel: Kernel, plain: Kernel) -> bool:
        (own,) = (x for x in plain.temporaries if x.name == stage)
        others = {x.name for x in plain.temporaries} - {stage}
        # A copy of the stage, or the stage under another name, is still the stage.
        stored = [
            x
            for x in kernel.temporaries
            if x.name == stage or (x.size >= own.size and x.name not in others)
        ]
        places = [[use.site for use in uses(kernel)[x]] for x in stored]
        return all(_moving(x[0].loops[: x[0].shared_depth(x[-1])]) for x in places)

    text = f"{stage} is inlined, or computed within a loop of its reader"
    return Requirement(text, holds, (("temporary", stage),))


def temporaries_within(limit: int) -> Requirement:
    """The temporaries, shrunk as a build shrinks them, take at most `limit` bytes for a thread."""

    def holds(kernel: Kernel, _: Kernel) -> bool:
        total = 0
        for buffer in kernel.temporaries:
            outer = [loop.var for loop in home(kernel, buffer)]
            box = bounding_box([use.access for use in uses(kernel)[buffer]], outer)
            total += math.prod(span.extent for span in box) * buffer.dtype.bytes
        return total <= limit

    text = f"Its temporaries take at most {limit:,} bytes" if limit else "It has no temporaries"
    return Requirement(text, holds)


def tensorized(intrinsic: str | None = None, *, block: str | None = None) -> Requirement:
    """The main work is done by this instruction, or else by any."""

    def holds(_: Kernel, site: Site[Block]) -> bool:
        used = {dict(loop.annotations).get(TENSORIZE) for loop in site.loops} - {None}
        return intrinsic in used if intrinsic else bool(used)

    return _about(f"The main work is done by {intrinsic or 'an intrinsic'}", [], block, holds)


def coalesced() -> Requirement:
    """On a GPU, warps move at most half as many sectors again as their data would fill."""

    def holds(kernel: Kernel, _: Kernel) -> bool:
        try:
            counts = EmulatedExecutable(kernel, Target("emulator")).counts(blocks=SAMPLED_BLOCKS)
        except Error:  # The check of results says why.
            return False
        return bool(counts["coalescing"] >= 2 / 3)

    return Requirement("Its reads and writes of global memory are coalesced", holds)


def that(text: str, holds: Callable[[Kernel], object]) -> Requirement:
    """A requirement of your own: a sentence, and a test of the scheduled kernel."""
    return Requirement(text.removesuffix("."), lambda kernel, _: bool(holds(kernel)))
