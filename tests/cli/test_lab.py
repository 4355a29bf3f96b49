import hashlib
import json
import os

import nbformat
import pytest

import workbench as wb
from workbench.cli import lab, main


@pytest.fixture
def originals(tmp_path, monkeypatch):
    folder = tmp_path / "originals"
    folder.mkdir()
    for name in ("a", "b"):
        (folder / f"{name}.ipynb").write_text("first")
    monkeypatch.setattr(lab, "lessons_folder", lambda: folder)
    return folder


def test_copy_only_gives_the_real_lessons(tmp_path, capsys):
    assert main(["lab", str(tmp_path / "new" / "work"), "--copy-only"]) == 0
    tour = tmp_path / "new" / "work" / lab.TOUR
    assert tour.read_bytes() == (lab.lessons_folder() / lab.TOUR).read_bytes()
    assert str(tour.parent) in capsys.readouterr().out


def test_an_upgrade_renews_untouched_lessons_and_keeps_edited_ones(originals, tmp_path):
    work = tmp_path / "work"
    assert lab.copy_lessons(work) == ["a.ipynb", "b.ipynb"]
    assert lab.copy_lessons(work) == []
    (work / "a.ipynb").write_text("mine")
    for name in "abc":
        (originals / f"{name}.ipynb").write_text("second")
    assert lab.copy_lessons(work) == ["b.ipynb", "c.ipynb"]
    assert [(work / f"{name}.ipynb").read_text() for name in "ab"] == ["mine", "second"]
    (work / "a.ipynb").unlink()
    assert lab.copy_lessons(work) == ["a.ipynb"]


@pytest.mark.parametrize("has_old_ledger", [False, True])
@pytest.mark.parametrize("use", ["read", "run", "edited"])
def test_a_lesson_that_was_only_read_is_renewed(originals, tmp_path, capsys, use, has_old_ledger):
    solution = {"jupyter": {"source_hidden": True}, "tags": ["solution"]}
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    cells = [nbformat.v4.new_code_cell("x = 1\n'×'", metadata=x) for x in ({}, solution)]
    lesson = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(lesson, originals / "a.ipynb")
    lab.copy_lessons(tmp_path)
    if has_old_ledger:
        files = {"a.ipynb": hashlib.sha256((tmp_path / "a.ipynb").read_bytes()).hexdigest()}
        (tmp_path / ".lessons.json").write_text(json.dumps({"version": 1, "files": files}))

    lesson.metadata.language_info = {"name": "python", "version": "3.13.1"}
    del lesson.cells[1].metadata["jupyter"]
    lesson.cells.append(nbformat.v4.new_code_cell("# A note." if use == "edited" else ""))
    if use == "run":
        lesson.cells[0].outputs.append(nbformat.v4.new_output("stream", text="1"))
    nbformat.write(lesson, tmp_path / "a.ipynb")
    (originals / "a.ipynb").write_text("second")
    main(["lab", str(tmp_path), "--copy-only"])
    assert ((tmp_path / "a.ipynb").read_text() == "second") == (use == "read")
    assert ("newer versions of a.ipynb" in capsys.readouterr().out) == (use != "read")


FIRST = "a7937b64b8caa58f03721bb6bacf5c78cb235febe0e70b1b84cd99541461a08e"


@pytest.mark.parametrize(
    ("ledger", "expected"),
    [
        (f'{{"version": 1, "files": {{"a.ipynb": "{FIRST}"}}}}', "second"),
        (f'{{"version": 2, "files": {{"a.ipynb": "{FIRST}"}}}}', "first"),
        ("[]", "first"),
        ("not json", "first"),
    ],
)
def test_only_a_ledger_that_can_be_read_allows_replacing(originals, tmp_path, ledger, expected):
    (originals / "a.ipynb").write_text("second")
    (tmp_path / "a.ipynb").write_text("first")
    (tmp_path / ".lessons.json").write_text(ledger)
    lab.copy_lessons(tmp_path)
    assert (tmp_path / "a.ipynb").read_text() == expected


def test_a_folder_that_is_a_file_is_named(tmp_path):
    (tmp_path / "taken").write_text("")
    with pytest.raises(wb.Error, match="Cannot copy the lessons to .*taken"):
        lab.copy_lessons(tmp_path / "taken")


@pytest.mark.parametrize(("first", "last"), [([], []), (["course"], []), ([], ["course"])])
def test_lab_becomes_jupyterlab_on_the_tour(tmp_path, monkeypatch, first, last):
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execv", lambda _, command: started.extend(command))
    main(["lab", *first, "--no-browser", "--port", "9", *last, "--", "--ip=127.0.0.1"])
    place = tmp_path.resolve() / (first or last or [lab.DEFAULT_FOLDER])[0]
    assert (place / lab.TOUR).exists()
    assert started[1:] == [
        "-m",
        "jupyterlab",
        f"--ServerApp.root_dir={place}",
        "--LabApp.default_url=/lab/tree/01-tour.ipynb",
        "--ip=127.0.0.1",
        "--no-browser",
        "--port=9",
    ]


def test_a_read_only_course_opens_as_it_is(originals, tmp_path, monkeypatch, capsys):
    (course := tmp_path / "course").mkdir()
    (course / "a.ipynb").write_text("the lecturer's")
    started, environment = [], {"HOME": str(tmp_path / "home")}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "execv", lambda _, command: started.extend(command))
    monkeypatch.setattr(lab, "can_write", lambda _: False)
    main(["lab", str(course)])
    assert f"--ServerApp.root_dir={course}" in started and os.listdir(course) == ["a.ipynb"]
    assert "read-only" in capsys.readouterr().out
    assert all(os.path.isdir(environment[f"JUPYTER_{x}_DIR"]) for x in ("DATA", "RUNTIME"))
    assert environment["JUPYTER_PATH"].startswith(environment["HOME"])


def test_from_a_read_only_folder_the_lessons_go_home(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(originals)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(lab, "can_write", lambda folder: folder.is_absolute())
    assert main(["lab", "--copy-only"]) == 0
    assert (tmp_path / "home" / lab.DEFAULT_FOLDER / "a.ipynb").exists()
