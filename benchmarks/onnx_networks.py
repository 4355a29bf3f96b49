"""The networks that the model benchmarks and tests use, and ONNX Runtime as their oracle."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

LIGHT_FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
LIGHT = sorted(path.stem.removeprefix("light_") for path in LIGHT_FOLDER.glob("*.onnx"))
DOWNLOADS = Path(tempfile.gettempdir()) / "loop-workbench-models"


def session(model, threads=1, optimised=True, settings=()):
    import onnxruntime  # The tests need the rest of this file on Pythons that it has no wheel for.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for name, value in settings:
        options.add_session_config_entry(name, value)
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def light_network(name, seed=None):
    """One of the `onnx` package's networks. With a seed, its weights are random, not constant,
    and what goes into its softmax is an output too."""
    model = onnx.load(LIGHT_FOLDER / f"light_{name}.onnx")
    if seed is None:
        return model
    graph, rng = model.graph, np.random.default_rng(seed)
    stored = {each.name: each for each in graph.initializer}
    readers = {name: (node.op_type, n) for node in graph.node for n, name in enumerate(node.input)}
    kept = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shape = numpy_helper.to_array(stored[node.input[0]])
            values = rng.random(shape, np.float32)
            if len(shape) > 1:
                values -= 0.5
                values *= (12 * shape[0] / values.size) ** 0.5
            elif readers[node.output[0]] in (("BatchNormalization", 1), ("BatchNormalization", 4)):
                values += 0.5
            else:
                values = values + 0.3 if readers[node.output[0]][0] == "Unsqueeze" else values - 0.5
            graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
    graph.ClearField("node")
    graph.node.extend(kept)
    if kept[-1].op_type == "Softmax":
        graph.output.append(helper.make_tensor_value_info(kept[-1].input[0], 1, None))
    model.ir_version = 4  # From this version on, an initializer need not be an input too.
    return model


def _download(repository, name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name, cache_dir=DOWNLOADS))


def _resnet(weights):
    """The graph of a timm ResNet, batch norms and all, from the names of its weights."""
    nodes = []

    def node(op, *inputs, **attributes):
        name = f"{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(x, name, norm, stride=1):
        pads = [weights[f"{name}.weight"].shape[-1] // 2] * 4
        x = node("Conv", x, f"{name}.weight", strides=[stride] * 2, pads=pads)
        parts = ("weight", "bias", "running_mean", "running_var")
        return node("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = node("Relu", conv("data", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        depth, y = 3 if f"{block}.conv3.weight" in weights else 2, x
        for n in range(1, depth + 1):
            y = conv(y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == depth - 1 else 1)
            y = node("Relu", y) if n < depth else y
        if f"{block}.downsample.0.weight" in weights:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = node("Relu", node("Add", y, x))
    x = node(
        "Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1
    )
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("data", 1, [1, 3, 224, 224])],
        [helper.make_tensor_value_info(x, 1, [1, 1000])],
        [numpy_helper.from_array(a, name) for name, a in weights.items() if a.dtype == np.float32],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def trained_network(name):
    """The path of "resnet18", "resnet50", "minilm" or "minilm-int8", and inputs for it."""
    rng = np.random.default_rng(0)
    if name.startswith("minilm"):
        feeds = {
            "input_ids": rng.integers(1000, 30000, (1, 128)),
            "attention_mask": (np.arange(128) < 100).astype(np.int64)[None],
            "token_type_ids": np.zeros((1, 128), np.int64),
        }
        file = "model_quantized" if name == "minilm-int8" else "model"
        return _download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), feeds
    path = DOWNLOADS / f"{name}.onnx"
    if not path.exists():
        from safetensors.numpy import load_file

        onnx.save(_resnet(load_file(_download(f"timm/{name}.a1_in1k", "model.safetensors"))), path)
    return path, {"data": rng.standard_normal((1, 3, 224, 224), np.float32)}


def relative_error(actual, expected):
    """The largest difference in any output, as a share of that output's largest value."""
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.abs(a - b).max() / max(np.abs(b).max(), 1e-30) for a, b in pairs]))
