"""Decoders in the forms that exporters give them."""

import pickle

import numpy as np
import onnx.parser
import pytest

import workbench as wb
from tests.models.support import Net, assert_agrees
from workbench import onnx_backend

HEADER = '<ir_version: 9, opset_import: ["": 17]>'
#: As in Optimum's, the first call's cache is a dummy, and its `seen` is not as long as `memory`.
MERGED = onnx.parser.parse_model(f"""{HEADER}
    merged (float[1, tokens, 4] x, float[1, past, 4] keys, float[source] memory, float[source] seen,
            bool[1] cached) => (float[1, ?, 4] present, float[?] kept) {{
        present, kept = If(cached) <
            then_branch = later () => (float[1, ?, 4] a, float[?] b) {{
                a = Concat<axis = 1>(keys, x)
                b = Identity(seen)
            }},
            else_branch = first () => (float[1, ?, 4] c, float[?] d) {{
                c = Identity(x)
                d = Neg(memory)
            }}
        >
    }}
""")


def merged_feeds(tokens, past):
    shapes = {"x": (1, tokens, 4), "keys": (1, past, 4), "memory": (3,), "seen": (3 * bool(past),)}
    rng = np.random.default_rng(tokens)
    feeds = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    return feeds | {"cached": np.array([past > 0])}


def test_a_merged_decoder_takes_its_branch_from_each_call(monkeypatch):
    model = wb.load_onnx(MERGED)
    assert model.inputs.keys() == merged_feeds(1, 1).keys() and model.inputs["cached"] == (1,)
    assert [task.name for task in model.tasks()] == ["concat_0"]
    run = pickle.loads(pickle.dumps(wb.build(model)))
    assert [*run.profile(seconds=0)] == ["concat_0"]
    assert [*run.profile(merged_feeds(2, 0), seconds=0)] == ["neg_0"]
    assert_agrees(onnx_backend.prepare(MERGED).run, MERGED, merged_feeds(2, 0))
    monkeypatch.setattr("workbench.backends.llvm.jit.compile_object", None)
    for sizes in (3, 0), (1, 3), (2, 0), (2, 4):
        assert_agrees(run, MERGED, merged_feeds(*sizes))
    feeds = merged_feeds(1, 2)
    del feeds["memory"]
    assert run(feeds)[0].shape == (1, 3, 4)
    for wrong, message in [
        ({**feeds, "cached": np.array([1])}, "cached must be one bool, not int64"),
        ({**feeds, "cached": False}, "missing: memory"),
        ({**feeds, "key": feeds["keys"]}, "unknown: key"),
        ({"x": feeds["x"]}, "cached included"),
    ]:
        with pytest.raises(wb.Error, match=message):
            run(wrong)


def test_an_export_has_one_branch(tmp_path):
    sizes = {"tokens": 1, "past": 2, "source": 3}
    with pytest.raises(wb.Error, match=r"constants=\{'cached': \[True\]\}"):
        wb.export(wb.load_onnx(MERGED, sizes), tmp_path)
    assert wb.export(wb.load_onnx(MERGED, sizes, constants={"cached": [True]}), tmp_path)


def test_a_made_up_mask_covers_the_cache():
    proto = onnx.parser.parse_model(f"""{HEADER}
        masked (float[1, tokens] x, float[1, past] keys, float[1, total] mask)
            => (float[1, ?] present, float[1, ?] y) <int64 zero = {{0}}, int64 one = {{1}}> {{
            present = Concat<axis = 1>(keys, x)
            length = Size(present)
            places = Range(zero, length, one)
            y = Gather<axis = 1>(mask, places)
        }}
    """)
    model = wb.load_onnx(proto)
    assert model.sizes == {"tokens": 192, "past": 192, "total": 384}
    assert wb.build(model).profile(seconds=0).keys() == {"concat_0", "gather_0"}


def test_one_row_reads_several_panels_side_by_side():
    net = Net()
    proto = net.model(net.MatMul(net.input((1, 512)), net.weights(512, 3070)))
    model = wb.load_onnx(proto)
    assert_agrees(wb.build(model), proto, net.feeds)
    (kernel,) = model.plan(wb.Target("cpu", 2, arch="avx512")).kernels.values()
    assert "vectorized(256)" in kernel.script()
