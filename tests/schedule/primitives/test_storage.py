import pytest

import workbench as wb
from tests.schedule.primitives.kernels import BLUR, MATMUL, refused, schedule
from tests.support import check


def test_scope_and_alignment():
    sch = schedule(BLUR)
    sch.set_scope("B", 0, "local")
    sch.storage_align("B", 0, -2, 16, 3)
    check(sch, BLUR, 'B_local: f32[13, 9] = alloc(scope="local", align=[[0, 16, 3]])')
    refused(sch, "an argument", "set_scope", "C", 0, "local")
    refused(sch, "not a storage scope", "set_scope", "B", 0, "fast")
    refused(sch, "2 axes", "storage_align", "B", 0, 2, 16, 0)
    refused(sch, "the factor", "storage_align", "B", 0, 0, 0, 0)


@pytest.mark.parametrize(("tile", "rows"), [(None, 3), ([4, 3], 6)])
def test_a_rolling_buffer_is_small_and_computes_each_element_once(tile, rows):
    sch = schedule(BLUR)
    loop = sch.tile(["C.i", "C.j"], tile)[1] if tile else "C.i"
    sch.compute_at("B", loop)
    sch.rolling_buffer("B", 0)
    check(sch, BLUR, f"B: f32[{rows}, 9]")
    block, loops = sch.get("B"), [sch.get(each).var for each in sch.get_loops("B")]
    points = [dict(zip(loops, p, strict=True)) for p in wb.grid(*(v.extent for v in loops))]
    assert sum(all(g.evaluate(p) >= 0 for g in block.guards) for p in points) <= 13 * 9
    refused(sch, "iteration", "parallel", sch.get_loops("B")[0])


def test_rolling_refusals():
    sch = schedule(BLUR)
    refused(sch, "no loop slides", "rolling_buffer", "B", 0)
    sch.compute_at("B", "C.i")
    sch.parallel("C.i")
    refused(sch, "parallel", "rolling_buffer", "B", 0)


def test_prefetch_reaches_the_machine_code():
    sch = schedule(MATMUL)
    sch.vectorize("j")
    sch.prefetch("i", "A", 2)
    sch.prefetch("k", "B", 100)
    sch.prefetch("j", "C")
    check(sch, MATMUL)
    assert wb.build(sch).source("llvm").count("call void @llvm.prefetch") >= 3
    assert refused(sch, "does not step", "prefetch", "i", "B").alternatives == ["C", "A"]
    refused(sch, "the distance", "prefetch", "i", "A", 0)


@pytest.mark.parametrize(("limit", "loops"), [(0, 3), (16, 2), (64, 1)])
def test_automatic_unrolling(limit, loops):
    sch = schedule(MATMUL)
    sch.annotate("i", "pragma_auto_unroll_max_step", limit)
    check(sch, MATMUL)
    assert wb.build(sch).source("llvm").count(" = phi i64") == loops


SQUARES = """
def f(A: i8[9], idx: u8[9], C: i32[9], D: i8[9]):
    T: i8[9]
    U: u8[9]
    for i in range(9):
        T[i] = A[i] * A[i]
        U[i] = idx[i] % 9
    for j in range(9):
        C[j] = i32(T[j]) * 1000
        D[j] = T[j] * T[j] // 3 + A[U[j]]
"""


@pytest.mark.parametrize("dtype", ["i16", "i32", "f32"])
def test_a_widened_temporary_still_wraps_as_it_did(dtype):
    sch = schedule(SQUARES)
    sch.set_dtype("T", 0, dtype)
    check(sch, SQUARES, f"T: {dtype}[9]")


def test_widening_refusals():
    sch = schedule(SQUARES)
    assert "i16" in refused(sch, "holds every i8", "set_dtype", "T", 0, "u8").alternatives
    refused(sch, "holds every i8", "set_dtype", "T", 0, "huge")
    refused(sch, "an argument", "set_dtype", "C", 0, "i64")
    refused(sch, "takes an index from U", "set_dtype", "U", 0, "i32")
    sch = schedule(MATMUL)
    sch.cache_write("C")
    refused(sch, "one plain store", "set_dtype", "C", 0, "f64")
