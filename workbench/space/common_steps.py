"""Look-ups and short runs of steps that the rules of every target share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from workbench.ir.node import per_node
from workbench.ir.program import Block, Kernel, Statement
from workbench.ir.sizes import sizes_in, specialized
from workbench.ir.tree import annotated, site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule

_TYPICAL = "typical_sizes"
#: The pieces of one run at the typical sizes. Calls so many times smaller still use every run.
_TURNS = 8


def at_typical_sizes(kernel: Kernel, sizes: Mapping[str, int]) -> Kernel:
    """A kernel with its sizes fixed, marked for the rules as one that stands for all sizes."""
    # At a size of 0 there would be no loops to go by.
    free = replace(kernel, requires=())
    twin = specialized(free, {size.name: sizes[size.name] or 1 for size in sizes_in(free)})
    return replace(twin, annotations=annotated(twin.annotations, _TYPICAL, 1))


def is_typical(kernel: Kernel) -> bool:
    return (_TYPICAL, 1) in kernel.annotations


def working_kernel(sch: Schedule) -> Kernel:
    assert sch.func_working_on is not None, "choose a kernel with work_on first"
    return sch.mod[sch.func_working_on]


@per_node
def blocks_by_name(kernel: Kernel) -> dict[str, Block]:
    return {block.name: block for block in kernel.blocks}


def block_of(sch: Schedule, name: str) -> Block:
    """A block as it is now. Unlike `get_block`, this leaves no line in the trace."""
    return blocks_by_name(working_kernel(sch))[name]


def root_of(sch: Schedule, name: str) -> Statement:
    """The outermost statement around a block."""
    kernel = working_kernel(sch)
    return kernel.body[site_of(kernel, block_of(sch, name)).path[0]]


def attempt(sch: Schedule, step: Callable[..., Any], *arguments: Any) -> bool:
    """Take a step, or several, if that is legal."""
    with suppress(ScheduleError), sch.transaction():
        step(*arguments)
        return True
    return False


def present(loops: Iterable[Handle | None]) -> list[Handle]:
    return [loop for loop in loops if loop is not None]


def fused(sch: Schedule, loops: Sequence[Any]) -> Any:
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def tiled(sch: Schedule, loop: Any, sizes: Sequence[int]) -> list[Handle | None]:
    """Split a loop into tiles of some sizes, each a multiple of the next, outermost first.

    Gives one loop more than there are sizes. A level that would run once is None.
    """
    extent = sch.get(loop).extent
    spans = [extent, *(min(size, extent) for size in sizes), 1]
    factors = [-(-outer // inner) for outer, inner in zip(spans, spans[1:], strict=False)]
    real = [factor for factor in factors if factor > 1]
    if not real:
        return [*([None] * len(sizes)), loop]
    made = iter(sch.split(loop, [None, *real[1:]]) if len(real) > 1 else [loop])
    return [next(made) if factor > 1 else None for factor in factors]


def cut_into_runs(sch: Schedule, loop: Any, count: int, length: int, unit: int) -> Handle | None:
    """Cut a loop into about `count` runs of a length. Gives the loop over them, if there are two.

    Their number must not grow with an open size, so there they take pieces of some units in turn.
    """
    if length >= sch.get(loop).extent:
        return None
    if not is_typical(working_kernel(sch)):
        return sch.split(loop, [None, length])[0]  # type: ignore[no-any-return]
    turns, run, _ = sch.split(loop, [None, count, max(length // (_TURNS * unit), 1) * unit])
    sch.reorder(run, turns)
    return run  # type: ignore[no-any-return]


def arrange(sch: Schedule, block: str, order: Sequence[Handle | None]) -> None:
    """Reorder, unless the loops are in that order already."""
    loops = present(order)
    wanted = [loop.id for loop in loops]
    around = site_of(working_kernel(sch), block_of(sch, block)).loops
    if [loop.id for loop in around if loop.id in wanted] != wanted:
        sch.reorder(*loops)
