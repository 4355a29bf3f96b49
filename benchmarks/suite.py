"""The operator suite: our speed over the fastest peer's, by default and tuned.

    python benchmarks/suite.py [--seconds 60] [--threads 1 2] [--only matmul conv] [--arch avx2]

Needs onnxruntime, torch and halide. `--seconds 0` skips tuning. With `--arch avx2`, set
OPENBLAS_CORETYPE=Haswell and WORKBENCH_KEEP_OPENBLAS_CORETYPE=1 to hold OpenBLAS to AVX2 too.
"""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict

import fair
import numpy as np
from suite_rows import GROUPS

import workbench as wb
from workbench.analysis.work import argument_bytes, operations
from workbench.runtime.roofs import measure_roofs

TURNS = 11


def measure_row(make, target, seconds, database):
    os.environ["HL_NUM_THREADS"] = str(target.threads)
    row = make(target)
    runs = {"default": wb.build(wb.default_schedule(row.kernel, target), target)}
    if seconds:
        options = {"max_trials": 10_000, "max_seconds": seconds, "progress": False}
        runs["tuned"] = wb.tune(row.kernel, target, database=database, **options).build()
    for run in runs.values():
        row.arrays[-1][...] = 99
        run(*row.arrays)
        is_float = row.arrays[-1].dtype.kind == "f"
        fair.assert_agrees(row.arrays[-1], row.expected, 1e-4 if is_float else 0)
    # One quick turn finds the peers that are in the running.
    first = fair.interleaved(row.peers, target.threads, 1, 0.02)
    close = {name: row.peers[name] for name in first if first[name] < 1.6 * min(first.values())}
    ours = {name: lambda run=run: run(*row.arrays) for name, run in runs.items()}
    times = fair.interleaved({**ours, **close}, target.threads, TURNS)
    return row, times, min(close, key=times.get)


def highest_roofs(target):
    """The best of several measurements, since a busy neighbour can only lower them."""
    found = [measure_roofs(target) for _ in range(5)]
    rates = {level: max(x.bandwidths[level] for x in found) for level in found[0].bandwidths}
    return max(found, key=lambda x: x.peak)._replace(bandwidths=rates)


def share_of_limit(row, seconds, roofs, target):
    """How near the kernel comes to the peak arithmetic, or to the bandwidth that feeds it."""
    count = operations(row.kernel) if row.operations is None else row.operations
    size = argument_bytes(row.kernel)
    if count > 8 * size:
        return f"{count / seconds / roofs.peak * row.arrays[-1].itemsize / 4:.0%} peak"
    _, second, third = target.processor.caches
    level = "L2" if size < second * target.threads else "L3" if size < third / 2 else "memory"
    return f"{size / seconds / roofs.bandwidths[level]:.0%} {level}"


def tiny_call():
    text = "def add(A: f32[8], B: f32[8], C: f32[8]):\n    for i in range(8): C[i] = A[i] + B[i]"
    kernel = wb.parse(text)["add"]
    run = wb.build(wb.default_schedule(kernel))
    a, b, c = (np.ones(8, np.float32) for _ in range(3))
    contenders = {
        "np.add": lambda: np.add(a, b, out=c),
        "built": lambda: run(a, b, c),
        "called directly": lambda: kernel(a, b, c),
    }
    times = fair.interleaved(contenders, 1)
    return "A call on 8 elements: " + ", ".join(f"{x} {t * 1e9:.0f} ns" for x, t in times.items())


def table_row(make, roofs, seconds, database):
    """The cells of one row, and its ratios by kind of schedule and number of threads."""
    cells, ratios, ours, theirs = [], {}, [], []
    for target, limits in roofs.items():
        row, times, peer = measure_row(make, target, seconds, database)
        ours.append(times.get("tuned", times["default"]))
        theirs.append(times[peer])
        own = {kind: times[peer] / times[kind] for kind in ("default", "tuned") if kind in times}
        ratios |= {(kind, target.threads): ratio for kind, ratio in own.items()}
        cells += [f"{peer} {times[peer] * 1e3:.3g}", *(f"{ratio:.2f}" for ratio in own.values())]
        cells.append(share_of_limit(row, ours[-1], limits, target))
    return [*cells, f"{ours[0] / ours[-1]:.2f} / {theirs[0] / theirs[-1]:.2f}"], ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, wb.Target().threads}))
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of rows' names")
    parser.add_argument("--arch")
    options = parser.parse_args()
    targets = [wb.Target("cpu", threads, options.arch) for threads in options.threads]
    roofs = {target: highest_roofs(target) for target in targets}
    print(fair.machine())
    for limits in roofs.values():
        rates = ", ".join(f"{x} {rate / 1e9:.0f} GB/s" for x, rate in limits.bandwidths.items())
        print(f"{limits.threads} threads: {limits.peak / 1e9:.0f} GFLOP/s; {rates}")
    kinds = "default | tuned" if options.seconds else "default"
    header = " | ".join(f"{each.threads}T peer, ms | {kinds} | of limit" for each in targets)
    print(f"| row | {header} | scaling, ours / peer's |")
    ratios = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for group, rows in GROUPS.items():
            for name in [name for name in rows if name.startswith(tuple(options.only))]:
                cells, found = table_row(rows[name], roofs, options.seconds, f"{folder}/tuning.db")
                print(f"| {name} | {' | '.join(cells)} |", flush=True)
                for key, ratio in found.items():
                    ratios[group, *key].append(ratio)
    for (group, kind, threads), values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{group}, {kind}, {threads}T: geometric mean {mean:.2f}, least {min(values):.2f}")
    print(tiny_call())


if __name__ == "__main__":
    main()
