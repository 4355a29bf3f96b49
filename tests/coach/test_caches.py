import pytest

import workbench as wb
from tests.coach.test_suggestions import MATMUL, TURN
from tests.support import kernel
from workbench import host
from workbench.analysis.walk import walk
from workbench.coach import caches
from workbench.coach.caches import Cache, caches_of, hits, simulate, toy_cache

TARGET = wb.Target()
SMALL = Cache("L1", 4096, 64, 4), Cache("L2", 24576, 64, 8)


def missed(accesses, shape):
    """The accesses that miss, by plain Python. Each is a buffer's name and an address."""
    sets, found = {}, []
    for name, address in accesses:
        line = address // shape.line
        held = sets.setdefault(line % (shape.size // shape.line // shape.ways), [])
        held.remove(line) if line in held else found.append((name, address))
        held[:] = [line, *held[: shape.ways - 1]]
    return found


def test_misses_are_those_of_a_plain_simulator():
    accesses = [
        access
        for i in range(128)
        for j in range(i + 1)
        for access in (("A", 4 * (128 * j + i)), ("B", 4 * (128 * 128 + 128 * i + j)))
    ]
    first = missed(accesses, SMALL[0])
    levels = accesses, first, missed(first, SMALL[1])
    text = TURN.replace("i, j in grid(128, 128):", "i in range(128):\n      for j in range(i + 1):")
    found = simulate(kernel(text), TARGET, SMALL)
    for name in "AB":
        counts = [sum(each == name for each, _ in level) for level in levels]
        assert [found.accesses[name], *found.misses[name]] == counts
    assert found.is_whole and "Simulated" in repr(found)


@pytest.mark.parametrize(("row", "misses"), [(256, 32 * 16), (272, 32)])
def test_rows_that_share_a_set_evict_each_other(row, misses):
    text = f"""
def f(A: f32[32, {row}], S: f32[1]):
    for j, i in grid(16, 32):
        S[0] = A[i, j]
"""
    assert simulate(kernel(text), TARGET, SMALL).misses["A"][0] == misses


def test_lanes_of_an_outer_loop_go_side_by_side():
    sch = wb.Schedule(kernel(MATMUL))
    before = simulate(sch.mod.kernels[0], TARGET, SMALL).misses["B"][0]
    sch.vectorize("j")
    assert simulate(sch.mod.kernels[0], TARGET, SMALL).misses["B"][0] == before // 16


def test_stretches_of_a_long_run_scale_up_to_the_whole(monkeypatch):
    whole = simulate(kernel(MATMUL), TARGET, SMALL)
    monkeypatch.setattr(caches, "BUDGET", 1 << 18)
    scaled = simulate(kernel(MATMUL), TARGET, SMALL)
    assert whole.is_whole and not scaled.is_whole and "scaled up" in scaled.label
    for name in "ABC":
        assert scaled.misses[name] == pytest.approx(whole.misses[name], rel=0.1)


def test_each_access_of_a_picture_hits_or_misses():
    small = kernel(TURN.replace("128", "8"))
    iterations, _ = walk(small, 100)
    found = hits(small, iterations, toy_cache(small))
    assert [read for read, _ in found] == [False] * 64
    assert [written for _, written in found] == [False, True, True, True] * 16


def test_lines_and_ways_are_the_systems(tmp_path, monkeypatch):
    folder = tmp_path / "sys/devices/system/cpu/cpu0/cache/index0"
    folder.mkdir(parents=True)
    told = {"type": "Data", "level": 1, "coherency_line_size": 128, "ways_of_associativity": 12}
    for name, value in told.items():
        (folder / name).write_text(f"{value}\n")
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(host.platform, "system", lambda: "Linux")
    assert [(x.line, x.ways) for x in caches_of(TARGET)] == [(128, 12), (64, 8), (64, 8)]
