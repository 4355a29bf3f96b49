"""Updates that several threads make to one element: histograms, scatters, and sums over blocks."""

import pytest

import workbench as wb
from tests.support import assert_close, kernel, run_as_python
from workbench.backends.emulator.machine import emulate
from workbench.lower.gpu.nodes import map_leaves
from workbench.runtime.arguments import example_arrays

HISTOGRAM = """
def histogram(X: f32[3000], H: i32[10]):
    for b in range(10):
        H[b] = 0
    for i in range(3000):
        b = int(abs(X[i]) * 9.99)
        if X[i] > -0.5:
            H[b] += 1
"""
UPDATES = {
    "f32": "$ + $x",
    "f64": "max($, $x)",
    "f16": "$ + 1",
    "bf16": "min($, $x)",
    "i8": "$ - $x",
    "u16": "$ ^ $x",
    "i32": "$ * $x",
    "u32": "min($, $x)",
    "i64": "$ + $x",
    "u64": "$ | $x",
    "boolean": "$ or $x",
}


def agrees(sch, text, target):
    actual = example_arrays(kernel(text))
    expected = [array.copy() for array in actual]
    run_as_python(text, expected)
    wb.build(sch, target)(*actual)
    assert_close(actual, expected)


def spread(text, loop="i", threads=64):
    sch = wb.Schedule(kernel(text))
    block, thread = sch.split(loop, [None, threads])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    return sch


def test_every_type_and_combiner(nvrtc, request):
    params = ", ".join(f"X_{x}: {x}[150], Y_{x}: {x}[8]" for x in UPDATES)
    text = f"def scatter(at: i32[150], {params}):\n for i in range(150):\n"
    for dtype, update in UPDATES.items():
        text += f"  $ = {update}\n".replace("$x", f"X_{dtype}[i]").replace("$", f"Y_{dtype}[at[i]]")
    sch = spread(text)
    agrees(sch, text, "emulator")
    ptx = wb.build(sch, wb.Target("cuda", arch="sm_80")).source("ptx")
    assert all(each in ptx for each in ("add.f32", "min.u32", "or.b64", "cas.b32", "cas.b64"))
    request.getfixturevalue("fake_gpu")
    agrees(sch, text, "cuda")


def test_a_histogram_is_bound_by_default(any_gpu):
    sch = wb.default_schedule(kernel(HISTOGRAM), "emulator")
    launch = wb.build(sch, "emulator").counts()["launches"][-1]
    assert launch["grid"][0] > 1 and launch["block"][0] >= 32
    for target in ("emulator", "cuda"):
        agrees(sch, HISTOGRAM, target)


def test_bins_in_shared_memory(any_gpu):
    text = """
    def histogram(X: u8[4, 500], H: i32[16]):
        for part in range(4):
            own: i32[16]
            for b in range(16):
                own[b] = 0
            for i in range(500):
                own[X[part, i] % 16] += 1
            for c in range(16):
                H[c] += own[c]
    """
    sch = wb.Schedule(kernel(text))
    sch.bind("part", "blockIdx.x")
    for loop in ("b", sch.split("i", [None, 32])[1], "c"):
        sch.bind(loop, "threadIdx.x")
    run = wb.build(sch, "emulator")
    assert "__shared__" in run.source("cuda") and run.counts()["barriers"] == 2 * 4
    for target in ("emulator", "cuda"):
        agrees(sch, text, target)


def test_a_block_combines_its_threads_before_it_adds(any_gpu):
    text = "def total(X: f32[1000], S: f32[1]):\n for i in range(1000):\n  S[0] += X[i]"
    sch = spread(text)
    (launch,) = wb.build(sch, "emulator").counts()["launches"]
    assert [x["requests"] for x in launch["accesses"] if x["buffer"] == "S"] == [16]
    for target in ("emulator", "cuda"):
        agrees(sch, text, target)


@pytest.mark.parametrize(
    "body",
    [
        "Y[at[i]] = X[i]",
        "Y[at[i]] = Y[at[i]] * 2 + X[i]",
        "Y[at[i]] += X[i]\n  X[i] = Y[at[i]]",
        "Y[at[i]] += X[i]\n  Y[at[i]] *= X[i]",
    ],
)
def test_what_depends_on_the_order_is_refused(body):
    with pytest.raises(wb.ScheduleError, match="depending on the data"):
        spread(f"def f(at: i32[99], X: f32[99], Y: f32[8]):\n for i in range(99):\n  {body}")


def test_the_emulator_sees_a_read_that_races_with_updates():
    text = "def f(at: i32[99], Y: f32[8], Z: f32[99]):\n for i in range(99):\n  Y[at[i]] += 1"
    program = wb.build(spread(text), "emulator").program
    (launch,) = program.steps

    def then_read(update):
        return [update, update._replace(buffer=program.params[2], value=update.target)]

    racy = launch._replace(body=map_leaves(launch.body, then_read))
    with pytest.raises(wb.HazardError, match="updates it and thread .* reads it"):
        emulate(program._replace(steps=(racy,)), example_arrays(kernel(text)))
