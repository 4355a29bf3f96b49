"""Every notebook in notebooks/ runs from top to bottom, and its solutions are right."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
LESSONS = sorted(FOLDER.glob("*.ipynb"))
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def shown(cell):
    return "\n".join(output.get("data", {}).get("text/plain", "") for output in cell.outputs)


@each_lesson
def test_lesson_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(path, 4)
    place = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=600, startup_timeout=180, resources=place).execute()

    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        assert not re.search(r"^Wrong\.", shown(cell), re.MULTILINE), shown(cell)
        if "solution" in cell.metadata.get("tags", ()):
            assert "The results are right" in shown(cell)
    assert len(nbformat.writes(notebook)) < 1_000_000  # With the widgets' state, too.


@each_lesson
def test_lesson_is_stored_clean_with_working_links(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert "widgets" not in notebook.metadata
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    for cell in notebook.cells:
        for link in re.findall(r"\]\(([\w-]+\.ipynb)\)", cell.source):
            assert (FOLDER / link).exists()


def test_each_of_the_nine_has_a_question_an_exercise_and_a_solution():
    assert [path.name[:2] for path in LESSONS[:9]] == [f"0{number}" for number in range(1, 10)]
    for path in LESSONS[:9]:
        text = path.read_text()
        assert all(part in text for part in ("**Question.**", "## Exercise", '"solution"'))
