"""Writing kernels and models as files that need neither this package nor Python."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.backends.c import emit as c
from workbench.backends.c.interface import cpu_header
from workbench.backends.cuda import host as cuda
from workbench.backends.library import (
    Address,
    KernelCall,
    Library,
    PublicFunction,
    library_of,
    public_name,
)
from workbench.backends.llvm import jit
from workbench.backends.llvm import library as llvm
from workbench.errors import ArgumentError
from workbench.ir.expr import Buffer
from workbench.ir.program import as_module
from workbench.lower.gpu.pipeline import lower_for_gpu
from workbench.lower.pipeline import lower
from workbench.models.model import Model
from workbench.models.plan import ALIGNMENT, Plan, Slot
from workbench.models.switches import SwitchedModel
from workbench.runtime.cuda import architecture
from workbench.schedule.schedule import Schedule
from workbench.target import Target, as_target
from workbench.tuner.database import Database, as_database, best_schedule
from workbench.tuner.result import TuningResult

#: A weights file starts with a line of text: this, and a digest of the rest.
WEIGHTS_FORMAT = "loop-workbench weights 1"

_SCRIPT_HEAD = '''\
"""The schedule of {name}, for {kind}. Run or import this file to get it back as `{result}`."""

import workbench as wb
'''


def export_program(
    program: object,
    directory: str | os.PathLike[str],
    target: Target | str | None,
    database: Any,
    name: str | None,
) -> list[Path]:
    if not isinstance(directory, str | os.PathLike):
        raise ArgumentError(f"The directory to export to is a path, not {directory!r}.")
    if not isinstance(name, str | None):
        raise ArgumentError(f"The name of an export is a string, not {name!r}.")
    result = program if isinstance(program, TuningResult) else None
    target = as_target(target or (result.target if result else "cpu"))
    if target.kind == "reference":
        raise ArgumentError('The interpreter has no code to export. Use "cpu" or "cuda".')
    subject, tuning_list = result.subject() if result else (program, None)
    files: dict[str, list[Any]] = {}
    if isinstance(subject, Model):
        if isinstance(subject, SwitchedModel):
            raise ArgumentError(
                f"An exported model has one branch. Load {subject.name} with "
                f"constants={{{subject.switch!r}: [True]}}, or [False]."
            )
        if subject.sizes:
            raise ArgumentError(
                f"An exported model has fixed shapes, and {', '.join(subject.sizes)} of "
                f"{subject.name} stayed open. Load it with shapes=."
            )
        records = as_database(database if database is not None or not result else result.database)
        if not result:
            tuning_list = subject.recalled_list(target, records)
        schedules = _task_schedules(subject, target, records, tuning_list, result)
        plan = subject.plan(target, records, schedules, tuning_list)
        library = _model_library(plan, public_name(name or subject.name, target.is_gpu))
        files[".weights"] = [library.signature.ljust(ALIGNMENT, b"\0"), plan.weights.data]
    else:
        schedules = _kernel_schedules(result.schedule if result else program, target, database)
        kernels = {key: kernel for sch in schedules.values() for key, kernel in sch.mod.items()}
        name = name or next(iter(kernels)) + "_module" * (len(kernels) > 1)
        library = library_of(kernels, public_name(name, target.is_gpu), target.is_gpu)
    texts = _cuda_files(library, target) if target.is_gpu else _cpu_files(library, target)
    texts["_schedule.py"] = _script(library.name, target, schedules).encode()
    return _write(Path(directory), library.name, {k: [v] for k, v in texts.items()} | files)


def _kernel_schedules(program: object, target: Target, database: Any) -> dict[str, Schedule]:
    if isinstance(program, Schedule):
        return {"": program}
    module, records = as_module(program), as_database(database)
    return {key: best_schedule(kernel, target, records) for key, kernel in module.items()}


def _task_schedules(
    model: Model,
    target: Target,
    database: Database,
    tuning_list: list[str] | None,
    result: TuningResult | None,
) -> dict[str, Schedule]:
    # A winner serves another target of its kind, unless that has its weights packed differently.
    tuned = result.tasks if result and result.target.is_gpu == target.is_gpu else []
    winners = {each.kernel: each for each in tuned if each.best_seconds or each.best_estimate}
    return {
        task.name: winners[task.kernel].schedule
        if task.kernel in winners
        else model.own_schedule(task, target) or best_schedule(task.kernel, target, database)
        for task in model.tasks(target, tuning_list)
    }


def _model_library(plan: Plan, name: str) -> Library:
    inputs = list(plan.inputs.values())

    def address(slot: Slot) -> Address:
        for position, given in enumerate(inputs):
            if slot.starts_with(given):
                return Address(position)
        return Address(slot.space, slot.offset + ALIGNMENT * (slot.space == "weights"))

    ends = [*plan.inputs.items(), *plan.outputs]
    entry = PublicFunction(
        name,
        tuple(Buffer(label, slot.shape, slot.dtype) for label, slot in ends),
        tuple(position >= len(inputs) for position in range(len(ends))),
        tuple(KernelCall(step.task, tuple(map(address, step.arguments))) for step in plan.steps),
        tuple(enumerate((address(slot) for _, slot in plan.outputs), len(inputs))),
        plan.arena_bytes,
    )
    digest = hashlib.sha256(plan.weights.data).hexdigest()[:32]
    signature = f"{WEIGHTS_FORMAT} {digest}\n".encode()
    return Library(name, plan.kernels, (entry,), signature, ALIGNMENT + plan.weights.size)


def _cpu_files(library: Library, target: Target) -> dict[str, bytes]:
    processor, threads, kernels = target.processor, target.threads, library.kernels.items()
    lowered = {key: lower(kernel, target) for key, kernel in kernels}
    plain = {key: lower(kernel, target, keep_loops=True) for key, kernel in kernels}
    label = f"{processor.triple}, {processor.name}"
    return {
        ".h": cpu_header(library, label, threads).encode(),
        ".o": jit.compile_object(
            llvm.emit_library(library, lowered, processor, threads), processor, for_linker=True
        ),
        ".c": c.emit_library(library, plain, threads).encode(),
    }


def _cuda_files(library: Library, target: Target) -> dict[str, bytes]:
    arch = architecture(target)
    programs = {key: lower_for_gpu(kernel, arch) for key, kernel in library.kernels.items()}
    # Some instructions need a variant of the architecture, such as sm_90a.
    arch = max((each.arch for each in programs.values()), key=len, default=arch)
    return {
        ".h": cuda.emit_header(library, programs, arch).encode(),
        ".cu": cuda.emit_library(library, programs, arch).encode(),
    }


def _steps(sch: Schedule) -> str:
    text = sch.original.script()
    is_plain = '"""' not in text and "\\" not in text and text.replace("\n", "").isprintable()
    quoted = f'"""\n{text}"""' if is_plain else repr(text)
    return f"sch = wb.Schedule(wb.parse({quoted}))\n{sch.trace.as_python()}"


def _script(name: str, target: Target, schedules: Mapping[str, Schedule]) -> str:
    result = "sch" if len(schedules) == 1 else "schedules"
    head = _SCRIPT_HEAD.format(name=name, kind=target.kind, result=result)
    if len(schedules) == 1:
        return "\n".join([head, *map(_steps, schedules.values())])
    parts = [f"{_steps(sch)}schedules[{key!r}] = sch\n" for key, sch in schedules.items()]
    return "\n".join([head, "schedules = {}\n", *parts])


def _write(directory: Path, name: str, files: Mapping[str, list[Any]]) -> list[Path]:
    """An earlier export is replaced only once all of the new one is on the disk."""
    directory = directory.expanduser()
    paths = [directory / f"{name}{ending}" for ending in files]
    drafts = [path.with_name(f".{path.name}.{os.getpid()}") for path in paths]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            for draft, pieces in zip(drafts, files.values(), strict=True):
                with draft.open("wb") as file:
                    file.writelines(pieces)
            for draft, path in zip(drafts, paths, strict=True):
                draft.replace(path)
        finally:
            for draft in drafts:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise ArgumentError(f"Cannot export to {directory}: {error.strerror}.") from None
    return paths
