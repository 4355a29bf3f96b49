"""What people write first: scalars as plain numbers, powers, and `int` around pixels."""

import numpy as np
import pytest

import workbench as wb
from tests.support import check, kernel


def test_a_number_serves_for_a_parameter_of_rank_0():
    scale = kernel("def f(X: f32[3], by: f32[()], n: u8[()]):\n for i in range(3): X[i] *= by + n")
    x = np.ones(3, np.float32)
    scale(x, 0.5, 2)
    assert x.tolist() == [2.5] * 3
    for unfit in (300, 1.5):
        with pytest.raises(wb.ArgumentError, match="n of f must have dtype uint8"):
            scale(x, 0.5, unfit)


def test_locals_of_an_inner_loop_take_one_element_for_each_lane():
    text = """
def f(X: f32[21], Y: f32[21]):
    for i in range(21):
        total = 0.0
        for j in range(21):
            if j != i:
                gap = X[j] - X[i]
                total += gap * gap
        Y[i] = total"""
    sch = wb.Schedule(kernel(text))
    sch.vectorize(sch.split("i", [None, 8])[1])
    check(sch, text)
    assert "gap: f32[8]" in wb.build(sch).source("lowered")


@pytest.mark.parametrize("power", [-4, -1.5, -1, -0.5, 1.5, 3.5])
def test_small_powers_stay_in_vector_lanes(power):
    text = f"def f(X: f32[19], Y: f32[19]):\n for i in range(19): Y[i] = abs(X[i]) ** {power}"
    sch = wb.default_schedule(kernel(text))
    check(sch, text)
    assert "powf" not in wb.build(sch).source("llvm")


@pytest.mark.parametrize("factor, is_narrow", [(100, True), (1 << 30, False)])
def test_pixel_arithmetic_is_narrow_only_where_it_fits(factor, is_narrow):
    text = f"""
def f(X: u8[40], Y: f64[39]):
    for i in range(39):
        Y[i] = (int(X[i + 1]) - int(X[i])) * int(X[i]) * {factor}"""
    sch = wb.default_schedule(kernel(text))
    pixels = np.resize(np.array([255, 0, 17, 254], np.uint8), 40)
    check(sch, text, arrays=[pixels, np.zeros(39)])
    assert ("x i64> %" not in wb.build(sch).source("llvm")) == is_narrow
