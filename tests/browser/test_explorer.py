"""The explorer in a real JupyterLab, driven by mouse and keyboard."""

import json

import pytest

from tests.browser.lab import CHECKOUT

pytestmark = pytest.mark.browser

KERNELS = """
import workbench as wb
from workbench import f32, grid

@wb.kernel
def matmul(A: f32[64, 64], B: f32[64, 64], C: f32[64, 64]):
    for i, j in grid(64, 64):
        C[i, j] = 0.0
        for k in range(64):
            C[i, j] += A[i, k] * B[k, j]

@wb.kernel
def wave(A: f32[64, 64]):
    for i in range(1, 64):
        for j in range(63):
            A[i, j] = A[i - 1, j + 1] + 1.0
"""
MARKUP = "<img src=x>"


@pytest.fixture
def expect(lab):
    from playwright.sync_api import expect

    return expect


def press(root, name):
    root.get_by_role("button", name=name, exact=True).click()


def open_tab(root, name):
    root.get_by_role("tab", name=name, exact=True).click()
    return root.get_by_role("tabpanel")


def test_scheduling_by_mouse_and_from_code(lab, expect):
    lab.notebook(KERNELS + "w = wb.explore(matmul)\nw", 'w.schedule.vectorize("j_1")')
    root = lab.run(0).locator(".lwx-root")
    code = root.locator(".lwx-code")
    expect(root.get_by_role("status")).to_contain_text("✓ checked")
    expect(root.get_by_role("status")).to_contain_text("numpy")
    expect(root.locator("[data-loop=k] .lwx-strides")).to_have_text("A1B64C0")
    expect(lab.cell(0).locator(".lwb-value")).to_be_hidden()

    root.locator("[data-loop=k]").click()
    expect(
        root.locator(".lwx-reason", has=lab.page.locator("[data-step=parallel]"))
    ).to_contain_text("both update")
    press(root, "parallel")
    expect(root.get_by_role("alert")).to_contain_text("Cannot run k in parallel")
    expect(root.locator(".lwx-marked")).to_contain_text("for k in range(64)")

    root.locator("[data-loop=j]").click()
    press(root, "split")
    root.get_by_label("Factor 1", exact=True).fill("8")
    expect(root.locator(".lwx-added", has_text="for j_1")).to_contain_text("range(8)")
    assert lab.evaluate("len(w.schedule.trace)") == 0
    press(root, "Apply")
    expect(root.locator("[data-loop=j_1]")).to_contain_text("range(8)")
    press(root, "Undo")
    expect(code).not_to_contain_text("j_1")
    press(root, "Redo")
    expect(code).to_contain_text("j_1")

    lab.run(1)
    expect(code).to_contain_text("for j_1 in vectorized(8)")
    root.get_by_label("Edit step 1").click()
    root.get_by_label("Drag factor 1").press("ArrowRight")
    expect(root.locator("[data-loop=j_1]")).to_contain_text("vectorized(12)")
    press(root, "knob")
    expect(open_tab(root, "Python")).to_contain_text("sample_categorical")
    expect(root.locator(".lwx-branch")).to_have_count(1)
    root.get_by_label("Compare with split j [None, 8]").click()
    expect(root.locator(".lwx-side").first).to_contain_text("vectorized(8)")
    expect(root.locator(".lwx-side").last).to_contain_text("vectorized(12)")

    panel = open_tab(root, "Assembly")
    press(panel, "NEON")
    expect(panel).to_contain_text("fmla")
    expect(panel.locator("h5").first).to_contain_text("Hot loop")
    press(root, "show source")
    panel.locator(".lwx-instruction", has_text="fmla").first.click()
    expect(code.get_by_role("option", selected=True).last).to_contain_text("+= A[")
    expect(panel.locator(".lwx-owned")).to_contain_text("128-bit vectors")
    expect(root.locator(".lwx-origin [aria-selected=true]")).to_contain_text("+= A[i, k]")
    root.locator(".lwx-origin .lwx-line", has_text="for k in").click()
    expect(panel.locator(".lwx-owned")).to_contain_text("loop k")
    summary = json.loads(root.get_attribute("data-loop-workbench"))
    assert summary["kind"] == "explorer"
    assert summary["script"].endswith(lab.evaluate("w.schedule.trace.as_python()"))
    assert not lab.errors

    expect(lab.cell(0).locator(".lwb-value")).to_contain_text("sample_categorical")
    lab.reopen_without_kernel()
    expect(lab.cell(0).locator(".lwb-value")).to_be_visible()
    expect(lab.cell(0).locator(".lwb-value")).to_contain_text("for j_1 in vectorized(12)")
    assert lab.path.stat().st_size < 100_000


def test_a_suggestion_mends_the_bank_conflicts_in_the_picture(lab, expect):
    lab.notebook(
        f"import sys; sys.path.insert(0, {str(CHECKOUT)!r})\n"
        "from tests.ui.test_gpu_pictures import transposition, wb\n"
        'wb.explore(transposition(is_staged=True), target="emulator")'
    )
    root = lab.run(0).locator(".lwx-root")
    expect(root.locator(".lwx-drawing")).to_contain_text("32 passes")
    root.get_by_label("warp", exact=True).fill("5")
    expect(root.locator(".lwx-drawing")).to_contain_text("Warp 5 reads A_shared")
    press(root, "Suggest")
    press(root.locator(".lwx-idea").first, "Preview")
    expect(root.locator(".lwx-added").first).to_be_visible()
    open_tab(root, "Threads")
    press(root, "Apply")
    expect(root.locator(".lwx-drawing")).to_contain_text("1 pass, no conflict")
    expect(root.locator(".lwx-drawing")).to_contain_text("reads A_shared")
    assert not lab.errors


def test_a_module_by_keyboard(lab, expect):
    module = f"module = wb.Module({{{MARKUP!r}: wave, 'matmul': matmul}})\n"
    lab.notebook(KERNELS + module + "display(module)\nw = wb.explore(module)\nw")
    output = lab.run(0)
    root = output.locator(".lwx-root")
    keys = lab.page.keyboard
    expect(root.locator(".lwx-code")).to_contain_text(MARKUP)

    root.locator(".lwx-code").focus()
    keys.press("ArrowDown")
    keys.press("r")
    expect(root.get_by_role("alert")).to_contain_text("Cannot reorder j, i")
    root.get_by_role("button", name="Show me why").press("Enter")
    expect(root.get_by_role("tabpanel")).to_contain_text("The refused order would break")
    keys.press("Escape")
    keys.press("ArrowDown")
    keys.press("v")
    expect(root.locator(".lwx-added")).to_contain_text("vectorized(63)")
    keys.press("Enter")
    expect(root.locator("[aria-current]")).to_contain_text("vectorize j")
    assert lab.evaluate("w.schedule.func_working_on") == MARKUP
    keys.press("z")
    expect(root.locator(".lwx-code")).not_to_contain_text("vectorized")

    root.get_by_label("Kernel").select_option("matmul")
    expect(root.locator("[data-loop=k]")).to_be_visible()
    assert output.locator("img[src=x]").count() == 0
    assert lab.page.locator(".jp-NotebookPanel .jp-Cell").count() == 1
    assert not lab.errors


def test_our_keys_stay_here_and_the_notebooks_get_through(lab, expect):
    lab.notebook("spare = 0", KERNELS + "w = wb.explore(matmul)\nw", "")
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 0")
    lab.command("notebook:insert-cell-above")  # For the notebook's own Z to undo.
    root, keys = lab.run(2).locator(".lwx-root"), lab.page.keyboard
    cells = lab.sources()
    for place in (".lwx-bar", ".lwx-title", ".lwx-welcome h4", ".lwx-jump", "[role=tab]"):
        root.locator(place).first.click()
        for key in "zrmxdda":
            keys.press(key)
    assert lab.sources() == cells

    root.locator("[data-loop=j]").click()
    press(root, "unroll")
    press(root, "Apply")
    expect(root.locator("[aria-current]")).to_contain_text("unroll j")
    with lab.page.expect_response(
        lambda response: response.request.method == "PUT" and lab.path.name in response.url
    ):
        keys.press("Control+s")
    assert "unroll" in lab.path.read_text()
    press(root, "split")
    root.get_by_label("Factor 1", exact=True).focus()
    keys.press("Control+Shift+c")
    expect(lab.page.locator(".lm-CommandPalette-input")).to_be_focused()
    keys.press("Escape")
    root.get_by_label("Factor 1", exact=True).click()
    keys.press("Shift+Enter")
    expect(root.locator(".lwx-offer")).to_contain_text("Earlier work")

    # A time that arrives while the button is down takes no click away.
    press(root, "Restore")
    expect(root.locator("[aria-current]")).to_contain_text("unroll j")
    root.locator(".lwx-jump").first.hover(position={"x": 9, "y": 9})
    lab.page.mouse.down()
    lab.evaluate("w._presenter.ask_retime() or w._timed()")
    lab.page.mouse.up()
    expect(root.locator("[aria-current]")).to_contain_text("start")


def test_a_long_kernel_in_a_narrow_window(lab, expect):
    stages = "".join(
        f"    T{n}: f32[16, 16]\n    for i, j in grid(16, 16):\n"
        f"        T{n}[i, j] = {f'T{n - 1}' if n else 'A'}[i, j] + A[j, i]\n"
        for n in range(14)
    )
    text = f"def chain(A: f32[16, 16]):\n{stages}    A[0, 0] = T13[1, 1]"
    lab.notebook(
        f"import workbench as wb\nsch = wb.Schedule(wb.parse({text!r}))\n"
        "pairs = [sch.split(sch.get_loops(f'T{n}')[1], [None, 8]) for n in range(14)]\n"
        "[sch.vectorize(inner) for _, inner in pairs]\n"
        "[sch.parallel(sch.get_loops(f'T{n}')[0]) for n in range(14)]\n"
        f"wb.explore(sch, baseline={{{'a very long name ' * 9!r}: 1.0}})"
    )
    root = lab.run(0).locator(".lwx-root")
    expect(root.locator(".lwx-group")).to_have_count(3)
    expect(root.locator(".lwx-group").last).to_contain_text("in parallel 14 steps")
    expect(root.locator(".lwx-folded")).to_have_count(14)
    root.locator(".lwx-title").click()
    lab.page.keyboard.type("/t12")
    expect(root.locator("[data-block=T12]")).to_be_in_viewport()
    expect(root.locator(".lwx-folded")).to_have_count(13)
    press(root, "fold all")
    expect(root.locator("[data-block=T12]")).to_have_count(0)
    root.locator(".lwx-group [aria-expanded]").first.click()
    expect(root.locator(".lwx-member")).to_have_count(14)

    size = lab.page.viewport_size
    checked = root.get_by_text("✓ checked")
    expect(root.get_by_role("status")).to_contain_text("a very long name")
    lab.page.evaluate("jupyterapp.shell.expandLeft(); jupyterapp.shell.expandRight()")
    for width in (1000, 1400, size["width"]):
        lab.page.set_viewport_size(size | {"width": width})
        root.get_by_role("status").scroll_into_view_if_needed()
        expect(checked).to_be_in_viewport(ratio=0.9)
        for control in root.locator(".lwx-button, [role=tab]").all():
            control.scroll_into_view_if_needed()
            expect(control).to_be_in_viewport(ratio=0.9)
        assert root.evaluate("root => root.scrollWidth <= root.clientWidth")


def test_sharing_as_a_page_and_by_jupyters_export(lab, expect, tmp_path):
    lab.notebook(
        f"{KERNELS}w = wb.explore(wb.Module({{{MARKUP + '</script>'!r}: matmul}}))\n"
        'w.schedule.unroll("k")\nw.schedule.undo()\n'
        'w.schedule.reorder("k", "j")\nw.schedule.vectorize("j")\nw'
    )
    root = lab.run(0).locator(".lwx-root")
    expect(open_tab(root, "Order").locator("canvas")).to_be_visible()
    press(root, "Save as page")
    with lab.page.expect_download() as download:
        root.get_by_role("link", name="Download").click()
    saved = lab.server.folder / download.value.suggested_filename
    assert saved.read_bytes() == download.value.path().read_bytes()

    reader = lab.page.context.browser.new_page(offline=True)
    reader.on("pageerror", lambda error: lab.errors.append(str(error)))
    reader.goto(saved.as_uri())
    code = reader.locator(".lwx-code")
    expect(code).to_contain_text("vectorized(64)")
    press(reader, "Previous")
    expect(code).not_to_contain_text("vectorized")
    expect(reader.locator(".lwx-added")).to_have_text(["for k in range(64):", "if k == 0:"])
    expect(reader.get_by_role("status")).to_contain_text("✓ checked")
    expect(open_tab(reader, "Time").locator(".lwx-bar")).to_have_count(3)
    expect(open_tab(reader, "Order").locator("canvas")).to_be_visible()
    reader.locator(".lwx-branch .lwx-jump").click()
    expect(code).to_contain_text("unrolled(64)")
    names = {}
    exec(open_tab(reader, "Python").locator("pre").inner_text(), names)
    assert "unrolled(64)" in names["sch"].script()
    assert reader.locator("img").count() == 0 and not lab.errors

    exported = tmp_path / "exported.html"
    address = f"{lab.server.url}/nbconvert/html/{lab.save().name}?sanitize_html=true"
    exported.write_bytes(lab.page.request.get(f"{address}&token={lab.server.token}").body())
    reader.goto(exported.as_uri())
    outputs = reader.locator(".jp-OutputArea")
    expect(outputs).to_contain_text("for j in vectorized(64)")
    expect(outputs.locator("tr")).to_contain_text(
        ["step", "0. start", "1. reorder", "2. vectorize"]
    )
    expect(outputs.locator("img")).to_have_js_property("naturalWidth", 520)
    assert not any(junk in outputs.inner_text() for junk in ("base64", "style=", "<div", "<svg"))
    reader.close()


def test_open_sizes_are_chosen_plotted_kept_and_shared(lab, expect):
    lab.notebook(
        "import workbench as wb\nfrom workbench import f32, grid\nM, N = wb.sizes('M N')\n"
        "@wb.kernel\ndef double(A: f32[M, N], B: f32[M, N], factor: f32):\n"
        "    for i, j in grid(M, N):\n        B[i, j] = A[i, j] * factor\n"
        "import workbench.ui.explorer.sizes as limits\nlimits._SWEEP_BYTES = 1 << 17\n"
        "w = wb.explore(double, sizes={'M': 64, 'N': 64})\nw"
    )
    root = lab.run(0).locator(".lwx-root")
    field = root.get_by_label("Size N")
    root.locator("[data-loop=j]").click()
    expect(root.locator(".lwx-inspector h4")).to_contain_text("64 iterations")
    field.fill("-1")
    field.press("Enter")
    expect(root).to_contain_text("The size N must be a whole number")
    expect(field).to_have_value("64")
    field.fill("100")
    field.press("Enter")
    expect(root.locator(".lwx-inspector h4")).to_contain_text("100 iterations")
    press(root, "split")
    root.get_by_label("Factor 1", exact=True).fill("8")
    expect(root.locator(".lwx-rest")).to_have_text("13 (the rest, with a tail)")
    press(root, "Apply")
    expect(root.locator("[aria-current]")).to_contain_text("split j")
    expect(root.get_by_role("status")).to_contain_text("✓ checked")

    panel = open_tab(root, "Sizes")
    expect(panel).to_contain_text("one build, at every size")
    panel.locator(".lwx-present circle", has_text="M=20, N=32").click()
    expect(field).to_have_value("32")
    root = lab.run(0).locator(".lwx-root")
    expect(root.locator(".lwx-offer")).to_contain_text("1 step at M=20, N=32")
    expect(field).to_have_value("64")
    press(root, "Restore")
    expect(field).to_have_value("32")

    path = lab.evaluate("str(w.save_html('sizes.html').resolve())")
    assert "Timed at M=20, N=32" in lab.save().read_text()
    reader = lab.page.context.browser.new_page(offline=True)
    reader.on("pageerror", lambda error: lab.errors.append(str(error)))
    reader.goto(f"file://{path}")
    expect(reader.locator(".lwx-sizes")).to_contain_text("M=20N=32")
    expect(open_tab(reader, "Sizes").locator(".lwx-present .lwx-chosen")).to_be_visible()
    reader.close()
    assert not lab.errors
