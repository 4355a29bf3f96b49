"""Small kernels of awkward sizes, and two helpers, for the tests of primitives."""

import pytest

import workbench as wb

MATMUL = """
def matmul(A: f32[10, 9], B: f32[9, 6], C: f32[10, 6]):
    for i, j in grid(10, 6):
        C[i, j] = 0.0
        for k in range(9):
            C[i, j] += A[i, k] * B[k, j]
"""
DENSE = """
def dense(A: f32[6, 5], B: f32[5, 4], bias: f32[4], Y: f32[6, 4]):
    C: f32[6, 4]
    for i, j in grid(6, 4):
        C[i, j] = 0.0
        for k in range(5):
            C[i, j] += A[i, k] * B[k, j]
    for i, j in grid(6, 4):
        Y[i, j] = C[i, j] + bias[j]
"""
CONV = """
def conv(A: f32[10, 3], W: f32[3, 3, 4], C: f32[10, 4]):
    P: f32[12, 3]
    for x, c in grid(12, 3):
        P[x, c] = A[x - 1, c] if 1 <= x < 11 else 0.0
    for x, f in grid(10, 4):
        C[x, f] = 0.0
        for r, c in grid(3, 3):
            C[x, f] += P[x + r, c] * W[r, c, f]
"""
BLUR = """
def blur(A: f32[13, 9], C: f32[11, 7]):
    B: f32[13, 9]
    for i, j in grid(13, 9):
        B[i, j] = A[i, j] * 2.0
    for i, j in grid(11, 7):
        C[i, j] = B[i, j] + B[i + 1, j + 1] + B[i + 2, j + 2]
"""
SCAN = """
def scan(A: f32[9], S: f32[9]):
    for i in range(1, 9):
        S[i] = S[i - 1] + A[i]
"""
STENCIL = """
def stencil(A: f32[12, 12]):
    for i, j in grid(11, 10):
        A[i + 1, j + 1] = (A[i, j + 2] + A[i + 1, j] + A[i, j]) * 0.25
"""


def schedule(text):
    return wb.Schedule(wb.parse(text))


def refused(sch, match, name, *arguments, **named):
    """A step is refused for the expected reason, and leaves the schedule as it was."""
    state = sch.state
    with pytest.raises(wb.ScheduleError, match=match) as caught:
        getattr(sch, name)(*arguments, **named)
    assert sch.state is state
    assert caught.value.step == name
    return caught.value
