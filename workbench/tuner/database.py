"""Tuning records, filed by the structure of their kernel and by their target."""

from __future__ import annotations

import io
import json
import logging
import math
import os
import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from workbench.analysis.attention import maxima_of
from workbench.analysis.verify import verify
from workbench.errors import ArgumentError, Error, ParseError
from workbench.folders import cache_folder
from workbench.frontend.text import parameters_of
from workbench.host import allowed_cpus
from workbench.ir.expr import Buffer
from workbench.ir.printer import structural_key
from workbench.ir.program import Kernel, as_kernel
from workbench.ir.sizes import sizes_in
from workbench.runtime import cache
from workbench.schedule.errors import ScheduleError
from workbench.schedule.schedule import Schedule
from workbench.schedule.trace import Trace
from workbench.space.catalog import RejectedError, postprocess
from workbench.space.common_steps import working_kernel
from workbench.space.default import default_schedule
from workbench.target import MAX_THREADS, Target, as_target, available_threads
from workbench.tuner.database_file import DatabaseError, DatabaseFile
from workbench.tuner.keys import FAMILY_SCHEME, family_key, target_key
from workbench.tuner.records import (
    AT_SIZES,
    PINNED,
    Record,
    Records,
    from_line,
    is_time,
    note_as_json,
    pack_trace,
    parsed,
    script_of,
)

#: How many of the best records are tried before the default schedule is used.
REPLAY_ATTEMPTS = 64

logger = logging.getLogger("workbench")

_COLUMNS = "target, seconds, failure, trace, sketch, decisions, fingerprint, beaten, uid"


class Workload(NamedTuple):
    """What a database holds for one kernel on one target."""

    name: str
    key: str
    target: str
    records: int
    best_seconds: float | None
    script: str


class Database:
    """Tuning records in a SQLite file, which several processes can use at once.

    The file is made by the first commit. With no path, it is the one in the user's cache folder.
    """

    #: Whether a file that cannot be used gives a warning and no records, in place of an error.
    is_optional = False

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise ArgumentError(f"A database is a path or a wb.Database, not {path!r}.")
        path = cache_folder() / "tuning.db" if path is None else path
        self.path = Path(os.path.expanduser(path)).absolute()
        self._file = DatabaseFile(self.path, self.is_optional)
        self._file.read("SELECT 1")

    def __repr__(self) -> str:
        return f"Database({str(self.path)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __enter__(self) -> Database:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """The number of records that have a time."""
        rows = self._file.read("SELECT count(seconds) FROM records")
        return int(rows[0][0]) if rows else 0

    def close(self) -> None:
        """Let go of the file. Any later use opens it again."""
        self._file.close()

    def commit(
        self, kernel: object, trace: Trace | Schedule, seconds: float, target: Target | str = "cpu"
    ) -> None:
        """Store that a trace of an unscheduled kernel ran in so many seconds."""
        target = as_target(target)
        trace = trace.trace if isinstance(trace, Schedule) else trace
        if not isinstance(trace, Trace):
            raise ArgumentError(f"trace must be a wb.Trace, such as sch.trace, not {trace!r}.")
        if not is_time(seconds):
            raise ArgumentError(f"seconds must be a positive number, not {seconds!r}.")
        if target.kind == "emulator":
            raise ArgumentError("The emulator gives estimates, which are never stored as times.")
        self.add_trial(as_kernel(kernel), target, pack_trace(trace), float(seconds))
        self._file.announce()

    def records(self, kernel: object, target: Target | str = "cpu") -> Sequence[Record]:
        """The records of a kernel, or of any that differs only in its names, fastest first."""
        return self._select(as_kernel(kernel), as_target(target), "AND seconds NOT NULL", "seconds")

    def best(self, kernel: object, target: Target | str = "cpu") -> Schedule | None:
        """The best stored schedule that replays and is valid, if there is one."""
        found = self.best_record(as_kernel(kernel), as_target(target))
        return found[1] if found else None

    def best_record(self, kernel: Kernel, target: Target) -> tuple[Record, Schedule] | None:
        problems = []
        found = None
        for record in self.leaders(kernel, target, REPLAY_ATTEMPTS):
            try:
                found = record, checked_schedule(record, kernel, target)
                break
            except Error as error:
                problems.append(first_line(error))
        if problems:
            logger.warning(
                "%s: skipped %d stored traces that do not replay. For example: %s",
                kernel.name,
                len(problems),
                problems[0],
            )
        return found

    def workloads(self) -> list[Workload]:
        """A summary, with one entry for each kernel and target."""
        rows = self._file.read(
            "SELECT name, workload, target, count(seconds), min(seconds), script FROM kernels "
            "JOIN records ON kernel = kernels.id GROUP BY workload, target ORDER BY name, target"
        )
        return [Workload(*row) for row in rows]

    def merge(self, other: Database | str | os.PathLike[str]) -> int:
        """Add the records of another database that this one lacks, and give their number."""
        source = as_database(other)
        if not source.path.exists():
            raise DatabaseError(f"There is no tuning database at {source.path}.")
        return self._add_all(list(source._everything()), source._notes())

    def export_jsonl(self, path: str | os.PathLike[str]) -> int:
        """Write each record as one line of JSON, and give their number."""
        path = Path(path)
        if path.exists() and self.path.exists() and path.samefile(self.path):
            raise DatabaseError(f"{path} is the database itself; export to another file.")
        records = [record.as_json() for record in self._everything()]
        notes = [note_as_json(*note) for note in self._notes()]
        lines = [json.dumps(each) + "\n" for each in (*records, *notes)]
        try:
            path.write_text("".join(lines), encoding="utf-8")
        except OSError as error:
            raise DatabaseError(f"Cannot write {path}: {error.strerror}.") from None
        return len(records)

    def import_jsonl(self, path: str | os.PathLike[str]) -> int:
        """Add the new records of an export, and give their number. One bad line adds none."""
        try:
            data = Path(path).read_bytes()
            # Windows' shells and editors save text as UTF-16, or with a byte order mark.
            lines = io.StringIO(data.decode(json.detect_encoding(data)), newline=None)
        except OSError as error:
            raise DatabaseError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeError:
            raise DatabaseError(f"{path} is not text in UTF-8. Nothing was imported.") from None
        entries = []
        for number, line in enumerate(lines, 1):
            line = line.lstrip("\ufeff")  # Where files were joined, each brought its mark.
            try:
                entries += [from_line(line)] if line.strip() else []
            except (ValueError, RecursionError, Error) as error:
                raise DatabaseError(
                    f"{path}, line {number}: {first_line(error)}. Nothing was imported."
                ) from None
        records = [each for each in entries if isinstance(each, Record)]
        return self._add_all(records, [each for each in entries if not isinstance(each, Record)])

    # What follows is the tuner's side.

    def remember(self, key: str, text: str) -> None:
        """Keep a note beside the records, such as how a model was divided into tasks."""
        with self._file.transaction() as connection:
            connection.execute("INSERT OR REPLACE INTO notes VALUES (NULL, ?, ?)", (key, text))

    def recalled(self, key: str) -> list[str]:
        """The notes under a key, newest first."""
        rows = self._file.read("SELECT text FROM notes WHERE key = ? ORDER BY id DESC", key)
        return [text for (text,) in rows]

    def _notes(self) -> list[tuple[str, str]]:
        return self._file.read("SELECT key, text FROM notes ORDER BY id")

    def prepare_to_write(self) -> None:
        self._file.prepare_to_write()

    def checkpoint(self) -> None:
        self._file.checkpoint()

    def add_trial(
        self,
        kernel: Kernel,
        target: Target,
        packed_trace: bytes,
        seconds: float,
        failure: str = "",
        sketch: str = "",
        decisions: Mapping[str, int | str] | None = None,
        fingerprint: str = "",
        uid: str = "",
    ) -> None:
        """Store one trial, which may have failed, unless its uid is there already."""
        packed = json.dumps(dict(decisions or {}), separators=(",", ":"), default=int)
        record = Record(
            script_of(kernel), target_key(target), seconds, failure, packed_trace,
            sketch, packed, fingerprint, False, uid or uuid.uuid4().hex,
        )  # fmt: skip
        with self._file.transaction() as connection:
            _insert(connection, _kernel_id(connection, record.script, kernel), record)

    def pin(self, kernel: Kernel, target: Target, trace: Trace, seconds: float) -> None:
        """Store the user's choice, which builds take over any faster record until `unpin`."""
        record = Record(
            script_of(kernel), target_key(target), seconds, "", pack_trace(trace),
            "", "{}", "", PINNED, uuid.uuid4().hex,
        )  # fmt: skip
        with self._file.transaction() as connection:
            _unpin(connection, kernel, target)
            _insert(connection, _kernel_id(connection, record.script, kernel), record)
        self.checkpoint()

    def unpin(self, kernel: Kernel, target: Target) -> None:
        if self._select(kernel, target, "AND beaten < 0", "seconds"):
            with self._file.transaction() as connection:
                _unpin(connection, kernel, target)
            self.checkpoint()

    def pinned(self, kernel: Kernel, target: Target) -> tuple[Record, Schedule] | None:
        for record in self._select(kernel, target, "AND beaten < 0", "seconds"):
            with suppress(Error):
                return record, checked_schedule(record, kernel, target)
        return None

    def trials(self, kernel: Kernel, target: Target) -> Sequence[Record]:
        """Every trial of a kernel: the most trusted first, and failed ones last."""
        return self._select(kernel, target, "", "seconds IS NULL, beaten, seconds")

    def leaders(self, kernel: Kernel, target: Target, limit: int) -> Sequence[Record]:
        query = "AND seconds NOT NULL", "beaten, seconds", limit
        found = self._select(kernel, target, *query)
        whole = min(allowed_cpus(), MAX_THREADS)
        if found or target.kind != "cpu" or not target.threads == available_threads() < whole:
            return found
        # Under a CPU quota, what was tuned here for all of the machine's CPUs still serves.
        return self._select(kernel, replace(target, threads=whole), *query)

    def relatives(self, kernel: Kernel, target: Target) -> list[Kernel]:
        """Other sizes of a kernel that have records for a target."""
        key = family_key(kernel)
        # Families that were filed under an older scheme are told by one member each.
        query = "SELECT family, script FROM kernels WHERE family NOT LIKE ? GROUP BY family"
        older = self._file.read(query, f"{FAMILY_SCHEME}%")
        names = [key, *(name for name, script in older if _family_of(script) == key)]
        rows = self._file.read(
            f"SELECT script FROM kernels WHERE family IN ({_marks(names)}) AND workload != ? AND "
            "EXISTS (SELECT 1 FROM records WHERE kernel = kernels.id AND target = ? AND seconds "
            "NOT NULL) GROUP BY workload ORDER BY id DESC LIMIT 64",
            *names,
            structural_key(kernel),
            target_key(target),
        )
        return [parsed(script) for (script,) in rows if _family_of(script)]

    def signatures(self, target: Target) -> set[tuple[Buffer, ...]]:
        """The parameters of each kernel that has a time for a target of this kind."""
        rows = self._file.read(
            "SELECT script FROM kernels WHERE EXISTS (SELECT 1 FROM records WHERE kernel = "
            "kernels.id AND target LIKE ? AND seconds NOT NULL)",
            f"{target.kind} %",
        )
        return {_parameters_of(script) for (script,) in rows}

    def add_variant(
        self,
        kernel: Kernel,
        target: Target,
        trace: Trace,
        seconds: float,
        sizes: Mapping[str, int],
        source: str,
    ) -> None:
        """Store the schedule of an open kernel for calls near some sizes, in place of the last.

        `source` is the fingerprint of the same schedule with those sizes fixed.
        """
        point = {size.name: sizes[size.name] for size in sizes_in(kernel)}
        stored = (x for x in self.trials(kernel, target) if x.sketch == AT_SIZES)
        old = [x.uid for x in stored if [*x.decisions.values()] == [*point.values()]]
        uid = uuid.uuid4().hex
        self.add_trial(kernel, target, pack_trace(trace), seconds, "", AT_SIZES, point, source, uid)
        self.settle(uid, {}, old)

    def latest_kernels(self, besides: Kernel, target: Target, limit: int) -> list[Kernel]:
        """The other kernels that have times for a target, the newest first."""
        rows = self._file.read(
            "SELECT script FROM kernels WHERE workload != ? AND EXISTS (SELECT 1 FROM records "
            "WHERE kernel = kernels.id AND target = ? AND seconds NOT NULL) GROUP BY workload "
            "ORDER BY id DESC LIMIT ?",
            structural_key(besides),
            target_key(target),
            limit,
        )
        return [parsed(script) for (script,) in rows if _family_of(script)]

    def settle(self, winner: str, times: Mapping[str, float], losers: Iterable[str]) -> None:
        """Keep the outcome of a final comparison, so that no lucky timing outranks its winner."""
        with self._file.transaction() as connection:
            connection.executemany(
                "UPDATE records SET seconds = ?, failure = '' WHERE uid = ?",
                [(seconds, uid) for uid, seconds in times.items()],
            )
            connection.executemany(
                "UPDATE records SET beaten = ? WHERE uid = ? AND beaten >= 0",
                [*((1, uid) for uid in losers), (0, winner)],
            )

    def _select(
        self, kernel: Kernel, target: Target, condition: str, order: str, limit: int = -1
    ) -> Sequence[Record]:
        if not target.online_softmax and maxima_of(kernel):
            every = self._select(kernel, replace(target, online_softmax=True), condition, order)
            plain = (x for x in every if all(step.name != "online_softmax" for step in x.trace))
            return list(islice(plain, None if limit < 0 else limit))
        query = "SELECT id, script FROM kernels WHERE workload = ?"
        scripts = dict(self._file.read(query, structural_key(kernel)))
        # The index alone answers this, however many records there are.
        ids = self._file.read(
            f"SELECT id FROM records WHERE kernel IN ({_marks(scripts)}) AND target = ? "
            f"{condition} ORDER BY {order} LIMIT ?",
            *scripts,
            target_key(target),
            limit,
        )

        def fetch(wanted: Sequence[int]) -> list[Record]:
            query = f"SELECT id, kernel, {_COLUMNS} FROM records WHERE id IN ({_marks(wanted)})"
            rows = {row[0]: row[1:] for row in self._file.read(query, *wanted)}
            return [_record(rows[each], scripts) for each in wanted if each in rows]

        return Records([each for (each,) in ids], fetch)

    def _everything(self) -> Iterator[Record]:
        rows = self._file.read(f"SELECT kernel, {_COLUMNS} FROM records ORDER BY id")
        scripts = dict(self._file.read("SELECT id, script FROM kernels"))
        return (_record(row, scripts) for row in rows)

    def _add_all(self, records: list[Record], notes: list[tuple[str, str]]) -> int:
        kernels = {script: parsed(script) for script in {record.script for record in records}}
        with self._file.transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO notes VALUES (NULL, ?, ?)", notes)
            ids = {text: _kernel_id(connection, text, kernel) for text, kernel in kernels.items()}
            added = sum(_insert(connection, ids[record.script], record) for record in records)
        self._file.announce()
        return added


@lru_cache(maxsize=4096)
def _family_of(script: str) -> str | None:
    try:
        return family_key(parsed(script))
    except ParseError:
        return None  # Stored by a release with a wider language.


@lru_cache(maxsize=4096)
def _parameters_of(script: str) -> tuple[Buffer, ...]:
    try:
        return parameters_of(script)
    except ParseError:
        return ()


def _marks(values: Sized) -> str:
    return ", ".join("?" * len(values))


def _record(row: Sequence[Any], scripts: Mapping[int, str]) -> Record:
    return Record(scripts[row[0]], row[1], row[2] or math.inf, *row[3:])


def _kernel_id(connection: sqlite3.Connection, script: str, kernel: Kernel) -> int:
    if row := connection.execute("SELECT id FROM kernels WHERE script = ?", (script,)).fetchone():
        return int(row[0])
    name = kernel.name.encode(errors="replace").decode()
    values = (structural_key(kernel), family_key(kernel), name, script)
    return (
        connection.execute("INSERT INTO kernels VALUES (NULL, ?, ?, ?, ?)", values).lastrowid or 0
    )


def _insert(connection: sqlite3.Connection, kernel_id: int, record: Record) -> int:
    seconds = None if record.failure else record.seconds
    return connection.execute(
        f"INSERT OR IGNORE INTO records (kernel, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (kernel_id, record.target, seconds, *record[3:]),
    ).rowcount


def _unpin(connection: sqlite3.Connection, kernel: Kernel, target: Target) -> None:
    connection.execute(
        "DELETE FROM records WHERE beaten < 0 AND target = ? AND kernel IN "
        "(SELECT id FROM kernels WHERE workload = ?)",
        (target_key(target), structural_key(kernel)),
    )


def first_line(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return text if isinstance(error, Error | ValueError) else f"{type(error).__name__}: {text}"


def checked_schedule(record: Record, kernel: Kernel, target: Target) -> Schedule:
    """A record replayed, if that gives a kernel that is valid on the target."""
    try:
        sch = record.schedule(kernel)
    except (IndexError, KeyError, TypeError) as error:
        raise ScheduleError(first_line(error), action="replay the trace") from error
    if target.is_gpu:
        postprocess(sch.copy(), target)
    elif violation := verify(working_kernel(sch)):
        raise RejectedError("verify", violation.reason)
    return sch


class _UsualDatabase(Database):
    """The one that is used when none is named. No program fails for its sake."""

    is_optional = True


def as_database(database: Database | str | os.PathLike[str] | None) -> Database:
    if database is None:
        return _UsualDatabase()
    return database if isinstance(database, Database) else Database(database)


def best_kernel(
    kernel: Kernel,
    target: Target,
    database: Database | None = None,
    typical: Mapping[str, int] | None = None,
) -> Kernel:
    """What `best_schedule` makes of a kernel, through the disk cache."""
    database = as_database(database)
    leaders = database.leaders(kernel, target, REPLAY_ATTEMPTS)
    if not leaders:
        purpose = f"default {typical or ''}"
        return cache.scheduled(
            purpose, kernel, target, lambda: default_schedule(kernel, target, typical)
        )
    first = leaders[0]
    purpose = repr((first.script, first.packed_trace))
    try:
        return cache.scheduled(
            purpose, kernel, target, lambda: checked_schedule(first, kernel, target)
        )
    except Error:
        return as_kernel(best_schedule(kernel, target, database))


def best_schedule(
    kernel: Kernel,
    target: Target | str = "cpu",
    database: Database | str | os.PathLike[str] | None = None,
) -> Schedule:
    """The best stored schedule that replays, else the default one. It never creates the file."""
    return as_database(database).best(kernel, target) or default_schedule(kernel, target)
