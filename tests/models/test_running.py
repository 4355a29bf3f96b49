"""Built models: their memory, their threads, their failures and their targets."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.models.support import Net, assert_agrees, small_resnet
from workbench.models.outline import Life, _offsets


@pytest.fixture(scope="module")
def built():
    proto, feeds = small_resnet(size=16, blocks=6)
    return wb.build(wb.load_onnx(proto)), proto, feeds


def test_intermediates_share_memory_and_a_run_allocates_none(built):
    run, _, feeds = built
    activation = 16 * 16 * 8 * 4
    assert len(run.plan.steps) == 16 and run.plan.arena_bytes <= 4 * activation
    run(feeds)
    tracemalloc.start()
    run(feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < activation


def test_calls_from_several_threads_keep_their_own_results(built):
    run, _, feeds = built
    inputs = [{"x": feeds["x"] * scale} for scale in range(1, 40)]
    expected = [run(each)[0] for each in inputs]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal([outputs[0] for outputs in pool.map(run, inputs)], expected)
    assert not np.array_equal(expected[0], expected[1])


def test_a_built_model_is_timed_shown_and_pickled(built):
    run, proto, feeds = built
    assert run.measure(seconds=0.01).operations > 12 * 2 * 16 * 16 * 8 * 8 * 9
    profile = run.profile(seconds=0.01)
    assert list(profile) == list(run.kernels) and min(profile.values()) > 0
    assert "def gemm_0" in run.source("kernel")
    assert_agrees(pickle.loads(pickle.dumps(run)), proto, feeds)


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("rows", [1, 5])
def test_an_index_out_of_range_names_its_layer_and_does_no_harm(target, rows):
    net = Net()
    table = net.Tanh(net.input((rows, 4), "table"))
    proto = net.model(net.Softmax(net.Gather(table, net.input((2,), array=np.array([0, -1])))))
    run = wb.build(wb.load_onnx(proto), target)
    for wrong in (rows, -rows - 1):
        with pytest.raises(wb.BoundsError, match=f"node_Softmax2.*{wrong}"):
            run(net.feeds | {"x": np.array([0, wrong])})
    assert_agrees(run, proto, net.feeds)


def test_outputs_that_are_inputs_constants_or_views():
    net = Net()
    x = net.input((2, 3))
    net.input((4,), "unused")
    y = net.Neg(x)
    outputs = net.Identity(x), net.Shape(x), net.Reshape(y, [6]), y, net.Flatten(x, axis=0)
    proto = net.model(*outputs)
    assert_agrees(wb.build(wb.load_onnx(proto)), proto, net.feeds)


def test_tensors_that_live_at_once_never_overlap():
    rng = np.random.default_rng(0)
    needs, lives, live, sets = rng.integers(0, 5, 300).tolist(), [], [], []
    for number in range(len(needs)):
        sets.append([*live, number])
        freed = [each for each in live if rng.random() < 0.2]
        lives.append(Life((), wb.u8, tuple(freed)))
        live = [each for each in sets[-1] if each not in freed]
    offsets = _offsets(lives, needs)
    for each in sets:
        taken = [offsets[n] + byte for n in each for byte in range(needs[n])]
        assert len(set(taken)) == len(taken)
    assert max(offsets) < sum(needs) / 10


def test_a_small_network_is_right_in_the_emulator():
    proto, feeds = small_resnet(blocks=1)
    assert_agrees(wb.build(wb.load_onnx(proto), wb.Target("emulator", arch="sm_80")), proto, feeds)


def test_for_cuda_every_kernel_is_bound_and_compiles():
    pytest.importorskip("cuda.bindings.nvrtc")
    run = wb.build(wb.load_onnx(small_resnet(blocks=1)[0]), wb.Target("cuda", arch="sm_80"))
    for kernel in run.kernels.values():
        assert "thread_binding" in kernel.source("kernel") and ".entry" in kernel.source("ptx")


@pytest.mark.gpu
def test_a_small_network_is_right_on_a_device():
    from workbench.runtime.driver import device_problem

    if problem := device_problem():
        pytest.skip(problem)
    proto, feeds = small_resnet()
    assert_agrees(wb.build(wb.load_onnx(proto), "cuda"), proto, feeds)
