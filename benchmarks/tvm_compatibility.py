"""Check TVMScript and MetaSchedule's traces against the apache-tvm package.

    python benchmarks/tvm_compatibility.py [--seeds 1] [--target cuda] [--only matmul] [--verbose]

For each operator of TVM's `te_workload`, at a small size, this parses what TVM prints and compares
our numbers with TVM's. It then takes each schedule of the operator's design space, before and
after postprocessing, parses the scheduled text, replays the trace, and compares the numbers of both
and the loops of the two.
"""

import argparse
import sys
from collections import Counter
from types import ModuleType

import numpy as np
import tvm
from tvm import te
from tvm.s_tir import Schedule, meta_schedule
from tvm.s_tir.meta_schedule.testing import te_workload

import workbench as wb
from workbench.ir.tree import block_sites

SIZES = {
    "batch_matmul_nkkm": (2, 12, 16, 8),
    "conv1d_nlc": (1, 16, 4, 8, 3, 2, 1),
    "conv2d_nhwc": (1, 8, 8, 4, 8, 3, 2, 1),
    "conv2d_nhwc:grouped": (1, 8, 8, 8, 8, 3, 2, 1, 1, 2),
    "conv2d_nhwc:dilated": (1, 10, 10, 3, 8, 3, 2, 2, 2),
    "conv3d_ndhwc": (1, 4, 6, 6, 2, 4, 3, 2, 1),
    "depthwise_conv2d_nhwc": (1, 8, 8, 8, 3, 1, 1),
    "conv2d_transpose_nhwc": (1, 4, 4, 4, 4, 4, 2, 1),
    "conv2d_capsule_nhwijc": (1, 4, 4, 2, 4, 3, 2, 1),
    "norm_bmn": (1, 16, 32),
    "conv2d_nhwc_bn_relu": (1, 8, 8, 4, 8, 3, 2, 1),
    "transpose_batch_matmul": (1, 8, 2, 8),
    "conv2d_winograd_nhwc": (1, 8, 8, 4, 4, 3, 1, 1),
    "matmul": (16, 24, 12),
    "matmul_relu": (16, 24, 12),
    "conv2d_nchw": (1, 8, 8, 4, 8, 3, 3, 1, 1),
    "conv2d_nchw_bias_bn_relu": (1, 8, 8, 4, 8, 3, 3, 1, 1),
    "max_pool2d_nchw": (1, 8, 8, 4, 1),
    "softmax_mn": (8, 32),
}
COLUMNS = ("operator", "plain", "schedules", "text right", "replayed", "replay right", "same loops")
TARGETS = {
    "cpu": {"kind": "llvm", "num-cores": 2},
    "cuda": {
        "kind": "cuda",
        "arch": "sm_60",  # No tensor cores, whose intrinsics are not read.
        "max_threads_per_block": 1024,
        "max_shared_memory_per_block": 49152,
    },
}


def expected_results(module, kernel):
    """Random arguments, and what TVM's own build makes of them."""
    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal(p.shape).astype(p.dtype.numpy) for p in kernel.params]
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    tvm.compile(module, target="llvm")["main"](*tensors)
    return arrays, [tensor.numpy() for tensor in tensors]


def is_right(program, arrays, expected, target="cpu"):
    actual = [array.copy() for array in arrays]
    # TVM's GPU schedules leave cooperative fetching to its lowering, so they run as plain loops.
    wb.build(program, "cpu" if target == "cpu" else "reference", check_bounds=True)(*actual)
    pairs = zip(actual, expected, strict=True)
    return all(np.allclose(got, wanted, rtol=1e-3, atol=1e-4) for got, wanted in pairs)


def loop_structure(module):
    """Each block in order, with the extent and kind of each loop and which it shares."""
    numbers = {}
    return [
        (
            site.node.name,
            [(numbers.setdefault(x.id, len(numbers)), x.extent, x.kind.value) for x in site.loops],
        )
        for site in block_sites(module.kernels[0])
    ]


def design_space(module, target, seed):
    """TVM's schedules for a module, each before and after its postprocessors."""
    context = meta_schedule.TuneContext(
        mod=module,
        target=tvm.target.Target(TARGETS[target]),
        space_generator="post-order-apply",
        task_name="check",
        rand_state=seed,
        num_threads=1,
    )
    for sketch in context.generate_design_space():
        # A fresh replay numbers the trace as a tuning log would.
        schedule = Schedule(module, seed=seed)
        try:
            sketch.trace.apply_to_schedule(schedule, remove_postproc=True)
        except tvm.s_tir.ScheduleError:
            continue
        yield schedule.mod.script(), str(schedule.trace)
        schedule.enter_postproc()
        if all(each.apply(schedule) for each in context.space_generator.postprocs):
            yield schedule.mod.script(), str(schedule.trace)


def check_operator(name, target, seeds, report):
    tensors = getattr(te_workload, name.partition(":")[0])(*SIZES[name])
    module = tvm.IRModule({"main": te.create_prim_func(tensors)})
    plain = wb.parse(module.script())
    arrays, expected = expected_results(module, plain.kernels[0])
    counts = Counter(plain=int(is_right(plain, arrays, expected)))
    for seed in range(1, seeds + 1):
        for text, trace in design_space(module, target, seed):
            counts["schedules"] += 1
            try:
                theirs = wb.parse(text)
                counts["text right"] += is_right(theirs, arrays, expected, target)
                ours = wb.Schedule(plain)
                wb.Trace.from_python(trace).apply_to_schedule(ours)
                counts["replayed"] += 1
                counts["replay right"] += is_right(ours, arrays, expected, target)
            except wb.Error as error:
                report(f"{name}: {error}", text, trace)
                continue
            shapes = loop_structure(theirs), loop_structure(ours.mod)
            counts["same loops"] += shapes[0] == shapes[1]
            if shapes[0] != shapes[1]:
                report(f"{name}: other loops\n  TVM  {shapes[0]}\n  ours {shapes[1]}", text, trace)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=1, help="design spaces for each operator")
    parser.add_argument("--target", default="cpu", choices=TARGETS, help="whose design space")
    parser.add_argument("--only", nargs="*", default=list(SIZES), choices=SIZES, metavar="NAME")
    parser.add_argument("--verbose", action="count", default=0, help="twice: with text and trace")
    options = parser.parse_args()
    # TVM spends most of a minute defining tensor intrinsics, which these design spaces never use.
    sys.modules.setdefault("tvm.s_tir.tensor_intrin", ModuleType("tensor_intrin"))

    def report(*details):
        for detail in details[: (0, 1, 3)[min(options.verbose, 2)]]:
            print(detail, end="\n\n")

    def row(name, cells):
        print(f"{name:26}" + "".join(f"{cell:>14}" for cell in cells), flush=True)

    row(COLUMNS[0], COLUMNS[1:])
    total = Counter()
    for name in options.only:
        try:
            counts = check_operator(name, options.target, options.seeds, report)
        except RuntimeError as error:
            print(f"{name:26} TVM {tvm.__version__} fails on it: {str(error).splitlines()[0]}")
            continue
        total += counts
        row(name, [counts[column] for column in COLUMNS[1:]])
    row("total", [total[column] for column in COLUMNS[1:]])


if __name__ == "__main__":
    main()
