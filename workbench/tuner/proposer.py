"""What to measure next for one task. A search knows only `baselines`, `propose` and `learn`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from random import Random

from workbench.analysis.work import points
from workbench.errors import ArgumentError, Error
from workbench.ir.printer import structural_key
from workbench.ir.program import Kernel
from workbench.schedule.schedule import Schedule
from workbench.schedule.trace import Trace
from workbench.space.catalog import (
    postprocess,
    schedule_by_default,
    sketches,
    space_for,
    stands_in,
    with_built_in,
)
from workbench.space.common_steps import working_kernel
from workbench.space.sketch import Sketch
from workbench.target import Target
from workbench.tuner.breeding import Breeder
from workbench.tuner.candidates import EDITED, Candidate, SketchSpace, Unsketched
from workbench.tuner.cost_model import MAX_SAMPLES, KnobModel, ProgramModel
from workbench.tuner.edits import Editor
from workbench.tuner.events import Origin
from workbench.tuner.evolution import Evolution, Proposal
from workbench.tuner.leaderboard import LEADERS, Contender
from workbench.tuner.measuring import Checkpoint
from workbench.tuner.options import Options
from workbench.tuner.recall import Recall
from workbench.tuner.records import Record, unpack_trace
from workbench.tuner.tasks import TuningTask
from workbench.tuner.trace_rewriting import apply_trace, is_sampling, replayed
from workbench.tuner.user_sketches import Continued, UserSketch

#: The first trials try the sketches' own guesses; for a hand schedule, they add no steps to it.
FIRST_TRIALS = 16
#: A kernel whose statements run fewer times than this is over before any edit could show.
MIN_EDITED_POINTS = 4096


class Proposer:
    def __init__(
        self,
        task: TuningTask,
        target: Target,
        options: Options,
        recall: Recall,
        checkpoint: Checkpoint,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._kernel, self._hand = task.kernel, task.hand
        self._target, self._options = target, options
        self._recall, self._checkpoint, self._on_error = recall, checkpoint, on_error
        self._is_timed = options.max_seconds is not None
        self._keeps_structure = bool(task.hand or options.functions) and not options.beyond
        #: The default schedule, and the user's if there is one.
        self.baselines: dict[Origin, Contender] = {}
        starts: dict[Origin, Trace | None] = {"default": Trace(), "hand": task.hand or None}
        for origin, trace in starts.items():
            try:
                if trace is not None:
                    made = Contender.of(self._baseline(trace), origin)
                    self.baselines[origin] = replace(made, is_users=origin == "hand")
            except Exception as error:
                on_error(error)
        key = f"{options.seed} {structural_key(task.kernel)}"
        self._rng = Random(None if options.seed is None else key)
        self._model = ProgramModel(task.kernel, target, self._rng.getrandbits(31), checkpoint)
        #: Results that came with no candidate, since no sketch is known yet to make them.
        self._unplaced: list[tuple[Contender, float]] = []
        self._relatives: set[Kernel] = set()
        self._rounds = self._made = 0

    @cached_property
    def _breeder(self) -> Breeder:
        """Made on first use, so that the baselines are built meanwhile."""
        space = SketchSpace(self._kernel, self._sketches(self._hand))
        editor = Editor(self._target, self._rng, keeps_steps=self._keeps_structure)
        tried = [*self._recall.uids, *(each.fingerprint for each in self.baselines.values())]
        return Breeder(
            space, self._target, editor, self._rng, tried, self._on_error, self._is_timed
        )

    @cached_property
    def _evolution(self) -> Evolution:
        given, checkpoint = self._options.cost_model, self._checkpoint
        screen = given or KnobModel(self._kernel, self._rng.getrandbits(31), checkpoint)
        made = Evolution(
            self._breeder, screen, given or self._model, self._rng, checkpoint, self._is_timed
        )
        made.learn(self._earlier_results())
        return made

    @cached_property
    def _is_open(self) -> bool:
        """Whether steps may be edited. A user who marks the choices wants no others."""
        if self._target.is_gpu or sum(map(points, self._kernel.blocks)) < MIN_EDITED_POINTS:
            return False
        is_marked = self._options.functions or any(map(is_sampling, self._hand or ()))
        return not (self._keeps_structure and is_marked)

    def propose(self, count: int) -> Iterator[Contender]:
        """Up to `count` that have never been measured, each made when it is needed."""
        self._rounds += 1
        for candidate, origin, score in itertools.islice(self._proposals(count), count):
            assert candidate.state is not None
            self._made += 1
            sch = Schedule(self._kernel)
            sch.restore(candidate.state)
            is_users = candidate.is_users and bool(self._hand or self._options.functions)
            yield replace(
                Contender.of(sch, origin), candidate=candidate, score=score, is_users=is_users
            )

    def learn(self, results: Sequence[tuple[Contender, float]]) -> None:
        """Take in times. A failure has an infinite one."""
        self._unplaced += [(each, seconds) for each, seconds in results if not each.candidate]
        if placed := [(each.candidate, seconds) for each, seconds in results if each.candidate]:
            self._evolution.learn(placed)
        for each, _ in results if self._target.kind != "emulator" else ():
            self._recall.note(each)

    def _proposals(self, count: int) -> Iterator[Proposal]:
        breeder, evolution = self._breeder, self._evolution
        if self._options.strategy == "random":
            self._place()
            yield from evolution.random(self._is_open)
            return
        if self._rounds <= 3 and not self._keeps_structure:
            yield from (Proposal(each, "similar") for each in self._from_relatives() if each)
        if self._made < FIRST_TRIALS:
            guesses = filter(breeder.is_sound, filter(breeder.is_new, breeder.space.defaults()))
            for guess in sorted(guesses, key=lambda each: each.prior)[: max(count // 3, 2)]:
                self._checkpoint()
                if made := breeder.applied(guess):
                    yield Proposal(made, "prior")
        if self._rounds <= 3 and self._options.cost_model is None:
            for kernel, features, seconds in self._recall.examples(self._options.max_seconds):
                self._model.recall(kernel, features, seconds)
        while True:
            self._place()
            may_edit = self._is_open and not (self._keeps_structure and self._made < FIRST_TRIALS)
            found = evolution.evolved(may_edit)
            if found is None and self._is_open and not may_edit:
                found = evolution.evolved(may_edit=True)
            if found is None:
                return
            yield found

    def _place(self) -> None:
        """Let the baselines and the stored leaders have offspring."""
        results = []
        for each, seconds in self._unplaced:
            candidate = self._breeder.places.get(each.fingerprint)
            is_welcome = each.is_users or not self._keeps_structure
            if candidate is None and is_welcome and self._is_open:
                state = replayed(self._kernel, unpack_trace(each.packed_trace)).state
                candidate = Candidate(self._kernel, Unsketched(), {}, state=state)
            results += [(candidate, seconds)] if candidate else []
        self._unplaced = []
        self._evolution.learn(results)

    def _baseline(self, trace: Trace, finish: bool = True) -> Schedule:
        sch = Schedule(self._kernel, verify_steps=False)
        apply_trace(trace, sch)
        # A GPU cannot run a nest that is left unbound, but a CPU runs the user's loops as they are.
        if not trace or (finish and self._target.is_gpu):
            # Tensor cores that the user has left out stay out of the default schedule too.
            given = (self._options.rules or ()) if self._target.is_gpu else ()
            schedule_by_default(sch, self._target, [x for x in given if stands_in(x, self._target)])
        return sch

    def _sketches(self, hand: Trace | None) -> list[Sketch]:
        found: list[Sketch] = [
            UserSketch.from_function(function, number, self._kernel, self._target)
            for number, function in enumerate(self._options.functions, 1)
        ]
        if hand is not None and (sketch := self._opened(hand)):
            begun = self._baseline(hand, finish=False)
            finished = begun.copy()
            space_for(self._target).schedule_by_default(finished, self._target)
            rests = self._general(working_kernel(begun)) if finished.mod != begun.mod else []
            found += [Continued(sketch, rest) for rest in rests] or [sketch]
        if self._keeps_structure:
            return found
        stored = (self._opened(unpack_trace(each.packed_trace)) for each in self._recall.committed)
        return [*found, *self._general(self._kernel), *(x for x in stored if x and x.knobs)]

    def _opened(self, trace: Trace) -> UserSketch | None:
        try:
            return UserSketch.from_trace(trace, self._kernel, self._target)
        except Exception as error:
            self._on_error(error)
            return None

    def _general(self, kernel: Kernel) -> list[Sketch]:
        found: list[Sketch] = []
        for rule in with_built_in(self._options.rules or (), self._target):
            try:
                made = sketches(kernel, self._target, [rule])
                for sketch in made:
                    sketch.cost(sketch.default())
                found += made
            except Exception as error:  # A rule may be the user's.
                self._on_error(error)
        if len({sketch.name for sketch in found}) < len(found):
            names = ", ".join(sketch.name for sketch in found)
            raise ArgumentError(f"The sketches of {kernel.name} need distinct names: {names}.")
        return found

    def _earlier_results(self) -> list[tuple[Candidate, float]]:
        """The trials of earlier searches that lie in a sketch, which are not proposed again."""
        results = []
        for record in (each for each in self._recall.records if each.sketch):
            self._checkpoint()
            candidate = self._breeder.space.nearest(record.sketch, record.decisions)
            if candidate and candidate.decisions == record.decisions:
                self._breeder.retire(candidate)
                results.append((candidate, record.seconds))
            if len(results) == 16 * MAX_SAMPLES:
                break  # The fingerprints still keep the rest from being measured again.
        return results[:LEADERS] + results[LEADERS :: len(results) // MAX_SAMPLES + 1]

    def _from_relatives(self) -> Iterator[Candidate | None]:
        """Read records of other sizes of this kernel. Gives their best, fitted to these sizes."""
        breeder, seeds = self._breeder, []
        for other, records in self._recall.relatives():
            self._checkpoint()
            records = [record for record in records if record.sketch]
            if other in self._relatives or not records:
                continue
            self._relatives.add(other)
            if records[0].sketch.endswith(EDITED) and self._is_open:
                yield self._transplanted(records[0])
            with suppress(Error):
                theirs = SketchSpace(other, self._general(other))
                found = [(theirs.nearest(r.sketch, r.decisions), r.seconds) for r in records]
                self._evolution.learn([(each, seconds) for each, seconds in found if each])
            ours = (breeder.space.nearest(r.sketch, r.decisions) for r in records)
            seeds.append([each for each in ours if each and breeder.is_sound(each)][:8])
        self._evolution.seeds += itertools.chain(*seeds)
        for each in (x for rank in (0, 1) for its in seeds for x in its[rank : rank + 1]):
            yield breeder.applied(each) if breeder.is_new(each) else None

    def _transplanted(self, record: Record) -> Candidate | None:
        """The very steps of a record for other sizes, if they apply to these."""
        try:
            sch = record.schedule(self._kernel)
            postprocess(sch, self._target)
        except Error:
            return None
        return self._breeder.if_unique(
            Candidate(self._kernel, Unsketched(), {}, 1.0, sch.state, ())
        )
