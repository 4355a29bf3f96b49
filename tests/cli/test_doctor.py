import json

from workbench.cli import main


def test_each_thing_missing_comes_with_advice(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert main(["doctor", "--json"]) == 0
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert {"CPU", "threads", "GPU", "extension", "database"} <= set(checks)
    assert (checks["compiler"]["state"], checks["C compiler"]["state"]) == ("ok", "missing")
    assert all(each["advice"] for each in checks.values() if each["state"] != "ok")


def test_a_damaged_database_is_reported_and_left_alone(capsys, tmp_path):
    path = tmp_path / "tuning.db"
    path.write_text("not a database " * 20)
    assert main(["doctor", "--database", str(path)]) == 1
    assert "broken   database" in capsys.readouterr().out
    assert path.read_text() == "not a database " * 20
