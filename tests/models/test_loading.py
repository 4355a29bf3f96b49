"""Files, shapes and inputs, good and bad."""

import numpy as np
import onnx
import pytest
from onnx import helper

import workbench as wb
from tests.models.support import Net, assert_agrees, checked, small_resnet


def dense():
    net = Net()
    return net.model(net.MatMul(net.input((2, 6)), net.weights(6, 5))), net.feeds


def with_external_data(folder):
    proto, feeds = dense()
    folder.mkdir(exist_ok=True)
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(proto, folder / "net.onnx", **options)
    return folder / "net.onnx", feeds


def test_external_data_is_read_from_beside_the_model(tmp_path):
    path, feeds = with_external_data(tmp_path)
    assert_agrees(wb.build(wb.load_onnx(path)), dense()[0], feeds)
    with pytest.raises(wb.Error, match="Pass the model's path"):
        wb.load_onnx(onnx.load(path, load_external_data=False))
    (tmp_path / "weights.bin").write_bytes(bytes(8))
    with pytest.raises(wb.Error, match="weights.bin.*truncated"):
        wb.load_onnx(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(wb.Error, match="weights.bin.*missing"):
        wb.load_onnx(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    path, _ = with_external_data(tmp_path / "model")
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    proto = onnx.load(path, load_external_data=False)
    if way == "link":
        (path.parent / "weights.bin").symlink_to(outside)
    else:
        entry = proto.graph.initializer[0].external_data[0]
        entry.value = "../weights.bin" if way == "relative" else str(outside)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(wb.Error, match="outside the model's folder"):
        wb.load_onnx(path)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    data, path = dense()[0].SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(wb.Error, match="cut.onnx.*truncated"):
            wb.load_onnx(path)
    with pytest.raises(wb.Error, match="Cannot read .*absent.onnx"):
        wb.load_onnx(tmp_path / "absent.onnx")


def test_all_unsupported_operators_are_listed_with_their_nodes():
    net = Net()
    y = net.Odd(net.Det(net.Relu(net.Det(net.input((2, 2), declared=["n", 2])))), domain="mine")
    with pytest.raises(wb.Error, match="Det: node_Det0, node_Det2\n  mine.Odd: node_Odd3"):
        wb.load_onnx(net.model(y))


def test_open_dimensions():
    net = Net()
    a, b = (net.input((3, 4), name, ["batch", 4]) for name in "ab")
    proto = net.model(net.Add(a, b))
    for shapes in ({"a": (3, 4)}, {"batch": 3}):
        assert_agrees(wb.build(wb.load_onnx(proto, shapes)), proto, net.feeds)
    for shapes, message in [
        ({"c": (3, 4)}, "'c', but the inputs are a, b"),
        ({"a": (3, 5)}, r"input a has the shape \['batch', 4\]"),
        ({"a": (3.5, 4)}, "whole numbers"),
        ([3, 4], "a dict"),
    ]:
        with pytest.raises(wb.Error, match=message):
            wb.load_onnx(proto, shapes)


def test_an_invalid_node_is_named():
    net = Net()
    with pytest.raises(wb.Error, match=r"MatMul node 'node_MatMul0'.*\(2, 3\) and \(4, 5\)"):
        wb.load_onnx(net.model(net.MatMul(net.input((2, 3)), net.weights(4, 5))))
    net = Net()
    with pytest.raises(wb.Error, match="No earlier node computes its input ghost"):
        wb.load_onnx(net.model(net.Relu("ghost")))
    net = Net()
    with pytest.raises(wb.Error, match="input x has the type complex64"):
        wb.load_onnx(net.model(net.Abs(net.input((2,), array=np.ones(2, np.complex64)))))
    net = Net(opset=5)
    with pytest.raises(wb.Error, match="opset 5"):
        wb.load_onnx(net.model(net.Abs(net.input((2,)))))


def test_a_shape_that_an_input_decides_needs_its_value():
    net = Net()
    proto = net.model(net.Reshape(net.input((6,)), net.input((2,), "to", array=np.array([2, 3]))))
    with pytest.raises(wb.Error, match="depends on the values of to"):
        wb.load_onnx(proto)
    assert list(wb.load_onnx(proto, constants={"to": [2, 3]}).outputs.values()) == [(2, 3)]


def test_arithmetic_on_shapes_and_constants_is_folded():
    net = Net()
    x = net.input((2, 3, 4))
    rows = net.Unsqueeze(net.Div(net.Mul(net.Gather(net.Shape(x), 1), 5), 2), [0])
    shape = net.Concat(net.Sub(rows, [1]), [-1], axis=0)
    tasks = checked(net, net.Add(net.Reshape(x, shape), net.Tanh(net.weights(4))))
    assert [set(task.ops) for task in tasks] == [{"Reshape", "Add"}]


def test_functions_of_the_model_are_inlined():
    net = Net()
    proto = net.model(net.Twice(net.input((5,)), domain="mine"))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    proto.functions.append(
        helper.make_function("mine", "Twice", "a", "b", body, proto.opset_import)
    )
    proto.opset_import.append(helper.make_opsetid("mine", 1))
    np.testing.assert_array_equal(wb.build(wb.load_onnx(proto))(net.feeds)[0], net.feeds["x"] * 2)


def test_wrong_inputs_are_named():
    proto, feeds = small_resnet(blocks=0)
    run, x = wb.build(wb.load_onnx(proto), "reference"), feeds["x"]
    for given, message in [
        ({"y": x}, "missing: x; unknown: y"),
        ({"x": x[0]}, r"x must have shape \(1, 3, 8, 8\), not \(3, 8, 8\)"),
        ({"x": x.astype(np.float64)}, "x must have dtype float32, not float64"),
        ([x], "a dict of its inputs"),
    ]:
        with pytest.raises(wb.ArgumentError, match=message):
            run(given)
    assert_agrees(run, proto, {"x": np.asfortranarray(x)})


def test_a_node_that_cannot_be_computed_is_refused_at_load():
    net = Net(opset=18)
    with pytest.raises(wb.ModelError, match=r"BitwiseAnd node .* need integers"):
        wb.load_onnx(net.model(net.BitwiseAnd(net.input((3,)), "x")))
    net = Net()
    with pytest.raises(wb.ModelError, match=r"GatherElements node .* do not fit"):
        wb.load_onnx(net.model(net.GatherElements(net.input((3, 2)), np.zeros((2, 5), np.int64))))
