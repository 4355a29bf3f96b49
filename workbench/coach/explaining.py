"""What each idea of a schedule is worth: how much slower the schedule is without it."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.analysis.verify import verify
from workbench.coach.drafts import Draft
from workbench.coach.runner import Runner, Score
from workbench.coach.subject import Subject, subject_of
from workbench.coach.themes import ENABLERS, MARKS, Group, Step, Theme, groups_of, steps_of
from workbench.coach.wording import capitalised, labelled, times, traffic_change, words_for
from workbench.ir.program import Kernel, Loop
from workbench.ir.tree import site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.history import State
from workbench.schedule.schedule import Schedule
from workbench.schedule.trace import Trace
from workbench.target import Target
from workbench.tuner.named_steps import NamedStep, NodeName, Revision, taken_steps

#: The themes whose worth lies in the kinds of loops. Without them, the loops keep their shapes.
_MARKED = (Theme.REGISTERS, Theme.LANES, Theme.THREADS, Theme.UNROLL)
#: A variant gets about this many times as long as the schedule, to be timed at all.
_SLOWEST = 200
MAX_PARTS = 12


@dataclass(frozen=True, repr=False)
class Part:
    """One idea of a schedule."""

    title: str
    reason: str
    #: The numbers of its steps, from 1 and look-ups aside, and their lines in the trace.
    steps: tuple[int, ...]
    script: str
    #: How many times as long the schedule takes without it. None if that cannot be run.
    speedup: float | None
    is_estimate: bool = False
    is_busy: bool = False
    #: The titles of the parts that build on it. Their steps were left out of both timings.
    without: tuple[str, ...] = ()

    @property
    def gain(self) -> str:
        if self.speedup is None:
            return "not measured, since without it the rest cannot be built, or takes too long"
        text = f"worth {times(self.speedup)}" + " before what builds on it" * bool(self.without)
        return labelled(text, self.is_estimate, self.is_busy)

    def __repr__(self) -> str:
        reason = textwrap.fill(self.reason, 96, initial_indent="  ", subsequent_indent="  ")
        parts = f"{self.title}: {self.gain}", reason, textwrap.indent(self.script, "    ").rstrip()
        return "\n".join(filter(None, parts))


class Explanation(list[Part]):
    """The parts of a schedule, in the order of their first steps."""

    def __init__(self, parts: Iterable[Part] = (), speedup: float | None = None) -> None:
        super().__init__(parts)
        #: How many times faster the whole schedule is than the plain loops, if they ran in time.
        self.speedup = speedup

    @property
    def is_estimate(self) -> bool:
        return any(part.is_estimate for part in self)

    @property
    def is_busy(self) -> bool:
        return any(part.is_busy for part in self)

    def __repr__(self) -> str:
        if not self:
            return "No step has been taken."
        count = sum(len(part.steps) for part in self)
        head = f"{count} step{'s' * (count > 1)}, {len(self)} idea{'s' * (len(self) > 1)}."
        if self.speedup:
            whole = f"{times(self.speedup)} the speed of the plain loops"
            head += f" Together: {labelled(whole, self.is_estimate, self.is_busy)}."
        head += "\nAn idea's worth is how many times as long the schedule takes without it."
        return "\n\n".join([head, *map(repr, self)])


def _own_steps(subject: Subject) -> tuple[State, list[State]]:
    """The history of the subject's kernel alone, and the user's state after each of its steps."""
    name, history = subject.kernel.name, [*subject.state.lineage()][::-1]
    revision, theirs = Revision(Schedule(history[0].mod[name]).state), []
    for after, step in taken_steps(subject.state, name):
        revision.take(step.name, **step.arguments)
        theirs.append(after)
    return revision.sch.state, theirs


def _one_tile(step: Step) -> NamedStep:
    """A split or tile with the same loops, but with no level for a cache."""
    sizes = [site_of(step.after, x).node.extent for x in _made_loops(step)]
    if step.name == "tile":
        half = len(sizes) // 2
        factors: list[int | None] = [a * b for a, b in zip(sizes[:half], sizes[half:], strict=True)]
    elif len(sizes) > 2:
        factors = [*[1] * (len(sizes) - 2), None, sizes[-1]]
    else:
        factors = [1, None]
    return NamedStep(step.name, {**step.named.arguments, "factors": factors})


def _made_loops(step: Step) -> list[Loop]:
    return [Schedule(step.after).get(each) for each in step.state.outputs]


def _changes(group: Group, steps: Sequence[Step]) -> dict[State, NamedStep | None]:
    """How to do without a group: the steps to leave out, and those to take in the place of some."""
    if group.theme is Theme.BIND:  # The threads that fetch a copy go too.
        return {step.state: None for step in steps if step.name == "bind"}
    if group.theme in _MARKED and any(x.name in MARKS for x in group.steps):
        return {step.state: None for step in group.steps if step.name in MARKS}
    if group.theme is Theme.CACHE:
        return {x.state: _one_tile(x) for x in group.steps if x.name in ("split", "tile")}
    own = [step for step in group.steps if step.name not in ENABLERS] or group.steps
    return {
        x.state: None for x in (group.steps if group.theme in (Theme.COPY, Theme.REST) else own)
    }


def _with_few_parts(groups: list[Group], shares: Mapping[str, float]) -> list[Group]:
    """Each part costs a build, so those on the cheapest blocks become one."""

    def share(group: Group) -> float:
        return sum(shares.get(x, 0.0) for x in {x for step in group.steps for x in step.blocks})

    cheap = sorted(groups, key=share, reverse=True)[MAX_PARTS - 1 :]
    if len(cheap) < 2:
        return groups
    steps = sorted((step for each in cheap for step in each.steps), key=lambda x: x.state.steps)
    return [*(each for each in groups if each not in cheap), Group(Theme.REST, steps)]


def _variant(
    steps: Sequence[Step], changes: Mapping[State, NamedStep | None]
) -> tuple[Kernel, list[State]]:
    """The kernel after changed steps, and the steps that were then refused or lost their loops."""
    revision, lost = Revision(Schedule(steps[0].before).state), []
    for step in steps:
        if (wanted := changes.get(step.state, step.named)) is None:
            continue
        state = revision.sch.state
        try:
            for address in wanted.addresses:
                if {*address.blocks}.isdisjoint(
                    NodeName.of(address.within(revision.kernel)).blocks
                ):
                    raise ScheduleError("only a namesake of its loop is left")
            revision.take(wanted.name, **wanted.arguments)
            if violation := verify(revision.kernel):
                raise ScheduleError(violation.reason)
        except ScheduleError:
            revision.sch.restore(state)
            lost.append(step.state)
    return revision.kernel, lost


class _Explainer:
    def __init__(self, subject: Subject, runner: Runner) -> None:
        self.subject, self.runner = subject, runner
        state, theirs = _own_steps(subject)
        self.groups = _with_few_parts(groups_of(state), Draft(subject, state).shares)
        self.steps = steps_of(state)
        self.theirs = dict(zip((step.state for step in self.steps), theirs, strict=True))
        self.final = state.mod.kernels[0]
        self.words = [words_for(x, subject.sized(self.final), subject.target) for x in self.groups]
        self._scores: dict[Kernel, Score | None] = {}

    def score(self, kernel: Kernel) -> Score | None:
        if not self._scores:
            self._scores[self.final] = self.runner.score(self.subject, self.final)
        if kernel not in self._scores:
            limit = _SLOWEST * (self._scores[self.final] or Score(math.inf)).cost
            self._scores[kernel] = self.runner.attempt(self.subject, kernel, limit)
        return self._scores[kernel]

    def worth(self, kernel: Kernel, without: Kernel) -> float | None:
        fast, slow = self.score(kernel), self.score(without)
        if not (fast and slow):
            return None
        return self.runner.ratio(self.subject, (without, slow), (kernel, fast))

    def part(self, number: int, lines: Mapping[State, str]) -> Part:
        group, words = self.groups[number], self.words[number]
        self.runner.checkpoint()
        without, lost = _variant(self.steps, _changes(group, self.steps))
        others = {x: None for x in lost if all(x is not step.state for step in group.steps)}
        kernel = _variant(self.steps, others)[0] if others else self.final
        speedup = self.worth(kernel, without)
        fast, slow = self.score(kernel), self.score(without)
        counted = fast and slow and fast.counts and traffic_change(slow.counts, fast.counts)
        states = [self.theirs[step.state] for step in group.steps]
        return Part(
            capitalised(words.title),
            f"{words.reason} {counted or ''}".strip(),
            tuple(state.steps for state in states),
            "".join(lines[state] for state in states),
            speedup,
            self.subject.target.kind == "emulator",
            any(each and each.is_busy for each in (fast, slow)),
            tuple(
                capitalised(theirs.title)
                for each, theirs in zip(self.groups, self.words, strict=True)
                if any(step.state in others for step in each.steps)
            ),
        )

    def parts(self) -> Iterator[Part]:
        states = [x for x in self.subject.state.lineage() if x.instruction][::-1]
        text = Trace(tuple(x.instruction for x in states if x.instruction)).as_python()
        lines = dict(zip(states, text.splitlines(keepends=True), strict=True))
        return (self.part(number, lines) for number in range(len(self.groups)))


def _explainer(
    program: object, target: Target | str, sizes: Mapping[str, Any] | None, runner: Runner | None
) -> _Explainer:
    return _Explainer(subject_of(program, target, sizes), runner or Runner())


def parts(
    program: object,
    target: Target | str = "cpu",
    sizes: Mapping[str, Any] | None = None,
    *,
    runner: Runner | None = None,
) -> Iterator[Part]:
    """The parts of `explain`, each as soon as it is measured."""
    return _explainer(program, target, sizes, runner).parts()


def explain(
    program: object,
    target: Target | str = "cpu",
    sizes: Mapping[str, Any] | None = None,
    *,
    runner: Runner | None = None,
) -> Explanation:
    """A schedule's steps grouped into ideas, each with what it is worth.

    An idea's worth is measured: it is how many times as long the schedule takes without it.
    """
    explainer = _explainer(program, target, sizes, runner)
    found = [*explainer.parts()]
    whole = explainer.worth(explainer.final, explainer.steps[0].before) if found else None
    return Explanation(found, whole)
