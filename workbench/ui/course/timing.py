"""Times of kernels and functions, and a bar chart of them."""

from __future__ import annotations

import builtins
import logging
import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from typing import Any, TypeAlias

from workbench.errors import ArgumentError
from workbench.ir.program import Kernel, Module, as_kernel
from workbench.measure.stopwatch import BUSY_NOTE, Measurement, Stopwatch, format_seconds, timer_of
from workbench.models.runner import ModelExecutable
from workbench.runtime.build import build_kernel
from workbench.runtime.executable import Executable, ExecutableModule
from workbench.schedule.schedule import Schedule
from workbench.target import Target, as_target

Sizes: TypeAlias = Mapping[str, Any]

BUDGET_SECONDS = 0.1
#: After a call, a BLAS's threads spin for about this long, and would slow what is timed next.
_SETTLING_SECONDS = 0.15
_BUSY = f"These times are rough, as {BUSY_NOTE}. Run the cell again."
#: The longest bar, in characters.
_BAR = 36


class Cost(float):
    """An estimate of the emulator's. It stays one when it is handed on, and is never seconds."""


def time_of(subject: object, target: Target | str = "cpu", *, sizes: Sizes | None = None) -> float:
    """The seconds that one call takes. On the emulator, a kernel's estimated cost instead.

    `subject` is a kernel or a schedule, which is built exactly as it is; a built kernel; a
    function with no arguments; or a number of seconds, which is given back. The time is the
    shortest of several samples, which other work on the machine disturbs least. `sizes` are the
    open sizes to time at.
    """
    with progress() as report:
        report("Timing…")
        found = measured(subject, as_target(target), sizes)
    if found.is_busy:
        logging.getLogger("workbench").warning("%s", _BUSY)
    return found.best


def is_time(subject: object) -> bool:
    return isinstance(subject, numbers.Real) and 0 < float(subject) < math.inf


def measured(subject: Any, target: Target, sizes: Sizes | None = None) -> Measurement:
    """Samples of anything that `time_of` takes. An estimate is one sample, which is a `Cost`."""
    if is_time(subject):
        is_cost = isinstance(subject, Cost) or target.kind == "emulator"
        return Measurement((Cost(subject) if is_cost else float(subject),))
    if isinstance(subject, Kernel | Module | Schedule):
        subject = build_kernel(as_kernel(subject), target)
    if isinstance(subject, Executable):
        # A fixed kernel may stand beside open ones.
        own = sizes if subject.kernel.sizes else None
        if subject.target.kind == "emulator":
            arrays = subject.arrays_to_try((), own)
            return Measurement((Cost(subject.estimate(arrays)),))  # type: ignore[attr-defined]
        return subject.measure(seconds=BUDGET_SECONDS, sizes=own)
    if isinstance(subject, ExecutableModule | ModelExecutable):
        return subject.measure(seconds=BUDGET_SECONDS)
    if not callable(subject):
        raise ArgumentError(
            f"Cannot time {subject!r}. Give a kernel, a schedule, a function or a time in seconds."
        )
    found = Stopwatch(timer_of(subject)).measure(BUDGET_SECONDS)
    time.sleep(_SETTLING_SECONDS)
    return found


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """In a notebook, a line that says what is being waited for, and is gone afterwards."""
    if not hasattr(getattr(builtins, "get_ipython", bool)(), "kernel"):
        yield lambda _: None
        return
    from IPython.display import display

    line = display({"text/plain": ""}, raw=True, display_id=True)  # type: ignore[no-untyped-call]
    try:
        yield lambda text: line.update({"text/plain": text}, raw=True)
    finally:
        line.update({}, raw=True)


def amount(seconds: float, is_estimate: bool) -> str:
    if not is_estimate:
        return format_seconds(seconds)
    return f"cost {seconds:,.0f}" if seconds >= 100 else f"cost {seconds:.3g}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.3g}×"


@dataclass(frozen=True, repr=False)
class Comparison:
    """Times by name. It shows as bars of speed, relative to the first."""

    seconds: Mapping[str, float]
    is_estimate: bool = False
    #: Whether the machine was too busy for the times to be trusted.
    is_busy: bool = False

    def _rows(self) -> list[tuple[str, str, float]]:
        first = next(iter(self.seconds.values()))
        return [
            (name, amount(seconds, self.is_estimate), first / seconds)
            for name, seconds in self.seconds.items()
        ]

    def __repr__(self) -> str:
        width = max(map(len, self.seconds))
        lines = [f"{name:{width}}  {x:>10}  {times(speed)}" for name, x, speed in self._rows()]
        return "\n".join(lines + [_BUSY] * self.is_busy)

    def _repr_html_(self) -> str:
        # A table, and bars of characters, are what is left when an export strips the styles.
        rows = self._rows()
        fastest = max(speed for _, _, speed in rows)
        cells = "".join(
            f'<tr style="background:none"><td style="text-align:left">{escape(name)}</td>'
            f'<td>{shown}</td><td style="text-align:left;white-space:nowrap"><span style="'
            f'letter-spacing:-1px;color:{"#f97316" if speed == fastest else "#3b82f6"}">'
            f"{'█' * round(_BAR * speed / fastest) or '▏'}</span> {times(speed)}</td></tr>"
            for name, shown, speed in rows
        )
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<table style="margin:0;table-layout:auto;font-size:inherit">{cells}</table></div>'
            + (f"<i>{_BUSY}</i>" if self.is_busy else "")
        )


def compare(
    subjects: Mapping[str, object], target: Target | str = "cpu", *, sizes: Sizes | None = None
) -> Comparison:
    """Time each of some named subjects, of the kinds that `time_of` takes."""
    if not isinstance(subjects, Mapping) or not subjects:
        raise ArgumentError('compare needs named subjects, as in compare({"plain": kernel}).')
    found = {}
    with progress() as report:
        for number, (name, subject) in enumerate(subjects.items(), 1):
            report(f"Timing {name} ({number} of {len(subjects)})…")
            found[str(name)] = measured(subject, as_target(target), sizes)
    costs = [name for name, each in found.items() if isinstance(each.best, Cost)]
    # A bare number is in the unit of the others.
    timed = [str(k) for k, x in subjects.items() if not is_time(x) and str(k) not in costs]
    if costs and timed:
        raise ArgumentError(
            f"Cannot compare {costs[0]!r}, a cost that the emulator estimates, with "
            f"{timed[0]!r}, a time. Compare costs with costs."
        )
    seconds = {name: each.best for name, each in found.items()}
    return Comparison(seconds, bool(costs), any(each.is_busy for each in found.values()))
