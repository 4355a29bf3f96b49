import pickle

import pytest

import workbench as wb
from tests.sizes.kernels import KERNELS, arguments, check
from tests.sizes.test_running import SIZES
from workbench.backends.llvm import jit
from workbench.runtime.by_size import BySize

MATMUL = KERNELS["matmul"]


def test_a_search_over_sizes_gives_one_callable_and_a_later_build_finds_it(tmp_path, monkeypatch):
    path, sizes = tmp_path / "t.db", {"M": [1, 40], "N": 48, "K": 32}
    result = wb.tune(MATMUL, sizes=sizes, max_trials=8, database=path)
    assert [task.name for task in result.tasks] == ["matmul[M=1]", "matmul[M=40]"]
    assert all(task.best_seconds and task.schedule.original == MATMUL for task in result.tasks)
    exported = tmp_path / "t.jsonl"
    wb.Database(path).export_jsonl(exported)
    wb.Database(tmp_path / "other.db").import_jsonl(exported)
    runs = [result.build(), *(wb.build(MATMUL, database=x) for x in (path, tmp_path / "other.db"))]
    runs.append(pickle.loads(pickle.dumps(runs[0])))
    check("matmul", runs[0], SIZES[0])  # The process's first call compiles the runtime.
    monkeypatch.setattr(jit, "compile_object", None)
    for run in runs:
        for each in [*SIZES, {"M": 40, "N": 48, "K": 32}]:
            check("matmul", run, each)
        for task, rows in zip(result.tasks, (2, 900), strict=True):
            chosen = run.at({"M": rows, "N": 48, "K": 32}) if isinstance(run, BySize) else run
            assert task.schedule.mod == chosen.kernel
    sch = wb.Schedule(MATMUL)
    wb.Trace.from_python(result.script).apply_to_schedule(sch)
    assert sch.mod == result.tasks[-1].schedule.mod


def test_a_call_finds_the_schedule_that_is_stored_for_exactly_its_sizes(tmp_path):
    sizes, database = SIZES[2], wb.Database(tmp_path / "t.db")
    sch = wb.Schedule(MATMUL.specialize(**sizes))
    sch.split("i", [7, 1])
    database.commit(sch.original, sch, 1e-6)
    run = wb.build(MATMUL, database=database)
    assert sch.mod == run.at(sizes).kernel
    assert wb.default_schedule(MATMUL).mod == run.at(SIZES[3]).kernel
    for each in SIZES:
        check("matmul", run, each)


@pytest.mark.parametrize("name", ["scale", "csr", "fractal"])
def test_inputs_tell_the_sizes(name, tmp_path):
    inputs = arguments(name, {"M": 40, "N": 70, "K": 300})
    result = wb.tune(KERNELS[name], inputs=inputs, max_trials=4, database=tmp_path / "t.db")
    (task,) = result.tasks
    assert task.sizes["M"] == 40 and task.trials == 4 and "wrong_result" not in task.failures
    check(name, result.build(), SIZES[3])


def test_a_hand_schedule_is_tuned_at_given_sizes(tmp_path):
    sch = wb.Schedule(KERNELS["stencil"])
    sch.vectorize(sch.split("j", [None, 8])[1])
    result = wb.tune(sch, sizes={"M": 64, "N": 64}, max_trials=3, database=tmp_path / "t.db")
    assert result.tasks[0].baseline_seconds
    check("stencil", result.build(), SIZES[2])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"Q": 4}, "no open size called Q"),
        ({"M": [4, -1]}, "M must be a whole number"),
        ({"M": []}, "from 1 to 64"),
        ({"M": range(10**9)}, "from 1 to 64"),
        (5, "dictionary"),
    ],
)
def test_bad_sizes_are_named(sizes, message):
    with pytest.raises(wb.ArgumentError, match=message):
        wb.tune(MATMUL, sizes=sizes)
