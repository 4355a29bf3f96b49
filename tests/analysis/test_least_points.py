import itertools

import pytest

import workbench as wb
from tests.support import kernel
from workbench.analysis import presburger

SMOOTH = """
def smooth(A: f64[1333330], B: f64[1333330]):
    for t in range(30):
        for i in range(1, 1333329):
            B[i] = A[i - 1] + A[i] + A[i + 1]
        for i in range(1, 1333329):
            A[i] = B[i - 1] + B[i] + B[i + 1]
"""


@pytest.mark.parametrize("operations", [1, 3000])
def test_both_ways_find_the_least_point(monkeypatch, operations):
    monkeypatch.setattr(presburger, "_LEXMIN_OPERATIONS", operations)
    constraints = [*(f"-9 <= {x} <= 9" for x in "abc"), "3a + 5b = 7c + 1", "(a + b) % 4 = 1"]
    found = presburger.decide(
        lambda: presburger.first_point(presburger.make_set([*"abc"], constraints))
    )
    every = itertools.product(range(-9, 10), repeat=3)
    assert found == min(
        [a, b, c] for a, b, c in every if 3 * a + 5 * b == 7 * c + 1 and (a + b) % 4 == 1
    )


@pytest.mark.parametrize("size", [16, 32])
def test_a_conflict_among_slanted_tiles_has_a_witness(size):
    sch = wb.Schedule(kernel(SMOOTH))
    slanted = sch.skew("t", sch.merge_shifted("B.i", "A.i", lag=1), factor=2)
    t_0, i_0, t_1, i_1 = sch.tile(["t", slanted], [8, 16384])
    diagonal, tile = sch.wavefront(t_0, i_0, factor=1)
    with pytest.raises(wb.ScheduleError) as refusal:
        sch.tile([diagonal, i_1], [size, size])
    assert refusal.value.conflict.element
