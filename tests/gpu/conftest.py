import shutil

import pytest

from tests.gpu import stand_in
from workbench.runtime.driver import device_problem


@pytest.fixture
def fake_gpu(monkeypatch):
    """The target "cuda" runs its text on the CPU."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    return stand_in.install(monkeypatch.setattr)


@pytest.fixture(params=["stand-in", pytest.param("device", marks=pytest.mark.gpu)])
def any_gpu(request):
    """Runs a test once on the stand-in, and once on a real device if there is one."""
    if request.param == "stand-in":
        request.getfixturevalue("fake_gpu")
    elif problem := device_problem():
        pytest.skip(problem)
    return request.param


@pytest.fixture
def nvrtc():
    pytest.importorskip("cuda.bindings.nvrtc")
