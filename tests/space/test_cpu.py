"""Default and sampled schedules are right, and are vector code, for every family of kernel."""

from random import Random

import pytest

import workbench as wb
from tests.proof.machine import Case
from tests.support import assert_close, kernel, run_as_python
from workbench import ops
from workbench.runtime.arguments import example_arrays
from workbench.space.catalog import postprocess, sketches

TARGET = wb.Target("cpu", threads=2)

WRITTEN = {
    "local_accumulator": """
def f(A: f32[13, 37], B: f32[37, 21], C: f32[13, 21]):
    for i, j in grid(13, 21):
        total = 0.0
        for k in range(37):
            total += A[i, k] * B[k, j]
        C[i, j] = tanh(total)""",
    "accumulate_in_place": """
def f(A: f32[13, 37], B: f32[37, 21], C: f32[13, 21]):
    for i, k, j in grid(13, 37, 21):
        C[i, j] += A[i, k] * B[k, j]""",
    "packed_weights": """
def f(X: f32[7, 7, 5], W: f32[3, 3, 3, 5, 16], Y: f32[5, 5, 40]):
    for y, x, o in grid(5, 5, 40):
        Y[y, x, o] = 0.0
        for r, q, c in grid(3, 3, 5):
            Y[y, x, o] += X[y + r, x + q, c] * W[o // 16, r, q, c, o % 16]""",
    "blur": """
def f(A: f32[23, 37], B: f32[21, 35]):
    T: f32[23, 35]
    for y, x in grid(23, 35):
        T[y, x] = A[y, x] + A[y, x + 1] + A[y, x + 2]
    for y, x in grid(21, 35):
        B[y, x] = T[y, x] + T[y + 1, x] + T[y + 2, x]""",
    "weighted_stencil": """
def f(A: f32[23, 37], W: f32[3], B: f32[21, 37]):
    for y, x in grid(21, 37):
        B[y, x] = W[0] * A[y, x] + W[1] * A[y + 1, x] + W[2] * A[y + 2, x]""",
    "attention": """
def f(Q: f32[2, 27, 9], K: f32[2, 19, 9], V: f32[2, 19, 9], Y: f32[2, 27, 9]):
    for b, i in grid(2, 27):
        E: f32[19]
        total = 0.0
        for j in range(19):
            score = 0.0
            for k in range(9):
                score += Q[b, i, k] * K[b, j, k]
            E[j] = exp(score)
            total += E[j]
        for d in range(9):
            mixed = 0.0
            for j in range(19):
                mixed += E[j] * V[b, j, d]
            Y[b, i, d] = mixed / total""",
    "column_scan": """
def f(A: f32[19, 35]):
    for j in range(35):
        for i in range(1, 19):
            A[i, j] = A[i, j] + A[i - 1, j]""",
    "triangular": """
def f(L: f32[19, 19], X: f32[19, 21], Y: f32[19, 21]):
    for i, j in grid(19, 21):
        Y[i, j] = 0.0
        for k in range(i + 1):
            Y[i, j] += L[i, k] * X[k, j]""",
    "time_steps": """
def f(A: f32[40]):
    B: f32[40]
    for t in range(3):
        for i in range(1, 39):
            B[i] = (A[i - 1] + A[i + 1]) / 2
        for i in range(1, 39):
            A[i] = B[i]""",
    "dot": """
def f(A: f32[301], B: f32[301], S: f32[()]):
    S[()] = 0.0
    for i in range(301):
        S[()] += A[i] * B[i]""",
    "n_body": """
def f(X: f32[37, 2], F: f32[37, 2]):
    for i in range(37):
        fx = 0.0
        fy = 0.0
        for j in range(37):
            dx = X[j, 0] - X[i, 0]
            dy = X[j, 1] - X[i, 1]
            w = 1 / (dx * dx + dy * dy + 0.1)
            fx += dx * w
            fy += dy * w
        F[i, 0] = fx
        F[i, 1] = fy""",
}

READY = {
    "matmul": lambda: ops.matmul(29, 37, 70),
    "batched_transposed": lambda: ops.matmul(9, 19, 33, batch=(3,), transpose_b=True),
    "transposed_a": lambda: ops.matmul(17, 9, 12, "f64", transpose_a=True),
    "skinny": lambda: ops.matmul(1, 70, 40),
    "skinny_transposed": lambda: ops.matmul(1, 21, 70, transpose_b=True, bias=True),
    "integer": lambda: ops.matmul(7, 19, 24, "i8", out_dtype="i32"),
    "bytes": lambda: ops.matmul(13, 32, 24, "i8", out_dtype="i32"),
    "shorts": lambda: ops.matmul(13, 16, 10, "i16", out_dtype="i32", transpose_b=True),
    "halves": lambda: ops.matmul(13, 19, 24, "f16", out_dtype="f32"),
    "fused": lambda: ops.matmul(20, 35, 9, bias=True, activation="relu"),
    "conv1d": lambda: ops.conv((2, 3, 21), 10, 3, padding=1),
    "conv2d": lambda: ops.conv2d(1, 4, 9, 11, 18, 3, padding=1, bias=True),
    "strided_last": lambda: ops.conv2d(2, 3, 9, 9, 20, 3, stride=2, padding=1, layout="NHWC"),
    "conv3d": lambda: ops.conv3d(1, 2, 4, 4, 10, 9, 2),
    "grouped": lambda: ops.conv2d(1, 4, 6, 10, 16, 3, groups=2),
    "depthwise": lambda: ops.conv2d(1, 20, 7, 7, 20, 3, padding=1, groups=20, layout="NHWC"),
    "dilated": lambda: ops.conv2d(1, 2, 9, 14, 9, 3, dilation=2),
    "conv_transposed": lambda: ops.conv2d_transpose(1, 3, 5, 6, 9, 3, stride=2),
    "max_pool": lambda: ops.max_pool((1, 3, 11, 21), 3, 2, 1),
    "avg_pool": lambda: ops.avg_pool((1, 6, 6, 19), 2, layout="NHWC"),
    "softmax": lambda: ops.softmax((3, 7, 45)),
    "softmax_down": lambda: ops.softmax((9, 21), 0),
    "layer_norm": lambda: ops.layer_norm((11, 70)),
    "transpose": lambda: ops.transpose((37, 43)),
    "row_sums": lambda: ops.reduce_sum((9, 77), 1),
    "column_sums": lambda: ops.reduce_sum((33, 29), 0),
}


def expected_for(name):
    made = kernel(WRITTEN[name]) if name in WRITTEN else READY[name]()
    arrays = example_arrays(made)
    expected = [array.copy() for array in arrays]
    if name in WRITTEN:
        run_as_python(WRITTEN[name], expected)
    else:
        wb.build(made)(*expected)  # The plain loops, which tests/ops holds against numpy.
    return made, arrays, expected


def assert_right(sch, arrays, expected):
    actual = [array.copy() for array in arrays]
    wb.build(sch, TARGET)(*actual)
    assert_close(actual, expected)


@pytest.mark.parametrize("name", [*WRITTEN, *READY])
def test_every_sketch_applies_and_is_right(name):
    made, arrays, expected = expected_for(name)
    sch = wb.default_schedule(made, TARGET)
    assert "vectorized" in sch.mod.script()
    assert_right(sch, arrays, expected)
    rng = Random(0)
    space = sketches(made, TARGET)
    for sketch in space * max(4 // len(space), 1):
        sch = wb.Schedule(made, verify_steps=False)
        sketch.apply(sch, sketch.sample(rng))
        postprocess(sch, TARGET)
        assert_right(sch, arrays, expected)


@pytest.mark.parametrize("first", [0, 160, 215])
def test_random_kernels_get_right_schedules(first):
    for number in range(first, first + 12):
        case = Case(number)
        case.check_numbers(wb.default_schedule(case.module, TARGET), check_bounds=False)
        case.check_numbers(wb.sample_schedules(case.module, TARGET, 1)[0], check_bounds=False)


@pytest.mark.parametrize("threads", [1, 2])
def test_products_of_bytes_use_the_dot_product(threads):
    made = ops.matmul(512, 512, 512, "i8", out_dtype="i32")
    assert "tensorize" in repr(wb.default_schedule(made, wb.Target("cpu", threads)).trace)


@pytest.mark.parametrize("name", ["transposed_a", "bytes", "halves"])
@pytest.mark.parametrize("place", ["block", "tile", "whole"])
def test_the_shared_operand_may_be_copied_anywhere(name, place):
    made, arrays, expected = expected_for(name)
    sketch = sketches(made, TARGET)[0]
    sch = wb.Schedule(made)
    sketch.apply(sch, {**sketch.default(), "0.copy": place})
    assert_right(sch, arrays, expected)


@pytest.mark.parametrize("arch", ["avx2", "avx512", "neon"])
def test_a_sum_in_a_shared_loop_is_scheduled_like_any_other(arch):
    made = kernel(WRITTEN["attention"].replace("19", "67"))  # Several vectors long on each CPU.
    steps = repr(wb.default_schedule(made, wb.Target("cpu", threads=2, arch=arch)).trace)
    assert "compose_reduction" in steps and "rfactor" in steps


@pytest.mark.parametrize("rows", [2, 3, 8])
def test_a_stencil_computes_neighbouring_rows_together(rows):
    made, arrays, expected = expected_for("blur")
    sketch = next(each for each in sketches(made, TARGET) if each.name == "nests-inlined")
    sch = wb.Schedule(made)
    sketch.apply(sch, {**sketch.default(), "0.tile_rows": rows})
    assert f"unrolled({rows})" in sch.mod.script()
    assert_right(sch, arrays, expected)


def test_a_dot_product_is_started_by_vector_code():
    target = wb.Target("cpu", threads=1, arch="avx2")
    sch = wb.default_schedule(ops.matmul(6, 16, 64, "i16", out_dtype="i32"), target)
    assert "tensorize" in repr(sch.trace)
    assert "store i32 0" not in wb.build(sch, target).source("llvm")


def test_samples_are_seeded_and_differ():
    made = ops.matmul(64, 64, 64)
    first, again = (wb.sample_schedules(made, TARGET, 6, seed=3) for _ in range(2))
    assert [sch.mod for sch in first] == [sch.mod for sch in again]
    assert len({sch.mod for sch in first}) == 6


def test_default_leaves_a_scheduled_nest_alone():
    sch = wb.Schedule(kernel(WRITTEN["blur"]))
    sch.split("T.x", [None, 5])
    finished = wb.default_schedule(sch, TARGET)
    assert finished.mod.kernels[0].body[0] == sch.mod.kernels[0].body[0]
    assert "vectorized" in finished.mod.script()
    assert len(sch.trace) == 1


def test_default_schedules_each_kernel_of_a_module():
    module = wb.Module({"a": ops.matmul(32, 32, 32), "b": ops.matmul(16, 48, 8)})
    assert all("vectorized" in each.script() for each in wb.default_schedule(module).mod.kernels)


@pytest.mark.parametrize(
    "arch, instruction", [("avx2", "vfmadd"), ("avx512", "zmm"), ("neon", "fmla")]
)
def test_register_tile_fits_each_vector_unit(arch, instruction):
    target = wb.Target("cpu", threads=1, arch=arch)
    assembly = wb.build(wb.default_schedule(ops.matmul(192, 192, 192), target), target).source(
        "asm"
    )
    assert assembly.count(instruction) >= target.processor.vector_registers // 2
