"""Tuning lists, budgets and hand schedules, for whole models."""

import pytest

import workbench as wb
from tests.models.support import assert_agrees, small_resnet


def test_a_listed_operator_heads_its_own_task():
    model = wb.load_onnx(small_resnet()[0])
    for op in ("Relu", "Add", "BatchNormalization"):
        tasks = wb.tasks(model, [op])
        assert {task.ops[0] for task in tasks if op in task.ops} == {op}
        assert {"conv_0", "maxpool_0", "gemm_0"} < {task.name for task in tasks}
    with pytest.raises(wb.ArgumentError, match="'Cnov'.*Conv.*conv_0"):
        wb.tasks(model, ["Cnov"])


def test_only_listed_tasks_get_trials_and_a_later_build_finds_them(tmp_path):
    (proto, feeds), database = small_resnet(blocks=1), tmp_path / "tuning.db"
    result = wb.tune(
        wb.load_onnx(proto), max_trials=4, tuning_list=["Add", "gemm_0"], database=database
    )
    assert [task.name for task in result.tasks if task.trials] == ["add_0", "gemm_0"]
    assert_agrees(result.build(), proto, feeds)
    later = wb.build(wb.load_onnx(proto), database=database)
    for task in result.tasks:
        assert later.plan.kernels[task.name].body == task.schedule.mod.kernels[0].body
    assert_agrees(later, proto, feeds)


@pytest.mark.parametrize("budget", [{"max_trials": 0}, {"max_trials_per_task": 1}])
def test_any_budget_gives_a_working_model(tmp_path, budget):
    proto, feeds = small_resnet(blocks=0)
    result = wb.tune(wb.load_onnx(proto), database=tmp_path / "tuning.db", **budget)
    assert {task.trials for task in result.tasks} == set(budget.values())
    assert_agrees(result.build(), proto, feeds)


def test_a_hand_schedule_goes_into_the_model_and_comes_out_again():
    proto, feeds = small_resnet(blocks=0)
    model = wb.load_onnx(proto)
    sch = wb.Schedule(model.task("conv_0").kernel)
    sch.split("T.o", [None, 3])
    model.use("conv_0", sch)
    run = wb.build(model)
    assert run.plan.kernels["conv_0"] == sch.mod["conv_0"]
    assert_agrees(run, proto, feeds)
    with pytest.raises(wb.ArgumentError, match="of another kernel"):
        model.use("gemm_0", sch)
    model.use("conv_0", None)
    assert model.plan().kernels["conv_0"] != run.plan.kernels["conv_0"]


def test_schedules_are_kept_between_processes_until_a_record_changes_them(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path))
    model = wb.load_onnx(small_resnet(blocks=0)[0])
    first = model.plan().kernels
    with monkeypatch.context() as patch:
        patch.delattr("workbench.tuner.database.default_schedule")
        assert model.plan().kernels == first
    for path in (tmp_path / "code").glob("*/*"):
        path.write_bytes(path.read_bytes().replace(b'"add"', b'"sub"'))
    assert model.plan().kernels == first

    sch = wb.Schedule(model.task("gemm_0").kernel)
    sch.split("T.j", [None, 2])
    wb.Database().commit(sch.original, sch.trace, 1e-9)
    assert model.plan().kernels == {**first, "gemm_0": sch.mod["gemm_0"]}
