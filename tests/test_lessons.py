"""Every lesson runs, with each cell run twice, and its exercises give the right verdicts.

Nothing is timed: each answer on a CPU is taken to be fast, so that only its results and its
structure can fail it. `benchmarks/lessons.py` runs the lessons with real times and budgets.

`wrong_answers/LESSON.toml` lists typical mistakes under the name of each exercise's variable:
`steps` on a new schedule `mine`, and words that the verdict `says`.
"""

import json
import re
import tomllib
from pathlib import Path

import nbclient
import nbconvert
import nbformat
import pytest
from jupyter_client.manager import KernelManager
from nbformat.v4 import new_code_cell

FOLDER = Path(__file__).parents[1] / "notebooks"
LESSONS = sorted(FOLDER.glob("*.ipynb"))
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)

WITHOUT_TIMING = """
import functools
import itertools

import workbench as wb
from workbench.coach.runner import Runner, Score
from workbench.measure.stopwatch import Measurement, Stopwatch
from workbench.tuner import custom, search
from workbench.tuner.estimate import estimate
from workbench.ui.course import exercise, timing

def one_call(watch, budget, rival=None, operations=0):
    return watch.first_call() if operations < 1e9 else Measurement((1.0,))

def always_fast(rival, answer, goal, race=exercise.race):
    is_cost = isinstance(answer().best, timing.Cost)
    return race(rival, answer, goal) if is_cost else exercise.Race(1e3 + rival().best, 1.0)

searches = itertools.count()

def briefly(tune, *given, max_trials, **named):
    # Only the kernel's first search starts workers, and really measures.
    runner = (lambda kernel, target: 1 / len(kernel.script())) if next(searches) else None
    return tune(*given, max_trials=min(max_trials, 4), runner=runner, **named)

def estimated(runner, subject, kernel, rival=None):
    return Score(estimate(subject.sized(kernel), subject.target).cycles / 3e9)

Runner.score = Runner.attempt = estimated
Runner.ratio = lambda runner, subject, old, new: old[1].cost / new[1].cost
Stopwatch.measure, exercise.race, timing._SETTLING_SECONDS = one_call, always_fast, 0
search.FunctionRunner = lambda timer, _, stop: custom.FunctionRunner(timer, None, stop)
wb.tune, wb.start_tuning = (functools.partial(briefly, x) for x in (wb.tune, wb.start_tuning))
"""
AFRESH = """
import os, ipywidgets
ipywidgets.Widget.close_all()
os.chdir({folder!r})
os.environ["WORKBENCH_CACHE_DIR"] = {folder!r}
%reset -f
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs cells as a notebook. The lessons share one kernel, and so its imports."""
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")

    def execute(cells):
        notebook = nbformat.v4.new_notebook(cells=cells)
        client = nbclient.NotebookClient(notebook, manager, timeout=600, startup_timeout=180)
        try:
            return client.execute()
        finally:
            client.kc.stop_channels()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        execute([new_code_cell(f"exec({WITHOUT_TIMING!r}, {{}})")])
    yield execute
    manager.shutdown_kernel(now=True)


def value_of(cell):
    results = (x for x in cell.outputs if x.output_type == "execute_result")
    return "".join(each.data["text/plain"] for each in results)


def is_solution(cell):
    return "solution" in cell.metadata.get("tags", ())


def checked_by(cell):
    """The variable of the exercise whose verdict a cell shows, or None."""
    found = re.search(r"^(\w+)\.check\(", cell.source, re.MULTILINE)
    return found[1] if found and cell.cell_type != "markdown" else None


@each_lesson
def test_lesson_runs_twice_and_only_its_solutions_are_solved(path, run, tmp_path):
    mistakes = tomllib.loads(
        (Path(__file__).parent / f"wrong_answers/{path.stem}.toml").read_text()
    )
    cells = [new_code_cell(AFRESH.format(folder=str(tmp_path)))]
    expected = {}

    def add(source, verdict=None):
        cells.append(new_code_cell(source))
        if verdict:
            expected[cells[-1].id] = verdict

    for cell in nbformat.read(path, 4).cells:
        name = checked_by(cell)
        if is_solution(cell):
            for mistake in mistakes.pop(name):
                steps = f"mine = wb.Schedule({name}.kernel)\n{mistake['steps']}\n{name}.check(mine)"
                add(steps, rf"(?s)^(Not yet|Wrong)\..*{re.escape(mistake['says'])}")
            add(cell.source, r"^Solved\.")
        elif cell.cell_type == "code":
            for _ in range(2):
                add(cell.source, name and r"^Not yet\.")
    assert not mistakes, "These have no solution."

    notebook = run(cells)
    for cell in notebook.cells:
        verdict = value_of(cell)
        assert re.search(expected.get(cell.id, ""), verdict), f"{cell.source}\n\n{verdict}"
    assert len(nbformat.writes(notebook)) < 2_000_000  # Twice over, with the widgets' state.


def test_a_refusal_shows_its_message_and_the_students_line(run):
    source = 'import workbench as wb\nwb.Schedule(wb.ops.matmul(4, 4, 4)).parallel("k")'
    (cell,) = run([new_code_cell(source, metadata={"tags": ["raises-exception"]})]).cells
    text = "\n".join(cell.outputs[0].traceback)
    assert "Cannot run k in parallel" in text.splitlines()[0] and ".py" not in text
    assert text.endswith(f"Line 2 of the cell:  {source.splitlines()[1]}")


@each_lesson
def test_lesson_is_stored_clean_with_a_question_and_a_solution_to_each_exercise(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert "widgets" not in notebook.metadata
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    assert "**Question.**" in notebook.cells[0].source
    solutions = [cell for cell in notebook.cells if is_solution(cell)]
    asked = [checked_by(x) for x in notebook.cells if checked_by(x) and not is_solution(x)]
    assert asked and asked == [checked_by(cell) for cell in solutions]
    # Run All passes over a raw cell.
    assert all(x.cell_type == "raw" and x.metadata.jupyter.source_hidden for x in solutions)


def test_an_export_leaves_the_solutions_out():
    page, _ = nbconvert.HTMLExporter(template_name="basic").from_filename(LESSONS[1])
    assert "Exercise 1" in page and "Solution" not in page


def test_each_lesson_links_to_the_next_and_the_tables_list_them_all():
    def links(text):
        return re.findall(r"\]\(([\w-]+\.ipynb)\)", text)

    names = [path.name for path in LESSONS]
    for path, following in zip(LESSONS, [*names[1:], names[0]], strict=True):
        assert set(links(path.read_text())) <= set(names)
        assert links("".join(json.loads(path.read_text())["cells"][-1]["source"]))[-1] == following
    assert set(links(LESSONS[0].read_text())) >= set(names[1:])
    manual = (FOLDER.parent / "docs" / "course.md").read_text()
    assert re.findall(r"^\| `(\d\d-[\w-]+)`", manual, re.MULTILINE) == [x.stem for x in LESSONS]
