"""Sampled GPU candidates: do they compile, and are they right and free of races? Needs no GPU.

python benchmarks/gpu_candidates.py [--count 50] [--jobs 16]

Where there is a device, each candidate runs on it too.
"""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import workbench as wb
from workbench.runtime.arguments import example_arrays
from workbench.runtime.driver import device_problem


def matmul(m, n, k, dtype, total):
    kernel = wb.parse(f"""
def matmul(A: {dtype}[{m}, {k}], B: {dtype}[{k}, {n}], C: {total}[{m}, {n}]):
    for i, j in grid({m}, {n}):
        C[i, j] = 0
        for k in range({k}):
            C[i, j] += {total}(A[i, k]) * {total}(B[k, j])
""")
    return kernel.kernels[0], lambda a, b: a @ b


def convolution(channels, size, outputs, dtype):
    def oracle(x, w):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        return np.einsum("ncyxrq,ocrq->noyx", windows, w)

    return wb.ops.conv2d(2, channels, size, size, outputs, 3, padding=1, dtype=dtype), oracle


def softmax(*shape):
    return wb.ops.softmax(shape), lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def layer_norm(*shape):
    def oracle(x, gamma, beta):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gamma + beta

    return wb.ops.layer_norm(shape), oracle


PAIRS = [("f32", "f32"), ("f16", "f16"), ("f16", "f32"), ("i8", "i32")]
WORKLOADS = {
    f"matmul {dtype}→{total} {m}×{n}×{k}": (matmul, m, n, k, dtype, total)
    for dtype, total in PAIRS
    for m, n, k in ((128, 128, 128), (101, 75, 53))
} | {
    "conv f32 16×16×16→32": (convolution, 16, 16, 32, wb.f32),
    "conv f32 7×13×13→19": (convolution, 7, 13, 19, wb.f32),
    "conv f16 16×16×16→32": (convolution, 16, 16, 32, wb.f16),
    "conv f16 7×13×13→19": (convolution, 7, 13, 19, wb.f16),
    "softmax 64×512": (softmax, 64, 512),
    "softmax 37×509": (softmax, 37, 509),
    "layer norm 64×512": (layer_norm, 64, 512),
    "layer norm 37×509": (layer_norm, 37, 509),
}
COLUMNS = ("distinct", "sm_80", "sm_90", "emulator", "device", "tensorized", "mma")


def check(name, count):
    make, *arguments = WORKLOADS[name]
    kernel, oracle = make(*arguments)
    *inputs, output = example_arrays(kernel)
    expected = oracle(*(each.astype(np.float64) for each in inputs))
    tolerance = {"float16": 5e-3, "float32": 1e-4}.get(output.dtype.name, 0) * np.abs(
        expected
    ).max()
    schedules = wb.sample_schedules(kernel, wb.Target("cuda", arch="sm_80"), count)
    counts = Counter(distinct=len({sch.mod for sch in schedules}))
    for sch in schedules:
        try:
            builds = {x: wb.build(sch, wb.Target("cuda", arch=x)) for x in ("sm_80", "sm_90")}
            counts.update(list(builds))
            counts["tensorized"] += "tensorize" in sch.trace.as_python()
            counts["mma"] += all("mma.sync" in run.source("ptx") for run in builds.values())
            for column, target in (("emulator", "emulator"), ("device", "cuda")):
                if target == "emulator" or not device_problem():
                    output[...] = 99
                    wb.build(sch, target)(*inputs, output)
                    counts[column] += bool((np.abs(output - expected) <= tolerance).all())
        except wb.Error as error:
            print(f"{name}: {error}\n{sch.trace.as_python()}", file=sys.stderr)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    print(f"{options.count} candidates each. {device_problem() or ''}")
    print(f"{'':32}" + "".join(f"{column:>11}" for column in COLUMNS))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(check, WORKLOADS, [options.count] * len(WORKLOADS))
        for name, counts in zip(WORKLOADS, results, strict=True):
            print(f"{name:32}" + "".join(f"{counts[column]:11}" for column in COLUMNS), flush=True)


if __name__ == "__main__":
    main()
