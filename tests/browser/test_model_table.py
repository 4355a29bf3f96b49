import onnx
import pytest

from tests.models.support import small_resnet

pytestmark = pytest.mark.browser


def test_a_click_opens_a_task_and_a_button_puts_it_back(lab, tmp_path):
    from playwright.sync_api import expect

    onnx.save(small_resnet(blocks=0)[0], path := tmp_path / "net.onnx")
    lab.notebook(
        "import workbench as wb\nfrom workbench.ui.model_table import ModelTable\n"
        f"table = ModelTable(wb.load_onnx({str(path)!r}), database={str(tmp_path / 'db')!r})\ntable"
    )
    output = lab.run(0)
    expect(output.locator(".lwm-root tbody tr")).to_have_count(4)
    row = output.locator("[data-task=conv_0]")
    row.click()
    expect(output.locator(".lwx-root")).to_contain_text("conv_0")
    output.get_by_role("button", name="Put back in the model").click()
    expect(row).to_contain_text("by hand")
    assert not lab.errors

    lab.reopen_without_kernel()
    expect(lab.cell(0).locator(".lwb-saved")).to_contain_text("by hand")
