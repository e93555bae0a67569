import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from pair_agent.envs.understanding import understand
from tests.serve.conftest import launched
from tests.ui.test_chat_tab import mark, messages, saved, say, send

pytestmark = pytest.mark.slow

APP = Path(__file__).parents[2] / "app.py"
MARKUP = "<img src=/x onerror=alert(1)> ![a](/y) **b** ${7*7} {{value}} `c` @children &amp;"


def test_with_no_arguments_a_booking_goes_past_the_yes_and_is_saved(page, tmp_path):
    with launched(sys.executable, APP, "--port", 0, "--seed", 0, cwd=tmp_path) as (_, url):
        page.goto(url)
        say(page, "I need a flight from Boston to Oslo on March 14 for 3 people.")
        read_back = understand(messages(page).last.inner_text(), "flights")
        assert read_back.confirms and list(read_back.states.values()) == ["Boston", "Oslo", "March 14", "3"]
        expect(page.locator("#question")).to_be_hidden()

        page.get_by_role("button", name="Yes, go ahead.").click()
        expect(messages(page).last).to_contain_text("is booked")
        expect(page.locator("#question")).to_be_in_viewport()
        mark(page, "Resolved")
        expect(page.locator("#question")).to_be_hidden()
        assert saved(tmp_path / "runs/chats.sqlite") == [
            ([text.strip() for text in messages(page).all_inner_texts()], 1)
        ]


def test_two_tabs_behind_a_password_keep_their_chats_over_a_restart(
    page, model_folder, upstream, tmp_path, monkeypatch
):
    monkeypatch.setenv("PAIR_PASSWORD", "sesame")
    command = [sys.executable, APP, model_folder, "--upstream", upstream.url, "--llm", "m", "--port"]
    upstream.replies = lambda body: [body["messages"][-1]["content"]]
    context = page.context.browser.new_context(http_credentials={"username": "", "password": "sesame"})
    fetched = []
    context.on("response", lambda response: fetched.append(response.url))
    first, second = context.new_page(), context.new_page()

    with (tmp_path / "stderr").open("w") as log:
        with launched(*command, 0, cwd=tmp_path, stderr=log) as (_, url):
            assert httpx.get(f"{url}/config", timeout=60).status_code == 401
            for tab, text in ((first, "Oslo"), (second, MARKUP)):
                tab.goto(url)
                say(tab, text)
        send(first, "Lima")
        expect(first.locator("#notice")).to_contain_text("cannot be reached")

        with launched(*command, url.rpartition(":")[2], cwd=tmp_path, stderr=log):
            expect(messages(first)).to_have_text(["Oslo", "Oslo", "Lima", "Lima"])
            second.reload()
            expect(messages(second)).to_have_text([MARKUP, MARKUP])
            mark(first, "Resolved")
            mark(second, "Not resolved")
            assert saved(tmp_path / "runs/chats.sqlite") == [(["Oslo", "Oslo", "Lima", "Lima"], 1), ([MARKUP] * 2, 0)]
            assert context.request.get(f"{url}/gradio_api/file={tmp_path}/runs/chats.sqlite").status == 403

    assert all(address.removeprefix("blob:").startswith(url) for address in fetched)
    assert not {f"{url}/x", f"{url}/y"} & set(fetched)
    assert not any(secret in (tmp_path / "stderr").read_text() for secret in ("sesame", "Oslo", "onerror"))
