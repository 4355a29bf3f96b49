"""Each kernel has one fault. Times and roofs are given, and the rest is worked out."""

import pytest

import workbench as wb
from tests.support import kernel
from workbench.coach import caches
from workbench.coach.assembly import Assembly, assembly
from workbench.coach.diagnosis import Evidence, diagnose
from workbench.coach.faults import Nest
from workbench.coach.profiling import busiest_run
from workbench.runtime.roofs import Roofs

TARGET = wb.Target(threads=4, arch="avx2")
ROOFS = Roofs(4, 100e9, {"L2": 200e9, "L3": 80e9, "memory": 20e9})
POLYNOMIAL = "((A[i, j] * 0.5 + 1.0) * A[i, j] + 2.0) * A[i, j] + 3.0"


def mapped(outer="parallel", inner="vectorized", value=POLYNOMIAL):
    return f"""
def f(A: f32[1024, 1024], B: f32[1024, 1024]):
    for i in {outer}(1024):
        for j in {inner}(1024):
            B[i, j] = {value}
"""


def tiled(rows):
    return f"""
def f(A: f32[8, 64, {rows}], B: f32[64, 16], C: f32[8, {rows}, 16]):
    for t in parallel(8):
        for k in range(64):
            for i in unrolled({rows}):
                for j in vectorized(16):
                    C[t, i, j] += A[t, k, i] * B[k, j]
"""


SUMS = """
def f(A: f32[8, 4096, 8], S: f32[8, 8]):
    for i in parallel(8):
        for k in range(4096):
            for j in vectorized(8):
                S[i, j] += A[i, k, j]
"""
SWEEPS = f"""
def f(A: f32[4, {TARGET.processor.caches[1] // 2}]):
    for i in parallel(4):
        for t in range(20):
            for j in vectorized({TARGET.processor.caches[1] // 2}):
                A[i, j] = A[i, j] * 0.5
"""


def diagnosis(text, seconds):
    built = kernel(text)
    (block,), found = built.blocks, assembly(built, TARGET)
    # Multiplications stand for the samples.
    lines = (x._replace(share=float("mul" in x.text or "fm" in x.text)) for x in found.lines)
    busiest = busiest_run(Assembly(built, tuple(lines)), block.id)
    evidence = Evidence(seconds, busiest, caches.simulate(built, TARGET), lambda _: ROOFS)
    return diagnose(Nest(built, block, TARGET), evidence)


@pytest.mark.parametrize(
    ("text", "seconds", "kind", "words"),
    [
        (mapped(value="A[j, i]"), 5e-3, "strided", "lie 4 KiB apart in A"),
        (mapped(inner="range", value="A[j, i]"), 5e-3, "strided", "4 bytes of each 64-byte"),
        (SWEEPS, 1.0, "cache", "comes back to A"),
        (SUMS, 1e-3, "chain", "Along k, each addition to S waits"),
        (mapped(inner="range"), 1e-3, "scalar", "256-bit register of this CPU holds 8"),
        (tiled(16), 1e-3, "spills", "16 for vectors"),
        (mapped(outer="range"), 1e-3, "idle", "there are 4"),
        (mapped(value="A[i, j]"), 160e-6, "roof", "12 MiB"),
        (tiled(6), 1.1e-6, "roof", "89.4 GFLOP/s"),
        (tiled(6), 1e-4, "unclear", "none of the usual faults"),
    ],
)
def test_the_one_fault_is_named(text, seconds, kind, words, monkeypatch):
    monkeypatch.setattr(caches, "BUDGET", 1 << 22)
    found = diagnosis(text, seconds)
    assert found.kind == kind, found
    assert words in found.reason
