import subprocess
import sys
import warnings

import pytest

import workbench as wb


def test_importing_loads_nothing_heavy():
    heavy = ["xgboost", "plotly", "onnx", "ipywidgets", "anywidget", "llvmlite", "islpy"]
    heavy += ["ml_dtypes"]
    code = f"import sys, workbench; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_public_name_resolves():
    assert [name for name in wb.__all__ if getattr(wb, name) is None] == []


def test_every_error_is_one_of_ours():
    errors = [getattr(wb, name) for name in wb.__all__ if name.endswith("Error")]
    assert len(errors) > 5
    assert all(issubclass(error, wb.Error) for error in errors)


def test_deprecations_that_our_code_meets_fail_the_tests():
    with pytest.raises(DeprecationWarning):
        warnings.warn_explicit("old", DeprecationWarning, "cpu.py", 1, "workbench.runtime.cpu")
