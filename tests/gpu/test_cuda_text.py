"""The CUDA text itself: run as C++ against numpy, on a device too, and compiled by NVRTC."""

from random import Random

import numpy as np
import pytest

import workbench as wb
from tests.gpu.examples import agrees, matmul, multiplies, row_sum, scale, spread, tiled
from tests.support import assert_close, kernel
from workbench.backends.cuda.nvrtc import compile_cuda
from workbench.ir.operators import MATH
from workbench.runtime.arguments import example_arrays
from workbench.space.catalog import sketches

SM_80 = wb.Target("cuda", arch="sm_80")


@pytest.mark.parametrize("stages", [1, 3])
def test_tiles_with_tails(any_gpu, stages):
    multiplies(tiled(matmul(13, 10, 21), stages=stages), "cuda")


def test_more_shared_memory_than_can_be_declared(any_gpu):
    run = multiplies(tiled(matmul(8, 8, 1024), depth=1024), "cuda")
    assert "extern __shared__" in run.source("cuda")


@pytest.mark.parametrize("types", [("f32", "f32"), ("f16", "f16"), ("f16", "f32"), ("i8", "i32")])
@pytest.mark.parametrize("sizes", [(32, 64, 48), (37, 21, 40)])
def test_sampled_products(any_gpu, types, sizes):
    (sch,) = wb.sample_schedules(kernel(matmul(*sizes, *types)), SM_80, 1, seed=sum(sizes))
    multiplies(sch, "cuda")


@pytest.mark.parametrize("dtype, threads", [("f32", 64), ("f16", 16), ("i8", 32), ("i64", 7)])
def test_shuffles(any_gpu, dtype, threads):
    sch = wb.Schedule(kernel(row_sum(3, 70, dtype)))
    sch.bind("i", "blockIdx.x")
    sch.bind(sch.split("k", [None, threads])[1], "threadIdx.x")
    agrees(sch, row_sum(3, 70, dtype), "cuda")


def formulas(dtype, expressions):
    lines = "".join(f"  Y[{n}, i] = {text}\n" for n, text in enumerate(expressions))
    params = f"A: {dtype}[64], B: {dtype}[64], Y: {dtype}[{len(expressions)}, 64]"
    return f"def f({params}):\n for i in range(64):\n" + lines.replace("$1", "A[i]").replace(
        "$2", "B[i]"
    )


def all_pairs(text, values):
    a, b, y = example_arrays(kernel(text))
    a[...], b[...] = (
        each.reshape(-1) for each in np.meshgrid(*[np.array(values).astype(a.dtype)] * 2)
    )
    return [a, b, y]


@pytest.mark.parametrize("dtype", ["i8", "u8", "i32", "i64"])
def test_integer_corner_cases(any_gpu, dtype):
    expressions = [f"$1 {sign} $2" for sign in ("+", "-", "*", "//", "%", "<<", ">>", "^", "<")]
    expressions += [
        "-$1",
        "abs($1)",
        "min($1, $2)",
        "$1 * $2 // 3",
        "A[(i - 5) // 3 + 2]",
        "A[(i - 5) % 3]",
    ]
    text = formulas(dtype, expressions)
    low, high = getattr(wb, dtype).limits
    for target in ("cuda", "emulator"):
        agrees(spread(text), text, target, all_pairs(text, [0, 1, -1, 3, -7, 40, low, high]))


@pytest.mark.parametrize("dtype", ["f16", "f32", "f64"])
def test_float_corner_cases(any_gpu, dtype):
    expressions = ["max($1, $2)", "min($1, $2)", "max($1, 0.0)", "$1 / $2", "$1 // $2", "$1 % $2"]
    expressions += [
        "-$1 - -2.5",
        "abs($1)",
        "$1 if $1 != $2 else -inf",
        "f64($1) * 1.1",
        "i32(i) - 9",
    ]
    expressions += [
        f"{name}({', '.join(['$1', '$2 * 3'][:count])})" for name, (count, _) in MATH.items()
    ]
    text = formulas(dtype, expressions)
    for target in ("cuda", "emulator"):
        agrees(
            spread(text),
            text,
            target,
            all_pairs(text, [0, 0.5, -0.75, 2, -3, np.inf, -np.inf, np.nan]),
        )


def test_names_stay_names(any_gpu):
    text = """
def f(float: f32[8], threadIdx: f32[8], thread_x: f32[8], é: f32[8], wb_half: f32[8]):
    for int in range(8):
        wb_half[int] = exp(float[int]) + threadIdx[int] + thread_x[int] + é[int]
"""
    module = wb.Module({"a */ \\\n#error": kernel(text)})
    agrees(wb.default_schedule(module, SM_80), text, "cuda")


def test_offsets_past_two_billion_are_64_bit():
    text = "def f(A: u8[70000, 40000]):\n for i, j in grid(70000, 40000):\n  A[i, j] = 1"
    run = wb.build(wb.default_schedule(kernel(text), SM_80), "emulator")
    assert "LL" in run.source("cuda")
    assert "LL" not in wb.build(spread(scale(64)), "emulator").source("cuda")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_nvrtc_reports_resources(nvrtc, arch):
    run = wb.build(tiled(matmul(16, 16, 16), stages=2), wb.Target("cuda", arch=arch))
    (used,) = run.resources
    assert (used.shared_bytes, used.spill_bytes) == (512, 0) and 8 < used.registers < 64
    assert f".target {arch}" in run.source("ptx") and "registers" in repr(run)


def test_spills_are_reported(nvrtc):
    sch = wb.Schedule(kernel(scale(1024 * 96)))
    thread, inner = sch.split("i", [1024, 96])
    copy = sch.cache_read("B", 0, "local")
    sch.compute_at(copy, thread)
    sch.bind(thread, "threadIdx.x")
    text = wb.build(sch, "emulator").source("cuda").replace("__restrict__", "")
    assert compile_cuda(text, "sm_80").resources[0].spill_bytes > 0


def test_an_unknown_architecture_lists_the_known_ones(nvrtc):
    with pytest.raises(wb.BuildError, match="sm_35.*sm_80"):
        wb.build(spread(scale(8)), wb.Target("cuda", arch="sm_35"))


@pytest.mark.parametrize("types", [("f16", "f16"), ("f16", "f32"), ("i8", "i32")])
def test_every_group_has_mma_instructions(nvrtc, types):
    product = kernel(matmul(40, 24, 32, *types))
    for sketch, arch in zip(sketches(product, SM_80), ["sm_80", "sm_90"] * 2, strict=True):
        sch = wb.Schedule(product, verify_steps=False)
        sketch.apply(sch, sketch.sample(Random(0)))
        assert "mma.sync" in wb.build(sch, wb.Target("cuda", arch=arch)).source("ptx")


def test_the_text_of_a_module_compiles_as_one(nvrtc):
    module = wb.Module({"a": wb.ops.softmax((4, 40), dtype=wb.f16), "b": wb.ops.relu((9,), wb.f16)})
    text = wb.build(wb.default_schedule(module, SM_80), "emulator").source("cuda")
    assert len(compile_cuda(text, "sm_80").resources) == 2


def test_softmax_of_large_values_and_minus_infinity(any_gpu):
    run = wb.build(wb.default_schedule(wb.ops.softmax((5, 77)), SM_80), "cuda")
    x, y = example_arrays(run.kernel)
    x += 1000
    x[2, :40] = -np.inf
    run(x, y)
    powers = np.exp(x.astype(np.float64) - 1000)
    assert_close([y], [(powers / powers.sum(1, keepdims=True)).astype(np.float32)])


def test_global_memory_is_read_again_after_a_barrier(any_gpu):
    text = """
def f(B: f64[10], C: f64[10]):
    for t in range(2):
        for i in range(10):
            C[i] = B[i] + B[(i + t) % 10]
        for j in range(10):
            B[j] = C[9 - j]
"""
    sch = wb.Schedule(kernel(text))
    sch.unroll("i")
    sch.bind("j", "threadIdx.x")
    assert "__restrict__" not in agrees(sch, text, "cuda").source("cuda")
