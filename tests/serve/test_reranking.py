import asyncio
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import pytest

from pair_agent import Reranker
from pair_agent.dialogue import render
from pair_agent.logs.messages import parse_messages
from pair_agent.rerank.reranker import Request
from pair_agent.serve.config import ServeConfig
from pair_agent.serve.metrics import Metrics
from pair_agent.serve.scorer import Scorer
from tests.agent.conftest import ASKED_TWICE, DATE_KNOWN, USEFUL, call

CANDIDATES = [ASKED_TWICE, "Glad I could help, bye!", USEFUL]
BODY = {"messages": DATE_KNOWN, "candidates": CANDIDATES}


def close_to(scores):
    return pytest.approx(scores, abs=0.03 * np.std(scores) + 1e-6)


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def gate(monkeypatch):
    """Holds up any scoring that has a message beginning with "wait", until it is set."""
    opened, score = threading.Event(), Reranker.details_many

    def held(self, requests):
        if any(message.content.startswith("wait") for request in requests for message in request.messages):
            with self._lock:
                opened.wait(60)
        return score(self, requests)

    monkeypatch.setattr(Reranker, "details_many", held)
    yield opened
    opened.set()


def test_every_path_gives_pythons_details(serve, reranker):
    client, candidates = serve(), [*CANDIDATES, call('{"to": "Oslo"}')]
    details = reranker.details(DATE_KNOWN, candidates)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        answer = client.post(path, json={"messages": DATE_KNOWN, "candidates": candidates}).json()
        assert answer["details"] == [pytest.approx(row, abs=1e-3) for row in details]
        assert answer["scores"] == [row["score"] for row in answer["details"]]
        assert answer["best"] == answer["results"][0]["index"] == 2
        assert all(result.keys() == {"index", "relevance_score"} for result in answer["results"])


def test_coheres_clients_rank_a_transcript_or_one_message(serve, reranker):
    settings = {"api_key": "key", "base_url": str(serve("key").base_url)}
    transcript = render(parse_messages(DATE_KNOWN))
    results = cohere.ClientV2(**settings).rerank(model="pair", query=transcript, documents=CANDIDATES).results
    assert [result.index for result in results] == np.argsort(reranker.score(DATE_KNOWN, CANDIDATES))[::-1].tolist()
    assert 1 > results[0].relevance_score > results[1].relevance_score > results[2].relevance_score > 0

    documents = [{"text": text, "author": "Ann"} for text in CANDIDATES]
    query = DATE_KNOWN[0]["content"]
    (best,) = cohere.Client(**settings).rerank(query=query, documents=documents, top_n=1, return_documents=True).results
    assert best.document.text == CANDIDATES[np.argmax(reranker.score(DATE_KNOWN[:1], CANDIDATES))]


def test_32_parallel_clients_are_batched_and_agree_with_the_serial_answers(serve, reranker, desk):
    client, records = serve(reranker=Reranker(reranker.model)), desk(64, seed=9)
    replies = [record["messages"][1]["content"] for record in records]
    bodies = [
        {"messages": record["messages"][:-2], "candidates": [*CANDIDATES, *replies[index : index + index % 5]]}
        for index, record in enumerate(records)
    ]
    with ThreadPoolExecutor(32) as pool:
        parallel = list(pool.map(lambda body: client.post("/rerank", json=body).json()["scores"], bodies))
    health = client.get("/health").json()
    assert health["batches"] < health["scored"] == health["requests"] == 64
    for body, scores in zip(bodies, parallel, strict=True):
        assert scores == close_to(reranker.score(**body))


def test_small_requests_answer_while_a_megabyte_is_being_scored(serve, gate):
    client = serve()
    large = BODY | {"messages": [*DATE_KNOWN, {"role": "tool", "content": "wait " + "row 17, " * 125_000}]}
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(client.post, "/rerank", json=large)
        wait_until(lambda: client.get("/health").json()["waiting"])
        assert client.post("/rerank", json=BODY).json()["best"] == 2
        assert not answer.done()
        gate.set()
    assert len(answer.result().json()["scores"]) == 3


def test_a_full_queue_answers_503_and_recovers(serve, gate):
    client, held = serve(max_queue=2), {"query": "wait", "documents": ["a"]}
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(client.post, "/rerank", json=held) for _ in range(2)]
        wait_until(lambda: client.get("/health").json()["waiting"] == 2)
        busy = client.post("/rerank", json=BODY)
        gate.set()
    assert (busy.status_code, busy.headers["Retry-After"]) == (503, "1")
    assert all(answer.result().is_success for answer in answers)
    assert client.post("/rerank", json=BODY).is_success


def test_a_request_that_breaks_the_model_fails_alone_and_is_not_quoted(serve, gate, monkeypatch, caplog):
    score = Reranker.details_many

    def fragile(self, requests):
        if any(request.messages[0].content == "poison" for request in requests):
            raise RuntimeError(requests)
        return score(self, requests)

    monkeypatch.setattr(Reranker, "details_many", fragile)
    client, answers = serve(), []
    with ThreadPoolExecutor(3) as pool:
        for query in ("wait", "poison", "fine"):
            answers.append(pool.submit(client.post, "/rerank", json={"query": query, "documents": ["a"]}))
            wait_until(lambda: client.get("/health").json()["waiting"] == len(answers))
        gate.set()
    assert [answer.result().status_code for answer in answers] == [200, 500, 200]
    assert "RuntimeError" in caplog.text and "poison" not in caplog.text


def test_bad_requests_are_refused_with_their_cause(serve):
    client = serve(max_megabytes=0.2, max_candidates=3)
    cases = [
        (b"{", 400, "not JSON"),
        (b'{"query": "\xe9"}', 400, "UTF-8"),
        (b"[]", 400, "JSON object"),
        (b"[" * 50_000, 400, "nested"),
        ({"messages": DATE_KNOWN}, 400, "candidates"),
        (BODY | {"candidates": []}, 400, "at least 1"),
        (BODY | {"candidates": [None]}, 400, "a candidate must be"),
        (BODY | {"query": "Hello"}, 400, "either"),
        (BODY | {"messages": [{"content": "Hello"}]}, 400, "message 1"),
        (BODY | {"top_n": -1}, 400, "top_n"),
        (BODY | {"candidates": ["a"] * 4}, 413, "--max-candidates"),
        (b" " * 300_000, 413, "--max-megabytes"),
        (iter([b" " * 50_000] * 6), 413, "--max-megabytes"),
    ]
    for body, status, cause in cases:
        answer = client.post("/rerank", content=json.dumps(body) if isinstance(body, dict) else body)
        assert answer.status_code == status and cause in answer.json()["error"]["message"], answer.text
    assert client.get("/health").json()["refused"] == len(cases)
    assert "--upstream" in client.post("/v1/chat/completions", json={}).text
    assert "--record" in client.post("/v1/feedback", json={}).text


def test_bodies_as_windows_and_javascript_write_them_are_read(serve):
    client, text = serve(), json.dumps(BODY, indent=1).replace("\n", "\r\n")
    answers = [client.post("/rerank", content=text.encode(code)).json() for code in ("utf-8", "utf-8-sig", "utf-16")]
    assert answers[0] == answers[1] == answers[2]
    halved = {"query": "Hi \ud83d", "documents": ["Hello \ud83d"], "return_documents": True}
    assert client.post("/rerank", content=json.dumps(halved)).json()["results"][0]["document"]["text"] == "Hello \ud83d"


def test_many_long_conversations_wait_their_turn_and_few_huge_ones_fill_the_queue(reranker):
    async def statuses(messages):
        scorer = Scorer(reranker, ServeConfig(max_queue=64), None, Metrics())
        request = Request.parse(messages, ["Where from?"])
        results = await asyncio.gather(*(scorer.details(*request) for _ in range(32)), return_exceptions=True)
        return Counter(getattr(result, "status", 200) for result in results)

    assert asyncio.run(statuses([{"role": "user", "content": "I need a flight to Oslo, on March 3."}] * 200)) == {
        200: 32
    }
    assert asyncio.run(statuses([{"role": "tool", "content": "x" * 3_000_000}])) == {200: 8, 503: 24}
