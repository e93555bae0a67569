import shutil
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from pair_agent import load_logs
from tests.agent.conftest import ASKED_TWICE, DATE_KNOWN, USEFUL
from tests.serve.conftest import launched

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)

APP = Path(__file__).parents[2] / "app.py"
OPENING, WHEN, DATE = (message["content"] for message in DATE_KNOWN)
MARKUP = "<img src=/x onerror=alert(1)> ![a](/y) **b** ${7*7} {{value}} `c` @children &amp;"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def say(page, text):
    turns = page.locator("#conversation .pair-agent")
    before = turns.count()
    page.get_by_placeholder("Your message").fill(text)
    page.keyboard.press("Enter")
    expect(turns).to_have_count(before + 1)


def test_two_tabs_chat_save_and_inspect_behind_a_password(browser, model_folder, upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("PAIR_PASSWORD", "sesame")
    flags = ["--port", 0, "--upstream", upstream.url, "--llm", "m", "--n", 2, "--retries", 0]
    with (
        (tmp_path / "stderr").open("w") as log,
        launched(sys.executable, APP, model_folder, *flags, cwd=tmp_path, stderr=log) as (_, url),
    ):
        assert httpx.get(f"{url}/config", timeout=60).status_code == 401
        context = browser.new_context(http_credentials={"username": "", "password": "sesame"})
        fetched = []
        context.on("response", lambda response: fetched.append(response.url))
        first, second = context.new_page(), context.new_page()
        for page in (first, second):
            page.goto(url)
            expect(page.locator("#about")).to_contain_text("was trained on")

        upstream.replies = ["Glad I could help, bye!", WHEN]
        say(first, OPENING)
        upstream.replies = [MARKUP]
        say(second, MARKUP)
        upstream.replies = [ASKED_TWICE, USEFUL]
        say(first, DATE)
        expect(first.locator("#conversation .pair-message")).to_have_text([OPENING, WHEN, DATE, USEFUL])
        expect(first.locator(".pair-without").last).to_contain_text(ASKED_TWICE)
        expect(first.locator("details[open] .pair-text")).to_have_text([USEFUL, ASKED_TWICE])
        expect(second.locator("#conversation .pair-message")).to_have_text([MARKUP, MARKUP])
        assert upstream.bodies[-1]["messages"] == DATE_KNOWN

        upstream.faults = [(500, {"error": {"message": MARKUP}})] * 2
        second.get_by_placeholder("Your message").fill("Kept")
        second.keyboard.press("Enter")
        expect(second.get_by_text(f"failed (500): {MARKUP}")).to_be_visible()
        expect(second.get_by_placeholder("Your message")).to_have_value("Kept")

        assert not (tmp_path / "runs").exists()
        for page, button in ((first, "Resolved"), (second, "Not resolved")):
            page.get_by_role("button", name=button, exact=True).click()
            expect(page.locator("#saved")).to_contain_text(f"Saved as {button.lower()}")
        saved = [([m.text for m in d.messages], d.outcome) for d in load_logs(tmp_path / "runs/chats.sqlite")]
        assert saved == [([OPENING, WHEN, DATE, USEFUL], 1), ([MARKUP, MARKUP], 0)]

        assert context.request.get(f"{url}/gradio_api/file={tmp_path}/runs/chats.sqlite").status == 403
        assert all(address.removeprefix("blob:").startswith(url) for address in fetched)
        assert not {f"{url}/x", f"{url}/y"} & set(fetched)
        context.close()
    assert not any(secret in (tmp_path / "stderr").read_text() for secret in ("sesame", "Oslo", "onerror"))
