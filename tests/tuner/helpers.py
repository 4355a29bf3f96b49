"""Kernels, a synthetic machine, and sketches that misbehave."""

import math
from dataclasses import replace

import numpy as np

import workbench as wb
from tests.support import kernel
from workbench.ir.tree import all_loops
from workbench.runtime.arguments import example_arrays
from workbench.space.sketch import Sketch
from workbench.tuner import events

#: A CPU that this is not. With `runner=`, a search for it starts no process.
ELSEWHERE = wb.Target("cpu", 2, "avx2" if wb.Target().processor.is_arm else "neon")
ONE_THREAD = wb.Target("cpu", threads=1)


def matmul_text(n=32, names="mm A B C i j k"):
    f, a, b, c, i, j, k = names.split()
    return f"""
def {f}({a}: f32[{n}, {n}], {b}: f32[{n}, {n}], {c}: f32[{n}, {n}]):
    for {i}, {j} in grid({n}, {n}):
        {c}[{i}, {j}] = 0.0
        for {k} in range({n}):
            {c}[{i}, {j}] += {a}[{i}, {k}] * {b}[{k}, {j}]
"""


def matmul(n=32, names="mm A B C i j k"):
    return kernel(matmul_text(n, names))


def scale(n=64, factor=2.0):
    return kernel(f"""
def scale(A: f32[{n}], B: f32[{n}]):
    for i in range({n}):
        B[i] = A[i] * {factor}
""")


def assert_multiplies(run, n=32):
    a, b, c = example_arrays(matmul(n), seed=5)
    run(a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, atol=1e-4)


def hand_schedule(n=32):
    sch = wb.Schedule(matmul(n))
    i, j, k = sch.get_loops("C")
    io, ii = sch.split(i, [None, 2])
    jo, ji = sch.split(j, [None, 8])
    sch.reorder(io, jo, k, ii, ji)
    sch.vectorize(ji)
    sch.unroll(ii)
    return sch


def split_first(sch):
    """A schedule function with as many candidates as the first loop has iterations, less one."""
    loop = sch.get_loops(sch.get_child_blocks()[0])[0]
    sch.split(loop, [None, sch.sample_categorical(list(range(2, sch.get(loop).extent + 1)))])


def synthetic_time(scheduled, target):
    """A time that depends on the loops alone, and is least where they are about 6 long."""
    loops = all_loops(scheduled)
    size = scheduled.params[0].size
    return 1e-7 * size * (1 + sum(abs(math.log(x.extent / 6)) for x in loops) / len(loops))


def pretend(program, database, **arguments):
    """A finished search on the synthetic machine."""
    arguments.setdefault("runner", synthetic_time)
    run = wb.start_tuning(program, ELSEWHERE, database=database, **arguments)
    run.result()
    return run


def trials(run):
    return [event for event in run.events if isinstance(event, events.Trial)]


def scripts(run):
    return [run.schedule_of(trial).mod.script() for trial in trials(run)]


class Swap(Sketch):
    """Puts another kernel in the place of the one being scheduled, as a compiler bug might."""

    knobs = {}

    def __init__(self, name, other):
        self.name, self.other = name, other

    def default(self):
        return {}

    def apply(self, sch, decisions):
        swapped = wb.Module({sch.func_working_on: self.other})
        sch.restore(replace(sch.state, mod=swapped))
