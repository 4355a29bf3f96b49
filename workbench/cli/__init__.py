"""The command `workbench`. Each subcommand is a module with `add_command(subparsers)`.

That sets `run` as a default of its parser, and imports what is slow to load only inside `run`.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from workbench.cli import course, db, doctor, export, lab, show, tune
from workbench.errors import Error
from workbench.version import __version__


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="workbench", description="Write a loop nest, schedule it, and tune it."
    )
    parser.add_argument("--version", action="version", version=f"workbench {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (course, db, doctor, export, lab, show, tune):
        command.add_command(subparsers)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    # argparse leaves over what follows `--` if a flag stands between that and a positional.
    if rest[:1] == ["--"] and "passed_on" in options:
        options.passed_on = [*options.passed_on, *rest[1:]]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        status = int(options.run(options) or 0)
        sys.stdout.flush()
        return status
    except Error as error:
        print(f"workbench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # A reader such as `head` has had enough, and Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
