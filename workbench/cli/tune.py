"""`workbench tune FILE`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.cli import common
from workbench.errors import ArgumentError

#: The trials of a search that is given no other limit.
DEFAULT_TRIALS = 256


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "tune",
        help="search for fast schedules, and store them",
        description="Search for fast schedules. Ctrl-C ends the search with the best so far.",
    )
    common.add_program_arguments(parser)
    add = parser.add_argument
    add("--max-trials", type=int, metavar="N", help="over all tasks; 256 if there is no time limit")
    add("--max-trials-per-task", type=int, metavar="N")
    add("--max-seconds", type=float, metavar="S", help="the wall time of the search")
    add("--early-stopping", type=int, metavar="N", help="end a task after N trials with no gain")
    add(
        "--tuning-list", nargs="+", action="extend", metavar="NAME",
        help="only these tasks or operator types, with spaces or commas between them",
    )  # fmt: skip
    add("--seed", type=int, default=0)
    add("--allocation", choices=("gradient", "round_robin"), default="gradient")
    add("--strategy", choices=("evolution", "random"), default="evolution")
    add("--schedule", type=Path, metavar="FILE", help="a trace, as Python, to go on from")
    add("--beyond", action="store_true", help="also look past that schedule's structure")
    add("--timeout", type=float, default=60.0, metavar="S", help="for one candidate")
    add("--client", metavar="ADDRESS", help="build and time on the Dask cluster of this scheduler")
    add("--progress", action=argparse.BooleanOptionalAction, help="by default, on a terminal")
    add("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from workbench.tuning import tune

    program = common.read_program(options)
    if options.schedule is not None:
        program = _hand_schedule(program, options.schedule)
    names = options.tuning_list and [n for each in options.tuning_list for n in each.split(",")]
    is_open = options.max_trials is None and options.max_seconds is None
    with _client(options.client) as client:
        result = tune(
            program,
            common.read_target(options),
            DEFAULT_TRIALS if is_open else options.max_trials,
            options.max_trials_per_task,
            options.max_seconds,
            names,
            options.database,
            options.seed,
            client,
            early_stopping=options.early_stopping,
            allocation=options.allocation,
            strategy=options.strategy,
            beyond=options.beyond,
            timeout=options.timeout,
            progress=options.progress,
        )
    if options.json:
        common.print_json(result.as_json())
    else:
        print(result)
        if len(result.tasks) == 1:
            print(f"\n{result.script}", end="")
        if result.trials and not result.is_estimate:
            print(f"The records are in {result.database.path}.", file=sys.stderr)
    return 0


def _hand_schedule(program: object, path: Path) -> object:
    from workbench.schedule.schedule import Schedule
    from workbench.schedule.trace import Trace

    try:
        text = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
    sch = Schedule(program, seed=0)
    Trace.from_python(text).apply_to_schedule(sch)
    return sch


@contextmanager
def _client(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise ArgumentError('--client needs Dask: pip install "loop-workbench[cluster]".') from None
    try:
        client = Client(address, timeout=10)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise ArgumentError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        yield client
