import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pair_agent import PairError
from pair_agent.agent.agent import Agent
from pair_agent.agent.choice import choose, distinct
from pair_agent.agent.config import AgentConfig
from pair_agent.agent.generator import Draw
from pair_agent.agent.remote import OpenAIGenerator
from pair_agent.reward.scoring import Details
from tests.agent.conftest import ASKED_TWICE, DATE_KNOWN, USEFUL, call

JUNK = ["qzx vbn wrt", "kkj pplm xxoq zz"]


@pytest.fixture
def agent(reranker, upstream):
    return lambda **settings: Agent(reranker, OpenAIGenerator("m", upstream.url), **settings)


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
    choice = Agent(model_folder, tiny_llm, n=3).reply(DATE_KNOWN, max_tokens=4)
    assert choice.scores[choice.chosen] == max(choice.scores)
    assert choice.usage["completion_tokens"] == 12


def test_bad_input_costs_no_request(agent, upstream):
    for arguments in ([[{"content": "no role"}]], ["text"], [DATE_KNOWN, 0]):
        with pytest.raises(PairError):
            agent().reply(*arguments)
    with pytest.raises(PairError, match="needs --fallback-reply"):
        agent(fallback="reply")
    assert not upstream.bodies


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(0, 1), st.booleans()), min_size=1, max_size=6))
def test_no_poor_candidate_beats_a_sound_one_and_no_vetoed_one_goes_out_unflagged(rows):
    draw = Draw({"choices": [{"message": {"content": str(index)}} for index in range(len(rows))]})
    details = [Details(score=score, fit=fit, vetoed=vetoed) for score, fit, vetoed in rows]
    choice = choose(draw, distinct(draw), details, AgentConfig(min_fit=0.5))
    sound = [row.score for row in details if row.fit >= 0.5 and not row.vetoed]
    assert (choice.fallback is None) == bool(sound)
    assert not sound or details[choice.chosen].score == max(sound)
    assert details[choice.chosen].vetoed == choice.hand_off


def test_an_empty_reply_loses_whatever_its_score():
    draw = Draw({"choices": [{"message": {"content": None}}, {"message": {"content": "Yes."}}]})
    assert choose(draw, distinct(draw), [Details(score=1), Details(score=0)], AgentConfig()).text == "Yes."
