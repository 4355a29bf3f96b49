import logging
import time

import pytest

import workbench as wb
from tests.tuner.helpers import pretend, scale, split_first, synthetic_time, trials
from workbench.tuner import events


def module(count, size=40):
    return wb.Module({f"k{n}": scale(size + n) for n in range(count)})


@pytest.fixture
def tune(tmp_path):
    return lambda program, **arguments: pretend(
        program, tmp_path / "t.db", space=split_first, strategy="random", **arguments
    )


def test_every_task_is_tried_before_any_gets_a_second_helping(tune):
    run = tune(module(10), max_trials=20)
    rounds = [event.task for event in run.events if isinstance(event, events.RoundStarted)]
    assert len(set(rounds[:10])) == 10
    assert run.result().trials == 20 == sum(task.budget for task in run.result().tasks)


def test_tasks_beyond_the_trials_are_named_and_keep_the_default(tune, caplog):
    with caplog.at_level(logging.WARNING, "workbench"):
        result = tune(module(5), max_trials=3).result()
    assert [task.trials for task in result.tasks] == [0, 0, 1, 1, 1]
    assert "2 of 5 tasks" in caplog.text and "k0, k1" in caplog.text
    left = result.tasks[0]
    assert left.schedule.mod == wb.default_schedule(left.kernel, result.target).mod
    assert left.best_seconds is None


@pytest.mark.parametrize(("total", "each"), [(0, None), (7, 2), (11, 5), (None, 3), (9, 0)])
def test_neither_cap_is_exceeded(tune, total, each):
    run = tune(module(3), max_trials=total, max_trials_per_task=each)
    limits = [limit for limit in (total, None if each is None else 3 * each) if limit is not None]
    assert run.result().trials == len(trials(run)) == min(limits)
    for event in run.events:
        for task in getattr(event, "tasks", ()):
            assert task.trials <= task.budget <= (total if each is None else each)


def test_trials_go_where_the_time_is_unless_round_robin_is_asked_for(tune, tmp_path):
    kernels = wb.Module({"small": scale(64), "large": scale(1024)})
    small, large = tune(kernels, max_trials=48).result().tasks
    assert large.trials > 4 * small.trials
    small, large = tune(kernels, max_trials=48, allocation="round_robin").result().tasks
    assert abs(small.trials - large.trials) <= 2


def test_an_exhausted_task_hands_its_budget_back(tune):
    result = tune(wb.Module({"tiny": scale(3), "wide": scale(99)}), max_trials=40,
                  allocation="round_robin").result()  # fmt: skip
    tiny, wide = result.tasks
    assert (tiny.state, tiny.trials, tiny.budget, wide.trials) == ("exhausted", 3, 3, 37)


def test_a_hopeless_task_hands_its_budget_back(tune):
    def runner(kernel, target):
        return synthetic_time(kernel, target) if kernel.name == "k1" else 1 / 0

    bad, good = tune(module(2, 200), max_trials=90, runner=runner).result().tasks
    assert bad.state == "hopeless" and bad.failures == {"run": bad.trials}
    assert good.trials == 90 - bad.trials > 45
    assert bad.best_seconds is None and "ZeroDivisionError" in bad.failure_examples["run"]


def test_early_stopping(tune):
    (task,) = tune(scale(500), early_stopping=5, runner=lambda *_: 1.0).result().tasks
    assert (task.state, task.trials) == ("converged", 6)


def test_max_seconds_ends_a_search_with_no_other_limit(tune):
    def slow(*_):
        time.sleep(0.05)
        return 1.0

    result = tune(scale(999), max_trials=None, max_seconds=1.0, runner=slow).result()
    assert result.reason == "seconds" and result.trials < 20


def test_tuning_list_and_twins(tune):
    kernels = wb.Module({"a": scale(40), "b": scale(50), "c": scale(40)})
    assert [(task.name, task.weight) for task in wb.tasks(kernels)] == [("a", 2), ("b", 1)]
    result = tune(kernels, max_trials=6, tuning_list=["c"]).result()
    assert [(task.trials, task.state) for task in result.tasks] == [(6, "done"), (0, "skipped")]
    assert result.schedule.mod["c"].body == result.tasks[0].schedule.mod["a"].body
    with pytest.raises(wb.ArgumentError, match="'Conv' matches no task. There are: a, c, b"):
        tune(kernels, tuning_list=["Conv"])


@pytest.mark.parametrize(
    "bad",
    [
        {"max_trials": -1}, {"max_trials": 2.5}, {"max_seconds": 0}, {"strategy": "best"},
        {"tuning_list": 3}, {"max_trails": 3}, {"space": "x"}, {"cost_model": 1}, {"client": "x"},
        {"target": "reference"}, {"database": 3}, {"inputs": [[1.0]]}, {"inputs": {"Z": 1}},
    ],
)  # fmt: skip
def test_bad_arguments_are_refused_at_once(bad):
    with pytest.raises(wb.ArgumentError):
        wb.start_tuning(scale(), **bad)
