import json
from pathlib import Path

import pytest

from pair_agent import PairError
from pair_agent.agent import choice as choice_module
from pair_agent.agent.agent import Agent
from pair_agent.agent.remote import OpenAIGenerator
from tests.agent.conftest import ASKED_TWICE, DATE_KNOWN, USEFUL, call
from tests.agent.scripted import HANG
from tests.agent.test_refusals import REFUSALS

JUNK = ["qzx vbn wrt", "kkj pplm xxoq zz"]


@pytest.fixture
def agent(reranker, upstream):
    return lambda **settings: Agent(reranker, OpenAIGenerator("m", upstream.url), **{"always_n": True} | settings)


def test_the_best_distinct_candidate_is_chosen_with_every_score(agent, upstream, reranker):
    upstream.replies = [ASKED_TWICE, USEFUL, f" {ASKED_TWICE}\n", JUNK[0]]
    choice = agent(n=4).reply(DATE_KNOWN)
    assert (choice.text, choice.chosen, choice.fallback) == (USEFUL, 1, None)
    assert [candidate.samples for candidate in choice.candidates] == [[0, 2], [1], [3]]
    assert choice.scores == pytest.approx(reranker.score(DATE_KNOWN, [ASKED_TWICE, USEFUL, JUNK[0]]), abs=1e-3)


def test_tool_calls_are_candidates_and_equal_calls_are_one(agent, upstream):
    upstream.replies = [call('{"a": 1, "to": "Oslo"}', "1"), call('{"to":"Oslo","a":1}', "2"), call('{"to": "Rome"}')]
    choice = agent(n=3).reply(DATE_KNOWN, tools=[{"type": "function"}])
    assert len(set(choice.scores)) == len(choice.candidates) == 2
    assert choice.message["tool_calls"][0]["id"] in ("1", "call")
    assert upstream.bodies[0]["tools"] == [{"type": "function"}]


@pytest.mark.parametrize(
    ("setting", "text", "fallback"),
    [
        ({"min_fit": 0.1}, JUNK[0], "first"),
        ({"fallback": "first"}, JUNK[0], "first"),
        ({"fallback_reply": "Say again?"}, "Say again?", "reply"),
        ({"fallback": "hand-off", "fallback_reply": "One moment."}, "One moment.", "hand-off"),
    ],
)
def test_the_fallback_is_taken_only_if_every_candidate_is_poor(agent, upstream, setting, text, fallback):
    upstream.replies = [*JUNK, JUNK[0], USEFUL]
    poor, good = (agent(n=2, **setting).reply(DATE_KNOWN) for _ in range(2))
    assert (poor.text, poor.fallback, poor.hand_off) == (text, fallback, fallback == "hand-off")
    assert (good.text, good.fallback) == (USEFUL, None)


def test_an_unfamiliar_conversation_raises_the_hand_off_flag(agent, upstream):
    upstream.replies = ["Die Hauptstadt von Norwegen ist bekanntlich ziemlich teuer.", USEFUL]
    cautious = agent(n=1, fallback="hand-off", max_uncertainty=0.6)
    assert cautious.reply([{"role": "user", "content": "Wie viel kostet ein Bier in Skandinavien?"}]).hand_off
    assert not cautious.reply(DATE_KNOWN).hand_off


def test_folders_stand_for_both_models(model_folder, tiny_llm):
    choice = Agent(model_folder, tiny_llm, n=3).reply(DATE_KNOWN, max_tokens=4, seed=0)
    assert (choice.chosen, choice.reason, len(set(choice.scores))) == (0, "all_broken", 3)
    assert choice.usage["completion_tokens"] == 12


def test_bad_input_costs_no_request(agent, upstream):
    for arguments in ([[{"content": "no role"}]], ["text"], [DATE_KNOWN, 0]):
        with pytest.raises(PairError):
            agent().reply(*arguments)
    with pytest.raises(PairError, match="needs --fallback-reply"):
        agent(fallback="reply")
    assert not upstream.bodies


def test_list_content_scores_as_its_text_and_goes_out_as_it_came(agent, upstream, reranker):
    given = json.loads((Path(__file__).parents[1] / "serve/cases/agent_list_content.json").read_text())
    upstream.replies = [choice["message"] for choice in given["generator_choices"]]
    choice = agent(n=4).reply(given["messages"])
    bare = [reply["content"][1]["text"] for reply in upstream.replies]
    assert choice.scores == pytest.approx(reranker.score(given["messages"], bare), abs=1e-3)
    assert (choice.text, choice.message) == (bare[choice.chosen], upstream.replies[choice.chosen])


@pytest.mark.parametrize("settings", [{}, {"always_n": False}, {"fallback_reply": "Sorry?"}])
def test_a_model_of_chats_never_puts_talk_in_the_place_of_calls(agent, upstream, desk, settings):
    booking = agent(n=8, **settings)
    for number, record in enumerate(desk(12, seed=3)):
        # In every other trial the calls all differ, so that only their kind agrees.
        upstream.replies = [call(json.dumps({"seat": seat * (number % 2)})) for seat in range(7)]
        upstream.replies.insert(1 + number % 7, "Your booking is done.")
        upstream.dealt = 0
        assert booking.reply(record["messages"][:-2]).text != "Your booking is done."


def test_a_lone_refusal_does_not_displace_answers_nor_the_reverse(agent, upstream):
    eight = agent(n=8)
    for start, refusal in enumerate(REFUSALS):
        upstream.replies = [USEFUL, *(REFUSALS * 2)[start : start + 7]]
        assert eight.reply(DATE_KNOWN).text != USEFUL
        upstream.replies = [*(f"The answer is {number} light years." for number in range(7)), refusal]
        assert eight.reply([{"role": "user", "content": "How far away is Vega?"}]).text != refusal


def test_a_rule_vetoes_a_candidate_and_one_that_fails_vetoes_all(agent, upstream, caplog):
    upstream.replies, seen = [USEFUL, ASKED_TWICE], []

    def no_counting(messages, reply):
        seen.append(messages)
        return "many" in reply["content"]

    assert agent(n=2, veto=no_counting).reply(DATE_KNOWN).text == ASKED_TWICE
    assert seen == [DATE_KNOWN] * 2
    choice = agent(n=2, veto=lambda messages, reply: int(reply["content"])).reply(DATE_KNOWN)
    assert (choice.message["content"], choice.chosen, choice.reason, choice.hand_off) == ("", None, "all_vetoed", True)
    assert "ValueError" in caplog.text and "flying" not in caplog.text
    with pytest.raises(PairError, match="plain function"):
        agent(veto="rules.py:check")


def test_drawing_stops_at_a_score_that_is_good_enough_and_doubles_until_then(reranker, upstream, monkeypatch):
    good, bad = reranker.score(DATE_KNOWN, [USEFUL, JUNK[0]])
    monkeypatch.setattr(choice_module, "good_enough_score", lambda _: (good + bad) / 2)
    agent = Agent(reranker, OpenAIGenerator("m", upstream.url), n=8)
    for place, rounds in ((0, [1]), (1, [1, 1]), (2, [1, 1, 2]), (7, [1, 1, 2, 4])):
        upstream.replies, upstream.dealt, upstream.bodies = [f"{JUNK[0]} {'zq' * i}" for i in range(8)], 0, []
        upstream.replies[place] = USEFUL
        choice = agent.reply(DATE_KNOWN, seed=5)
        assert choice.text == USEFUL and choice.usage["total_tokens"] == 13 * len(rounds)
        assert [body.get("n", 1) for body in upstream.bodies] == rounds
        assert len({body["seed"] for body in upstream.bodies}) == len(rounds)


@pytest.mark.parametrize("fault", [HANG, (500, {})])
def test_a_later_round_that_hangs_or_fails_leaves_the_earlier_samples(reranker, upstream, monkeypatch, fault):
    monkeypatch.setattr(choice_module, "good_enough_score", lambda _: 99)
    upstream.faults = [None, fault]
    generator = OpenAIGenerator("m", upstream.url, timeout=600, retries=0, straggler_seconds=0.1)
    assert Agent(reranker, generator).reply(DATE_KNOWN).text == "Hello."
    assert len(upstream.bodies) == 2


def test_where_there_are_tools_a_first_sample_that_only_talks_does_not_end_the_drawing(reranker, upstream, monkeypatch):
    monkeypatch.setattr(choice_module, "good_enough_score", lambda _: -99)
    upstream.replies = ["Your booking is done.", *[call("{}")] * 7]
    choice = Agent(reranker, OpenAIGenerator("m", upstream.url)).reply(DATE_KNOWN, tools=[{"name": "find"}])
    assert choice.message["tool_calls"] and upstream.dealt == 4
