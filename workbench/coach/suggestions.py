"""What to try next: a few ideas, each measured against the schedule as it is."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from workbench.coach import moves
from workbench.coach.descriptions import described
from workbench.coach.drafts import Draft, Move
from workbench.coach.routes import Route, route_from, stretches
from workbench.coach.runner import CLOSE, Runner, Score
from workbench.coach.subject import Subject, subject_of
from workbench.coach.themes import steps_of
from workbench.coach.unblocking import unblocked
from workbench.coach.wording import (
    capitalised,
    labelled,
    listed,
    times,
    traffic_change,
    way_cleared,
)
from workbench.errors import ArgumentError
from workbench.ir.program import Kernel
from workbench.ir.sizes import sizes_in
from workbench.schedule.errors import ScheduleError
from workbench.schedule.history import State
from workbench.schedule.schedule import Schedule
from workbench.schedule.trace import Trace
from workbench.target import Target

#: The most ideas that are listed, and the most drafts that are measured for them.
MAX_IDEAS, MAX_MEASURED = 5, 9
#: The most of those that are built with their sizes open.
MAX_OPEN = 3
#: A smaller gain is too near to noise to be worth a step. A busy machine has more noise.
LEAST_GAIN, LEAST_GAIN_IF_BUSY = 1.05, 1.15
#: Moves are tried on at most so many blocks, of those with this share of the estimated time.
MAX_BLOCKS, HOT_SHARE = 3, 0.1
#: A draft that is estimated to take this many times as long is not measured.
HOPELESS = 1.25
#: Moves that come to this share of a route's speed make it needless. They get so many turns.
NEAR, MAX_TURNS = 0.82, 6
_REMEMBERED = 256


@dataclass(frozen=True, repr=False, eq=False)
class Idea:
    """A few steps that go together, and what they gain."""

    title: str
    reason: str
    #: What is wrong, and a question, without the steps.
    hint: str
    trace: Trace
    #: How many times faster the kernel is after it. On the emulator, a ratio of estimates.
    #: Not a number for an idea of `unblocking`, which is not measured.
    speedup: float
    #: The kernel after it, and the id of the block that it is most about, before it.
    kernel: Kernel
    place: int | None
    is_estimate: bool = False
    is_busy: bool = False
    #: The speedup once the ideas that follow from it are taken too, if it is the first of several.
    leads_to: float | None = None
    #: Whether the ideas that gain more at once were found to end far short of `leads_to`.
    is_needed: bool = False

    @property
    def script(self) -> str:
        """Python that takes the steps on `sch`."""
        return self.trace.as_python()

    @property
    def gain(self) -> str:
        if math.isnan(self.speedup):
            return "not measured"
        text = f"{times(self.speedup)} {'faster' if self.speedup > 1 else 'as fast'}"
        if self.leads_to:
            text += f", and {times(self.leads_to)} with the ideas that follow from it"
        return labelled(text, self.is_estimate, self.is_busy)

    def apply(self, sch: Schedule) -> None:
        """Take the steps: all of them, or if one is refused, none."""
        if not isinstance(sch, Schedule):
            kind = type(sch).__name__
            raise ArgumentError(f"An idea is applied to a Schedule, not a {kind}: wb.Schedule(x).")
        self.trace.apply_to_schedule(sch)

    def __repr__(self) -> str:
        reason = textwrap.fill(self.reason, 96, initial_indent="  ", subsequent_indent="  ")
        return (
            f"{self.title}: {self.gain}\n{reason}\n{textwrap.indent(self.script, '    ')}".rstrip()
        )


class Ideas(list[Idea]):
    """A list of ideas, the best first, that prints as one."""

    def __repr__(self) -> str:
        numbered = (f"[{number}] {idea!r}" for number, idea in enumerate(self))
        return "\n\n".join(numbered) or "Nothing that was tried makes it faster."


class _Trial(NamedTuple):
    draft: Draft
    score: Score


#: For the kernels that offered ideas lead to, what is left of their route. That saves finding it.
_onward: OrderedDict[tuple[object, ...], Route] = OrderedDict()


def _helps(idea: Idea) -> bool:
    return idea.speedup >= (LEAST_GAIN_IF_BUSY if idea.is_busy else LEAST_GAIN)


def _best(drafts: Iterable[Draft], count: int) -> list[Draft]:
    return _distinct(sorted(drafts, key=lambda x: (x.estimate.cycles, x.state.steps)))[:count]


def _distinct(drafts: Iterable[Draft]) -> list[Draft]:
    found: dict[Kernel, Draft] = {}
    for draft in drafts:
        found.setdefault(draft.kernel, draft)
    return [*found.values()]


def _repeated(draft: Draft, move: Move, names: Iterable[str]) -> Draft:
    """A draft with the same move made on other blocks too, where that seems to pay."""
    for name in names:
        if draft.shares.get(name, 0.0) > HOT_SHARE / 4:
            other = draft.around(name)
            for better in _best(other.tried(move(other)), 1):
                draft = better if better.estimate.cycles < 0.98 * draft.estimate.cycles else draft
    return draft


class _Search:
    def __init__(self, subject: Subject, runner: Runner) -> None:
        self.subject, self.runner = subject, runner
        self.start = Draft.of(subject, subject.kernel)

    def drafts(self, start: Draft) -> Iterator[Draft]:
        """What is worth measuring: the best option of each move, and then the runners-up."""
        shares, found = start.shares, []
        hot = [x for n, x in enumerate(shares) if not n or shares[x] >= HOT_SHARE][:MAX_BLOCKS]
        for name, (move, count) in itertools.product(hot, moves.MOVES.items()):
            around = start.around(name)
            for rank, draft in enumerate(_best(around.tried(move(around)), count)):
                if move in moves.REPEATED and name == hot[0]:
                    draft = _repeated(draft, move, [x for x in shares if x != name][:8])
                cycles = draft.estimate.cycles
                if cycles < HOPELESS * start.estimate.cycles:
                    found.append((cycles * (1 + rank / 2 + (name != hot[0]) / 2), draft))
        yield from _distinct(x for _, x in sorted(found, key=lambda pair: pair[0]))

    def shortlist(self, start: Draft, count: int) -> Iterable[Draft]:
        """The first drafts. Open sizes make builds slow, so there only those that gain if fixed."""
        drafts = itertools.islice(self.drafts(start), count)
        if not sizes_in(start.kernel):
            return drafts
        fixed, gains = self.subject.fixed(), []
        base = self.runner.score(fixed, start.sized).cost
        for draft in drafts:
            score = self.runner.attempt(fixed, draft.sized, base)
            if score and score.cost * LEAST_GAIN < base:
                gains.append((score.cost, draft))
        return [draft for _, draft in sorted(gains, key=lambda pair: pair[0])[:MAX_OPEN]]

    def measured(self, drafts: Iterable[Draft], rival: float) -> Iterator[_Trial]:
        """The drafts that a schedule which checks each step accepts, and that run."""
        for draft in drafts:
            try:
                draft.verify()
            except ScheduleError:
                continue
            if draft.kernel.params == self.subject.kernel.params:
                if score := self.runner.attempt(self.subject, draft.kernel, rival):
                    yield _Trial(draft, score)

    def idea(self, trial: _Trial, base: Score, arrival: State | None = None) -> Idea:
        subject, (draft, score) = self.subject, trial
        speedup = self.runner.ratio(subject, (subject.kernel, base), (draft.kernel, score))
        words, place = described(self.start, draft, arrival or draft.state)
        counted = traffic_change(base.counts, score.counts) if score.counts else ""
        return Idea(
            words.title,
            f"{words.reason} {counted}".strip(),
            words.hint,
            draft.revision.sch.trace,
            speedup,
            draft.kernel,
            place,
            subject.target.kind == "emulator",
            base.is_busy or score.is_busy,
        )

    def remember(self, kernel: Kernel, route: Route) -> None:
        _onward[kernel, self.subject.target, self.subject.sizes] = route
        while len(_onward) > _REMEMBERED:
            _onward.popitem(last=False)

    def reaches(self, trial: _Trial, goal: float) -> bool:
        """Whether taking the best move again and again comes to a time."""
        path = [trial]
        while path[-1].score.cost > goal:
            draft, score = path[-1]
            drafts = self.shortlist(Draft.of(self.subject, draft.kernel), 3)
            best = path[-1]
            for each in self.measured(drafts, score.cost):
                best = min(best, each, key=lambda x: x.score.cost)
                if best.score.cost <= goal:
                    break
            if len(path) == MAX_TURNS or best.score.cost * LEAST_GAIN > score.cost:
                return False
            path.append(best)
        for draft, _ in path:
            self.remember(draft.kernel, Route((), draft.kernel))
        return True

    def on_cpu(self) -> Iterator[Idea]:
        subject, best = self.subject, None
        base = self.runner.score(subject, subject.kernel)
        for trial in self.measured(self.shortlist(self.start, MAX_MEASURED), base.cost):
            if base.cost > trial.score.cost * LEAST_GAIN:
                if _helps(idea := self.idea(trial, base)):
                    best = min(best or trial, trial, key=lambda each: each.score.cost)
                    yield idea
        yield from self.along_a_route(base, best)

    def along_a_route(self, base: Score, best: _Trial | None) -> Iterator[Idea]:
        """The next steps to the default schedule, unless the best move leads about as far."""
        subject = self.subject
        known = _onward.get((subject.kernel, subject.target, subject.sizes))
        # Moves were to lead far enough from here, but now none helps.
        route = known if known and (known.legs or best) else route_from(subject)
        if not route.legs or not (end := self.runner.attempt(subject, route.end, base.cost)):
            return
        # If this one time is too long, moves are taken that bar the route for good.
        end = min(
            end, self.runner.attempt(subject, route.end, end.cost) or end, key=lambda x: x.cost
        )
        if end.cost * LEAST_GAIN > base.cost:
            return
        goal = end.cost / NEAR
        if best and (best.score.cost <= goal or (not known and self.reaches(best, goal))):
            return
        options = {x.draft: x for x in itertools.islice(stretches(self.start, route), 2)}
        trials = self.measured(_distinct(options), math.inf)
        if (chosen := min(trials, key=lambda each: each.score.cost, default=None)) is None:
            return
        _, rest, arrival = options[chosen.draft]
        idea = self.idea(chosen, base, arrival)
        whole = self.runner.ratio(subject, (subject.kernel, base), (route.end, end))
        is_needed = whole * NEAR > 1
        if not _helps(idea) and not (is_needed and rest.legs):
            return
        # Steps that mostly prepare are the last resort, even in the middle of a route.
        is_meagre = best and (not _helps(idea) or CLOSE * best.score.cost < chosen.score.cost)
        if known and best and is_meagre and self.reaches(best, goal):
            return
        self.remember(idea.kernel, rest)
        yield replace(idea, leads_to=whole if rest.legs else None, is_needed=is_needed)

    def on_gpu(self) -> Iterator[Idea]:
        from workbench.coach import gpu_moves  # It loads the GPU's lowering.

        base = self.runner.score(self.subject, self.subject.kernel)
        for name, move in itertools.product(gpu_moves.urgent_blocks(self.start), gpu_moves.MOVES):
            around = self.start.around(name)
            for trial in self.measured(_best(around.tried(move(around)), MAX_MEASURED), base.cost):
                if _helps(idea := self.idea(trial, base)):
                    yield idea


def ideas(
    program: object,
    target: Target | str = "cpu",
    sizes: Mapping[str, Any] | None = None,
    *,
    runner: Runner | None = None,
) -> Iterator[Idea]:
    """Each idea that helps, as soon as it is measured. `ranked` makes the list of them to show."""
    subject = subject_of(program, target, sizes)
    if not subject.sized(subject.kernel).blocks:
        return iter(())
    runner = runner or Runner()
    search = _Search(subject._replace(checkpoint=runner.checkpoint), runner)
    return search.on_gpu() if subject.target.is_gpu else search.on_cpu()


def unblocking(
    sch: Schedule,
    name: str,
    arguments: Mapping[str, Any],
    target: Target | str = "cpu",
    sizes: Mapping[str, Any] | None = None,
) -> Idea | None:
    """The steps that make the refused `sch.apply(name, arguments)` legal, and then that step."""
    subject = subject_of(sch, target, sizes)
    if (draft := unblocked(Draft.of(subject, subject.kernel), sch, name, arguments)) is None:
        return None
    *first, last = steps_of(draft.state)
    title = f"{capitalised(listed(x.state.action for x in first))}, then {last.state.action}"
    hint = f"Another step has to come before {name}. Which one removes the cause of the refusal?"
    trace = draft.revision.sch.trace
    return Idea(title, way_cleared(first), hint, trace, math.nan, draft.kernel, None)


def ranked(found: Iterable[Idea]) -> Ideas:
    """The best first, one of each title, and none that would bar the way to a far better end."""
    ordered = sorted(found, key=lambda idea: -idea.speedup)
    first = next((n for n, idea in enumerate(ordered) if idea.is_needed), 0)
    titles: dict[str, Idea] = {}
    for idea in ordered[first:]:
        titles.setdefault(idea.title, idea)
    return Ideas([*titles.values()][:MAX_IDEAS])


def suggest(
    program: object, target: Target | str = "cpu", sizes: Mapping[str, Any] | None = None
) -> Ideas:
    """A few ideas for a schedule or kernel, the best first. Empty when nothing helps.

    Each has at most six steps, and its speedup is measured. The schedule stays as it is until an
    idea's `apply` is called. `sizes` are the open sizes at which to measure.
    """
    return ranked(ideas(program, target, sizes))
