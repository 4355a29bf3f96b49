"""Running kernels for the coach, in a process that can be stopped in the middle of one."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from workbench.coach.subject import Sizes, Subject
from workbench.errors import BoundsError, Error
from workbench.ir.expr import Buffer
from workbench.ir.program import Kernel, LoopKind
from workbench.ir.tree import all_loops
from workbench.measure.references import tamings
from workbench.measure.stopwatch import Stopwatch, in_turns
from workbench.measure.worker import POLL_SECONDS, Checkpoint, Worker
from workbench.runtime.arguments import Array, example_arrays
from workbench.runtime.build import build_kernel
from workbench.runtime.executable import Executable
from workbench.target import Target

T = TypeVar("T")

#: The seconds spent on timing a quick kernel, and on holding two against each other.
BUDGET, DUEL_BUDGET = 0.03, 0.06
#: How often threaded code is timed again, while other work disturbs it.
RETRIES = 2
#: A ratio nearer to 1 than this is measured again, in turns, unless a call is slow.
CLOSE, SLOW_SECONDS = 1.3, 0.1
#: A variant gets this many seconds to be built or emulated, and this many times its rival's to run.
PATIENCE_SECONDS, PATIENCE_FACTOR = 10.0, 4.0


class Score(NamedTuple):
    """The seconds of a kernel's quickest call, or on the emulator its estimate."""

    cost: float
    is_busy: bool = False
    #: The emulator's counts.
    counts: dict[str, Any] | None = None


class _OverdueError(Exception):
    pass


@cache
def _shared(_process: int) -> tuple[Worker, threading.Lock]:
    """The worker of callers who bring none. A forked child must not talk to its parent's."""
    return Worker(), threading.Lock()


class Runner:
    """`checkpoint` is called often, and raises to cancel whatever the coach is doing."""

    def __init__(self, worker: Worker | None = None, checkpoint: Checkpoint = lambda: None) -> None:
        self._worker, self._lock = (worker, threading.Lock()) if worker else _shared(os.getpid())
        self.checkpoint = checkpoint

    def call(self, function: Callable[[], T], limit: float = math.inf) -> T:
        def checkpoint() -> None:
            self.checkpoint()
            if time.monotonic() > deadline:
                raise _OverdueError

        while not self._lock.acquire(timeout=POLL_SECONDS):
            self.checkpoint()
        try:
            deadline = time.monotonic() + limit
            return self._worker.call(function, checkpoint)
        finally:
            self._lock.release()

    def score(self, subject: Subject, kernel: Kernel) -> Score:
        """Raises `RunError` if the kernel cannot be built or run."""
        measure = partial(_score, kernel, subject.target, subject.sizes, math.inf)
        found = self.call(measure)
        # Every ratio rests on this time, and a slow kernel's may be that of one disturbed call.
        if found.is_busy and found.cost < 10 * SLOW_SECONDS:
            found = min(found, self.call(measure), key=lambda each: each.cost)
        return found

    def attempt(self, subject: Subject, kernel: Kernel, rival: float) -> Score | None:
        """The score of a variant, roughly if it is worse than `rival`. None if there is none."""
        is_timed = subject.target.kind != "emulator"
        limit = PATIENCE_SECONDS + (PATIENCE_FACTOR * rival if is_timed else 0.0)
        try:
            return self.call(partial(_score, kernel, subject.target, subject.sizes, rival), limit)
        except (Error, _OverdueError):
            return None

    def ratio(
        self, subject: Subject, old: tuple[Kernel, Score], new: tuple[Kernel, Score]
    ) -> float:
        """How many times faster `new` is. Where noise could decide that, they run in turns."""
        ratio = old[1].cost / new[1].cost
        is_quick = subject.target.kind != "emulator" and old[1].cost < SLOW_SECONDS
        if is_quick and (1 / CLOSE < ratio < CLOSE or old[1].is_busy or new[1].is_busy):
            return self.call(partial(_duel, old[0], new[0], subject.target, subject.sizes))
        return ratio


class Inputs(NamedTuple):
    arrays: list[Array]
    #: Puts back what a kernel that works in place has changed.
    restore: Callable[[], None] | None


_inputs: dict[tuple[tuple[Buffer, ...], Sizes], Inputs] = {}


def warmed(built: Executable, sizes: Sizes) -> tuple[Stopwatch, Inputs]:
    """A stopwatch that has made its first call. All variants of a kernel share their arrays."""
    kernel = built.kernel

    def first_call(inputs: Inputs) -> tuple[Stopwatch, Inputs]:
        if inputs.restore:
            inputs.restore()
        watch = Stopwatch(built.timer(built.checked(inputs.arrays)), inputs.restore)
        watch.first_call()
        return watch, inputs

    # Two kernels may have equal parameters, and need other values in them.
    key = kernel.params, (*sizes, (kernel.name, None))
    if key in _inputs:
        try:
            return first_call(_inputs[key])
        except BoundsError:
            pass
    _inputs.clear()
    problems = []
    for changes in tamings(kernel):
        arrays = example_arrays(kernel, sizes=dict(sizes))
        for change in changes:
            for array in (each for each in arrays if each.shape):
                change(array)
        try:
            found = first_call(Inputs(arrays, _restorer(kernel, arrays)))
        except BoundsError as error:
            problems.append(error)
        else:
            _inputs[key] = found[1]
            return found
    raise problems[0]


def _restorer(kernel: Kernel, arrays: list[Array]) -> Callable[[], None] | None:
    def is_read_first(param: Buffer) -> bool:
        return param in next(x for x in kernel.blocks if param in (x.buffer, *x.reads)).reads

    pairs = zip(kernel.params, arrays, strict=True)
    saved = [
        (x, x.copy()) for param, x in pairs if param in kernel.outputs and is_read_first(param)
    ]

    def restore() -> None:
        for array, values in saved:
            array[...] = values

    return restore if saved else None


@lru_cache(maxsize=8)
def _built(kernel: Kernel, target: Target) -> Executable:
    return build_kernel(kernel, target, use_cache=False)


def _score(kernel: Kernel, target: Target, sizes: Sizes, rival: float) -> Score:
    if target.kind == "emulator":
        from workbench.coach.gpu_counts import estimated

        cost, counts = estimated(kernel, target, sizes)
        return Score(cost, counts=counts)
    watch = warmed(_built(kernel, target), sizes)[0]
    measured = watch.measure(BUDGET, rival)
    # Threads that wake on one core take a while to part, and until then they gain nothing.
    is_threaded = any(loop.kind is LoopKind.PARALLEL for loop in all_loops(kernel))
    for _ in range(RETRIES if is_threaded else 0):
        if measured.is_busy and measured.best < SLOW_SECONDS:
            measured = min(watch.measure(DUEL_BUDGET), measured, key=lambda each: each.best)
    return Score(measured.best, measured.is_busy)


def _duel(old: Kernel, new: Kernel, target: Target, sizes: Sizes) -> float:
    watches = [warmed(_built(each, target), sizes)[0] for each in (old, new)]
    before, after = in_turns(watches, DUEL_BUDGET)
    # A gain counts only as far as the quickest calls and the usual ones both show it.
    return min(before.best / after.best, before.seconds / after.seconds, key=lambda x: abs(x - 1))
