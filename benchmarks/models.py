"""Whole models against ONNX Runtime with all its optimisations, at batch 1 and equal threads.

    python benchmarks/models.py [resnet50 minilm minilm-int8 resnet18] [--seconds 600] [--profile]
    python benchmarks/models.py --open      # MiniLM, built once, from 8 to 256 tokens
    python benchmarks/models.py --light     # agreement on the `onnx` package's nine networks

Real weights are downloaded, which needs huggingface_hub and safetensors.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import fair
import numpy as np
import onnx_networks as networks

import workbench as wb
from workbench.analysis.work import operations

#: From the start of a new process to its first result. It prints its peak memory.
START = """
import json, resource, sys
import numpy as np
import workbench as wb
path, threads, inputs = sys.argv[1:]
feeds = dict(np.load(inputs))
model = wb.load_onnx(path, {name: array.shape for name, array in feeds.items()})
wb.build(model, wb.Target("cpu", threads=int(threads)))(feeds)
try:
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    print(int(status["VmHWM"].split()[0]) * 1024)
except OSError:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def start(path, threads, inputs):
    began = time.perf_counter()
    command = [sys.executable, "-c", START, str(path), str(threads), inputs]
    peak = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return f"{time.perf_counter() - began:.1f} s, at most {peak / 1e9:.2f} GB"


def is_as_faithful(run, peer, feeds):
    """Whether int8 MiniLM is as near to the float model as in ONNX Runtime, within a tenth.

    One activation that rounds the other way changes the bytes of all later layers, so two correct
    runs may differ by some percent, as ONNX Runtime's do with and without its optimisations.
    """
    exact, rng = networks.session(networks.trained_network("minilm")[0]), np.random.default_rng(1)
    squares = np.zeros(2)
    for _ in range(16):
        feeds = {**feeds, "input_ids": rng.integers(1000, 30000, feeds["input_ids"].shape)}
        (wanted,) = exact.run(None, feeds)
        squares += [np.square(x - wanted).sum() for (x,) in (run(feeds), peer.run(None, feeds))]
    ratio = (squares[0] / squares[1]) ** 0.5
    print(f"  {'':<14}{ratio:.2f} times as far from the float model as ONNX Runtime")
    return ratio <= 1.1


def compare(label, run, peer, feeds, options, network):
    error = networks.relative_error(run(feeds), peer.run(None, feeds))
    contenders = {"ours": lambda: run(feeds), "peer": lambda: peer.run(None, feeds)}
    ours, theirs = fair.interleaved(contenders, options.threads, options.turns, 0.5).values()
    print(
        f"  {label:<14}{ours * 1e3:.1f} ms, ONNX Runtime {theirs * 1e3:.1f} ms: "
        f"{theirs / ours:.2f}x its speed; error {error:.1e}",
        flush=True,
    )
    if options.profile:
        for name, seconds in sorted(run.profile(feeds).items(), key=lambda pair: -pair[1]):
            calls = sum(step.task == name for step in run.plan.steps)
            if run.plan.sizes:
                print(f"    {name:<24}{calls:3} calls {seconds * 1e3:8.2f} ms")
                continue
            rate = operations(run.plan.kernels[name]) * calls / seconds / 1e9
            print(f"    {name:<24}{calls:3} calls {seconds * 1e3:8.2f} ms {rate:7.1f} GFLOP/s")
    if not (is_as_faithful(run, peer, feeds) if network == "minilm-int8" else error <= 1e-4):
        raise SystemExit("Wrong result.")


def trained(name, options, folder):
    path, feeds = networks.trained_network(name)
    print(name)
    np.savez(inputs := f"{folder}/inputs.npz", **feeds)
    for label in () if options.no_starts else ("first start", "second start"):
        print(f"  {label:<14}{start(path, options.threads, inputs)}", flush=True)
    model = wb.load_onnx(path, {key: array.shape for key, array in feeds.items()})
    target, peer = wb.Target("cpu", options.threads), networks.session(path, options.threads)
    compare("untuned", wb.build(model, target), peer, feeds, options, name)
    if options.seconds:
        result = wb.tune(model, target, max_trials=None, max_seconds=options.seconds)
        print(f"  tuning        {result.trials} trials in {result.seconds:.0f} s")
        compare("tuned", wb.build(model, target), peer, feeds, options, name)


def built_once(name, options):
    path, example = networks.trained_network(name)
    start = time.perf_counter()
    run = wb.build(wb.load_onnx(path), wb.Target("cpu", options.threads))
    print(f"{name}, loaded and built once in {time.perf_counter() - start:.1f} s")
    peer = networks.session(path, options.threads)
    for tokens in (8, 16, 37, 64, 128, 200, 256):
        feeds = {name: np.resize(array, (1, tokens)) for name, array in example.items()}
        compare(f"{tokens} tokens", run, peer, feeds, options, name)


def light(names):
    print(f"{'network':<14}{'weights':<10}{'tasks':>6}{'layers':>8}{'error':>10}")
    errors = []
    for name in names:
        for seed in (None, 0):
            proto = networks.light_network(name, seed)
            model, rng = wb.load_onnx(proto), np.random.default_rng(1)
            feeds = {n: rng.standard_normal(s, np.float32) for n, s in model.inputs.items()}
            run = wb.build(model)
            actual, counts = run(feeds), f"{len(run.kernels):6}{len(run.plan.steps):8}"
            del model, run
            errors.append(networks.relative_error(actual, networks.session(proto).run(None, feeds)))
            weights = "constant" if seed is None else "random"
            print(f"{name:<14}{weights:<10}{counts}{errors[-1]:10.1e}", flush=True)
    if not np.max(errors) <= 1e-4:
        raise SystemExit("Wrong result.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--light", action="store_true")
    parser.add_argument("--open", action="store_true")
    parser.add_argument("--seconds", type=float, default=0, help="of tuning, for each model")
    parser.add_argument("--threads", type=int, default=min(wb.Target().threads, 2))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--profile", action="store_true", help="show the time of each task")
    parser.add_argument("--no-starts", action="store_true", help="leave out the start-up times")
    options = parser.parse_args()
    print(f"{fair.machine()}; {options.threads} threads")
    names = options.models or (["minilm"] if options.open else ["resnet50", "minilm", "resnet18"])
    for name in [None] if options.light else names:
        # An empty cache: no compiled code and no records from earlier runs.
        with tempfile.TemporaryDirectory() as folder:
            os.environ["WORKBENCH_CACHE_DIR"] = folder
            if options.light:
                light(options.models or networks.LIGHT)
            elif options.open:
                built_once(name, options)
            else:
                trained(name, options, folder)


if __name__ == "__main__":
    main()
