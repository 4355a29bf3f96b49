"""The dashboard as people use it: twice, with failures, in little room, and with no kernel."""

import nbconvert
import nbformat
import pytest

from tests.browser.lab import CHECKOUT
from tests.browser.test_story import MATMUL, SYNTHETIC, click_mark, plot, press
from tests.ui.search.failing import MESSAGES

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api", reason="these tests need playwright").expect

SETUP = f"""
import sys
sys.path.append({str(CHECKOUT)!r})
import workbench as wb
from tests.tuner.helpers import ELSEWHERE, scale, split_first, synthetic_time
from tests.ui.search.failing import SPACE
mine = scale()
"""
# It takes hours, and next to no processor time.
SLOW = """
import time
layers = wb.Module({"first": scale(9000), "second": scale(9001)})
slowly = lambda *given: time.sleep(0.2) or synthetic_time(*given)
run = wb.start_tuning(layers, ELSEWHERE, None, space=split_first, runner=slowly, strategy="random")
"""


def overflowing(root):
    """The controls and cells that stick out of a widget, or cover one another."""
    return root.evaluate(
        """root => {
            const frame = root.getBoundingClientRect();
            const parts = [...root.querySelectorAll('button, input, select, summary, th')]
                .filter(part => part.checkVisibility());
            const boxes = parts.map(part => part.getBoundingClientRect());
            const meets = (a, b) => a !== b && a.left < b.right - 1 && b.left < a.right - 1
                && a.top < b.bottom - 1 && b.top < a.bottom - 1;
            const isBad = box => box.right > frame.right || boxes.some(x => meets(box, x));
            return parts.filter((_, n) => isBad(boxes[n])).map(part => part.outerHTML);
        }"""
    )


def assert_fits(lab, root, widths=(1400, 1100, 1000)):
    lab.page.evaluate("jupyterapp.shell.expandLeft()")
    lab.command("loop-workbench:show-panel")
    try:
        for width in widths:
            lab.page.set_viewport_size({"width": width, "height": 1700})
            # Two frames for the notebook's own layout, which it works out in scripts.
            lab.page.evaluate(
                "new Promise(x => requestAnimationFrame(() => requestAnimationFrame(x)))"
            )
            assert root.bounding_box()["width"] < width - 500
            assert overflowing(root) == [], width
    finally:
        lab.page.set_viewport_size({"width": 1280, "height": 1100})
        lab.page.evaluate("jupyterapp.shell.collapseLeft(), jupyterapp.shell.collapseRight()")


def assert_keys_are_safe(lab, text):
    """After a click on plain text, no letter reaches the notebook, but the key that saves does."""
    before, saved = lab.sources(), lab.path.stat().st_mtime_ns
    text.click()
    lab.page.keyboard.type("rxazdd")
    lab.page.keyboard.press("Control+s")
    lab.page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")
    assert lab.sources() == before and lab.path.stat().st_mtime_ns > saved


def test_real_failures_then_a_second_search_its_page_and_its_export(lab, tmp_path):
    database = str(tmp_path / "tuning.db")
    lab.notebook(SETUP, f"result = wb.tune(mine, space=SPACE, database={database!r})")
    lab.run(0)
    board = lab.run(1).locator(".lwd-root")
    expect(board).to_have_attribute("data-trials", "5")
    crosses = plot(board, "latency").locator(".scatterlayer .trace").nth(-3).locator(".point")
    expect(crosses).to_have_count(3)
    told = []
    for cross in crosses.all():
        before = board.locator(".lwd-message").inner_text()
        click_mark(lab, cross, above=3)
        expect(board.locator(".lwd-message")).not_to_have_text(before, use_inner_text=True)
        expect(board.locator(".lwd-message")).to_contain_text("failed")
        told.append(board.locator(".lwd-message").inner_text())
    assert all(any(f"{cause}: " in text for text in told) for cause in MESSAGES), told
    assert_fits(lab, board)

    output = lab.run(1)
    board = output.locator(".lwd-root")
    expect(board.locator(".lwd-status")).to_contain_text("found earlier")
    expect(plot(board, "latency").locator(".xtick").first).to_have_text("earlier")
    press(board, "Open best")
    output.locator(".lwx-root [data-loop]").first.wait_for()
    best = lab.evaluate("result.schedule.script()")
    assert lab.evaluate(f"wb.build(mine, database={database!r}).kernel.script()") == best
    press(board, "Write best to notebook")
    assert "wb.Schedule(mine)" in lab.sources()[2][1]
    lab.run(2)
    assert lab.evaluate("sch.script()") == best

    exporter = nbconvert.HTMLExporter(sanitize_html=True)
    exported, _ = exporter.from_notebook_node(nbformat.read(lab.save(), 4))
    press(board, "Save as page")
    expect(board.locator(".lwd-message")).to_contain_text("tuning_scale.html")
    with lab.page.expect_download() as download:
        board.get_by_role("link", name="Download").click()
    page = lab.server.folder / "tuning_scale.html"
    assert download.value.path().read_bytes() == page.read_bytes()
    reader = lab.page.context.browser.new_page(offline=True)
    reader.set_content(exported, wait_until="domcontentloaded")
    assert "found earlier" in reader.inner_text("body") and "<" not in reader.inner_text("body")
    assert reader.locator("svg, img").evaluate_all("all => all.some(x => x.clientWidth > 500)")
    reader.goto(page.as_uri())
    expect(reader.locator("section:visible")).to_contain_text("An earlier record of scale")
    reader.close()
    assert not lab.errors


def test_a_cell_that_is_run_again_resume_a_reload_and_a_restart(lab):
    lab.notebook(SETUP, SLOW)
    lab.run(0)
    lab.run(1)
    output = lab.run(1)
    board = output.locator(".lwd-root").first
    expect(board.locator(".lwd-others")).to_contain_text("Also running: Tuning first, second")
    expect(board.get_by_text("An earlier run of this cell")).to_be_hidden()
    expect(plot(board, "latency")).to_be_visible()
    assert_fits(lab, board, [1000])
    press(board, "Show it")
    expect(output.locator(".lwd-root")).to_have_count(2)
    press(board, "Stop it")
    expect(output.locator(".lwd-status").last).to_contain_text("Stopped")
    assert lab.evaluate("wb.running_searches() == [run]")
    press(board, "Stop")
    expect(board).to_have_attribute("data-phase", "ended")
    lab.save()

    lab.reload()
    board = lab.cell(1).locator(".lwd-root").first
    board.get_by_label("Trials", exact=True).fill("3")
    total = lab.evaluate("run.result().trials") + 3
    board.get_by_role("button", name="Resume").dblclick()
    expect(board.locator(".lwd-status")).to_contain_text(f"Finished: {total} of {total} trials")
    assert lab.evaluate("run.result().trials") == total
    assert board.locator(".lwd-problem").count() == 0
    assert f"Finished: {total} of" in lab.save().read_text()

    board.get_by_label("Trials", exact=True).fill("")
    press(board, "Resume")
    expect(board).to_have_attribute("data-phase", "running")
    lab.restart()
    expect(board.locator(".lwb-ended")).to_contain_text("Run the cell again")
    expect(board.locator(".lwd-status")).to_be_hidden()


def test_an_edited_trial_is_what_is_inserted_and_the_keys_are_safe(lab):
    made = "run = SyntheticRun(['a', 'b'])\nrun.advance(28)\n(view := Dashboard(run))"
    lab.notebook(f"{SYNTHETIC}\n{made}", "'last'")
    output = lab.run(0)
    board = output.locator(".lwd-root")
    expect(board).to_have_attribute("data-trials", "28")
    board.get_by_label("Task to plot").select_option(label="b")
    expect(plot(board, "failures").locator(".ytick")).to_have_text(["timeout", "wrong_result"])
    click_mark(lab, plot(board, "failures").locator(".bars .point").first)
    expect(board.locator(".lwd-message")).to_contain_text("timeout went wrong in b")
    assert_keys_are_safe(lab, board.locator(".lwd-title"))

    press(board, "Open best")
    explorer = output.locator(".lwx-root")
    explorer.locator("[data-loop=i_1]").click()
    explorer.locator("[data-step=unroll]").click()
    press(explorer, "Apply")
    expect(explorer.locator(".lwx-history")).to_contain_text("unroll")
    lab.page.context.grant_permissions(["clipboard-read"])
    lab.command("loop-workbench:copy-schedule")
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    lab.command("loop-workbench:insert-schedule")
    assert lab.sources()[1][1] == copied.strip() and "unroll" in copied
    lab.run(1)
    assert lab.evaluate("sch.mod == view.explorer.schedule.mod")

    # With another tab in front, the commands are off, and the panel brings the notebook back.
    lab.command("loop-workbench:show-panel")
    lab.command("launcher:create")
    assert not lab.page.evaluate("jupyterapp.commands.isEnabled('loop-workbench:insert-schedule')")
    press(lab.page.locator("#loop-workbench-panel .jp-mod-search"), "Insert as cell")
    expect(lab.cell(1)).to_be_visible()
    assert len(lab.sources()) == 4
    lab.page.locator(".lm-TabBar-tab", has_text="Launcher").last.click(button="middle")
    assert not lab.errors


def test_a_search_comes_back_when_its_cell_is_run_again_and_shows_none(lab):
    lab.notebook(MATMUL, "(view := wb.explore(matmul))")
    lab.run(0)
    output = lab.run(1)
    press(output, "Tune")
    output.locator(".lwd-root").wait_for()
    assert not lab.evaluate(
        "(x := view.dashboard).stop() or x.run.wait() and x.start(max_trials=None).done"
    )
    output = lab.run(1)
    expect(output.get_by_text("An earlier run of this cell")).to_be_visible()
    press(output, "Open best")
    expect(output.locator(".lwd-message")).to_contain_text("Press Tune in the new one")
    press(output, "Stop")
    expect(output.locator(".lwd-status")).to_contain_text("Stopped")
    assert lab.evaluate("wb.running_searches()") == []
    assert lab.run(1).locator(".lwd-root").count() == 0


@pytest.mark.parametrize("subshells", ["perCommTarget", "disabled"])
def test_stop_ends_a_blocking_search_and_the_cell_goes_on(lab, subshells):
    lab.notebook(MATMUL + "result = wb.tune(matmul, max_trials=None)\nprint('went on')")
    lab.page.evaluate(
        """value => {
            jupyterapp.shell.currentWidget.sessionContext.session.kernel.commsOverSubshells = value;
        }""",
        subshells,
    )
    output = lab.run(0, wait=False)
    expect(output.locator(".lwd-status")).to_contain_text("best")
    press(output, "Stop")
    expect(output).to_contain_text("went on")
    assert lab.evaluate("result.reason") == "stopped"
    expect(output.locator(".lwd-status")).to_contain_text(
        f"Stopped: {lab.evaluate('result.trials')} "
    )
