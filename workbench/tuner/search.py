"""The search for one task: its design space, what it has measured, and its leaders."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from workbench.analysis.work import operations
from workbench.errors import ArgumentError, Error
from workbench.ir.printer import structural_key
from workbench.ir.program import Kernel
from workbench.schedule.schedule import Schedule
from workbench.space.catalog import postprocess, sketches, space_for
from workbench.space.sketch import Sketch
from workbench.target import Target
from workbench.tuner.candidates import Candidate, Space
from workbench.tuner.cost_model import MAX_SAMPLES, BoostedTrees
from workbench.tuner.database import Database, checked_schedule
from workbench.tuner.events import Origin, TaskState, TaskStatus
from workbench.tuner.evolution import Evolution, Proposal
from workbench.tuner.failures import Failures
from workbench.tuner.measuring import Checkpoint, Job, Outcome
from workbench.tuner.options import Options
from workbench.tuner.recipes import Continued, Recipe
from workbench.tuner.records import Record, pack_trace
from workbench.tuner.tasks import Task
from workbench.tuner.traces import apply_trace, plain_trace, working_kernel

#: The fastest candidates that go into the final comparison, beside the baselines.
LEADERS = 6
#: The valid stored records that are measured again, and how many records are tried to find them.
STORED_LEADERS, STORED_ATTEMPTS = 3, 512
#: The other sizes of a kernel that are learned from, and the records of each.
RELATIVES, RELATIVE_RECORDS = 3, 64
#: A round gives up on filling itself after this many candidates that fail or are repeats.
MAX_MISSES = 32
#: A task ends after this many rounds that found nothing, or this many failed trials in a row.
MAX_BARREN_ROUNDS, MAX_FAILED_TRIALS = 2, 24
#: A gain smaller than this does not put off early stopping.
NOTABLE_GAIN = 0.01


@dataclass(eq=False)
class Entry:
    """A candidate that has been applied, and so can be measured."""

    kernel: Kernel
    packed_trace: bytes
    fingerprint: str
    origin: Origin
    candidate: Candidate | None = None
    score: float | None = None
    outcome: Outcome = Outcome()
    #: Its record in the database.
    uid: str = ""

    @property
    def seconds(self) -> float:
        return self.outcome.seconds


class TaskSearch:
    def __init__(
        self, task: Task, job: Job, options: Options, database: Database, checkpoint: Checkpoint
    ) -> None:
        self.task = task
        self.job = job
        self.operations = operations(task.kernel)
        self.state: TaskState = "waiting" if task.is_listed else "skipped"
        self.budget = 0
        self.trials = 0
        self.failures = Failures()
        self.leaders: list[Entry] = []
        self.baselines: dict[Origin, Entry] = {}
        #: The trials so far and the best time, after each round.
        self.history: list[tuple[int, float]] = []
        #: The records that the winner has beaten, or may be.
        self.rivals: list[str] = []
        #: The stored records that were timed afresh.
        self.retimed: list[Entry] = []
        #: Whether the leaders' times are from the final comparison.
        self.is_confirmed = False
        self._options = options
        self._database = database
        self._checkpoint = checkpoint
        self._fingerprints: set[str] = set()
        self._first: list[Entry] = []
        self._seeds: list[Candidate] = []
        self._relatives: set[str] = set()
        self._barren_rounds = self._failed_trials = self._last_gain = 0
        self._notable = math.inf

    @property
    def target(self) -> Target:
        return self.job.target

    @property
    def is_active(self) -> bool:
        return self.state in ("waiting", "tuning")

    @property
    def best_seconds(self) -> float:
        leaders = self.leaders
        return leaders[0].seconds if leaders else math.inf

    def baseline_seconds(self, origin: Origin | None = None) -> float | None:
        entry = self.baselines.get(origin or ("hand" if self.task.hand else "default"))
        return entry.seconds if entry and entry.seconds < math.inf else None

    def status(self) -> TaskStatus:
        return TaskStatus(
            self.task.name,
            self.task.ops,
            self.task.weight,
            self.operations,
            self.state,
            self.budget,
            self.trials,
            self.baseline_seconds(),
            self.best_seconds if self.leaders else None,
            dict(self.failures.counts),
            dict(self.failures.examples),
        )

    # Getting ready.

    def begin(self) -> list[Entry]:
        """Make the design space and read the database. Gives stored schedules to time afresh."""
        self.state = "tuning"
        kernel, options = self.task.kernel, self._options
        self._keeps_structure = bool(self.task.hand or options.functions) and not options.beyond
        own = self._own_sketches()
        general = [] if self._keeps_structure else self._general_sketches(kernel)
        records: Sequence[Record] = (
            [] if self.target.kind == "emulator" else self._database.trials(kernel, self.target)
        )
        self._fingerprints = {record.fingerprint for record in records if record.fingerprint}
        uids = {record.fingerprint: record.uid for record in reversed(records)}
        if self._keeps_structure:
            names = {sketch.name for sketch in own}
            records = [record for record in records if record.sketch in names]
        self.rivals = [record.uid for record in records if not record.failure]
        stored, recipes = self._stored_leaders(records)
        uids |= {entry.fingerprint: entry.uid for entry in stored}
        seed = Random(None if options.seed is None else f"{options.seed} {structural_key(kernel)}")
        self._evolution = Evolution(
            Space(kernel, [*own, *general, *recipes]),
            options.cost_model or BoostedTrees(seed.getrandbits(31), self._checkpoint),
            seed,
            self._checkpoint,
            self.failures.add_error,
        )
        self._recall(records)
        known = {entry.fingerprint: entry for entry in stored}
        for origin in ("default", "hand") if self.task.hand else ("default",):
            if entry := self._attempt(lambda origin=origin: self._baseline(origin), origin):  # type: ignore[misc]
                entry = self.baselines[origin] = known.setdefault(entry.fingerprint, entry)
                if entry.fingerprint in uids:
                    entry.uid = uids[entry.fingerprint]
                elif entry not in self._first:
                    self._first.append(entry)
        self._fingerprints.update(known)
        self.job = self.job._replace(baselines=tuple(x.kernel for x in self.baselines.values()))
        self.retimed = [entry for entry in known.values() if entry not in self._first]
        return self.retimed

    def _guarded(self, make: Callable[[], Sequence[Sketch]]) -> list[Sketch]:
        try:
            made = list(make() or ())
            for sketch in made:
                sketch.cost(sketch.default())
            return made
        except Exception as error:
            self.failures.add_error(error)
            return []

    def _general_sketches(self, kernel: Kernel) -> list[Sketch]:
        rules = [*(self._options.rules or ()), *space_for(self.target).RULES]
        found = [
            sketch
            for rule in rules
            for sketch in self._guarded(lambda rule=rule: sketches(kernel, self.target, [rule]))  # type: ignore[misc]
        ]
        if len({sketch.name for sketch in found}) < len(found):
            names = ", ".join(sketch.name for sketch in found)
            raise ArgumentError(f"The sketches of {kernel.name} need distinct names: {names}.")
        return found

    def _own_sketches(self) -> list[Sketch]:
        """The user's: from schedule functions, and from the hand schedule."""
        kernel = self.task.kernel
        own: list[Sketch] = [
            Recipe.from_function(function, number, kernel, self.target)
            for number, function in enumerate(self._options.functions, 1)
        ]
        if (hand := self.task.hand) is None:
            return own
        for recipe in self._guarded(lambda: [Recipe.from_trace(hand, kernel, self.target)]):
            assert isinstance(recipe, Recipe)
            begun = self._baseline("hand", finish=False)
            finished = begun.copy()
            space_for(self.target).schedule_by_default(finished, self.target)
            is_open = finished.mod != begun.mod
            rests = self._general_sketches(working_kernel(begun)) if is_open else []
            own += [Continued(recipe, rest) for rest in rests] or [recipe]
        return own

    def _baseline(self, origin: Origin, finish: bool = True) -> Schedule:
        sch = Schedule(self.task.kernel, verify_steps=False)
        if origin == "hand":
            assert self.task.hand is not None
            apply_trace(self.task.hand, sch)
        # A GPU cannot run a nest that is left unbound, but a CPU runs the user's loops as they are.
        if origin == "default" or (finish and self.target.is_gpu):
            space_for(self.target).schedule_by_default(sch, self.target)
        return sch

    def _stored_leaders(self, records: Sequence[Record]) -> tuple[list[Entry], list[Sketch]]:
        """The best records that replay, and sketches for those that no search made."""
        entries: dict[str, Entry] = {}
        recipes: list[Sketch] = []
        timed = (record for record in records if not record.failure)
        for record in itertools.islice(timed, STORED_ATTEMPTS):
            if len(entries) == STORED_LEADERS:
                break
            self._checkpoint()
            try:
                sch = checked_schedule(record, self.task.kernel, self.target)
                entry = _entry(sch, "similar")
                if not record.fingerprint and entry.fingerprint not in entries:
                    recipe = Recipe.from_trace(plain_trace(sch), self.task.kernel, self.target)
                    recipes += [recipe] if recipe.knobs else []
            except Exception as error:
                self.failures.add_error(error)
                continue
            entry.uid = record.uid
            entries.setdefault(entry.fingerprint, entry)
        return list(entries.values()), recipes

    def _recall(self, records: Sequence[Record]) -> None:
        """Learn from the trials of earlier searches, and do not propose them again."""
        results = []
        for record in (each for each in records if each.sketch):
            self._checkpoint()
            candidate = self._evolution.space.nearest(record.sketch, record.decisions)
            if candidate and candidate.decisions == record.decisions:
                self._evolution.retire(candidate)
                results.append((candidate, record.seconds))
            if len(results) == 16 * MAX_SAMPLES:
                break  # The fingerprints still keep the rest from being measured again.
        step = len(results) // MAX_SAMPLES + 1
        self._evolution.learn(results[:LEADERS] + results[LEADERS::step])

    def _learn_from_relatives(self) -> list[Candidate]:
        """Read records of other sizes of this kernel. Gives their best, fitted to these sizes."""
        if self._keeps_structure or self.target.kind == "emulator":
            return []
        kernel, seeds = self.task.kernel, []
        others = self._database.relatives(kernel, self.target)
        for other in sorted(others, key=lambda each: _distance(each, kernel))[:RELATIVES]:
            self._checkpoint()
            records = self._database.leaders(other, self.target, RELATIVE_RECORDS)
            records = [record for record in records if record.sketch]
            if structural_key(other) in self._relatives or not records:
                continue
            self._relatives.add(structural_key(other))
            with suppress(Error):
                theirs = Space(other, self._general_sketches(other))
                found = [(theirs.nearest(r.sketch, r.decisions), r.seconds) for r in records]
                self._evolution.learn([(each, seconds) for each, seconds in found if each])
            ours = (self._evolution.space.nearest(r.sketch, r.decisions) for r in records)
            seeds.append([each for each in ours if each and self._evolution.is_sound(each)][:8])
        self._seeds += itertools.chain(*seeds)
        return [each for rank in (0, 1) for its in seeds for each in its[rank : rank + 1]]

    # One round.

    def _attempt(self, make: Callable[[], Schedule], origin: Origin) -> Entry | None:
        try:
            return _entry(make(), origin)
        except Exception as error:  # Whatever one candidate brings out, the others go on.
            self.failures.add_error(error)
            return None

    def _applied(self, candidate: Candidate) -> Schedule:
        sch = Schedule(self.task.kernel, seed=0, verify_steps=False)
        candidate.sketch.apply(sch, candidate.decisions)
        postprocess(sch, self.target)
        return sch

    def _proposals(self, count: int) -> Iterator[Proposal]:
        if self._options.strategy == "random":
            yield from self._evolution.random()
            return
        guesses = [
            each for each in self._evolution.space.defaults() if self._evolution.is_new(each)
        ]
        guesses = sorted(filter(self._evolution.is_sound, guesses), key=lambda each: each.prior)
        if len(self.history) < 3:
            yield from (Proposal(each, "similar") for each in self._learn_from_relatives())
        if self.trials < 16:
            yield from (Proposal(each, "prior") for each in guesses[: max(count // 3, 2)])
        yield from self._evolution.evolved(count, self._seeds)

    def entries(self, count: int) -> Iterator[Entry]:
        """Up to `count` candidates that have never been measured, each made when it is needed."""
        made = misses = 0
        while self._first and made < count:
            made += 1
            yield self._first.pop(0)
        for candidate, origin, score in self._proposals(count) if made < count else ():
            if not self._evolution.is_new(candidate):
                continue
            self._checkpoint()
            self._evolution.retire(candidate)
            entry = self._attempt(lambda candidate=candidate: self._applied(candidate), origin)  # type: ignore[misc]
            if entry is None or entry.fingerprint in self._fingerprints:
                misses += 1
                self._match_baseline(entry, candidate)
            else:
                self._fingerprints.add(entry.fingerprint)
                entry.candidate, entry.score = candidate, score
                made += 1
                yield entry
            if made == count or misses == MAX_MISSES:
                break
        self._barren_rounds = 0 if made else self._barren_rounds + 1

    def _match_baseline(self, entry: Entry | None, candidate: Candidate) -> None:
        """A baseline that turns out to lie in the design space can have offspring."""
        for baseline in self.baselines.values():
            if entry and baseline.fingerprint == entry.fingerprint and not baseline.candidate:
                baseline.candidate = candidate
                if baseline.outcome.samples:
                    self._evolution.learn([(candidate, baseline.seconds)])

    def consider(self, entry: Entry, outcome: Outcome) -> None:
        """Take in a measurement."""
        entry.outcome = outcome
        if outcome.failure:
            self.failures.add(outcome.failure, outcome.message)
        else:
            self.leaders = sorted([*self.leaders, entry], key=lambda each: each.seconds)[:LEADERS]

    def count_trial(self, entry: Entry) -> None:
        self.trials += 1
        self._failed_trials = self._failed_trials + 1 if entry.outcome.failure else 0
        if self.best_seconds < self._notable * (1 - NOTABLE_GAIN):
            self._notable, self._last_gain = self.best_seconds, self.trials

    @property
    def patience(self) -> float:
        """How many more trials may bring no gain."""
        limit = self._options.early_stopping
        return math.inf if limit is None else limit - (self.trials - self._last_gain)

    def end_round(self, entries: Sequence[Entry]) -> None:
        self._evolution.learn(
            [(each.candidate, each.seconds) for each in entries if each.candidate]
        )
        self.history.append((self.trials, self.best_seconds))
        if self._failed_trials >= MAX_FAILED_TRIALS:
            self.state = "hopeless"
        elif self._barren_rounds >= MAX_BARREN_ROUNDS:
            self.state = "exhausted" if self.leaders else "hopeless"
        elif self.trials == self._options.max_trials_per_task:
            self.state = "done"
        elif self.patience <= 0:
            self.state = "converged"

    # The end.

    def finalists(self) -> list[Entry]:
        """The leaders that have a chance, and the baselines, unless far too slow to wait for."""
        best = self.best_seconds
        leaders = (each for each in self.leaders if each.seconds <= 3 * best or best < 1e-4)
        baselines = (
            each
            for each in self.baselines.values()
            if not each.outcome.failure and not max(3 * best, 0.25) < each.seconds < math.inf
        )
        return list(dict.fromkeys([*leaders, *baselines]))

    def confirm(self, finalists: Sequence[Entry], outcomes: Sequence[Outcome]) -> None:
        self.leaders = []
        for entry, outcome in zip(finalists, outcomes, strict=True):
            self.consider(entry, outcome)
        self.is_confirmed = True


def _entry(sch: Schedule, origin: Origin) -> Entry:
    kernel = working_kernel(sch)
    return Entry(kernel, pack_trace(plain_trace(sch)), structural_key(kernel), origin)


def _distance(one: Kernel, other: Kernel) -> float:
    pairs = zip(*([n for p in k.params for n in p.shape] for k in (one, other)), strict=False)
    return sum(abs(math.log((a + 1) / (b + 1))) for a, b in pairs)
