"""Scatters, `TopK` and `Einsum`, at sizes that ONNX's node tests do not reach."""

import numpy as np
import pytest

import workbench as wb
from tests.models.support import Net, assert_agrees, checked


@pytest.mark.parametrize(("count", "largest"), [(1, 1), (9, 0), (70, 1), (100, 0)])
def test_top_k_takes_the_earlier_of_equals(count, largest):
    net = Net()
    x = net.rng.integers(-9, 9, (3, 100, 2)).astype(np.float32)
    x[0, 3], x[0, 50:], x[1, 50:] = -np.inf, np.inf, -np.inf
    results = net.several(2, "TopK", net.input(x.shape, array=x), [count], axis=1, largest=largest)
    values, places = wb.build(wb.load_onnx(net.model(*results)))(x)
    expected = np.argsort(-x if largest else x, axis=1, kind="stable")[:, :count]
    np.testing.assert_array_equal(places, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1))


def test_top_k_of_an_open_length():
    net = Net()
    proto = net.model(*net.several(2, "TopK", net.input((2, 40), declared=["b", "n"]), [3]))
    run = wb.build(wb.load_onnx(proto))
    assert_agrees(run, proto, net.feeds)
    assert run(np.float32([[1, np.nan, 3, 2]]))[1].tolist() == [[1, 2, 3]]
    with pytest.raises(wb.Error, match="n is 2"):
        run(net.weights(1, 2))


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scatters_apply_repeated_indices_in_order(reduction):
    net = Net(opset=18)
    x = net.input((30, 40), declared=["rows", 40])
    rows = net.input((50, 1), "rows", array=net.rng.integers(-30, 30, (50, 1)))
    places = net.input((7, 33), "places", array=net.rng.integers(-4, 4, (7, 33)))
    first = net.ScatterND(x, rows, net.weights(50, 40), reduction=reduction)
    second = net.ScatterElements(x, places, net.weights(7, 33), axis=1, reduction=reduction)
    proto = net.model(net.Neg(first), second)
    assert_agrees(run := wb.build(wb.load_onnx(proto)), proto, net.feeds)
    with pytest.raises(wb.BoundsError, match="ScatterElements.*40"):
        run({**net.feeds, "places": np.full((7, 33), 40)})
    with pytest.raises(wb.BoundsError, match="ScatterND.*30"):
        run({**net.feeds, "rows": np.full((50, 1), 30)})


def test_einsum_of_three_operands():
    net = Net()
    x, y = net.input((2, 9, 20)), net.input((2, 5, 24), "y")
    checked(net, net.Einsum(net.Exp(x), net.weights(20, 24), y, equation="...ik,kl,...jl->...ij"))
