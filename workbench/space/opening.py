"""Scheduling a kernel whose sizes are open, by taking the steps that suit it at fixed ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.analysis.threads import BLOCK_AXES
from workbench.errors import ArgumentError
from workbench.ir.guards import NEVER
from workbench.ir.index import LONG, Index
from workbench.ir.program import Block, Kernel, Loop, LoopKind, Module, blocks_in
from workbench.ir.projection import project
from workbench.ir.sizes import (
    checked_sizes,
    replace_sizes,
    size_atoms,
    sizes_in,
    store_guards,
    unmet_requirement,
)
from workbench.ir.tree import all_loops, find_site, site_of
from workbench.runtime.sizes import most_points
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import ROOT, Elsewhere, Handle, Sampled, find
from workbench.schedule.history import State
from workbench.schedule.primitive import PRIMITIVES
from workbench.schedule.schedule import Schedule
from workbench.schedule.trace import Ref
from workbench.space.common_steps import attempt, fused, working_kernel

#: Usual lengths. Every common tile divides them, so that none is chosen for its fit alone.
_LADDER = (48, 96, 192, 288, 480, 960)
#: About how many points the heaviest nest has at the usual sizes, and a lone open loop at most.
_POINTS, _LONE = 1 << 30, 960 << 10
#: The length where three open loops nest, as in a product. Its steps block and pack as those for
#: large sizes do, yet leave tasks small enough for the threads to share at small ones.
_DEEP = 288
#: A call with fewer points says little of the calls to come.
_SMALL_CALL = 1 << 19
#: The steps that only say how a loop runs, so that a schedule is whole without them.
_KINDS = ("parallel", "vectorize", "unroll")


def _is_an_end(guard: Index) -> bool:
    """Whether a size, or an open loop outside, may end a loop by it."""
    return any(size_atoms(guard)) or sum(each.extent >= LONG for each in guard.variables) > 1


def _usual_length(kernel: Kernel) -> int:
    lengths = []
    for block in kernel.blocks:
        ends = [x.variables for x in store_guards(block)[-1] if _is_an_end(x)]
        long = [v for v in block.iterators if v.extent >= LONG]
        count = sum(any(block.loops_of([v]) & each for each in ends) for v in long)
        room = _POINTS / math.prod(v.extent for v in block.iterators if v not in long)
        if count == 1:
            lengths.append(min(max(int(room) >> 10, _LADDER[-1]), _LONE))
        elif count:
            lengths.append(max(n for n in _LADDER if n**count <= room or n == _LADDER[0]))
        lengths += [_DEEP] * (count >= 3)
    for buffer in kernel.params:
        if (count := sum(bool(dim.terms) for dim in buffer.dims)) > 1:
            lengths.append(max(n for n in _LADDER if n**count <= _POINTS or n == _LADDER[0]))
    return min(lengths, default=_LADDER[-1])


def typical_sizes(kernel: Kernel, given: Mapping[str, Any] | None = None) -> dict[str, int]:
    """A value for each open size: the given one, else a usual one that the kernel allows."""
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f'sizes is a dictionary, as in sizes={{"N": 64}}, not {given!r}.')
    wanted = sizes_in(kernel)
    names = {size.name for size in wanted}
    others = {*kernel.sizes, *(param.name for param in kernel.params if param.is_scalar)} - names
    own = {name: value for name, value in (given or {}).items() if name not in others}
    known = checked_sizes(kernel.name, wanted, own)
    example = {name: value for name, value in kernel.example if name in names} | known
    if example.keys() == names and not unmet_requirement(kernel, example):
        return {size.name: example[size.name] for size in wanted}
    usual = _usual_length(kernel)

    def trials() -> Iterator[dict[str, int]]:
        free = [size for size in wanted if size.name not in known]
        lengths = [usual >> shift for shift in range(usual.bit_length())]
        for length in [*lengths, *known.values(), *(usual << shift for shift in range(1, 12))]:
            scalars = [size for size in free if size.low < 0]
            for moved in (scalars, free, *([size] for size in free)):
                values = {size: length if size in moved else usual for size in free}
                yield {size.name: min(value, size.high) for size, value in values.items()}

    def does_all(sizes: Mapping[str, int]) -> bool:
        fixed = replace_sizes(kernel, {name: Index.of(value) for name, value in sizes.items()})
        return all(project(store_guards(x)[-1], lambda _: False) != NEVER for x in fixed.blocks)

    # A scalar may be where a loop begins. At 0, it leaves the loop something to do.
    starts = [{}, *({x.name: 0} for x in wanted if x.low < 0 and x.name not in known)]
    options = ({**known, **each, **start} for start in starts for each in trials())
    allowed = (x for x in options if not unmet_requirement(kernel, x))
    found = next(allowed, None)
    if found and len(starts) > 1:
        found = next(filter(does_all, itertools.chain([found], allowed)), found)
    sizes = {**known, **(next(trials()) if found is None else found)}
    if reason := unmet_requirement(kernel, sizes):
        raise ArgumentError(f"{reason}. Give sizes= that it allows.")
    return {size.name: sizes[size.name] for size in wanted}


def sizes_to_serve(kernel: Kernel) -> dict[str, int]:
    """The sizes of a kernel's example, grown if that was small: people try a small case first."""
    sizes = typical_sizes(kernel)
    # Short axes beside longer ones are likely to stay so, as the three of a point in space do.
    least = 5 if max(sizes.values(), default=0) > 4 else 2
    for _ in range(20):
        grown = {name: value * 2 if value >= least else value for name, value in sizes.items()}
        points = most_points(kernel, {size: sizes[size.name] for size in sizes_in(kernel)})
        if points >= _SMALL_CALL or unmet_requirement(kernel, grown):
            break
        sizes = grown
    return sizes


def sizes_for_each(module: Module, given: Mapping[str, Any] | None) -> dict[str, dict[str, int]]:
    """`typical_sizes` for each kernel of a module, which need not have all that are given."""
    if len(module) == 1 or not isinstance(given, Mapping):
        return {name: typical_sizes(kernel, given) for name, kernel in module.items()}
    own = {x.name: {*x.sizes, *(p.name for p in x.params if p.is_scalar)} for x in module.kernels}
    if unknown := set(given).difference(*own.values()):
        raise ArgumentError(f"No kernel has an open size called {min(unknown)}.")
    return {x: typical_sizes(module[x], {n: given[n] for n in given if n in own[x]}) for x in own}


class _Follower:
    """Takes on `sch` the steps of a schedule of the same kernel at fixed sizes."""

    def __init__(self, sch: Schedule, start: Kernel) -> None:
        self.sch = sch
        #: For a loop there, those here. Open loops cannot be fused, so one may stand for several.
        self.twins: dict[int, list[Any]] = {}
        #: Open loops that run once at the fixed sizes, so that no step has minded their place.
        self.strays: list[Any] = []
        for theirs in all_loops(start):
            ours = find([working_kernel(sch)], _qualified(theirs), (Loop,))[1]
            self.twins[theirs.id] = [ours]
            self.strays += [ours] if theirs.extent == 1 and ours.extent >= LONG else []

    def is_long(self, loop: Any) -> bool:
        return bool(self.sch.get(loop).extent >= LONG)

    def ours(self, theirs: Loop | Block) -> list[Any]:
        if isinstance(theirs, Block):
            return [theirs.name]
        kernel = working_kernel(self.sch)
        known = self.twins.get(theirs.id, [])
        if known and all(find_site(kernel, each.id) for each in known):
            return known
        # A copy has no loop for an axis of length 1, so the names of its loops may have shifted.
        block = blocks_in(theirs.body)[0]
        site = site_of(kernel, find([kernel], block.name, (Block,))[1])
        alike = [x for x in site.loops if _strides(site.node, x) == _strides(block, theirs)]
        return alike if len(alike) == 1 else [find([kernel], _qualified(theirs), (Loop,))[1]]

    def follow(self, state: State, values: list[Any]) -> None:
        step = state.instruction
        assert step is not None and state.parent is not None
        kernel, types = state.parent.mod.kernels[0], PRIMITIVES[step.name].types
        nodes: list[Any] = []

        def groups(value: Any, kinds: tuple[type, ...]) -> list[Any]:
            value = values[value.number] if isinstance(value, Ref) else value
            if isinstance(value, list):
                return [[x for each in value for x in groups(each, kinds)]]
            if isinstance(value, Handle) and (site := find_site(kernel, value.id)):
                nodes.append(site.node)
            elif isinstance(value, str) and value != ROOT and {Loop, Block} & {*kinds}:
                nodes.append(find([kernel], value, kinds)[1])
            elif isinstance(value, Handle | Elsewhere):
                return [value.name]
            else:
                return [int(value) if isinstance(value, Sampled) else value]
            return self.ours(nodes[-1])

        given = {name: groups(x, types[name].names) for name, x in step.arguments.items()}
        made = self.take(step.name, given, nodes)
        for theirs, ours in zip(state.outputs, made, strict=False):
            if isinstance(theirs, Handle):
                self.twins[theirs.id] = ours

    def take(self, name: str, given: dict[str, list[Any]], nodes: list[Any]) -> list[list[Any]]:
        """Take a step, and give what stands here for each of its results."""
        sch, arguments = self.sch, {key: group[-1] for key, group in given.items()}
        *around, loop = given.get("loop", [None])
        if name == "fuse" and any(map(self.is_long, arguments["loops"][1:])):
            runs: list[list[Any]] = []
            for each in arguments["loops"]:
                runs += [[]] if self.is_long(each) or not runs else []
                runs[-1].append(each)
            # On a CPU they can all be parallel as they are, but a grid has only three axes.
            return [[fused(sch, run) for run in runs] if len(runs) > 2 else arguments["loops"]]
        if name == "bind" and arguments["thread_axis"] == "blockIdx.x":
            used = {x.thread for x in site_of(working_kernel(sch), sch.get(loop)).loops}
            free = [axis for axis in BLOCK_AXES[1:] if axis not in used]
            for each, axis in zip(reversed(around), free, strict=False):
                sch.bind(each, axis)
        if name == "rfactor" and nodes[0].extent < sch.get(loop).extent < LONG:
            # Its greatest length no longer counts as open, so all of that would be stored.
            raise ScheduleError("it would have a partial result for each piece of any size")
        if name == "parallel":
            for each in (*around, loop):
                attempt(sch, sch.parallel, each)
            return []
        if name in ("unroll", "vectorize", "bind") and self.is_long(loop):
            is_short = nodes[0].extent <= 64 or "threadIdx" in arguments.get("thread_axis", "")
            outside = site_of(working_kernel(sch), sch.get(loop)).loops
            is_short = is_short or any(each.kind is LoopKind.UNROLLED for each in outside)
            if (name == "unroll" or is_short) and "blockIdx" not in arguments.get(
                "thread_axis", ""
            ):
                outer, arguments["loop"] = sch.split(loop, [None, nodes[0].extent])
                self.twins[nodes[0].id] = [arguments["loop"]]
                self.strays.append(outer)
        if name in _KINDS:
            attempt(sch, sch.apply, name, arguments)
            return []
        if name == "split" and self.is_long(loop) and None not in arguments["factors"]:
            arguments["factors"] = [None, *arguments["factors"][1:]]
        result = sch.apply(name, arguments)
        made = [[each] for each in (result if isinstance(result, list) else [result])]
        if name == "split":
            made[0][:0] = around
        return made

    def lift_strays(self) -> None:
        """Move each as far out as is legal, where it is out of the way of any register tile."""
        sch = self.sch
        for stray in self.strays:
            while site := find_site(working_kernel(sch), stray.id):
                outer = site.loops[-1] if site.loops else None
                if outer is None or outer.kind is LoopKind.PARALLEL or outer.thread:
                    break
                if not attempt(sch, sch.reorder, site.node, outer):
                    break


def _strides(block: Any, loop: Loop) -> list[int | None]:
    return [binding.stride(loop.var) for binding in block.bindings]


def _qualified(loop: Loop) -> str:
    return f"{blocks_in(loop.body)[0].name}.{loop.name}"


def follow(sch: Schedule, fixed: Schedule) -> None:
    """Take the steps of `fixed`, which has the same kernel with its sizes fixed, or none of them.

    Raises `ScheduleError` if one is not legal at every size.
    """
    values: list[Any] = []
    with sch.transaction():
        follower = _Follower(sch, fixed.original.kernels[0])
        for state in reversed(list(fixed.state.lineage())):
            declared = state.instruction and PRIMITIVES.get(state.instruction.name)
            if declared and declared.changes_kernel:
                follower.follow(state, values)
            values += state.outputs
        follower.lift_strays()
