"""A sample of ONNX's node tests and networks. The scripts in benchmarks/ run all of them."""

import re
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import workbench as wb
from benchmarks import onnx_conformance, onnx_networks
from tests.models.support import Net, assert_agrees, checked
from workbench import onnx_backend

#: Node tests of corners that are easy to get wrong.
CORNERS = re.compile(
    "pad_negative|gemm_(high|linear_(vector|empty))|float32_axis_0|scales_.*align_corners"
    "|pool_2d_ceil|with_argmax|convtranspose_(output|autopad|group)|batchnorm.*training|mod_mixed"
)


def test_node_tests_of_every_operator():
    cases = [case for case in onnx_conformance.node_tests() if len(case.model.graph.node) == 1]
    cases = [case for case in cases if onnx_conformance.in_scope(case)]
    chosen = {case.model.graph.node[0].op_type: case for case in reversed(cases)}
    standard = [op for op in onnx_backend.supported_operators() if "." not in op]
    assert len(chosen) > 0.95 * len(standard)
    failures = []
    for case in [*chosen.values(), *(case for case in cases if CORNERS.search(case.name))]:
        try:
            onnx_conformance.run_case(case)
        except (AssertionError, wb.Error) as error:
            failures.append(f"{case.name}: {error}")
    assert not failures


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_light_networks_with_random_weights(name):
    proto = onnx_networks.light_network(name, seed=0)
    model, rng = wb.load_onnx(proto), np.random.default_rng(0)
    feeds = {key: rng.standard_normal(shape, np.float32) for key, shape in model.inputs.items()}
    assert_agrees(wb.build(model), proto, feeds)


def test_resnet50_is_a_few_dozen_tasks():
    tasks = wb.load_onnx(onnx_networks.light_network("resnet50")).tasks()
    assert sum(task.weight for task in tasks if task.ops[0] == "Conv") == 53
    assert sum(task.weight for task in tasks) == 57 and len(tasks) < 30


def test_attributes_of_opset_9():
    net = Net(opset=9)
    x = net.Pad(net.input((1, 2, 3, 4)), pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5)
    x = net.Clip(net.Slice(x, starts=[1], ends=[-1], axes=[3]), min=-1.0, max=1.25)
    x = net.Upsample(net.LRN(x, size=3, beta=0.6), np.float32([1, 1, 2, 1.5]), mode="linear")
    x = net.Softmax(net.Unsqueeze(net.ReduceSum(x, axes=[1], keepdims=0), axes=[0]), axis=2)
    checked(net, x)


def test_the_backend_builds_again_for_other_shapes_and_values():
    net = Net()
    x, to = net.input((6,), declared=["n"]), net.input((2,), "to", array=np.array([2, 3]))
    prepared = onnx_backend.prepare(net.model(net.Neg(net.Reshape(x, to))))
    for shape in ([2, 3], [3, 2], [2, 2], [2, 3]):
        values = net.weights(*shape)
        np.testing.assert_array_equal(prepared.run([values.ravel(), np.array(shape)])[0], -values)
    (y,) = onnx_backend.run_node(helper.make_node("Abs", ["x"], ["y"]), [np.int32([-2, 3])])
    assert y.tolist() == [2, 3]


def test_the_manual_lists_the_operators_that_the_code_has():
    text = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    listed = text.split("<!-- operators -->")[1].replace(",", " ").split()
    assert listed == onnx_backend.supported_operators()
