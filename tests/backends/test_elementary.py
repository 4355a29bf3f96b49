import math
import re

import numpy as np
import pytest

import workbench as wb

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


#: These are written for `f64`, and `f32` is widened for those that `EXACT` lacks.
WIDE = "expm1 sinh cosh tanh log log2 log1p sin cos tan atan asin acos pow atan2".split()


def evaluate(name, x, vectorized=True, second=None):
    buffer = f"f{x.itemsize * 8}[{len(x)}]"
    value = f"{name}(X[i])" if second is None else f"{name}(X[i], Z[i])"
    sch = wb.Schedule(
        wb.parse(
            f"def f(X: {buffer}, Z: {buffer}, Y: {buffer}):\n"
            f" for i in range({len(x)}): Y[i] = {value}"
        )
    )
    if vectorized:
        sch.vectorize("i")
    run, y = wb.build(sch), np.empty_like(x)
    # The C library is called only where a test has found a lane far out.
    text = run.source("llvm")
    assert "\nrare" in text or not re.search(rf"@{name}f?\(", text)
    run(x, x if second is None else second, y)
    return y


@pytest.mark.parametrize("name", EXACT)
def test_within_eight_units_in_the_last_place(name):
    rng = np.random.default_rng(0)
    every_magnitude = rng.integers(0, 1 << 32, 100_000, dtype=np.uint32).view(np.float32)
    ordinary = np.concatenate([rng.uniform(-limit, limit, 100_000) for limit in (2, 10, 90)])
    x = np.concatenate([every_magnitude[np.isfinite(every_magnitude)], ordinary], dtype=np.float32)
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    y = evaluate(name, x)
    normal = np.isfinite(rounded) & (np.abs(exact) > 2e-38)
    assert (np.abs(y[normal] - exact[normal]) / np.spacing(np.abs(rounded[normal]))).max() <= 8
    np.testing.assert_allclose(y[~normal], rounded[~normal], atol=2e-38)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("name", EXACT)
def test_special_values_are_exact(name, vectorized):
    x = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, -1000.0], np.float32)
    x = x[:-1] if name in ("sin", "cos") else x
    with np.errstate(all="ignore"):
        expected = EXACT[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(evaluate(name, x, vectorized), expected)


@pytest.mark.parametrize("vectorized", [False, True])
def test_the_exponential_of_f64_is_within_two_units_down_to_the_least_number(vectorized):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-limit, limit, 30_000) for limit in (1e-9, 1, 709)])
    x = np.concatenate([x, rng.uniform(-750, -700, 10_000)])
    assert (abs(evaluate("exp", x, vectorized) - np.exp(x)) <= 2 * np.spacing(np.exp(x))).all()
    special = np.array([np.nan, np.inf, -np.inf, 0.0, 709.79, 1e300, -1e300])
    expected = [np.nan, np.inf, 0, 1, np.inf, np.inf, 0]
    np.testing.assert_array_equal(evaluate("exp", special, vectorized), expected)


def test_angles_next_to_a_zero_keep_their_digits():
    x = (np.arange(1, 200_000) * 331 * np.pi / 2).astype(np.float32)
    for name in ("sin", "cos"):
        np.testing.assert_allclose(evaluate(name, x), EXACT[name](x.astype(np.float64)), 5e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", WIDE)
def test_the_wide_functions_are_within_eight_units_and_keep_special_values(name, dtype):
    rng, exact = np.random.default_rng(0), getattr(np, name)
    special = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2, 0.5, -3, 1e-310, 1e308, -1e308]

    def draw(corners):
        ordinary = [rng.uniform(-limit, limit, 20_000) for limit in (1e-5, 1, 3, 30, 800, 2e6)]
        near = [1 + rng.normal(0, 1e-4, 5_000), np.arange(1, 5_000) * np.pi / 2]
        anything = rng.integers(0, 1 << 64, 20_000, dtype=np.uint64).view(np.float64)
        return np.concatenate([corners, rng.permutation(np.r_[*ordinary, *near, anything])])

    with np.errstate(all="ignore"):
        corners = [each.ravel() for each in np.meshgrid(special, special)]
        given = [draw(each).astype(dtype) for each in corners[: exact.nin]]
        wanted = exact(*(each.astype(np.longdouble) for each in given)).astype(dtype)
    got = evaluate(name, given[0], True, *given[1:])
    is_finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~is_finite], wanted[~is_finite])
    got, wanted = got[is_finite], wanted[is_finite]
    assert (abs(got - wanted) <= 8 * np.spacing(abs(wanted) / 2) * 2).all()
    assert dtype is np.float32 or (np.signbit(got) == np.signbit(wanted)).all()


@pytest.mark.parametrize("vectorized", [False, True])
def test_results_that_can_be_exact_are(vectorized):
    counts = np.arange(1.0, 23)
    powers = evaluate("pow", np.full(22, 10.0), vectorized, counts)
    assert powers.tolist() == [10**n for n in range(1, 23)]
    assert (evaluate("pow", counts**4, vectorized, np.full(22, 0.25)) == counts).all()
    assert (evaluate("log2", 2**counts, vectorized) == counts).all()
