"""`online_softmax`, on attention as people write it, and on what only looks like it."""

import random
import re

import numpy as np
import pytest

import workbench as wb
from tests.schedule.attentions import (
    HEAD,
    IN_PLACE,
    ROW_BY_ROW,
    STAGES,
    WRITTEN,
    arrays_for,
    attention,
    expected_of,
    mutated,
)
from tests.support import assert_close, check, kernel
from workbench.lower.pipeline import lower


def fixed_text(body, rows=7, keys=11):
    return re.sub(r"\b[NM]\b", lambda x: str(rows if x[0] == "N" else keys), HEAD + body)


def online(program, keys=4, rows=3, place="Y"):
    sch = wb.Schedule(program)
    sch.online_softmax(place, keys, rows)
    return sch


def agrees(run, body, arrays):
    expected = expected_of(body, arrays)
    run(*arrays)
    assert_close(arrays[-1:], [expected])


@pytest.mark.parametrize("name", WRITTEN)
def test_it_gives_what_the_plain_loops_give(name):
    """That includes NaN, or 0, in just the same rows."""
    keys, rows = random.Random(name).choice([(4, 3), (3, 1), (2, 4), (64, 64)])
    sch = online(attention(WRITTEN[name], N=7, M=11), keys, rows)
    agrees(wb.build(sch, check_bounds=True), WRITTEN[name], arrays_for(7, 11))
    assert wb.parse(sch.script()) == sch.mod


@pytest.mark.parametrize(
    "name", ["in stages", "causal by range", "causal with masked rows", "keys skipped by data"]
)
def test_one_step_serves_every_size(name):
    run = wb.build(online(attention(WRITTEN[name])), check_bounds=True)
    for sizes in (7, 11), (9, 4), (1, 1), (3, 0), (0, 3):
        agrees(run, WRITTEN[name], arrays_for(*sizes))


def test_its_trace_round_trips_and_any_place_names_it():
    text = fixed_text(STAGES)
    sch = online(kernel(text))
    check(sch, text, "shrink[i_1] = exp(before[i_1] - shift[i_1])", arrays_for(7, 11), ["cpu"])
    for place in "S", "top", "P.j":
        assert online(kernel(text), place=place).mod == sch.mod
    option = wb.Schedule(kernel(text)).legal_steps("total")["online_softmax"]
    assert option.legal and option.arguments == {"block_or_loop": "total", "keys": 6, "rows": 7}


def test_scores_that_rise_past_what_exp_can_hold():
    arrays = arrays_for(7, 11)
    arrays[3][:] = np.linspace(-3000, 3000, 11)
    body = WRITTEN["additive mask"]
    agrees(wb.build(online(attention(body, N=7, M=11))), body, arrays)
    assert np.isfinite(arrays[-1]).all()


@pytest.mark.parametrize("name", ["causal by range", "a window", "keys skipped by data"])
def test_a_value_that_the_loops_never_read_does_no_harm(name):
    arrays = arrays_for(7, 11)
    arrays[1][:, 5] = arrays[2][:, 5] = np.nan
    agrees(wb.build(online(attention(WRITTEN[name], N=7, M=11), 4, 4)), WRITTEN[name], arrays)
    assert 0 < np.isnan(arrays[-1]).mean() < 1


@pytest.mark.parametrize("name", [name for name in WRITTEN if name.startswith("causal by")])
def test_causal_masks_skip_their_blocks_in_memory_that_does_not_grow(name):
    (made,) = online(attention(WRITTEN[name], N=512, M=512), 16, 16).mod.kernels
    assert max(each.size for each in made.temporaries) == 16 * 16
    assert "for j_0 in range(0, i_0 + 1):" in wb.build(made).source("lowered")
    assert lower(made, wb.Target()).shared_bytes == 0


def test_the_nests_around_it_stay():
    text = """
def layer(X: f32[6, 4], W: f32[4, 4], Z: f32[6, 4]):
    Q: f32[6, 4]
    A: f32[6, 4]
    for i, d in grid(6, 4):
        Q[i, d] = 0.0
        for k in range(4):
            Q[i, d] += X[i, k] * W[k, d]
    for i in range(6):
        S: f32[6]
        top = -inf
        for j in range(6):
            S[j] = 0.0
            for k in range(4):
                S[j] += Q[i, k] * X[j, k]
            top = max(top, S[j])
        total = 0.0
        for j in range(6):
            total += exp(S[j] - top)
        for d in range(4):
            A[i, d] = 0.0
            for j in range(6):
                A[i, d] += exp(S[j] - top) * X[j, d]
            A[i, d] /= total
    for i, d in grid(6, 4):
        Z[i, d] = A[i, d] + X[i, d]
"""
    sch = online(kernel(text), place="top")
    check(sch, text, "shrink", targets=["cpu"])
    before, after = kernel(text).body, sch.mod.kernels[0].body
    assert (after[0], after[2]) == (before[0], before[2])


@pytest.mark.parametrize(
    "body, old, new, cause",
    [
        (ROW_BY_ROW, "(S[j] - top) * 0.5", "S[j]", "not computed from exp(score - top)"),
        (ROW_BY_ROW, "* 0.5", "* -0.5", "at most a positive constant"),
        (ROW_BY_ROW, "max(top, S[j])", "max(top, abs(S[j]))", "not the maximum of the scores"),
        (ROW_BY_ROW, "max(top, S[j])", "min(top, S[j])", "no part of a softmax"),
        (ROW_BY_ROW, "total += E[j]", "total += E[j] * E[j]", "second factor"),
        (ROW_BY_ROW, "total += E[j]", "total += sqrt(E[j])", "go through sqrt"),
        (ROW_BY_ROW, "total += E[j]", "total *= E[j]", "other than a plain sum"),
        (ROW_BY_ROW, "mixed += E[j]", "mixed += E[M - 1 - j]", "not the maximum of the scores"),
        (ROW_BY_ROW, "mixed / total", "E[d] / total", "needs each weight"),
        (ROW_BY_ROW, "total += E[j]", "total += E[j]; bias[i, j] = E[j]", "leave bias and Y"),
        (ROW_BY_ROW, "V[h, j, d]", "Y[h, 0, d]", "another iteration of i"),
        (ROW_BY_ROW, "M):\n            top", "5):\n            top", "keys that top leaves out"),
        (IN_PLACE, "S[j] = score", "S[j] = score + S[j]", "another iteration"),
        (STAGES, "/ total[h, i]", "/ total[h, 0]", "2 different softmaxes"),
        (WRITTEN["a maximum by if"], "mixed / total", "top", "not computed from exp"),
        (WRITTEN["a maximum by if"], "mixed / total", "top + total", "passes over a NaN"),
    ],
    ids=lambda value: value[:30] if "\n" not in value else "",
)  # fmt: skip
def test_anything_else_is_refused_with_its_cause(body, old, new, cause):
    assert old in body
    text = fixed_text(body.replace(old, new))
    if "S[j] = score + S[j]" in text:
        text = text.replace(
            "    for h, i in", "    for j in range(11):\n        S[j] = 0.0\n    for h, i in"
        )
    with pytest.raises(wb.ScheduleError, match=re.escape(cause)):
        online(kernel(text))


def test_other_refusals():
    sch = wb.Schedule(kernel(fixed_text(STAGES)))
    with pytest.raises(wb.ScheduleError, match="keys must be from 1"):
        sch.online_softmax("Y", keys=0)
    sch.parallel("S.h")
    with pytest.raises(wb.ScheduleError, match="h is already parallel"):
        sch.online_softmax("Y")
    sch.split("Y.j", [None, 4])
    with pytest.raises(wb.ScheduleError, match="before splitting"):
        sch.online_softmax("Y")
    with pytest.raises(wb.ScheduleError, match="needs each weight"):
        online(wb.ops.softmax((4, 8)))


def test_a_changed_attention_is_refused_or_right():
    taken = 0
    for seed in range(60):
        body = mutated(random.Random(seed))
        try:
            sch = online(attention(body, N=7, M=7))
        except (wb.ParseError, wb.ScheduleError):
            continue
        taken += 1
        agrees(wb.build(sch, check_bounds=True), body, arrays_for(7, 7, seed))
    assert taken >= 10
