"""f32 matmul against numpy's OpenBLAS: by hand, by default, and after 256 trials.

python benchmarks/matmul.py [--trials 256] [--sizes 1024 509] [--threads 1 2]
"""

import argparse
import statistics
import tempfile
import time

import fair
import numpy as np

import workbench as wb
from workbench.runtime.arguments import example_arrays
from workbench.runtime.cpu import compile_kernel


def by_hand(kernel, target):
    rows, columns = target.processor.vector_registers // 8 + 4, target.panel_width(4)
    sch = wb.Schedule(kernel)
    i, j, k = sch.get_loops("C")
    i_0, i_1, i_2 = sch.split(i, [None, 16, rows])
    j_0, j_1 = sch.split(j, [None, columns])
    sch.reorder(i_0, j_0, i_1, k, i_2, j_1)
    packed = sch.cache_read("C", "B")
    sch.transform_layout(packed, ("write", 0), lambda k, j: (j // columns, k, j % columns))
    row, column = sch.get_loops(packed)
    sch.vectorize(sch.split(column, [None, columns])[1])
    sch.parallel(row)
    sch.unroll(i_2)
    sch.vectorize(j_1)
    sch.parallel(sch.fuse(i_0, j_0))
    return sch


def build_milliseconds(kernel, target):
    times = []
    for sch in wb.sample_schedules(kernel, target, 41):
        start = time.perf_counter()
        compile_kernel(sch.mod.kernels[0], target)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def row(size, threads, trials):
    kernel, target = wb.ops.matmul(size, size, size), wb.Target("cpu", threads=threads)
    build = build_milliseconds(kernel, target)
    runs = {
        "hand": wb.build(by_hand(kernel, target), target),
        "default": wb.build(wb.default_schedule(kernel, target), target),
    }
    start = time.perf_counter()
    if trials:
        with tempfile.TemporaryDirectory() as folder:
            options = {"database": f"{folder}/tuning.db", "early_stopping": None, "progress": False}
            result = wb.tune(kernel, target, max_trials=trials, **options)
            runs["tuned"], trials = result.build(), result.tasks[0].trials
    wall = time.perf_counter() - start
    a, b, c = example_arrays(kernel)
    for run in runs.values():
        c[...] = np.nan
        run(a, b, c)
        fair.assert_agrees(c, a.astype(np.float64) @ b)
    contenders = {name: lambda run=run: run(a, b, c) for name, run in runs.items()}
    times = fair.interleaved(
        {**contenders, "blas": lambda: np.matmul(a, b, out=c)}, threads, 9, 0.1
    )
    ratios = " | ".join(f"{times['blas'] / times[name]:.2f}" for name in runs)
    speed = 2 * size**3 / times["blas"] / 1e9
    search = f"{trials} in {wall:.0f} s"
    return f"| {size}³ | {threads} | {speed:.0f} | {ratios} | {search} | {build:.0f} ms |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 509])
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, wb.Target().threads}))
    options = parser.parse_args()
    print(fair.machine())
    print("| size | threads | OpenBLAS GFLOP/s | hand | default | tuned | trials | median build |")
    for size in options.sizes:
        for threads in options.threads:
            print(row(size, threads, options.trials), flush=True)


if __name__ == "__main__":
    main()
