import pytest

import workbench as wb
from tests.support import kernel
from tests.ui.explorer.kernels import BLUR, MATMUL, matmul_of
from workbench.analysis.footprints import footprints, traffic, working_set
from workbench.analysis.walk import walk
from workbench.ir.tree import all_loops
from workbench.target import Processor

PROCESSOR = Processor("x86_64", "test", frozenset({"avx"}), (32 << 10, 512 << 10, 8 << 20))


def by_name(sch, loop):
    found = footprints(sch.mod.kernels[0])[sch.get(loop).id]
    return {each.buffer.name: each for each in found}


def strides(sch, loop):
    return {name: each.stride for name, each in by_name(sch, loop).items()}


def test_strides():
    sch = wb.Schedule(kernel(MATMUL))
    assert strides(sch, "k") == {"A": 1, "B": 64, "C": 0}
    fused = sch.fuse("i", "j")
    assert strides(sch, fused) == {"A": 0, "B": 1, "C": 1}
    assert not by_name(sch, fused)["B"].is_regular
    gather = "def f(A: f32[9], X: i32[4], B: f32[4]):\n for i in range(4):\n  B[i] = A[X[i]]"
    assert strides(wb.Schedule(kernel(gather)), "i") == {"A": None, "X": 1, "B": 1}


def test_a_temporary_counts_at_the_size_that_it_is_stored():
    sch = wb.Schedule(kernel(BLUR))
    sch.compute_at("X", "O.y")
    rows = by_name(sch, "O.y")["X"]
    assert (rows.box, rows.stride) == ((3, 256), 0)


def test_bytes_are_those_of_the_elements_touched():
    sch = wb.Schedule(kernel(matmul_of(8)))
    sch.split("i", [2, 4])
    sch.split("j", [4, 2])
    sch.reorder("i_1", "j_0", "k", "i_0", "j_1")
    (tiled,) = sch.mod.kernels
    iterations, _ = walk(tiled, 1000)
    for depth, loop in enumerate(all_loops(tiled)):
        first_run = [each for each in iterations if not any(each.loops[:depth])]
        touched = {element for each in first_run for element, _ in each.touches}
        assert sum(each.bytes for each in footprints(tiled)[loop.id]) == 4 * len(touched)


@pytest.mark.parametrize("loop, level", [("k", "L2"), ("j", "L3"), ("i", "memory")])
def test_a_column_takes_a_cache_line_for_each_element(loop, level):
    sch = wb.Schedule(kernel(matmul_of(1024)))
    assert working_set(list(by_name(sch, loop).values()), PROCESSOR)[1] == level


def test_tiling_cuts_the_traffic():
    sch = wb.Schedule(kernel(matmul_of(1024)))
    plain = traffic(sch.mod.kernels[0], 512 << 10)
    assert plain == pytest.approx(1024**3 * 4, rel=0.01)  # All of B, for each row of C.
    sch.reorder("k", "j")
    sch.tile(["i", "k", "j"], [64, 64, 64])
    assert traffic(sch.mod.kernels[0], 512 << 10) < plain / 20
    assert traffic(sch.mod.kernels[0], 1 << 30) == 3 * 1024**2 * 4
