import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest

from pair_agent import Reranker
from pair_agent.serve.listen import bind, url_of
from tests.agent.conftest import ASKED_TWICE, DATE_KNOWN, USEFUL, call
from tests.serve.test_reranking import wait_until

ASK = {"model": "m", "messages": DATE_KNOWN}


def chats(client, key="unused"):
    return openai.OpenAI(base_url=f"{client.base_url}/v1", api_key=key, max_retries=0).chat.completions


@pytest.fixture
def proxy(serve, upstream):
    upstream.replies = [ASKED_TWICE, USEFUL, "Glad I could help, bye!"]
    return lambda **settings: serve(**{"upstream": upstream.url, "n": 3, "retries": 0} | settings)


def test_openais_client_gets_the_best_reply_and_the_usage_of_all(proxy, upstream):
    upstream.most = 1
    completion = chats(client := proxy()).create(**ASK, extra_body={"top_k": 4, "base_url": "ignored"})
    assert [(choice.index, choice.message.content) for choice in completion.choices] == [(0, USEFUL)]
    assert completion.usage.total_tokens == 3 * 13
    assert completion.pair["reranked"] and len(completion.pair["details"]) == 3
    assert [body["top_k"] for body in upstream.bodies] == [4] * 3
    assert client.get("/health").json()["changed"] == 1
    assert client.get("/v1/models").json()["data"][0]["id"] == "scripted"


def test_a_client_that_asks_for_several_gets_them_best_first(proxy):
    texts = [choice.message.content for choice in chats(proxy()).create(**ASK, n=4).choices]
    assert texts[0] == USEFUL and len(texts) == 4 and len(set(texts[:3])) == 3


def test_text_and_tool_calls_stream(proxy, upstream):
    completions = chats(proxy())
    with completions.stream(**ASK, stream_options={"include_usage": True}) as stream:
        final = stream.get_final_completion()
    assert (final.choices[0].message.content, final.usage.total_tokens) == (USEFUL, 13)

    upstream.replies = [call('{"to": "Oslo"}', "first"), call('{"to": "Oslo"}', "second")]
    tools = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}, "strict": True}}]
    with completions.stream(**ASK, tools=tools) as stream:
        (choice,) = stream.get_final_completion().choices
    (called,) = choice.message.tool_calls
    assert (choice.finish_reason, called.function.arguments) == ("tool_calls", '{"to": "Oslo"}')
    assert upstream.bodies[-1]["tools"] == tools and "stream" not in upstream.bodies[-1]
    result = {"role": "tool", "tool_call_id": called.id, "content": "[]"}
    assert completions.create(model="m", messages=[*DATE_KNOWN, upstream.replies[0] | {"role": "assistant"}, result])


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ((429, {"error": {"message": "Slow down"}}), 429, r"limiting the rate \(429\): Slow down"),
        ((500, {"error": {"message": "Oslo broke me"}}), 502, r"failed \(500\)"),
        ((200, {"choices": []}), 502, "no choices"),
        ((200, "<html>Welcome</html>"), 502, "did not answer in JSON"),
        ((401, {"error": {"message": "Bad key Oslo"}}), 401, r"refused the key \(401\). Set"),
        (None, 504, "timed out"),
    ],
)
def test_upstream_faults_give_clear_errors_and_log_no_text(proxy, upstream, caplog, fault, status, cause):
    upstream.faults, upstream.delay = [fault], 0 if fault else 0.3
    client = proxy(timeout=30 if fault else 0.05)
    with pytest.raises(openai.APIStatusError, match=cause) as caught:
        chats(client).create(**ASK, stream=True)
    assert caught.value.status_code == status
    assert client.get("/health").json()["upstream_failures"] == 1
    assert "The upstream" in caplog.text and "Oslo" not in caplog.text


def test_an_upstream_that_is_down_is_named(serve):
    with bind("127.0.0.1", 0, None, "") as silent, pytest.raises(openai.APIStatusError, match="cannot be reached"):
        chats(serve(upstream=url_of(silent), retries=0)).create(**ASK)


def test_if_scoring_fails_the_first_candidate_goes_out(proxy, upstream, monkeypatch, caplog):
    monkeypatch.setattr(Reranker, "details_many", lambda _, requests: float(str(requests)))
    completions = chats(client := proxy())
    assert completions.create(**ASK).choices[0].message.content == ASKED_TWICE
    unreadable = completions.create(model="m", messages=[{"role": "narrator", "content": "Oslo"}])
    assert not unreadable.pair["reranked"] and "n" not in upstream.bodies[-1]
    assert client.get("/health").json()["scoring_failures"] == caplog.text.count("Scoring failed") == 2
    assert "Oslo" not in caplog.text


def test_a_hand_off_is_flagged_beside_the_fallback_reply(proxy):
    answer = proxy(fallback="hand-off", fallback_reply="Hold on.", min_fit=1).post("/v1/chat/completions", json=ASK)
    assert answer.json()["choices"][0]["message"]["content"] == "Hold on."
    assert answer.json()["pair"]["hand_off"] and answer.headers["X-Pair-Hand-Off"] == "true"


def test_the_servers_model_and_temperature_replace_the_clients(proxy, upstream):
    chats(proxy(llm="ours", temperature=0.7)).create(**ASK, temperature=0)
    assert upstream.bodies == [ASK | {"model": "ours", "temperature": 0.7, "n": 3}]


def test_only_a_key_that_is_meant_for_the_upstream_reaches_it(proxy, upstream, monkeypatch):
    chats(proxy(), "clients-own").create(**ASK)
    chats(proxy(key="servers"), "servers").create(**ASK)
    monkeypatch.setenv("PAIR_UPSTREAM_KEY", "upstreams")
    chats(proxy(), "anything").create(**ASK)
    assert upstream.keys == ["Bearer clients-own", "Bearer none", "Bearer upstreams"]


@pytest.mark.slow
def test_transformers_serve_is_topped_up_and_reranked(serve, tiny_llm):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", tiny_llm, "--host", "127.0.0.1"]

    def is_up():
        assert process.poll() is None
        time.sleep(0.5)
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*command, "--port", str(port), "--device", "cpu"]) as process:
        try:
            wait_until(is_up)
            completions = chats(serve(upstream=f"http://127.0.0.1:{port}/v1", llm=tiny_llm, n=4))
            completion = completions.create(**ASK, max_tokens=5, temperature=1)
            streamed = list(completions.create(**ASK, max_tokens=5, temperature=1, stream=True))
        finally:
            process.kill()
    scores = [details["score"] for details in completion.pair["details"]]
    assert len(scores) == 4 and scores[completion.pair["chosen"]] == max(scores)
    assert completion.usage.completion_tokens == 4 * 5
    assert streamed[0].choices[0].delta.content and streamed[-1].choices[0].finish_reason == "length"
