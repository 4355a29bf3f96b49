import numpy as np
import pytest

from tests.schedule.primitives.kernels import CONV, MATMUL, refused, schedule
from tests.support import check


def test_a_matrix_product_needs_no_guards():
    sch = schedule(MATMUL)
    i = sch.get_loops("C")[0]
    sch.pad_einsum("C", [4, 1, 4])
    assert [block.name for block in sch.mod["matmul"].blocks] == ["A_pad", "B_pad", "C", "C_pad"]
    sch.split(i, [None, 4], disable_predication=True)
    check(sch, MATMUL, "C_pad: f32[12, 6]")


@pytest.mark.parametrize(
    ("start", "update"),
    [
        ("S[i] = -9.0", "max(S[i], A[i, k])"),
        ("S[i] = 1.0", "S[i] * A[i, k]"),
        ("S[i] = 0.0", "S[i] + exp(A[i, k])"),
        ("S[i] = 0.0", "S[i] + A[i, k] * W[i]"),
        ("S[i] = 0.0", "S[i] + A[i, k] * A[k, i]"),
        ("", "S[i] + A[i, k]"),
        ("", "S[i] + 1.0"),
    ],
)
def test_extra_steps_change_nothing(start, update):
    text = f"""
    def fold(A: f32[6, 6], W: f32[3], S: f32[3]):
        for i in range(3):
            {start}
            for k in range(5):
                S[i] = {update}
    """
    sch = schedule(text)
    sch.pad_einsum("S", [2, 4])
    values = -1 - np.arange(36, dtype="float32").reshape(6, 6) / 36
    check(sch, text, arrays=[values, np.array([1, np.inf, 2], "f"), np.ones(3, "f")])


def test_pad_refusals():
    refused(schedule(CONV), "not an einsum", "pad_einsum", "C", [4, 1, 1, 1])
    sch = schedule(MATMUL)
    refused(sch, "positive multiple", "pad_einsum", "C", [4, 4])
    refused(sch, "times the work", "pad_einsum", "C", [4096] * 3)
    sch.split("i", [2, 5])
    refused(sch, "reshaped", "pad_einsum", "C", [4, 1, 1])


@pytest.mark.parametrize("is_split", [False, True])
def test_decompose_padding(is_split):
    sch = schedule(CONV)
    loop = sch.split("P.x", [None, 5])[1] if is_split else "P.x"
    assert sch.can_decompose_padding("P", loop) is True
    assert sch.decompose_padding("P", loop).name == "P_pad_const"
    assert is_split or sch.get("P.x").extent == 10
    assert " else " not in sch.script()
    check(sch, CONV)


def test_decompose_refusals():
    sch = schedule(CONV)
    assert sch.can_decompose_padding("C", "C.x") is False
    refused(sch, "not of the form", "decompose_padding", "C", "C.x")
    refused(sch, "not under", "decompose_padding", "P", "C.x")
    sch.compute_at("P", "C.x")
    error = refused(sch, "also uses P", "decompose_padding", "P", "C.x")
    sch.decompose_padding("P", error.alternatives[0])
    check(sch, CONV)
