import json

import pytest

import workbench as wb
from tests.tuner.helpers import hand_schedule, matmul, matmul_text
from workbench.cli import main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mm.py").write_text(matmul_text())
    return tmp_path


def printed(capsys, command):
    assert main(command.split()) == 0
    return capsys.readouterr().out


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert wb.__version__ in capsys.readouterr().out


def test_tune_then_show(folder, capsys):
    (folder / "hand.py").write_text(hand_schedule().trace.as_python())
    command = "tune mm.py --max-trials 4 --schedule hand.py --database t.db --json"
    (task,) = json.loads(printed(capsys, command))["tasks"]
    assert (task["name"], task["trials"]) == ("mm", 4)
    assert task["best_seconds"] <= task["baseline_seconds"]
    shown = printed(capsys, "show mm.py --database t.db")
    assert "# mm: stored" in shown and shown.endswith(task["script"])
    assert "define" in printed(capsys, "show mm.py --database t.db --source llvm")
    assert "0 trials" in printed(capsys, "tune mm.py --max-trials 0 --database t.db")


def test_show_reads_sizes_and_runs_nothing(folder, capsys):
    text = f"N = wb.sizes('N')\nopen('ran', 'w')\n@wb.kernel{matmul_text('N')}"
    (folder / "open.py").write_text(text)
    (task,) = json.loads(printed(capsys, "show open.py --size N=8 --json"))["tasks"]
    assert wb.parse(task["kernel"]) == matmul(8) and task["seconds"] is None
    assert not (folder / "ran").exists()


def test_db_lists_exports_imports_and_merges(folder, capsys):
    wb.Database("a.db").commit(matmul(), wb.Trace(), 0.002)
    assert "2 ms" in printed(capsys, "db --database a.db")
    assert printed(capsys, "db export a.jsonl --database a.db") == "Exported 1 record.\n"
    assert printed(capsys, "db --database b.db import a.jsonl") == "Added 1 record.\n"
    assert json.loads(printed(capsys, "db merge a.db --database b.db --json"))["added"] == 0
    assert json.loads(printed(capsys, "db list --database b.db --json"))["records"] == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tune absent.py", "Cannot read absent.py"),
        ("tune mm.py --tuning-list Conv", "There are: mm"),
        ("tune mm.py --max-trials -2", "max_trials"),
        ("tune mm.py --database mm.py", "left untouched"),
        ("show mm.py --kernel other", "There are: mm"),
        ("db --database absent.db", "no tuning database"),
        ("db import mm.py --database t.db", "line 2"),
    ],
)
def test_an_error_is_one_message(folder, capsys, command, message):
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
