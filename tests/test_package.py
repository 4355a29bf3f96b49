import subprocess
import sys

import workbench as wb


def test_importing_loads_nothing_heavy():
    heavy = ["xgboost", "plotly", "onnx", "ipywidgets", "anywidget", "llvmlite", "islpy"]
    code = f"import sys, workbench; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_public_name_resolves():
    assert [name for name in wb.__all__ if getattr(wb, name) is None] == []


def test_every_error_is_one_of_ours():
    errors = [getattr(wb, name) for name in wb.__all__ if name.endswith("Error")]
    assert len(errors) > 5
    assert all(issubclass(error, wb.Error) for error in errors)
