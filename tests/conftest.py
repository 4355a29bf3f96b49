import os
import sys

import pytest

from workbench.analysis.intrinsics import INTRINSICS, declared


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests never touch the user's tuning database or code cache."""
    os.environ["WORKBENCH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="module")
def no_explorer_is_left():
    """One that is never closed would keep the timing processes alive, for later tests to meet."""
    yield
    if timing := sys.modules.get("workbench.ui.explorer.timing"):
        for bench in list(timing.scheduler()._benches):
            timing.scheduler().remove(bench)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name == "onnxruntime" and sys.version_info >= (3, 15):
            pytest.skip("ONNX Runtime, the oracle, has no wheel for this Python")
        raise


@pytest.fixture
def own_intrinsics():
    """What a test declares is forgotten afterwards."""
    yield
    for each in declared():
        del INTRINSICS[each.name]
