import pytest

from tests.schedule.primitives.kernels import BLUR, CONV, DENSE, MATMUL, SCAN, refused, schedule
from tests.support import check

THREE = """
def three(A: f32[7, 5], B: f32[7, 5], C: f32[7, 5], D: f32[7, 5]):
    for i in range(1, 7):
        for j in range(5):
            B[i, j] = A[i, j] + 1.0
            C[i, j] = B[i - 1, j] * 2.0
            D[i, j] = C[i, j] + D[i - 1, j]
"""


def test_fission_frees_a_loop_to_run_in_parallel():
    sch = schedule(THREE)
    first, second, _ = sch.fission("i")
    sch.parallel(first)
    sch.parallel(second)
    check(sch, THREE)


def test_fission_at_one_place_then_merge():
    sch = schedule(THREE)
    assert len(sch.fission("i", after="C")) == 2
    check(sch, THREE)
    sch.merge("B.j", "D.j")
    assert sch.get_loops("B") == sch.get_loops("D")
    check(sch, THREE)


def test_fission_gives_a_scalar_an_element_for_each_iteration():
    text = """
    def norm(A: f32[4, 3, 5], B: f32[4, 3]):
        for i in range(1, 4):
            for j in range(3):
                total = 0.0
                for k in range(5):
                    total += A[i, j, k]
                B[i, j] = total * B[i - 1, j]
    """
    sch = schedule(text)
    sch.parallel(sch.fission("i")[0])
    check(sch, text, "[3, 3]")


def test_fission_refusals():
    sch = schedule(THREE.replace("A[i, j] + 1.0", "C[i - 1, j]"))
    error = refused(sch, "would reverse", "fission", "i")
    assert (error.conflict.buffer, error.conflict.element) == ("C", (1, 0))
    refused(sch, "comes after", "fission", "i", after="D")
    refused(sch, "not inside", "fission", "j", after="i")
    refused(schedule(MATMUL), "only one block", "fission", "i")


def test_merge_a_producer_with_its_consumer():
    sch = schedule(DENSE)
    sch.parallel(sch.merge("C.j", "Y.j"))
    check(sch, DENSE, "j_m")


def test_merge_refusals():
    refused(schedule(BLUR), "extents differ", "merge", "B.i", "C.i")
    refused(schedule(BLUR), "none of them inside", "merge", "B.i", "B.j")
    text = """
    def mirror(A: f32[6], B: f32[6], C: f32[6], D: f32[6]):
        for i in range(6):
            B[i] = A[i]
        for j in range(6):
            C[j] = B[5 - j]
        for k in range(6):
            D[k] = C[k]
    """
    assert refused(schedule(text), "once merged", "merge", "i", "j").conflict.buffer == "B"
    refused(schedule(text), "stands between", "merge", "i", "k")


@pytest.mark.parametrize(("text", "loop"), [(MATMUL, "k"), (SCAN, "i")])
def test_partition(text, loop):
    sch = schedule(text)
    loops = sch.loop_partition(loop, [2, 3])
    assert [sch.get(each).extent for each in loops][:2] == [2, 3]
    assert len(loops) == 3
    check(sch, text)


def test_peeling_drops_tails_and_border_tests():
    sch = schedule(CONV)
    sch.peel(sch.peel("P.x")[1], -1)
    assert " if " not in sch.script()
    sch.peel(sch.split("C.x", [None, 4])[0], -1)
    assert not sch.get("C").guards
    sch.peel("C.r")
    check(sch, CONV)


def test_partition_refusals():
    sch = schedule(MATMUL)
    refused(sch, "come to 11", "loop_partition", "i", [5, 6])
    refused(sch, "at most one None", "loop_partition", "i", [None, 2, None])
    refused(sch, "one part empty", "peel", "i", 10)
    refused(sch, "nothing runs", "peel", sch.split("j", [4, 3])[0], -1)
