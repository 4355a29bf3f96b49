import json
import logging
import threading
from xml.etree import ElementTree

import numpy as np
import pytest

import workbench as wb
from tests.ui.dashboard.synthetic import COPY, SyntheticRun
from workbench.tuner import events
from workbench.ui.dashboard import Dashboard
from workbench.ui.dashboard.tally import Tally


def tally_of(run):
    tally = Tally()
    run.subscribe(tally.add)
    return tally


def page_of(dashboard):
    """A function that sends a message as the page does, and gives the text of the answers."""
    answers = []
    dashboard.send = lambda content, buffers=None: answers.append(content.get("text"))

    def send(**message):
        answers.clear()
        dashboard._handle_custom_msg(message, [])
        return " ".join(answers)

    return send


def test_counts_times_and_the_estimate_follow_the_events():
    run = SyntheticRun(["a", "b"], max_trials=100)
    tally = tally_of(run)
    run.advance(25)
    points = np.frombuffer(tally.points, np.float32).reshape(-1, 4)
    np.testing.assert_allclose(points[:, 0], [x.seconds or np.nan for x in run.trials], rtol=1e-6)
    assert [task.trials for task in tally.tasks.values()] == [13, 12]
    assert tally.tasks["b"].best == min(run.times["b"])
    assert tally.failures == {"build": 1, "timeout": 1, "wrong_result": 1}
    assert (tally.progress, tally.seconds_left) == (0.25, pytest.approx(7.5))
    run.stop()
    assert tally.seconds_left is None and tally.status().startswith("Stopped: 25 of 100 trials")


def test_a_resumed_search_adds_to_the_plots_and_old_trials_still_open():
    first, opened = SyntheticRun(max_trials=50), []
    dashboard = Dashboard(first, on_open=opened.append)
    send = page_of(dashboard)
    first.advance(14)
    assert "still running" in send(kind="start", settings={})
    send(kind="stop")
    send(kind="start", settings={"max_trials": 7, "database": "not for the page to set"})
    assert dashboard.run.arguments == {"max_trials": 7}
    dashboard.run.advance(7)
    dashboard.run.stop("trials")
    (task,) = dashboard._search["tasks"]
    assert (task["trials"], task["budget"], sum(task["failures"].values())) == (21, 21, 3)
    assert dashboard.summary["status"].startswith("Finished: 21 of 21 trials")

    send(kind="open", trial=3)
    send(kind="open", trial=16)
    assert [sch.get("i_1").extent for sch in opened] == [3, 2]
    assert "timeout went wrong in a" in send(kind="open", trial=7)
    assert "There is no trial 22" in send(kind="open", trial=22)


def test_a_resumed_search_that_is_stopped_at_once_keeps_the_earlier_best():
    first, opened = SyntheticRun(max_trials=50), []
    dashboard = Dashboard(first, on_open=opened.append)
    send = page_of(dashboard)
    first.advance(14)
    send(kind="stop")
    send(kind="start", settings={})
    send(kind="stop")
    send(kind="best", trial=1)
    assert opened[0].mod == first.best_schedule("a").mod
    assert dashboard.summary["script"].endswith(opened[0].trace.as_python())


def test_five_thousand_trials_make_few_updates_and_a_small_state():
    run = SyntheticRun([f"task_{number}" for number in range(50)], max_trials=5000)
    dashboard, updates = Dashboard(run), []
    dashboard.observe(updates.append, "_points")
    run.advance(5000)
    run.stop()
    assert 1 <= len(updates) < 200
    state = dashboard.get_state()
    assert len(state.pop("_points")) == 5000 * 16
    assert len(json.dumps(state, allow_nan=False)) + len(dashboard.picture()) < 200_000


@pytest.mark.parametrize("trials", [0, 1, 30])
def test_the_picture_is_well_formed_and_names_stay_text(trials):
    run = SyntheticRun(["<img src=x>\x00", "a & b"])
    run.advance(trials)
    run.stop()
    tree = ElementTree.fromstring(Dashboard(run).picture())
    assert {"<img src=x> ", "a & b"} <= set(tree.itertext())
    assert not [node for node in tree.iter() if node.tag.endswith("img")]


def test_warnings_go_to_the_dashboard_and_not_to_whichever_cell_ran_last(monkeypatch):
    monkeypatch.setattr(logging, "lastResort", logging.NullHandler())
    run = SyntheticRun()
    dashboard, records = Dashboard(run), []
    warning = {"levelno": logging.WARNING}
    thread = threading.Thread(
        target=lambda: records.append(logging.makeLogRecord(warning)), name="workbench-tuner"
    )
    thread.start()
    thread.join()
    assert not logging.lastResort.filter(records[0])
    assert logging.lastResort.filter(logging.makeLogRecord(warning))
    run.emit(events.Notice(1.0, "The machine is busy."))
    run.stop()
    assert dashboard._search["notices"] == ["The machine is busy."]
    assert logging.lastResort.filter(records[0])


def test_start_runs_a_real_search_with_the_budget_and_tasks_of_the_page(tmp_path):
    module = wb.Module({"a": wb.parse(COPY), "b": wb.ops.matmul(16, 16, 16)})
    dashboard = Dashboard(program=module, database=tmp_path / "tuning.db")
    send = page_of(dashboard)
    assert [task["name"] for task in dashboard._search["tasks"]] == ["a", "b"]
    assert "max_trials must be" in send(kind="start", settings={"max_trials": -1})
    assert dashboard.run is None
    send(kind="start", settings={"max_trials": 3, "tuning_list": ["b"]})
    result = dashboard.run.result()
    assert [task["trials"] for task in dashboard._search["tasks"]] == [0, 3]
    assert dashboard.summary["script"] == "sch = wb.Schedule(b)\n" + result.tasks[1].script
    send(kind="best", trial=1)
    assert dashboard.explorer.schedule.mod == result.tasks[1].schedule.mod
    dashboard.explorer.close()


def test_a_dashboard_needs_one_subject():
    with pytest.raises(wb.Error, match="either a run or a program"):
        Dashboard()
