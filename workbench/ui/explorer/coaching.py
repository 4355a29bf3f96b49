"""The coach in an explorer: its errands for the timing thread, and its findings as plain data."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from workbench.coach.assembly import Assembly
from workbench.coach.explaining import Part, parts
from workbench.coach.profiling import profile
from workbench.coach.runner import Runner
from workbench.coach.suggestions import Idea, ideas, ranked, unblocking
from workbench.errors import ArgumentError
from workbench.ir.program import Kernel
from workbench.ir.tree import sites
from workbench.runtime.checked_timing import Timing
from workbench.schedule.editing import at_state
from workbench.schedule.history import State
from workbench.schedule.schedule import Schedule
from workbench.tuner.background import running_searches
from workbench.ui.display import note_html, table_html, title_html
from workbench.ui.explorer.code import Json
from workbench.ui.explorer.sizes import Sizes
from workbench.ui.explorer.sources import summaries
from workbench.ui.explorer.timing import Bench, Errand
from workbench.ui.highlight import token_lines

#: A step is profiled once it has been on show for so long. Most are left sooner.
_DWELL_SECONDS = 0.7


class Case(NamedTuple):
    """What the coach is asked about: one kernel of a state, at some sizes."""

    state: State
    name: str
    sizes: Sizes

    @property
    def kernel(self) -> Kernel:
        return self.state.mod[self.name]

    def schedule(self) -> Schedule:
        sch = at_state(self.state)
        if len(sch.mod) > 1 and sch.func_working_on != self.name:
            sch.work_on(self.name)
        return sch

    def key(self, topic: str) -> Hashable:
        """An explanation is of the steps. A profile has ids, which equal kernels do not share."""
        detail = {"explanation": self.state, "profile": tuple(sites(self.kernel))}.get(topic)
        return topic, detail, self.kernel, self.sizes


class _Profiled(NamedTuple):
    shown: Json
    assembly: Assembly


def level_of(coach: object) -> str:
    """`explore`'s argument as "on", "hints" or "off"."""
    if not (isinstance(coach, bool) or (isinstance(coach, str) and coach == "hints")):
        raise ArgumentError(f'coach is True, "hints" or False, not {coach!r}.')
    return "on" if coach is True else "hints" if coach else "off"


class Coaching:
    """A profile is taken unasked, after the timings. Ideas and explanations go before them."""

    def __init__(self, level: str, bench: Bench, case: Case) -> None:
        self.level, self.case, self._bench = level, case, bench
        self._shown_since = time.monotonic()
        #: The key of the ideas that are wanted, and whether the explanation is on show.
        self._suggesting: Hashable = None
        self.is_explaining = False
        #: By key, what an errand has found so far.
        self._found: dict[Hashable, list[Any]] = {}
        #: Those that a page has been offered, by their scripts.
        self._offered: dict[str, Idea] = {}
        if level != "off":
            bench.asked_errands, bench.spare_errands = self._asked, self._spare

    def show(self, case: Case) -> None:
        if case != self.case:
            self.case, self._shown_since = case, time.monotonic()

    def suggest(self, is_wanted: bool) -> None:
        """Begin to try ideas, afresh if that has been done here already; or stop."""
        self._suggesting = key = self.case.key("ideas") if is_wanted else None
        if key in self._bench.results:
            self._found.pop(key, None)
        self._bench.forget(key)

    def _asked(self) -> Iterator[Errand]:
        case = self.case
        wanted = {
            "explanation": (parts, self.is_explaining and case.state.steps),
            "ideas": (ideas, self._suggesting == case.key("ideas")),
        }
        for topic, (find, is_wanted) in wanted.items():
            if is_wanted and not running_searches():
                collect = partial(self._collect, case, topic, find)
                yield Errand(case.key(topic), collect, takes_runner=True)

    def _spare(self) -> Iterator[Errand]:
        case, bench = self.case, self._bench
        is_timed = isinstance(bench.results.get((case.kernel, case.sizes)), Timing)
        is_due = bench.awaited or time.monotonic() > self._shown_since + _DWELL_SECONDS
        if bench.target.kind == "cpu" and is_timed and is_due and not running_searches():
            yield Errand(case.key("profile"), partial(self._profile, case), takes_runner=True)

    def _collect(
        self, case: Case, topic: str, find: Callable[..., Iterable[Any]], runner: Runner
    ) -> bool:
        found: list[Any] = []
        for each in find(case.schedule(), self._bench.target, dict(case.sizes), runner=runner):
            self._found[case.key(topic)] = found = [*found, each]
            self._bench.changed()
        return True

    def _profile(self, case: Case, runner: Runner) -> _Profiled:
        found = profile(case.kernel, self._bench.target, dict(case.sizes), runner=runner)
        diagnosis, misses = found.diagnosis, found.misses
        shown = {
            "shares": {str(place): x / found.total for place, x in found.places.items()},
            "code": summaries(found.assembly),
            "isBusy": found.is_busy,
            "diagnosis": {x: getattr(diagnosis, x) for x in ("title", "reason", "place")},
            "misses": {
                "levels": [cache.name for cache in misses.caches],
                "rows": [[x, count, *misses.misses[x]] for x, count in misses.accesses.items()],
                "label": misses.label,
            },
        }
        return _Profiled(shown, found.assembly)

    def sampled(self, case: Case) -> Assembly | None:
        """The assembly with each instruction's share of the time, once there is a profile."""
        found = self._bench.results.get(case.key("profile"))
        return found.assembly if isinstance(found, _Profiled) else None

    def _idea(self, idea: Idea) -> Json:
        if self.level == "hints":
            return {"hint": idea.hint}
        self._offered[idea.script] = idea
        return {
            "key": idea.script,
            "title": idea.title,
            "reason": idea.reason,
            "gain": idea.gain,
            "scriptLines": token_lines(idea.script),
        }

    def remedy(self, case: Case, step: str, arguments: Mapping[str, Any]) -> Json | None:
        """The idea that lets a refused step through, if there is one."""
        if self.level == "off":
            return None
        found = unblocking(case.schedule(), step, arguments, self._bench.target, dict(case.sizes))
        return self._idea(found) if found else None

    def after(self, case: Case, key: str) -> State:
        """The state after the steps of an idea."""
        if key not in self._offered:
            raise ArgumentError("That idea is gone. Press Suggest again.")
        sch = case.schedule()
        self._offered[key].apply(sch)
        return sch.state

    def _progress(self, key: Hashable) -> Json:
        result = self._bench.results.get(key)
        return {"isDone": result is not None, "error": isinstance(result, str) and result}

    def findings(self, case: Case) -> Json:
        profiled = self._bench.results.get(case.key("profile"))
        tried, explained = case.key("ideas"), case.key("explanation")
        items = [self._idea(each) for each in ranked(self._found.get(tried, []))]
        items = [each for n, each in enumerate(items) if each not in items[:n]]  # Hints may agree.
        is_working = self._suggesting == tried and tried not in self._bench.results
        return {
            "isWaiting": bool(running_searches()),
            "profile": {"error": profiled}
            if isinstance(profiled, str)
            else profiled and profiled.shown,
            "ideas": self._progress(tried) | {"items": items, "isWorking": is_working},
            "explanation": self._progress(explained)
            | {"items": [_part(each) for each in self._found.get(explained, [])]},
        }

    def html(self) -> str:
        """For a saved notebook: the diagnosis and the explanation, where they have been made."""
        found = self.findings(self.case)
        why, worth = (found["profile"] or {}).get("diagnosis"), found["explanation"]["items"]
        rows = [(each["title"], each["gain"]) for each in worth]
        diagnosis = title_html(why["title"]) + note_html(why["reason"]) if why else ""
        return diagnosis + (table_html(("idea", "worth"), rows) if rows else "")


def _part(part: Part) -> Json:
    words = {name: getattr(part, name) for name in ("title", "reason", "gain", "speedup")}
    return words | {"scriptLines": token_lines(part.script)}
