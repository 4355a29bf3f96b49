"""The scheduled kernel of a task, kept as text between processes.

Choosing and applying the schedules of a network takes seconds; reading them back does not.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from workbench.errors import Error
from workbench.folders import cache_folder
from workbench.frontend.text import parse
from workbench.ir.program import Kernel, as_kernel
from workbench.space.default import default_schedule
from workbench.target import Target
from workbench.tuner.database import Database

#: Past this many files, the half that was written first goes.
MOST_FILES = 4096


def _digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()


@cache
def _package_stamp() -> str:
    """Changes with any source file, since each may bear on a schedule or on its text."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _digest(*((path.name, (s := path.stat()).st_size, s.st_mtime_ns) for path in files))


def _read(path: Path) -> Kernel | None:
    with suppress(OSError, UnicodeError, Error):
        checksum, _, script = path.read_text("utf-8").partition("\n")
        if checksum == _digest(path.name, script):
            return as_kernel(parse(script))
    return None


def _write(path: Path, script: str) -> None:
    with suppress(OSError):  # A cache that cannot be written only makes the next start slower.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("wb", dir=path.parent, delete=False) as file:
            file.write(f"{_digest(path.name, script)}\n{script}".encode())
        os.replace(file.name, path)
        if len(os.listdir(path.parent)) > MOST_FILES:
            by_age = sorted(path.parent.iterdir(), key=lambda each: each.stat().st_mtime)
            for old in by_age[: MOST_FILES // 2]:
                old.unlink()


def scheduled_kernel(kernel: Kernel, target: Target, database: Database) -> Kernel:
    """The kernel under its best stored schedule, else under the default one."""
    if target.kind != "cpu":
        return as_kernel(database.best(kernel, target) or default_schedule(kernel, target))
    leader = next((record.uid for record in database.leaders(kernel, target, 1)), None)
    processor = target.processor
    machine = processor.name, sorted(processor.features), processor.caches, target.threads
    path = cache_folder() / "schedules" / _digest(_package_stamp(), kernel, machine, leader)
    if (kept := _read(path)) is not None:
        return kept
    record, sch = database.best_record(kernel, target) or (None, default_schedule(kernel, target))
    # If the leading record did not replay, the choice rests on records that the key leaves out.
    if leader == (record and record.uid):
        _write(path, as_kernel(sch).script())
    return as_kernel(sch)
