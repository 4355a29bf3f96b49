import pickle

import numpy as np
import pytest

import workbench as wb
from tests.sizes.kernels import KERNELS, M, N, arguments, check, copies
from workbench import f32, grid, i8, i32
from workbench.backends.llvm import jit
from workbench.ir.printer import structural_key
from workbench.space.opening import typical_sizes

SIZES = [(0, 0, 0), (1, 1, 1), (7, 19, 5), (20, 3, 40), (0, 5, 3), (4, 0, 2), (3, 70, 0)]
SIZES = [dict(zip("MNK", each, strict=True)) for each in SIZES]
each_kernel = pytest.mark.parametrize("name", KERNELS)


@each_kernel
def test_one_build_is_right_at_every_size(name, monkeypatch):
    kernel = KERNELS[name]
    sch = wb.default_schedule(kernel)
    runs = [wb.build(sch), wb.build(kernel, check_bounds=True), wb.build(kernel, "reference")]
    check(name, kernel, SIZES[2])
    monkeypatch.setattr(jit, "compile_object", None)
    for sizes in SIZES:
        for run in (*runs, kernel):
            check(name, run, sizes)
    assert wb.parse(sch.script()) == sch.mod
    assert wb.parse(kernel.script()) == kernel == pickle.loads(pickle.dumps(kernel))


@pytest.mark.parametrize("name", ["matmul", "softmax", "convolution", "mean", "transpose"])
@pytest.mark.parametrize("typical", [1, 4, 24])
def test_typical_sizes_guide_a_schedule_and_bind_nothing(name, typical):
    run = wb.build(wb.default_schedule(KERNELS[name], sizes={"M": typical}))
    for sizes in SIZES[:4]:
        check(name, run, sizes)


def test_the_default_schedule_uses_lanes_and_threads():
    for name in ("matmul", "softmax", "convolution", "stencil", "scale", "fractal"):
        text = wb.default_schedule(KERNELS[name], wb.Target("cpu", threads=2)).script()
        assert "vectorized(" in text and "parallel(" in text, text


def test_a_hand_schedule_serves_every_size_and_can_be_specialized():
    sch = wb.Schedule(KERNELS["matmul"])
    i_0, i_1 = sch.split("i", [None, 6])
    j_0, j_1 = sch.split("j", [None, 16])
    sch.reorder(i_0, j_0, "k", i_1, j_1)
    sch.unroll(i_1)
    sch.vectorize(j_1)
    assert "range((M + 5) // 6)" in sch.script() or "grid((M + 5) // 6" in sch.script()
    for sizes in SIZES:
        check("matmul", wb.build(sch), sizes)
        check("matmul", wb.build(sch.specialize(**sizes)), sizes)
    partly = sch.specialize(N=19)
    assert partly.mod.sizes == ("M", "K") and partly.trace == sch.trace
    check("matmul", wb.build(partly), SIZES[2])


def test_a_refusal_names_a_size_at_which_the_step_breaks():
    text = 'N = wb.sizes("N")\ndef f(A: f32[N + 50]):\n for i in range(N):\n  A[i + 50] = A[i]'
    with pytest.raises(wb.ScheduleError, match="N is 51"):
        wb.Schedule(wb.parse(text)).parallel("i")
    wb.Schedule(wb.parse(text).specialize(N=50)).parallel("i")


@pytest.mark.parametrize(
    "step",
    [
        lambda sch: sch.fuse("i", "j"),
        lambda sch: sch.split("i", [4, None]),
        lambda sch: sch.split("i", [4, 8]),
        lambda sch: sch.unroll("k"),
    ],
)
def test_steps_that_need_a_length_say_so_without_its_bound(step):
    with pytest.raises(wb.ScheduleError, match="open") as refusal:
        step(wb.Schedule(KERNELS["matmul"]))
    assert "1099511627776" not in str(refusal.value).replace(",", "")


def test_arrays_that_disagree_are_both_named():
    a, b, c = arguments("matmul", {"M": 2, "N": 3, "K": 4})
    with pytest.raises(wb.ArgumentError, match=r"argument B .* K, not 3.*K is 4 by axis 1 of A"):
        KERNELS["matmul"](a, b[:3], c)


def test_what_an_access_asks_of_the_sizes_is_checked_at_the_call():
    a, total, *_ = arguments("window", {})
    with pytest.raises(wb.ArgumentError, match="last is 65"):
        KERNELS["window"](a, total, 0, 65)
    KERNELS["window"](a, total, -5, 64)
    assert total[0] == pytest.approx(a.sum(), abs=1e-4)


def test_names_are_no_part_of_the_key():
    text = KERNELS["scale"].script()
    other = text.replace("M", "R").replace("rows", "top").replace("factor", "by")
    assert structural_key(wb.parse(other).kernels[0]) == structural_key(KERNELS["scale"])


def test_a_size_may_share_its_name_with_a_buffer():
    length = wb.sizes("A")

    @wb.kernel
    def clear(A: f32[length]):
        for i in range(length):
            A[i] = 0

    assert wb.parse(clear.script()) == clear and clear.sizes == ("A",)


def test_a_kernel_that_needs_numbers_is_read_at_each_size():
    @wb.kernel
    def total(A: f32[M, N], B: f32[M]):
        for i in range(M):
            for j in unrolled(N):
                B[i] += A[i, j]

    a, b = np.ones((2, 3), np.float32), np.zeros(2, np.float32)
    for each in (total, wb.parse(total.script()), pickle.loads(pickle.dumps(total))):
        each(a, b)
    assert b.tolist() == [9, 9]
    with pytest.raises(wb.ArgumentError, match=r"specialize\(M=64, N=64\).*unroll"):
        wb.Schedule(total)
    wb.build(total.specialize(N=3))(a, b)
    assert b.tolist() == [12, 12]


@pytest.mark.parametrize("dtype", ["f16", "f32", "f64", "i8", "u8", "i16", "i32", "i64", "boolean"])
def test_a_scalar_of_any_type(dtype):
    fill = wb.parse(f"def fill(A: {dtype}[3], x: {dtype}):\n for i in range(3):\n  A[i] = x")
    array = np.zeros(3, getattr(wb, dtype).numpy)
    for value in (1, 0, True, array.dtype.type(1), np.int64(0)):
        fill(array, value)
        assert array.tolist() == [value] * 3
    with pytest.raises(wb.ArgumentError, match="x of fill must be a"):
        fill(array, "1")


def test_scalars_are_python_numbers_and_the_kernels_own():
    @wb.kernel
    def mix(H: i32[4], seed: int, step: i8):
        for i in range(4):
            seed ^= seed >> 40
            H[i] = seed % 1000 + step

    out, seed, expected = np.zeros(4, np.int32), 1 << 62, []
    mix(out, seed, -3)
    for _ in range(4):
        seed ^= seed >> 40
        expected.append(int(np.int8(-3) + np.int64(seed % 1000).astype(np.int8)))
    assert out.tolist() == expected
    for bad in (128, 1.5):
        with pytest.raises(wb.ArgumentError, match="from -128 to 127"):
            mix(out, 0, bad)
    with pytest.raises(wb.ArgumentError, match="rows is an argument"):
        KERNELS["scale"].specialize(rows=3)


VIEWS = [
    np.asfortranarray,
    lambda x: np.repeat(x, 2, 0)[::2],
    lambda x: np.repeat(x, 3, -1)[..., ::3],
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: np.pad(x, 2)[(slice(2, -2),) * x.ndim],
]


@pytest.mark.parametrize("name", ["matmul", "stencil", "csr"])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_strided_arrays_are_used_in_place(name, is_fixed):
    sizes, kernel = {"M": 9, "N": 35, "K": 12}, KERNELS[name]
    run = kernel.specialize(**{x: sizes[x] for x in kernel.sizes}) if is_fixed else kernel
    given = arguments(name, sizes)
    expected = copies(given)
    run(*expected)
    for view in VIEWS:
        strided = [view(each.copy()) for each in given]
        run(*strided)
        np.testing.assert_allclose(strided[-1], expected[-1], atol=1e-5)


@pytest.mark.parametrize("target", ["cpu", "reference", "emulator"])
def test_one_array_as_input_and_output(target):
    def built(name):
        return wb.build(wb.default_schedule(KERNELS[name], target), target)

    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    built("scale")(x, x, 2, 3)
    assert x[:, 0].tolist() == [0, 12, 24, 18]
    built("scale")(x[:, ::2], x[:, 1::2], 1, 4)
    assert x[0].tolist() == [0, 0, 4, 4, 8, 8]
    grid_ = np.ones((5, 5))
    with pytest.raises(wb.ArgumentError, match=r"A\[.*\] is read after B\[.*\] has been written"):
        built("stencil")(grid_, grid_)
    with pytest.raises(wb.ArgumentError, match="same elements in the same order"):
        built("scale")(x[1:], x[:-1], 1, 3)
    with pytest.raises(wb.ArgumentError, match="overlap each other"):
        built("scale")(x, np.lib.stride_tricks.as_strided(x.copy(), strides=(0, 4)), 1, 3)


def test_a_bound_from_data_is_checked_like_an_index():
    starts, columns, values, x, y = arguments("csr", {"M": 3, "N": 4, "K": 6})
    starts[-1] = 7
    with pytest.raises(wb.BoundsError, match="index 6"):
        KERNELS["csr"](starts, columns, values, x, y)


def test_a_bound_is_read_once():
    @wb.kernel
    def grow(count: i32[1], A: i32[8]):
        for i in range(count[0]):
            count[0] += 1
            A[i] = 1

    count, a = np.int32([3]), np.zeros(8, np.int32)
    grow(count, a)
    assert (count[0], a.sum()) == (6, 3)


def test_break_leaves_a_whole_grid_and_a_function_returns_from_a_while():
    def root(x):
        n = 0
        while True:
            if n * n >= x:
                return n
            n += 1

    @wb.kernel
    def fill(A: i32[4, 4]):
        for i, j in grid(4, 4):
            if A[i, j] < 0:
                break
            A[i, j] = root(A[i, j])

    a = np.arange(16, dtype=np.int32).reshape(4, 4)
    a[2, 2] = -1
    fill(a)
    assert a.ravel().tolist() == [0, 1, 2, 2, 2, 3, 3, 3, 3, 3, -1, 11, 12, 13, 14, 15]


@pytest.mark.parametrize(
    ("name", "step", "reason"),
    [
        ("csr", lambda sch: sch.reorder("k", "i"), "data decides where k ends"),
        ("fractal", lambda sch: sch.parallel("step"), "step_goes_on|x"),
        ("first_above", lambda sch: sch.vectorize("j"), "j_goes_on|I"),
    ],
)
def test_steps_that_cross_a_loop_that_data_ends_are_refused(name, step, reason):
    with pytest.raises(wb.ScheduleError, match=reason):
        step(wb.Schedule(KERNELS[name]))


@pytest.mark.parametrize("name", ["csr", "ragged", "collatz", "first_above"])
def test_the_loops_around_them_run_in_lanes_and_threads(name):
    sch = wb.Schedule(KERNELS[name])
    outer, lanes = sch.split("i", [None, 8])
    sch.vectorize(lanes)
    sch.parallel(outer)
    for sizes in SIZES:
        check(name, wb.build(sch), sizes)


def test_tvmscript_with_dynamic_shapes_and_scalars():
    module = wb.parse("""
@T.prim_func
def f(a: T.handle, B: T.Buffer(("m",), "float32"), alpha: T.float32, n: T.int32):
    m = T.int64()
    A = T.match_buffer(a, (m, n))
    for i, k in T.grid(m, n):
        with T.block("B"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                B[vi] = T.float32(0)
            B[vi] = B[vi] + A[vi, vk] * alpha
""")
    sch = wb.Schedule(module)
    assert wb.parse(module.script()) == module
    assert module.sizes == ("m",) and sch.get("B").init is not None
    sch.vectorize(sch.split(sch.get_loops("B")[0], [None, 8])[1])
    for m, n in ((0, 3), (9, 1), (17, 5)):
        a, b = np.random.default_rng(0).random((m, n), np.float32), np.ones(m, np.float32)
        for run in (wb.build(sch), module):
            run(a, b, 0.5, n)
            np.testing.assert_allclose(b, a.sum(1) / 2, rtol=1e-5)
    with pytest.raises(wb.ArgumentError, match="n is 4 by the argument n"):
        module(a, b, 0.5, 4)


def test_usual_sizes_fit_in_memory_and_leave_work_to_do():
    assert typical_sizes(KERNELS["triangle"]) == {"N": 960}
    window = typical_sizes(KERNELS["window"])
    assert window["first"] < window["last"] <= 64


def test_a_step_cannot_hide_an_unbounded_temporary_beside_a_while():
    sch = wb.Schedule(
        wb.parse("""
M, N = wb.sizes("M N")
def halvings(A: i32[M, N], B: i32[M, N]):
    for i, j in grid(M, N):
        left = A[i, j]
        while left > 9:
            left //= 2
        B[i, j] = left
""")
    )
    sch.privatize("j", "left")
    sch.wavefront("left.i", "left.j")
    with pytest.raises(wb.ScheduleError, match="cannot prove how long"):
        sch.privatize("j_skewed", "left_private")


def test_the_partial_results_of_a_long_sum_do_not_grow_with_its_length():
    text = "def total(X: f32[N], S: f32[()]):\n S[()] = 0\n for i in range(N): S[()] += X[i]"
    kernel = wb.parse(f'N = wb.sizes("N")\n{text}')
    sch = wb.default_schedule(kernel, wb.Target("cpu", threads=2), {"N": 4_000_000})
    assert "parallel" in sch.script()
    assert max(each.size for each in sch.mod["total"].temporaries) < 10_000
    total = np.empty((), np.float32)
    for length in (0, 5, 1_234_567):
        wb.build(sch)(np.ones(length, np.float32), total)
        assert total == length


def test_a_copy_of_a_shorter_copy_reads_back_as_itself_with_no_vast_number():
    @wb.kernel
    def shifted(A: i8[3, N], B: f32[3, N]):
        for i, j in grid(3, N):
            B[i, j] = f32(A[i, j + 1]) if j < N - 1 else 1.0

    sch = wb.Schedule(shifted)
    sch.pack("B", 0, "i")
    sch.pack("A_packed", 0, "i_pack")
    assert wb.parse(sch.mod.script()) == sch.mod
    assert str(wb.ENDLESS - 1) not in sch.mod.script()
