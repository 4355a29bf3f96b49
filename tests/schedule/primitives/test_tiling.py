from tests.schedule.primitives.kernels import BLUR, MATMUL, STENCIL, refused, schedule
from tests.support import check


def test_tile_with_tails():
    sch = schedule(MATMUL)
    loops = sch.tile(["i", "j"], [4, 4])
    assert sch.get_loops("C")[:4] == loops
    assert [each.name for each in loops] == ["i_0", "j_0", "i_1", "j_1"]
    sch.vectorize(loops[3])
    sch.parallel(sch.add_unit_loop(loops[0]))
    check(sch, MATMUL)


def test_a_skewed_stencil_is_tiled_and_runs_along_its_wavefront():
    sch = schedule(STENCIL)
    i, j = sch.get_loops("A")
    assert refused(sch, "would reverse", "tile", [i, j], [4, 4]).conflict
    rows, columns, _, _ = sch.tile([i, sch.skew(i, j)], [4, 4])
    refused(sch, "iteration", "parallel", rows)
    sch.reorder(sch.skew(rows, columns), rows)
    sch.parallel(rows)
    check(sch, STENCIL, "parallel(3)")


def test_skew_backwards_over_a_reduction():
    sch = schedule(MATMUL)
    sch.reorder(sch.skew("k", "j", -2), "j")
    check(sch, MATMUL)


def test_refusals():
    sch = schedule(BLUR)
    refused(sch, "one factor for each", "tile", ["B.i", "B.j"], [4])
    refused(sch, "not nested", "tile", ["B.i", "C.j"], [4, 4])
    refused(sch, "one inside the other", "skew", "B.i", "C.j")
    refused(sch, "the factor must", "skew", "B.i", "B.j", 0)
