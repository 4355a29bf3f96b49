"""Placing barriers between accesses by different threads, and tidying guards.

Guards sit on single instructions while this runs, so every thread reaches every barrier.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from workbench.ir.expr import Buffer
from workbench.ir.guards import NEVER, Guards
from workbench.ir.index import Index, Var
from workbench.lower.gpu.conflicts import ThreadAccess, is_surely_one_thread, may_cross
from workbench.lower.gpu.nodes import (
    Await,
    Barrier,
    Body,
    Commit,
    Copy,
    FragmentMove,
    Geometry,
    GroupPhase,
    Leaf,
    Serial,
    Shuffle,
    Step,
    When,
    reads,
    writes,
)
from workbench.lower.nodes import Store

_ROW = "#row"


def touches(leaf: Leaf, watched: Collection[Buffer]) -> Iterator[ThreadAccess]:
    """The accesses of an instruction to some buffers."""
    spread = Index()
    if isinstance(leaf, Copy):
        spread = Index.of(Var("#lane", leaf.count))
    elif isinstance(leaf, FragmentMove):
        row, column = map(Var, (_ROW, "#column"), leaf.shape)
        spread = Index.of(row) * leaf.stride + Index.of(column)
    guards = getattr(leaf, "guards", ())
    is_update = isinstance(leaf, Store) and bool(leaf.combiner)
    for loads, is_write in ((reads(leaf), False), (writes(leaf), True)):
        for load in loads:
            if load.buffer in watched:
                place, is_atomic = (load.indices[0] + spread,), is_write and is_update
                yield ThreadAccess(load.buffer, place, guards, is_write, is_atomic)


class _Placed(NamedTuple):
    steps: Body
    #: The accesses before the first barrier, and those after the last.
    head: list[ThreadAccess]
    tail: list[ThreadAccess]
    has_barrier: bool


class BarrierPlacer:
    """Adds the barriers that the shared and global buffers in `watched` need."""

    def __init__(
        self, geometry: Geometry, watched: Collection[Buffer], fixed: Sequence[Var]
    ) -> None:
        self.watched = watched
        self.threads = frozenset(v for v in geometry.thread_variables if v.extent > 1)
        self.fixed = (*fixed, *geometry.block_variables)
        self.lane = geometry.thread_variables[0]

    def __call__(self, body: Sequence[Step]) -> Body:
        return self._sequence(body, self.fixed).steps if self.threads else tuple(body)

    def _meet(self, first: ThreadAccess, second: ThreadAccess, fixed: tuple[Var, ...]) -> bool:
        if first.buffer != second.buffer or not (first.writes or second.writes):
            return False
        if first is second and first.is_atomic:
            return False
        if first is second and any(v.name == _ROW for v in first.variables):
            # A warp stores a tile as one, and the same lane always has the same element.
            return may_cross(first, second, fixed, self.threads - {self.lane})
        if first.buffer.scope == "shared" and first.writes != second.writes:
            # Threads nearly always trade data here, so an exact answer is not worth its time.
            return not is_surely_one_thread(first, second, frozenset(fixed), self.threads)
        return may_cross(first, second, fixed, self.threads)

    def _barrier(
        self, before: list[ThreadAccess], after: list[ThreadAccess], fixed: tuple[Var, ...]
    ) -> Barrier | None:
        for first in before:
            for second in after:
                if self._meet(first, second, fixed):
                    done = "written" if first.writes else "read"
                    wanted = "overwritten" if second.writes else "read"
                    return Barrier(f"{first.buffer.name} is {done} above and {wanted} next")
        return None

    def _sequence(self, body: Sequence[Step], fixed: tuple[Var, ...]) -> _Placed:
        steps: list[Step] = []
        head: list[ThreadAccess] = []
        tail: list[ThreadAccess] = []
        has_barrier = False
        for step in body:
            inner = self._step(step, fixed)
            if barrier := self._barrier(tail, inner.head, fixed):
                steps.append(barrier)
                tail, has_barrier = [], True
            if not has_barrier:
                head += inner.head
            tail = inner.tail if inner.has_barrier else tail + inner.tail
            has_barrier |= inner.has_barrier
            steps += inner.steps
        return _Placed(tuple(steps), head, tail, has_barrier)

    def _step(self, step: Step, fixed: tuple[Var, ...]) -> _Placed:
        if isinstance(step, When):
            return _Placed((step,), [], [], False)  # A fetch ahead, which has its own barrier.
        if not isinstance(step, Serial):
            found = list(touches(step, self.watched))
            return _Placed((step,), found, found, isinstance(step, Barrier))
        inner = self._sequence(step.body, (*fixed, step.var))
        if barrier := self._barrier(inner.tail, inner.head, fixed):
            inner = _Placed((*inner.steps, barrier), inner.head, [], True)
        return inner._replace(steps=(step._replace(body=inner.steps),))


def _peeled(step: Step) -> tuple[Guards, Body]:
    """The guards that all of a step is under, and the step without them."""
    if isinstance(step, Barrier | Commit | Await | Shuffle | GroupPhase):
        return (), (step,)
    if isinstance(step, When):
        return step.guards, gather_guards(step.body)
    if not isinstance(step, Serial):
        return step.guards, (step._replace(guards=()),)
    body = gather_guards(step.body)
    if len(body) != 1 or not isinstance(only := body[0], When):
        return (), (step._replace(body=body),) if body else ()
    inner = tuple(guard for guard in only.guards if step.var in guard.variables)
    outer = tuple(guard for guard in only.guards if step.var not in guard.variables)
    return outer, (step._replace(body=(When(inner, only.body),) if inner else only.body),)


def gather_guards(body: Sequence[Step]) -> Body:
    """Move guards out of the loops that they do not depend on, and share them among neighbours."""
    result: list[Step] = []
    for step in body:
        guards, inner = _peeled(step)
        if guards == NEVER or not inner:
            continue
        if not guards:
            result += inner
        elif result and isinstance(last := result[-1], When) and last.guards == guards:
            result[-1] = When(guards, last.body + inner)
        else:
            result.append(When(guards, inner))
    return tuple(result)
