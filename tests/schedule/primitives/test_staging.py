import pytest

from tests.schedule.primitives.kernels import DENSE, MATMUL, SCAN, refused, schedule
from tests.support import check


@pytest.mark.parametrize("loop", ["i_0", "k_0"])
def test_read_at_and_write_at(loop):
    sch = schedule(MATMUL)
    sch.split("i", [None, 4])
    sch.split("k", [None, 4])
    assert sch.read_at(loop, "C", 0, "local").name == "A_local"
    assert sch.write_at(loop, "C", 0, "local").name == "C_local"
    check(sch, MATMUL)


def test_cache_inplace():
    sch = schedule(SCAN)
    refused(sch, "does not write A", "cache_inplace", "S", "A", "local")
    into, out = sch.cache_inplace("S", 0, "local")
    assert (sch.get(into).buffer.name, sch.get(out).buffer.name) == ("S_local", "S")
    check(sch, SCAN)


def test_a_bias_becomes_the_start_of_the_sum():
    sch = schedule(DENSE)
    sch.fuse_reduction_epilogue("C", "Y")
    assert not sch.mod["dense"].temporaries
    check(sch, DENSE)


@pytest.mark.parametrize("value", ["max(C[i, j] + bias[j], 0.0)", "C[5 - i, j] + bias[j]"])
def test_other_epilogues_never_see_partial_sums(value):
    text = DENSE.replace("C[i, j] + bias[j]", value)
    sch = schedule(text)
    sch.fuse_reduction_epilogue("C", "Y")
    assert len(sch.mod["dense"].body) == 1
    check(sch, text)


def test_refusals():
    sch = schedule(DENSE.replace("C[i, j] + bias[j]", "exp(C[i, j])"))
    refused(sch, "not under", "read_at", "Y.i", "C", 0, "local")
    refused(sch, "not a reduction", "fuse_reduction_epilogue", "Y", "C")
    refused(sch, "does not read", "fuse_reduction_epilogue", "C", "C")
    sch.reorder("k", "C.i")
    refused(sch, "whole nest", "fuse_reduction_epilogue", "C", "Y")
    refused(sch, "change the results", "unsafe_set_dtype", "C", 0, "float16")
    refused(sch, "less than it does", "unsafe_hide_buffer_access", "C", "read", [0])
    refused(sch, "nothing has proved", "annotate_buffer_access", "C", 0, "read", lambda i: i)
