"""Timing an explorer's steps in the background.

One thread serves all explorers, so that no two timings disturb each other. Kernels run in a
process of their own, which is stopped when nobody waits any longer for what it is doing.
"""

from __future__ import annotations

import atexit
import hashlib
import inspect
import logging
import numbers
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from workbench.coach.runner import Runner
from workbench.errors import ArgumentError
from workbench.ir.printer import structural_key
from workbench.ir.program import Kernel, Module, as_module
from workbench.ir.sizes import sizes_in
from workbench.ir.tree import all_loops
from workbench.measure.stopwatch import Stopwatch, timer_of
from workbench.measure.worker import POLL_SECONDS, Worker
from workbench.runtime.arguments import example_arrays
from workbench.runtime.checked_timing import (
    Timing,
    time_kernel,
    time_numpy,
    time_unchecked,
    timing_of,
)
from workbench.runtime.roofs import measure_roofs
from workbench.schedule.schedule import Schedule
from workbench.target import Target
from workbench.ui.explorer.sizes import Sizes, own_sizes

#: How long unwanted work may go on. Most ends sooner, and a new process takes about as long.
GRACE_SECONDS = 0.3
#: If the unscheduled kernel takes longer, the steps passed over are timed only when visited.
SLOW_SECONDS = 0.5
#: A sweep ends at the first size at which a call takes longer.
SWEEP_SECONDS = 0.15
#: After a step, the cores are left to the browser for this long, to draw it.
_YIELD_SECONDS = 0.06
#: After a click, errands in this process leave the interpreter to its answer for this long.
_CLICK_SECONDS = 0.15


class Abandoned(Exception):
    """Nobody waits any longer for what the worker is doing."""


class Errand(NamedTuple):
    key: Hashable
    run: Callable[..., Any]
    #: Whether it runs in the notebook's own process, as a user's function has to.
    is_local: bool = False
    #: Whether it runs there too, but is given a `Runner` to which it sends the native work.
    takes_runner: bool = False


class Subject(NamedTuple):
    """What an explorer shows."""

    original: Kernel
    current: Kernel
    #: The kernel after each step of the present line.
    steps: Sequence[Kernel]
    sizes: Sizes = ()
    #: Whether those are the sizes that the baselines were given for.
    has_first_sizes: bool = True
    #: Other sizes at which to time `current` and `original`, small ones first.
    sweep: Sequence[Sizes] = ()


def baselines_from(given: object) -> dict[str, Any]:
    """`explore`'s baseline argument, as baselines by name."""
    if given is None:
        return {}
    name = getattr(given, "__name__", "<")
    named = given if isinstance(given, Mapping) else {"baseline" if "<" in name else name: given}
    for each in named.values():
        is_time = isinstance(each, numbers.Real) and 0 < float(each) < float("inf")
        if not (is_time or callable(each) or isinstance(each, Schedule)):
            raise ArgumentError(
                "A baseline is a function of the kernel's arrays, a kernel, a schedule, a time "
                f"in seconds, or a dict of those by name; not {each!r}."
            )
    return {str(k): x.mod if isinstance(x, Schedule) else x for k, x in named.items()}


def _time_callable(function: Callable[..., Any], subject: Subject) -> Timing | None:
    """Time a user's function: on all of the kernel's arrays, else on its inputs, else on none."""
    kernel = subject.original
    examples = example_arrays(kernel, sizes=dict(subject.sizes))
    arrays = [x.item() if p.is_scalar else x for x, p in zip(examples, kernel.params, strict=True)]
    inputs = [x for x, p in zip(arrays, kernel.params, strict=True) if p not in kernel.outputs]
    for arguments in (arrays, inputs, []):
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError:
            continue
        except ValueError:
            pass  # A built-in function may not tell its signature.
        if not (arguments or subject.has_first_sizes):
            return None
        return timing_of(Stopwatch(timer_of(partial(function, *arguments))))
    names = ", ".join(param.name for param in kernel.params)
    raise ArgumentError(f"The baseline must take the arrays {names}, or no arguments.")


class Bench:
    """The timings that one explorer wants, and those that it has."""

    def __init__(
        self, target: Target, baselines: Mapping[str, Any], changed: Callable[[], None]
    ) -> None:
        self.target = target
        self.baselines = dict(baselines)
        self.changed = changed
        self.subject: Subject | None = None
        #: Whether to stand back, as when nobody is looking, or a search needs the cores.
        self.is_held: Callable[[], bool] = bool
        #: What a caller is waiting for. That goes ahead even while held, or while a cell runs.
        self.awaited: Subject | None = None
        self.wants_roofs = False
        #: The coach's: what the user has asked for, and what may be done once the times are in.
        self.asked_errands: Callable[[], Iterable[Errand]] = tuple
        self.spare_errands: Callable[[], Iterable[Errand]] = tuple
        #: By a job's key, which for a step is (kernel, sizes): its result, or its error's text.
        self.results: dict[Hashable, Any] = {}

    def show(self, subject: Subject) -> None:
        self.subject = subject
        scheduler().wake(self)

    def finish(self, subject: Subject, deadline: float) -> None:
        """Wait until a subject is timed, or `time.monotonic` passes the deadline."""
        self.awaited = subject
        try:
            scheduler().wake(self)
            while next(self.jobs(), None) and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            self.awaited = None

    def forget(self, key: Hashable) -> None:
        self.results.pop(key, None)
        scheduler().wake(self)

    def record(self, job: Errand, result: Any) -> None:
        self.results[job.key] = result
        self.changed()

    @property
    def roofs_key(self) -> tuple[str, int, bool]:
        """Roofs are for as many threads as the steps on show use, and for their type."""
        assert self.subject is not None
        loops = all_loops(self.subject.current)
        is_wide = any(param.dtype.name == "f64" for param in self.subject.original.params)
        is_parallel = any(loop.kind == "parallel" for loop in loops)
        return "roofs", self.target.threads if is_parallel else 1, is_wide

    def jobs(self) -> Iterator[Errand]:
        """What is left to do, the most urgent first."""
        subject = self.awaited or (None if self.is_held() else self.subject)
        asked = (
            [] if self.awaited else [x for x in self.asked_errands() if x.key not in self.results]
        )
        if subject is None or self.target.kind not in ("cpu", "cuda"):
            yield from asked
            return
        original, current, steps, sizes, *_ = subject
        digest = hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]
        expected = scheduler().folder / f"{structural_key(original)}-{digest}.judge"

        def timing(kernel: Kernel) -> Errand:
            run = partial(time_kernel, kernel, original, self.target, expected, dict(sizes))
            return Errand((kernel, sizes), run)

        if (current, sizes) not in self.results:
            yield timing(current)
        yield from asked
        # A GPU cannot run the steps before the first `bind`, and its check needs no job of its own.
        if not self.target.is_gpu and (original, sizes) not in self.results:
            yield timing(original)
        for kernel in steps:
            found = self.results.get((kernel, sizes))
            if isinstance(found, Timing) and found.is_right is None and expected.exists():
                if kernel.params == original.params:
                    yield timing(kernel)
        wanted = list(self._baseline_jobs(subject, expected))
        wanted += self.sweep_jobs(subject)
        if self.wants_roofs and not self.target.is_gpu:
            _, threads, is_wide = key = self.roofs_key
            target = Target("cpu", threads, self.target.arch)
            wanted.append(Errand(key, partial(measure_roofs, target, 8 if is_wide else 4)))
        plain = self.results.get((original, sizes))
        if isinstance(plain, Timing) and plain.seconds < SLOW_SECONDS:
            wanted += map(timing, reversed(steps))
        wanted += self.spare_errands()
        yield from (job for job in wanted if job.key not in self.results)

    def sweep_jobs(self, subject: Subject) -> Iterator[Errand]:
        """The next size for each curve that has not ended."""
        for kernel in [subject.current, *([] if self.target.is_gpu else [subject.original])]:
            for sizes in subject.sweep:
                found = self.results.get(key := (kernel, sizes, None))
                if found is None:
                    yield Errand(key, partial(time_unchecked, kernel, self.target, dict(sizes)))
                if not isinstance(found, Timing) or found.seconds > SWEEP_SECONDS:
                    break

    def _baseline_jobs(self, subject: Subject, expected: Path) -> Iterator[Errand]:
        """A time, or a kernel of fixed size, says nothing once the sizes have been changed."""
        original, sizes, target = subject.original, subject.sizes, self.target
        if not self.baselines:
            run = partial(time_numpy, original, target, expected, dict(sizes))
            yield Errand((original, sizes, "numpy"), run)
        for name, given in self.baselines.items():
            key = original, sizes, name
            if isinstance(given, numbers.Real):
                if subject.has_first_sizes:
                    yield Errand(key, partial(Timing, float(given)), is_local=True)
            elif isinstance(given, Kernel | Module):
                module = as_module(given)
                kernel = module[original.name] if original.name in module else module.kernels[0]
                if subject.has_first_sizes or sizes_in(kernel):
                    own = own_sizes(kernel, sizes)
                    yield Errand(key, partial(time_kernel, kernel, original, target, expected, own))
            else:
                yield Errand(key, partial(_time_callable, given, subject), is_local=True)


class Scheduler:
    """The thread that runs the jobs of all benches."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="workbench-explorer-"))
        #: Timings wait while a cell runs: that cell may well be timing something itself.
        self.is_cell_running = False
        self._benches: list[Bench] = []
        self._quiet_until = 0.0
        self._lock = threading.Lock()
        self._awake = threading.Event()
        # Stopping the coach may cost its process, and the next timing must not wait for a new one.
        self._worker, self._coach_worker = Worker(), Worker()
        atexit.register(shutil.rmtree, self.folder, ignore_errors=True)
        threading.Thread(target=self._serve, name="workbench timings", daemon=True).start()

    def wake(self, bench: Bench) -> None:
        """Put a bench first in line."""
        with self._lock:
            self._benches = [bench, *(each for each in self._benches if each is not bench)]
        self._awake.set()

    def remove(self, bench: Bench) -> None:
        with self._lock:
            self._benches = [each for each in self._benches if each is not bench]
        self._awake.set()

    def give_way(self) -> None:
        """A click has come, which must not share the interpreter with the coach."""
        self._quiet_until = time.monotonic() + _CLICK_SECONDS

    def _next(self) -> tuple[Bench, Errand] | None:
        benches = [each for each in self._benches if each.awaited or not self.is_cell_running]
        return next(((bench, job) for bench in benches for job in bench.jobs()), None)

    def _serve(self) -> None:
        while True:
            self._awake.clear()
            try:
                if found := self._next():
                    self._run(*found)
                    continue
                if not self._benches:
                    self._worker.kill()
                    self._coach_worker.kill()
            except Exception:
                logging.getLogger("workbench").exception("The explorer's timing failed.")
            self._awake.wait(0.5)  # Nothing wakes it when a search or a cell ends.
            time.sleep(_YIELD_SECONDS)

    def _run(self, bench: Bench, job: Errand) -> None:
        last_wanted = time.monotonic()

        def checkpoint(grace: float = GRACE_SECONDS) -> None:
            nonlocal last_wanted
            if (urgent := self._next()) and urgent[1].key == job.key:
                last_wanted = time.monotonic()
            elif time.monotonic() - last_wanted >= grace:
                raise Abandoned

        def coach_checkpoint() -> None:
            if time.monotonic() - last_wanted >= POLL_SECONDS:
                checkpoint(_CLICK_SECONDS if self._coach_worker.is_busy else 0)
            while time.monotonic() < self._quiet_until and not self._coach_worker.is_busy:
                time.sleep(POLL_SECONDS)
                checkpoint(0)

        try:
            if job.takes_runner:
                result = job.run(Runner(self._coach_worker, coach_checkpoint))
            else:
                result = job.run() if job.is_local else self._worker.call(job.run, checkpoint)
        except Abandoned:
            return
        except Exception as error:
            result = str(error) or repr(error)
        bench.record(job, result)


@cache
def scheduler() -> Scheduler:
    from IPython import get_ipython

    made = Scheduler()
    if shell := get_ipython():
        shell.events.register("pre_run_cell", lambda _: setattr(made, "is_cell_running", True))
        shell.events.register("post_run_cell", lambda _: setattr(made, "is_cell_running", False))
    return made
