import pytest

from tests.proof.machine import Case, Tally, kind_of, run_machine
from workbench.schedule.primitives import loops


@pytest.mark.parametrize("number", range(3))
def test_accepted_steps_keep_the_numbers(number):
    tally = Tally()
    run_machine(tally, number, kernels=15)
    assert tally.accepted.total() > 200
    assert len(tally.accepted) > 15


def test_a_planted_fault_is_found_and_reduced(monkeypatch):
    monkeypatch.setattr(loops, "reorder_conflict", lambda *_: None)
    steps = [("unroll", {"loop": "i"}), ("reorder", {"ordered_loops": ["i", "t"]})]
    cases = (Case(number) for number in range(500))
    case = next(case for case in cases if "for t in" in case.text and case.fault(steps))
    error = case.fault(steps)
    assert "wrong numbers" in kind_of(error)
    reproducer = case.reproducer(steps, error)
    assert "reorder" in reproducer and "unroll" not in reproducer
