"""Attention by its default schedule, against ONNX Runtime and PyTorch, and the step's error.

python benchmarks/attention.py [--rows short causal] [--threads 2] [--seconds 20] [--errors]
"""

import argparse

import fair
import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper

import workbench as wb
from workbench.lower.pipeline import lower

#: Heads, length, width, and the other arguments of `wb.ops.attention`.
ROWS = {
    "short": (12, 256, 64, {}),
    "causal": (12, 2048, 64, {"causal": True}),
    "long": (12, 2048, 64, {}),
    "masked": (12, 256, 64, {"mask": "additive"}),
    "odd": (12, 197, 64, {}),
    "grouped": (16, 512, 128, {"causal": True, "key_heads": 4}),
}


def exact(q, k, v, mask=None, causal=False):
    """In f64, one head at a time."""
    result = np.empty(q.shape)
    for head in range(len(q)):
        own = head * len(k) // len(q)
        scores = q[head].astype(np.float64) @ k[own].T * q.shape[-1] ** -0.5
        scores += 0 if mask is None else mask
        if causal:
            scores[~np.tri(*scores.shape, dtype=bool)] = -np.inf
        weights = np.exp(scores - scores.max(1, keepdims=True))
        result[head] = weights / weights.sum(1, keepdims=True) @ v[own]
    return result


def session_call(nodes, feed, constants, threads):
    typed = [
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, x.shape) for n, x in feed.items()
    ]
    result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, feed["q"].shape)
    weights = [onnx.numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "attention", typed, [result], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding, y = session.io_binding(), np.empty_like(feed["q"])
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    return lambda: (session.run_with_iobinding(binding), y[0])[1]


def peers(arrays, causal, threads):
    """ONNX Runtime has the operator, and the graph of products that exporters used to write."""
    feed = dict(zip("qkvm", [*(x[None] for x in arrays[:3]), *arrays[3:]], strict=False))
    node, is_grouped = helper.make_node, arrays[0].shape != arrays[1].shape
    fused = [node("Attention", [*feed], ["y"], is_causal=int(causal))]
    found = {"ORT": session_call(fused, feed, {}, threads)}
    if not is_grouped:
        length, width = arrays[0].shape[1:]
        constants = {"scale": np.float32(width**-0.5)}
        if causal:
            constants["m"] = np.where(np.tri(length), 0, -np.inf).astype(np.float32)
        has_mask = causal or "m" in feed
        nodes = [
            node("Transpose", ["k"], ["t"], perm=[0, 1, 3, 2]),
            node("MatMul", ["q", "t"], ["s"]),
            node("Mul", ["s", "scale"], ["z"]),
            *[node("Add", ["z", "m"], ["a"])] * has_mask,
            node("Softmax", ["a" if has_mask else "z"], ["p"]),
            node("MatMul", ["p", "v"], ["y"]),
        ]
        found["ORT, in parts"] = session_call(nodes, feed, constants, threads)
    torch.set_num_threads(threads)
    tensors = [torch.from_numpy(x) for x in feed.values()]
    product = torch.nn.functional.scaled_dot_product_attention
    found["PyTorch"] = lambda: product(*tensors, is_causal=causal, enable_gqa=is_grouped)[0].numpy()
    return found


def inputs_of(kernel, spread=1.0):
    rng = np.random.default_rng(0)
    return [rng.normal(0, spread, x.shape).astype(np.float32) for x in kernel.params[:-1]]


def scratch_kilobytes(sch, target):
    function = lower(sch.mod.kernels[0], target)
    return (function.shared_bytes + function.private_bytes * target.threads) / 1024


def speed(name, options):
    *sizes, settings = ROWS[name]
    kernel, causal = wb.ops.attention(*sizes, **settings), settings.get("causal", False)
    target, arrays = wb.Target("cpu", threads=options.threads), inputs_of(kernel)
    y, sch = np.empty_like(arrays[0]), wb.default_schedule(kernel, target)
    builds = {"default": wb.build(sch, target)}
    if options.seconds:
        builds["tuned"] = wb.tune(kernel, target=target, max_seconds=options.seconds).build()
    ours = {key: (lambda run=run: (run(*arrays, y), y)[1]) for key, run in builds.items()}
    theirs, expected = peers(arrays, causal, options.threads), exact(*arrays, causal=causal)
    for contender in (ours | theirs).values():
        y[...] = np.nan
        fair.assert_agrees(contender(), expected, 1e-5)
    times = fair.interleaved(ours | theirs, options.threads, options.turns)
    best = min(times[key] for key in theirs)
    print(
        f"{name} {'×'.join(map(str, sizes))}:",
        ", ".join(f"{key} {seconds * 1e3:.3g} ms" for key, seconds in times.items()) + ";",
        ", ".join(f"{key} is at {best / times[key]:.2f}" for key in ours) + ";",
        f"{scratch_kilobytes(sch, target):.0f} KB of temporaries",
    )


def errors():
    """The largest error as a share of the largest output, with the step and without."""
    for length in (256, 2048):
        kernel = wb.ops.attention(2, length, 64)
        online = wb.build(wb.default_schedule(kernel))
        for spread in (1, 4):
            arrays = inputs_of(kernel, spread)
            expected, found = exact(*arrays), []
            for run in (online, wb.build(kernel)):
                run(*arrays, y := np.empty_like(arrays[0]))
                found.append(y)
            pairs = (found[0], expected), (found[1], expected), found
            shares = [abs(a - b).max() / abs(expected).max() for a, b in pairs]
            text = "online {:.1e}, plain loops {:.1e}, between them {:.1e}".format(*shares)
            print(f"{length} keys, inputs of deviation {spread}: {text}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0, help="also tune each row so long")
    parser.add_argument("--errors", action="store_true", help="measure the error, not the speed")
    options = parser.parse_args()
    print(fair.machine(), f"ONNX Runtime {onnxruntime.__version__}, PyTorch {torch.__version__}")
    if options.errors:
        errors()
    for name in () if options.errors else options.rows:
        speed(name, options)


if __name__ == "__main__":
    main()
