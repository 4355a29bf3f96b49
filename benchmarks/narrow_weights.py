"""Products with bf16 and f16 weights against the same in f32, on default schedules.

python benchmarks/narrow_weights.py [--threads 2]
"""

import argparse

import fair
import numpy as np

import workbench as wb
from workbench.runtime.arguments import example_arrays

PRODUCT = """
def product(X: {x}[{m}, {k}], W: {w}[{shape}], Y: f32[{m}, {n}]):
    for i, j in grid({m}, {n}):
        Y[i, j] = 0
        for k in range({k}):
            Y[i, j] += f32(X[i, k]) * f32(W[{element}])
"""
#: The types of the activations and of the weights. Sums are f32.
TYPES = [("f32", "f32"), ("f32", "bf16"), ("f32", "f16"), ("bf16", "bf16"), ("f16", "f16")]
#: Rows, columns and depth, and whether a row of the weights holds one column's.
SHAPES = [(1024, 1024, 1024, False), (128, 3072, 768, True)]
SHAPES += [(1, 4096, 4096, True), (1, 4096, 4096, False), (1, 768, 768, True)]


def contender(m, n, k, is_turned, x, w, target):
    shape, element = (f"{n}, {k}", "j, k") if is_turned else (f"{k}, {n}", "k, j")
    text = PRODUCT.format(m=m, n=n, k=k, x=x, w=w, shape=shape, element=element)
    (kernel,) = wb.parse(text).kernels
    run = wb.build(wb.default_schedule(kernel, target), target)
    arrays = example_arrays(kernel)
    run(*arrays)
    left, right = (each.astype(np.float32) for each in arrays[:2])
    fair.assert_agrees(arrays[2], left @ (right.T if is_turned else right))
    return lambda: run(*arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=wb.Target().threads)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    target = wb.Target("cpu", options.threads)
    print(fair.machine())
    print("| product | f32, ms |", " | ".join(f"{x} × {w}" for x, w in TYPES[1:]), "|")
    for m, n, k, is_turned in SHAPES:
        runs = {pair: contender(m, n, k, is_turned, *pair, target) for pair in TYPES}
        # All contenders share one pool of threads, so none has to wait for another's to sleep.
        plain, *others = fair.interleaved(runs, 1, options.turns, 0.03).values()
        label = f"{m}×{k} by {f'({n}×{k})ᵀ' if is_turned else f'{k}×{n}'}"
        ratios = " | ".join(f"{plain / each:.2f}" for each in others)
        print(f"| {label} | {plain * 1e3:.3g} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
