import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from pair_agent import load_logs, train
from pair_agent.envs.agents import customers, sample
from pair_agent.envs.config import SimulateConfig
from pair_agent.logs.messages import to_openai
from pair_agent.logs.store import read_recorded
from pair_agent.serve.experiment import HEADER, assigned_arm
from tests.agent.conftest import ASKED_TWICE, DATE_KNOWN, USEFUL
from tests.serve.conftest import PAIR, launched
from tests.serve.test_reranking import BODY, wait_until


def test_the_held_out_share_is_right_and_only_grows():
    def held_out(share, seed=0):
        return {name for name in map(str, range(5000)) if assigned_arm(name, share, seed) == "held_out"}

    assert 430 < len(held_out(0.1)) < 570
    assert set() == held_out(0) < held_out(0.1) < held_out(0.2) and len(held_out(1)) == 5000
    assert len(held_out(0.1) & held_out(0.1, seed=1)) < 90


def test_a_held_out_conversation_is_left_alone_and_stays_so_under_new_settings(serve, upstream, tmp_path):
    upstream.replies = [ASKED_TWICE, USEFUL]
    settings = {"upstream": upstream.url, "n": 2, "temperature": 1, "record": tmp_path / "log.sqlite"}
    before, after = serve(holdout=1, **settings), serve(holdout=0, **settings)
    ask = {"model": "m", "messages": DATE_KNOWN}
    first = before.post("/v1/chat/completions", json=ask, headers={HEADER: "old"})
    assert upstream.bodies == [ask] and first.json()["choices"][0]["message"]["content"] == ASKED_TWICE
    old, new = (after.post("/rerank", json=BODY, headers={HEADER: name}).json() for name in ("old", "new"))
    assert (old["arm"], old["best"], [result["index"] for result in old["results"]]) == ("held_out", 0, [0, 1, 2])
    assert (new["arm"], new["best"]) == ("reranked", 2)
    recorded = [(row.arm, row.holdout, row.dialogue.messages[-1].text) for row in read_recorded(settings["record"])]
    assert recorded == [("held_out", 1, ASKED_TWICE), ("reranked", 0, USEFUL)]


def test_only_hold_out_and_recording_need_the_header_and_only_recording_writes(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert serve().post("/rerank", json=BODY).is_success
    client = serve(holdout=0.1)
    assert HEADER in client.post("/rerank", json=BODY).json()["message"]
    assert client.post("/rerank", json=BODY, headers={HEADER: "c"}).is_success
    assert not list(tmp_path.iterdir())
    assert serve(record="log.sqlite").post("/rerank", json=BODY).status_code == 400


def test_what_the_proxy_records_is_the_true_conversation_and_trains(serve, upstream, tmp_path, quick):
    client = serve(upstream=upstream.url, n=3, holdout=0.5, record=(path := tmp_path / "log.sqlite"))
    bookings = list(customers(SimulateConfig(dialogues=8)))
    for booking in bookings:
        client.headers[HEADER] = booking.dialogue().id
        while not booking.done:
            upstream.replies = sample("flawed", booking, 3)
            window = [*map(to_openai, booking.messages[-3:])]
            completion = client.post("/v1/chat/completions", json={"model": "m", "messages": window}).json()
            booking.step(completion["choices"][0]["message"]["content"])
        closing = [*map(to_openai, booking.messages[-2:])]
        assert client.post("/v1/feedback", json={"outcome": booking.success, "messages": closing}).is_success
    assert list(load_logs(path)) == [booking.dialogue() for booking in bookings]
    assert {row.arm for row in read_recorded(path)} == {"reranked", "held_out"}
    assert train(path, tmp_path / "model", quick(epochs=1)).training_dialogues > 3


def test_feedback_that_would_be_lost_is_refused(serve, tmp_path):
    client = serve(record=tmp_path / "log.sqlite")
    client.post("/rerank", json=BODY, headers={HEADER: "café".encode()})
    for body, status in [
        ('{"conversation_id": "other", "outcome": 1}', 404),
        ('{"conversation_id": "café", "outcom": 1}', 400),
        ('{"conversation_id": "café", "outcome": NaN}', 400),
        ('{"conversation_id": "café"}', 400),
        ('{"outcome": 1}', 400),
        ('{"conversation_id": "café", "outcome": 0, "satisfaction": 2}', 200),
    ]:
        assert client.post("/v1/feedback", content=body).status_code == status, body
    (recorded,) = read_recorded(tmp_path / "log.sqlite")
    assert (recorded.dialogue.outcome, recorded.measures) == (0, {"satisfaction": 2})


def test_a_broken_store_costs_no_reply_and_acknowledges_no_outcome(serve, tmp_path):
    client = serve(record=(path := tmp_path / "log.sqlite"))
    client.headers[HEADER] = "c"
    path.unlink()
    assert client.post("/rerank", json=BODY).json()["best"] == 2
    assert client.post("/v1/feedback", json={"outcome": 1}).status_code == 503
    assert client.get("/health").json()["store_failures"] == 3


@pytest.mark.slow
def test_every_acknowledged_outcome_survives_kill_9(model_folder, tmp_path):
    path, acknowledged, numbers = tmp_path / "log.sqlite", {}, itertools.count()

    def converse(url):
        with httpx.Client(base_url=url, timeout=60) as client, suppress(httpx.TransportError):
            for number in numbers:
                client.headers[HEADER] = f"c{number}"
                client.post("/rerank", json=BODY)
                if client.post("/v1/feedback", json={"outcome": number}).is_success:
                    acknowledged[f"c{number}"] = number

    for enough in (60, 120):  # the second server opens what the first left
        with ThreadPoolExecutor(8) as pool, launched(PAIR, "serve", model_folder, "--port", 0, "--record", path) as run:
            for _ in range(8):
                pool.submit(converse, run[1])
            wait_until(lambda enough=enough: len(acknowledged) >= enough)
        assert run[0].returncode == -9
        assert acknowledged.items() <= {dialogue.id: dialogue.outcome for dialogue in load_logs(path)}.items()
    assert f"record: {path}" in path.with_name("log.sqlite.settings.yaml").read_text()
