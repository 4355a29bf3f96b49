import csv
import json

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from workbench.cli import main
from workbench.cli.lab import lessons_folder
from workbench.ui.course.lessons import exercises_of

LESSON = """
import os
import workbench as wb
from workbench import f32, grid
from workbench.ui.course import Exercise, require

@wb.kernel
def scale(X: f32[64, 64], Y: f32[64, 64]):
    for i, j in grid(64, 64):
        Y[i, j] = X[i, j] * 2.0

@wb.kernel
def total(X: f32[64], S: f32[1]):
    for k in range(64):
        S[0] += X[k]

given = wb.Schedule(scale)
given.bind("i", "threadIdx.x")
first = Exercise(scale, 2, "emulator", than=given, requires=require.coalesced())
second = Exercise(total, None, requires=require.that("It ends", lambda k: ends(k)))

def ends(kernel):
    if kernel.body[0].kind == "unrolled":
        os._exit(3)
    return True

raise_if_shown()
"""
SOLVED = 'sch.bind("i", "blockIdx.x")\nsch.bind("j", "threadIdx.x")\n'


@pytest.fixture
def lesson(tmp_path):
    cells = [
        new_code_cell("raise SystemExit  # No exercise needs this."),
        new_code_cell(LESSON, metadata={"tags": ["setup"]}),
        new_code_cell("answer = 'secret'", metadata={"tags": ["solution"]}),
        new_code_cell("print(answer)", outputs=[new_output("stream", text="secret")]),
    ]
    notebook = new_notebook(cells=cells, metadata={"widgets": {"state": "secret"}})
    nbformat.write(notebook, tmp_path / "lesson.ipynb")
    return str(tmp_path / "lesson.ipynb")


def handed_in(tmp_path, files):
    (folder := tmp_path / "in").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return str(folder)


def test_a_handout_has_no_trace_of_a_solution_and_overwrites_nothing(lesson, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["course", "handout", lesson, "-o", str(out)]) == 0
    assert "1 solution removed" in capsys.readouterr().out
    assert "secret" not in (out / "lesson.ipynb").read_text()
    nbformat.validate(copy := nbformat.read(out / "lesson.ipynb", 4))
    assert len(copy.cells) == 3
    (out / "lesson.ipynb").write_text("mine")
    assert main(["course", "handout", lesson, "-o", str(out)]) == 1
    assert main(["course", "handout", lesson, "-o", str(tmp_path), "--force"]) == 1
    assert (out / "lesson.ipynb").read_text() == "mine"
    assert "secret" in (tmp_path / "lesson.ipynb").read_text()


def test_every_lesson_has_a_handout_from_which_its_exercises_load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["course", "handout"]) == 0
    for original in lessons_folder().glob("*.ipynb"):
        copy = tmp_path / "handout" / original.name
        assert "# Solution" not in copy.read_text()
        assert len(exercises_of(copy)) == original.read_text().count("# Solution")


def test_each_submission_gets_its_row(lesson, tmp_path, capsys):
    start = "sch = wb.Schedule(scale)\n"
    cell = new_code_cell(f"{start}{SOLVED}first.check(sch)")
    files = {
        "=ann.py": start + SOLVED,
        "bo_first.txt": 'sch.bind("i", "blockIdx.x")\nsch.parallel("k")',
        "cy.ipynb": nbformat.writes(new_notebook(cells=[cell])),
        "di.py": SOLVED,
        "ed.py": f'{start}sch.split("j", [8, 8])\nsch.bind("i", "threadIdx.x")\n'
        'sch = wb.Schedule(total)\nsch.split("k", [8, 8])',
        "flo.py": f"{start}import os\nos.getcwd()",
    }
    assert main(["course", "grade", lesson, handed_in(tmp_path, files), "--csv"]) == 0
    rows = list(csv.reader(capsys.readouterr().out.splitlines()))[1:]
    assert [row[:3] for row in rows] == [
        ["'=ann.py", "first", "Solved"],
        ["bo_first.txt", "first", "Refused"],
        ["cy.ipynb", "first", "Solved"],
        ["cy.ipynb", "second", "Missing"],
        ["di.py", "", "Unreadable"],
        ["ed.py", "first", "Not yet"],
        ["ed.py", "second", "Solved"],
        ["flo.py", "first", "Unreadable"],
    ]
    assert float(rows[0][3]) >= 2 and "no loop called 'k'" in rows[1][4]
    assert "--exercise first or second" in rows[4][4] and "coalesced" in rows[5][4]
    assert rows[7][4].startswith("line 3")


def test_an_answer_that_ends_the_worker_costs_only_its_own_row(lesson, tmp_path, capsys):
    folder = handed_in(tmp_path, {"a.py": 'sch.unroll("k")', "b.py": 'sch.split("k", [8, 8])'})
    main(["course", "grade", lesson, folder, "--exercise", "total", "--json"])
    grades = json.loads(capsys.readouterr().out)["grades"]
    assert [each["verdict"] for each in grades] == ["Failed", "Solved"]


def test_a_file_of_kernels_is_parsed_and_not_run(tmp_path):
    text = LESSON[: LESSON.index("given =")].replace("from workbench.ui", "from missing")
    (tmp_path / "kernels.py").write_text(text)
    assert list(exercises_of(tmp_path / "kernels.py")) == ["scale", "total"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["handout", "99"], "99 is no file, and no lesson"),
        (["handout", __file__], "is no notebook"),
        (["grade", "5", "nowhere"], "no folder nowhere"),
        (["grade", "05-fusion", "."], "no submissions"),
    ],
)
def test_bad_input_is_named(arguments, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["course", *arguments]) == 1
    assert words in capsys.readouterr().err
