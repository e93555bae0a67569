import random

import httpx

from pair_agent.envs.phrasings import SLOTS
from pair_agent.envs.understanding import understand
from pair_agent.ui import desk, desk_logs
from pair_agent.ui.config import ChatConfig
from pair_agent.ui.page import build_page
from tests.serve.conftest import running


def test_the_logs_repeat_and_hold_both_outcomes_and_no_leftover_pattern():
    logs = list(desk_logs.typed_logs(200))
    assert logs[:20] == list(desk_logs.typed_logs(20))
    assert 60 < sum(dialogue.outcome for dialogue in logs) < 140
    assert not set("(|){}") & {sign for dialogue in logs for message in dialogue.messages for sign in message.text}


def test_the_simulated_customer_understands_each_question_as_it_is_meant():
    rng = random.Random(0)
    for _ in range(100):
        for slot in SLOTS["flights"]:
            assert understand(desk_logs._words(f"agent.ask.{slot}", rng), "flights").asks == (slot,)
        assert not understand(desk_logs._words("agent.idle", rng), "flights").asks


def test_with_no_model_the_page_trains_one_once_and_says_on_what(monkeypatch, quick, upstream, capsys):
    monkeypatch.setattr(desk, "_DIALOGUES", 30)
    monkeypatch.setattr(desk, "_TRAINING", quick(epochs=1, description=desk._TRAINING.description))
    with running(build_page(None, ChatConfig(upstream=upstream.url, llm="m"))) as url:
        page = httpx.get(f"{url}/config", timeout=60, verify=False)
        assert httpx.get(url, headers={"Host": "rebound.example"}, verify=False).status_code == 403
    assert "dialogues from a simulated flight desk" in page.text and desk.script().openers[0] in page.text
    assert not page.json()["analytics_enabled"] and "default-src 'self'" in page.headers["Content-Security-Policy"]
    desk.trained_model()
    assert capsys.readouterr().err.count("Training the demo model") == 1


def test_a_system_prompt_of_ones_own_replaces_the_desks_examples(upstream):
    for system in (None, "Be brief"):
        config = ChatConfig(upstream=upstream.url, llm="m", system=system)
        desk.script().generator(config).generate([{"role": "user", "content": "Hello"}])
    assert [len(body["messages"]) for body in upstream.bodies] == [2 * len(desk.script().examples) + 2, 1]
