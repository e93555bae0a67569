import shutil

import pytest

from tests.agent.conftest import upstream  # noqa: F401


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        yield browser.new_page()
