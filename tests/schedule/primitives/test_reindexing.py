import numpy as np
import pytest

from tests.schedule.primitives.kernels import BLUR, CONV, MATMUL, SCAN, refused, schedule
from tests.support import check

UPDATE = """
def update(A: f32[6, 6], S: f32[7]):
    for i in range(6):
        for k in range(i):
            S[i + 1] += A[i, k]
"""


def test_a_convolution_becomes_a_padded_matrix_product():
    sch = schedule(CONV)
    copies = [sch.reindex("C", side) for side in (("write", 0), ("read", 0), ("read", 1))]
    assert [each.name for each in copies] == ["C_reindex", "P_reindex_reindex", "W_reindex_reindex"]
    sch.transform_layout("C", ("read", 0), lambda x, r, c: (x, r * 3 + c))
    sch.transform_layout("C", ("read", 1), lambda f, r, c: (r * 3 + c, f))
    sch.transform_block_layout("C", lambda x, f, r, c: (x, f, r * 3 + c))
    sch.pad_einsum("C", [4, 4, 4])
    assert [sch.get(loop).extent for loop in sch.get_loops("C")] == [12, 4, 12]
    assert "if" not in sch.script().split('block("C")')[1].split("for ")[0]
    check(sch, CONV)


def test_reindex_under_a_shared_loop_and_under_a_condition():
    sch = schedule(CONV)
    sch.compute_at("P", sch.split("C.x", [None, 4])[0])
    sch.reindex("C", "P")
    sch.reindex("P", "A")
    check(sch, CONV)


def test_reindex_of_a_gather():
    text = """
    def gather(A: f32[5], X: i32[7], B: f32[7]):
        for i in range(7):
            B[i] = A[X[i]]
    """
    sch = schedule(text)
    sch.reindex("B", "A")
    arrays = [np.arange(5, dtype="float32"), np.arange(7, dtype="int32") % 5, np.zeros(7, "f")]
    check(sch, text, arrays=arrays)
    lazy = schedule(text.replace("A[X[i]]", "A[X[i]] if X[i] < 5 else 0.0"))
    assert not refused(lazy, "may skip", "reindex", "B", "A").is_certain


@pytest.mark.parametrize("text", [MATMUL, UPDATE])
def test_reindex_cache_with_tails(text):
    sch = schedule(text)
    sch.split("i", [None, 4])
    sch.split("k", [None, 4])
    block, maps = "S", ["lambda i, k: (k, i)", "lambda i, k: (i % 2, i // 2)"]
    if text is MATMUL:
        block, maps = "C", ["lambda i, j, k: (k, i)", "lambda i, j, k: (j, i)"]
    assert sch.reindex_cache_read(block, "A", "local", maps[0]).name == "A_local"
    sch.reindex_cache_write(block, 0, "local", maps[1])
    check(sch, text)


def test_reindex_refusals():
    refused(schedule(BLUR), "several elements", "reindex", "C", "B")
    refused(schedule(SCAN), "several elements", "reindex", "S", "S")
    sch = schedule(MATMUL)
    refused(sch, "share a place", "reindex_cache_read", "C", 0, "local", lambda i, j, k: (i,))
    refused(sch, "takes 2 iterators", "reindex_cache_read", "C", 0, "local", lambda i, k: (i, k))
    refused(sch, "reduction", "reindex_cache_write", "C", 0, "local", lambda i, j, k: (i, j, k))
    refused(schedule(UPDATE), "stale", "reindex_cache_read", "S", "S", "local", lambda i, k: (i,))
    unit = schedule(MATMUL.replace("range(9)", "range(1)"))
    refused(unit, "reduction", "reindex_cache_write", "C", 0, "local", lambda i, j, k: (k, j, i))
    refused(sch, "costly", "cache_index", "C", "global")


def test_cache_index():
    text = """
    def resize(A: f32[4, 3], B: f32[8, 7]):
        for i, j in grid(8, 7):
            B[i, j] = A[i // 2, (i + j) % 3]
    """
    sch = schedule(text)
    assert [block.name for block in sch.cache_index("B", "global")] == ["index_0", "index_1"]
    check(sch, text, "index_var_1: i32[8, 7]")
