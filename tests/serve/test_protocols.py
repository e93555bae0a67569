"""The real clients, used in their default way, through a tool call and a stream."""

import asyncio
import json

import openai
import pytest

from pair_agent.logs.store import read_recorded
from tests.agent.conftest import ASKED_TWICE, DATE_KNOWN, USEFUL, call
from tests.serve.test_reranking import wait_until

SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
OPENING, OSLO, FOUND = DATE_KNOWN[:1], '{"to": "Oslo"}', "Two flights"
PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
ASK = {"model": "m", "messages": DATE_KNOWN, "input": DATE_KNOWN}


@pytest.fixture(params=["reranked", "recorded"])
def url(request, serve, upstream, tmp_path):
    """A proxy in either mode. Afterwards, it must have recorded one conversation with a call and its result.

    When it ranks, two of three samples are cut off or go against the schema.
    """
    calling, answering = [call(OSLO) | {"content": "One moment."}], [USEFUL]
    settings = {"reranker": None}
    if request.param == "reranked":
        calling, answering = [call('{"city": 1}')] * 2 + calling, [{"content": "How", "finish_reason": "length"}] * 2
        answering, settings = [*answering, USEFUL], {"n": 3, "always_n": True}
    upstream.replies = lambda body: answering if FOUND in json.dumps(body) else calling
    client = serve(upstream=upstream.url, record=tmp_path / "log.sqlite", **settings)
    yield str(client.base_url)
    (recorded,) = read_recorded(tmp_path / "log.sqlite")
    said = [message.text for message in recorded.dialogue.messages if message.role != "system"]
    assert said == [OPENING[0]["content"], f"One moment.\nfind({OSLO})", FOUND, USEFUL]
    assert client.get("/health").json()["unranked"] == 0


@pytest.mark.parametrize("streams", [False, True])
def test_openais_chat_completions(url, streams):
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions
    tools = [{"type": "function", "function": {"name": "find", "parameters": SCHEMA, "strict": True}}]

    def ask(messages):
        if not streams:
            return completions.create(model="m", messages=messages, tools=tools).choices[0].message
        with completions.stream(model="m", messages=messages, tools=tools) as stream:
            return stream.get_final_completion().choices[0].message

    first = ask(OPENING)
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": FOUND}
    assert ask([*OPENING, first, result]).content == USEFUL


@pytest.mark.parametrize(("streams", "by_id"), [(False, False), (True, True)])
def test_openais_responses(url, upstream, streams, by_id):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").responses
    fixed = {
        "model": "m",
        "instructions": "Be brief",
        "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}],
    }

    def ask(**given):
        if not streams:
            return responses.create(**fixed, **given)
        with responses.stream(**fixed, **given) as stream:
            pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
            assert "".join(pieces) == stream.get_final_response().output_text
            return stream.get_final_response()

    first = ask(input=OPENING[0]["content"])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": FOUND}
    given = (
        {"previous_response_id": first.id, "input": [result]} if by_id else {"input": [*OPENING, *first.output, result]}
    )
    second = ask(**given)
    assert (second.output_text, second.usage.output_tokens) == (USEFUL, 3 * len(upstream.bodies) // 2)


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_messages(url, upstream, streams):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key="clients-own")
    fixed = {"model": "m", "max_tokens": 99, "system": "Be brief", "tools": [{"name": "find", "input_schema": SCHEMA}]}

    def ask(messages):
        if not streams:
            return client.messages.create(**fixed, messages=messages)
        with client.messages.stream(**fixed, messages=messages) as stream:
            return stream.get_final_message()

    first = ask(OPENING)
    thinking, _, use = first.content
    assert (thinking.signature, use.input, first.stop_reason) == (f"signed {first.id}", {"to": "Oslo"}, "tool_use")
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": FOUND}]}
    second = ask([*OPENING, {"role": "assistant", "content": first.content}, result])
    assert (second.content[-1].text, second.usage.output_tokens) == (USEFUL, 3 * len(upstream.bodies) // 2)
    assert all(path == "/v1/messages" and "clients-own" in str(headers) for path, headers in upstream.requests)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_the_openai_agents_sdk(url, monkeypatch, streams):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def find(to: str):
        return FOUND

    async def run():
        agent = agents.Agent(name="Desk", instructions="Be brief", tools=[find])
        if not streams:
            return await agents.Runner.run(agent, OPENING[0]["content"])
        result = agents.Runner.run_streamed(agent, OPENING[0]["content"])
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        assert "".join(each.delta for each in events if each.type == "response.output_text.delta").endswith(USEFUL)
        return result

    assert asyncio.run(run()).final_output == USEFUL


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}])
def test_langchain(url, monkeypatch, options):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool
    def find(to: str):
        """Find flights."""
        return FOUND

    model = ChatOpenAI(model="m", base_url=f"{url}/v1", api_key="unused", **options).bind_tools([find])
    first = model.invoke(OPENING)
    assert "".join(chunk.text for chunk in model.stream([*OPENING, first, find.invoke(first.tool_calls[0])])) == USEFUL


@pytest.mark.parametrize("path", PATHS)
def test_every_protocol_gets_the_same_choice(serve, upstream, path):
    upstream.replies = [ASKED_TWICE, USEFUL]
    answer = serve(upstream=upstream.url, n=2, always_n=True).post(path, json=ASK)
    assert USEFUL in answer.text and ASKED_TWICE not in answer.text
    report = answer.json()["pair"]  # single requests run side by side, so either sample may be the first
    assert report["reason"] == ("first", "better")[report["chosen"]]
    assert {sent for sent, _ in upstream.requests} == {path}


@pytest.mark.parametrize("path", PATHS)
def test_a_held_out_turn_streams_before_the_upstream_has_finished_and_stops_with_its_client(serve, upstream, path):
    upstream.pauses = True
    with serve(upstream=upstream.url, holdout=1).stream("POST", path, json=ASK | {"stream": True}) as answer:
        assert any('"Hel"' in line for line in answer.iter_lines())
    wait_until(lambda: upstream.hung_up == 1)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"previous_response_id": "unknown"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"tools": [{"type": "mcp", "server_label": "shop"}]}, "hosted_tools"),
    ],
)
def test_a_request_that_must_not_be_sampled_twice_passes_through_and_is_counted(serve, upstream, fields, reason):
    client = serve(upstream=upstream.url, always_n=True)
    assert client.post("/v1/responses", json=ASK | fields).json()["pair"]["reason"] == reason
    assert upstream.bodies == [ASK | fields] and client.get("/health").json()["unranked"] == 1


def test_a_stream_that_breaks_off_is_an_error_and_is_not_recorded(serve, upstream, tmp_path):
    upstream.faults = [(200, [{"choices": [{"index": 0, "delta": {"content": "Hel"}}]}, None])]
    client = serve(reranker=None, upstream=upstream.url, record=tmp_path / "log.sqlite")
    completions = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="unused").chat.completions
    with pytest.raises(openai.APIError, match="broke off"):
        list(completions.create(model="m", messages=OPENING, stream=True))
    assert not list(read_recorded(tmp_path / "log.sqlite"))


def test_anthropics_header_carries_our_key_in_and_the_upstreams_key_out(serve, upstream, monkeypatch):
    monkeypatch.setenv("PAIR_UPSTREAM_KEY", "upstreams")
    client = serve("ours", upstream=upstream.url, n=1)
    assert [client.post(PATHS[2], json=ASK, headers={"x-api-key": key}).status_code for key in ("x", "ours")] == [
        401,
        200,
    ]
    ((_, headers),) = upstream.requests
    assert headers["x-api-key"] == "upstreams" and "ours" not in headers.values()
