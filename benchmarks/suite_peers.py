"""The peers of the operator suite, each as a function that runs once on prepared data."""

import tempfile

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def _session(model, threads, optimise=True, save_to=""):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.optimized_model_filepath = save_to
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _in_blocked_layout(model, threads):
    """ONNX Runtime's own optimised graph, without its changes of layout at either end."""
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        _session(model, threads, save_to=file.name)
        model = onnx.load(file.name)
    graph = model.graph
    for reorder in [x for x in graph.node if x.op_type in ("ReorderInput", "ReorderOutput")]:
        graph.node.remove(reorder)
        old, new = reorder.output[0], reorder.input[0]
        old, new = (old, new) if reorder.op_type == "ReorderInput" else (new, old)
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [new if name == old else name for name in names]
    return _session(model, threads, optimise=False)


def onnx_runtime(nodes, inputs, constants, threads, blocked=False):
    """`nodes` are `(operator, inputs, output, attributes)`, and the last output is the result."""
    graph = helper.make_graph(
        [helper.make_node(op, names, [out], **attributes) for op, names, out, attributes in nodes],
        "row",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(nodes[-1][2])],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    session = _in_blocked_layout(model, threads) if blocked else _session(model, threads)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in inputs.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    output = onnxruntime.OrtValue.ortvalue_from_numpy(session.run(None, inputs)[0])
    binding.bind_ortvalue_output(nodes[-1][2], output)
    return lambda keep=(values, output, inputs): session.run_with_iobinding(binding)


def torch_call(function, arrays, threads):
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    tensors = [torch.from_numpy(array) for array in arrays]
    return lambda: function(torch, *tensors)


def torch_convolution(x, w, bias, stride, padding, groups, threads):
    """oneDNN, with channels last, weights reordered in advance, and the ReLU fused."""
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    image = torch.from_numpy(x).contiguous(memory_format=torch.channels_last)
    window = [padding] * 2, [stride] * 2, [1, 1], groups
    weights = torch.ops.mkldnn._reorder_convolution_weight(torch.from_numpy(w), *window, x.shape)
    bias = torch.from_numpy(bias)
    fused = torch.ops.mkldnn._convolution_pointwise
    return lambda: fused(image, weights, bias, *window, "relu", [], "")


def halide_blur(image, threads):
    """The two-stage blur, scheduled by Halide's adams2019 autoscheduler."""
    from pathlib import Path

    import halide as hl

    (plugin,) = Path(hl.__file__).parent.rglob("libautoschedule_adams2019.*")
    hl.load_plugin(str(plugin))
    height, width = image.shape[0] - 2, image.shape[1] - 2
    source, x, y = hl.Buffer(image), hl.Var("x"), hl.Var("y")
    across, down = hl.Func("across"), hl.Func("down")
    third = hl.f32(1 / 3)
    across[x, y] = (source[x, y] + source[x + 1, y] + source[x + 2, y]) * third
    down[x, y] = (across[x, y] + across[x, y + 1] + across[x, y + 2]) * third
    down.set_estimates([(0, width), (0, height)])
    pipeline, target = hl.Pipeline(down), hl.get_host_target()
    parameters = hl.AutoschedulerParams("Adams2019", {"parallelism": str(threads)})
    pipeline.apply_autoscheduler(target, parameters)
    compiled = pipeline.compile_to_callable([], target)
    output = hl.Buffer(np.empty((height, width), np.float32))
    return lambda keep=source: compiled(output)
