import pickle

import pytest

import workbench as wb
from tests.schedule.primitives.kernels import BLUR, CONV, DENSE, MATMUL, SCAN, refused, schedule
from tests.support import check, kernel


def two_kernels(first="a"):
    return wb.Schedule(wb.Module({first: kernel(MATMUL), "b": kernel(DENSE)}))


def test_undo_and_redo_pass_over_lookups():
    sch = schedule(MATMUL)
    start, (i, j, _) = sch.mod, sch.get_loops("C")
    outer, _ = sch.split(i, [None, 4])
    after = sch.mod
    sch.get_loops("C")
    sch.undo()
    assert sch.mod == start and sch.get(i).extent == 10
    refused(sch, "its step was undone", "parallel", outer)
    sch.redo()
    assert sch.mod == after and sch.get(outer).extent == 3
    sch.undo()
    sch.vectorize(j)
    with pytest.raises(wb.ScheduleError, match="no step has been undone"):
        sch.redo()
    check(sch, MATMUL)
    sch.undo()
    with pytest.raises(wb.ScheduleError, match="no step has been taken"):
        sch.undo()


def test_a_handle_outlives_the_undone_lookup_that_made_it():
    sch = schedule(MATMUL)
    sch.unroll("k")
    root, i = sch.get_block("root"), sch.get_loops("C")[0]
    sch.undo()
    sch.parallel(i)
    sch.annotate(root, "note", 1)
    check(sch, MATMUL, "parallel(10)")


def test_copies_are_independent_and_share_handles():
    sch = wb.Schedule(wb.parse(MATMUL), seed=3)
    i = sch.get_loops("C")[0]
    other = sch.copy()
    assert other.sample_perfect_tile(i, 2) == sch.sample_perfect_tile(i, 2)
    other.split(i, [2, 5])
    assert sch.mod == sch.original != other.mod
    assert pickle.loads(pickle.dumps(other)).mod == other.mod


def test_a_stale_handle_names_the_step_that_replaced_it():
    sch = schedule(MATMUL)
    i, j, _ = sch.get_loops("C")
    sch.unroll("k")
    sch.tile([i, j], [4, 4])
    error = refused(sch, r"i is gone: step 2 \(tile i, j\)", "parallel", i)
    assert error.replaced_by == "step 2 (tile i, j)"
    assert error.alternatives == ["i_0", "j_0", "i_1", "j_1"]
    refused(sch, "belongs to another", "parallel", schedule(MATMUL).get_loops("C")[0])


def test_the_facts_of_a_refusal_are_fields():
    error = refused(schedule(SCAN), "Cannot run i in parallel", "parallel", "i")
    assert error.action == "run i in parallel" and error.is_certain
    assert [place.name for place in error.places] == ["i"]
    conflict = error.conflict
    assert (conflict.buffer, conflict.element) == ("S", (1,))
    assert (conflict.first.iteration, conflict.second.iteration) == ({"i": 1}, {"i": 2})
    assert "> for i in range(1, 9):" in error.location
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.conflict, copy.step) == (str(error), conflict, "parallel")
    assert "rfactor" in refused(schedule(MATMUL), "both update", "parallel", "k").hint
    error = refused(schedule(DENSE), "partial", "reverse_compute_at", "Y", "k")
    assert error.alternatives == ["C.i", "C.j"]


def test_bad_arguments_are_named():
    sch = schedule(DENSE)
    refused(sch, "in factors, expected a list", "split", "k", 4)
    refused(sch, "expected a loop", "split", sch.get_block("C"), [None, 2])
    refused(sch, "whole kernel", "compute_inline", sch.get_block("root"))
    assert refused(sch, "several loops", "parallel", "i").alternatives == ["C.i", "Y.i"]
    assert refused(sch, "no block called 'D'", "get_block", "D").alternatives == ["C", "Y"]
    with pytest.raises(wb.ScheduleError, match=r"the call is rfactor\(loop, factor_axis=0\)"):
        sch.rfactor()


def test_maps_and_pad_values_are_read_as_in_tvm():
    sch = schedule(DENSE)
    sch.transform_layout("C", "C", lambda *x: (x[1], x[0] // 4, x[0] % 4), lambda *_: 0.0)
    sch.transform_block_layout("C", lambda i, *rest: (*rest, i))
    check(sch, DENSE, "C: f32[4, 2, 4]")
    refused(sch, "an index map takes", "transform_layout", "Y", "Y", lambda *x: x[2])
    refused(sch, "expected a number", "transform_layout", "Y", "Y", lambda *x: x, lambda i, j: i)
    refused(sch, "finite number", "annotate", "C", "note", float("nan"))
    with pytest.raises(wb.ArgumentError, match="A seed"):
        sch.seed("x")


def test_work_on_limits_lookups_and_is_part_of_the_trace():
    sch = two_kernels()
    assert sch.func_working_on is None and two_kernels("main").func_working_on == "main"
    assert refused(sch, "several kernels", "get_block", "C").alternatives == ["a", "b"]
    assert refused(sch, "several kernels", "get_block", "root").alternatives == ["a", "b"]
    refused(sch, "two kernels", "compute_at", sch.get_block("C", "a"), "b:Y.i")
    sch.work_on("b")
    assert [block.name for block in sch.get_child_blocks()] == ["C", "Y"]
    sch.split("C.i", [None, 2])
    assert sch.func_working_on == "b" and sch.mod["a"] == sch.original["a"]
    again = two_kernels()
    wb.Trace.from_python(sch.trace.as_python()).apply_to_schedule(again)
    assert (again.mod, again.func_working_on) == (sch.mod, "b")
    with pytest.raises(wb.ScheduleError, match="no kernel called 'c'"):
        sch.work_on("c")


def test_the_root_stands_for_the_kernel():
    sch = schedule(DENSE)
    root = sch.get_sblock(name="root", func_name="main")
    sch.annotate(root, "meta_schedule.parallel", sch.sample_categorical([32], [1.0]))
    assert dict(sch.get(root).annotations) == {"meta_schedule.parallel": 32}
    assert [block.name for block in sch.get_child_blocks(root)] == ["C", "Y"]
    assert [block.name for block in sch.get_output_blocks(root)] == ["Y"]
    assert sch.get_loops(root) == []
    check(sch, DENSE)
    sch.unannotate(root, "meta_schedule.parallel")
    assert sch.mod == sch.original


def test_legal_steps_say_why_not():
    options = schedule(DENSE).legal_steps("k")
    assert options["rfactor"].legal and options["decompose_reduction"].legal
    assert "both update" in options["parallel"].reason and options["parallel"].error.conflict
    assert "partial results" in options["reverse_compute_at"].reason
    options = schedule(BLUR).legal_steps("C.i")
    assert options["compute_at"].arguments == {"block": "B", "loop": "C.i"}
    assert options["tile"].legal and "compute_inline" not in options
    sch = two_kernels()
    sch.apply("split", sch.legal_steps("b:k")["split"].arguments)
    assert sch.mod["a"] == sch.original["a"] and sch.mod["b"] != sch.original["b"]


@pytest.mark.parametrize("place", ["P", "C", "C.x", "C.r"])
def test_every_offered_step_applies_and_is_right(place):
    sch = schedule(CONV)
    options = sch.legal_steps(place)
    assert len(sch.trace) == 0
    for name, option in options.items():
        assert option.legal != bool(option.reason)
        if option.legal and name != "bind":
            trial = sch.copy()
            trial.apply(name, option.arguments)
            check(trial, CONV, targets=("reference",))
