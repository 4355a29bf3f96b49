import ctypes

import pytest

import workbench as wb
from tests.coach.test_suggestions import MATMUL
from tests.support import kernel
from workbench.backends.llvm import jit
from workbench.coach.assembly import Assembly, AssemblyLine, assembly, compiled
from workbench.coach.profiling import seconds_by_place
from workbench.coach.sampler import assembled, offsets_in

STAGES = """
def stages(A: f32[64, 512], C: f32[64, 512]):
    B: f32[64, 512]
    for i in range(64):
        for j in range(512):
            B[i, j] = tanh(exp(A[i, j])) / (log(A[i, j] * A[i, j] + 2.0) + 1.0)
        for j in vectorized(512):
            C[i, j] = B[i, j] + 1.0
"""


@pytest.mark.parametrize(("arch", "bits"), [("avx2", 256), ("avx512", 512), ("neon", 128)])
def test_each_block_has_its_instructions_and_each_instruction_its_block(arch, bits):
    stages = kernel(
        STAGES.replace("tanh(exp(A[i, j])) / (log(A[i, j] * A[i, j] + 2.0)", "1.0 / (A[i, j]")
    )
    found = assembly(stages, wb.Target(arch=arch))
    scalar, vector, both = map(found.at, "BCi")
    assert (scalar.vector_bits, vector.vector_bits, vector.spills) == (0, bits, 0)
    assert {*scalar.lines, *vector.lines} < {*both.lines}
    assert {line.place for line in found.lines if "div" in line.text} == {stages.blocks[0].id}
    assert f"{bits}-bit vectors, no spills" in vector.summary


@pytest.mark.parametrize("make", [lambda: wb.ops.softmax((64, 100)), lambda: kernel(MATMUL)])
def test_the_sampled_code_is_the_built_code_to_the_byte(make):
    target = wb.Target(threads=2)
    scheduled = wb.default_schedule(make(), target).mod.kernels[0]
    built, made = wb.build(scheduled, target), compiled(scheduled, target)
    code = built.compiled._replace(code=assembled(made, target.processor))
    offsets = offsets_in(code, sum(bool(x and not x.is_label) for _, x in made.rows))
    loaded = jit.LoadedCode(code.code, code.symbols)
    ours, theirs = (
        ctypes.string_at(entry + int(offsets[0]), int(offsets[-1] - offsets[0]))
        for entry in (loaded.address("entry"), built.address)
    )
    lines = [x.text for _, x in made.rows if x and not x.is_label]
    compared = 0
    for text, start, end in zip(
        lines, offsets - offsets[0], offsets[1:] - offsets[0], strict=False
    ):
        # Constants and outside functions lie elsewhere in the two.
        if not any(word in text for word in ("CPI", "wb_")):
            assert ours[start:end] == theirs[start:end], text
            compared += 1
    assert compared > 100


def test_a_loops_own_time_goes_to_its_blocks():
    stages = kernel(STAGES)
    (outer,), (first, second) = stages.body, stages.blocks
    shares = {outer.id: 0.2, first.id: 0.5, outer.body[0].id: 0.1, second.id: 0.2}
    lines = tuple(AssemblyLine("", place, share=share) for place, share in shares.items())
    seconds = seconds_by_place(Assembly(stages, lines), 8.0)
    assert [seconds[x.id] for x in (outer, first, second)] == pytest.approx([8, 6, 2])


def test_a_profile_finds_the_block_with_a_hundred_times_the_work():
    sch = wb.Schedule(kernel(STAGES))
    sch.parallel("i")
    found = wb.profile(sch)
    assert found.seconds["B"] > found.seconds["C"]
    assert sum(found.seconds.values()) == pytest.approx(found.total) == found.loops["i"]
    assert found.diagnosis.place == sch.get("B").id
    assert sum(line.share for line in found.assembly.lines) == pytest.approx(1)
    assert "Scalar code" in repr(found) and "Simulated" in repr(found)


def test_what_cannot_be_profiled_is_refused():
    sch = wb.Schedule(kernel(STAGES))
    with pytest.raises(wb.ArgumentError, match="counts"):
        wb.profile(sch, "emulator")
    with pytest.raises(wb.ArgumentError, match="wb.kernel"):
        wb.profile(print)
    sch.bind("i", "blockIdx.x")
    with pytest.raises(wb.BuildError, match="bound to blockIdx.x"):
        wb.profile(sch)
