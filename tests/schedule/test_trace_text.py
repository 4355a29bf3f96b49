"""Traces as text and JSON: ours of every version, and those in the form that TVM prints."""

import json
from pathlib import Path

import pytest

import workbench as wb
from tests.support import check
from workbench.ir.tree import block_sites

SAMPLES = Path(__file__).parents[1] / "samples"
DENSE = (SAMPLES / "kernel_v1.txt").read_text()
IN_TVMS_FORM = """
# from tvm import s_tir
def apply_trace(sch: s_tir.Schedule) -> None:
  b0 = sch.get_sblock(name="C", func_name="main")
  b1 = sch.get_sblock(name="root", func_name="main")
  sch.annotate(block_or_loop=b0, ann_key="meta_schedule.tiling_structure", ann_val="SSRS")
  l2, l3, l4 = sch.get_loops(block=b0)
  v5, v6 = sch.sample_perfect_tile(loop=l3, n=2, max_innermost_factor=64, decision=[T.int64(4), 4])
  l7, l8 = sch.split(loop=l3, factors=[v5, v6], preserve_unit_iters=True, disable_predication=False)
  sch.reorder(l2, l7, l4, l8)
  b9, = sch.get_consumers(block=b0)
  sch.reverse_compute_at(block=b9, loop=l7, preserve_unit_loops=True, index=-1)
  v10 = sch.sample_categorical(candidates=[0, 16], probs=[T.float64(0.5), 0.5], decision=1)
  sch.annotate(block_or_loop=b1, ann_key="meta_schedule.unroll_explicit", ann_val=v10)
  b11 = sch.cache_read(block=b0, read_buffer_index=1, storage_scope="global")
  sch.transform_layout(block=b11, buffer=("write", 0), index_map=lambda i0, i1: (i1 // T.int64(4), i0, i1 % T.int64(4),), pad_value=None, assume_injective_transform=True)
  sch.enter_postproc()
  sch.unannotate(block_or_loop=b1, ann_key="meta_schedule.unroll_explicit")
  b12, b13, b14 = sch.get_child_blocks(b1)
  l15, l16, l17, l18 = sch.get_loops(block=b13)
  l19 = sch.fuse(l15, l16, preserve_unit_iters=True)
  sch.parallel(loop=l19)
  b20 = sch.decompose_reduction(block=b13, loop=l17)
"""  # noqa: E501


def replayed(trace, **options):
    sch = wb.Schedule(wb.parse(DENSE))
    trace.apply_to_schedule(sch, **options)
    return sch


def test_a_trace_in_tvms_form_replays():
    trace = wb.Trace.from_python(IN_TVMS_FORM)
    sch = replayed(trace)
    check(sch, DENSE, "parallel(40)")
    assert {x.node.name: [y.extent for y in x.loops] for x in block_sites(sch.mod["dense"])} == {
        "B_global": [12, 16],
        "C_init": [40, 4],
        "C_update": [40, 12, 4],
        "Y": [40, 1, 4],
    }
    early = replayed(trace, remove_postproc=True).mod["dense"]
    assert early.annotations == (("meta_schedule.unroll_explicit", 16),)


def test_version_1_samples_are_still_read():
    from_text = wb.Trace.from_python((SAMPLES / "trace_v1.txt").read_text())
    from_json = wb.Trace.from_json(json.loads((SAMPLES / "trace_v1.json").read_text()))
    assert from_text == from_json
    check(replayed(from_json), DENSE, "vectorized(8)")
    scheduled = wb.parse((SAMPLES / "scheduled_kernel_v1.txt").read_text())
    check(wb.Schedule(scheduled), DENSE, "vectorized(8)")


def test_a_schedule_as_people_type_it():
    text = """
        sch = wb.Schedule(dense)
        WIDTH = 8  # lanes
        _, j, _ = sch.get_loops(sch.get_block("C"))
        outer, inner = sch.split(j, [None, WIDTH])
    """
    sch = replayed(wb.Trace.from_python(text.replace("\n", "\r\n")))
    assert [sch.get(each).extent for each in sch.get_loops("C")] == [10, 2, 8, 12]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("sch.splat('i', [2, 5])", "split"),
        ("sch.split(l7, [2, 5])", "no result of an earlier step"),
        ("sch.split('i')", "factors"),
        ("sch.split('i', open('x'))", "must be a constant"),
        ("loops = sch.get_loops('C')", "name each loop"),
        ("sch.transform_layout('C', 'C', lambda i, j: (i, q))", "q is not defined"),
        ("for i in range(3): pass", "expected a step"),
    ],
)
def test_errors_name_their_line(line, advice):
    with pytest.raises(wb.ParseError) as caught:
        wb.Trace.from_python(f"b = sch.get_block('C')\n{line}\n")
    assert caught.value.line == 2
    assert advice in caught.value.reason


def test_a_refused_replay_changes_nothing():
    sch = wb.Schedule(wb.parse(DENSE))
    with pytest.raises(wb.ScheduleError):
        wb.Trace.from_python("sch.split('C.i', [2, 5])\nsch.parallel('k')").apply_to_schedule(sch)
    assert sch.mod == wb.parse(DENSE)


def test_a_later_version_is_refused():
    data = json.loads((SAMPLES / "trace_v1.json").read_text())
    with pytest.raises(wb.ParseError, match="upgrade"):
        wb.Trace.from_json({**data, "version": 2})
