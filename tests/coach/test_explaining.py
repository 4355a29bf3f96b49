import pytest

import workbench as wb
from tests.coach.support import Estimator, cycles
from tests.coach.test_suggestions import DOT, SEIDEL, TARGET
from tests.support import kernel


def explained(sch, target=TARGET, sizes=None):
    return wb.explain(sch, target, sizes, runner=Estimator())


def by_hand(depth=128, packs=True, has_tile=True, shares=True):
    sch = wb.Schedule(wb.ops.matmul(384, 512, 1024))
    i, j, k = sch.get_loops("C")
    j0, j1 = sch.split(j, [None, 16])
    i0, i1 = sch.split(i, [None, 6])
    k0, k1 = sch.split(k, [None, depth])
    sch.reorder(j0, k0, i0, k1, i1, j1)
    if packs:
        sch.vectorize(sch.get_loops(sch.pack("C", 1, i0))[-1])
    if has_tile:
        sch.unroll(i1)
        sch.vectorize(j1)
    if shares:
        sch.parallel(j0)
    return sch


def test_each_idea_is_worth_what_the_schedule_loses_without_it():
    def time(**options):
        return cycles(by_hand(**options).mod.kernels[0], TARGET)

    found = explained(by_hand())
    tile, cache, pack, threads = found
    assert tile.title == "Keep a 6×16 register tile of C"
    assert cache.title.startswith("Tile k for L")
    assert (pack.title, threads.title) == ("Pack B", "Run j_0 in parallel")
    assert tile.speedup == pytest.approx(time(has_tile=False) / time())
    assert cache.speedup == pytest.approx(time(depth=1024) / time())
    assert pack.speedup == pytest.approx(time(packs=False) / time())
    assert threads.speedup == pytest.approx(time(shares=False) / time())
    assert (pack.steps, threads.script) == ((5, 6), "sch.parallel(j_0)\n")
    assert found.speedup == pytest.approx(cycles(wb.ops.matmul(384, 512, 1024), TARGET) / time())
    assert "9 steps, 4 ideas" in repr(found)


@pytest.mark.parametrize(
    ("make", "target"),
    [
        (lambda: wb.default_schedule(wb.ops.softmax((64, 512)), TARGET), TARGET),
        (lambda: wb.default_schedule(kernel(SEIDEL), TARGET), TARGET),
        (lambda: wb.default_schedule(wb.ops.matmul(64, 64, 64), "emulator"), "emulator"),
        (
            lambda: wb.sample_schedules(wb.ops.conv2d(1, 8, 12, 12, 16, 3, padding=1), TARGET, 1)[
                0
            ],
            TARGET,
        ),
    ],
)
def test_every_step_is_in_one_idea(make, target):
    sch = make()
    found = explained(sch, target)
    numbers = sorted(number for part in found for number in part.steps)
    assert numbers == [*range(1, sch.state.steps + 1)]
    assert len(found) <= len(numbers) / 2
    assert any(part.speedup for part in found)
    assert found.is_estimate == (target == "emulator") == ("estimates" in repr(found))


def test_what_builds_on_an_idea_is_left_out_of_both_timings():
    sch = wb.Schedule(wb.ops.softmax((64, 512)))
    sch.compute_at("Exp", "Sum.i")
    plain, fused = (cycles(x.kernels[0], TARGET) for x in (sch.original, sch.mod))
    sch.vectorize(sch.get_loops("Exp")[-1])
    fusion, lanes = explained(sch)
    assert fusion.without == (lanes.title,)
    assert fusion.speedup == pytest.approx(plain / fused)


def test_open_sizes_modules_and_plain_kernels():
    assert repr(explained(kernel(DOT))) == "No step has been taken."
    opened = kernel('N = wb.sizes("N")\n' + DOT.replace("4096", "N"))
    sch = wb.default_schedule(wb.Module({"a": wb.ops.relu((64, 64)), "b": opened}), TARGET)
    sch.work_on("b")
    found = explained(sch, sizes={"N": 4096})
    assert "Reduce S in vector lanes" in [part.title for part in found]
    assert "Y" not in "".join(part.script for part in found)
