"""`workbench lab`: copy the lessons to a working folder, and open JupyterLab on the tour."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from workbench.errors import ArgumentError, Error
from workbench.folders import can_write, home_folder

DEFAULT_FOLDER = "workbench-lessons"
TOUR = "01-tour.ipynb"
#: Holds a digest of each lesson as it was copied, which tells an old lesson from an edited one.
_LEDGER = ".lessons.json"
_LEDGER_VERSION = 1
#: What Jupyter may rewrite when it saves a notebook, as the digests have it.
_SOLUTION = {"jupyter": {"source_hidden": True}, "tags": ["solution"]}
_KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}
_METADATA = (
    {
        "kernelspec": _KERNEL | {"display_name": "Python 3 (ipykernel)"},
        "language_info": {"name": "python"},
    },
    {"kernelspec": _KERNEL},
)


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "lab",
        help="open JupyterLab on the lessons",
        description="Copy the lessons to a folder and open JupyterLab on the tour. "
        "A lesson that you have changed or run is never overwritten.",
        epilog="Options for JupyterLab go after the folder and --, as in: "
        "workbench lab course -- --ip=127.0.0.1",
    )
    parser.add_argument(
        "folder", nargs="?", default=DEFAULT_FOLDER, help="where to work (default: %(default)s)"
    )
    parser.add_argument("passed_on", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--port", type=int, help="the port to listen on")
    parser.add_argument("--allow-root", action="store_true", help="run as root, as in a container")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    folder, options = arguments.folder, list(arguments.passed_on)
    if folder.startswith("--"):
        folder, options = DEFAULT_FOLDER, [folder, *options]
    options += ["--no-browser"] * arguments.no_browser + ["--allow-root"] * arguments.allow_root
    options += [] if arguments.port is None else [f"--port={arguments.port}"]
    folder = _usable_default() if folder == DEFAULT_FOLDER else folder
    if not arguments.copy_only:
        launch(folder, options)
    _copy_and_report(Path(folder))
    return 0


def _usable_default() -> str:
    """The default folder: here, or else at home, or else where anyone may write."""
    for folder in (DEFAULT_FOLDER, str(home_folder() / DEFAULT_FOLDER)):
        if os.path.exists(folder) or can_write(Path(folder)):
            return folder
    print("This folder and your home are read-only. Download from JupyterLab what you want kept.")
    return tempfile.mkdtemp(prefix=f"{DEFAULT_FOLDER}-")


def _make_room_for_jupyter() -> None:
    """Jupyter cannot start, or open a notebook, unless it can write its own folders."""
    from jupyter_core.paths import jupyter_config_dir, jupyter_data_dir, jupyter_runtime_dir

    os.environ.setdefault("HOME", str(home_folder()))
    data, lab = jupyter_data_dir(), Path(jupyter_config_dir(), "lab")
    for variable, usual in {
        "JUPYTER_DATA_DIR": Path(data),
        "JUPYTER_RUNTIME_DIR": Path(jupyter_runtime_dir()),
        "JUPYTERLAB_SETTINGS_DIR": lab / "user-settings",
        "JUPYTERLAB_WORKSPACES_DIR": lab / "workspaces",
    }.items():
        if not can_write(Path(os.environ.get(variable, usual))):
            os.environ[variable] = tempfile.mkdtemp(prefix="jupyter-")
    if jupyter_data_dir() != data:  # The kernels and extensions that are there must still be found.
        folders = filter(None, [os.environ.get("JUPYTER_PATH"), data])
        os.environ["JUPYTER_PATH"] = os.pathsep.join(folders)


def launch(folder: str, options: Sequence[str] = ()) -> NoReturn:
    """Become JupyterLab, so that Ctrl-C and other signals reach it directly."""
    place = Path(folder).expanduser().resolve()
    _copy_and_report(place)
    _make_room_for_jupyter()
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        f"--ServerApp.root_dir={place}",
        f"--LabApp.default_url=/lab/tree/{TOUR}",
        *options,
    ]
    sys.stdout.flush()
    os.chdir(place)
    os.execv(sys.executable, command)


def lessons_folder() -> Path:
    """Where the originals are: in the installed package, or else in the checkout."""
    package = Path(__file__).parents[1]
    for folder in (package / "lessons", package.parent / "notebooks"):
        if folder.is_dir():
            return folder
    raise Error("This installation has no lessons. Install the package again.")


def copy_lessons(folder: str | Path) -> list[str]:
    """Bring the lessons in `folder` up to date, and give the names of those written.

    A file is replaced only if it holds the cells that an earlier call wrote, and no output.
    """
    folder = Path(folder).expanduser()
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        ledger = _read_ledger(folder)
        for original in sorted(lessons_folder().glob("*.ipynb")):
            copy, content = folder / original.name, original.read_bytes()
            if os.path.lexists(copy):
                present = _digests(copy.read_bytes()) if copy.is_file() else []
                if ledger.get(copy.name) not in present or _digests(content)[0] in present:
                    continue
            copy.write_bytes(content)
            ledger[copy.name] = _digests(content)[0]
            written.append(copy.name)
        if written:
            (folder / _LEDGER).write_text(json.dumps({"version": _LEDGER_VERSION, "files": ledger}))
    except OSError as error:
        raise ArgumentError(
            f"Cannot copy the lessons to {folder}: {error.strerror}. "
            "Name a folder that you can write: workbench lab FOLDER"
        ) from None
    return written


def _copy_and_report(folder: Path) -> None:
    if os.path.isdir(folder) and not can_write(folder) and any(folder.glob("*.ipynb")):
        print(
            f"The lessons in {folder} are read-only: they run, but cannot be saved. "
            "To keep your work, copy that folder and name the copy: workbench lab COPY"
        )
        return
    count = len(copy_lessons(folder))
    print(f"The lessons are in {folder} ({count} copied; your changes are kept).")
    ledger = _read_ledger(folder.expanduser())
    if outdated := [
        original.name
        for original in sorted(lessons_folder().glob("*.ipynb"))
        if ledger.get(original.name) not in (None, *_digests(original.read_bytes()))
    ]:
        print(f"There are newer versions of {', '.join(outdated)}. To get one, rename yours.")


def _digests(content: bytes) -> list[str]:
    """What a ledger may have for a lesson. The first stays when Jupyter saves one that was read.

    Ledgers have also held the digest of the published bytes, so the others are of those forms.
    """
    forms = []
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        cells = [
            cell | {"metadata": _SOLUTION if "solution" in cell["metadata"].get("tags", ()) else {}}
            for cell in json.loads(content)["cells"]
            if cell["source"] or cell.get("outputs")
        ]
        for metadata in _METADATA:
            notebook = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
            text = json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False)
            forms.append(f"{text}\n".encode())
    return [hashlib.sha256(each).hexdigest() for each in (*forms, content)]


def _read_ledger(folder: Path) -> dict[str, str]:
    """With no ledger that can be read, every lesson that is there counts as edited."""
    try:
        stored = json.loads((folder / _LEDGER).read_text())
        return dict(stored["files"]) if stored["version"] == _LEDGER_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
