"""How a loop runs: on threads, in vector lanes, unrolled, or on a GPU's blocks and threads."""

from __future__ import annotations

from dataclasses import replace

from workbench.analysis.dependences import Conflict
from workbench.analysis.lifetimes import scratch_buffers
from workbench.analysis.recurrences import reduces
from workbench.analysis.threads import concurrent_conflict
from workbench.analysis.verify import verify
from workbench.ir.program import Kernel, Loop, LoopKind, statements
from workbench.ir.tree import site_of, splice
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import unique_name
from workbench.schedule.open_sizes import is_open, open_refusal
from workbench.schedule.primitive import Rewrite, no_more_arguments, primitive

THREAD_AXES = (
    *(f"{kind}.{axis}" for kind in ("blockIdx", "threadIdx", "vthread") for axis in "xyz"),
    "vthread",
)


def _with_kind(kernel: Kernel, loop: Loop, kind: LoopKind, thread: str = "") -> Kernel:
    return splice(kernel, loop, [replace(loop, kind=kind, thread=thread)])


def _remedy(kernel: Kernel, loop: Loop, conflict: Conflict) -> str:
    name = unique_name(kernel, loop)
    if conflict.is_reduction and not conflict.is_certain:
        return f'private_bins("{name}") gives a loop whose iterations have their own bins.'
    if conflict.buffer in (each.name for each in scratch_buffers(kernel, loop)):
        return f'privatize("{name}", "{conflict.buffer}") gives each iteration its own copy.'
    if conflict.is_reduction or reduces(kernel, loop):
        return f'To share out the reduction, use rfactor("{name}") first.'
    return ""


def _concurrent(kernel: Kernel, loop: Loop, kind: LoopKind, verb: str, thread: str = "") -> Rewrite:
    changed = _with_kind(kernel, loop, kind, thread)
    conflict = concurrent_conflict(changed, site_of(changed, loop).node)
    if conflict is None:
        return Rewrite(changed)

    def others() -> list[str]:
        nest = statements([kernel.body[site_of(kernel, loop).path[0]]])
        return [
            unique_name(kernel, each)
            for each in nest
            if isinstance(each, Loop)
            and each.extent > 1
            and not verify(_with_kind(kernel, each, kind, thread))
        ]

    raise ScheduleError(
        str(conflict),
        loop,
        conflict=conflict,
        alternatives=others,
        alternatives_are=f"Loops that can {verb} here",
        hint=lambda: _remedy(kernel, loop, conflict),
    )


@primitive("run {loop} in parallel", no_more_arguments)
def parallel(kernel: Kernel, loop: Loop) -> Rewrite:
    """Run the iterations of a loop on several threads.

    Legal when no iteration writes an element that another reads or writes. A temporary that is
    filled and used within one iteration is private to it. Inside another parallel loop, it runs
    on the thread that reaches it.
    """
    return _concurrent(kernel, loop, LoopKind.PARALLEL, "run in parallel")


@primitive("vectorize {loop}", no_more_arguments)
def vectorize(kernel: Kernel, loop: Loop) -> Rewrite:
    """Run the iterations of a loop in the lanes of vector registers. It may have any extent.

    Legal when no iteration writes an element that another reads or writes, and the loops inside
    it are serial or unrolled.
    """
    return _concurrent(kernel, loop, LoopKind.VECTORIZED, "be vectorized")


@primitive("unroll {loop}", no_more_arguments)
def unroll(kernel: Kernel, loop: Loop) -> Rewrite:
    """Write out the body of a loop once for each iteration.

    Legal when no statement is copied more than 4,096 times in all.
    """
    if is_open(kernel, loop):
        raise open_refusal(loop, "it cannot be written out")
    return Rewrite(_with_kind(kernel, loop, LoopKind.UNROLLED))


def _suggest_serial(_: Kernel, loop: Loop) -> dict[str, object]:
    if loop.kind is LoopKind.SERIAL:
        raise ScheduleError(f"{loop.name} is a plain loop already", loop)
    return {}


@primitive("make {loops} plain again", _suggest_serial)
def serial(kernel: Kernel, *loops: Loop) -> Rewrite:
    """Take back `parallel`, `vectorize`, `unroll` or `bind`, so that loops can be shaped again.

    Always legal: a loop's kind never changes what the kernel computes.
    """
    if not loops:
        raise ScheduleError("it takes one loop or more")
    for loop in loops:
        kernel = _with_kind(kernel, site_of(kernel, loop).node, LoopKind.SERIAL)
    return Rewrite(kernel)


@primitive("bind {loop} to {thread_axis}", lambda *_: {"thread_axis": "threadIdx.x"})
def bind(kernel: Kernel, loop: Loop, thread_axis: str) -> Rewrite:
    """Run the iterations of a loop on a GPU's blocks, threads or virtual threads.

    Legal where `parallel` is. A reduction loop can also be bound to a `threadIdx` axis. And
    blocks and threads may update one element, as in a histogram, if the block that does so has no
    init: its updates become atomic.
    """
    if thread_axis not in THREAD_AXES:
        raise ScheduleError(f"{thread_axis!r} is not a GPU axis", loop, alternatives=THREAD_AXES)
    return _concurrent(kernel, loop, LoopKind.THREAD, "be bound", thread_axis)
