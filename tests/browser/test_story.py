"""The dashboard and the extension in a real JupyterLab, and the whole story with the explorer."""

import nbformat
import pytest

from tests.browser.lab import CHECKOUT

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api", reason="these tests need playwright").expect

MATMUL = """
import workbench as wb
from workbench import f32, grid

@wb.kernel
def matmul(A: f32[48, 120], B: f32[120, 48], C: f32[48, 48]):
    for i, j in grid(48, 48):
        C[i, j] = 0.0
        for k in range(120):
            C[i, j] += A[i, k] * B[k, j]
"""
# Some of these sizes do not divide k, so the search meets real trace failures.
KNOBS = """
for loop in "ij":
    sch.split(loop, [None, sch.sample_categorical(list(range(1, 48)), decision=7)])
size = sch.sample_categorical(list(range(1, 13)), decision=3)
sch.split("k", [None, size], disable_predication=True);
"""
SYNTHETIC = f"""
import sys
sys.path.append({str(CHECKOUT)!r})
from tests.ui.search.synthetic import SyntheticRun
from workbench.ui.dashboard import Dashboard
"""
HOSTILE = "<img src=x> $a$ <b>&amp;"


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def plot(board, name):
    return board.locator(f".lwd-{name} .js-plotly-plot")


def drawn(board):
    """What plotly has now: the dots, the trials in the tasks' bars, and the failures counted."""
    return board.evaluate(
        """root => {
            const data = name => root.querySelector(`.lwd-${name} .lwd-plot`).data ?? [];
            const sum = values => values.reduce((a, b) => a + b, 0);
            return [
                new Set(data('latency').flatMap(trace => trace.customdata ?? [])).size,
                sum(data('tasks')[1]?.x ?? []),
                sum(data('failures')[0]?.x ?? []),
            ];
        }"""
    )


def grown(lab, board, before):
    """Wait until all three plots hold more than `before`."""
    for _ in range(1200):
        now = drawn(board)
        if all(new > old for new, old in zip(now, before, strict=True)):
            return now
        lab.page.wait_for_timeout(100)
    pytest.fail(f"The plots went from {before} to only {now}.")


def click_mark(lab, mark, above=0):
    """Plotly listens on a sheet over its marks, and has to see the mouse arrive first."""
    lab.page.wait_for_timeout(350)  # Two clicks within 300 ms are a double click, which zooms.
    lab.page.mouse.move(0, 0)  # The label of the last mark would pass for this one's.
    expect(lab.page.locator(".lwd-root .hovertext")).to_have_count(0)
    centre = """mark => {
        mark.closest('.lwd-panel').scrollIntoView({block: 'center'});
        const box = mark.getBoundingClientRect();
        return [box.x + box.width / 2, box.y + box.height / 2];
    }"""
    for attempt in range(100):  # A redraw may move the mark, or take its label away.
        x, y = mark.evaluate(centre)
        lab.page.mouse.move(x + attempt % 2, y - above)
        lab.page.wait_for_timeout(100)
        if lab.page.locator(".lwd-root .hovertext").count() and mark.evaluate(centre) == [x, y]:
            break
    lab.page.mouse.down()
    lab.page.mouse.up()


def test_from_a_click_on_a_loop_to_the_best_trial_in_a_new_cell(lab):
    lab.notebook(MATMUL + "sch = wb.Schedule(matmul)\n(view := wb.explore(sch))", KNOBS)
    output = lab.run(0)
    explorer = output.locator(".lwx-root")

    explorer.locator("[data-loop=i]").click()
    explorer.locator("[data-step=split]").click()
    press(explorer, "Apply")
    expect(explorer.locator(".lwx-history")).to_contain_text("split i")
    expect(explorer.locator("[data-loop=i_1]")).to_be_visible()
    press(explorer, "Undo")
    expect(explorer.locator("[data-loop=i_1]")).to_have_count(0)

    explorer.locator("[data-loop=k]").click()
    explorer.locator("[data-step=parallel]").click()
    expect(explorer.locator(".lwx-refusal")).to_contain_text("both update C[0, 0]")
    assert lab.evaluate("sch.state.steps") == 0

    lab.run(1)
    expect(explorer.locator("[data-loop=k_1]")).to_be_visible()
    press(explorer, "Tune")
    board = output.locator(".lwd-root")
    grown(lab, board, [0, 0, 0])
    # On a slow browser that search may be over before a click lands. This one will not be.
    lab.evaluate("view.dashboard.stop()")
    board.get_by_label("Trials", exact=True).fill("100000")
    before = drawn(board)
    press(board, "Resume")
    expect(board).to_have_attribute("data-phase", "running")
    grown(lab, board, before)
    press(board, "Stop")
    expect(board.locator(".lwd-status")).to_contain_text("Stopped")

    click_mark(lab, plot(board, "failures").locator(".bars .point").first)
    expect(board.locator(".lwd-message")).to_contain_text("replay, in matmul: Cannot split k")

    lab.evaluate("sch.restore(list(sch.state.lineage())[-1])")
    press(board, "Open best")
    expect(board.locator(".lwd-message")).to_contain_text("best schedule of matmul is open")
    assert lab.evaluate("sch.state.steps") > 0
    best = lab.evaluate("sch.script()")

    lab.page.locator(".lm-TabBar-tab[title='Loop Workbench']").click()
    panel = lab.page.locator("#loop-workbench-panel")
    expect(panel.locator(".jp-mod-explorer")).to_contain_text("matmul")
    expect(panel.locator(".jp-mod-search")).to_contain_text("Stopped")
    # The explorer's cell goes after every cell that has changed its schedule.
    for kind, index in (("search", 1), ("explorer", 3)):
        press(panel.locator(f".jp-mod-{kind}"), "Insert as cell")
        lab.evaluate("globals().pop('sch') and None")
        lab.run(index)
        assert lab.evaluate("sch.script()") == best
    assert lab.save().stat().st_size < 1_000_000


def test_five_thousand_trials_of_fifty_tasks(lab):
    names = [HOSTILE, *(f"task_{number}" for number in range(49))]
    lab.notebook(
        f"{SYNTHETIC}\nrun, opened = SyntheticRun({names!r}, 5000), []\n"
        "dashboard = Dashboard(run, on_open=opened.append)\ndashboard"
    )
    board = lab.run(0).locator(".lwd-root")
    expect(board).to_have_attribute("data-trials", "0")
    height = board.bounding_box()["height"]
    for count in (2500, 5000):
        lab.evaluate("run.advance(2500)")
        expect(board).to_have_attribute("data-trials", str(count))
    dots, used, failures = drawn(board)
    assert 200 < dots <= 851 and used == 5000
    assert failures == lab.evaluate("sum(not trial.seconds for trial in run.trials)")
    assert board.locator("*").count() < 3000
    assert board.bounding_box()["height"] == height

    # The stars are the tasks' winners, and thinning has kept them.
    stars = plot(board, "latency").evaluate("plot => plot.data.at(-1).customdata")
    bests = "{x.task: x.number for x in run.trials if x.is_best}"
    assert sorted(stars) == sorted(lab.evaluate(bests).values())

    click_mark(lab, plot(board, "failures").locator(".bars .point").first)
    expect(board.locator(".lwd-message")).to_contain_text(f"build went wrong in {HOSTILE}")

    # Zoomed in, every trial is drawn again.
    area = plot(board, "latency").locator(".nsewdrag").bounding_box()
    lab.page.mouse.move(area["x"] + 200, area["y"] + 40)
    lab.page.mouse.down()
    lab.page.mouse.move(area["x"] + 240, area["y"] + 40, steps=3)
    lab.page.mouse.up()
    expect(board.locator(".lwd-latency .lwd-heading")).not_to_contain_text("drawn")

    board.get_by_label("Task to plot").select_option(index=1)
    expect(board.locator(".lwd-latency .lwd-heading")).not_to_contain_text("baseline")
    assert drawn(board)[0] == 100
    click_mark(lab, plot(board, "latency").locator(".scatterlayer .trace").last.locator(".point"))
    expect(board.locator(".lwd-message")).to_contain_text("It is open")
    assert lab.evaluate("opened[0].get('i_1').extent") == lab.evaluate(bests)[HOSTILE]
    expect(plot(board, "tasks").locator(".ytick").first).to_have_text(HOSTILE)
    assert board.locator("img").count() == 0

    press(board, "Stop")
    expect(board).to_have_attribute("data-phase", "ended")
    board.get_by_label("Trials", exact=True).fill("-3")
    press(board, "Resume")
    expect(board.locator(".lwd-message")).to_contain_text("Trials: ")
    board.get_by_label("Trials", exact=True).fill("77")
    board.locator("summary").click()
    press(board, "None")
    board.get_by_label(HOSTILE, exact=True).check()
    press(board, "Resume")
    expect(board).to_have_attribute("data-phase", "running")
    assert lab.evaluate("[run.arguments[x] for x in ('max_trials', 'tuning_list')]") == [
        77,
        [HOSTILE],
    ]
    assert not lab.errors


def test_a_blocking_search_is_live_and_leaves_its_picture(lab):
    lab.notebook(MATMUL + "result = wb.tune(matmul, max_trials=None, max_seconds=300)")
    # As in a front end whose widgets cannot be heard while a cell runs, on a page just loaded.
    lab.page.evaluate(
        """() => {
            delete globalThis.loopWorkbenchPlotly;
            const {kernel} = jupyterapp.shell.currentWidget.sessionContext.session;
            kernel.commsOverSubshells = 'disabled';
        }"""
    )
    output = lab.run(0, wait=False)
    grown(lab, output.locator(".lwd-root"), [2, 2, -1])
    expect(output.locator(".lwb-saved")).to_be_hidden()
    lab.command("notebook:interrupt-kernel")
    expect(output.locator(".lwd-status")).to_contain_text("Stopped")
    trials = lab.evaluate("result.trials")

    lab.reopen_without_kernel()
    picture = lab.cell(0).locator(".jp-OutputArea img")
    expect(picture).to_be_visible()
    expect(lab.cell(0).locator(".lwb-saved")).to_contain_text(f"Stopped: {trials} ")
    expect(picture).to_have_js_property("naturalWidth", 900)
    assert "model not found" not in lab.cell(0).inner_text()
    assert lab.path.stat().st_size < 200_000


def test_renderer_commands_and_a_panel_that_follows_the_notebook(lab):
    lab.notebook(
        f"{MATMUL}wb.Module({{{HOSTILE!r}: matmul}})",
        f"{SYNTHETIC}\nrun = SyntheticRun([{HOSTILE!r}])\nrun.advance(1)\nDashboard(run)",
    )
    rendered = lab.run(0).locator(".jp-LoopWorkbench-ir")
    expect(rendered).to_contain_text("C[i, j] += A[i, k] * B[k, j]")
    expect(rendered).to_contain_text(HOSTILE)
    lab.run(1)
    lab.command("loop-workbench:show-panel")
    panel = lab.page.locator("#loop-workbench-panel")
    expect(panel.locator(".jp-LoopWorkbench-title")).to_have_text(f"Tuning {HOSTILE}")
    assert rendered.locator("img").count() == panel.locator("img").count() == 0

    lab.command("apputils:activate-command-palette")
    lab.page.keyboard.type("Insert This Schedule")
    lab.page.locator(".lm-CommandPalette-item", has_text="Insert This Schedule as a Cell").click()
    expect(lab.cell(2)).to_contain_text("sch.split")
    assert 'sch.split("i", [None, 1])' in nbformat.read(lab.save(), 4).cells[2].source

    lab.notebook("")
    expect(panel).to_contain_text("appear here")
    expect(panel).to_contain_text(lab.path.name)


def test_the_launcher_card_copies_the_lessons_and_opens_the_tour(lab):
    (lab.server.folder / "empty").mkdir()
    lab.command("filebrowser:go-to-path", path="empty")
    lab.command("launcher:create", cwd="empty")
    lab.page.locator(".jp-LauncherCard:visible", has_text="Scheduling Lessons").click()
    expect(lab.cell(0)).to_contain_text("A tour")
    assert (lab.server.folder / "empty" / "workbench-lessons" / "05-fusion.ipynb").exists()
    lab.command("filebrowser:go-to-path", path="/")
