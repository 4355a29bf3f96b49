import math

import numpy as np
import pytest

import workbench as wb

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def evaluate(name, x, vectorized=True):
    n = len(x)
    sch = wb.Schedule(
        wb.parse(f"def f(X: f32[{n}], Y: f32[{n}]):\n for i in range({n}): Y[i] = {name}(X[i])")
    )
    if vectorized:
        sch.vectorize("i")
    run, y = wb.build(sch), np.empty_like(x)
    assert f"@{name}f" not in run.source("llvm")
    run(x, y)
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
    with np.errstate(all="ignore"):
        expected = EXACT[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(evaluate(name, x, vectorized), expected)
