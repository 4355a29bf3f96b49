"""Masked accesses of 8-bit and 16-bit elements on AVX2, which has no instructions for them."""

import ctypes
import mmap
import re

import numpy as np
import pytest

import workbench as wb

AVX2 = wb.Target("cpu", arch="avx2")
PAGE = mmap.PAGESIZE
TEXT = """
n = wb.sizes("n")

def f(A: {0}[n], B: {0}[n], C: {0}[n]):
    for i in range(n):
        if A[i] > 2 and B[i] > 1:
            C[i] = A[i] + B[i]
"""


def built(name):
    sch = wb.Schedule(wb.parse(TEXT.format(name)))
    sch.vectorize("i")
    return wb.build(sch, AVX2)


def fenced(dtype):
    """An array of two pages, between two that may not be touched."""
    whole = np.frombuffer(mmap.mmap(-1, 4 * PAGE), np.uint8)
    for page in (0, 3):
        start = ctypes.c_void_p(whole.ctypes.data + page * PAGE)
        assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(PAGE), 0) == 0
    return whole[PAGE : 3 * PAGE].view(dtype)


@pytest.mark.skipif(not AVX2.runs_here, reason="This CPU has no AVX2.")
@pytest.mark.parametrize("name, dtype", [("u8", np.uint8), ("i16", np.int16), ("f16", np.float16)])
def test_only_the_active_lanes_count_at_the_ends_of_pages(name, dtype):
    run, rng = built(name), np.random.default_rng(0)
    A, B, C = (fenced(dtype) for _ in range(3))
    for length in range(1, 100):
        for start in (0, (len(A) - length) // 2, len(A) - length):
            for each in (A, B, C):
                each[:] = rng.integers(0, 6, len(A))
            part, expected = slice(start, start + length), C.copy()
            expected[part] = np.where((A > 2) & (B > 1), A + B, C)[part]
            run(A[part], B[part], C[part])
            np.testing.assert_array_equal(C, expected)


@pytest.mark.parametrize("name", ["u8", "i16"])
def test_no_lane_has_a_branch_of_its_own(name):
    assembly = built(name).source("asm")
    assert "%ymm" in assembly and not re.search(r"vp(insr|extr)[bw]", assembly)
