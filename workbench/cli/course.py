"""`workbench course`: for lecturers, lessons without solutions, and a table of submissions."""

from __future__ import annotations

import argparse
import csv
import json
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from workbench.cli import common
from workbench.cli.lab import lessons_folder
from workbench.errors import ArgumentError

_LESSON = "a notebook, or the number of a lesson of the course"


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser("course", help="hand out lessons, and grade submissions")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    handout = actions.add_parser(
        "handout",
        help="write lessons without their solutions",
        description="Write lessons without their outputs, and without the cells tagged solution.",
    )
    handout.add_argument("lessons", nargs="*", metavar="LESSON", help=f"{_LESSON}; by default, all")
    handout.add_argument(
        "-o", "--out", type=Path, default=Path("handout"), metavar="FOLDER",
        help="where to write (default: %(default)s)",
    )  # fmt: skip
    handout.add_argument("--force", action="store_true", help="replace files that differ")
    handout.set_defaults(run=write_handouts)

    grade = actions.add_parser(
        "grade",
        help="check a folder of submitted traces or notebooks, and print a table",
        description="Replay each submitted schedule on its exercise's kernel, and judge it. "
        "Submissions are parsed and never run. The lesson is yours, and the cells that set its "
        "exercises are run.",
    )
    grade.add_argument("lesson", metavar="LESSON", help=f"{_LESSON}, or a .py file")
    grade.add_argument("folder", type=Path, help="the submissions, at any depth")
    grade.add_argument("--exercise", metavar="NAME", help="only this one, by variable or kernel")
    grade.add_argument("--faster-by", type=_positive, metavar="X", help="another goal of speed")
    grade.add_argument(
        "--timeout", type=_positive, default=60.0, metavar="SECONDS",
        help="the most for one answer (default: %(default)g)",
    )  # fmt: skip
    form = grade.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="print the table for a spreadsheet")
    form.add_argument("--json", action="store_true", help="print it as JSON")
    grade.set_defaults(run=print_grades)


def _positive(text: str) -> float:
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def _lesson(given: str) -> Path:
    """A file, or else a lesson of the course, by its number or name."""
    if Path(given).is_file():
        return Path(given)
    lessons = sorted(lessons_folder().glob("*.ipynb"))
    for path in lessons:
        if given.zfill(2) in (path.name[:2], path.stem):
            return path
    raise ArgumentError(
        f"{given} is no file, and no lesson. The lessons are: {', '.join(x.stem for x in lessons)}."
    )


def write_handouts(options: argparse.Namespace) -> int:
    from workbench.ui.course.lessons import read_notebook, without_solutions

    paths = [*map(_lesson, options.lessons)] or sorted(lessons_folder().glob("*.ipynb"))
    planned: dict[Path, tuple[bytes, int]] = {}
    try:
        for path in dict.fromkeys(paths):
            notebook, copy = read_notebook(path), options.out / path.name
            stripped = without_solutions(notebook)
            content = (json.dumps(stripped, indent=1) + "\n").encode()
            if copy in planned:
                raise ArgumentError(f"Two of the lessons are called {path.name}.")
            if copy.exists() and copy.samefile(path):
                raise ArgumentError(f"{path} would lose its solutions. Give another --out.")
            if copy.exists() and copy.read_bytes() != content and not options.force:
                raise ArgumentError(f"{copy} exists, and differs. To replace it, add --force.")
            planned[copy] = content, len(notebook["cells"]) - len(stripped["cells"])
        options.out.mkdir(parents=True, exist_ok=True)
        for copy, (content, count) in planned.items():
            copy.write_bytes(content)
            removed = f"{count} solution{'s' * (count != 1)} removed"
            print(f"{copy}: {removed if count else 'no cell has the tag solution'}")
    except OSError as error:
        raise ArgumentError(f"Cannot write to {options.out}: {error.strerror}.") from None
    return 0


def _as_text(cell: str) -> str:
    """A spreadsheet takes what starts with one of these for a formula."""
    shown = "".join(c if c.isprintable() else "?" for c in cell)
    return "'" + shown if shown.lstrip().startswith(("=", "+", "-", "@")) else shown


def print_grades(options: argparse.Namespace) -> int:
    from rich.console import Console

    from workbench.tuner.result import format_table
    from workbench.ui.course.grading import Assignment, Grade, grades

    assignment = Assignment(_lesson(options.lesson), options.exercise, options.faster_by)
    found = []
    with Console(stderr=True).status("Grading…") as status:
        for grade in grades(assignment, options.folder, options.timeout):
            found.append(grade)
            status.update(f"Grading… {len(found)} done")
    if options.json:
        common.print_json({"version": 1, "grades": [grade._asdict() for grade in found]})
        return 0
    rows = [
        [x.submission, x.exercise, x.verdict, f"{x.speedup:.2f}" if x.speedup else "", x.note]
        for x in found
    ]
    if options.csv:
        table = [Grade._fields, *(map(_as_text, row) for row in rows)]
        csv.writer(sys.stdout, lineterminator="\n").writerows(table)
        return 0
    counts = Counter(grade.verdict.lower() for grade in found).most_common()
    print(format_table([*Grade._fields], rows))
    print("\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts) + ".")
    return 0
