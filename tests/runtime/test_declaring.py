"""`wb.intrinsic`: code that is right is used, and code that is not never reaches this process."""

from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.export.programs import call, run_in_c, tool
from tests.gpu.conftest import fake_gpu, nvrtc  # noqa: F401
from tests.support import check, kernel
from workbench.analysis.intrinsics import INTRINSICS
from workbench.measure.worker import Worker
from workbench.runtime import declaring
from workbench.runtime.arguments import example_arrays
from workbench.ui.explorer.forms import form

pytestmark = pytest.mark.usefixtures("own_intrinsics", "shared_worker")


@pytest.fixture(scope="module")
def shared_worker():
    """One process serves all declarations until it dies, since each start takes a second."""
    worker = Worker(OPENBLAS_NUM_THREADS="1")
    lasting = SimpleNamespace(
        send=worker.send, poll=worker.poll, watch=worker.watch, kill=lambda: None
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(declaring, "Worker", lambda **_: lasting)
        yield
    worker.kill()


OUTER = kernel("""
def outer(A: f32[2], B: f32[4], C: f32[2, 4]):
    for i, j in grid(2, 4):
        C[i, j] += A[i] * B[j]
""")
OUTER_LLVM = """
%a = shufflevector <2 x float> %A, <2 x float> poison,
    <8 x i32> <i32 0, i32 0, i32 0, i32 0, i32 1, i32 1, i32 1, i32 1>
%b = shufflevector <4 x float> %B, <4 x float> poison,
    <8 x i32> <i32 0, i32 1, i32 2, i32 3, i32 0, i32 1, i32 2, i32 3>
%r = call <8 x float> @llvm.fmuladd.v8f32(<8 x float> %a, <8 x float> %b, <8 x float> %C)
ret <8 x float> %r
"""
OUTER_C = "for (int n = 0; n < 8; ++n) C[n] = fmaf(A[n / 4], B[n % 4], C[n]);"
PRODUCT = """
def product(X: f32[6, 5], W: f32[5, 12], Y: f32[6, 12]):
    for i, j in grid(6, 12):
        Y[i, j] = 1
        for k in range(5):
            Y[i, j] += X[i, k] * W[k, j]
"""
TWICE = kernel("def twice(A: i32[4], B: i32[4]):\n for i in range(4):\n  B[i] = A[i] * 2")


def tiled(name):
    sch = wb.Schedule(kernel(PRODUCT))
    (i_0, i_1), (j_0, j_1) = sch.split("i", [None, 2]), sch.split("j", [None, 4])
    sch.reorder(i_0, j_0, "k", i_1, j_1)
    sch.tensorize(i_1, name)
    return sch


def test_each_back_end_runs_its_code(tmp_path):
    tool("cc")
    sch = tiled(wb.intrinsic("outer", OUTER, llvm=OUTER_LLVM, c=f"#include <math.h>\n{OUTER_C}"))
    sch.parallel("i_0")
    check(sch, PRODUCT)
    run = wb.build(sch)
    assert OUTER_LLVM in run.source("llvm") and "outer(" in run.source("lowered")
    x, w, y = example_arrays(kernel(PRODUCT))
    run(np.asfortranarray(x), np.asfortranarray(w), y[::-1])
    np.testing.assert_allclose(y[::-1], x @ w + 1, atol=1e-5)
    wb.export(sch, tmp_path)
    assert OUTER_C in (tmp_path / "product.c").read_text()
    for file in ("product.c", "product.o"):
        after = run_in_c(tmp_path, [file], call("product", 3), [x, w, y * 0])[1]
        np.testing.assert_allclose(after[2], x @ w + 1, atol=1e-5)


def test_cuda_code_serves_one_thread(nvrtc, request):  # noqa: F811
    with pytest.warns(UserWarning, match="compiles, but was not run: there is no GPU"):
        if not declaring.device_problem():
            pytest.skip("there is a device")
        sch = tiled(wb.intrinsic("outer", OUTER, cuda=OUTER_C))
    sch.bind("i_0", "blockIdx.x")
    sch.bind("j_0", "threadIdx.x")
    assert "fma.rn.f32" in wb.build(sch, wb.Target("cuda", arch="sm_80")).source("ptx")
    assert OUTER_C in wb.build(sch, "emulator").source("cuda")
    request.getfixturevalue("fake_gpu")
    check(sch, PRODUCT, targets=("emulator", "cuda"))


def test_with_no_code_the_loops_run():
    sch = tiled(wb.intrinsic("imagined", OUTER))
    check(sch, PRODUCT, contains="imagined")
    plain = sch.mod["product"]
    fields = form(plain, "tensorize", {"block_or_loop": "i_1"}, ())["fields"]
    assert fields[1]["choices"] == ["imagined"]


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        # Right for small numbers, but it saturates where the description wraps.
        (
            "%r = call <4 x i32> @llvm.sadd.sat.v4i32(<4 x i32> %A, <4 x i32> %A)\n"
            "ret <4 x i32> %r",
            r"fails its check: B\[\d\] is -?214748364\d, and the description gives",
        ),
        ("store volatile i32 1, ptr inttoptr (i64 8 to ptr)\nret <4 x i32> %A", "process died"),
        ("declare void @nowhere()\ncall void @nowhere()\nret <4 x i32> %A", "no function nowhere"),
        ("br label %again\nagain:\nbr label %again", "did not finish within"),
        ("ret i32 0", r"(?s)does not compile.*<4 x i32> @intrinsic.twice\(<4 x i32> %A\)"),
        (
            "call void @llvm.nvvm.membar.cta()\nret <4 x i32> %A",
            "does not compile: the worker process died",
        ),
    ],
    ids=["wrong", "crash", "undefined", "endless", "ill-typed", "abort"],
)
def test_bad_code_is_refused_and_the_old_stands(code, fault, monkeypatch):
    if "finish" in fault:
        monkeypatch.setattr(declaring, "RUN_SECONDS", 0.5)
    wb.intrinsic("twice", TWICE)
    with pytest.raises(wb.BuildError, match=fault):
        wb.intrinsic("twice", TWICE, llvm=code)
    assert not INTRINSICS["twice"].codes


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        ("B[i] = fabsf(A[i]), B[4] = 0", "writes outside the bounds of B"),
        ("B[i] = fminf(fabsf(A[i]), 1000)", "is 1000.0, and the description gives"),
        ("B[i] = A[i] * A[i] / fabsf(A[i])", "is -?nan, and the description gives 0"),
        ("B[i] = fmaxf(fabsf(A[i]), 0)", "is right only for finite inputs: .* gives nan"),
    ],
    ids=["overrun", "saturates", "zero", "NaN"],
)
@pytest.mark.filterwarnings("error")
def test_code_that_is_mostly_right_is_found_out(statement, fault):
    tool("cc")
    size = kernel("def d(A: f32[4], B: f32[4]):\n for i in range(4):\n  B[i] = abs(A[i])")
    with pytest.raises(UserWarning if "finite" in fault else wb.BuildError, match=fault):
        wb.intrinsic("size", size, c=f"for (int i = 0; i < 4; ++i) {statement};")


def test_a_new_declaration_outdates_what_was_built(monkeypatch):
    monkeypatch.setattr(declaring, "_examine", lambda _: None)  # So that the codes can differ.
    a, b = np.arange(4, dtype=np.int32), np.zeros(4, np.int32)
    sch = wb.Schedule(TWICE)
    sch.tensorize("i", wb.intrinsic("twice", TWICE))
    for factor in (2, 3, 2):
        code = f"%r = mul <4 x i32> %A, splat (i32 {factor})\nret <4 x i32> %r"
        wb.intrinsic("twice", TWICE, llvm=code)
        wb.build(sch)(a, b)
        np.testing.assert_array_equal(b, a * factor)
    wb.intrinsic("twice", OUTER, llvm=OUTER_LLVM)
    with pytest.raises(wb.BuildError, match="is tensorized as twice, but the nest is 4"):
        wb.build(sch)


def test_machine_code_reaches_only_processors_that_have_it(monkeypatch):
    monkeypatch.setattr(declaring, "_examine", lambda _: None)
    wb.intrinsic("outer", OUTER, llvm='call void asm "nop", ""()' + OUTER_LLVM)
    other = wb.Target("cpu", arch="avx2" if wb.Target().processor.is_arm else "neon")
    assert "nop" in wb.build(tiled("outer")).source("llvm")
    assert "nop" not in wb.build(tiled("outer"), other).source("llvm")


def test_the_search_takes_it_and_stores_only_its_name(tmp_path):
    wb.intrinsic("outer", OUTER, llvm=OUTER_LLVM)
    plain, database = wb.ops.matmul(15, 22, 9), tmp_path / "tuning.db"
    chosen = wb.default_schedule(plain, rules=[wb.IntrinsicRule(["outer"])])
    assert OUTER_LLVM in wb.build(chosen).source("llvm")
    wb.tune(plain, max_trials=8, database=database, progress=False)
    records = [x for x in wb.Database(database).records(plain) if "outer" in str(x.trace)]
    assert records and all(record.seconds > 0 and not record.failure for record in records)
    assert not any(b"fmuladd" in path.read_bytes() for path in tmp_path.glob("tuning.db*"))
    del INTRINSICS["outer"]
    with pytest.raises(wb.ScheduleError, match="no intrinsic called 'outer'"):
        chosen.trace.apply_to_schedule(wb.Schedule(plain))
    a, b, c = example_arrays(plain)
    wb.build(plain, database=database)(a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-5)


@pytest.mark.parametrize(
    ("description", "plain", "scopes"),
    [
        (
            "def d(A: f32[4, 2], B: f32[4, 2], C: f32[4, 4]):\n for i, j, k in grid(4, 4, 2):\n"
            "  C[i, j] += A[i, k] * B[j, k]",
            PRODUCT,
            {"A": "shared", "B": "local", "C": "local"},
        ),
        (
            "def d(A: f32[4], B: f32[4], S: f32[1]):\n for k in range(4):\n  S[0] += A[k] * B[k]",
            PRODUCT,
            {},
        ),
        (
            "def d(A: f32[6], K: f32[3], B: f32[4]):\n for i, k in grid(4, 3):\n"
            "  B[i] += A[i + k] * K[k]",
            "def f(X: f32[3, 18], W: f32[3], Y: f32[3, 16]):\n for r, i, k in grid(3, 16, 3):\n"
            "  Y[r, i] += X[r, i + k] * W[k]",
            {},
        ),
    ],
    ids=["scopes", "dot", "window"],
)
def test_the_rule_finds_a_place_for_it(description, plain, scopes):
    name = wb.intrinsic("mine", kernel(description), scopes=scopes)
    (sketch,) = wb.IntrinsicRule()(kernel(plain), wb.Target())
    for pack in sketch.knobs["pack"]:
        sch = wb.Schedule(kernel(plain))
        sketch.apply(sch, {**sketch.default(), "pack": pack})
        check(sch, plain, contains=name, targets=("cpu",))


@pytest.mark.parametrize(
    ("body", "flaw"),
    [
        (
            "for i in range(4):\n  B[i] = 0\n  for k in range(4):\n   B[i] += A[k]",
            "not set it first",
        ),
        ("for i in range(3):\n  B[i] = A[i]", "must use all of A"),
        ("for i in range(4):\n  B[i] = 1", "does not use its parameter A"),
        ("for i in range(4):\n  B[i] = A[i % 2]", "by sums of loop variables"),
        ("for i in range(4):\n  if A[i] > 0:\n   B[i] = A[i]", "in every iteration"),
        ("B[0] = A[0]\n B[1] = A[1]", "one nest"),
    ],
)
def test_a_description_is_a_plain_nest(body, flaw):
    with pytest.raises(wb.ArgumentError, match=flaw):
        wb.intrinsic("mine", kernel(f"def d(A: f32[4], B: f32[4]):\n {body}"))


def test_bad_arguments():
    for name, options, fault in (
        ("a b", {}, "named like a variable"),
        ("dot_16x4_vnni", {}, "built-in"),
        ("mine", {"c": 3}, "as text"),
        ("mine", {"scopes": {"Z": "local"}}, "some of A, B"),
        ("mine", {"scopes": {"A": "moon"}}, "not a storage scope"),
    ):
        with pytest.raises(wb.ArgumentError, match=fault):
            wb.intrinsic(name, TWICE, **options)
