"""The ideas that the coach tries on a GPU. `moves` says what a move is."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from operator import methodcaller

from workbench.analysis.dependences import carried_conflict
from workbench.coach.drafts import Draft, Move, Option
from workbench.ir.program import Loop, LoopKind, blocks_in, statements
from workbench.lower.gpu.nodes import WARP
from workbench.lower.gpu.pipeline import is_bound
from workbench.schedule.errors import ScheduleError

THREADS = 256
ALONG = "threadIdx.x"


def _band(draft: Draft) -> list[Loop]:
    """The outer loops that hold nothing but each other."""
    loops = draft.loops
    count = next((n + 1 for n, loop in enumerate(loops) if len(loop.body) > 1), len(loops))
    return [*loops[:count]]


def _independent(draft: Draft) -> list[Loop]:
    return [x for x in _band(draft) if x.extent > 1 and not carried_conflict(draft.sized, x)]


def _as_one(draft: Draft, loops: list[Loop]) -> Loop:
    """Fuse some loops. Open ones cannot be, so those around the last get grid axes of their own."""
    if len(loops) > 1:
        with suppress(ScheduleError):
            depth = draft.depth_of(draft.take("fuse", loops=loops))
            return draft.loops[depth]
    for loop, axis in zip(loops[-2::-1], "yz", strict=False):
        draft.take("bind", loop=loop, thread_axis=f"blockIdx.{axis}")
    return loops[-1]


def _spread(draft: Draft, along: Loop) -> None:
    chosen = [*(x for x in _independent(draft) if x.id != along.id), along]
    inside = [x for x in statements(draft.loops[:1]) if isinstance(x, Loop) and x.thread]
    draft.free([*inside, *chosen])
    draft.arrange([*chosen, *(x for x in _band(draft) if all(x.id != y.id for y in chosen))])
    whole = _as_one(draft, chosen)
    threads = min(THREADS, whole.extent)
    blocks, thread = draft.take("split", loop=whole, factors=[None, threads])
    draft.take("bind", loop=blocks, thread_axis="blockIdx.x")
    draft.take("bind", loop=thread, thread_axis=ALONG)


def _reduce_together(draft: Draft) -> None:
    rows, last = _independent(draft), len(draft.loops) - 1
    draft.free(draft.loops)
    draft.split(last, min(THREADS, -(-draft.loops[last].extent // WARP) * WARP))
    draft.take("bind", loop=draft.loops[-1], thread_axis=ALONG)
    if rows:
        draft.take("bind", loop=_as_one(draft, rows), thread_axis="blockIdx.x")


def spread(draft: Draft) -> Iterator[Option]:
    """Share a nest among blocks and threads, with a warp's threads along a row."""
    for loop in reversed(_independent(draft)[-3:]):
        yield partial(_spread, along=loop)
    last = len(draft.loops) - 1
    if draft.depths and draft.is_reduced(last) and 1 in draft.strides(last).values():
        yield _reduce_together


def _exchange(draft: Draft, first: Loop, second: Loop) -> None:
    draft.take("bind", loop=second, thread_axis=first.thread)
    draft.take("bind", loop=first, thread_axis=second.thread)


def _exchange_through_serial(draft: Draft, first: Loop, second: Loop) -> None:
    draft.free([first])
    _exchange(draft, first, second)


def exchange(draft: Draft) -> Iterator[Option]:
    """Let another loop have the threads that are neighbours."""
    bound = draft.marked(LoopKind.THREAD)
    for first in (loop for loop in bound if loop.thread == ALONG):
        for second in (loop for loop in bound if loop.thread != ALONG):
            for option in (_exchange, _exchange_through_serial):
                yield partial(option, first=first, second=second)


def pad(draft: Draft) -> Iterator[Option]:
    """Lengthen the rows of a shared buffer, so that a column crosses all banks."""
    for block in draft.sized.blocks:
        if block.buffer.scope.startswith("shared") and len(block.buffer.shape) > 1:
            for factor, offset in ((WARP, 1), (8, 4)):
                arguments = {"buffer_index": 0, "axis": -2, "factor": factor, "offset": offset}
                yield methodcaller("take", "storage_align", block=block.name, **arguments)


def _keep_in_register(draft: Draft) -> None:
    copy = draft.take("cache_write", block=draft.name, storage_scope="local")
    draft.take("reverse_compute_at", block=copy, loop=draft.marked(LoopKind.THREAD)[-1])


def local_sum(draft: Draft) -> Iterator[Option]:
    """Keep a thread's running sum out of global memory."""
    is_summed = any(map(draft.is_reduced, draft.depths))
    if is_summed and draft.marked(LoopKind.THREAD) and draft.block.buffer.scope == "global":
        yield _keep_in_register


def _stage(draft: Draft, buffer: str, depth: int, size: int) -> None:
    threads = {x.thread: x.extent for x in draft.loops if x.thread.startswith("threadIdx")}
    if size:
        draft.split(depth, size)
    at = draft.loops[depth]
    copy = draft.take(
        "read_at", loop=at, block=draft.name, read_buffer_index=buffer, storage_scope="shared"
    )
    draft.name = copy.name
    if not (own := draft.loops[depth + 1 :]):
        raise ScheduleError("there is nothing to share")
    whole = draft.take("fuse", loops=[*own]) if len(own) > 1 else own[0]
    axes = sorted(threads, reverse=True)
    _, *parts = draft.take("split", loop=whole, factors=[None, *(threads[x] for x in axes)])
    for part, axis in zip(parts, axes, strict=True):
        draft.take("bind", loop=part, thread_axis=axis)


def stage(draft: Draft) -> Iterator[Option]:
    """Have the threads of a block fetch a tile into shared memory together."""
    loops = draft.loops
    threads = [n for n, x in enumerate(loops) if x.thread.startswith("threadIdx")]
    inside = [n for n in draft.depths if threads and n > threads[-1] and draft.is_reduced(n)]
    blocks = [n for n, x in enumerate(loops) if x.thread.startswith("blockIdx")]
    for buffer in (x for x in draft.block.reads if x.scope == "global" and threads):
        if inside:
            size = WARP if len(inside) == 1 and loops[inside[0]].extent > WARP else 0
            yield partial(_stage, buffer=buffer.name, depth=inside[0], size=size)
        elif blocks:
            yield partial(_stage, buffer=buffer.name, depth=blocks[-1], size=0)


def urgent_blocks(draft: Draft) -> list[str]:
    """The block with the most work: of the nests that are not bound yet, if there are any."""
    unbound = blocks_in(root for root in draft.kernel.body if not is_bound(root))
    names = [name for name in draft.shares if any(block.name == name for block in unbound)]
    return names[:1] or [*draft.shares][:2]


MOVES: tuple[Move, ...] = (pad, exchange, spread, local_sum, stage)
