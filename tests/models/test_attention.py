"""ONNX's Attention and RotaryEmbedding, beyond the node tests: open lengths, and bad nodes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import workbench as wb
from tests.models.support import Net, assert_agrees, checked
from tests.support import assert_close


def test_a_decoder_layer_with_a_cache_is_one_build_for_every_length():
    def layer(new, past):
        net = Net(opset=23)
        q, k, v = (
            net.input((1, new, n), x, (1, "new", n))
            for x, n in zip("qkv", (32, 16, 16), strict=True)
        )
        pasts = [net.input((1, 2, past, 8), x, (1, 2, "past", 8)) for x in ("pk", "pv")]
        places = net.input(None, "at", (1, "new"), np.arange(past, past + new)[None])
        tables = np.random.default_rng(0).normal(size=(2, 64, 4)).astype(np.float32)
        q, k = (net.RotaryEmbedding(x, *tables, places, num_heads=n) for x, n in ((q, 4), (k, 2)))
        options = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "softcap": 5.0}
        return net.model(*net.several(3, "Attention", q, k, v, "", *pasts, **options)), net.feeds

    model = wb.load_onnx(layer(1, 1)[0])
    (task,) = (each for each in model.tasks() if each.ops[0] == "Attention")
    assert "online_softmax" in str(wb.default_schedule(task.kernel).trace)
    run = wb.build(model)
    for sizes in (37, 0), (1, 37), (5, 20):
        proto, feeds = layer(*sizes)
        assert_close(run(feeds), ReferenceEvaluator(proto).run(None, feeds))


def test_what_comes_before_and_after_it_is_fused():
    net = Net(opset=23)
    q, k, v = (net.Transpose(net.input((2, 9, 3, 4), x), perm=[0, 2, 1, 3]) for x in "qkv")
    mask = net.input(None, "mask", (9, 9), net.rng.random((9, 9)) < 0.8)
    y = net.Transpose(net.Attention(q, k, net.Relu(v), mask), perm=[0, 2, 1, 3])
    assert len(checked(net, net.Reshape(y, np.int64([2, 9, 12])))) == 1


def test_a_target_keeps_a_model_from_online_softmax():
    net = Net(opset=23)
    x = net.input((1, 1, 32, 4), "x")
    proto = net.model(net.Attention(x, x, x))
    model = wb.load_onnx(proto)
    for is_online in True, False:
        run = wb.build(model, wb.Target(online_softmax=is_online))
        assert_agrees(run, proto, net.feeds)
        assert any(x.name == "shrink" for each in run._built for x in each.blocks) == is_online


def test_a_mask_with_an_open_length():
    def masked(length):
        net = Net(opset=23)
        x = net.input((1, 2, length, 4), "x", (1, 2, "n", 4))
        mask = net.input((1, 1, length, length), "mask", (1, 1, "n", "keys"))
        return net.model(net.Attention(x, x, x, mask)), net.feeds

    run = wb.build(wb.load_onnx(masked(1)[0]))
    for length in 1, 19:
        assert_agrees(run, *masked(length))


@pytest.mark.parametrize(
    "op, shapes, options, cause",
    [
        ("Attention", [(1, 4, 8)] * 3, {}, "needs a count of heads that divides 8"),
        ("Attention", [(4, 8)] * 3, {}, "3 or 4 axes"),
        ("Attention", [(1, 3, 4, 8), *[(1, 2, 4, 8)] * 2], {}, "do not fit together"),
        ("Attention", [*[(1, 2, 4, 8)] * 2, (1, 2, 5, 8)], {}, "do not fit together"),
        ("Attention", [*[(1, 2, 4, 8)] * 3, (3, 4)], {}, "broadcast"),
        ("Attention", [*[(1, 2, 4, 8)] * 3, (4, 4), (1, 2, 4, 8)], {}, "both past_key"),
        ("RotaryEmbedding", [(1, 2, 4, 8), *[(1, 4, 3)] * 2], {}, "the last of length 4"),
        ("RotaryEmbedding", [(1, 2, 4, 8)] * 3, {"rotary_embedding_dim": 5}, "even count"),
    ],
)
def test_a_bad_node_is_refused_with_its_cause(op, shapes, options, cause):
    net = Net(opset=23)
    inputs = [net.input(shape, f"x{n}") for n, shape in enumerate(shapes)]
    with pytest.raises(wb.Error, match=cause):
        wb.load_onnx(net.model(*net.several(1, op, *inputs, **options)))
