"""Greedy decoding with a key-value cache against ONNX Runtime, both through the same Python loop.

    python benchmarks/export_decoder.py
    python benchmarks/decoding.py [distilgpt2 distilgpt2-q4 ...] [--tokens 128]

A turn is a whole generation, prompt included. Both sides must pick the same tokens.
"""

import argparse
import mmap
import time
from functools import partial
from pathlib import Path

import fair
import numpy as np
import onnx_networks as networks

import workbench as wb

MODELS = [f"distilgpt2{x}" for x in ("", "-opset23", "-torchscript", "-q4", "-q4-int8", "-q4-qdq")]
#: "The capital of France is a city that"
PROMPT = [464, 3139, 286, 4881, 318, 257, 1748, 326]
#: By default ONNX Runtime rounds what multiplies dequantized 4-bit weights to bytes, which the
#: model does not ask for. It is timed so, but gives the expected tokens with this setting.
UNROUNDED = "session.qdq_matmulnbits_accuracy_level", "1"


def generate(call, caches, count):
    """The tokens that follow the prompt, and the inputs of the last call."""
    tokens, known = list(PROMPT), 0
    past = [np.zeros((1, heads, 0, width), np.float32) for _, heads, _, width in caches.values()]
    for _ in range(count):
        feeds = {
            "input_ids": np.array([tokens[known:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(known, len(tokens))[None],
            **dict(zip(caches, past, strict=True)),
        }
        logits, *past = call(feeds)
        known = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(PROMPT) :], feeds


def resident_bytes():
    """Not the peak, which loading sets. NaN where the system does not tell."""
    path = Path("/proc/self/statm")
    return int(path.read_text().split()[1]) * mmap.PAGESIZE if path.exists() else np.nan


def compare(name, options):
    path, start = networks.DOWNLOADS / f"{name}.onnx", time.perf_counter()
    if not path.exists():
        raise SystemExit(f"There is no {path}. Make it with benchmarks/export_decoder.py.")
    model = wb.load_onnx(path)
    run = wb.build(model, wb.Target("cpu", options.threads))
    print(f"{name}: built in {time.perf_counter() - start:.1f} s, with", end=" ")
    print(f"{run.plan.weights.size / 1e6:.0f} MB of weights", flush=True)
    caches = {key: shape for key, shape in model.inputs.items() if key.startswith("past")}
    tokens, feeds = generate(run, caches, options.tokens)
    before = resident_bytes()
    for _ in range(3):
        generate(run, caches, options.tokens)
    growth = resident_bytes() - before
    peer = networks.session(path, options.threads)
    calls = {"ours": run, "peer": partial(peer.run, None)}
    oracle = networks.session(path, options.threads, settings=[UNROUNDED])
    expected, _ = generate(partial(oracle.run, None), caches, options.tokens)

    def timer(call):
        def turn():
            began = time.perf_counter()
            generate(call, caches, options.tokens)
            return time.perf_counter() - began

        return turn

    timers = {side: timer(call) for side, call in calls.items()}
    ours, theirs = fair.in_turns(timers, options.threads, options.turns).values()
    error = networks.relative_error(run(feeds), oracle.run(None, feeds))
    same = next((n for n, x in enumerate(tokens) if x != expected[n]), len(tokens))
    print(
        f"  {options.tokens / ours:.0f} tokens a second, ONNX Runtime "
        f"{options.tokens / theirs:.0f}: {theirs / ours:.2f}x its speed; {same} of {len(tokens)} "
        f"tokens agree; error {error:.1e}; {growth / 1e6:+.1f} MB over three more generations"
    )
    for task, seconds in run.profile(feeds).items() if options.profile else ():
        print(f"    {task:<24}{seconds * 1e3:8.3f} ms")
    return same == len(tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=min(wb.Target().threads, 2))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="show each task of the last call")
    options = parser.parse_args()
    print(f"{fair.machine()}; {options.threads} threads")
    agreements = [compare(name, options) for name in options.models]
    if not all(agreements):
        raise SystemExit("Other tokens than ONNX Runtime's.")


if __name__ == "__main__":
    main()
