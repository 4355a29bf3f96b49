"""Each ready kernel against numpy."""

import itertools
import math

import numpy as np
import pytest

import workbench as wb
from tests.support import assert_close
from workbench.runtime.arguments import example_arrays


def run(kernel, *inputs, scheduled=True):
    """The kernel's inputs, which are made up unless given, and then its output."""
    arrays = example_arrays(kernel)
    arrays[: len(inputs)] = inputs
    wb.build(wb.default_schedule(kernel) if scheduled else kernel, check_bounds=True)(*arrays)
    assert wb.parse(kernel.script()) == kernel
    return arrays


def agrees(actual, expected):
    assert_close([actual], [np.asarray(expected).astype(actual.dtype)])


def windows(x, size, stride, padding, dilation=1, fill=0.0):
    """`[n, c, *places, *taps]` of an input whose channels come first."""
    rank = x.ndim - 2
    x = np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(padding,) * 2] * rank, constant_values=fill)
    span = [(size - 1) * dilation + 1] * rank
    view = np.lib.stride_tricks.sliding_window_view(x, span, range(2, x.ndim))
    return view[(..., *[slice(None, None, stride)] * rank, *[slice(None, None, dilation)] * rank)]


def convolved(x, w, stride=1, padding=0, dilation=1, groups=1):
    rank, view = x.ndim - 2, windows(x, w.shape[-1], stride, padding, dilation)
    axes = [1, *range(rank + 2, 2 * rank + 2)], range(1, rank + 2)
    pairs = zip(np.split(view, groups, 1), np.split(w, groups), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, axes) for a, b in pairs], -1), -1, 1)


def test_matmul_is_the_plain_nest():
    assert wb.ops.matmul(3, 4, 5) == wb.parse("""
        def matmul(A: f32[3, 5], B: f32[5, 4], C: f32[3, 4]):
            for i, j in grid(3, 4):
                C[i, j] = 0.0
                for k in range(5):
                    C[i, j] += A[i, k] * B[k, j]
    """)


@pytest.mark.parametrize(("swap_a", "swap_b"), [*itertools.product([False, True], repeat=2)])
def test_batched_matmul_with_an_epilogue(swap_a, swap_b):
    options = {"transpose_a": swap_a, "transpose_b": swap_b, "bias": True, "activation": "relu"}
    a, b, bias, c = run(wb.ops.matmul(7, 19, 5, batch=2, **options))
    agrees(c, np.maximum((a.mT if swap_a else a) @ (b.mT if swap_b else b) + bias, 0))


def test_matmul_sums_in_the_type_of_its_output():
    a, b = np.full((2, 9), 100, np.int8), np.full((9, 3), -100, np.int8)
    assert (run(wb.ops.matmul(2, 3, 9, "i8", out_dtype="i32"), a, b)[2] == -90_000).all()


def test_long_f16_sums_are_taken_in_f32():
    ones = np.ones((1, 4096), np.float16)
    assert run(wb.ops.reduce_sum((1, 4096), dtype="f16"), ones, scheduled=False)[1] == 4096
    assert run(wb.ops.matmul(1, 1, 4096, "f16"), ones, ones.T.copy(), scheduled=False)[2] == 4096


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("filters", "stride", "padding", "dilation", "groups"),
    [(5, 1, 0, 1, 1), (6, 2, 1, 1, 2), (4, 1, 2, 2, 4), (8, 2, 1, 1, 4)],
)
def test_conv2d(layout, filters, stride, padding, dilation, groups):
    settings = stride, padding, dilation, groups
    x, w, bias, y = run(wb.ops.conv2d(2, 4, 7, 9, filters, 3, *settings, layout=layout, bias=True))
    if layout == "NHWC":
        x, w, y = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), y.transpose(0, 3, 1, 2)
    agrees(y, convolved(x, w, *settings) + bias[:, None, None])


def test_conv1d_and_conv3d():
    for kernel in (wb.ops.conv1d(1, 3, 11, 4, 3, 2, 1), wb.ops.conv3d(1, 2, 4, 5, 6, 3, 3, 2, 1)):
        x, w, y = run(kernel)
        agrees(y, convolved(x, w, 2, 1))


def test_transposed_convolution_is_the_adjoint_of_a_convolution():
    x, w, y = run(wb.ops.conv2d_transpose(1, 4, 4, 5, 6, 3, 2, 1, groups=2, output_padding=1))
    probe = np.random.default_rng(0).normal(size=(1, 6, 8, 10))
    assert (y * probe).sum() == pytest.approx((convolved(probe, w, 2, 1, groups=2) * x).sum(), 1e-4)


def test_pooling():
    negative = -np.random.default_rng(0).random((1, 3, 7, 8), np.float32)
    y = run(wb.ops.max_pool((1, 3, 7, 8), 3, 2, 1), negative)[1]
    agrees(y, windows(negative, 3, 2, 1, fill=-np.inf).max((-1, -2)))
    for counted, fill in ((True, 0.0), (False, np.nan)):
        x, y = run(wb.ops.avg_pool((1, 3, 7, 8), 3, 2, 1, count_padding=counted))
        agrees(y, np.nanmean(windows(x, 3, 2, 1, fill=fill), (-1, -2)))


def test_softmax_of_large_values_and_of_minus_infinity():
    x = np.array([[1000, 1001, 999], [0, -np.inf, 0], [-30, 0, -40]], np.float32)
    powers = np.exp(x.astype(np.float64) - x.max(1, keepdims=True))
    expected = powers / powers.sum(1, keepdims=True)
    agrees(run(wb.ops.softmax((3, 3)), x)[1], expected)
    with np.errstate(divide="ignore"):
        logarithms = np.log(expected)
    np.testing.assert_allclose(run(wb.ops.softmax((3, 3), log=True), x)[1], logarithms, 1e-2)


def test_layer_norm_of_values_far_from_zero():
    x = (1e5 + np.random.default_rng(0).normal(size=(3, 768))).astype(np.float32)
    _, gamma, beta, y = run(wb.ops.layer_norm((3, 768)), x)
    rest = x - x.mean(1, np.float64, keepdims=True)
    agrees(y, rest / np.sqrt(rest.var(1, keepdims=True) + 1e-5) * gamma + beta)


def test_relu_keeps_nan():
    x = np.array([np.nan, -1, 2] * 7, np.float32)
    np.testing.assert_array_equal(run(wb.ops.relu(21), x)[1], np.maximum(x, 0))


@pytest.mark.parametrize(
    ("make", "oracle"),
    [
        (lambda o: o.gelu(9), lambda x: [v / 2 * (1 + math.erf(v / 2**0.5)) for v in x]),
        (lambda o: o.activation("silu", (2, 5)), lambda x: x / (1 + np.exp(-x))),
        (
            lambda o: o.rms_norm((2, 9)),
            lambda x, g: x * g / ((x * x).mean(1) + 1e-5)[:, None] ** 0.5,
        ),
        (lambda o: o.reduce((3, 4, 5), (0, 2), combiner="mean"), lambda x: x.mean((0, 2))),
        (lambda o: o.reduce((3, 4), None, "i32", combiner="min"), np.min),
        (lambda o: o.reduce_sum((3, 0)), lambda x: x.sum(1)),
        (lambda o: o.argmax((4, 30), dtype="i8"), lambda x: x.argmax(1)),
        (lambda o: o.add((3, 1, 5), (4, 1)), np.add),
        (lambda o: o.transpose((3, 4, 5), (2, 0, 1)), lambda x: x.transpose(2, 0, 1)),
        (lambda o: o.concat([(2, 3), (2, 9)], 1), np.hstack),
        (lambda o: o.gather((3, 7), (2, 2), 1), lambda x, i: np.take(x, i, 1)),
    ],
)
def test_other_kernels(make, oracle):
    *inputs, output = run(make(wb.ops))
    agrees(output, oracle(inputs) if oracle is np.hstack else oracle(*inputs))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda o: o.matmul(4, -1, 4), "whole numbers"),
        (lambda o: o.matmul(4, 4, 4, "complex64"), "dtype"),
        (lambda o: o.matmul(4, 4, 4, activation="step"), "Unknown activation"),
        (lambda o: o.softmax((4, 4), 2), "no axis 2"),
        (lambda o: o.softmax(4, dtype="i32"), "dtype"),
        (lambda o: o.conv2d(1, 4, 8, 8, 6, 3, groups=3), "must divide"),
        (lambda o: o.conv2d(1, 4, 2, 2, 6, 3), "does not fit"),
        (lambda o: o.conv2d(1, 4, 8, 8, 6, 3, stride=0), "at least 1"),
        (lambda o: o.conv2d(1, 4, 8, 8, 6, 3, layout="CHWN"), "layout"),
        (lambda o: o.add((3, 4), (5,)), "do not broadcast"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(wb.ArgumentError, match=message):
        make(wb.ops)
