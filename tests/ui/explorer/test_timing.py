"""Background timings, with the real thread and the real child process."""

import time

import numpy as np

import workbench as wb
from tests.support import kernel
from tests.ui.explorer.kernels import MATMUL
from workbench.ui.explorer.timing import scheduler

# It would run for days: each step of the recurrence waits for the last.
ENDLESS = """
def endless(A: f32[1]):
    for i, j in grid(10000000, 10000000):
        A[0] = A[0] * 0.5 + 1.0
"""


def watched(program, **options):
    widget = wb.explore(program, **options)
    widget._answer({"id": 0, "topic": "watch", "arguments": {"change": 1}})
    return widget


def timings_once(widget, is_ready, closes=True):
    deadline = time.monotonic() + 120
    while not is_ready(widget._page.timings):
        assert time.monotonic() < deadline, widget._page.timings
        time.sleep(0.02)
    if closes:
        widget.close()
    return widget._page.timings


def test_every_step_is_timed_and_checked_beside_numpy():
    sch = wb.Schedule(kernel(MATMUL))
    sch.reorder("k", "j")
    sch.vectorize("j")
    widget = watched(sch)
    widget._answer({"id": 0, "topic": "roofs", "arguments": {}})
    timings = timings_once(widget, lambda found: len(found["steps"]) == 3 and found["roofline"])
    assert all(each["isRight"] and each["seconds"] > 0 for each in timings["steps"].values())
    assert [each["name"] for each in timings["baselines"]] == ["numpy"]
    roofline = timings["roofline"]
    assert roofline["peak"] > 0 and all(each > 0 for each in roofline["bandwidths"].values())
    assert set(roofline["traffic"]["memory"].values()) == {3 * 64 * 64 * 4}


def test_each_kind_of_baseline():
    given = {
        "in place": np.matmul,
        "of the inputs": lambda a, b: a @ b,
        "quoted": 0.25,
        "default": wb.default_schedule(kernel(MATMUL)),
        "broken": lambda: 1 / 0,
    }
    widget = watched(kernel(MATMUL), baseline=given)
    timings = timings_once(widget, lambda found: len(found["baselines"]) == len(given))
    *timed, broken = timings["baselines"]
    assert all(each["seconds"] > 0 for each in timed) and timed[2]["seconds"] == 0.25
    assert "division by zero" in broken["error"]


def test_a_kernel_that_never_ends_holds_up_no_other():
    widget = watched(wb.Module({"endless": kernel(ENDLESS), "matmul": kernel(MATMUL)}))
    time.sleep(0.5)
    assert not widget._page.timings["steps"]
    widget._answer({"id": 0, "topic": "show", "arguments": {"kernel": "matmul", "is_exact": False}})
    assert timings_once(widget, lambda found: found["steps"])["steps"]["0"]["isRight"]


def test_the_timing_process_ends_with_the_last_explorer():
    widget = watched(kernel(MATMUL))
    timings_once(widget, lambda found: found["steps"], closes=False)
    process, deadline = scheduler()._worker._process, time.monotonic() + 120
    assert process.poll() is None
    widget.close()
    while process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.02)
