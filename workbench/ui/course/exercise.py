"""An exercise: a kernel, the structure and the speed to give it, and the check of an answer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from workbench.errors import ArgumentError, Error
from workbench.ir.index import MAX_SIZE
from workbench.ir.program import Kernel, Module, as_kernel
from workbench.measure.judge import Judge
from workbench.measure.stopwatch import BUSY_CONTENTION, BUSY_NOTE, Measurement, Stopwatch
from workbench.runtime.arguments import at_sizes
from workbench.runtime.build import build_kernel
from workbench.runtime.by_size import BySize
from workbench.runtime.executable import Executable
from workbench.runtime.judging import check, judge_of
from workbench.schedule.schedule import Schedule
from workbench.space.default import default_schedule
from workbench.target import Target, as_target
from workbench.ui.course import timing
from workbench.ui.course.require import Requirement
from workbench.ui.course.timing import Cost, Sizes, amount, times
from workbench.ui.course.verdict import ANSWER_VERSION, NOT_YET, Verdict, banner

#: How often both sides are timed at least, and at most while the machine is busy.
_TURNS, _PATIENT_TURNS = 2, 5


class Race(NamedTuple):
    """The shortest times of the rival and the answer, and whether they are to be trusted."""

    rival: float
    answer: float
    is_busy: bool = False

    @property
    def speedup(self) -> float:
        return self.rival / self.answer


def race(rival: Callable[[], Measurement], answer: Callable[[], Measurement], goal: float) -> Race:
    """Time both in turns, so that they meet the same load, until it is clear how they stand."""
    theirs, ours = [rival()], [answer()]
    while not isinstance(ours[0].best, Cost) and len(ours) < _PATIENT_TURNS:
        theirs.append(rival())
        ours.append(answer())
        if len(ours) >= _TURNS and _is_clear(theirs, ours, goal):
            break
    best = [min(each.best for each in side) for side in (theirs, ours)]
    return Race(best[0], best[1], not _is_clear(theirs, ours, goal))


def _is_clear(theirs: Sequence[Measurement], ours: Sequence[Measurement], goal: float) -> bool:
    if all(any(not each.is_busy for each in side) for side in (theirs, ours)):
        return True
    # Uneven samples still decide, if each had a core, and any two of them give the same verdict.
    slow, quick = (
        [x for each in side if each.contention <= BUSY_CONTENTION for x in each.samples]
        for side in (theirs, ours)
    )
    return bool(slow and quick) and not min(slow) / max(quick) < goal <= max(slow) / min(quick)


class Exercise:
    """A kernel to give a structure, and to speed up by `faster_by` over its plain loops or `than`.

    Args:
        faster_by: None sets no goal of speed, and nothing is timed.
        than: a kernel, a schedule as it is now, a built kernel, a time in seconds, or a function
            of the kernel's arrays, of its inputs, or of nothing.
        hint: what to tell a student who is not there yet.
        speed_hint: what to tell in its place, once nothing but speed is lacking.
        requires: what the scheduled loops must be like, from `require`.
        sizes: for open sizes, their values, or a list of such. The goal holds at each.
        coach: how much the coach says in `explore`: True, "hints" or False.
    """

    def __init__(
        self,
        kernel: object,
        faster_by: float | None = 1.0,
        target: Target | str = "cpu",
        *,
        than: object = None,
        hint: str = "",
        speed_hint: str = "",
        requires: Requirement | Iterable[Requirement] = (),
        sizes: Sizes | Sequence[Sizes] | None = None,
        coach: bool | str = "hints",
    ) -> None:
        if faster_by is not None and not timing.is_time(faster_by):
            raise ArgumentError(f"faster_by must be a positive number, not {faster_by!r}.")
        if coach not in (True, "hints", False):
            raise ArgumentError(f'coach must be True, "hints" or False, not {coach!r}.')
        self.kernel = as_kernel(kernel)
        self.faster_by, self.target, self.hint = faster_by, as_target(target), hint
        self.speed_hint, self.coach = speed_hint, coach
        self.requires = tuple(requires if isinstance(requires, Iterable) else [requires])
        for each in self.requires:
            if not isinstance(each, Requirement):
                raise ArgumentError(
                    f"requires takes the likes of require.parallel('i'), not {requires!r}."
                )
            each.check_names(self.kernel)
        given: Any = sizes if isinstance(sizes, list | tuple) and sizes else [sizes or {}]
        self.sizes: list[Sizes] = [*given]
        for values in self.sizes:
            if not isinstance(values, Mapping):
                raise ArgumentError(f'sizes takes the likes of {{"M": 64}}, not {values!r}.')
            at_sizes(self.kernel, values)
        self._than = self._as_rival(than)
        self._judges: dict[int, Judge] = {}

    def _as_rival(self, than: Any) -> Any:
        if isinstance(than, Schedule | Module):
            return as_kernel(than)  # Steps that it takes later are the student's, not the rival's.
        if callable(than) and not isinstance(than, Kernel | Executable):
            _arguments_for(than, self.kernel)
        elif not (than is None or callable(than) or timing.is_time(than)):
            raise ArgumentError(
                f"than takes a kernel, a schedule, a function or a time in seconds, not {than!r}."
            )
        if self.target.kind != "emulator" and isinstance(than, Cost):
            raise ArgumentError('than is a cost of the emulator, so the target must be "emulator".')
        is_costed = than is None or timing.is_time(than) or isinstance(than, Kernel | Executable)
        if self.target.kind == "emulator" and not is_costed:
            raise ArgumentError("The emulator tells no time, so than cannot be a function.")
        return than

    @cached_property
    def _rival(self) -> Any:
        if self._than is not None:
            return self._than
        # Plain loops cannot run on a GPU, so there the rival is the default schedule.
        return self._known_to_run

    @cached_property
    def _known_to_run(self) -> Kernel:
        if not self.target.is_gpu:
            return self.kernel
        return as_kernel(default_schedule(self.kernel, self.target))

    @property
    def _rival_name(self) -> str:
        if self._than is None:
            return "the default schedule" if self.target.is_gpu else "the plain loops"
        if timing.is_time(self._than):
            return amount(self._than, self.target.kind == "emulator")
        if isinstance(self._than, Kernel | Executable):
            return "the given schedule"
        name = getattr(self._than, "__name__", "")
        return name if name.isidentifier() else "the given function"

    def _goals(self) -> str:
        goals = [each.text for each in self.requires]
        if self.faster_by is not None:
            places = " and".join(filter(None, map(_at, self.sizes)))
            goals.append(f"It is {times(self.faster_by)} as fast as {self._rival_name}{places}")
        return "".join([f"Schedule {self.kernel.name}.", *(f"\n• {goal}." for goal in goals)])

    def __repr__(self) -> str:
        return f"Exercise. {self._goals()}"

    def _repr_html_(self) -> str:
        return banner("Exercise", self._goals(), "#3b82f6")

    def explore(self, answer: Schedule | None = None) -> Any:
        """The explorer on a schedule, with this exercise's target, rival, sizes and coach."""
        from workbench.ui.exploring import explore

        than = self._than.kernel if isinstance(self._than, Executable) else self._than
        baseline = None if than is None else {self._rival_name: than}
        program = self.kernel if answer is None else answer
        return explore(program, baseline, self.target, self.sizes[0] or None, coach=self.coach)

    def check(self, answer: object) -> Verdict:
        """Check the results of a schedule, or of a rewritten or built kernel; its structure; and
        then its speed. A wrong or slow answer is reported, and raises nothing.
        """
        answer = getattr(answer, "schedule", answer)  # That of an explorer, or of a search.
        given = answer if isinstance(answer, Executable) else as_kernel(answer)
        with timing.progress() as report:
            verdict = self._verdict(given, report)
        if verdict.status == NOT_YET and (hint := self._hint_for(verdict)):
            verdict = replace(verdict, message=f"{verdict.message}\nHint: {hint}")
        saved: dict[str, Any] = {"version": ANSWER_VERSION, "exercise": self.kernel.name}
        if isinstance(answer, Schedule) and as_kernel(answer.original) == self.kernel:
            saved["steps"] = answer.trace.as_python()
        return replace(verdict, _answer=saved)

    def _hint_for(self, verdict: Verdict) -> str:
        """A hint must not tell the student to do what they have just done."""
        if verdict.speedup is not None:
            return self.speed_hint or self.hint
        unmet = [each for each in self.requires if each.text in verdict.unmet]
        return "" if unmet and all(each.is_plain for each in unmet) else self.hint

    def _verdict(self, answer: Kernel | Executable, report: Callable[[str], None]) -> Verdict:
        kernel = _kernel_of(answer)
        if _signature(kernel) != _signature(self.kernel):
            return Verdict(
                False,
                False,
                f"This exercise is about {self.kernel.name}({_signature(self.kernel)}), "
                f"not {kernel.name}({_signature(kernel)}).",
            )
        forms = [answer.at(x).kernel if isinstance(answer, BySize) else kernel for x in self.sizes]
        plain = [at_sizes(self.kernel, sizes) for sizes in self.sizes]
        fixed = [at_sizes(*pair) for pair in zip(forms, self.sizes, strict=True)]
        unmet = tuple(x.text for x in self.requires if not all(map(x.holds, fixed, plain)))
        marks = [f"{'✗' if x.text in unmet else '✓'} {x.text}." for x in self.requires]
        if unchanged := self._unchanged(forms):
            lines = [f"Nothing has changed: {unchanged}.", *marks]
            return Verdict(True, False, "\n".join(lines), unmet=unmet)

        report("Checking the results…")
        judges = [self._judge(number) for number in range(len(self.sizes))]
        try:
            built = self._checked(answer, judges)
        except Error as error:
            try:
                self._checked(self._known_to_run, judges[:1])
            except Error as own:  # No answer could run here.
                return Verdict(False, False, _sentence(own), unmet=unmet, is_judged=False)
            return Verdict(False, False, _sentence(error), unmet=unmet)
        caveats = [*dict.fromkeys(judge.caveat for judge in judges if judge.caveat)]
        if unmet or self.faster_by is None:
            ending = ", but not the structure" if unmet else ""
            lines = [f"The results are right{ending}.", *marks, *caveats]
            return Verdict(True, not unmet, "\n".join(lines), unmet=unmet)

        report("Timing…")
        races = [self._race(built, *pair) for pair in zip(judges, self.sizes, strict=True)]
        return self._by_speed(races, self.faster_by, marks, caveats)

    def _by_speed(
        self, races: Sequence[Race], goal: float, marks: list[str], caveats: list[str]
    ) -> Verdict:
        # One size at which it surely falls short settles it, however rough the others are.
        is_slow = any(each.speedup < goal and not each.is_busy for each in races)
        is_busy = not is_slow and any(each.is_busy for each in races)
        shown = partial(amount, is_estimate=self.target.kind == "emulator")
        speeds = [
            f"{'?' if x.is_busy else '✓' if x.speedup >= goal else '✗'} It is {times(x.speedup)} "
            f"as fast as {self._rival_name}{_at(sizes)} ({shown(x.answer)} against "
            f"{shown(x.rival)}); the goal is {times(goal)}."
            for x, sizes in zip(races, self.sizes, strict=True)
        ]
        doubt = f", but {BUSY_NOTE}, so the times say little. Run the cell again when it is quiet"
        lines = [f"The results are right{doubt * is_busy}.", *marks, *speeds, *caveats]
        speedup = min(each.speedup for each in races)
        return Verdict(True, not (is_slow or is_busy), "\n".join(lines), speedup, is_busy)

    def _unchanged(self, forms: Sequence[Kernel]) -> str:
        """What the answer still is, if it is the exercise's own start."""
        bodies = {form.body for form in forms}
        if bodies == {self.kernel.body}:
            return "these are the plain loops"
        if self.faster_by is not None and isinstance(self._rival, Kernel | Executable):
            if bodies == {_kernel_of(self._rival).body}:
                return f"this is {self._rival_name}"
        return ""

    def _judge(self, number: int) -> Judge:
        if number not in self._judges:
            sizes = self.sizes[number] or None
            self._judges[number] = judge_of(self.kernel, self.target, sizes=sizes)
        return self._judges[number]

    def _checked(self, answer: Kernel | Executable, judges: Sequence[Judge]) -> Executable:
        # A kernel that was built for something else, such as more threads, is built again.
        is_ready = isinstance(answer, Executable) and answer.target == self.target
        built = answer if is_ready else build_kernel(_kernel_of(answer), self.target)
        assert isinstance(built, Executable)
        for judge in judges:
            check(built, judge)
        return built

    def _race(self, built: Executable, judge: Judge, sizes: Sizes) -> Race:
        def timed(subject: Any) -> Callable[[], Measurement]:
            if isinstance(subject, Kernel):
                subject = build_kernel(subject, self.target)
            if isinstance(subject, Executable):
                is_alike = _signature(subject.kernel) == _signature(self.kernel)
                if is_alike and self.target.kind == "cpu":
                    timer = subject.timer(subject.checked(judge.arrays))
                    restore = judge.restore if judge.is_in_place else None
                    return lambda: Stopwatch(timer, restore).measure(timing.BUDGET_SECONDS)
            elif callable(subject):
                judge.restore()
                own = [judge.arrays[n] for n in _arguments_for(subject, self.kernel)]
                subject = partial(subject, *(x.copy() if x.shape else x[()] for x in own))
            return partial(timing.measured, subject, self.target, sizes)

        return race(timed(self._rival), timed(built), self.faster_by or 1.0)


def _arguments_for(function: Callable[..., Any], kernel: Kernel) -> list[int]:
    """Which of a kernel's arguments a function takes: all, else the inputs, else none."""
    every = list(range(len(kernel.params)))
    inputs = [n for n in every if kernel.params[n] not in kernel.outputs]
    for numbers in (every, inputs, []):
        try:
            inspect.signature(function).bind(*numbers)
        except TypeError:
            continue
        except ValueError:
            pass  # A built-in function may not tell its signature.
        return numbers
    names = ", ".join(param.name for param in kernel.params)
    raise ArgumentError(f"A function for than must take {names}, the inputs alone, or nothing.")


def _kernel_of(subject: Kernel | Executable) -> Kernel:
    return subject.kernel if isinstance(subject, Executable) else subject


def _sentence(error: Error) -> str:
    text = str(error)
    return text if "\n" in text else f"{text.removesuffix('.')}."


def _at(sizes: Sizes) -> str:
    return " at " + ", ".join(f"{name}={x}" for name, x in sizes.items()) if sizes else ""


def _signature(kernel: Kernel) -> str:
    def lengths(shape: Sequence[int]) -> str:
        return ", ".join("any" if length > MAX_SIZE // 2 else str(length) for length in shape)

    return ", ".join(f"{param.dtype.name}[{lengths(param.shape)}]" for param in kernel.params)
