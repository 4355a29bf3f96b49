"""Small ONNX models made in a few lines, and ONNX Runtime as their oracle."""

import numpy as np
from onnx import helper, numpy_helper

import workbench as wb
from benchmarks.onnx_networks import relative_error, session


class Net:
    """`net.Relu(x)` adds a node and gives the name of its output. Arrays become initializers."""

    def __init__(self, opset=17, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers, self.feeds = [], [], [], {}

    def input(self, shape, name="x", declared=None, array=None):
        array = self.weights(*shape) if array is None else array
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, code, declared or shape))
        self.feeds[name] = array
        return name

    def weights(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def _named(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.initializers.append(numpy_helper.from_array(array, f"k{len(self.initializers)}"))
        return self.initializers[-1].name

    def several(self, count, op, *inputs, **attributes):
        """Adds a node with some outputs."""
        name = f"{op}{len(self.nodes)}"
        names, outputs = [*map(self._named, inputs)], [name + "_" * n for n in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, f"node_{name}", **attributes))
        return outputs

    def __getattr__(self, op):
        return lambda *inputs, **attributes: self.several(1, op, *inputs, **attributes)[0]

    def conv_norm(self, x, channels, filters, size=3, **attributes):
        w = self.weights(filters, channels // attributes.get("group", 1), size, size) / size
        y = self.Conv(x, w, pads=[size // 2] * 4, **attributes)
        gamma, beta, mean, spread = self.weights(4, filters)
        return self.BatchNormalization(y, gamma, beta, mean, spread**2 + 0.5)

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(x, 1) for x in {node.domain for node in self.nodes} - {""}]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def small_resnet(size=8, blocks=2):
    net = Net()
    x = net.Relu(net.conv_norm(net.input((1, 3, size, size)), 3, 8))
    for _ in range(blocks):
        x = net.Relu(net.Add(net.conv_norm(net.Relu(net.conv_norm(x, 8, 8)), 8, 8), x))
    x = net.Flatten(net.GlobalAveragePool(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])))
    return net.model(net.Gemm(x, net.weights(5, 8), net.weights(5), transB=1)), net.feeds


def assert_agrees(run, proto, feeds):
    actual, expected = run(feeds), session(proto, optimised=False).run(None, feeds)
    assert [(a.shape, a.dtype) for a in actual] == [(a.shape, a.dtype) for a in expected]
    assert relative_error(actual, expected) <= 1e-4


def checked(net, *outputs, target="cpu"):
    """The tasks of a model that agrees with ONNX Runtime."""
    proto = net.model(*outputs)
    model = wb.load_onnx(proto)
    assert_agrees(wb.build(model, target), proto, net.feeds)
    return wb.tasks(model)
