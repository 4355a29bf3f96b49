"""The coach: how far its top suggestions get, how soon the first comes, and what a profile costs.

    python benchmarks/coach.py [follow] [first] [overhead] [--only matmul softmax] [--more] [-v]

`follow` starts from plain loops, takes the top suggestion at most eight times, and gives the speed
that this reaches over that of the default schedule. `--more` adds the textbook and everyday kernels
of nests.py, which takes much longer. `first` times the first idea and all of them on a 256³
matmul, in a new process each time. `overhead` is by how much sampling slows a kernel.
"""

import argparse
import statistics
import subprocess
import sys
import time

import fair
from nests_everyday import EVERYDAY
from nests_textbook import TEXTBOOK

import workbench as wb
from workbench.coach.runner import warmed
from workbench.measure.stopwatch import format_seconds, in_turns

TURNS, GOAL = 8, 0.7

TEXTS = {
    "dot": """
def f(A: f32[200000], B: f32[200000], S: f32[1]):
    S[0] = 0.0
    for i in range(200000):
        S[0] += A[i] * B[i]
""",
    "matvec": """
def f(A: f32[768, 768], x: f32[768], y: f32[768]):
    for i in range(768):
        y[i] = 0.0
        for j in range(768):
            y[i] += A[i, j] * x[j]
""",
    "gemm": """
def f(C: f64[200, 220], A: f64[200, 240], B: f64[240, 220]):
    for i in range(200):
        for j in range(220):
            C[i, j] *= 1.2
        for k in range(240):
            for j in range(220):
                C[i, j] += 1.5 * A[i, k] * B[k, j]
""",
    "gram": """
def f(C: f32[256, 256], A: f32[256, 200]):
    for i in range(256):
        for j in range(i + 1):
            C[i, j] = 0.0
            for k in range(200):
                C[i, j] += A[i, k] * A[j, k]
""",
    "blur": """
def f(X: f32[770, 1026], Y: f32[768, 1024]):
    T: f32[770, 1024]
    for y, x in grid(770, 1024):
        T[y, x] = (X[y, x] + X[y, x + 1] + X[y, x + 2]) / 3.0
    for y, x in grid(768, 1024):
        Y[y, x] = (T[y, x] + T[y + 1, x] + T[y + 2, x]) / 3.0
""",
    "jacobi": """
def f(A: f32[400, 400], B: f32[400, 400]):
    for t in range(10):
        for i in range(1, 399):
            for j in range(1, 399):
                B[i, j] = 0.25 * (A[i, j - 1] + A[i, j + 1] + A[i + 1, j] + A[i - 1, j])
        for i in range(1, 399):
            for j in range(1, 399):
                A[i, j] = 0.25 * (B[i, j - 1] + B[i, j + 1] + B[i + 1, j] + B[i - 1, j])
""",
    "scan": """
def f(X: f32[512, 1024], Y: f32[512, 1024]):
    for j in range(1024):
        Y[0, j] = X[0, j]
        for i in range(1, 512):
            Y[i, j] = Y[i - 1, j] + X[i, j]
""",
    "distances": """
def f(X: f32[512, 64], C: f32[256, 64], D: f32[512, 256]):
    for i, c in grid(512, 256):
        D[i, c] = 0.0
        for k in range(64):
            D[i, c] += (X[i, k] - C[c, k]) * (X[i, k] - C[c, k])
""",
    "bins": EVERYDAY["histogram"].replace("4000000", "500000"),
    "forces": EVERYDAY["nbody"].replace("4096", "1024"),
    "nearest": EVERYDAY["kmeans"].replace("50000", "4000"),
    "paths": TEXTBOOK["floyd"].replace("600", "200"),
    "factor": TEXTBOOK["lu"].replace("900", "256"),
}
MORE = TEXTBOOK | EVERYDAY


def parsed(text):
    return wb.parse(text.replace("prange", "range")).kernels[0]


def kernels():
    ops = wb.ops
    return {
        "matmul": ops.matmul(256, 256, 256),
        "matmul_nt": ops.matmul(192, 256, 320, transpose_b=True),
        "conv2d": ops.conv2d(1, 32, 28, 28, 32, 3, padding=1),
        "depthwise": ops.conv2d(1, 64, 56, 56, 64, 3, padding=1, groups=64),
        "max_pool": ops.max_pool((1, 32, 112, 112), 3, 2),
        "softmax": ops.softmax((512, 512)),
        "layer_norm": ops.layer_norm((512, 768)),
        "transpose": ops.transpose((1024, 1024)),
        "gelu": ops.gelu((512, 1024)),
        "column_sum": ops.reduce_sum((1024, 1024), 0),
        "argmax": ops.argmax((512, 1024)),
    } | {name: parsed(text) for name, text in TEXTS.items()}


def side_by_side(builds):
    watches = [warmed(each, ())[0] for each in builds]
    for _ in range(5):
        found = in_turns(watches, 0.2)
        if not any(each.is_busy for each in found):
            break
    return [each.seconds for each in found]


def follow(chosen, target, is_verbose):
    print(f"{'kernel':<12} ideas  steps  {'time':>9}  {'default':>9}  ratio  asking")
    ratios = []
    for name, kernel in chosen.items():
        sch, start, taken = wb.Schedule(kernel), time.perf_counter(), 0
        while taken < TURNS and (found := wb.suggest(sch, target)):
            found[0].apply(sch)
            taken += 1
            if is_verbose:
                print(f"    {found[0].title}: {found[0].gain}")
        asking = time.perf_counter() - start
        builds = [wb.build(each, target) for each in (sch, wb.default_schedule(kernel, target))]
        ours, default = side_by_side(builds)
        ratios.append(default / ours)
        print(
            f"{name:<12} {taken:>5}  {sch.state.steps:>5}  {format_seconds(ours):>9}  "
            f"{format_seconds(default):>9}  {ratios[-1]:5.2f}  {asking:4.1f} s",
            flush=True,
        )
    reached = sum(ratio >= GOAL for ratio in ratios)
    mean = statistics.geometric_mean(ratios)
    print(f"{reached} of {len(ratios)} reach {GOAL}; the geometric mean is {mean:.2f}")


_FIRST = """
import time
import workbench as wb
kernel = wb.ops.matmul(256, 256, 256)
start = time.perf_counter()
from workbench.coach.suggestions import ideas
found = ideas(kernel)
next(found)
first = time.perf_counter() - start
list(found)
print(first, time.perf_counter() - start)
"""


def first():
    runs = [subprocess.check_output([sys.executable, "-c", _FIRST]).split() for _ in range(3)]
    one, every = (statistics.median(map(float, each)) for each in zip(*runs, strict=True))
    print(f"256³ matmul: the first idea after {one:.2f} s, and all after {every:.2f} s")


def overhead(chosen, target):
    found = {
        f"{name}, {label}": wb.profile(program, target).overhead
        for name, kernel in list(chosen.items())[::6]
        for label, program in (("plain", kernel), ("default", wb.default_schedule(kernel, target)))
    }
    print("; ".join(f"{name} {share:+.1%}" for name, share in found.items()))
    print(
        f"Sampling costs {statistics.median(found.values()):.1%}, at most {max(found.values()):.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["first", "overhead", "follow"])
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--more", action="store_true")
    parser.add_argument("--threads", type=int)
    parser.add_argument("-v", "--verbose", action="store_true")
    options = parser.parse_args()
    chosen, target = kernels(), wb.Target(threads=options.threads)
    wanted = options.only or [*chosen, *(MORE if options.more else ())]
    chosen = {name: chosen.get(name) or parsed(MORE[name]) for name in wanted}
    print(fair.machine())
    if "first" in options.parts:
        first()
    if "overhead" in options.parts:
        overhead(chosen, target)
    if "follow" in options.parts:
        follow(chosen, target, options.verbose)


if __name__ == "__main__":
    main()
