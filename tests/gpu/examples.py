"""Kernels and schedules that several GPU tests use."""

import numpy as np

import workbench as wb
from tests.support import assert_close, kernel, run_as_python
from workbench.runtime.arguments import example_arrays


def matmul(m, n, k, dtype="f32", total="f32", right="k, j"):
    shape = right.replace("k", str(k)).replace("j", str(n))
    return f"""
def matmul(A: {dtype}[{m}, {k}], B: {dtype}[{shape}], C: {total}[{m}, {n}]):
    for i, j in grid({m}, {n}):
        C[i, j] = 0
        for k in range({k}):
            C[i, j] += {total}(A[i, k]) * {total}(B[{right}])
"""


def scale(n, dtype="f32", offset=0):
    return f"""
def scale(A: {dtype}[{n + offset}], B: {dtype}[{n}]):
    for i in range({n}):
        B[i] = A[i + {offset}] * 2
"""


def row_sum(rows, length, dtype="f32"):
    return f"""
def row_sum(A: {dtype}[{rows}, {length}], S: {dtype}[{rows}]):
    for i in range({rows}):
        S[i] = 1
        for k in range({length}):
            S[i] += A[i, k]
"""


REVERSE = """
def reverse(A: f32[3, 40], B: f32[3, 40]):
    T: f32[3, 40]
    for b in range(3):
        for i in range(40):
            T[b, i] = A[b, i] + 1
        for j in range(40):
            B[b, j] = T[b, 39 - j]
"""


def reversal(scope):
    sch = wb.Schedule(kernel(REVERSE))
    sch.bind("b", "blockIdx.x")
    sch.bind("i", "threadIdx.x")
    sch.bind("j", "threadIdx.x")
    sch.set_scope("T", 0, scope)
    return sch


def spread(text, threads=32, lanes=1):
    sch = wb.Schedule(kernel(text))
    block, thread, lane = sch.split("i", [None, threads, lanes])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    return sch


def tiled(text, tile=8, depth=4, stages=1):
    """The textbook schedule: a thread for each element, and both tiles fetched together."""
    sch = wb.Schedule(kernel(text))
    result = sch.cache_write("C", 0, "local")
    i, j, k = sch.get_loops("C")
    (i_0, i_1), (j_0, j_1) = (sch.split(loop, [None, tile]) for loop in (i, j))
    k_0, _ = sch.split(k, [None, depth])
    sch.reorder(i_0, j_0, i_1, j_1)
    sch.reverse_compute_at(result, j_1)
    axes = ("blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x")
    for loop, axis in zip((i_0, j_0, i_1, j_1), axes, strict=True):
        sch.bind(loop, axis)
    for operand in (0, 1):
        fetch = sch.cache_read("C", operand, "shared")
        sch.compute_at(fetch, k_0)
        _, y, x = sch.split(sch.fuse(*sch.get_loops(fetch)[-2:]), [None, tile, tile])
        sch.bind(y, "threadIdx.y")
        sch.bind(x, "threadIdx.x")
        if stages > 1:
            sch.double_buffer(fetch, stages)
    return sch


def agrees(sch, text, target="emulator", arrays=None):
    """A schedule computes what Python does with the text. Gives the build."""
    arrays = example_arrays(kernel(text)) if arrays is None else arrays
    expected = [array.copy() for array in arrays]
    run_as_python(text, expected)
    run = wb.build(sch, target)
    run(*arrays)
    assert_close(arrays, expected)
    return run


def multiplies(sch, target="emulator"):
    """A schedule of a matrix product agrees with numpy. Gives the build."""
    run = wb.build(sch, target)
    a, b, c = example_arrays(run.kernel)
    run(a, b, c)
    b = b if b.shape == (a.shape[-1], c.shape[-1]) else b.T
    assert_close([c], [(a.astype(np.float64) @ b).astype(c.dtype)])
    return run
