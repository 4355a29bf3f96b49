"""An exported object, linked into a C program, against the same schedule called from Python.

python benchmarks/exported.py [--threads 2] [--turns 7] [--model resnet50.onnx]
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import fair
import numpy as np

import workbench as wb
from workbench.runtime.arguments import aligned_empty, example_arrays

KERNELS = {
    "matmul 128": lambda: wb.ops.matmul(128, 128, 128),
    "matmul 1024": lambda: wb.ops.matmul(1024, 1024, 1024),
    "conv2d 3x3": lambda: wb.ops.conv2d(1, 64, 56, 56, 64, 3, padding=1),
    "softmax": lambda: wb.ops.softmax((512, 1024)),
}

#: Reads the arrays, prints the seconds that a call takes, and writes the last array.
PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "subject.h"

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

int main(int count, char** words) {
  size_t sizes[] = {SIZES}, n = sizeof sizes / sizeof *sizes;
  void* a[sizeof sizes / sizeof *sizes];
  FILE* file = fopen("in", "rb");
  for (size_t i = 0; i < n; ++i)
    if (posix_memalign(a + i, 64, sizes[i]) || fread(a[i], 1, sizes[i], file) != sizes[i]) return 1;
  PREPARE
  int repeats = atoi(words[count - 1]), status = 0;
  for (int i = 0; i < repeats; ++i) status |= CALL;
  double start = now();
  for (int i = 0; i < repeats; ++i) status |= CALL;
  printf("%g", (now() - start) / repeats);
  file = fopen("out", "wb");
  return fwrite(a[n - 1], 1, sizes[n - 1], file) != sizes[n - 1] || fclose(file) || status;
}
"""


def seconds_per_call(function, repeats):
    for _ in range(2):  # As in C, the first round warms up.
        start = time.perf_counter()
        for _ in range(repeats):
            function()
    return (time.perf_counter() - start) / repeats


def compare(label, program, in_python, arrays, options):
    """`arrays` are the exported function's, and the last one holds the right result."""
    has_weights = hasattr(program, "build_for")
    arguments = ["weights"] * has_weights + [f"a[{n}]" for n in range(len(arrays))]
    load = 'const void* weights = subject_load_weights("subject.weights");'
    text = PROGRAM.replace("SIZES", ", ".join(str(array.nbytes) for array in arrays))
    text = text.replace("PREPARE", load * has_weights)
    text = text.replace("CALL", f"subject({', '.join(arguments)})")
    repeats = max(round(options.seconds / seconds_per_call(in_python, 2)), 1)
    with tempfile.TemporaryDirectory() as folder:
        wb.export(program, folder, wb.Target("cpu", options.threads), name="subject")
        Path(folder, "main.c").write_text(text)
        given = [*arrays[:-1], np.zeros_like(arrays[-1])]
        Path(folder, "in").write_bytes(b"".join(array.tobytes() for array in given))
        link = ["cc", "-O2", "main.c", "subject.o", "-lm", "-pthread"]
        subprocess.run(link, cwd=folder, check=True)
        python, native = [], []
        for _ in range(options.turns):
            python.append(seconds_per_call(in_python, repeats))
            time.sleep(fair.SETTLE_SECONDS)
            native.append(float(subprocess.check_output(["./a.out", str(repeats)], cwd=folder)))
        result = np.fromfile(Path(folder, "out"), arrays[-1].dtype)
    fair.assert_agrees(result, arrays[-1].ravel())
    python, native = statistics.median(python), statistics.median(native)
    print(
        f"{label:<16}{python * 1e3:12.3f}{native * 1e3:12.3f}{python / native:11.2f}x", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=min(wb.Target().threads, 2))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.1, help="of each turn")
    parser.add_argument("--model", help="an ONNX file with fixed shapes and f32 inputs")
    options = parser.parse_args()
    target = wb.Target("cpu", options.threads)
    print(f"{fair.machine()}; {options.threads} threads")
    print(f"{'':<16}{'Python, ms':>12}{'C, ms':>12}{'speed in C':>12}")
    for label, make in KERNELS.items():
        sch = wb.default_schedule(make(), target)
        run = wb.build(sch, target)
        arrays = example_arrays(run.kernel)
        compare(label, sch, lambda run=run, arrays=arrays: run(*arrays), arrays, options)
    if options.model:
        model, rng = wb.load_onnx(options.model), np.random.default_rng(0)
        feeds = {name: aligned_empty(shape, np.float32) for name, shape in model.inputs.items()}
        for array in feeds.values():
            array[...] = rng.standard_normal(array.shape)
        run = wb.build(model, target)
        compare(model.name, model, lambda: run(feeds), [*feeds.values(), *run(feeds)], options)


if __name__ == "__main__":
    main()
