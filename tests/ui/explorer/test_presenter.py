"""The explorer's answers, asked for as the page asks: through JSON."""

import sys

import numpy as np
import pytest

import workbench as wb
from tests.support import check, kernel
from tests.ui.explorer.kernels import (
    BLUR,
    CHOLESKY,
    HISTOGRAM,
    JACOBI,
    MATMUL,
    SCRATCH,
    WAVE,
    matmul_of,
)
from tests.ui.explorer.page import Page, factors, text
from workbench.runtime.checked_timing import Timing
from workbench.schedule.primitive import PRIMITIVES
from workbench.ui.explorer.sources import hot_loop

SMALL = matmul_of(12)


def test_every_primitive_is_offered_and_its_form_does_what_its_option_says():
    offered, taken = set(), set()
    for source, target in ((SMALL, "emulator"), (BLUR, "cpu"), (JACOBI, "cpu"), (CHOLESKY, "cpu")):
        page = Page(kernel(source), target=target)
        for place in page.view["places"].values():
            for name, option in page.options(place["uniqueName"]).items():
                offered.add(name)
                if not option["isLegal"]:
                    assert option["reason"]
                    continue
                assert "diff" in page.send("preview", option["form"]), (place["name"], name)
                if name not in taken:  # And once taken, it can be edited.
                    taken.add(name)
                    page.send("apply", option["form"])
                    after = page.sch.mod
                    assert page.edit(1) == {} and page.sch.mod == after, name
                    page.ask("jump", node=0)
    assert offered == {each.name for each in PRIMITIVES.values() if each.suggest}


@pytest.mark.parametrize(
    "source, place, step, values, row",
    [
        (JACOBI, "i", "merge_shifted", {"lag": "2"}, "shift and merge i, j lag 2"),
        (CHOLESKY, "A_1", "sink", {}, "sink A_1 into k"),
        (SMALL, "i", "wavefront", {}, "sweep i, j as a wavefront"),
        (SMALL, "k", "split_at", {"at": "lambda i, j: j"}, "cut k at lambda i, j: (j,)"),
        (SMALL, "C", "pack", {"operand": 0}, "pack an operand of C before i operand A[i, k]"),
        (SCRATCH, "i", "privatize", {}, "give each iteration of i its own S"),
        (HISTOGRAM, "i", "private_bins", {"copies": "3"}, "give i private bins copies 3"),
        (
            SCRATCH.replace("S[7 - k]", "A[i, k]"),
            "k",
            "hoist",
            {"statements": ["k"]},
            "hoist k out of i",
        ),
        (
            JACOBI,
            "t",
            "affine_schedule",
            {"times": ["lambda t, i: (t, i, 0)", "lambda t, j: (t, j + 1, 1)"]},
            "give a new order to t",
        ),
    ],
    ids=lambda value: value if value in list(PRIMITIVES) else "",
)
def test_steps_for_imperfect_nests_are_explained_and_taken(source, place, step, values, row):
    page = Page(kernel(source))
    form = page.form(place, step, **values)
    assert "legal" in form["about"].lower()
    assert page.send("apply", form) == {} and page.rows()[0].startswith(row)
    check(page.sch, source, targets=["reference"])


def test_fields_name_operands_blocks_and_positions():
    page = Page(kernel(JACOBI))
    assert page.form("B", "pack")["fields"][1]["labels"] == ["A[i - 1]", "A[i + 1]"]
    assert page.form("t", "affine_schedule")["fields"][1]["labels"] == ["B", "A"]
    for place, example in (("i", "lambda t: t"), ("t", "lambda: 1")):
        assert page.form(place, "split_at")["fields"][1]["hint"] == f"automatic, or {example}"
        assert "diff" in page.send("preview", page.form(place, "split_at", at=example))


def test_forms_and_rows_show_what_matters_and_say_it_once():
    def shown(form):
        return [field["name"] for field in form["fields"] if not field["isTucked"]]

    page = Page(kernel(SMALL))
    assert "bind" not in page.options("i")
    assert shown(page.form("i", "split")) == ["factors"]
    page.send("apply", page.form("C", "cache_write"))
    assert shown(page.form("i", "reverse_compute_at")) == ["block", "loop"]
    page.sch.cache_read("C", 1)
    page.sch.skew("i", "j")
    assert page.rows() == [
        "cache the write of C",
        "cache a read of C buffer B",
        "skew j by i factor 1",
    ]
    assert "factor" in shown(page.ask("form", step=page.view["node"]))


def test_the_sizes_of_a_tile_can_be_knobs():
    page = Page(kernel(SMALL))
    sizes = [{"size": 4, "isKnob": True}, {"size": 6, "isKnob": False}]
    page.send("apply", page.form("i", "tile", factors=sizes))
    check(page.sch, SMALL, "j_0 * 6")
    assert page.ask("form", step=1)["fields"][1]["value"] == sizes
    assert len(page.sch.trace.decisions) == 1


def test_too_small_a_skew_is_named_with_the_factor_that_would_do():
    page = Page(kernel(WAVE.replace("range(63)", "range(61)").replace("j + 1", "j + 3")))
    page.sch.skew("i", "j")
    hint = page.send("preview", page.form("i", "reorder"))["refusal"]["hint"]
    assert hint.endswith("edit its factor to 3.")
    page.edit(1, factor="3")
    assert "diff" in page.send("preview", page.form("i", "reorder"))


def test_strides_follow_an_alignment():
    page = Page(kernel(BLUR))
    page.sch.storage_align("X", 0, 0, 32, 1)
    first = next(each for each in page.view["places"].values() if each["name"] == "y")
    assert {each["name"]: each["stride"] for each in first["buffers"]} == {"I": 258, "X": 257}


def test_cuda_source_needs_no_compiler(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert "__global__" in Page(kernel(matmul_of(20))).ask("source", node=0, form="cuda")["text"]


def test_a_preview_is_the_difference_that_the_step_makes():
    page = Page(kernel(SMALL))
    before = [text(line) for line in page.view["lines"]]
    form = page.form("j", "split", factors=factors(5))
    diff = page.send("preview", form)["diff"]
    page.send("apply", form)
    assert [text(x) for x in diff if x["change"] != "added"] == before
    assert [text(x) for x in diff if x["change"] != "removed"] == list(
        map(text, page.view["lines"])
    )
    check(page.sch, SMALL, "j_0 * 5 + j_1")


def test_a_refusal_names_its_place_and_changes_nothing():
    page = Page(kernel(SMALL))
    refusal = page.send("apply", page.form("k", "parallel"))["refusal"]
    assert [page.view["places"][str(each)]["name"] for each in refusal["places"]] == ["k"]
    assert refusal["isDrawable"] and len(page.view["history"]) == 1


def test_typed_arguments_are_parsed_and_never_run(tmp_path):
    page = Page(kernel(SMALL))
    call = f"open({str(tmp_path / 'made')!r}, 'w')"
    reply = page.reply("apply", node=0, form=page.form("i", "annotate", ann_val=call))
    assert "ann_val must be a number" in reply["error"]
    form = page.form("C", "transform_layout", index_map=f"lambda i, j: {call}")
    assert "index map" in page.send("apply", form)["refusal"]["summary"]
    assert not list(tmp_path.iterdir())


def test_a_click_on_an_outdated_page_takes_no_step():
    page = Page(kernel(SMALL))
    form = page.form("j", "unroll")
    page.sch.parallel("i")
    assert "changed meanwhile" in page.reply("apply", node=0, form=form)["error"]
    assert page.sch.state.steps == 1


def test_history_keeps_branches_and_merges_repeats():
    page = Page(kernel(SMALL))
    page.ask("undo")
    for size in (4, 6, 4):
        page.sch.split(page.sch.get_loops("C")[0], [None, size])
        page.sch.unroll("i_1")
        page.ask("jump", node=0)
    _, split, unroll = page.view["history"]
    assert page.view["number"] == 0 and split["detail"] == "[None, 4]"
    (branch,) = split["branches"]
    assert (branch["detail"], branch["more"]) == ("[None, 6]", 1)
    page.ask("redo")
    page.ask("redo")
    assert page.view["node"] == unroll["id"]
    page.ask("jump", node=branch["id"])
    check(page.sch, SMALL, "unrolled(6)")


def test_editing_a_step_replays_those_after_it():
    page = Page(kernel(SMALL))
    sch = page.sch
    i, j, k = sch.get_loops("C")
    outer, inner = sch.split(j, sch.sample_perfect_tile(j, 2, decision=[3, 4]))
    sch.reorder(k, inner)
    sch.vectorize(inner)

    page.edit(1, factors=factors(8, is_knob=True))
    check(sch, SMALL, "vectorized(8)")
    assert [each.name for each in sch.trace].count("sample_categorical") == 1
    assert "sample_perfect_tile" not in sch.trace.as_python()
    (position,) = sch.trace.decisions
    tuned = wb.Schedule(sch.original)
    sch.trace.with_decisions({position: 1}).apply_to_schedule(tuned)
    assert "vectorized(2)" in tuned.script()

    page.edit(1, factors=factors(6))
    check(sch, SMALL, "vectorized(6)")
    assert not sch.trace.decisions


def test_an_edit_takes_the_undone_steps_along():
    page = Page(kernel(SMALL))
    page.sch.split("j", [None, 4])
    page.sch.unroll("j_1")
    page.sch.parallel("i")
    page.ask("undo")
    page.ask("undo")
    assert page.edit(1, factors=factors(6)) == {}
    assert page.sch.state.steps == 1
    page.ask("redo")
    page.ask("redo")
    check(page.sch, SMALL, ["unrolled(6)", "parallel(12)"])

    page.ask("jump", node=page.view["history"][1]["id"])
    assert "2 undone steps" in page.edit(1, loop="k")["note"]
    assert sorted(map(len, page.tree())) == [2, 4, 4]


def test_the_notches_of_a_slider_leave_one_branch():
    page = Page(kernel(SMALL))
    page.sch.split("j", [None, 2])
    page.sch.unroll("j_1")
    for n, size in enumerate((3, 4, 2, 6, 3)):
        page.edit(1, is_retry=n > 0, factors=factors(size))
    assert {line[1][1] for line in page.tree()} == {"[None, 2]", "[None, 3]"}
    page.edit(1, factors=factors(4))
    assert len(page.tree()) == 3


def test_an_edit_that_breaks_a_later_step_says_which():
    page = Page(kernel(SMALL))
    page.sch.split("i", [None, 4])
    page.sch.parallel("i_0")
    before = page.sch.state
    assert "replay step 2" in page.edit(1, loop="j")["refusal"]["summary"]
    assert page.sch.state is before


def test_a_module_is_scheduled_kernel_by_kernel():
    page = Page(wb.Module({"wave": kernel(WAVE), "matmul": kernel(SMALL)}))
    page.ask("show", kernel="matmul", is_exact=False)
    page.send("apply", page.form("i", "reorder"))
    page.send("apply", page.form("i", "parallel"))
    assert "parallel(12)" in page.sch.mod["matmul"].script()
    page.sch.work_on("wave")
    page.sch.vectorize("j")
    assert page.view["kernel"] == page.widget.summary["title"] == "wave"

    trial = page.sch.copy()
    trial.unroll("matmul:k")
    page.widget.adopt(trial)
    assert page.sch.mod == trial.mod and page.view["kernel"] == "matmul"


def test_a_step_of_a_module_has_the_time_of_its_own_kernel():
    page = Page(wb.Module({"wave": kernel(WAVE), "matmul": kernel(SMALL)}))
    page.send("apply", page.form("j", "unroll"))
    results = page.widget._presenter.bench.results
    results |= {(page.sch.mod["wave"], ()): Timing(1.0), (page.sch.mod["matmul"], ()): Timing(2.0)}
    page.ask("show", kernel="matmul", is_exact=False)
    row, timings = page.view["history"][-1], page.widget._page.timings
    assert (row["kernel"], timings["own"][str(row["id"])]["seconds"]) == ("wave", 1.0)
    assert page.widget.summary["status"] == "2 steps, 2 s"
    page.ask("undo")
    assert page.view["kernel"] == "wave"


def test_a_given_schedule_is_the_live_one_until_the_explorer_closes():
    sch = wb.Schedule(kernel(SMALL))
    first, second = wb.explore(sch), wb.explore(sch)
    first.close()
    sch.parallel("i")
    assert second.schedule is sch
    assert second.summary["script"].endswith('sch.parallel("i")\n')
    assert first.summary["status"] == "0 steps"


def test_the_tune_button_searches_the_knob_and_opens_a_trial():
    page = Page(kernel(SMALL))
    page.send("apply", page.form("j", "split", factors=factors(2, is_knob=True)))
    page.ask("tune")
    dashboard = page.widget.dashboard
    assert dashboard in page.widget.children
    assert dashboard.run.result().trials > 2
    assert page.widget._static_forms()[2] == [dashboard.picture()]
    opened = dashboard.open_trial(2)
    assert page.sch.mod == opened.mod
    check(page.sch, SMALL)
    page.widget.close()


@pytest.mark.parametrize(
    "program, options, message",
    [("text", {}, "wb.parse"), (None, {"baseline": -1}, "baseline"), (None, {"target": "x"}, "x")],
)
def test_bad_arguments(program, options, message):
    with pytest.raises(wb.Error, match=message):
        wb.explore(program or kernel(SMALL), **options)


@pytest.mark.parametrize(
    "arch, instruction", [("avx2", "vfmadd"), ("avx512", "vfmadd"), ("neon", "fmla")]
)
def test_assembly_begins_with_the_hot_loop(arch, instruction):
    page = Page(wb.default_schedule(kernel(MATMUL), wb.Target("cpu", arch=arch)))
    hot, whole = page.ask("source", node=page.view["node"], form="asm", arch=arch)["sections"]
    assert sum(instruction in str(line) for line in hot["lines"]) >= 4
    assert len(hot["lines"]) < len(whole["lines"])


def test_the_hot_loop_is_an_innermost_one():
    inner = [".L2:", " vfmadd231ps %ymm0, %ymm1, %ymm2", " jne .L2"]
    copying = [".L3:", " movq %rax, %rbx", " movq %rax, %rcx", " jb .L3"]
    nest, straight = [".L1:", *copying, *inner, " jne .L1"], [" jne .L9", ".L9:", " retq"]
    assert nest[hot_loop(nest)] == inner and straight[hot_loop(straight)] == []


def test_gpu_tabs_say_when_they_show_the_default_schedule():
    page = Page(kernel(MATMUL), target="emulator")
    assert "default GPU schedule" in page.ask("source", node=0, form="cuda")["note"]
    page.sch.bind("i", "blockIdx.x")
    page.sch.bind("j", "threadIdx.x")
    source = page.ask("source", node=page.view["node"], form="cuda")
    assert "threadIdx.x" in source["text"] and not source["note"]
    threads = page.ask("threads", node=page.view["node"])
    number, written = next(x for x in enumerate(threads["pictures"]) if x[1]["title"] == "writes C")
    assert (written["verdict"], written["warps"]) == ("4 sectors, coalesced", 2)
    assert "Warp 1 writes C" in page.ask("request", node=page.view["node"], choice=[number, 0, 1])


def test_a_refused_reorder_is_drawn_with_the_dependences_that_it_breaks():
    page = Page(kernel(WAVE))
    assert not any(broken for *_, broken in page.ask("order", node=0)["dependences"])
    picture = page.send("order", page.form("i", "reorder"))
    iterations = picture["iterations"]
    assert picture["isRefused"] and picture["dependences"]
    assert sorted(iterations) == sorted(iterations, key=lambda each: each[2][::-1])
    for first, second, kind, is_broken in picture["dependences"]:
        (i, j), later = iterations[first][2], iterations[second][2]
        assert (later, kind, is_broken) == ([i + 1, j - 1], "flow", True)


def test_a_kernel_that_cannot_be_scaled_down_is_drawn_in_part():
    source = (
        "def f(A: f32[100, 30], B: f32[3000]):\n for i in range(3000):\n  B[i] = A[i // 30, i % 30]"
    )
    picture = Page(kernel(source)).ask("order", node=0)
    assert picture["iterations"][0][4] == [[0, [0, 0], False, True], [1, [0], True, True]]
    assert picture["isScaled"] or not picture["isWhole"]


@pytest.mark.parametrize(
    "source",
    [
        "def f(A: f32[4]):\n pass",
        "def f(A: f32[()], B: f32[()]):\n B[()] = A[()]",
        "def f(A: f32[0, 3]):\n for i, j in grid(0, 3):\n  A[i, j] = 1.0",
        "def f(X: u8[900], H: i32[256]):\n for i in range(900):\n  H[X[i]] += 1",
        "def f(A: f64[99, 99]):\n for i in range(99):\n  for j in range(i):\n   A[i, j] = A[j, i]",
    ],
    ids=["empty", "rank 0", "size 0", "histogram", "triangle"],
)
def test_unusual_kernels_have_a_view_and_a_picture(source):
    page = Page(kernel(source))
    picture = page.ask("order", node=0)
    assert text(page.view["lines"][0]).startswith("def f(") and picture["isWhole"]
    for *_, touches in picture["iterations"]:
        for buffer, position, _is_written, _is_missed in touches:
            axes = picture["buffers"][buffer]["axes"]
            assert all(at in axis for at, axis in zip(position, axes, strict=True))


def test_a_cell_that_is_run_again_shows_the_same_facts():
    first, second = (list(Page(kernel(MATMUL)).view["places"].values()) for _ in range(2))
    assert first == second and any(place.get("extent") == 64 for place in second)


def test_loops_and_blocks_know_their_lines_of_the_source_after_steps():
    page = Page(kernel(MATMUL))
    page.sch.split("j", [None, 8])
    page.sch.cache_read("C", 1, "local")
    source, places = page.view["source"], page.view["places"]
    found = {places[key]["name"]: text(source["lines"][n]) for key, n in source["rows"].items()}
    assert found["C"] == "C[i, j] += A[i, k] * B[k, j]"
    assert found["k"] == "for k in range(64):"
    assert "B_local" not in found and not source["hidesLoops"]


def test_a_numpy_function_stands_beside_its_loops_at_the_sizes_of_its_call():
    def halved(y):
        return y / 2

    @wb.kernel
    def shares(x):
        total = x.sum(axis=0)
        return halved(x) / total

    view = Page(shares.for_arguments(np.ones((30, 20), np.float32))).view
    source, places = view["source"], view["places"]
    found = {places[key]["name"]: text(source["lines"][n]) for key, n in source["rows"].items()}
    assert source["hidesLoops"] and source["rows"].keys() == places.keys()
    assert found["total"] == "total = x.sum(axis=0)"
    assert found["result"] == "return halved(x) / total"
    assert {each["extent"] for each in places.values() if each["type"] == "loop"} == {30, 20}
    assert not any("annotations" in text(line) for line in view["lines"])
