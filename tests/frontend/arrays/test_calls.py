"""A function without types, as its user meets it."""

import pickle
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.frontend.arrays.support import agrees, assert_same, function_of, numbers, outcome
from tests.frontend.function_fuzzer import run_cell
from workbench import f32
from workbench.backends.llvm import jit
from workbench.ir.sizes import sizes_in

N = wb.sizes("N")


def standardise(x):
    centred = x - x.mean(axis=0)
    return centred / np.sqrt((centred**2).mean(axis=0))


def smooth(u, steps=2, *, weight=0.25, mask=None, clips=False):
    for _ in range(steps):
        u[1:-1] += weight * (u[:-2] - 2 * u[1:-1] + u[2:])
    if mask is not None:
        u[mask] = 0
    return np.clip(u, 0, 1) if clips else u


@wb.kernel
def doubled(x):
    return x * 2


def test_new_sizes_and_numbers_do_not_compile_again(monkeypatch):
    first, second = agrees(standardise, numbers(9, 5)), agrees(smooth, numbers(9))
    monkeypatch.setattr(jit, "compile_object", None)
    for shape in [(40, 33), (2, 1), (7, 7)]:
        assert_same(first(numbers(*shape)), standardise(numbers(*shape)))
    assert_same(second(numbers(70), 5, weight=0.1), smooth(numbers(70), 5, weight=0.1))


def test_types_ranks_and_options_come_from_each_call():
    kernel = wb.kernel(smooth)
    for u, named in [
        (numbers(6, 3, dtype=np.float32), {"clips": True}),
        (numbers(12)[::-2], {"mask": numbers(6) > 0, "steps": np.int32(1)}),
        (numbers(1), {}),
    ]:
        assert_same(outcome(kernel, [u], named), outcome(smooth, [u], named))
    assert kernel(u) is u
    assert_same(doubled(3), 6)
    assert_same(doubled(np.float32(3)), np.float32(6))


def test_two_threads_and_the_default_schedule_give_the_same_on_large_arrays():
    def statistics(A, x):
        for _ in range(2):
            A = A @ A.T / 4000
        return A, (A @ x) @ A, x.sum(), np.abs(A).argmax()

    agrees(statistics, numbers(130, 130), numbers(130))


def test_a_call_that_numpy_refuses_names_its_line_and_changes_nothing():
    kernel = wb.kernel(function_of("a, b", "a[0] = 1\nreturn a + b"))
    a = np.zeros(3)
    with pytest.raises(wb.ArgumentError, match=r"line 4.*\(3,\) and \(4,\) do not broadcast"):
        kernel(a, np.zeros(4))
    with pytest.raises(wb.BoundsError, match="no element 0"):
        kernel(np.zeros(0), np.zeros(0))
    with pytest.raises(wb.ArgumentError, match="missing a required argument: 'b'"):
        kernel(a)
    with pytest.raises(wb.ArgumentError, match=r"not list; use np.asarray\(b\)"):
        kernel(a, [1, 2, 3])
    assert not a.any()
    with pytest.raises(wb.BoundsError):
        wb.kernel(function_of("a, p", "return a[p]"))(a, np.array([0, 3]))


def test_annotations_are_checked_where_they_are_given():
    @wb.kernel
    def scaled(x: f32[N], y: f32[N + 1], by, shift: int = 0):
        return x * by + y[1:] + shift

    x, y = numbers(4, dtype=np.float32), numbers(5, dtype=np.float32)
    assert_same(scaled(x, y, 2), x * 2 + y[1:])
    for given, reason in [
        ((x.astype(float), y, 2), "x of scaled must be float32"),
        ((x, x, 2), r"y of scaled must be float32\[5\]"),
        ((x, y, 2, 0.5), "shift of scaled must be a whole number"),
    ]:
        with pytest.raises(wb.ArgumentError, match=reason):
            scaled(*given)


def test_a_kernel_with_types_may_use_arrays_too():
    @wb.kernel
    def slopes(x: f32[N], y: f32[N]):
        y[1:] = x[1:] - x[:-1]
        return y.sum()

    x, y = numbers(9, dtype=np.float32), np.zeros(9, np.float32)
    assert_same(slopes(x, y), np.diff(x).sum())
    assert_same(y[1:], np.diff(x))
    assert [block.name for block in slopes.blocks] == ["y", "result"]


def test_what_numba_has_wrapped_is_read_and_prange_is_checked():
    text = """
import numpy as np
from numba import float32, njit, prange
@njit
def square(v):
    return float32(v) * np.full(1, v, float32)[0]
@njit
def independent(x):
    total = 0.0
    for i in prange(len(x)):
        x[i] = square(x[i])
        total += x[i]
    return total
@njit
def chained(x):
    for i in prange(1, len(x)):
        x[i] += x[i - 1]
"""
    stand_in = """
class Float:
    __module__, name, dtype = "numba.core.types.scalars", "float32", np.dtype("f4")
    def __call__(self, value): return np.float32(value)
float32 = Float()
class Wrapped:
    def __init__(self, function): self.py_func = function
    def __call__(self, *given): return self.py_func(*given)
class prange:
    __module__ = "numba.misc.special"
    def __new__(cls, *bounds): return range(*bounds)
njit = Wrapped
"""
    scope = SimpleNamespace(**run_cell(re.sub("from numba .*", stand_in, text)))
    with warnings.catch_warnings(action="error"):
        agrees(scope.independent, numbers(50))
    with pytest.warns(UserWarning, match="this prange runs in order"):
        agrees(scope.chained, numbers(50_000))


def test_a_global_that_is_bound_anew_is_read_anew():
    scope = run_cell("RATE = 2\ndef f(x):\n    return x * RATE\n")
    kernel = wb.kernel(scope["f"])
    assert kernel(np.ones(2)).tolist() == [2, 2]
    scope["RATE"] = 3
    assert kernel(np.ones(2)).tolist() == [3, 3]


def test_loops_have_the_users_names_and_lines_and_no_needless_temporary():
    typed = wb.kernel(standardise).for_arguments(numbers(9, 5))
    assert [each.name for each in typed.temporaries if len(each.shape) == 2] == ["centred"]
    first = standardise.__code__.co_firstlineno
    assert {block.source.number - first for block in typed.blocks} == {1, 2}
    fused = function_of("a, b", "c = a * 2 + b\nd = np.exp(c)\na[1:-1] += d[1:-1] - b[2:]")
    assert not wb.kernel(fused).for_arguments(numbers(9), numbers(9)).temporaries


@pytest.mark.parametrize(
    ("line", "copies"),
    [("A[0] = A[1]", 0), ("A[::2] = A[1::2]", 0), ("A *= A", 0), ("A[1:] = A[:-1]", 1)],
)
def test_a_copy_is_made_only_if_the_sides_may_overlap(line, copies):
    typed = wb.kernel(function_of("A", line)).for_arguments(numbers(6, 3))
    assert len(typed.temporaries) == copies


def test_the_kernel_of_a_call_is_an_ordinary_one(tmp_path):
    x = numbers(40, 9)
    doubled(x[:2])
    typed = doubled.for_arguments(x)
    assert dict(typed.example) == {"x_0": 40, "x_1": 9}
    sch = wb.Schedule(typed)
    sch.vectorize("j")
    assert_same(wb.build(sch)(x), x * 2)
    assert_same(pickle.loads(pickle.dumps(doubled))(x), x * 2)
    result = wb.tune(typed, max_trials=2, database=tmp_path / "tuning.db")
    assert_same(result.build()(x[:7]), x[:7] * 2)
    assert any(path.suffix == ".h" for path in wb.export(sch, tmp_path))


def test_all_that_stays_outside_is_refused_at_once_each_at_its_line():
    body = """\
z = x * 1j
found = []
for v in x:
    found.append(v)
noise = np.random.rand(3)
y = np.linalg.solve(np.outer(x, x), x)
places = np.nonzero(x)
return x[x > 0]"""
    with pytest.raises(wb.ParseError) as caught:
        wb.kernel(function_of("x", body))(numbers(4))
    reasons = {each.line: each.reason for each in (caught.value, *caught.value.others)}
    wanted = {
        3: "real and imaginary parts",
        6: "np.empty",
        7: "pass them in",
        8: "pass its result in",
        9: "use a mask",
        10: "np.where",
    }
    assert reasons.keys() == wanted.keys()
    assert all(wanted[n] in reasons[n] and reasons[n] in str(caught.value) for n in wanted)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = x if x[0] > 0 else x * 2\ny[0] = 1", "whether two names here are one array"),
        ("while x[0] > 0:\n    x = x[1:]\nreturn x", "gets another shape or type"),
        ("return np.zeros(int(x[0]))", "depends on the data"),
        ("return np.sort(x)", "np.sort is not supported"),
        ("return np.cumsun(x)", "did you mean np.cumsum"),
        ("return x.sum(where=x > 0)", "takes axis, dtype, keepdims"),
        ("if x > 0:\n    return 1", r"reduce it, as with .any\(\)"),
    ],
)
def test_a_refusal_says_what_to_write(body, reason):
    with pytest.raises(wb.ParseError, match=reason):
        wb.kernel(function_of("x", body))(numbers(4))


def test_memory_does_not_grow_with_the_steps_of_a_later_call():
    def forced(u, x, steps):
        for t in range(steps):
            force = np.sin(t * x)
            u[1:] = u[:-1] * force[1:] + force[:-1]

    typed = wb.kernel(forced).for_arguments(numbers(3000), numbers(3000), 500)
    built = wb.build(wb.default_schedule(typed)).compiled
    assert built.scratch_bytes(2, dict.fromkeys(sizes_in(typed), 10**6)) < 10**8


def test_row_sums_in_a_loop_of_steps_keep_their_partial_results_in_a_tile():
    def power_steps(A, x, steps):
        for _ in range(steps):
            y = A @ x
            x = y / np.abs(y).max()
        return x

    rng = np.random.default_rng(0)
    typed = wb.kernel(power_steps).for_arguments(rng.random((700, 700)), rng.random(700), 5)
    sch = wb.default_schedule(typed, wb.Target(threads=2))
    assert sch.get_loops("y_rf")[1] == sch.get_loops("y")[1]
    assert sch.get(sch.get_loops("y")[1]).kind == "parallel"
    run = wb.build(sch)
    for n in (1, 7, 130):
        A, x = rng.random((n, n)), rng.random(n)
        np.testing.assert_allclose(run(A, x, 3), power_steps(A, x, 3))


def test_a_function_runs_on_the_emulator():
    def centred(x):
        return x - x.mean(axis=0)

    x = np.random.default_rng(0).random((9, 40), np.float32)
    sch = wb.default_schedule(wb.kernel(centred).for_arguments(x), "emulator")
    np.testing.assert_allclose(wb.build(sch, "emulator")(x), centred(x), atol=1e-6)
