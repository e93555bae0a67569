"""What the browser tests of the Inspect and Review tabs share."""

import json
import threading
from contextlib import contextmanager

from playwright.sync_api import expect

from pair_agent.serve.access import bind, server_for, url_of
from pair_agent.ui.config import ChatConfig
from pair_agent.ui.page import build_page

MARKUP = "<img src=/x onerror=\"document.title='run'\"> **b** ${7*7} {{value}} `c` &amp;"
expect.set_options(timeout=60_000)


@contextmanager
def demo(model, upstream, folder, port=0):
    """Serve the whole page, and yield its URL."""
    config = ChatConfig(upstream=upstream.url, llm="m", n=2, retries=0, record=folder / "chats.sqlite")
    server = server_for(build_page(str(model), config), grace_seconds=1)
    with bind("127.0.0.1", port, None, "") as listener:
        listener.listen()
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


def open_tab(page, url, name):
    page.set_default_timeout(60_000)
    page.goto(url)
    page.get_by_role("tab", name=name).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def upload_logs(page, path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    page.get_by_role("tabpanel").locator("input[type=file][multiple]").first.set_input_files(path)
    expect(page.get_by_role("tabpanel").get_by_role("link", name="B")).to_be_visible()
