"""`workbench export`: write kernels or a model as code for use without this package."""

from __future__ import annotations

import argparse
from typing import Any

from workbench.cli import common
from workbench.errors import ArgumentError


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="write an object file, C or CUDA, for use without Python",
        description="Write a C header, an object file and portable C (or CUDA source), with the "
        "best stored schedules, else default ones.",
    )
    common.add_program_arguments(parser)
    # With nargs="?", argparse would not accept the directory after an option.
    place = parser.add_argument("directory", help="where to write (default: exported)")
    place.required = False
    parser.add_argument("-o", "--output", metavar="DIRECTORY", help="the same, as an option")
    parser.add_argument("--name", help="of the files and the C function")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from workbench.api import export

    if options.directory and options.output:
        raise ArgumentError("Name the directory once: with --output, or without.")
    program, target = common.read_program(options), common.read_target(options)
    directory = options.directory or options.output or "exported"
    for path in export(program, directory, target, options.database, name=options.name):
        print(path)
    return 0
