"""Models that are built once and run at many shapes, against ONNX Runtime."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto

import workbench as wb
from benchmarks.onnx_networks import relative_error, session
from tests.models.support import Net, assert_agrees

END = np.iinfo(np.int64).max


def feeds_at(net, **sizes):
    def length(dim):
        return dim.dim_value or sizes[dim.dim_param]

    shapes = {x.name: [*map(length, x.type.tensor_type.shape.dim)] for x in net.inputs}
    return {
        name: net.rng.integers(0, 7, shape)
        if net.feeds[name].dtype == np.int64
        else net.weights(*shape)
        for name, shape in shapes.items()
    }


def agrees_at(net, outputs, points, target="cpu"):
    proto = net.model(*([outputs] if isinstance(outputs, str) else outputs))
    model = wb.load_onnx(proto)
    run = wb.build(model, target)
    for sizes in points:
        assert_agrees(run, proto, feeds_at(net, **sizes))
    return model, run


def open_input(net, name, *dims, dtype=np.float32):
    return net.input((), name, dims, np.zeros((), dtype))


def length_of(net, x, axis):
    return net.Gather(net.Shape(x), np.array([axis]))


def decoder_layer():
    """Embeddings, positions from a table, and causal attention over a cache, as exporters do."""
    net = Net()
    ids = open_input(net, "ids", "batch", "tokens", dtype=np.int64)
    past = [open_input(net, name, "batch", 2, "past", 8) for name in ("keys", "values")]
    mask = open_input(net, "mask", "batch", "past + tokens")
    batch, tokens, before = (length_of(net, *x) for x in ((ids, 0), (ids, 1), (past[0], 2)))
    total = net.Add(before, tokens)
    places = net.Range(net.Squeeze(before), net.Squeeze(total), np.array(1))
    x = net.Add(net.Gather(net.weights(7, 16), ids), net.Gather(net.weights(40, 16), places))
    rows = net.Reshape(x, [-1, 16])

    def heads():
        product = net.Gemm(rows, net.weights(16, 16) / 4, net.weights(16))
        shape = net.Concat(batch, tokens, [2], [8], axis=0)
        return net.Transpose(net.Reshape(product, shape), perm=[0, 2, 1, 3])

    query, (keys, values) = heads(), (net.Concat(each, heads(), axis=2) for each in past)
    scores = net.MatMul(query, net.Transpose(keys, perm=[0, 1, 3, 2]))
    width = net.Sqrt(net.Cast(length_of(net, values, 3), to=TensorProto.FLOAT))
    causal = net.Slice(np.tri(40, dtype=bool), net.Concat(before, [0], axis=0),
                       net.Concat(total, total, axis=0))  # fmt: skip
    scores = net.Where(causal, net.Div(scores, width), -1e9)
    weights = net.Softmax(net.Add(scores, net.Unsqueeze(mask, [1, 2])))
    joined = net.Reshape(net.Transpose(net.MatMul(weights, values), perm=[0, 2, 1, 3]), [0, 0, 16])
    y = net.LayerNormalization(net.Add(joined, x), net.weights(16), net.weights(16))
    return net, [net.Gather(y, np.array(-1), axis=1), keys, values]


def cache_sizes(*triples):
    return [{"batch": b, "tokens": t, "past": p, "past + tokens": p + t} for b, t, p in triples]


@pytest.mark.parametrize("target", ["cpu", "reference", "emulator"])
def test_a_decoder_serves_every_length_of_its_cache(target):
    net, outputs = decoder_layer()
    points = [(1, 5, 0), (1, 1, 5), (2, 3, 7)]
    points += [(3, 19, 21), (1, 1, 39), (11, 1, 4)] * (target == "cpu")
    model, _ = agrees_at(net, outputs, cache_sizes(*points), target)
    assert model.inputs["mask"] == ("batch", "past + tokens")
    assert [*model.outputs.values()][1] == ("batch", 2, "past + tokens", 8)


def test_calls_outside_what_the_model_allows_say_why():
    net, outputs = decoder_layer()
    run = wb.build(wb.load_onnx(net.model(*outputs)))
    (good,) = cache_sizes((1, 2, 3))
    for sizes, message in [
        ({**good, "past + tokens": 6}, "mask.*past . tokens, not 6: tokens is 2 by axis 1 of ids"),
        (cache_sizes((1, 2, 39))[0], "needs past . tokens < 41, but past is 39 and tokens is 2"),
        (cache_sizes((1, 0, 3))[0], "tokens is 0"),
    ]:
        with pytest.raises(wb.Error, match=message):
            run(feeds_at(net, **sizes))
    with pytest.raises(wb.Error, match=r"keys must have shape \(batch, 2, past, 8\), not \(1, 2\)"):
        run({**feeds_at(net, **good), "keys": net.weights(1, 2)})
    assert_agrees(run, net.model(*outputs), feeds_at(net, **good))


def test_a_new_shape_compiles_nothing_and_shares_the_weights(monkeypatch):
    net, outputs = decoder_layer()
    run = wb.build(wb.load_onnx(net.model(*outputs)))
    run(feeds_at(net, **cache_sizes((1, 1, 0))[0]))
    monkeypatch.setattr("workbench.backends.llvm.jit.compile_object", None)
    for sizes in cache_sizes(*((1, 1, past) for past in range(39))):
        run(feeds_at(net, **sizes))
    (state,) = run._spare
    assert state.memory["weights"] is run.plan.weights
    assert state.memory["arena"].size <= 1.25 * state.plan.arena_bytes
    assert_agrees(pickle.loads(pickle.dumps(run)), net.model(*outputs), feeds_at(net, **sizes))


def test_images_of_any_size():
    net = Net()
    x = net.Relu(net.conv_norm(open_input(net, "x", "N", 3, "H", "W"), 3, 8, strides=[2, 2]))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.Relu(net.Add(net.conv_norm(x, 8, 8, group=8), net.conv_norm(x, 8, 8, size=1)))
    y = net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.weights(8, 5))
    sizes = [(1, 1, 1), (2, 9, 14), (1, 33, 64)]
    agrees_at(net, [x, y], [dict(zip("NHW", each, strict=True)) for each in sizes])


def test_a_wide_convolution_of_any_size():
    net = Net()
    y = net.conv_norm(open_input(net, "x", 1, 64, "H", "W"), 64, 64)
    agrees_at(net, y, [{"H": 1, "W": 2}, {"H": 13, "W": 30}])


def test_halving_and_doubling_asks_for_even_sizes():
    net = Net()
    x = open_input(net, "x", 1, 2, "H", 6)
    half = net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = net.Concat(x, net.Resize(half, "", np.float32([1, 1, 2, 2])), axis=1)
    _, run = agrees_at(net, y, [{"H": 2}, {"H": 14}])
    with pytest.raises(wb.Error, match=r"must have the length H_over_2 \* 2, not 7"):
        run(feeds_at(net, H=7))


OPERATORS = {
    "same padding": lambda n, x: n.Conv(
        x, n.weights(3, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"
    ),
    "transposed": lambda n, x: n.ConvTranspose(x, n.weights(2, 3, 3, 3), strides=[2, 2]),
    "ceil": lambda n, x: n.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "counted": lambda n, x: n.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "linear": lambda n, x: n.Resize(x, "", np.float32([1, 1, 1.5, 0.5]), mode="linear"),
    "to a size": lambda n, x: n.Resize(x, "", "", [1, 2, 5, 8], mode="cubic"),
    "reflect": lambda n, x: n.Pad(x, [0, 0, 2, 1, 0, 0, 1, 2], mode="reflect"),
    "pad": lambda n, x: n.Pad(x, [0, 0, 1, -1, 0, 0, 0, 2]),
    "first few": lambda n, x: n.Slice(x, [0, 1], [5, END], [2, 3], [1, 2]),
    "last few": lambda n, x: n.Slice(x, [-5], [-1], [2]),
    "backwards": lambda n, x: n.Slice(x, [-5, -1], [-END, -END], [2, 3], [-1, -2]),
    "flat": lambda n, x: n.Softmax(n.Flatten(n.Relu(x), axis=2)),
    "tile": lambda n, x: n.Tile(x, [1, 2, 2, 1]),
    "ones": lambda n, x: n.Add(x, n.Trilu(n.Exp(n.ConstantOfShape(n.Shape(x))))),
    "size": lambda n, x: n.Div(n.ReduceSum(x), n.Cast(n.Size(x), to=TensorProto.FLOAT)),
    "shape": lambda n, x: n.Mul(n.Shape(x), [2]),
    "expand": lambda n, x: n.Expand(
        n.ReduceMax(x, axes=[2]), n.Where(n.Equal(n.Shape(x), [-1]), [1], n.Shape(x))
    ),
    "argmax": lambda n, x: n.ArgMax(n.CumSum(x, np.array(2)), axis=3),
    "instance": lambda n, x: n.InstanceNormalization(x, n.weights(2), n.weights(2)),
    "blocks": lambda n, x: n.SpaceToDepth(n.Tile(x, [1, 1, 2, 2]), blocksize=2),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_on_open_axes(name):
    net = Net()
    y = OPERATORS[name](net, open_input(net, "x", 1, 2, "H", "W"))
    agrees_at(net, y, [{"H": 3, "W": 4}, {"H": 8, "W": 19}, {"H": 17, "W": 6}])


def test_dimensions_without_names_are_matched_up():
    net = Net()
    a, b = (net.input((), name, [None, None], np.zeros((), np.float32)) for name in "ab")
    proto = net.model(net.Add(net.MatMul(a, net.weights(4, 3)), b))
    model = wb.load_onnx(proto)
    assert model.inputs == {"a": ("a_0", 4), "b": ("a_0", 3)}
    assert_agrees(wb.build(model), proto, {"a": net.weights(5, 4), "b": net.weights(5, 3)})


def test_what_needs_numbers_says_how_to_give_them(tmp_path):
    net = Net()
    proto = net.model(net.Squeeze(open_input(net, "x", "batch", 4)))
    with pytest.raises(wb.Error, match=r"node_Squeeze0.*must be fixed.*shapes=\{'x': \(96, 4\)\}"):
        wb.load_onnx(proto)
    net = Net()
    model = wb.load_onnx(net.model(net.Relu(open_input(net, "x", "batch", 4))))
    with pytest.raises(wb.Error, match="batch of net stayed open"):
        wb.export(model, tmp_path)


def test_inputs_that_are_too_small_are_refused():
    net = Net()
    y = net.Conv(open_input(net, "x", 1, 1, "H", 8), net.weights(1, 1, 5, 5))
    _, run = agrees_at(net, y, [{"H": 5}])
    with pytest.raises(wb.Error, match="too small.*H - 4, and H is 2"):
        run(feeds_at(net, H=2))


def test_tuning_at_several_sizes_serves_them_all(tmp_path):
    net = Net()
    proto = net.model(net.Relu(net.MatMul(open_input(net, "x", "rows", 32), net.weights(32, 48))))
    model, database = wb.load_onnx(proto), tmp_path / "tuning.db"
    result = wb.tune(model, sizes={"rows": [1, 64]}, max_trials=8, database=database)
    assert [task.name for task in result.tasks] == ["matmul_0[rows=1]", "matmul_0[rows=64]"]
    for run in (result.build(), wb.build(model, database=database)):
        for rows, task in zip((1, 64), result.tasks, strict=True):
            assert_agrees(run, proto, feeds_at(net, rows=rows + 2))
            chosen = run._spare[0].plan.kernels["matmul_0"]
            assert chosen.body == task.schedule.mod.kernels[0].body
    assert run.measure(sizes={"rows": 3}, seconds=0.01).operations > 3 * 32 * 48 * 2
    assert [*run.profile(seconds=0.01)] == ["matmul_0"]


def test_one_token_of_one_sequence_has_kernels_of_its_own():
    net, outputs = decoder_layer()
    model = wb.load_onnx(net.model(*outputs))

    def open_sizes(run, point):
        assert_agrees(run, net.model(*outputs), feeds_at(net, **cache_sizes(point)[0]))
        return run._spare[0].plan.kernels["gemm_0"].sizes

    run = wb.build(model)
    assert open_sizes(run, (1, 1, 9)) == ()
    assert open_sizes(run, (2, 1, 9)) == ("batch",)
    assert open_sizes(run, (1, 2, 9)) == ("batch", "tokens")
    model.use("gemm_0", wb.Schedule(model.task("gemm_0").kernel))
    assert open_sizes(wb.build(model), (1, 1, 9)) == ("batch", "tokens")


def test_outputs_fed_back_as_the_cache_stay_as_they_were():
    net, outputs = decoder_layer()
    run, peer = wb.build(wb.load_onnx(net.model(*outputs))), session(net.model(*outputs))
    feeds, kept = feeds_at(net, **cache_sizes((1, 3, 0))[0]), []
    for total in range(4, 20):
        kept.append((run(feeds), peer.run(None, feeds)))
        _, keys, values = kept[-1][0]
        mask = np.zeros((1, total), np.float32)
        feeds = {"ids": np.array([[total % 7]]), "keys": keys, "values": values, "mask": mask}
    assert max(relative_error(*pair) for pair in kept) < 1e-4
