"""Small kernels that several tests schedule, and steps written as text."""

import pytest

import workbench as wb
from tests.support import check


def scheduled(text, steps):
    """The schedule after calls such as `split('i', [None, 4]); vectorize('i_1')`."""
    sch = wb.Schedule(wb.parse(text))
    for step in filter(str.strip, steps.split(";")):
        eval(f"sch.{step.strip()}", {"sch": sch})
    return sch


def accepted(text, steps, contains=(), **options):
    sch = scheduled(text, steps)
    check(sch, text, contains, **options)
    return sch


def refused(text, steps, match):
    """The last of the steps is refused, and changes nothing."""
    earlier, _, last = steps.rpartition(";")
    sch = scheduled(text, earlier)
    module, trace = sch.mod, sch.trace.as_python()
    with pytest.raises(wb.ScheduleError, match=match) as caught:
        eval(f"sch.{last.strip()}", {"sch": sch})
    assert sch.mod == module and sch.trace.as_python() == trace
    return caught.value


def chain(n, used=None, is_output=False):
    declared = f"B: f32[{n}]"
    return f"""
def chain(A: f32[{n}], {declared + ", " if is_output else ""}C: f32[{used or n}]):
    {"" if is_output else declared}
    for i in range({n}):
        B[i] = A[i] * 2.0
    for j in range({used or n}):
        C[j] = B[j] + 1.0
"""


def row_sum(n, m):
    return f"""
def row_sum(A: f32[{n}, {m}], S: f32[{n}]):
    for i in range({n}):
        S[i] = 0.0
        for k in range({m}):
            S[i] += A[i, k]
"""


def matmul(n, m, depth):
    return f"""
def matmul(A: f32[{n}, {depth}], B: f32[{depth}, {m}], C: f32[{n}, {m}]):
    for i, j in grid({n}, {m}):
        C[i, j] = 0.0
        for k in range({depth}):
            C[i, j] += A[i, k] * B[k, j]
"""


def in_place(across):
    return f"""
def in_place(A: f32[6, 7]):
    for i in range(1, 6):
        for j in range(6):
            A[i, j] = A[i - 1, j + {across}] + 1.0
"""


PREFIX_SUM = """
def prefix_sum(A: f32[13], S: f32[13]):
    for i in range(1, 13):
        S[i] = S[i - 1] + A[i]
"""

DENSE = """
def dense(A: f32[7, 5], B: f32[5, 9], Y: f32[9, 7]):
    C: f32[7, 9]
    for i, j in grid(7, 9):
        C[i, j] = 0.0
        for k in range(5):
            C[i, j] += A[i, k] * B[k, j]
    for x, y in grid(7, 9):
        Y[y, x] = max(C[x, y], 0.0)
"""

BLUR = """
def blur(A: f32[11], C: f32[11]):
    B: f32[11]
    for i in range(11):
        B[i] = A[i] * 2.0
    for j in range(11):
        C[j] = (B[j - 1] if j > 0 else 0.0) + B[j] + (B[j + 1] if j < 10 else 0.0)
"""

GATHER = """
def gather(A: f32[7], idx: i32[19], B: f32[19]):
    for i in range(19):
        B[i] = A[idx[i]]
"""

HISTOGRAM = """
def histogram(idx: i32[5, 6], H: i32[4]):
    for i, j in grid(5, 6):
        H[idx[i, j]] += 1
"""

SOLVE = """
def solve(L: f64[6, 6], B: f64[6, 5], X: f64[6, 5]):
    for i, j in grid(6, 5):
        X[i, j] = B[i, j]
        for k in range(i):
            X[i, j] -= L[i, k] * X[k, j]
"""

JACOBI = """
def jacobi(A: f32[9]):
    B: f32[9]
    for t in range(3):
        for i in range(1, 8):
            B[i] = A[i - 1] + A[i + 1]
        for j in range(1, 8):
            A[j] = B[j]
"""
