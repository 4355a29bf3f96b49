"""How long the explorer takes to answer a click, in Chromium on a real JupyterLab.

    python benchmarks/explorer.py [--rounds 8] [--size 256] [--open] [--suggest]

Each round splits a loop of a matmul by a new factor, reorders and vectorizes, and undoes all
three, so no timing is one that the explorer has seen. Times are taken in the page, from the
click to the end of the first frame that shows its result. Saving is on, as it always is: each
step goes to the history on disk and to the notebook's static copy, and the run fails if it has not.

`--open` leaves the matmul's sizes open. `--suggest` has the coach try ideas during each step. With
`--screenshot FILE` it measures nothing, and takes the README's picture, or with `--open` that of
the Sizes tab, or with `--suggest` that of the coach.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.browser.lab import find_chromium, open_tab, serving

CELL = """
import workbench as wb
from workbench import f32, grid

M, K, N = {lengths}

@wb.kernel
def matmul(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
    for i, j in grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]

explorer = wb.explore(matmul, sizes={sizes})
explorer
"""
STEPS = """
sch = explorer.schedule
sch.split("j", [None, 16])
sch.reorder("k", "j_1")
sch.vectorize("j_1")
sch.split("i", [None, 4])
sch.reorder("j_0", "k", "i_1")
sch.unroll("i_1")
"""
CLICK = """async (element, selectors) => {
    const root = element.closest(".lwx-root");
    const start = performance.now();
    const shown = (selector) => new Promise((resolve) => {
        const observer = new MutationObserver(() => {
            if (!root.querySelector(selector)) return;
            observer.disconnect();
            requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
        });
        observer.observe(root, {childList: true, subtree: true});
    });
    const waits = selectors.map(shown);
    element.click();
    return Promise.all(waits);
}"""
GOALS = {"Apply to new IR": 100, "Undo to new IR": 100, "Apply to new timing": 500}


def cell_for(size, is_open):
    if is_open:
        return CELL.format(lengths='wb.sizes("M K N")', sizes=dict.fromkeys("MKN", size))
    return CELL.format(lengths=(size,) * 3, sizes=None)


def measure(lab, cell, rounds, suggests):
    lab.notebook(cell)
    root = lab.run(0).locator(".lwx-root")
    root.get_by_text("numpy").first.wait_for()
    times = defaultdict(list)

    def click(locator, awaited):
        for name, taken in zip(
            awaited, locator.evaluate(CLICK, list(awaited.values())), strict=True
        ):
            times[name].append(taken)

    def other_node():
        return f':not([data-node="{root.locator(".lwx-lines").get_attribute("data-node")}"])'

    for factor in range(8, 8 * (rounds + 1), 8):
        for loop, step in (("j", "split"), ("k", "reorder"), ("j_1", "vectorize")):
            if suggests:
                root.get_by_role("button", name="Suggest").click()
                lab.page.wait_for_timeout(200)
            line = root.locator(f"[data-loop={loop}]")
            click(line, {"Loop to its list of steps": "[data-step]"})
            click(root.locator(f"[data-step={step}]"), {"Step to its preview": ".lwx-previewing"})
            if step == "split":
                root.get_by_label("Factor 1", exact=True).fill(str(factor))
                root.get_by_text(f"j_1 in range({factor})").wait_for()
            other = other_node()
            awaited = {
                "Apply to new IR": f".lwx-lines{other}",
                "Apply to new timing": f".lwx-timing{other}",
            }
            click(root.locator(".lwx-apply"), awaited)
        root.locator(".lwx-code").press("Escape")
        (history,) = (lab.server.home / "cache" / "histories").glob("*/*")
        assert f"[null, {factor}]" in history.read_text()
        assert f"[None, {factor}]" in lab.save().read_text()
        for _ in range(3):
            undo = root.get_by_role("button", name="Undo")
            click(undo, {"Undo to new IR": f".lwx-lines{other_node()}"})
    return times


def take_screenshot(lab, cell, path, is_open):
    lab.notebook(cell, STEPS)
    root = lab.run(0).locator(".lwx-root")
    lab.run(1)
    root.locator(".lwx-time", has_text="s").nth(STEPS.count("sch.")).wait_for()
    for _ in range(5):  # The browser's own drawing may have disturbed the first timing.
        if root.get_by_text("busy machine").count():
            root.locator(".lwx-timing").click()
            lab.page.wait_for_timeout(1500)
    root.locator("[data-loop=k]").click()
    root.locator("[data-step]").first.wait_for()
    if is_open:
        root.get_by_role("tab", name="Sizes").click()
        root.get_by_text("one build, at every size").wait_for()
    lab.page.mouse.move(0, 0)
    root.screenshot(path=path)


def take_coach_screenshot(lab, cell, path):
    lab.notebook(cell)
    root = lab.run(0).locator(".lwx-root")
    root.locator(".lwx-diagnosis").wait_for()
    root.get_by_role("button", name="Suggest").click()
    root.get_by_role("button", name="Try again").wait_for()
    lab.page.mouse.move(0, 0)
    root.screenshot(path=path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--screenshot", type=Path)
    parser.add_argument("--open", action="store_true")
    parser.add_argument("--suggest", action="store_true")
    options = parser.parse_args()
    cell = cell_for(options.size, options.open)
    chromium = find_chromium()
    if chromium is None:
        parser.error("there is no `chromium` on PATH")
    if options.screenshot:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The schedule in the picture has one thread.
    with tempfile.TemporaryDirectory() as home, serving(Path(home)) as server:
        with open_tab(chromium, server) as lab:
            if options.screenshot and options.suggest:
                take_coach_screenshot(lab, cell, options.screenshot)
                return
            if options.screenshot:
                take_screenshot(lab, cell, options.screenshot, options.open)
                return
            times = measure(lab, cell, options.rounds, options.suggest)
    print(f"matmul {options.size}³, in milliseconds\n")
    print("| From a click on | Clicks | Median | Slowest | Goal |\n|---|---|---|---|---|")
    for name, taken in times.items():
        figures = f"{len(taken)} | {statistics.median(taken):.0f} | {max(taken):.0f}"
        print(f"| {name} | {figures} | {GOALS.get(name, '')} |")


if __name__ == "__main__":
    main()
