from tests.schedule.primitives.kernels import CONV, MATMUL, STENCIL, refused, schedule
from tests.support import check


def test_new_iterators_may_leave_spatial_gaps():
    sch = schedule(MATMUL)
    sch.reorder_block_iter_var("C", [2, 0, 1])
    sch.split("j", [None, 4])
    sch.transform_block_layout("C", lambda k, i, j: (i // 4, 8 - k, j, i % 4))
    assert [sch.get(loop).extent for loop in sch.get_loops("C")] == [3, 9, 6, 4]
    check(sch, MATMUL)


def test_refusals():
    sch, step = schedule(MATMUL), "transform_block_layout"
    refused(sch, "once", "reorder_block_iter_var", "C", [0, 0, 1])
    refused(sch, "mix spatial", step, "C", lambda i, j, k: (i, j * 9 + k))
    refused(sch, "share a place", step, "C", lambda i, j, k: (i + j, k))
    refused(sch, "gaps", step, "C", lambda i, j, k: (i, j, k // 4, k % 4))
    assert not refused(schedule(STENCIL), "order of", step, "A", lambda i, j: (j, i)).is_certain
    sch = schedule(CONV)
    sch.compute_at("P", "C.x")
    refused(sch, "shares the loop", step, "P", lambda x, c: (c, x))
