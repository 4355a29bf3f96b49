"""Naming a nest as one unit, and handing it to a hardware instruction."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from workbench.analysis.intrinsics import INTRINSICS, TENSORIZE, MismatchError, match_intrinsic
from workbench.ir.program import Block, Kernel, Loop, Statement, blocks_in
from workbench.ir.tree import all_loops, annotated, fresh_name, site_of, splice
from workbench.schedule.arguments import Region
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import UNIT, unit_name
from workbench.schedule.nests import private_loops
from workbench.schedule.primitive import Rewrite, no_more_arguments, primitive
from workbench.schedule.primitives.annotations import with_annotation
from workbench.schedule.primitives.tiling import add_unit_loop


def _grouped(kernel: Kernel, members: list[Statement]) -> tuple[Kernel, Loop]:
    """The kernel with a unit loop around the consecutive statements that hold some blocks."""
    sites = sorted((site_of(kernel, each) for each in members), key=lambda site: site.path)
    if not sites:
        raise ScheduleError("no blocks were given")
    depth = sites[0].shared_depth(sites[-1])
    siblings = sites[0].loops[depth - 1].body if depth else kernel.body
    run = siblings[sites[0].path[depth] : sites[-1].path[depth] + 1]
    listed = {block.id for block in blocks_in(members)}
    if others := [block for block in blocks_in(run) if block.id not in listed]:
        raise ScheduleError(f"{others[0].name} stands among them, and is not listed", others[0])
    for statement in run[1:]:
        kernel = splice(kernel, statement, [])
    taken = {loop.name for loop in all_loops(kernel)} | {each.name for each in kernel.buffers}
    taken |= {x.name for block in blocks_in(run) for x in block.loops_of(block.iterators)}
    kernel, loop, _ = add_unit_loop(kernel, run[0])
    group = replace(loop, var=loop.var._replace(name=fresh_name("u", taken)), body=run)
    return splice(kernel, loop, [group]), group


@primitive("blockize {target}", no_more_arguments)
def blockize(kernel: Kernel, target: Region, preserve_unit_iters: bool = True) -> Rewrite:
    """Name a loop, or consecutive blocks, as one unit such as `C_o`, and give it.

    The unit serves where a block does: `get_loops` gives the loops outside it, and `annotate`
    and `tensorize` apply to all of it. Always legal: it changes nothing that runs.
    """
    if not isinstance(target, Loop):
        kernel, target = _grouped(kernel, target if isinstance(target, list) else [target])
    if unit_name(target):
        raise ScheduleError(f"{target.name} is already the unit {unit_name(target)}", target)
    taken = {*(block.name for block in kernel.blocks), *map(unit_name, all_loops(kernel))}
    name = fresh_name(f"{blocks_in(target.body)[-1].name}_o", taken)
    unit = replace(target, annotations=annotated(target.annotations, UNIT, name))
    return Rewrite(splice(kernel, target, [unit]), unit)


def fitting_intrinsics(loop: Loop) -> list[str]:
    """The names of those that do what a nest does, the user's own first."""
    names = []
    for name in sorted(INTRINSICS, key=lambda name: INTRINSICS[name].is_built_in):
        with suppress(MismatchError):
            match_intrinsic(loop, name)
            names.append(name)
    return names


def _suggest_intrinsic(_: Kernel, place: Statement) -> dict[str, Any]:
    if names := fitting_intrinsics(place) if isinstance(place, Loop) else []:
        return {"tensor_intrin": names[0]}
    raise ScheduleError(f"no intrinsic does what the nest from {place.name} down does", place)


@primitive("tensorize {block_or_loop} as {tensor_intrin}", _suggest_intrinsic)
def tensorize(
    kernel: Kernel, block_or_loop: Statement, tensor_intrin: str, preserve_unit_iters: bool = True
) -> Rewrite:
    """Have a hardware instruction do the nest from a loop down.

    Legal when the nest has the extents, types and arithmetic of the intrinsic's description, works
    on dense tiles, and has no guard inside. The loops stay in the text, and later steps that would
    spoil the match are refused.
    """
    if tensor_intrin not in INTRINSICS:
        reason = f"there is no intrinsic called {tensor_intrin!r}"
        known = sorted(INTRINSICS, key=lambda name: INTRINSICS[name].is_built_in)
        hint = "wb.intrinsic declares one of your own. A trace or a database holds only its name."
        raise ScheduleError(reason, alternatives=known, alternatives_are="There are", hint=hint)
    loop = block_or_loop
    if isinstance(loop, Block):
        own = private_loops(kernel, loop)
        if not own:
            raise ScheduleError(f"{loop.name} has no loops of its own", loop)
        loop = next((each for each in own if tensor_intrin in fitting_intrinsics(each)), own[-1])
    try:
        match_intrinsic(loop, tensor_intrin)
    except MismatchError as error:
        raise ScheduleError(
            str(error),
            loop,
            alternatives=fitting_intrinsics(loop),
            alternatives_are="This nest matches",
        ) from None
    return Rewrite(with_annotation(kernel, loop, TENSORIZE, tensor_intrin))
