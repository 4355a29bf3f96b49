"""The rules that schedule attention as one pass, on CPUs and GPUs, and the switch against them."""

import random

import numpy as np
import pytest

import workbench as wb
from tests.schedule.attentions import WRITTEN, arrays_for, attention, expected_of
from tests.support import assert_close, built_like, check, kernel
from workbench.space.catalog import postprocess, sketches
from workbench.tuner.database import Database
from workbench.tuner.records import pack_trace

EMULATOR = wb.Target("emulator", arch="sm_80")


def by_numpy(q, k, v, mask=None, causal=False):
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3).astype(np.float64) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    if mask is not None:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    if causal:
        scores += np.where(np.tri(*scores.shape[-2:]), 0, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e9))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def assert_attends(run, made, causal=False):
    rng = np.random.default_rng(0)
    *inputs, y = (rng.normal(size=x.shape).astype(x.dtype.numpy) for x in made.params)
    if len(inputs) == 4 and inputs[3].dtype == bool:
        inputs[3] = rng.random(inputs[3].shape) < 0.5
        inputs[3][2] = False
    run(*inputs, y)
    assert_close([y], [by_numpy(*inputs, causal=causal).astype(y.dtype)])


def is_online(sch):
    return any(step.name == "online_softmax" for step in sch.trace)


def one_pass(made, target):
    return next(each for each in sketches(made, target) if each.name == "online-softmax")


@pytest.mark.parametrize(
    "arch, options",
    [
        ("avx512", {"causal": True, "key_heads": 1}),
        ("avx2", {"mask": "boolean", "keys": 45, "batch": 2}),
        ("neon", {"mask": "additive", "causal": True, "dtype": wb.f16}),
    ],
)
def test_the_default_is_one_pass(arch, options):
    made = wb.ops.attention(2, 100, 16, **options)
    sch = wb.default_schedule(made, wb.Target("cpu", 2, arch))
    assert is_online(sch) and len(sch.mod.kernels[0].body) == 1
    assert_attends(built_like(sch, arch), made, "causal" in options)


@pytest.mark.parametrize("arch", ["avx512", "avx2", "neon"])
def test_one_pass_comes_first_whenever_the_queries_fill_the_lanes(arch):
    for sizes in (12, 197, 64), (2, 2048, 64), (4, 512, 128):
        found = sketches(wb.ops.attention(*sizes), wb.Target("cpu", 2, arch))
        assert found[0].name == "online-softmax"


@pytest.mark.parametrize("target", [wb.Target("cpu", 2), EMULATOR], ids=["cpu", "gpu"])
def test_random_candidates_are_right(target):
    made, rng = wb.ops.attention(2, 21, 6, keys=19, causal=True), random.Random(0)
    sketch = one_pass(made, target)
    for _ in range(3):
        sch = wb.Schedule(made)
        sketch.apply(sch, sketch.sample(rng))
        postprocess(sch, target)
        assert_attends(wb.build(sch, target), made, True)


def test_one_query_is_not_put_in_the_lanes():
    made = wb.ops.attention(4, 1, 16, keys=70)
    sch = wb.default_schedule(made)
    assert not is_online(sch)
    assert_attends(wb.build(sch), made)


@pytest.mark.parametrize("name, target", [("causal by -inf", "cpu"), ("causal by range", EMULATOR)])
def test_open_lengths(name, target):
    sch = wb.default_schedule(attention(WRITTEN[name]), target, {"N": 512, "M": 512})
    run = wb.build(sch, target)
    assert is_online(sch)
    for sizes in (35, 9), (2, 70):
        arrays = arrays_for(*sizes)
        expected = expected_of(WRITTEN[name], arrays)
        run(*arrays)
        assert_close(arrays[-1:], [expected])


def test_the_other_nests_are_scheduled_too():
    text = """
def f(X: f32[32, 4], Y: f32[32, 4], Z: f32[32, 32]):
    for i in range(32):
        top = -inf
        for j in range(32):
            top = max(top, Z[j, i])
        for d in range(4):
            Y[i, d] = 0.0
            for j in range(32):
                Y[i, d] += exp(Z[j, i] - top) * X[j, d]
    for i, j in grid(32, 32):
        Z[i, j] *= 2.0
"""
    sch, sketch = wb.Schedule(kernel(text)), one_pass(kernel(text), wb.Target())
    sketch.apply(sch, sketch.default())
    assert sch.get(sch.get_loops("Z")[-1]).kind == "vectorized"
    check(sch, text, targets=["cpu"])


def test_a_gpu_keeps_the_scores_on_the_chip():
    made = wb.ops.attention(1, 64, 8, causal=True, mask="boolean")
    sch = wb.default_schedule(made, EMULATOR)
    run = wb.build(sch, EMULATOR)
    assert is_online(sch) and run.source("lowered").count("with launch") == 1
    assert_attends(run, made, True)


def test_nvrtc_compiles_it_without_spills():
    pytest.importorskip("cuda.bindings.nvrtc")
    target = wb.Target("cuda", arch="sm_80")
    sch = wb.default_schedule(wb.ops.attention(12, 2048, 64, causal=True), target)
    (launch,) = wb.build(sch, target).resources
    assert launch.spill_bytes == launch.stack_bytes == 0


def test_a_target_turns_it_off_for_stored_schedules_too(tmp_path):
    made, on = wb.ops.attention(1, 32, 8), wb.Target("cpu", 1)
    off, database = wb.Target("cpu", 1, online_softmax=False), Database(tmp_path / "tuning.db")
    for target in off, wb.Target("emulator", online_softmax=False):
        assert "online-softmax" not in [each.name for each in sketches(made, target)]
    quick, slow = wb.Schedule(made), wb.Schedule(made)
    quick.online_softmax("Y")
    slow.unroll("S.k")
    for sch, seconds in (quick, 1.0), (slow, 2.0):
        database.add_trial(made, on, pack_trace(sch.trace), seconds)
    assert [database.leaders(made, each, 1)[0].seconds for each in (on, off)] == [1.0, 2.0]
    assert repr(on) != repr(off), "the cache of default schedules goes by this"
    with pytest.raises(wb.Error, match="True or False"):
        wb.Target(online_softmax="no")


@pytest.mark.parametrize(
    "options, cause",
    [({"key_heads": 3}, "multiple"), ({"mask": "causal"}, "additive"), ({"scale": "1"}, "number")],
)
def test_the_ready_kernel_names_a_bad_argument(options, cause):
    with pytest.raises(wb.Error, match=cause):
        wb.ops.attention(4, 8, 8, **options)
