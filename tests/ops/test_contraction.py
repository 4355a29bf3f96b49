import numpy as np
import pytest

import workbench as wb
from tests.support import assert_close
from workbench.analysis.work import operations


def check(subscripts, shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.integers(-3, 4, shape), dtype) for shape in shapes]
    expected = np.asarray(np.einsum(subscripts, *arrays))
    result = np.ones(expected.shape, expected.dtype)
    wb.einsum(subscripts, *arrays)(*arrays, result)
    assert_close([result], [expected])


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bij,bjk->bik", [(2, 5, 7), (2, 7, 19)]),
        ("ij, jk", [(3, 4), (4, 5)]),
        ("bA", [(3, 4)]),
        ("ii", [(4, 4)]),
        ("iji->ij", [(3, 2, 3)]),
        ("ij->", [(3, 4)]),
        ("i,j->ji", [(3,), (4,)]),
        (",i", [(), (3,)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i...->...", [(3, 2), (3,)]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("ij,jk->ik", [(3, 0), (0, 2)]),
        ("ij,jk,kl,l->i", [(3, 4), (4, 5), (5, 6), (6,)]),
        ("i,i,i,j->j", [(3,), (3,), (3,), (2,)]),
    ],
)
def test_agrees_with_numpy(subscripts, shapes):
    check(subscripts, shapes)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8, np.int64, np.bool_])
def test_types(dtype):
    check("ij,jk->ik", [(3, 9), (9, 4)], dtype)


def test_shapes_serve_as_arrays_do():
    a, b = np.zeros((2, 3), np.int8), np.zeros((3, 4), np.int8)
    kernel = wb.einsum("ij,jk", (2, 3), [3, 4], dtype=wb.i8, out_dtype=wb.i32)
    assert kernel == wb.einsum("ij,jk", a, b, out_dtype="int32")
    assert [param.dtype for param in kernel.params] == [wb.i8, wb.i8, wb.i32]
    assert wb.parse(kernel.script()) == kernel


def test_a_chain_is_contracted_from_its_cheap_end():
    assert operations(wb.einsum("ij,jk,k->i", (64, 64), (64, 64), (64,))) <= 4 * 64 * 64


@pytest.mark.parametrize(
    ("subscripts", "operands", "message"),
    [
        ("ij,jk", [(2, 3)], "has 2 operands, but got 1"),
        ("ij,jk", [(2, 3), (4, 5)], "j has two sizes: 3 and 4"),
        ("ii", [(1, 3)], "two sizes"),
        ("ij", [(2,)], "1 axes"),
        ("i1", [(2, 2)], "letters"),
        ("i->k", [(2,)], "no operand has it"),
        ("i->ii", [(2,)], "twice"),
        ("...i->i", [(2, 2)], "needs a '...'"),
        ("i", [(-1,)], "not negative"),
        ("i", ["text"], "a shape such as"),
        ("i", [np.zeros(2, complex)], "dtype"),
        (None, [], "a string"),
    ],
)
def test_mistakes(subscripts, operands, message):
    with pytest.raises(wb.ArgumentError, match=message):
        wb.einsum(subscripts, *operands)
