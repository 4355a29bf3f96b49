"""Judging a folder of submissions against a lesson's exercises.

The lesson is loaded and the answers are built in a worker, so that no submission can stall or end
the run.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from workbench.errors import ArgumentError, Error
from workbench.measure.worker import Worker, first_reply, still_working
from workbench.schedule.schedule import Schedule
from workbench.schedule.trace import Trace
from workbench.ui.course.exercise import Exercise
from workbench.ui.course.lessons import exercises_of
from workbench.ui.course.submissions import Answer, answers_in, files_in
from workbench.ui.course.verdict import SOLVED

UNREADABLE, REFUSED, MISSING, FAILED = "Unreadable", "Refused", "Missing", "Failed"


class Grade(NamedTuple):
    submission: str
    #: Empty if the file does not tell.
    exercise: str
    #: The status of a verdict, or one of the four above.
    verdict: str
    speedup: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Assignment:
    """A lesson; if given, the one exercise of it that counts, and another goal for it."""

    lesson: Path
    exercise: str | None = None
    faster_by: float | None = None


@cache
def _exercises(assignment: Assignment) -> tuple[dict[str, Exercise], list[str]]:
    """All that the lesson sets, and the names of those that count."""
    found = exercises_of(assignment.lesson)
    for each in found.values():
        each.faster_by = assignment.faster_by or each.faster_by
    chosen = [k for k, x in found.items() if assignment.exercise in (None, k, x.kernel.name)]
    if not chosen:
        raise ArgumentError(
            f"{assignment.lesson.name} has no exercise {assignment.exercise!r}. It has: "
            + ", ".join(f"{name} ({each.kernel.name})" for name, each in found.items())
        )
    return found, chosen


def _load(assignment: Assignment) -> None:
    _exercises(assignment)


def _meant(names: frozenset[str], exercises: Mapping[str, Exercise]) -> list[str]:
    """The exercises that some names speak of the most: by their kernel, and by their variable."""
    scores = {k: 2 * (x.kernel.name in names) + (k in names) for k, x in exercises.items()}
    return [name for name, score in scores.items() if score == max(scores.values()) > 0]


def _summary(error: Error) -> str:
    return str(error).splitlines()[0]


def _judged(label: str, name: str, exercise: Exercise, steps: Trace | Error) -> Grade:
    still_working()
    if isinstance(steps, Error):
        return Grade(label, name, UNREADABLE, note=_summary(steps))
    sch = Schedule(exercise.kernel, seed=0)
    try:
        steps.apply_to_schedule(sch)
    except Error as error:
        return Grade(label, name, REFUSED, note=_summary(error))
    verdict = exercise.check(sch)
    first, *rest = verdict.message.splitlines()
    missed = [line[2:] for line in rest if line.startswith("✗")]
    if not verdict.is_right or first.startswith("Nothing") or not missed:
        note = "" if verdict.status == SOLVED else first
    else:
        note = "Not met: " + " ".join(missed) if verdict.unmet else " ".join(missed)
    return Grade(label, name, verdict.status, verdict.speedup, note)


def _graded(assignment: Assignment, path: Path, label: str) -> list[Grade]:
    exercises, chosen = _exercises(assignment)
    only = chosen[0] if len(chosen) == 1 else ""
    try:
        answers = answers_in(path)
    except Error as error:
        return [Grade(label, only, UNREADABLE, note=_summary(error))]
    in_label = _meant(
        frozenset(re.findall(r"[a-z_]\w*", label) + re.split(r"[\W_]", label)), exercises
    )
    given: dict[str, Answer] = {}
    for answer in answers:
        meant = _meant(answer.names, exercises) or ([only] if only else in_label)
        if len(meant) == 1:
            given[meant[0]] = answer
    is_notebook = path.suffix.lower() == ".ipynb"
    if not given and not is_notebook and not only:
        errors = [_summary(each.steps) for each in answers if isinstance(each.steps, Error)]
        note = (
            f"It does not say which exercise it answers. Choose: --exercise {' or '.join(chosen)}"
        )
        return [Grade(label, "", UNREADABLE, note=(*errors, note)[0])]
    return [
        _judged(label, name, exercises[name], given[name].steps)
        if name in given
        else Grade(
            label, name, MISSING, note=f"It has no answer for {exercises[name].kernel.name}."
        )
        for name in chosen
        if name in given or is_notebook or only
    ]


def grades(assignment: Assignment, folder: Path, timeout: float) -> Iterator[Grade]:
    """A grade for each answer in each file of a folder. One may take `timeout` seconds."""
    paths = [x for x in files_in(folder) if x.resolve() != assignment.lesson.resolve()]
    if not paths:
        raise ArgumentError(f"There are no submissions in {folder}.")
    worker = Worker()
    try:
        for path in paths:
            label = path.relative_to(folder).as_posix() if path != folder else path.name
            worker.call(partial(_load, assignment))  # Only a new process has work to do.
            worker.send(partial(_graded, assignment, path, label), timeout, timeout)
            reply = first_reply([worker], lambda: None)[1]
            if reply.status == "done":
                yield from reply.value
            else:
                yield Grade(label, assignment.exercise or "", FAILED, note=f"{reply.value}.")
    finally:
        worker.kill()
