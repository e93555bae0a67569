import httpx
import pytest

from pair_agent.ui.config import ChatConfig
from pair_agent.ui.desk import JOB, demo_generator
from pair_agent.ui.page import build_page
from tests.serve.conftest import running

OPENER = "I need a flight to Oslo"


@pytest.mark.parametrize("system", [None, "Be brief"])
def test_with_no_model_the_page_has_the_starter_and_without_a_prompt_a_flight_desk(upstream, system):
    with running(build_page(None, ChatConfig(upstream=upstream.url, llm="m", system=system))) as url:
        page = httpx.get(f"{url}/config", timeout=60, verify=False)
        assert httpx.get(url, headers={"Host": "rebound.example"}, verify=False).status_code == 403
    assert "Schema-Guided Dialogue" in page.text
    assert (f"<button>{OPENER}" in page.text) == (system is None)
    assert not page.json()["analytics_enabled"] and "default-src 'self'" in page.headers["Content-Security-Policy"]


def test_another_language_model_is_told_the_job_only_at_the_desk(upstream):
    config, messages = ChatConfig(upstream=upstream.url, llm="m"), [{"role": "user", "content": OPENER}]
    for is_desk in (True, False):
        demo_generator(config, is_desk).generate(messages)
    at_desk, elsewhere = upstream.bodies
    assert at_desk["messages"][0]["content"].startswith(JOB) and at_desk["messages"][1:] == messages
    assert elsewhere["messages"] == messages and "max_tokens" not in at_desk
