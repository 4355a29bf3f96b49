import numpy as np
import pytest

from tests.schedule.primitives.kernels import CONV, MATMUL, SCAN, refused, schedule
from tests.support import check


@pytest.mark.parametrize(("part", "axis", "shape"), [(0, 0, "3, 10, 6"), (1, -1, "10, 6, 4")])
def test_tails_survive(part, axis, shape):
    sch = schedule(MATMUL)
    sch.split("i", [None, 4])
    factored = sch.split("k", [None, 4])[part]
    partial = sch.rfactor(factored, axis)
    assert [x.name for x in sch.get_loops(partial)] == ["i_0", "i_1", "j", "k_0", "k_1"]
    assert sch.get_loops("C")[-1] == factored
    sch.parallel(f"C_rf.k_{part}")
    check(sch, MATMUL, f"C_rf: f32[{shape}]")


@pytest.mark.parametrize(
    ("dtype", "start", "update"),
    [
        ("f32", "-9.0", "max(S[i], -abs(A[i, k]) - 1.0)"),
        ("f32", "9.0", "min(S[i], abs(A[i, k]) + 1.0)"),
        ("f32", "2.0", "S[i] * A[i, k]"),
        ("f32", "5.0", "S[i] - A[i, k]"),
        ("u8", "255", "S[i] & (A[i, k] | 200)"),
        ("i8", "-128", "max(S[i], A[i, k] | -128)"),
        ("i32", "3", "S[i] ^ A[i, k]"),
        ("boolean", "True", "S[i] and (A[i, k] or i > 0)"),
    ],
)
def test_every_combiner(dtype, start, update):
    text = f"""
    def fold(A: {dtype}[3, 7], S: {dtype}[3]):
        for i in range(3):
            S[i] = {start}
            for k in range(7):
                S[i] = {update}
    """
    sch = schedule(text)
    sch.rfactor(sch.split("k", [None, 9])[1], 1)
    check(sch, text)


def test_fused_reduction_with_a_producer_inside():
    sch = schedule(CONV)
    outer, inner = sch.split(sch.fuse("C.r", "C.c"), [None, 4])
    sch.compute_at("P", "C.f")
    sch.rfactor(inner, 0)
    check(sch, CONV)


def test_triangle_that_adds_to_old_values():
    text = """
    def lower(A: f32[6, 6], S: f32[5]):
        for i in range(6):
            for k in range(i):
                S[i - 1] += A[i, k]
    """
    sch = schedule(text)
    sch.rfactor("k", 0)
    check(sch, text)


def test_histogram_runs_in_parallel():
    text = """
    def histogram(X: i32[21], H: i32[5]):
        for i in range(21):
            H[X[i]] += 1
    """
    sch = schedule(text)
    sch.rfactor(sch.split("i", [2, None])[0], 0)
    sch.parallel("H_rf.i_0")
    check(sch, text, arrays=[np.arange(21, dtype="int32") % 5, np.ones(5, "int32")])


def test_refusals():
    sch = schedule(MATMUL)
    assert refused(sch, "not a reduction loop", "rfactor", "i", 0).alternatives == ["C.k"]
    refused(sch, "from -3 to 2", "rfactor", "k", 3)
    refused(sch, "serve both", "rfactor", sch.fuse("j", "k"), 0)
    refused(schedule(SCAN), "not a reduction loop", "rfactor", "i", 0)
    running = """
    def running(A: f32[5], S: f32[1], B: f32[5]):
        for k in range(5):
            S[0] += A[k]
            B[k] = S[0]
    """
    refused(schedule(running), "running value", "rfactor", "k", 0)
