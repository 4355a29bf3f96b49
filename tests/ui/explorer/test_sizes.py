"""Kernels with open sizes, scalars and loops that data end, in the explorer and the dashboard."""

import json
import re
import shutil
from pathlib import Path

import pytest

import workbench as wb
from tests.sizes.kernels import KERNELS, check
from tests.ui.explorer.page import Page, factors, text
from tests.ui.explorer.test_timing import timings_once, watched
from tests.ui.search.test_dashboard import page_of
from workbench.ui.dashboard import Dashboard
from workbench.ui.display import mime_bundle

MATMUL, SIZES = KERNELS["matmul"], {"M": 24, "K": 8, "N": 40}
SAMPLE = Path(__file__).parents[2] / "samples" / "history_with_sizes_v1.jsonl"
#: No honest count in these tests has ten digits.
HUGE = re.compile(r"(?<![\w.])\d{10,}(?![\w.])|\d(,\d{3}){3}")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "histories"


def place(page, name):
    return next(x for x in page.view["places"].values() if x["uniqueName"] == name)


def pasted(script):
    exec(script, names := {})
    return names["sch"]


@pytest.mark.parametrize("name", KERNELS)
def test_no_length_that_stands_for_an_open_one_is_shown(name):
    page = Page(KERNELS[name], sizes=dict.fromkeys(KERNELS[name].sizes, 100))
    for _ in range(2):
        node, loops = page.view["node"], [x for x in page.view["places"].values() if "extent" in x]
        shown = [page.view, page.widget._page.timings, page.ask("order", node=node)]
        for loop in (loops[0], loops[-1]):
            shown += [option["form"] for option in page.options(loop["uniqueName"]).values()]
        shown += [mime_bundle(page.sch.original)]
        assert not (found := HUGE.search(data := json.dumps(shown))), data[: found.end()][-200:]
        assert shown[2]["iterations"] or name == "window"
        assert pasted(page.view["script"]).mod == page.sch.mod
        page.send("apply", page.form(loops[0]["uniqueName"], "split", factors=factors(4)))
    page.widget.close()


def test_facts_forms_and_pictures_follow_the_sizes_and_the_schedule_stays_open():
    page = Page(MATMUL, sizes=SIZES)
    assert place(page, "j")["extent"] == page.form("j", "split")["fields"][1]["extent"] == 40
    assert {x["name"]: x["stride"] for x in place(page, "k")["buffers"]}["B"] == 40
    page.send("apply", page.form("j", "split", factors=factors(16)))
    assert place(page, "j_0")["extent"] == 3
    for name, value in (("N", 5), ("M", 3)):
        page.ask("resize", kernel="matmul", name=name, value=value)
    assert (place(page, "j_0")["extent"], page.widget.sizes) == (1, {"M": 3, "K": 8, "N": 5})
    picture = page.ask("order", node=page.view["node"])
    assert [x["shape"] for x in picture["buffers"]] == [[3, 8], [8, 5], [3, 5]]
    assert any("range((N + 15) // 16)" in text(line) for line in page.view["lines"])
    check("matmul", wb.build(page.sch), {"M": 7, "K": 3, "N": 33})

    page.ask("resize", kernel="matmul", name="M", value=0)
    assert place(page, "i")["extent"] == 0 and page.options("k")["split"]["isLegal"]
    assert not page.ask("order", node=page.view["node"])["iterations"]


def test_a_loop_that_data_end_has_no_length_and_the_kernel_no_rate():
    page = Page(KERNELS["csr"], sizes={"M": 50, "K": 300, "N": 50})
    assert (place(page, "k")["extent"], place(page, "k")["bytes"]) == (None, None)
    assert place(page, "i")["extent"] == 50 and page.widget._page.timings["operations"] is None


def test_threads_are_drawn_at_the_sizes():
    page = Page(MATMUL, sizes=SIZES, target="emulator")
    (written,) = (x for x in page.ask("threads", node=0)["pictures"] if x["title"] == "writes C")
    assert "of 40 elements" in written["svg"]


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("matmul", {"Q": 4}, "no open size called Q"),
        ("matmul", {"M": -1}, "must be a whole number"),
        ("matmul", {"M": [1, 2]}, "must be a whole number"),
        ("matmul", 4, "is a dictionary"),
        ("matmul", {"M": 10**6, "N": 10**6}, "more than this machine has"),
        ("fractal", {"limit": 0.5}, "limit must be a whole number"),
        ("window", {"first": 0, "last": 99}, "window needs"),
    ],
)
def test_bad_sizes_are_named(name, sizes, message):
    with pytest.raises(wb.ArgumentError, match=message):
        wb.explore(KERNELS[name], sizes=sizes)


def test_a_bad_size_in_a_field_changes_nothing_and_an_empty_one_is_the_usual():
    page = Page(MATMUL, sizes=SIZES)
    assert "whole number" in page.reply("resize", kernel="matmul", name="M", value=2.5)["error"]
    assert page.widget.sizes == SIZES
    page.ask("resize", kernel="matmul", name="M", value=None)
    assert page.widget.sizes == SIZES | {"M": wb.explore(MATMUL).sizes["M"]}


def test_chosen_sizes_are_kept_and_offered_back():
    Page(MATMUL, sizes=SIZES).ask("resize", kernel="matmul", name="N", value=77)
    assert not Page(MATMUL, sizes=SIZES | {"N": 77}).view["offers"]
    for _ in range(2):
        page = Page(MATMUL, sizes=SIZES)
        (offer,) = page.view["offers"]
        assert page.widget.sizes == SIZES and offer["sizes"] == "M=24, K=8, N=77"
        page.ask("restore", name=offer["name"])
        assert place(page, "j")["extent"] == 77 and not page.view["offers"]


def test_the_stored_sample_opens(folder):
    Page(MATMUL).sch.reorder("k", "j")
    shutil.copy(SAMPLE, next(folder.glob("*/*")))
    page = Page(MATMUL)
    assert page.ask("restore", name=page.view["offers"][0]["name"]) == {}
    assert (page.rows(), page.widget.sizes) == (["split j [None, 16]"], SIZES | {"N": 77})


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("matmul", SIZES),
        ("scale", {"M": 9, "N": 33, "rows": 4, "factor": 3}),
        ("csr", {"M": 20, "K": 90, "N": 30}),
        ("fractal", {"M": 9, "N": 33, "limit": 50}),
    ],
)
def test_steps_are_checked_and_timed_at_the_sizes(name, sizes):
    widget = watched(wb.default_schedule(KERNELS[name]), sizes=sizes)
    last = str(widget._page.view["node"])

    def is_ready(found):
        own = found["steps"].get(last, {})
        assert "error" not in own
        return own.get("isRight") is not None and (found["baselines"] or name != "matmul")

    timings = timings_once(widget, is_ready)
    assert timings["steps"][last]["isRight"] and f" at M={sizes['M']}, " in widget.summary["status"]


def test_baselines_get_the_sizes_and_a_quoted_time_holds_for_the_first_alone():
    calls = set()
    baseline = {"quoted": 0.25, "own": lambda a, factor, rows: calls.add((a.shape, factor, rows))}
    sizes = {"M": 9, "N": 33, "rows": 4, "factor": 3}
    page = Page(KERNELS["scale"], sizes=sizes, baseline=baseline)
    page.ask("watch", change=1)
    timings_once(page.widget, lambda x: len(x["baselines"]) == 2, closes=False)
    page.ask("resize", kernel="scale", name="M", value=5)
    timings = timings_once(page.widget, lambda x: x["baselines"])
    assert [each["name"] for each in timings["baselines"]] == ["own"]
    assert calls == {((9, 33), 3.0, 4), ((5, 33), 3.0, 4)}


def test_speed_against_size(monkeypatch):
    monkeypatch.setattr("workbench.ui.explorer.sizes._SWEEP_BYTES", 30_000)
    page = Page(KERNELS["transpose"], sizes={"M": 20, "N": 10})
    page.ask("watch", change=1)
    page.ask("sweep", is_wanted=True)
    sweep = timings_once(page.widget, lambda x: x["sweep"]["isDone"], closes=False)["sweep"]
    curve = {x["length"]: x for x in sweep["steps"]["0"]}
    assert sweep["at"] == 20 and list(curve) == [8, 10, 13, 16, 20, 26, 32, 40, 52, 64, 80]
    assert (curve[64]["sizes"], curve[64]["bytes"]) == ("M=64, N=32", 64 * 32 * 8)
    assert all(each["seconds"] > 0 for each in curve.values())
    page.ask("sweep", is_wanted=True, axis="N")
    page.ask("go_to_length", length=128)
    assert page.widget.sizes == {"M": 20, "N": 128}
    page.widget.close()


def test_each_kernel_of_a_module_has_its_own_sizes_and_tune_gets_them():
    module = wb.Module({"matmul": MATMUL, "prefix": KERNELS["prefix"]})
    page = Page(module, sizes=SIZES)
    page.ask("show", kernel="prefix", is_exact=False)
    assert page.widget.sizes == {"N": 40}
    page.ask("resize", kernel="prefix", name="N", value=48)
    page.ask("tune")
    dashboard = page.widget.dashboard
    dashboard.stop()
    dashboard.run.wait()
    result = dashboard.start(max_trials=2).result()
    assert [x.sizes for x in result.tasks] == [SIZES | {"N": 48}, {"N": 48}]
    page_of(dashboard)(kind="best", task="matmul")
    assert page.sch.mod == result.schedule.mod and page.sch.mod["matmul"].sizes
    page.widget.close()


def test_a_search_at_several_sizes_opens_saves_and_pastes(tmp_path):
    dashboard = Dashboard(program=MATMUL, sizes=SIZES | {"M": [1, 16]}, max_trials=6)
    result, send = dashboard.start().result(), page_of(dashboard)
    for task in result.tasks:
        assert "is open" in send(kind="best", task=task.name)
        assert dashboard.explorer.sizes == task.sizes
        assert pasted(dashboard.explorer.summary["script"]).mod == task.schedule.mod
    assert pasted(dashboard.summary["script"]).mod == result.schedule.mod
    assert "matmul[M=16]" in dashboard.summary["script"]
    for number in range(1, 7):
        assert "is open" in send(kind="open", trial=number)
    saved = dashboard.save_html(tmp_path / "search.html").read_text()
    assert "matmul[M=1]" in saved and "1099511627776" not in saved + str(mime_bundle(result))
    dashboard.close()
