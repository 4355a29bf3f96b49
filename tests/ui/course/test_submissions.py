"""A schedule reads the same however a student has saved it."""

import json

import pytest

import workbench as wb
from workbench.ui.course import Exercise
from workbench.ui.course.submissions import answers_in, files_in
from workbench.ui.shared.scripts import Names

KERNEL = wb.ops.matmul(8, 8, 8)
SCH = wb.Schedule(KERNEL)
SCH.vectorize(SCH.split("j", [None, 4])[1])
STEPS = SCH.trace.as_python()
CELL = f"mine = wb.Schedule(matmul)\n# Your steps here.\n{STEPS.replace('sch.', 'mine.')}"


def notebook(*cells):
    made = [{"cell_type": "code", "source": [text], "outputs": [], **more} for text, more in cells]
    return json.dumps({"cells": made})


def checked(sch, count):
    data = Exercise(KERNEL, None).check(sch)._repr_mimebundle_()
    return {"execution_count": count, "outputs": [{"output_type": "execute_result", "data": data}]}


def last_in(tmp_path, content):
    path = tmp_path / "answer.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    steps = answers_in(path)[-1].steps
    if isinstance(steps, wb.Error):
        raise steps
    sch = wb.Schedule(KERNEL)
    steps.apply_to_schedule(sch)
    return sch.mod


@pytest.mark.parametrize(
    "content",
    [
        STEPS,
        STEPS.replace("\n", "\r\n").encode("utf-16"),
        STEPS.encode("utf-8-sig"),
        f"# Zoë\n{STEPS}".encode("cp1252"),
        STEPS.replace('"j"', "“j”").replace("\n", "; ", 1),
        f"# Homework\nHere are Zoë's steps:\n```python\n{STEPS}```\nThanks!",
        f"%%time\nimport workbench as wb\n{CELL}print(first.check(mine))\nmine.mod",
        f"{KERNEL.script()}\nfirst = Exercise(matmul, 2, requires=require.parallel())\n{CELL}",
        f"old = wb.Schedule(matmul)\nold.parallel('i')\n{CELL}",
        Names({}).script(SCH),
        Names({"wb": wb, "matmul": KERNEL}).script(SCH, live="explorer.schedule"),
        repr(SCH),
        json.dumps(SCH.trace.as_json(), indent=1).encode("utf-16"),
        str(SCH.trace.as_json()),
        notebook((f"{CELL}first.check(mine)", {})),
    ],
    ids=range(15),
)
def test_each_form_gives_the_same_schedule(tmp_path, content):
    assert last_in(tmp_path, content) == SCH.mod


def test_of_a_notebook_the_answer_that_was_checked_last_counts_and_no_solution(tmp_path):
    plain = wb.Schedule(KERNEL)
    content = notebook(
        ("first.check(any_python())", checked(SCH, 9)),
        ("first.check(mine)", checked(plain, 8)),
        ("first.check(answer)", checked(plain, 10) | {"metadata": {"tags": ["solution"]}}),
    )
    assert last_in(tmp_path, content) == SCH.mod


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no steps"),
        (KERNEL.script(), "a kernel, but no steps"),
        (b"PK\x03\x04\x14\0\0\0", "not plain text"),
        (f"{CELL}first.check(vectorized(mine))", "line 5"),
        (f"{STEPS}for loop in 'ij':\n    sch.unroll(loop)", "line 3.*expected a step"),
        ('{"format": "loop-workbench-trace", "ver', "not JSON"),
        (notebook(("first.check(helper())", {})), "no saved output"),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_in_full_is_refused(tmp_path, content, words):
    with pytest.raises(wb.Error, match=words):
        last_in(tmp_path, content)


def test_nothing_is_executed(tmp_path):
    action = f"open({str(tmp_path / 'made')!r}, 'w')"
    for content in (action, f"print({action})", f"sch.split({action}, 2)", f"{{1: {action}}}"):
        with pytest.raises(wb.Error):
            last_in(tmp_path, content)
    assert not (tmp_path / "made").exists()


def test_what_systems_leave_in_a_folder_is_passed_over(tmp_path):
    for name in ("b.py", "a/a.py", "a/.ipynb_checkpoints/a.py", "__MACOSX/b.py", "Thumbs.db"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert files_in(tmp_path) == [tmp_path / "a/a.py", tmp_path / "b.py"]
