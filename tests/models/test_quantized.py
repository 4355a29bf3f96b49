"""Quantized operators and patterns, against ONNX Runtime and numpy."""

import numpy as np
import onnx
import pytest

import workbench as wb
from benchmarks.onnx_networks import session
from tests.models.support import Net, assert_agrees, checked


def integers(net, dtype, *shape):
    """Small enough that ONNX Runtime's sums of pairs do not saturate on AVX2."""
    low, high = (0, 128) if np.dtype(dtype).kind == "u" else (-64, 64)
    return net.rng.integers(low, high, shape).astype(dtype)


def scales(net, *shape):
    return net.rng.uniform(0.01, 0.02, shape).astype(np.float32)


def built(net, *outputs, target="cpu"):
    return wb.build(wb.load_onnx(net.model(*outputs)), target)


def reads_bytes(task):
    return any(x.dtype.bytes == 1 and x.name.startswith("W") for x in task.kernel.params)


@pytest.mark.parametrize(
    ("first", "second", "depth", "columns", "arch"),
    [("u1", "i1", 64, 96, "host"), ("i1", "u1", 37, 21, "host"), ("u1", "u1", 8, 16, "avx2")],
)
def test_integer_products_are_exact_over_the_whole_range(first, second, depth, columns, arch):
    net, target = Net(), wb.Target("cpu", arch=arch)
    if not target.runs_here:
        pytest.skip(f"This CPU has no {arch}.")

    def extreme(dtype, *shape):
        return net.rng.choice([0, 1, 127, 128, 255], shape).astype("u1").view(dtype)

    a, b = extreme(first, 2, 13, depth), extreme(second, depth, columns)
    a_zero, b_zero = extreme(first, 1), extreme(second, columns)
    x = net.input((), "a", [2, "rows", depth], a)
    run = built(
        net, net.MatMulInteger(x, b, net.input((1,), "z", array=a_zero), b_zero), target=target
    )
    for rows in (a, a[:, :1]):
        expected = (rows.astype("i4") - a_zero) @ (b.astype("i4") - b_zero)
        np.testing.assert_array_equal(run({"a": rows, "z": a_zero})[0], expected)
    assert "tensorize" in run.plan.kernels["matmulinteger_0"].script()


def test_zero_points_of_rows_and_columns():
    net = Net()
    a, b, a_zero, b_zero = (integers(net, "u1", *x) for x in [(4, 8), (8, 4), (4,), (4,)])
    x = net.input(a.shape, "a", array=a)
    fed = net.input(b.shape, "b", array=b)
    run = built(net, *(net.MatMulInteger(x, each, a_zero, b_zero) for each in (b, fed)))
    for result in run(net.feeds):
        np.testing.assert_array_equal(
            result, (a.astype("i4") - a_zero[:, None]) @ (b.astype("i4") - b_zero)
        )


@pytest.mark.parametrize(
    ("channels", "size", "settings"),
    [
        (3, 3, {"pads": [1, 2, 0, 1], "strides": [2, 1]}),
        (3, 7, {"pads": [3] * 4, "strides": [2, 2]}),
        (8, 1, {}),
        (20, 3, {"pads": [1] * 4, "group": 20}),
    ],
)
def test_integer_convolutions(channels, size, settings):
    net = Net()
    x = net.input((1, channels, 9, 7), array=integers(net, "u1", 1, channels, 9, 7))
    w = integers(net, "u1", 20, channels // settings.get("group", 1), size, size)
    y = net.ConvInteger(x, w, np.uint8(9), np.uint8(60), **settings)
    expected = session(net.model(y)).run(None, net.feeds)
    run = built(net, y)
    np.testing.assert_array_equal(run(net.feeds), expected)
    assert channels > 3 or "tensorize" in run.plan.kernels["convinteger_0"].script()


def assert_nearly_all_equal(net, *outputs):
    """Integers that differ only where a float lay at a tie."""
    oracle = session(net.model(*outputs), optimised=False).run(None, net.feeds)
    for actual, expected in zip(built(net, *outputs)(net.feeds), oracle, strict=True):
        gaps = abs(actual.astype(int) - expected)
        assert actual.dtype == expected.dtype and gaps.max() <= 1 and gaps.mean() < 0.01
        assert len(np.unique(actual)) > 20


def test_qlinear_convolution_with_a_scale_for_each_filter():
    net = Net()
    x = net.input((1, 8, 6, 6), array=integers(net, "u1", 1, 8, 6, 6))
    weights = integers(net, "i1", 16, 8, 3, 3), scales(net, 16), np.zeros(16, "i1")
    bias = net.rng.integers(-999, 999, 16).astype("i4")
    y = net.QLinearConv(x, 0.02, np.uint8(60), *weights, 0.1, np.uint8(128), bias, pads=[1] * 4)
    assert_nearly_all_equal(net, y)


def test_the_operators_between_qlinear_layers():
    net, zero, own = Net(), np.uint8(60), {"domain": "com.microsoft"}
    x = net.input((9, 16, 2, 2), array=integers(net, "u1", 9, 16, 2, 2)), 0.02, zero
    other = integers(net, "u1", 16, 1, 1), 0.03, np.uint8(50)
    sums, products = (
        getattr(net, f"QLinear{op}")(*x, *other, 0.0213, zero, **own) for op in ("Add", "Mul")
    )
    means = net.QLinearGlobalAveragePool(*x, 0.0071, zero, **own)
    weights = integers(net, "i1", 8, 64), scales(net, 8), np.zeros(8, "i1")
    rows, bias = (net.Flatten(x[0]), *x[1:]), net.rng.integers(-999, 999, 8).astype("i4")
    y = net.QGemm(*rows, *weights, bias, 0.1, zero, transB=1, alpha=0.5, **own)
    assert_nearly_all_equal(net, sums, products, means, y)


def test_a_qdq_network_multiplies_bytes():
    net = Net()

    def through_bytes(x, scale):
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, np.int8(-3)), scale, np.int8(-3))

    def weights(*shape):
        return net.DequantizeLinear(integers(net, "i1", *shape), scales(net, shape[0]), axis=0)

    x = through_bytes(net.input((2, 4, 6, 6)), 0.03)
    bias = net.DequantizeLinear(np.arange(8, dtype="i4"), 0.1)
    x = through_bytes(net.Relu(net.Conv(x, weights(8, 4, 3, 3), bias, pads=[1] * 4)), 0.1)
    x = net.Gemm(net.Flatten(x), weights(48, 288), net.weights(48), transB=1)
    y = net.QuantizeLinear(x, 0.5, np.uint8(128))
    assert_nearly_all_equal(net, y)
    products = [x for x in wb.load_onnx(net.model(y)).tasks() if x.ops[0] in ("Conv", "Gemm")]
    assert len(products) == 2
    assert all(reads_bytes(x) and "QuantizeLinear" in x.ops and "i32(" in x.text for x in products)


def test_layers_that_differ_in_their_scales_are_one_task():
    net = Net()
    x = net.input((9, 32), array=integers(net, "u1", 9, 32))
    for n in range(3):
        zero, weights = np.uint8(60 + n), (integers(net, "i1", 32, 32), 0.01 + n / 999, np.int8(0))
        x = net.QLinearMatMul(x, 0.02, zero, *weights, 0.09 + n / 99, zero)
    assert_nearly_all_equal(net, x)
    assert [task.weight for task in wb.load_onnx(net.model(x)).tasks()] == [3]


def test_dynamic_quantization_scales_in_the_epilogue():
    net = Net(opset=11)
    x, scale, zero = net.several(3, "DynamicQuantizeLinear", net.input((1, 9, 32)))
    sums = net.MatMulInteger(x, integers(net, "i1", 32, 48), zero, np.zeros(48, "i1"))
    y = net.Add(net.Mul(net.Cast(sums, to=1), net.Mul(scale, scales(net, 48))), net.weights(48))
    (product,) = [task for task in checked(net, y, x, scale, zero) if reads_bytes(task)]
    assert set(product.ops) >= {"MatMulInteger", "Cast", "Mul", "Add"}


@pytest.mark.parametrize(
    ("name", "depth", "block"), [("int4", 80, 32), ("uint4", 64, 16), ("int8", 31, 0)]
)
def test_weights_in_blocks_stay_narrow(name, depth, block, tmp_path):
    net, columns = Net(opset=21), 120
    low, high = {"int4": (-8, 8), "uint4": (0, 16), "int8": (-128, 128)}[name]
    shape = (-(-depth // block), columns) if block else (columns,)
    codes, zero = (net.rng.integers(low, high, x).astype(name) for x in ((depth, columns), shape))
    w = net.DequantizeLinear(
        codes, scales(net, *shape), zero, axis=0 if block else 1, block_size=block
    )
    proto = net.model(net.MatMul(net.input((2, 5, depth)), w))
    saved = onnx.ModelProto.FromString(proto.SerializeToString())
    onnx.save(saved, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    run = wb.build(wb.load_onnx(tmp_path / "m.onnx"))
    assert_agrees(run, proto, net.feeds)
    assert run.plan.weights.size < depth * columns * 2


def blocked_weights(net, x, depth, columns, bits=4, zero=None, **settings):
    blocks = -(-depth // 32)
    codes = net.rng.integers(0, 256, (columns, blocks, 4 * bits)).astype("u1")
    zeros = {
        None: [],
        "packed": [net.rng.integers(0, 256, (columns, -(-blocks * bits // 8))).astype("u1")],
        "float": [scales(net, columns, blocks) * 400],
    }
    return net.MatMulNBits(
        x, codes, scales(net, columns, blocks), *zeros[zero],
        K=depth, N=columns, bits=bits, block_size=32, domain="com.microsoft", **settings,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("bits", "zero", "depth"),
    [(4, None, 64), (4, "packed", 90), (4, "float", 32), (8, None, 64), (2, None, 64)],
)
def test_onnx_runtimes_blocks(bits, zero, depth):
    net = Net()
    y = blocked_weights(net, net.input((3, depth)), depth, 40, bits, zero)
    (task,) = checked(net, net.Relu(y))
    assert task.ops == ("MatMulNBits", "Relu")


@pytest.mark.parametrize(("level", "arch"), [(0, "host"), (4, "host"), (4, "avx2")])
def test_blocks_are_summed_in_registers_at_any_number_of_rows(level, arch):
    net, target = Net(), wb.Target("cpu", arch=arch)
    if not target.runs_here:
        pytest.skip(f"This CPU has no {arch}.")
    x = net.input((13, 90), declared=["rows", 90])
    y = blocked_weights(net, x, 90, 150, zero="packed", accuracy_level=level)
    run, feeds = built(net, y, target=target), net.feeds["x"]
    feeds[1, :32] = 0
    codes, scale, zero = map(onnx.numpy_helper.to_array, net.initializers)
    codes, zero = (np.stack([x & 15, x >> 4], -1).reshape(*x.shape[:-1], -1) for x in (codes, zero))
    weights = (codes - zero[:, :3, None].astype("f8")) * scale[..., None]
    groups = np.pad(feeds, [(0, 0), (0, 6)]).reshape(13, 3, 32)
    if level:
        top = abs(groups).max(-1, keepdims=True).clip(1e-30)
        groups = np.rint(groups * (127 / top)) * (top / 127)
    for rows in (13, 1):
        expected = np.einsum("igk,jgk->ij", groups[:rows], weights)
        np.testing.assert_allclose(run(feeds[:rows])[0], expected, atol=1e-4)
    (text,) = (kernel.script() for kernel in run.plan.kernels.values())
    assert ("i8u4i32" in text) == bool(level)


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [("avx512vnni", "vpdpbusd"), ("avx512", "vpmaddubsw"), ("neondot", "sdot"), ("neon", "addp")],
)
def test_each_processor_has_an_instruction_for_nibbles(arch, instruction):
    net = Net()
    y = blocked_weights(net, net.input((1, 64)), 64, 16, accuracy_level=4)
    assert instruction in built(net, y, target=wb.Target("cpu", arch=arch)).source("asm")


@pytest.mark.parametrize("target", ["reference", wb.Target("emulator", arch="sm_80")])
def test_quantized_products_on_other_targets(target):
    net = Net()
    x = net.input((2, 32))
    sums = net.MatMulInteger(
        net.QuantizeLinear(x, 0.1), integers(net, "u1", 32, 5), "", np.uint8(9)
    )
    checked(net, sums, blocked_weights(net, x, 32, 5), target=target)


def test_only_the_rows_looked_up_are_dequantized():
    net = Net(opset=21)
    codes = net.rng.integers(-8, 8, (500, 32)).astype("int4")
    table = net.DequantizeLinear(codes, scales(net, 500, 2), axis=1, block_size=16)
    y = net.Gather(table, net.input((1, 3), array=np.array([[499, 0, -2]])))
    assert_agrees(run := built(net, y), net.model(y), net.feeds)
    assert run.plan.weights.size < 500 * 32 * 2


def test_onnx_runtimes_tables_of_blocks():
    net, settings = Net(opset=21), {"block_size": 16, "domain": "com.microsoft"}
    rows, scale = net.input((1, 3), array=np.array([[49, 0, -2]])), scales(net, 50, 3)
    packed, zero = (net.rng.integers(0, 256, (50, n)).astype("u1") for n in (24, 2))
    tables = [(net.rng.integers(-8, 8, (50, 48)).astype("int4"),), (packed,), (packed, zero)]
    checked(net, *(net.GatherBlockQuantized(x, rows, scale, *z, **settings) for x, *z in tables))


def test_weights_that_no_product_takes_become_floats_once():
    net = Net()
    w = net.DequantizeLinear(integers(net, "i1", 3, 3, 4, 8), scales(net, 8), axis=3)
    y = net.Conv(net.input((1, 4, 5, 5)), net.Transpose(w, perm=[3, 2, 0, 1]))
    assert not any("DequantizeLinear" in task.ops for task in checked(net, y))


@pytest.mark.parametrize(
    ("name", "saturate"),
    [("float8_e4m3fn", 1), ("float8_e4m3fnuz", 0), ("float8_e5m2", 0), ("float4_e2m1fn", 1)],
)
def test_small_floats_round_to_the_nearest(name, saturate):
    net = Net(opset=23)
    values = np.arange(16 if "4_" in name else 256, dtype="u1").view(name).astype("f4")
    values = np.unique(values[np.isfinite(values)])
    ties, top = (values[1:] + values[:-1]) / 2, values[-1]
    near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([values, ties, *near, np.float32([top * 1.02, top * 1.2, -np.inf])])
    codes = net.QuantizeLinear(
        net.input(x.shape, array=x * 4), 4.0, np.zeros((), name), saturate=saturate
    )
    actual, back = built(net, codes, net.DequantizeLinear(codes, 0.5))(net.feeds)
    expected = (x.clip(-top, top) if saturate else x).astype(name).astype("f4")
    assert actual.dtype == name
    np.testing.assert_array_equal(actual.astype("f4"), expected)
    np.testing.assert_array_equal(back, expected / 2)


def test_a_zero_point_keeps_its_narrow_type_until_it_is_cast():
    net = Net(opset=21)
    x, zero = net.input((2,), array=np.float32([-99, 99])), np.zeros(1, "int4")
    zeros = net.Squeeze(zero), net.Cast(zero, to=onnx.TensorProto.INT8)
    results = (net.DequantizeLinear(net.QuantizeLinear(x, 1.0, each), 1.0) for each in zeros)
    np.testing.assert_array_equal(built(net, *results)(net.feeds), [[-8, 7], [-99, 99]])


def test_what_does_not_fit_is_refused():
    for add, message in [
        (lambda n, x: n.QuantizeLinear(x, scales(n, 5)), r"one element or the shape \(32,\)"),
        (lambda n, x: n.DequantizeLinear(x, 0.5), "or integers, not f32"),
        (lambda n, x: n.MatMulInteger(x, integers(n, "i1", 32, 4)), "must be i8 or u8, not f32"),
        (
            lambda n, x: n.MatMulInteger(n.QuantizeLinear(x, 0.5), integers(n, "i1", 30, 4)),
            "cannot be multiplied",
        ),
        (lambda n, x: n.CastLike(x, np.zeros(1, "int4")), "int4, which only QuantizeLinear"),
        (lambda n, x: blocked_weights(n, x, 64, 8), "K=64"),
        (lambda n, x: blocked_weights(n, x, 32, 8, bits=3), "bits=3 is not supported"),
    ]:
        net = Net()
        with pytest.raises(wb.ModelError, match=message):
            wb.load_onnx(net.model(add(net, net.input((2, 32)))))
