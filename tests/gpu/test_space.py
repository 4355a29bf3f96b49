"""Default GPU schedules and sampled candidates, in the emulator."""

import numpy as np
import pytest

import workbench as wb
from tests.gpu.examples import agrees, matmul, multiplies, row_sum, scale, spread
from tests.proof import examples
from tests.support import assert_close, kernel
from workbench.runtime.arguments import example_arrays
from workbench.space.catalog import sketches
from workbench.space.gpu import TensorCoreRule

EMULATOR = wb.Target("emulator")
ops = wb.ops

PROGRAMS = {
    **{
        x: getattr(examples, x)
        for x in ("PREFIX_SUM", "DENSE", "BLUR", "GATHER", "HISTOGRAM", "JACOBI")
    },
    "scalar": "def f(A: f32[()], B: f32[()]):\n B[()] = A[()] + 1",
    "empty": "def f(A: f32[0, 3]):\n for i, j in grid(0, 3):\n  A[i, j] = 1",
    "in place": "def f(A: f32[19, 9], B: f32[9, 17], C: f32[19, 17]):\n"
    " for i, j, k in grid(19, 17, 9):\n  C[i, j] += A[i, k] * B[k, j]",
    "min-plus": "def f(A: f32[19, 9], B: f32[9, 17], C: f32[19, 17]):\n for i, j in grid(19, 17):\n"
    "  C[i, j] = inf\n  for k in range(9):\n   C[i, j] = min(C[i, j], A[i, k] + B[k, j])",
    "locals": "def f(A: f32[5, 40], B: f32[5, 40]):\n for i in range(5):\n  total = 0.0\n"
    "  for k in range(40):\n   total += A[i, k]\n"
    "  for j in range(40):\n   B[i, j] = A[i, j] - total",
    "triangle": "def f(A: f32[9, 9], S: f32[9]):\n for i in range(9):\n  S[i] = 0.0\n"
    "  for k in range(i):\n   S[i] += A[i, k]",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_kernel_gets_bound(name):
    text = PROGRAMS[name]
    for sch in [
        wb.default_schedule(kernel(text), EMULATOR),
        *wb.sample_schedules(kernel(text), EMULATOR, 2),
    ]:
        agrees(sch, text)


WORKLOADS = {
    "batched": lambda: ops.matmul(20, 33, 18, batch=(2, 2), transpose_a=True, transpose_b=True),
    "dense": lambda: ops.matmul(37, 24, 29, bias=True, activation="relu"),
    "batched i8": lambda: ops.matmul(20, 32, 48, wb.i8, batch=(3,), out_dtype=wb.i32, bias=True),
    "convolution": lambda: ops.conv2d(2, 3, 9, 9, 17, 3, stride=2, padding=1, bias=True),
    "convolution f16": lambda: ops.conv2d(
        1, 8, 7, 7, 16, 3, padding=1, dtype=wb.f16, layout="NHWC"
    ),
    "grouped f16": lambda: ops.conv2d(2, 8, 5, 5, 12, 3, padding=1, groups=2, dtype=wb.f16),
    "softmax": lambda: ops.softmax((3, 5, 67)),
    "softmax of columns": lambda: ops.softmax((33, 20), axis=0),
    "layer norm": lambda: ops.layer_norm((9, 130)),
    "pool": lambda: ops.max_pool((1, 3, 9, 9), 3, 2, 1),
    "long sum": lambda: ops.reduce_sum((2, 70001), 1),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_candidates_agree_with_the_plain_loops(name):
    workload = WORKLOADS[name]()
    expected = example_arrays(workload)
    wb.build(workload, "cpu")(*expected)
    for sch in [
        wb.default_schedule(workload, EMULATOR),
        *wb.sample_schedules(workload, EMULATOR, 3),
    ]:
        arrays = example_arrays(workload)
        wb.build(sch, EMULATOR)(*arrays)
        assert_close(arrays, expected)
        assert ("tensorize" in sch.script()) == name.endswith(("f16", "i8"))
    again = wb.Schedule(workload, verify_steps=False)
    wb.Trace.from_python(sch.trace.as_python()).apply_to_schedule(again)
    assert again.mod == sch.mod == wb.parse(sch.script())


@pytest.mark.parametrize(
    "name", ["dense", "convolution", "convolution f16", "softmax", "layer norm"]
)
def test_the_default_is_one_launch(name):
    sch = wb.default_schedule(WORKLOADS[name](), EMULATOR)
    assert len(wb.build(sch, EMULATOR).program.launches) == 1


def test_a_module_that_is_scheduled_in_part_builds():
    texts = {"done": scale(64), "sum": row_sum(3, 50), "product": matmul(17, 17, 17)}
    sch = wb.Schedule(wb.Module({name: kernel(text) for name, text in texts.items()}))
    sch.work_on("done")
    spread(scale(64), threads=2).trace.apply_to_schedule(sch)
    with pytest.raises(wb.BuildError, match="sum.*default_schedule"):
        wb.build(sch, EMULATOR)
    finished = wb.default_schedule(sch, EMULATOR)
    assert finished.mod["done"] == sch.mod["done"]
    assert wb.default_schedule(finished, EMULATOR).mod == finished.mod
    for name, text in texts.items():
        agrees(finished.mod[name], text)


def test_one_rule_serves_every_type_with_each_group_that_matches():
    groups = [
        wb.wmma_group("float16", "float32", False, "shared"),
        wb.wmma_group(wb.f16, wb.f32, True, "global"),
        wb.wmma_group("int8", "int32", True, "shared"),
    ]
    rule = TensorCoreRule(groups)
    for types, used in [
        (("f16", "f32"), groups[:2]),
        (("i8", "i32"), groups[2:]),
        (("f16", "f16"), []),
    ]:
        product = kernel(matmul(33, 20, 24, *types, right="j, k"))
        intrinsics = set()
        for sketch in sketches(product, EMULATOR, [rule]):
            sch = wb.Schedule(product, verify_steps=False)
            sketch.apply(sch, sketch.default())
            assert "B_shared" in multiplies(sch).source("cuda")
            intrinsics |= {group for group in groups if all(x in sch.script() for x in group[:5])}
        assert intrinsics == set(used)


def test_bad_groups():
    with pytest.raises(wb.ArgumentError, match="f16 to f32"):
        wb.wmma_group("f32", "f32")
    with pytest.raises(wb.ArgumentError, match="store_scope"):
        wb.wmma_group("f16", "f32", store_scope="local")
    with pytest.raises(wb.ArgumentError, match="wmma_group"):
        TensorCoreRule(["f16"])


@pytest.mark.parametrize("dtype", [wb.f32, wb.f16])
def test_huge_products_stay_within_the_limits(dtype):
    for product in (
        ops.matmul(4096, 4096, 4096, dtype),
        ops.matmul(16, 16, 16, dtype, batch=(70000,)),
    ):
        (launch,) = wb.build(wb.default_schedule(product, EMULATOR), EMULATOR).program.launches
        assert launch.shared_bytes > 0 and max(launch.geometry.grid[1:]) < 65536


def test_padding_does_not_spread_an_infinity():
    run = wb.build(wb.default_schedule(kernel(matmul(17, 17, 17, "f16")), EMULATOR), EMULATOR)
    a, b, c = (np.ones_like(each) for each in example_arrays(run.kernel))
    a[16, 16] = np.inf
    run(a, b, c)
    assert (c[:16] == 17).all() and (c[16] == np.inf).all()


def test_tuning_on_the_emulator_stores_no_time(tmp_path):
    product, database = kernel(matmul(32, 32, 32)), wb.Database(tmp_path / "tuning.db")
    result = wb.tune(product, EMULATOR, max_trials=4, database=database, progress=False)
    (task,) = result.tasks
    assert result.is_estimate and task.best_seconds is None and "estimate" in str(result).lower()
    assert not database.records(product, EMULATOR) and not database.records(product, "cuda")
    multiplies(task.schedule)
