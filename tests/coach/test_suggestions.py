import itertools
import math

import numpy as np
import pytest

import workbench as wb
from tests.coach.support import Estimator, cycles
from tests.support import check, kernel
from workbench.coach.runner import Runner, Score
from workbench.coach.subject import subject_of
from workbench.coach.suggestions import ideas, ranked, unblocking
from workbench.measure.stopwatch import Measurement, Stopwatch

TARGET = wb.Target(threads=4, arch="avx2")
MATMUL = """
def matmul(A: f32[96, 64], B: f32[64, 128], C: f32[96, 128]):
    for i, j in grid(96, 128):
        C[i, j] = 0.0
        for k in range(64):
            C[i, j] += A[i, k] * B[k, j]
"""
DOT = """
def dot(A: f32[4096], B: f32[4096], S: f32[1]):
    S[0] = 0.0
    for i in range(4096):
        S[0] += A[i] * B[i]
"""
SCAN = """
def scan(X: f32[40, 64], Y: f32[40, 64]):
    for j in range(64):
        Y[0, j] = X[0, j]
        for i in range(1, 40):
            Y[i, j] = Y[i - 1, j] + X[i, j]
"""
SLANTED = """
def slanted(A: f32[12, 12]):
    for i in range(1, 12):
        for j in range(11):
            A[i, j] = A[i - 1, j + 1] * 0.5
"""
SCRATCH = """
def scratch(A: f32[8, 8], T: f32[8]):
    for i in range(8):
        for j in range(8):
            T[j] = A[i, j] * 2.0
        for j in range(8):
            A[i, j] = T[7 - j]
"""
SEIDEL = """
def seidel(A: f32[600, 600]):
    for t in range(16):
        for i in range(1, 599):
            for j in range(1, 599):
                A[i, j] = (A[i - 1, j] + A[i, j - 1] + A[i, j + 1] + A[i + 1, j]) / 4.0
"""
TURN = """
def turn(A: f32[128, 128], B: f32[128, 128]):
    for i, j in grid(128, 128):
        B[i, j] = A[j, i]
"""


def suggested(program, target=TARGET, sizes=None):
    return ranked(ideas(program, target, sizes, runner=Estimator()))


def names(idea):
    return [instruction.name for instruction in idea.trace]


def test_ideas_are_short_ranked_and_leave_the_schedule_alone():
    sch = wb.Schedule(kernel(MATMUL))
    state, found = sch.state, suggested(sch)
    assert sch.state is state
    assert len(found) > 1
    assert [x.speedup for x in found] == sorted((x.speedup for x in found), reverse=True)
    for idea in found:
        applied, pasted = sch.copy(), sch.copy()
        idea.apply(applied)
        exec(idea.script, {"sch": pasted})
        assert applied.mod == pasted.mod == idea.kernel
        assert applied.state.steps <= 6
        assert idea.speedup == pytest.approx(
            cycles(kernel(MATMUL), TARGET) / cycles(idea.kernel, TARGET)
        )
        assert idea.title in repr(found) and "sch." not in idea.hint
    assert "register tile of C" in found[0].title
    assert "512 bytes in B" in found[0].reason
    assert found[0].place == sch.get("C").id


@pytest.mark.parametrize(("text", "step"), [(DOT, "rfactor"), (SCAN, "fission")])
def test_an_idea_brings_the_step_that_unblocks_it(text, step):
    sch = wb.Schedule(kernel(text))
    idea = next(x for x in ideas(sch, TARGET, runner=Estimator()) if step in names(x))
    assert f"First {step}" in idea.reason
    idea.apply(sch)
    check(sch, text)


def test_ideas_go_on_from_loops_that_have_their_kinds():
    sch = wb.Schedule(kernel(MATMUL))
    sch.parallel("i")
    sch.reorder("k", "j")
    sch.vectorize("j")
    idea = next(each for each in suggested(sch) if "register tile" in each.title)
    assert names(idea)[0] == "serial"
    idea.apply(sch)
    assert "parallel(" in sch.script()
    check(sch, MATMUL, targets=("cpu",))


@pytest.mark.parametrize("make", [lambda: wb.ops.softmax((256, 512)), lambda: kernel(SEIDEL)])
def test_following_the_top_idea_comes_near_the_default(make):
    sch = wb.Schedule(make())
    goal = cycles(wb.default_schedule(sch, TARGET).mod.kernels[0], TARGET) / 0.7
    for _ in range(8):
        if cycles(sch.mod.kernels[0], TARGET) > goal:
            suggested(sch)[0].apply(sch)
    assert cycles(sch.mod.kernels[0], TARGET) <= goal


def test_a_dead_end_is_not_listed_above_the_idea_that_leads_further():
    fast, slow, needed = suggested(kernel(MATMUL))[:3]
    needed = type(needed)(**vars(needed) | {"is_needed": True, "speedup": slow.speedup * 1.01})
    assert ranked([fast, slow, needed]) == [needed, slow]


def test_nothing_is_offered_where_nothing_helps():
    found = suggested(kernel("def f(A: f32[1]):\n    A[0] = 1.0"))
    assert found == [] and "Nothing" in repr(found)


def test_steps_for_open_sizes_serve_every_size():
    text = 'N = wb.sizes("N")\n' + DOT.replace("4096", "N")
    sch = wb.Schedule(wb.parse(text))
    suggested(sch, sizes={"N": 4096})[0].apply(sch)
    assert sch.mod.sizes == ("N",)
    check(sch.specialize(N=77), DOT.replace("4096", "77"))
    with pytest.raises(wb.ArgumentError, match="open sizes"):
        wb.suggest(sch)
    with pytest.raises(wb.ArgumentError, match="one number"):
        wb.suggest(sch, sizes={"N": [1, 2]})


def test_of_a_module_the_chosen_kernel_is_coached():
    sch = wb.Schedule(wb.Module({"a": kernel(DOT), "b": kernel(SCAN)}))
    with pytest.raises(wb.ArgumentError, match="Expected one kernel"):
        wb.suggest(sch)
    sch.work_on("b")
    suggested(sch)[0].apply(sch)
    assert sch.mod["a"] == sch.original["a"] and sch.mod["b"] != sch.original["b"]


def test_a_checkpoint_cancels():
    calls = itertools.count()

    def checkpoint():
        if next(calls) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        next(ideas(kernel(MATMUL), TARGET, runner=Estimator(checkpoint=checkpoint)))


def test_the_worker_measures_an_idea():
    found = wb.suggest(kernel(DOT), wb.Target(threads=1))
    assert all(idea.speedup > 0 and "measured" in idea.gain for idea in found)


def test_on_the_emulator_ideas_speak_of_coalescing():
    sch = wb.Schedule(kernel(TURN.replace("A[j, i]", "A[i, j]")))
    assert "100% coalesced" in suggested(sch, "emulator")[0].reason
    sch.bind("i", "threadIdx.x")
    sch.bind("j", "blockIdx.x")
    before, idea = wb.build(sch, "emulator").estimate(), suggested(sch, "emulator")[0]
    assert "coalescing goes from 12% to 100%" in idea.reason
    assert idea.is_estimate and "estimates" in idea.gain and "measured" not in repr(idea)
    idea.apply(sch)
    assert idea.speedup == pytest.approx(before / wb.build(sch, "emulator").estimate())


def test_on_the_emulator_open_loops_are_bound_one_by_one():
    @wb.kernel
    def doubled(x):
        return x * 2

    x = np.arange(3 * 5 * 70, dtype=np.float32).reshape(3, 5, 70)
    sch = wb.Schedule(doubled.for_arguments(np.ones((8, 32, 256), np.float32)))
    idea = suggested(sch, "emulator")[0]
    assert "100% coalesced" in idea.reason
    idea.apply(sch)
    np.testing.assert_array_equal(wb.build(sch, "emulator")(x), 2 * x)


def test_on_the_emulator_padding_ends_bank_conflicts():
    sch = wb.Schedule(kernel(TURN))
    i, j, y, x = sch.tile(["i", "j"], [32, 32])
    copy = sch.cache_read("B", "A", "shared")
    sch.compute_at(copy, j)
    axes = "blockIdx.y", "blockIdx.x", *("threadIdx.y", "threadIdx.x") * 2
    for loop, axis in zip((i, j, y, x, *sch.get_loops(copy)[-2:]), axes, strict=True):
        sch.bind(loop, axis)
    idea = suggested(sch, "emulator")[0]
    assert names(idea) == ["storage_align"] and "bank conflicts go from" in idea.reason
    idea.apply(sch)
    assert wb.build(sch, "emulator").counts()["bank_conflicts"] == 0


@pytest.mark.parametrize(
    ("text", "before", "name", "arguments", "remedy"),
    [
        (DOT.replace("4096", "32"), "", "parallel", {"loop": "i"}, "rfactor"),
        (SCAN, "", "reorder", {"ordered_loops": ["i", "j"]}, "fission"),
        (SLANTED, "", "reorder", {"ordered_loops": ["j", "i"]}, "skew"),
        (SLANTED, "", "tile", {"loops": ["i", "j"], "factors": [4, 4]}, "skew"),
        (SCRATCH, "", "parallel", {"loop": "i"}, "privatize"),
        (SLANTED, "j", "split", {"loop": "j", "factors": [None, 4]}, "serial"),
    ],
)
def test_a_refused_step_is_unblocked(text, before, name, arguments, remedy):
    sch = wb.Schedule(kernel(text))
    if before:
        sch.vectorize(before)
    with pytest.raises(wb.ScheduleError):
        sch.apply(name, arguments)
    idea = unblocking(sch, name, arguments)
    assert names(idea) == [remedy, name]
    assert math.isnan(idea.speedup) and idea.gain == "not measured"
    idea.apply(sch)
    check(sch, text)


def test_a_step_with_no_remedy_gets_none():
    sch = wb.Schedule(kernel(SCAN))
    assert unblocking(sch, "split", {"loop": "nowhere", "factors": [2, None]}) is None
    assert unblocking(sch, "split", {"loop": "j", "factors": [3, 3]}) is None


def test_a_function_read_for_a_call_is_coached_at_the_sizes_of_that_call():
    @wb.kernel
    def column_sums(table, factor):
        return (table * factor).sum(axis=0)

    class Watcher(Estimator):
        def score(self, subject, kernel):
            seen.add(subject.sized(kernel).params[0].shape)
            return super().score(subject, kernel)

    table = np.arange(70 * 90, dtype=np.float32).reshape(70, 90)
    sch = wb.Schedule(column_sums.for_arguments(table, 0.5))
    for sizes, shape in ((None, (70, 90)), ({"table_0": 33}, (33, 90))):
        seen = set()
        best = ranked(ideas(sch, TARGET, sizes, runner=Watcher()))[0]
        assert seen == {shape}
    best.apply(sch)
    np.testing.assert_allclose(wb.build(sch)(table[:5], 2.0), 2 * table[:5].sum(axis=0))


def test_a_disturbed_time_of_threads_is_taken_again(monkeypatch):
    sch = wb.Schedule(kernel(TURN))
    sch.parallel("i")
    times = iter([Measurement((4e-3,), contention=0.5), Measurement((2e-3,))])
    monkeypatch.setattr(Stopwatch, "measure", lambda *_: next(times))
    subject = subject_of(sch, "cpu", None)
    assert Runner.attempt(Estimator(), subject, subject.kernel, 4e-3) == Score(2e-3)
