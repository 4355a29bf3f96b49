"""Where a kernel's time goes, by block, by loop and by instruction."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from workbench.coach.assembly import Assembly, AssemblyLine, placed
from workbench.coach.caches import Misses, simulate, table
from workbench.coach.diagnosis import NOTHING_RUNS, Diagnosis, Evidence, diagnose
from workbench.coach.faults import Nest
from workbench.coach.runner import Runner
from workbench.coach.sampler import Samples, sample
from workbench.coach.subject import Subject, subject_of
from workbench.errors import ArgumentError, RunError
from workbench.ir.printer import listing
from workbench.ir.program import Kernel, Loop, Statement, statements
from workbench.ir.tree import all_loops
from workbench.lower.pipeline import lower
from workbench.measure.stopwatch import BUSY_CONTENTION, BUSY_NOTE, Contention, format_seconds
from workbench.runtime.roofs import Roofs, measure_roofs
from workbench.schedule.handles import unique_name
from workbench.target import Target

#: The most lines of a kernel that a profile prints. Past that, only those that take time.
_MAX_LINES = 40


@dataclass(frozen=True, repr=False)
class Profile:
    kernel: Kernel
    #: The seconds of one run.
    total: float
    #: By id, the seconds of each block, and of each loop with all that is inside it.
    places: dict[int, float]
    assembly: Assembly
    diagnosis: Diagnosis
    misses: Misses
    samples: int
    #: By what share of its time the sampling slowed the kernel.
    overhead: float
    is_busy: bool

    @property
    def seconds(self) -> dict[str, float]:
        """By name, the seconds of each block in one run. They add up to `total`."""
        return {block.name: self.places[block.id] for block in self.kernel.blocks}

    @property
    def loops(self) -> dict[str, float]:
        """The same for each loop, with all that is inside it."""
        return {unique_name(self.kernel, x): self.places[x.id] for x in all_loops(self.kernel)}

    def __repr__(self) -> str:
        lines = [line for line in listing(self.kernel) if line.ids]
        if len(lines) > _MAX_LINES:
            lines = [line for line in lines if self.places[line.ids[0]] >= 0.02 * self.total]
        # Of the lines of one block, the last is its store.
        last = {line.ids[0]: line for line in lines}
        blocks = {block.id for block in self.kernel.blocks}
        rows, texts = [], []
        for line in lines:
            place = line.ids[0]
            seconds, is_shown = self.places[place], last[place] is line
            rows.append(["", format_seconds(seconds), f"{seconds / self.total:.0%}"])
            rows[-1] = rows[-1] if is_shown else [""] * 3
            code = f"  # {self.assembly.at(place).summary}" if is_shown and place in blocks else ""
            texts.append(f"{str(line)[4:]}{code}")
        numbers = table(rows).split("\n") if rows else []
        width = max(map(len, numbers), default=0)
        head = f"{self.kernel.name}: {format_seconds(self.total)}, from {self.samples:,} samples"
        return "\n\n".join(
            [
                head + f" ({BUSY_NOTE})" * self.is_busy,
                "\n".join(f"{x:<{width}}  {y}" for x, y in zip(numbers, texts, strict=True)),
                textwrap.fill(repr(self.diagnosis), 96),
                repr(self.misses),
            ]
        )


def seconds_by_place(found: Assembly, total: float) -> dict[int, float]:
    """What a loop spends on itself goes to the blocks inside it, in proportion to their own."""
    own: Counter[int | None] = Counter()
    for line in found.lines:
        own[line.place] += line.share  # type: ignore[assignment]
    places: dict[int, float] = {}

    def deal(body: Sequence[Statement], seconds: float) -> None:
        weights = [sum(own[x.id] for x in statements([each])) for each in body]
        for each, weight in zip(body, weights, strict=True):
            places[each.id] = seconds * (weight / sum(weights) if any(weights) else 1 / len(body))
            if isinstance(each, Loop):
                deal(each.body, places[each.id])

    deal(found.kernel.body, total)
    return places


def busiest_run(found: Assembly, place: int) -> list[AssemblyLine]:
    """Of the runs of instructions from one label to the next, that with the most of a block's."""
    runs = ([*run] for _, run in itertools.groupby(found.lines, lambda line: line.is_label))
    return max(runs, key=lambda run: sum(x.share for x in run if x.place == place), default=[])


_known_roofs: dict[tuple[Target, int], Roofs] = {}


def _roofs(target: Target, element_bytes: int) -> Roofs:
    """The worker keeps them, unless other work has lowered them."""
    if (found := _known_roofs.get((target, element_bytes))) is None:
        contention, found = Contention(), measure_roofs(target, element_bytes)
        if contention.share() <= BUSY_CONTENTION:
            _known_roofs[target, element_bytes] = found
    return found


def profile_of(subject: Subject, samples: Samples, runner: Runner) -> Profile:
    kernel, target, sized = subject.kernel, subject.target, subject.sized(subject.kernel)
    found, total = placed(kernel, samples.lines), samples.measured.seconds
    places = seconds_by_place(found, total)
    misses, diagnosis = runner.call(partial(simulate, sized, target)), NOTHING_RUNS
    if hot := max(sized.blocks, key=lambda block: places[block.id], default=None):
        element_bytes = 8 if hot.buffer.dtype.bytes == 8 else 4

        @cache
        def roofs(threads: int) -> Roofs:
            return runner.call(partial(_roofs, Target("cpu", threads, target.arch), element_bytes))

        evidence = Evidence(places[hot.id] or total, busiest_run(found, hot.id), misses, roofs)
        diagnosis = diagnose(Nest(sized, hot, target), evidence)
    rest = samples.ticks, samples.overhead, samples.measured.is_busy
    return Profile(kernel, total, places, found, diagnosis, misses, *rest)


def profile(
    program: object,
    target: Target | str = "cpu",
    sizes: Mapping[str, Any] | None = None,
    *,
    runner: Runner | None = None,
) -> Profile:
    """Measure the time of each block and loop of a schedule or kernel, and say what limits it.

    It samples the code that `build` gives, on made-up arguments of the open `sizes`.
    """
    subject, runner = subject_of(program, target, sizes), runner or Runner()
    if subject.target.is_gpu:
        raise ArgumentError(
            'A profile samples code on this CPU. For a GPU, build(x, "emulator").counts() gives '
            "the memory traffic of each launch, and suggest and explain take the target."
        )
    if not subject.target.runs_here:
        raise RunError(f"This machine's CPU cannot run code built for {subject.target.arch}.")
    lower(subject.kernel, subject.target)  # So that a refusal keeps its type.
    samples = runner.call(partial(sample, subject.kernel, subject.target, subject.sizes))
    return profile_of(subject, samples, runner)
