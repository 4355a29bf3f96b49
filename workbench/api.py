"""The entry points that span layers: building, exporting, and calling a kernel directly."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from workbench.analysis.intrinsics import Declarations
from workbench.ir.program import Kernel, Module, as_kernel, as_module
from workbench.runtime.build import build_module, joined
from workbench.runtime.executable import Executable
from workbench.runtime.returning import as_function
from workbench.target import Target, as_target
from workbench.tuner.database_file import DatabaseFile
from workbench.tuner.model_protocol import ModelLike


def build(
    program: object,
    target: Target | str = "cpu",
    database: Any = None,
    *,
    check_bounds: bool = False,
) -> Any:
    """Compile a kernel, module or schedule exactly as it is scheduled.

    The result is called with one array for each parameter; for a module of several kernels,
    `run["a"]` is one of them. Indices read from data are always checked. `check_bounds` checks
    every other address too, which is slow, and is meant for testing the compiler.

    Given a `database`, each kernel gets its best stored schedule instead, else its default one;
    a `Schedule` is still built as it is. A model's tasks always get theirs in that way.
    """
    target = as_target(target)
    if isinstance(program, ModelLike):
        return program.build_for(target, database)
    from workbench.schedule.schedule import Schedule

    if isinstance(program, Schedule):
        return build_module(program.mod, target, check_bounds, program.original)
    if database is None or target.kind == "reference":
        return build_module(as_module(program), target, check_bounds)
    from workbench.tuner.database import as_database
    from workbench.tuner.stored import stored_build

    records, module = as_database(database), as_module(program)
    return joined({x: stored_build(module[x], target, records, check_bounds) for x in module})


def export(
    program: object,
    directory: str | os.PathLike[str],
    target: Target | str | None = None,
    database: Any = None,
    *,
    name: str | None = None,
) -> list[Path]:
    """Write code for use without this package, and give the paths of the files.

    A schedule or a tuning result is exported as it is. A kernel, module or model gets the best
    schedules in `database`, else default ones. `target` is "cpu" unless a result has its own.
    `name` is that of the files, and of the C function unless there are several.
    """
    from workbench.exporting import export_program

    return export_program(program, directory, target, database, name)


@lru_cache(maxsize=256)
def _ready(kernel: Kernel, _generation: int, _declarations: int) -> Executable:
    from workbench.tuner.database import as_database
    from workbench.tuner.stored import stored_build

    return as_function(stored_build(kernel, Target(), as_database(None)))


def call(program: Kernel | Module, arrays: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """Run a kernel with the best stored schedule, else the default one."""
    if isinstance(program, Module):
        program = program.kernels[0] if len(program) == 1 else as_kernel(program)
    return _ready(program, DatabaseFile.generation, Declarations.count)(*arrays, **named)
