"""The `lab` fixture: Chromium on a real JupyterLab. Without a browser, its tests are skipped."""

import shutil

import pytest

from tests.browser.lab import PATIENCE_SECONDS, Lab, serving

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--disable-gpu",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="session")
def chromium():
    path = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if path is None:
        pytest.skip("the browser tests need Chromium, and there is no `chromium` on PATH")
    api = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
    api.expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    return path


@pytest.fixture(scope="session")
def lab_server(chromium, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("lab")) as server:
        yield server


# Playwright keeps an event loop running in this thread, which would break any later test that
# uses asyncio. So the browser lasts for one module, and only the server for the session.
@pytest.fixture(scope="module")
def lab_tab(chromium, lab_server):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        yield Lab(browser.new_page(viewport={"width": 1280, "height": 1100}), lab_server)
        browser.close()


@pytest.fixture
def lab(lab_tab):
    """JupyterLab in the light theme, with no document open. See `Lab` for what it can do."""
    lab_tab.errors.clear()
    lab_tab.theme("Light")
    yield lab_tab
    lab_tab.reset()
    assert not lab_tab.outside_requests
