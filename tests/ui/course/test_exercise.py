import numpy as np
import pytest

import workbench as wb
from tests.support import kernel
from workbench.measure.stopwatch import Measurement, Stopwatch
from workbench.ui.course import Exercise, require
from workbench.ui.course.exercise import race

SCALE = """
def scale(X: f32[16, 16], Y: f32[16, 16]):
    for i, j in grid(16, 16):
        Y[i, j] = X[i, j] * 2.0
"""


@pytest.fixture(autouse=True)
def timings(monkeypatch):
    """Whatever is timed runs once, and takes a millisecond. Gives the list of those timings."""
    taken = []

    def measure(watch, *_, **__):
        taken.append(watch.first_call())
        return Measurement((1e-3,))

    monkeypatch.setattr(Stopwatch, "measure", measure)
    monkeypatch.setattr("workbench.ui.course.timing._SETTLING_SECONDS", 0)
    return taken


def vectorized(text=SCALE):
    sch = wb.Schedule(kernel(text))
    sch.vectorize("j")
    return sch


def test_a_right_answer_is_judged_against_its_goal_and_never_raises():
    easy = Exercise(kernel(SCALE), 4, than=4e-3, hint="Look again.").check(vectorized())
    hard = Exercise(kernel(SCALE), 4, than=3e-3, hint="Look <again>.").check(vectorized())
    assert (easy.is_right, easy.is_fast, hard.is_right, hard.is_fast) == (True, True, True, False)
    assert (easy.speedup, hard.speedup) == (4, 3)
    assert repr(easy).startswith("Solved") and "Look" not in repr(easy)
    assert repr(hard).startswith("Not yet") and "Look &lt;again&gt;" in hard._repr_html_()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("2.0", "3.0", "Y[0, 0] is"),
        ("grid(16, 16)", "grid(15, 16)", "16 of 256 elements differ"),
        ("X: f32[16, 16]", "X: f32[16, 32]", "This exercise is about scale("),
    ],
)
def test_a_wrong_answer_is_told_where_even_after_a_right_one(old, new, words):
    exercise = Exercise(kernel(SCALE), than=1.0)
    assert exercise.check(kernel(SCALE)).is_right
    verdict = exercise.check(kernel(SCALE.replace(old, new)))
    assert not verdict.is_right and not verdict.is_fast
    assert words in verdict.message


def test_an_answer_that_overwrites_an_input_is_wrong_and_spoils_no_later_check():
    exercise = Exercise(kernel(SCALE), than=1.0)
    assert "X[0, 0] is 0.0" in exercise.check(kernel(SCALE + "        X[i, j] = 0.0\n")).message
    assert not exercise.check(kernel(SCALE.replace("X[i, j] * 2.0", "0.0"))).is_right
    assert exercise.check(kernel(SCALE)).is_right


def test_an_unchanged_answer_is_known_without_timing(timings):
    looked_at = wb.Schedule(kernel(SCALE))
    looked_at.get_loops("Y")
    exercise = Exercise(kernel(SCALE), 0.01, than=vectorized())
    for answer in (looked_at, kernel(SCALE.replace("scale", "mine")), vectorized()):
        assert repr(exercise.check(answer)).startswith("Not yet. Nothing has changed")
    assert not timings


def test_the_rival_is_the_schedule_as_it_was():
    relu = wb.ops.relu((64, 64))
    mine = wb.Schedule(relu)
    rows, columns = mine.get_loops(relu.blocks[0].name)
    mine.bind(rows, "threadIdx.x")
    exercise = Exercise(relu, 1.1, "emulator", than=mine)
    mine.undo()
    mine.bind(rows, "blockIdx.x")
    mine.bind(columns, "threadIdx.x")
    assert exercise.check(mine).status == "Solved"


@pytest.mark.parametrize("rival", [1e3, 1e-9])
def test_on_a_busy_machine_it_cannot_tell(monkeypatch, rival):
    monkeypatch.setattr(Stopwatch, "measure", lambda *_: Measurement((1e-3,), contention=0.5))
    verdict = Exercise(kernel(SCALE), than=rival, hint="Look again.").check(vectorized())
    assert (verdict.is_right, verdict.is_busy, verdict.is_fast) == (True, True, False)
    assert repr(verdict).startswith("Cannot tell") and "the machine was busy" in verdict.message
    assert "Look" not in verdict.message


def test_a_race_waits_for_a_calm_turn_and_uneven_samples_decide_only_by_a_clear_margin():
    turns = iter([Measurement((9.0,), contention=0.5)] * 3 + [Measurement((1.0,))])
    assert race(lambda: Measurement((4.0,)), lambda: next(turns), 2) == (4.0, 1.0, False)
    uneven = Measurement((1.0, 1.0, 2.0, 2.0))
    outcomes = [race(lambda: Measurement((4.0,)), lambda: uneven, goal) for goal in (1.5, 3, 5)]
    assert [each.is_busy for each in outcomes] == [False, True, False]


def test_a_structure_is_required_before_any_timing(timings):
    wanted = [require.vectorized("j"), require.parallel("i")]
    exercise = Exercise(kernel(SCALE), than=1e3, requires=wanted)
    sch = vectorized()
    verdict = exercise.check(sch)
    assert (verdict.status, verdict.is_right, timings) == ("Not yet", True, [])
    assert verdict.unmet == ("The loop over i runs on several threads",)
    sch.parallel("i")
    assert Exercise(kernel(SCALE), None, requires=wanted).check(sch).is_fast and not timings
    assert exercise.check(sch).status == "Solved"


def test_a_hint_is_about_what_is_still_lacking():
    wanted = [require.vectorized("j"), require.no_threads()]
    exercise = Exercise(kernel(SCALE), than=1e-9, requires=wanted, hint="A", speed_hint="B")
    threaded = vectorized()
    threaded.parallel("i")
    answers = (kernel(SCALE), vectorized(), threaded)
    assert [exercise.check(x).message.partition("Hint: ")[2] for x in answers] == ["A", "B", ""]


def test_the_explorer_of_an_exercise_has_its_coach_and_its_rival(monkeypatch):
    monkeypatch.setattr("workbench.ui.exploring.explore", lambda *given, coach: (given, coach))
    sch = vectorized()
    given, coach = Exercise(kernel(SCALE), than=0.5, coach=False).explore(sch)
    assert (given[0], given[1], coach) == (sch, {"500 ms": 0.5}, False)


def test_the_rival_may_be_a_function_of_all_arrays_of_the_inputs_or_of_none():
    seen = []
    for than in (
        lambda x, y: seen.append(np.multiply(x, 2, out=x).shape + y.shape),
        lambda x: seen.append(x.shape),
        lambda: seen.append(()),
    ):
        exercise = Exercise(kernel(SCALE), than=than)
        assert exercise.check(vectorized()).is_fast and exercise.check(vectorized()).is_fast
    assert set(seen) == {(16, 16, 16, 16), (16, 16), ()}


def test_a_built_kernel_serves_as_answer_and_as_rival():
    plain = wb.build(kernel(SCALE))
    exercise = Exercise(kernel(SCALE), than=plain, requires=require.vectorized())
    assert exercise.check(wb.build(vectorized())).status == "Solved"
    assert exercise.check(wb.build(vectorized(SCALE.replace("2.0", "3.0")))).status == "Wrong"


def test_an_open_kernel_is_judged_at_each_size():
    text = "N = wb.sizes('N')\n" + SCALE.replace("16", "N")
    exercise = Exercise(kernel(text), 1, than=1.0, sizes=[{"N": 8}, {"N": 21}])
    assert "at N=21" in exercise.check(vectorized(text)).message
    cut_short = kernel(text.replace("grid(N, N)", "grid(N, min(N, 16))"))
    assert exercise.check(cut_short).status == "Wrong"


def test_a_missing_compiler_is_not_the_students_fault(monkeypatch):
    def missing():
        raise wb.BuildError("Compiling CUDA needs NVRTC.")

    monkeypatch.setattr("workbench.backends.cuda.nvrtc._library", missing)
    sch = wb.Schedule(kernel(SCALE))
    sch.bind("j", "threadIdx.x")
    verdict = Exercise(kernel(SCALE), 2, wb.Target("cuda", arch="sm_80")).check(sch)
    assert repr(verdict) == "Cannot tell. Compiling CUDA needs NVRTC."


def test_an_exercise_shows_its_goals():
    exercise = Exercise(kernel(SCALE), 3, requires=[require.no_threads()])
    assert repr(exercise).splitlines()[1:] == [
        "• It uses no threads.",
        "• It is 3× as fast as the plain loops.",
    ]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"faster_by": 0}, "faster_by"),
        ({"coach": "off"}, "coach must be"),
        ({"than": "numpy"}, "than takes"),
        ({"than": lambda a, b, c: 0}, "must take X, Y, the inputs alone, or nothing"),
        ({"than": lambda: 0, "target": "emulator"}, "tells no time"),
        ({"requires": ["parallel"]}, "requires takes"),
        ({"requires": require.parallel("k")}, "no loop called 'k'. It has: i, j"),
        ({"requires": require.fused("Y")}, "no temporary called 'Y'"),
        ({"sizes": 64}, "sizes takes"),
    ],
)
def test_bad_input_is_named(given, words):
    with pytest.raises(wb.ArgumentError, match=words):
        Exercise(kernel(SCALE), **given)
