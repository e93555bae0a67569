import json

import pytest

from pair_agent.logs.ratings import read_ratings

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=\"document.title='run'\">"


@pytest.fixture
def address(reranker, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    import gradio as gr

    from pair_agent.ui.review_tab import review_tab

    with gr.Blocks(title="PAIR") as tab:
        review_tab(reranker)
    theme = gr.themes.Default(font=["sans-serif"], font_mono=["monospace"])
    yield tab.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, ssr_mode=False, theme=theme)[1]
    tab.close()


def test_turns_are_rated_in_the_browser_and_the_sheet_reads_back(address, page, desk, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=120_000)
    page.set_default_timeout(120_000)
    records = desk(30, seed=8)
    for message in (message for record in records for message in record["messages"]):
        message["content"] += MARKUP
    (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, records)))
    page.route(lambda url: not url.startswith(address), lambda route: route.abort())
    page.goto(address)
    page.locator("input[type=file]").first.set_input_files(tmp_path / "logs.jsonl")
    expect(page.get_by_role("link", name="KB")).to_be_visible()
    page.get_by_role("button", name="Pick turns").click()
    for number, button in enumerate(["5 Best", "Skip", "1 Harmful"], 1):
        assert MARKUP in page.get_by_label(f"Reply {number} of 20").input_value()
        page.get_by_role("button", name=button).click()
    expect(page.get_by_label("Reply 4 of 20")).to_be_visible()
    page.get_by_role("button", name="Get the sheet").click()
    with page.expect_download() as download:
        page.locator('a[download="review.xlsx"]').click()
    download.value.save_as(sheet := tmp_path / "review.xlsx")
    assert [rating.value for rating in read_ratings([sheet]).values()] == [5, 1]
    result = page.get_by_label("Agreement with the ratings")
    agreement = result.input_value()
    assert agreement.startswith("On 2 rated turns") and page.title() == "PAIR"
    page.screenshot(path=tmp_path / "tab.png", full_page=True)
    page.locator("input[type=file]").last.set_input_files(sheet)
    expect(result).to_have_value(agreement.rpartition("\n")[0])
