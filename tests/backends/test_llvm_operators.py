"""Every operator on every type, scalar and vectorised, against numpy on corner values."""

import math

import numpy as np
import pytest

import workbench as wb
from tests.proof.examples import accepted, scheduled
from tests.support import assert_close, run_as_python
from workbench.ir.dtypes import ALL, BY_NAME
from workbench.ir.operators import MATH

FLOATS = [dtype for dtype in ALL if dtype.is_float]
COMPARISONS = ["x < y", "x <= y", "x > y", "x >= y", "x == y", "x != y", "not x"]
COMPARISONS += ["x < y and y > 0", "x < y or y > 0"]
ARITHMETIC = ["x + y", "x - y", "x * y", "x // y", "x % y", "-x", "abs(x)", "x // 3", "x % 3"]
CHOICES = ["min(x, y)", "max(x, y)", "x if x < y else y", "x if y else y"]
BITS = ["x & y", "x | y", "x ^ y", "~x"]
ROUNDINGS = [f"{name}(x)" for name in ("floor", "ceil", "trunc", "rint", "sqrt")]


def corners(dtype):
    if dtype.is_float:
        info = dtype.precision
        plain = [0.0, 0.75, 1.0, 2.5, 3.0, 7.25, math.inf, info.max, info.smallest_subnormal]
        return np.array([*plain, *(-x for x in plain), math.nan], dtype.numpy)
    low, high = dtype.limits
    values = {low, low + 1, -7, -3, -1, 0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, high - 1, high}
    return np.array(sorted(x for x in values if low <= x <= high), dtype.numpy)


def evaluated(expressions, result, x, y, is_vector):
    """One row for each expression: as built, and as Python computes it."""
    rows, size, source = len(expressions), len(x), BY_NAME[x.dtype.name]
    lines = [
        f"def f(X: {source}[{size}], Y: {source}[{size}], R: {result}[{rows}, {size}]):",
        f"    for i in range({size}):",
        "        x = X[i]",
        "        y = Y[i]",
        *(f"        R[{row}, i] = {each}" for row, each in enumerate(expressions)),
    ]
    text = "\n".join(lines)
    actual, expected = (np.zeros((len(expressions), size), result.numpy) for _ in range(2))
    steps = "split('i', [None, 12]); vectorize('i_1')" if is_vector else ""
    wb.build(scheduled(text, steps))(x, y, actual)
    run_as_python(text, [x, y, expected])
    return zip(expressions, actual, expected, strict=True)


def all_pairs(dtype):
    return [each.ravel() for each in np.meshgrid(corners(dtype), corners(dtype))]


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_operators_match_numpy_exactly(dtype, is_vector):
    expressions = [*CHOICES, *(f"{dtype}({each})" for each in COMPARISONS)]
    if dtype.is_float:
        expressions += [*ARITHMETIC, *ROUNDINGS, "x / y", "max(x, 0.0)", "min(0.0, x)"]
    else:
        expressions += [*BITS, *ARITHMETIC, "x << y", "x >> y"] if dtype.is_integer else BITS
    x, y = all_pairs(dtype)
    for expression, actual, expected in evaluated(expressions, dtype, x, y, is_vector):
        same = (actual == expected) | ((actual != actual) & (expected != expected))
        if dtype.is_float and not expression.startswith(("min", "max")):
            same &= (np.signbit(actual) == np.signbit(expected)) | np.isnan(expected)
        assert same.all(), (expression, x[~same], y[~same], actual[~same], expected[~same])


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_match_numpy(dtype, is_vector):
    expressions = [f"{name}({'x, y' if n == 2 else 'x'})" for name, (n, _) in MATH.items()]
    info = dtype.precision
    for expression, actual, expected in evaluated(expressions, dtype, *all_pairs(dtype), is_vector):
        np.testing.assert_allclose(actual, expected, 8 * info.eps, info.tiny, err_msg=expression)


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("source", ALL, ids=str)
def test_casts_match_numpy(source, is_vector):
    x = corners(source)
    if source.is_float:
        # Just above and below a tie between two `f16` values, where rounding twice goes wrong.
        tie = 1 + 2.0**-11
        x = np.append(x, np.array([tie, tie + 2.0**-40, tie - 2.0**-40, 100.75], source.numpy))
    casts = [f"f64({dtype}(x))" for dtype in ALL]
    rows = evaluated(casts, BY_NAME["f64"], x, x, is_vector)
    for dtype, (_, actual, expected) in zip(ALL, rows, strict=True):
        # A float outside an integer type gives some integer, as in C and numpy.
        is_defined = np.ones(len(x), bool)
        if source.is_float and dtype.is_integer:
            is_defined = (x.astype(float) > dtype.limits[0] - 1) & (np.abs(x) < 127)
        np.testing.assert_array_equal(actual[is_defined], expected[is_defined], str(dtype))


@pytest.mark.parametrize("steps", ["", "vectorize('i')", "split('i', [None, 4]); vectorize('i_1')"])
def test_index_arithmetic_rounds_down(steps):
    text = """
def f(A: f32[6], Q: i32[19], R: i32[19], B: f32[19], C: f32[19]):
    for i in range(19):
        Q[i] = (i - 5) // 3
        R[i] = (i - 5) % 3
        B[i] = A[i % 6]
        C[i] = A[(i - 5) % 3] + A[(i - 5) // 4 + 2] + (i - 5) // -3
"""
    accepted(text, steps)


@pytest.mark.parametrize("steps", ["", "vectorize('i')", "parallel('i')", "unroll('i')"])
def test_unit_loops_rank_zero_and_empty_buffers(steps):
    text = """
def f(A: f32[1], E: f32[3, 0], S: f32[()], F: f32[3, 0]):
    for i in range(1):
        S[()] = A[i]
    for x, y in grid(3, 0):
        F[x, y] = E[x, y]
        S[()] += E[x, y]
"""
    accepted(text, steps)


@pytest.mark.parametrize("steps", ["", "vectorize('j')"])
def test_offsets_have_64_bits(steps):
    size = (1 << 30) + 8
    text = f"""
def f(A: u8[3, {size}], idx: i64[5], B: u8[3, 5]):
    for i, j in grid(3, 5):
        B[i, j] = A[i, {size - 5} + j] + A[i, idx[j]]
"""
    # Pages that nothing touches take no memory.
    big, out = np.zeros((3, size), np.uint8), np.zeros((3, 5), np.uint8)
    big[:, -5:] = np.arange(15).reshape(3, 5)
    wb.build(scheduled(text, steps))(big, size - 1 - np.arange(5), out)
    np.testing.assert_array_equal(out, big[:, -5:] + big[:, :-6:-1])


@pytest.mark.parametrize("steps", ["", "reorder('k', 'i'); vectorize('i')"])
@pytest.mark.parametrize("combiner", ["max", "min"])
def test_nan_survives_a_reduction(combiner, steps):
    text = f"""
def f(A: f32[9, 9], M: f32[9]):
    for i in range(9):
        M[i] = 0.0
        for k in range(9):
            M[i] = {combiner}(M[i], A[i, k])
"""
    data = np.where(np.eye(9), np.nan, 1).astype(np.float32)
    data[8] = 1
    accepted(text, steps, arrays=[data, np.zeros(9, np.float32)])


def run_default(kernel, *inputs):
    out = np.zeros(kernel.params[-1].shape, kernel.params[-1].dtype.numpy)
    wb.build(wb.default_schedule(kernel, "cpu"))(*inputs, out)
    return out


def test_a_long_sum_of_halves_is_widened():
    total = run_default(wb.ops.reduce_sum((2, 4096), 1, wb.f16), np.ones((2, 4096), np.float16))
    np.testing.assert_array_equal(total.ravel(), [4096, 4096])


def test_layer_norm_of_large_values():
    x = (1e5 + np.random.default_rng(0).normal(size=(3, 67))).astype(np.float32)
    ones, zeros = np.ones(67, np.float32), np.zeros(67, np.float32)
    centred = x - x.mean(1, np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    actual = run_default(wb.ops.layer_norm((3, 67)), x, ones, zeros)
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_softmax_of_large_values_and_minus_infinity():
    x = (1e3 + np.random.default_rng(0).normal(size=(3, 19))).astype(np.float32)
    x[1, ::2] = -np.inf
    powers = np.exp(x - x.max(1, keepdims=True))
    actual = run_default(wb.ops.softmax((3, 19), 1), x)
    assert_close([actual], [powers / powers.sum(1, keepdims=True)])
