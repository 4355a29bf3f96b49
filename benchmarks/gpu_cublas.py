"""Matrix products on a GPU, against cuBLAS. Needs a device, pycuda, and PyTorch to call cuBLAS.

python benchmarks/gpu_cublas.py [--size 4096] [--trials 64]
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import workbench as wb
from workbench.runtime.driver import device, device_problem

CASES = {
    "f32": (wb.f32, wb.f32, 0.9),
    "f16": (wb.f16, wb.f16, 0.8),
    "i8": (wb.i8, wb.i32, None),
}


def seconds(torch, call, repeats):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def compare(torch, run, size, dtype, out_dtype):
    """Our time and cuBLAS's, taking turns on the same arrays, once the results agree."""
    if dtype is wb.i8:
        a, b = (torch.randint(-9, 10, (size, size), dtype=torch.int8, device="cuda") for _ in "ab")
        b_by_columns = b.t().contiguous().t()  # The only layout that cuBLAS is fast with.
    else:
        kind = getattr(torch, dtype.numpy_name)
        a, b = (torch.randn(size, size, dtype=kind, device="cuda") for _ in "ab")
    kind = getattr(torch, out_dtype.numpy_name)
    ours, theirs = (torch.zeros(size, size, dtype=kind, device="cuda") for _ in "ab")

    def cublas():
        if dtype is wb.i8:
            torch._int_mm(a, b_by_columns, out=theirs)
        else:
            torch.matmul(a, b, out=theirs)

    run(a, b, ours)
    cublas()
    error = (ours.double() - theirs.double()).abs().max() / theirs.double().abs().max()
    assert error <= {wb.f32: 1e-4, wb.f16: 4e-3, wb.i8: 0}[dtype], f"wrong by {error}"
    timed = run.timer(run.checked([a, b, ours]))
    pairs = [(timed(10) / 10, seconds(torch, cublas, 10)) for _ in range(9)]
    return [statistics.median(times) for times in zip(*pairs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--trials", type=int, default=64, help="0 leaves tuning out")
    parser.add_argument("--types", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    if problem := device_problem():
        sys.exit(problem)
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    size, work = options.size, 2 * options.size**3 / 1e12
    print(f"{device().name} ({device().arch}), {size}³, TF32 off, f16 summed in f32")
    print(f"{'type':5}{'schedule':24}{'ours':>8}{'cuBLAS':>8}{'ratio':>7}{'goal':>6}  (TOP/s)")
    for name in options.types:
        dtype, out_dtype, goal = CASES[name]
        kernel = wb.ops.matmul(size, size, size, dtype, out_dtype=out_dtype)
        builds = {"default": wb.build(wb.default_schedule(kernel, "cuda"), "cuda")}
        if options.trials:
            with tempfile.TemporaryDirectory() as folder:
                database = Path(folder) / "tuning.db"
                result = wb.tune(
                    kernel, "cuda", max_trials=options.trials, database=database, progress=False
                )
                builds[f"{result.trials} trials, {result.seconds:.0f} s"] = result.build()
        for label, run in builds.items():
            ours, theirs = compare(torch, run, size, dtype, out_dtype)
            print(
                f"{name:5}{label:24}{work / ours:8.1f}{work / theirs:8.1f}{theirs / ours:7.2f}"
                f"{goal or '':>6}",
                flush=True,
            )


if __name__ == "__main__":
    main()
