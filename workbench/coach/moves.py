"""The ideas that the coach tries on a CPU. Each move gives its options for a draft's block.

An option takes whatever step unblocks it first, such as `fission`, `rfactor` or `serial`. Unlike
the tuner's moves, which redo earlier steps, these only add to a schedule.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

from workbench.analysis.accesses import consumers, producers
from workbench.analysis.lifetimes import scratch_buffers
from workbench.coach.drafts import Draft, Move, Option
from workbench.ir.expr import loads
from workbench.ir.program import Loop, LoopKind, blocks_in, statements
from workbench.ir.tree import site_of
from workbench.schedule.primitives.packing import operands

PARALLEL, VECTORIZED, UNROLLED = LoopKind.PARALLEL, LoopKind.VECTORIZED, LoopKind.UNROLLED
#: The longest loop that is unrolled whole.
MAX_UNROLLED = 8
#: Independent sums of vectors that it takes to hide the latency of each.
CHAINS = 4


def _vector_loops(draft: Draft, depth: int) -> list[Loop]:
    """Those that would be in the way of lanes for a loop: around it, or anywhere inside."""
    inside = [x for x in statements([draft.loops[depth]]) if isinstance(x, Loop)]
    return [x for x in (*draft.loops[:depth], *inside) if x.kind is VECTORIZED]


def _finish_new_blocks(draft: Draft, known: set[str]) -> None:
    """Give lanes and threads to the blocks that an option has made, while steps are left."""
    for name in [x.name for x in draft.sized.blocks if x.name not in known]:
        draft.name = name
        if draft.depths and not draft.marked(VECTORIZED) and draft.loops[-1].extent >= 4:
            draft.attempt(lambda x: x.take("vectorize", loop=x.loops[-1]))
        is_alone = len(draft.depths) > 1 and len(blocks_in(draft.loops[:1])) == 1
        if is_alone and any(
            x.kind is PARALLEL for x in statements(draft.sized.body) if isinstance(x, Loop)
        ):
            draft.attempt(lambda x: x.take("parallel", loop=x.loops[x.depths[0]]))


def _vectorize(draft: Draft, depth: int, sinks: bool, size: int = 0) -> None:
    loop = draft.loops[depth]
    is_shared = loop.kind is PARALLEL
    draft.free(
        [*(x for x in _vector_loops(draft, depth) if x.id != loop.id or size), *[loop] * bool(size)]
    )
    if size:
        draft.split(depth, size)
        depth += 1
    loop = draft.sink(depth) if sinks else draft.loops[depth]
    if loop.kind is not VECTORIZED:
        draft.take("vectorize", loop=loop)
    if is_shared:
        draft.take("parallel", loop=draft.loops[depth - 1 if size else draft.depths[0]])


def _factor(draft: Draft, loop: Loop, axis: int) -> Loop:
    """Give each iteration a partial result, and give the loop that now has them."""
    draft.name = draft.take("rfactor", loop=loop, factor_axis=axis).name
    return next((x for x in draft.loops if x.name == loop.name), loop)


def _partial_sums(draft: Draft, depth: int, size: int, joins_in_lanes: bool = False) -> None:
    name = draft.name
    draft.free([*_vector_loops(draft, depth), draft.loops[depth]])
    if draft.loops[depth].extent > size:
        draft.split(depth, size)
        depth += 1
    draft.take("vectorize", loop=_factor(draft, draft.loops[depth], -1))
    if joins_in_lanes:
        draft.name = name
        draft.split(len(draft.loops) - 1, size // CHAINS)
        draft.take("vectorize", loop=_factor(draft, draft.loops[-1], -1))


def _lane_options(draft: Draft, depth: int) -> Iterator[Option]:
    loop, width, last = draft.loops[depth], draft.lanes, len(draft.loops) - 1
    if loop.extent < 4 or loop.kind is UNROLLED:
        return
    if draft.is_reduced(depth) or depth == last:
        for size in sorted({min(width * count, loop.extent) for count in (1, CHAINS)}):
            yield partial(_partial_sums, depth=depth, size=size)
        if loop.extent > 2 * width * CHAINS:
            yield partial(_partial_sums, depth=depth, size=width * CHAINS, joins_in_lanes=True)
    for sinks in () if draft.is_reduced(depth) else (False, True)[: 1 + (depth < last)]:
        yield partial(_vectorize, depth=depth, sinks=sinks)
        if loop.extent > 2 * width and (depth < last or loop.kind is PARALLEL):
            yield partial(_vectorize, depth=depth, sinks=sinks, size=width * (1 + sinks))


def _runs_along_rows(draft: Draft, depth: int) -> bool:
    return any(abs(stride or 0) in (1, 2) for stride in draft.strides(depth).values())


def lanes(draft: Draft) -> Iterator[Option]:
    """Give the vector lanes to a loop that runs along the rows of some buffer."""
    for depth in draft.depths[-5:]:
        if _runs_along_rows(draft, depth):
            yield from _lane_options(draft, depth)


def lanes_across(draft: Draft) -> Iterator[Option]:
    """Give them to any other loop. That pays where there is much to compute, or no choice."""
    for depth in [] if draft.marked(VECTORIZED) else draft.depths[-3:]:
        if not _runs_along_rows(draft, depth):
            yield from _lane_options(draft, depth)


def order(draft: Draft) -> Iterator[Option]:
    """Put innermost a loop that runs along rows."""
    if not draft.marked(VECTORIZED):
        for depth in draft.depths[-4:-1]:
            if 1 in draft.strides(depth).values() and draft.loops[depth].kind is not PARALLEL:
                yield partial(Draft.sink, depth=depth)


def _share(draft: Draft, depth: int, lifts: bool = False, fuses: bool = False) -> None:
    loop = draft.loops[depth]
    draft.free([*draft.marked(PARALLEL), *[loop, draft.loops[depth + fuses]] * fuses])
    if loop.kind is VECTORIZED:
        step = draft.lanes * CHAINS
        draft.free([loop])
        draft.split(depth, -(-loop.extent // (draft.target.threads * step)) * step)
        draft.take("vectorize", loop=draft.loops[depth + 1])
    if fuses:
        draft.take("fuse", loops=[*draft.loops[depth : depth + 2]])
    if lifts:
        draft.isolate(0)
        draft.arrange([draft.loops[depth], *draft.loops[:depth]])
        depth = 0
    if not draft.attempt(lambda x: x.take("parallel", loop=x.loops[depth])):
        for buffer in scratch_buffers(draft.sized, draft.loops[depth]):
            draft.take("privatize", loop=draft.loops[depth], buffer=buffer.name)
        draft.take("parallel", loop=draft.loops[depth])


def _share_reduction(draft: Draft, depth: int) -> None:
    known, threads = {x.name for x in draft.sized.blocks}, draft.target.threads
    draft.free([*draft.marked(PARALLEL), draft.loops[depth]])
    if len(loads(draft.block.target)) > 1:
        draft.take("parallel", loop=draft.take("private_bins", loop=draft.loops[depth]))
        return
    draft.split(depth, -(-draft.loops[depth].extent // threads))
    draft.take("parallel", loop=_factor(draft, draft.loops[depth], 0))
    _finish_new_blocks(draft, known)


def threads(draft: Draft) -> Iterator[Option]:
    """Choose the loop that the threads share."""
    for depth in draft.depths[:3] if draft.target.threads > 1 else ():
        loop, is_first = draft.loops[depth], depth == draft.depths[0]
        if loop.kind in (PARALLEL, UNROLLED):
            continue
        if is_first and loop.kind is not VECTORIZED:
            yield partial(_share_reduction, depth=depth)
        if draft.is_reduced(depth):
            continue
        yield partial(_share, depth=depth)
        if not is_first:
            yield partial(_share, depth=depth, lifts=True)
        elif loop.extent < 4 * draft.target.threads and depth + 2 < len(draft.loops):
            yield partial(_share, depth=depth, fuses=True)


def _register_tile(
    draft: Draft, row: int, column: int, shape: tuple[int, int], rows_first: bool
) -> None:
    reduced = [depth for depth in draft.depths if draft.is_reduced(depth)]
    top = min(row, column, reduced[-1])
    was_shared = any(loop.kind is PARALLEL for loop in draft.loops[top:])
    draft.free(draft.loops[top:])
    draft.isolate(top)
    loops = draft.loops
    tile = {row: loops[row], column: loops[column]}
    outer = {n: loops[n] for n in range(top, len(loops)) if n not in (*tile, *reduced)}
    cut = {n: size for n, size in zip(tile, shape, strict=True) if loops[n].extent > size}
    if cut:
        made = draft.take("tile", loops=[loops[n] for n in cut], factors=[*cut.values()])
        outer |= zip(cut, made, strict=False)
        tile |= zip(cut, made[len(cut) :], strict=True)
    spatial = [outer[n] for n in sorted(outer, key=lambda n: (not rows_first and n != column, n))]
    draft.arrange([*spatial, *(loops[n] for n in reduced if n >= top), *tile.values()])
    draft.take("unroll", loop=tile[row])
    draft.take("vectorize", loop=tile[column])
    if was_shared and spatial:
        wide = [x for x in spatial if draft.loops[draft.depth_of(x)].extent > 1]
        draft.take("parallel", loop=(wide or spatial)[0])


def register_tile(draft: Draft) -> Iterator[Option]:
    """Keep a tile of sums in registers while the reduction runs, so that loads are shared."""
    spatial = [depth for depth in draft.depths if not draft.is_reduced(depth)]
    if len(spatial) == len(draft.depths) or draft.marked(UNROLLED):
        return
    width, room = draft.lanes, draft.target.processor.vector_registers * 7 // 8
    for row, column in itertools.permutations(spatial[-4:], 2):
        along, across = draft.strides(column), draft.strides(row)
        is_shared = any(stride and across[name] == 0 for name, stride in along.items())
        if not is_shared or 1 not in along.values() or 2 * draft.loops[column].extent < width:
            continue
        rows, columns = draft.loops[row].extent, draft.loops[column].extent
        for count in {min(count, -(-columns // width)) for count in (2, 4)}:
            most = min((room - count) // count, 12, rows)
            height = max(range(most // 2 + 1, most + 1), key=lambda n: (rows % n == 0, n))
            for rows_first in (False, True):
                shape = height, count * width
                yield partial(
                    _register_tile, row=row, column=column, shape=shape, rows_first=rows_first
                )


def _jam(draft: Draft, depth: int, size: int) -> None:
    loop = draft.loops[depth]
    if loop.extent > size or loop.kind is PARALLEL:
        draft.free([loop])
        draft.split(depth, size)
        if loop.kind is PARALLEL:
            draft.take("parallel", loop=draft.loops[depth])
        depth += 1
    last = draft.loops[-1]
    is_tile = last.kind is VECTORIZED and last.extent <= CHAINS * draft.lanes
    draft.take("unroll", loop=draft.sink(depth, keeps=is_tile and depth < len(draft.loops) - 1))


def jam(draft: Draft) -> Iterator[Option]:
    """Do a few iterations of a loop together, inside the innermost one."""
    for depth in draft.depths[-4:]:
        if draft.loops[depth].kind in (LoopKind.SERIAL, PARALLEL):
            yield partial(_jam, depth=depth, size=4)


def _unroll_short(draft: Draft, depths: list[int]) -> None:
    for depth in depths:
        draft.take("unroll", loop=draft.loops[depth])


def unroll(draft: Draft) -> Iterator[Option]:
    """Write out the short loops, such as those over a window."""
    loops = draft.loops
    short = [
        n for n in draft.depths[1:] if loops[n].kind == "serial" and loops[n].extent <= MAX_UNROLLED
    ]
    for count in range(1, min(len(short), 3) + 1):
        yield partial(_unroll_short, depths=short[-count:])


def _pack(draft: Draft, operand: int, depth: int) -> None:
    known = {x.name for x in draft.sized.blocks}
    draft.take("pack", block=draft.block, operand=operand, loop=draft.loops[depth])
    _finish_new_blocks(draft, known)


def pack(draft: Draft) -> Iterator[Option]:
    """Copy an operand that is read again and again, in the order in which it is read."""
    block, loops = draft.block, draft.loops
    if not draft.marked(VECTORIZED):
        return
    for number, load in enumerate(operands(block)[:4]):
        moving = load.substitute(block.binding_of).variables
        if load.buffer in draft.sized.params or len(moving) > 1:
            reusing = [
                n
                for n in draft.depths
                if loops[n].var not in moving and loops[n].kind in ("serial", "parallel")
            ]
            for depth in reusing[:2]:
                if any(x.var in moving for x in loops[depth:]):
                    yield partial(_pack, operand=number, depth=depth)


def _cache_tile(draft: Draft, depths: list[int], size: int, top: int) -> None:
    loops = draft.loops
    cut = [loops[n] for n in depths]
    draft.free(cut)
    draft.isolate(top)
    made = draft.take("tile", loops=[draft.loops[n] for n in depths], factors=[size] * len(depths))
    outer, inner = made[: len(cut)], made[len(cut) :]
    passed = [x for x in draft.loops[top : draft.depth_of(outer[-1])] if x.id != outer[0].id]
    draft.arrange([*outer, *passed])
    for old, strips, strip in zip(cut, outer, inner, strict=True):
        if old.kind is not LoopKind.SERIAL:
            step = "parallel" if old.kind is PARALLEL else "vectorize"
            draft.take(step, loop=strips if old.kind is PARALLEL else strip)


def cache_tile(draft: Draft) -> Iterator[Option]:
    """Cut long loops into strips, so that what an outer loop comes back to is still in cache."""
    loops = draft.loops
    long = [n for n in draft.depths if loops[n].extent >= 64 and loops[n].kind is not UNROLLED][-3:]
    for first, second in itertools.pairwise(long):
        for size in (16, 32):
            yield partial(_cache_tile, depths=[first, second], size=size, top=first)
    for depth in long:
        size = 256 if loops[depth].extent >= 512 else 0
        for top in [n for n in draft.depths if n < depth and size][-2:]:
            yield partial(_cache_tile, depths=[depth], size=size, top=top)


def _transposing_tile(draft: Draft, row: int, column: int) -> None:
    was_shared, width = bool(draft.marked(PARALLEL)), draft.lanes
    draft.free(draft.loops[min(row, column) :])
    made = draft.take("tile", loops=[draft.loops[row], draft.loops[column]], factors=[width] * 2)
    draft.take("unroll", loop=made[2])
    draft.take("vectorize", loop=made[3])
    if was_shared and not draft.marked(PARALLEL):
        draft.take("parallel", loop=made[0])


def transposing_tile(draft: Draft) -> Iterator[Option]:
    """Read rows of a square tile and write its columns, with the turn made in registers."""
    written = draft.block.buffer.name
    for row, column in itertools.permutations(draft.depths[-3:], 2):
        along, across = draft.strides(column), draft.strides(row)
        is_turned = any(
            across[name] == 1 and stride not in (0, 1) for name, stride in along.items()
        )
        if is_turned and along[written] == 1 and not draft.is_reduced(row):
            yield partial(_transposing_tile, row=row, column=column)


def _join(draft: Draft, step: str, name: str, depth: int) -> None:
    known = {x.name for x in draft.sized.blocks} - {name}
    draft.take(step, block=name, loop=draft.loops[depth])
    _finish_new_blocks(draft, known)


def fuse(draft: Draft) -> Iterator[Option]:
    """Use a stage's results while they are in cache, or never store them."""
    kernel, block = draft.sized, draft.block
    if block.buffer not in kernel.params:
        yield lambda x: x.take("compute_inline", block=block.name)
    site = site_of(kernel, block)
    for step, others in (("compute_at", producers), ("reverse_compute_at", consumers)):
        for other in others(kernel, block)[-2:]:
            if step == "compute_at" and other.buffer not in kernel.params:
                yield partial(Draft.take, name="compute_inline", block=other.name)
            depth = site.shared_depth(site_of(kernel, other))
            for depth in [n for n in draft.depths[:-1] if n >= depth][:1]:  # noqa: B020
                yield partial(_join, step=step, name=other.name, depth=depth)


def _merge(draft: Draft, roots: list[Loop], shares: bool) -> None:
    draft.free(roots)
    merged = draft.take("merge", loops=roots)
    if shares or any(root.kind is PARALLEL for root in roots):
        draft.take("parallel", loop=merged)


def merge(draft: Draft) -> Iterator[Option]:
    """Take each row through all stages, under one outer loop. The stages keep their inner loops."""
    if len(draft.loops) < 2:
        return
    outer, body = draft.loops[0], draft.sized.body
    for _, run in itertools.groupby(body, lambda x: isinstance(x, Loop) and x.extent):
        roots = [each for each in run if isinstance(each, Loop)]
        ids = [each.id for each in roots]
        if outer.id not in ids:
            continue
        at = ids.index(outer.id)
        for first, last in {(0, len(roots)), (max(at - 1, 0), at + 1), (at, at + 2)}:
            if len(chosen := roots[first:last]) > 1:
                yield partial(_merge, roots=chosen, shares=False)
                if draft.target.threads > 1:
                    yield partial(_merge, roots=chosen, shares=True)


#: Each move, and how many of its options are worth measuring.
MOVES: dict[Move, int] = {
    register_tile: 2,
    lanes: 2,
    threads: 1,
    lanes_across: 1,
    pack: 2,
    jam: 1,
    transposing_tile: 1,
    cache_tile: 1,
    merge: 1,
    fuse: 1,
    unroll: 1,
    order: 1,
}
#: The moves that one idea makes on several blocks.
REPEATED = (lanes, threads)
