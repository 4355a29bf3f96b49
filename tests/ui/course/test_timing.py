import pytest

import workbench as wb
from workbench.ui.course import compare, time_of

RELU = wb.ops.relu((32, 32))


def test_a_busy_machine_is_named_beside_every_time(monkeypatch, caplog):
    monkeypatch.setattr("workbench.measure.stopwatch.Contention.share", lambda _: 0.5)
    monkeypatch.setattr("workbench.ui.course.timing.BUDGET_SECONDS", 0.001)
    comparison = compare({"plain": RELU})
    time_of(RELU)
    assert comparison.is_busy
    for text in (repr(comparison), comparison._repr_html_(), caplog.text):
        assert "the machine was busy" in text


def test_comparison_is_relative_to_the_first_and_names_stay_text():
    comparison = compare({"slow": 0.004, "<img src=x>": 0.001})
    assert repr(comparison).splitlines()[1].split()[-3:] == ["1", "ms", "4×"]
    assert "<img" not in comparison._repr_html_()


def test_a_cost_of_the_emulator_never_shows_as_seconds():
    sch = wb.default_schedule(RELU, "emulator")
    cost = time_of(sch, "emulator")
    for subjects in ({"a": cost}, {"a": wb.build(sch, "emulator"), "b": 2 * cost}):
        lines = repr(compare(subjects)).splitlines()
        assert all(line.split()[1] == "cost" for line in lines)
    with pytest.raises(wb.Error, match="'a', a cost .* with 'b', a time"):
        compare({"a": cost, "b": RELU})


def test_open_kernels_are_timed_at_the_given_sizes():
    text = "N = wb.sizes('N')\ndef f(X: f32[N]):\n    for i in range(N):\n        X[i] = 1.0"
    sch = wb.default_schedule(wb.parse(text), "emulator")
    small, large = (time_of(sch, "emulator", sizes={"N": n}) for n in (256, 1 << 22))
    assert small < large


def test_bad_input_is_named():
    with pytest.raises(wb.Error, match="Cannot time 'text'"):
        time_of("text")
    with pytest.raises(wb.Error, match="named subjects"):
        compare({})
