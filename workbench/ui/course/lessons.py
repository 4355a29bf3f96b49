"""A lesson as a file: its cells, its copy without solutions, and the exercises that it sets."""

from __future__ import annotations

import ast
import json
import linecache
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.errors import ArgumentError, Error
from workbench.frontend.source import Source
from workbench.frontend.text import parse
from workbench.ui.course.exercise import Exercise

#: The tags of a cell that gives an answer away, and of one that exercises are made from.
SOLUTION, SETUP = "solution", "setup"

Notebook = dict[str, Any]


def is_notebook(data: object) -> bool:
    cells = data.get("cells") if isinstance(data, dict) else None
    return isinstance(cells, list) and all(isinstance(cell, dict) for cell in cells)


def source_of(cell: dict[str, Any]) -> str:
    return "".join(cell.get("source", ""))


def has_tag(cell: dict[str, Any], tag: str) -> bool:
    return tag in (str(each).lower() for each in cell.get("metadata", {}).get("tags", ()))


def code_cells(notebook: Notebook) -> list[dict[str, Any]]:
    """The cells of code that are no solution."""
    cells = notebook["cells"]
    return [x for x in cells if x.get("cell_type") == "code" and not has_tag(x, SOLUTION)]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None


def read_notebook(path: Path) -> Notebook:
    content = _read(path)
    try:
        notebook: Notebook = json.loads(content)
    except ValueError as error:
        raise ArgumentError(f"{path} is no notebook: {error}.") from None
    if not is_notebook(notebook):
        raise ArgumentError(f"{path} is no notebook: it has no list of cells.")
    return notebook


def without_solutions(notebook: Notebook) -> Notebook:
    """Outputs and the state of widgets go too, since they can show a solution that was run."""
    blank: dict[str, Any] = {"outputs": [], "execution_count": None}
    cells = [
        cell | blank if cell.get("cell_type") == "code" else cell
        for cell in notebook["cells"]
        if not has_tag(cell, SOLUTION)
    ]
    metadata = {key: x for key, x in notebook.get("metadata", {}).items() if key != "widgets"}
    return notebook | {"cells": cells, "metadata": metadata}


def _sets_exercise(source: str) -> bool:
    calls = (x.func for body in Source(source).body for x in ast.walk(body) if type(x) is ast.Call)
    return any(getattr(x, "id", getattr(x, "attr", "")) == "Exercise" for x in calls)


def _setup(notebook: Notebook) -> Iterator[tuple[int, str]]:
    """The cells that the exercises need, with their numbers. With no tags, that may be any."""
    cells = code_cells(notebook)
    setting = [x for x in cells if "Exercise(" in source_of(x)]
    is_tagged = any(has_tag(cell, SETUP) for cell in cells)
    for number, cell in enumerate(cells, 1):
        if setting and (not is_tagged or has_tag(cell, SETUP) or cell is setting[0]):
            yield number, source_of(cell)
            setting = setting[cell is setting[0] :]


def _run(source: str, filename: str, variables: dict[str, Any]) -> None:
    """Run a cell of the lecturer's, without its magics, or the value that it would show."""
    text = Source(source, filename)
    body = text.body[:-1] if text.body and isinstance(text.body[-1], ast.Expr) else text.body
    # A kernel is read from its function's source.
    linecache.cache[filename] = (len(source), None, [f"{x}\n" for x in text.lines], filename)
    try:
        exec(compile(ast.Module(body, []), filename, "exec"), variables)
    except Exception as error:
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        raise ArgumentError(f"{filename} fails: {kind}{error}") from error


def exercises_of(path: Path) -> dict[str, Exercise]:
    """The exercises of a notebook or a Python file, by variable. This runs the code that sets them.

    A Python file that sets none is only parsed, and each kernel is to beat its plain loops.
    """
    if path.suffix.lower() == ".ipynb":
        parts = [(f"{path}, code cell {n}", text) for n, text in _setup(read_notebook(path))]
    else:
        content = _read(path)
        text = "\n".join(Source(content, str(path)).lines)
        if not _sets_exercise(text):
            return {k: Exercise(x) for k, x in parse(content, {}, str(path)).items()}
        parts = [(str(path), text)]
    variables: dict[str, Any] = {"__name__": "lesson", "display": lambda *_, **__: None}
    found: dict[str, Exercise] = {}
    for filename, text in parts:
        _run(text, filename, variables)
        for name, value in variables.items():
            if isinstance(value, Exercise) and all(value is not x for x in found.values()):
                # A lesson may give each of its exercises the same variable in turn.
                found[f"{name}_{len(found) + 1}" if name in found else name] = value
    if not found:
        raise ArgumentError(f"{path} sets no exercise, as in: first = Exercise(kernel, 2).")
    return found
