"""The coach in an explorer, with the real thread. Ideas are judged by the emulator, not timed."""

import time

import pytest

import workbench as wb
from tests.support import kernel
from tests.ui.explorer.kernels import MATMUL
from tests.ui.explorer.page import Page
from tests.ui.test_gpu_pictures import transposition


@pytest.fixture
def watched():
    pages = []

    def opened(program, **options):
        pages.append(Page(program, **options))
        pages[-1].ask("watch", change=1)
        return pages[-1]

    yield opened
    for page in pages:
        page.widget.close()


def finding(page, topic, is_ready=lambda found: found["isDone"]):
    deadline = time.monotonic() + 120
    while not is_ready(found := page.widget._page.timings["coach"][str(page.view["node"])][topic]):
        assert time.monotonic() < deadline, found
        time.sleep(0.02)
    assert not found.get("error")
    return found


def test_an_idea_is_previewed_applied_kept_and_explained(watched):
    page = watched(transposition(is_staged=True), target="emulator")
    before = page.sch.state.steps
    page.ask("suggest", is_wanted=True)
    idea = finding(page, "ideas")["items"][0]
    form = {"name": idea["title"], "idea": idea["key"]}
    assert any(line["change"] == "added" for line in page.send("preview", form)["diff"])
    assert page.sch.state.steps == before
    page.send("apply", form)
    assert wb.build(page.sch, "emulator").counts()["bank_conflicts"] == 0

    again = watched(transposition(is_staged=True), target="emulator")
    again.ask("restore", name=again.view["offers"][0]["name"])
    assert again.sch.script() == page.sch.script()

    page.ask("explain", is_wanted=True)
    parts = finding(page, "explanation")["items"]
    assert [x["title"] for x in parts] == [x.title for x in wb.explain(page.sch, "emulator")]
    assert parts[-1]["title"] in page.widget._static_forms()[0]


def test_hints_give_no_steps_away(watched):
    page = watched(transposition(is_staged=True), target="emulator", coach="hints")
    page.ask("suggest", is_wanted=True)
    ideas = finding(page, "ideas")["items"]
    assert ideas and all(list(idea) == ["hint"] for idea in ideas)
    assert len({idea["hint"] for idea in ideas}) == len(ideas)


def test_a_coach_that_is_off_does_nothing():
    page = Page(kernel(MATMUL), coach=False)
    page.ask("suggest", is_wanted=True)
    assert not list(page.widget._presenter.bench.jobs())
    assert page.send("remedy", page.form("k", "parallel")) is None
    assert not page.ask("order", node=0)["cache"]
    with pytest.raises(wb.Error, match='"hints" or False'):
        Page(kernel(MATMUL), coach="on")


def test_a_refused_step_gets_the_idea_that_lets_it_through():
    page = Page(kernel("def f(A: f32[4096], S: f32[1]):\n for k in range(4096):\n  S[0] += A[k]"))
    form = page.form("k", "parallel")
    assert "refusal" in page.send("preview", form)
    idea = page.send("remedy", form)
    page.send("apply", {"name": idea["title"], "idea": idea["key"]})
    assert "in parallel(" in page.sch.script()


def test_each_step_is_profiled_by_its_own_loops_and_blocks(watched):
    page = watched(kernel(MATMUL))
    page.sch.split("j", [None, 8])
    profile = finding(page, "profile", bool)
    names = {page.view["places"][key]["name"]: x for key, x in profile["shares"].items()}
    assert 1.001 >= names["j_0"] >= names["k"] >= names["C"] > 0
    assert {row[0] for row in profile["misses"]["rows"]} == {"A", "B", "C"}


def test_instructions_know_their_blocks_also_when_the_cell_is_run_again():
    for _ in range(2):
        page = Page(kernel(MATMUL))
        hot, _ = page.ask("source", node=0, form="asm")["sections"]
        places = {str(place) for place, *_ in hot["notes"] if place is not None}
        assert "C" in {page.view["places"][place]["name"] for place in places}


def test_walking_along_rows_misses_less_than_walking_down_columns():
    def misses():
        picture = page.ask("order", node=page.view["node"])
        return sum(is_miss for *_, touches in picture["iterations"] for *_, is_miss in touches)

    page = Page(kernel("def f(A: f32[512, 512]):\n for i, j in grid(512, 512):\n  A[j, i] = 1.0"))
    by_columns = misses()
    page.sch.reorder("j", "i")
    assert 0 < misses() < by_columns
