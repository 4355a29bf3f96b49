"""The schedules in a file that a student hands in. Nothing in it is ever executed."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import ArgumentError, Error, ParseError
from workbench.frontend.source import Source
from workbench.schedule.trace import Trace
from workbench.ui.course.lessons import Notebook, code_cells, is_notebook, source_of
from workbench.ui.course.verdict import ANSWER, ANSWER_VERSION

MAX_BYTES = 100 << 20
#: Calls that come along when a cell is copied, and take no step.
_IDLE = {
    *("print", "display", "check", "explore", "compare", "time_of", "show", "script"),
    *("as_python", "as_json", "Exercise", "build", "measure", "sizes"),
}
_STARTS = {"Schedule", "restore"}
_PLAIN_QUOTES = str.maketrans("“”‘’", "\"\"''")
_FENCE = re.compile(r" *```")
_LITTER = {"__macosx", "__pycache__", "desktop.ini", "thumbs.db"}


class Answer(NamedTuple):
    """Some steps, or why they cannot be read; and the names that tell which exercise is meant."""

    steps: Trace | Error
    names: frozenset[str] = frozenset()


def files_in(folder: Path) -> list[Path]:
    """The files at any depth, without what systems and editors leave there."""
    if folder.is_file():
        return [folder]
    if not folder.is_dir():
        raise ArgumentError(f"There is no folder {folder}.")
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(
            part.startswith((".", "~$")) or part.endswith("~") or part.lower() in _LITTER
            for part in path.relative_to(folder).parts
        )
    )


def answers_in(path: Path) -> list[Answer]:
    """The answers in a notebook, a trace in JSON, or steps in Python. Later ones count first."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ArgumentError(f"It is larger than {MAX_BYTES >> 20} MiB.")
        content = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read it: {error.strerror}.") from None
    text = content.decode(json.detect_encoding(content), errors="replace")
    if "\0" in text or text.startswith(("%PDF", "{\\rtf")):
        raise ArgumentError("It is not plain text. Hand in a notebook, or the steps as .py.")
    with suppress(ValueError, RecursionError):
        if is_notebook(data := json.loads(text)):
            return _in_notebook(data)
    return _in_text(text)


def _in_notebook(notebook: Notebook) -> list[Answer]:
    """What each check was given. Of a cell that has no output, the steps that it spells out."""
    written, checked = [], []
    for cell in sorted(code_cells(notebook), key=lambda x: x.get("execution_count") or 0):
        source = source_of(cell)
        names = frozenset(re.findall(r"^[^#\n]*?\b(\w+)\.check\(", source, re.MULTILINE))
        bundles = (output.get("data", {}) for output in cell.get("outputs", ()))
        if saved := [each[ANSWER] for each in bundles if ANSWER in each]:
            checked += [_saved(each, names if len(names) == 1 else frozenset()) for each in saved]
        elif names:
            try:
                found = _in_text(source)[-1]
            except Error as error:
                found = Answer(error)
            if isinstance(found.steps, Error) or not found.steps:
                reason = "Its check has no saved output. Run that cell, and save the notebook."
                found = Answer(ArgumentError(reason))
            written.append(found._replace(names=found.names | names))
    return written + checked


def _saved(answer: Any, names: frozenset[str]) -> Answer:
    match answer:
        case {"version": int(version)} if version > ANSWER_VERSION:
            return Answer(ArgumentError("It was saved by a newer release. Upgrade."), names)
        case {"exercise": str(kernel), "steps": str(steps)}:
            return Answer(_read(steps), names | {kernel})
        case {"exercise": str(kernel)}:
            reason = "The answer was no schedule of the exercise's kernel, so it has no steps."
            return Answer(ArgumentError(reason), names | {kernel})
    return Answer(ArgumentError("Its saved answer is damaged."), names)


def _read(text: str) -> Trace | Error:
    try:
        return Trace.from_python(text)
    except Error as error:
        return error


def _code_of(text: str) -> str:
    """Of Markdown, the fenced lines. The others become blank, so that line numbers stay."""
    lines, is_inside = text.translate(_PLAIN_QUOTES).rstrip("\x1a").splitlines(), False
    if any(map(_FENCE.match, lines)):
        for number, line in enumerate(lines):
            is_inside ^= (is_fence := bool(_FENCE.match(line)))
            lines[number] = line if is_inside and not is_fence else ""
    return "\n".join(lines)


def _called(node: ast.AST) -> set[str]:
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {getattr(each, "attr", getattr(each, "id", "")) for each in calls}


def _is_idle(node: ast.stmt) -> bool:
    if isinstance(node, ast.FunctionDef):
        return bool(node.decorator_list) or any(each.annotation for each in node.args.args[1:])
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
        return "Exercise" in _called(node) or _called(node) <= _IDLE
    is_explorers = isinstance(node, ast.Assign) and getattr(node.value, "attr", "") == "schedule"
    return (is_explorers or isinstance(node, ast.Expr)) and _called(node) <= _IDLE


def _schedules(body: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """The statements of each schedule: a new one begins where one is made."""
    part: list[ast.stmt] = []
    has_begun = False
    for node in body:
        is_start = isinstance(node, ast.Assign | ast.Expr) and "Schedule" in _called(node)
        if is_start and has_begun:
            yield part
            part = []
        has_begun |= is_start
        part.append(node)
    yield part


def _in_text(text: str) -> list[Answer]:
    code = _code_of(text)
    if code.lstrip().startswith("{"):
        # What `print(trace.as_json())` shows is Python's notation, not JSON.
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            code = json.dumps(ast.literal_eval(code.strip()))
        return [Answer(Trace.from_json(code))]
    source = Source(code)
    if not source.body:
        raise ParseError("it holds no steps")
    last = source.body[-1]
    if isinstance(last, ast.FunctionDef) and _is_idle(last):
        # A schedule prints as its loops, and then its steps as comments.
        steps = [x[2:] if x.startswith("# ") and "sch." in x else "" for x in source.lines]
        if not any(steps):
            raise ParseError("it holds a kernel, but no steps", last.lineno)
        return [Answer(_read("\n".join(steps)), frozenset([last.name]))]
    return [_answer(part, source) for part in _schedules(source.body)]


def _answer(part: list[ast.stmt], source: Source) -> Answer:
    names: set[str] = set()
    lines = [""] * (len(source.lines) + 1)
    for node in part:
        called = _called(node)
        if _is_idle(node) or ("Schedule" in called and called <= {*_STARTS, "parse"}):
            if "Exercise" not in called and called & {*_STARTS, "check"}:
                names |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        else:
            # Each statement stays on its line, so that an error names the right one.
            lines[node.lineno - 1] += "; " * bool(lines[node.lineno - 1]) + ast.unparse(node)
    return Answer(_read("\n".join(lines)), frozenset(names))
