import numpy as np
import pytest

import workbench as wb
from tests.support import kernel
from tests.tuner.helpers import ONE_THREAD, matmul
from workbench.runtime.arguments import example_arrays
from workbench.tuner import oracle as oracle_module
from workbench.tuner.oracle import Oracle


def oracle_for(text, given=None):
    parsed = kernel(text) if isinstance(text, str) else text
    return Oracle(parsed, given or [None] * len(parsed.params), ONE_THREAD)


def test_the_quickened_oracle_is_numpys_product(monkeypatch):
    monkeypatch.setattr(oracle_module, "LARGE_BLOCK", 1)
    quick = oracle_module.quickened(matmul(37))
    assert "vectorized" in quick.script() and "parallel" in quick.script()
    a, b, c = example_arrays(quick)
    wb.build(quick)(a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-4)


def test_one_missing_term_or_unwritten_element_is_wrong():
    oracle = oracle_for(matmul(128))
    a, b, c = oracle.arrays
    assert "elements differ" in oracle.mismatch()
    c[...] = a @ b
    assert oracle.mismatch() == ""
    c[5, 7] -= a[5, 127] * b[127, 7]
    assert oracle.mismatch().startswith("C[5, 7] is")
    c[5, 7] = np.nan
    assert oracle.mismatch().startswith("C[5, 7] is nan")


@pytest.mark.parametrize(("dtype", "size"), [("f32", 1 << 22), ("f16", 4096)])
def test_a_long_sum_may_be_more_exact_than_the_plain_loop(dtype, size):
    oracle = oracle_for(f"""
def total(A: {dtype}[{size}], S: {dtype}[1]):
    S[0] = 0.0
    for i in range({size}):
        S[0] += A[i] * A[i]
""")
    a, total = oracle.arrays
    total[0] = np.square(a.astype(np.float64)).sum()
    assert oracle.mismatch() == ""
    total[0] = 0.0
    assert oracle.mismatch()


def test_inputs_are_valid_for_logs_and_indices():
    oracle = oracle_for("""
def f(A: f32[8], P: i32[64], Q: i32[64], B: f32[64]):
    for i in range(64):
        B[i] = log(A[P[i] * Q[i]])
""")
    a, p, q, b = oracle.arrays
    b[...] = np.log(a[p * q])
    assert np.isfinite(b).all() and oracle.mismatch() == ""


def test_a_users_output_is_poisoned_unless_the_kernel_reads_it():
    given = [np.zeros(4, np.float32) for _ in range(3)]
    oracle = oracle_for("""
def f(A: f32[4], B: f32[4], C: f32[4]):
    for i in range(4):
        B[i] = A[i]
        C[i] += B[i]
""", given)  # fmt: skip
    assert oracle.is_in_place
    assert [bool(array.any()) for array in oracle.arrays] == [False, True, False]
    assert oracle.mismatch().startswith("B[0]")
