import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pair_agent.agent.choice import Option, Policy, Selection, choose_texts, decide, good_enough_score, samples_wanted
from pair_agent.agent.config import AgentConfig
from pair_agent.agent.generator import Draw
from pair_agent.envs.agents import customers, play, reranked_by
from pair_agent.envs.config import SimulateConfig
from pair_agent.logs.messages import parse_messages
from pair_agent.reward.scoring import Details
from tests.agent.conftest import ASKED_TWICE, DATE_KNOWN, USEFUL, call


def details(score, **others):
    return Details({"score": score, "advantage": 0, "fit": 0.5, "uncertainty": 0.1} | others)


def option(kind, votes, score, **others):
    return Option(kind, votes, details(score, **others))


def selected(messages, rows, good_enough=None, **config):
    selection = Selection(Policy(AgentConfig(**config), good_enough=good_enough), [])
    selection.add({"message": {"content": each} if isinstance(each, str) else each} for each in messages)
    selection.set_details(rows)
    return selection


@pytest.mark.parametrize(
    ("options", "decision"),
    [
        ([option("text", 3, -9)], (0, "only")),
        ([option("text", 1, 0), option("text", 1, 0.01)], (0, "first")),
        ([option("text", 1, 0), option("text", 1, 0.3), option("text", 1, 0.2)], (1, "better")),
        ([option("text", 1, 0.3), option("text", 7, 0)], (1, "commonest")),
        ([option("text", 1, 3), option("text", 7, 0)], (0, "better")),
        ([option("call", 2, 0), *[option("text", 1, 0)] * 3], (1, "commonest")),
        ([option("call", 7, -3, known=True, fit=0), option("text", 1, 0)], (1, "better")),
        ([option("call", 7, -3, known=False), option("text", 1, 0)], (0, "commonest")),
        ([option("call", 7, -3, uncertainty=0.9), option("text", 1, 0)], (0, "commonest")),
        ([option("call", 7, -3, fit=0.05), option("text", 1, 0)], (0, "commonest")),
        ([option("text", 1, 0), option("call", 1, 3, known=False)], (0, "first")),
        ([option("text", 2, -5), option("refusal", 1, 5)], (0, "commonest")),
        ([option("text", 1, 5), option("refusal", 1, -5), option("refusal", 1, -5)], (1, "commonest")),
    ],
)
def test_the_default_stands_unless_a_model_that_knows_clearly_prefers_another(options, decision):
    assert decide(options) == decision


def test_equal_answers_merge_whatever_was_thought_and_equal_calls_vote_together():
    thought = selected(["<think>a</think>Yes.", "Yes.", "<think>b</think>\n\nYes."], [details(0)]).choose()
    assert (thought.text, thought.message["content"]) == ("Yes.", "<think>a</think>Yes.")
    assert thought.candidates[0].samples == [0, 1, 2]
    calls = [call('{"to": "Rome"}'), *(call('{"to": "Oslo"}') | {"content": text} for text in ("Sure.", "Checking."))]
    choice = selected(calls, [details(0)] * 3).choose()
    assert (choice.chosen, choice.reason) == (1, "commonest")


def test_one_unreadable_sample_leaves_the_others_ranked():
    nameless = {"tool_calls": [{"function": {"arguments": "{}"}}]}
    assert selected([nameless, "Bad.", "Good."], [details(9), details(0), details(1)]).choose().text == "Good."


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(0, 1), st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_no_vetoed_candidate_goes_out_and_no_poor_or_broken_one_beats_a_sound_one(rows):
    messages = [call(f"{{{index}") if row[3] else f"Reply {index}" for index, row in enumerate(rows)]
    scored = [details(score, fit=fit, vetoed=vetoed) for score, fit, vetoed, _ in rows]
    choice = selected(messages, scored, min_fit=0.5).choose()
    sound = {index: score for index, (score, fit, *faults) in enumerate(rows) if fit >= 0.5 and not any(faults)}
    assert (choice.fallback is None) == bool(sound)
    assert not sound or sound[choice.chosen] >= max(sound.values()) - 0.05001
    assert (choice.chosen is None) == choice.hand_off == all(row.vetoed for row in scored)
    assert choice.text == "" if choice.chosen is None else not scored[choice.chosen].vetoed


@pytest.mark.parametrize(
    ("texts", "scores", "good_enough", "more"),
    [
        ("", [], 0, 1),
        ("", [], None, 2),
        ("a", [0.1], 0, 0),
        ("a", [-1], 0, 1),
        ("aa", [-1], 0, 2),
        ("aaaa", [-1], 0, 0),
        ("abab", [-1, -1], 0, 2),
        ("aa", [-1], None, 0),
        ("ab", [5, 5], None, 2),
    ],
)
def test_more_samples_are_drawn_only_in_doubt_and_up_to_the_ceiling(texts, scores, good_enough, more):
    assert samples_wanted(selected(texts, list(map(details, scores)), good_enough, n=6), len(texts)) == more


def test_the_score_that_is_good_enough_comes_from_held_out_scores():
    assert good_enough_score([]) is None
    assert good_enough_score([0] * 60 + [3] * 40) == good_enough_score([0] * 40 + [3] * 60) == 1


def test_a_simulated_language_model_loses_its_cut_off_samples_too(reranker):
    choices = [{"message": {"content": USEFUL}, "finish_reason": "length"}, {"message": {"content": ASKED_TWICE}}]
    rows = [Draw({"choices": choices}).texts, [USEFUL, ASKED_TWICE]]
    assert choose_texts(reranker, [parse_messages(DATE_KNOWN)] * 2, rows) == [1, 0]


def test_in_the_simulator_the_rule_gains_what_the_highest_score_does(reranker):
    def highest(bookings, candidates):
        rows = reranker.score_many(zip((booking.messages for booking in bookings), candidates, strict=True))
        return [scores.index(max(scores)) for scores in rows]

    test = SimulateConfig(dialogues=100, seed=11)
    by_rule, by_score = (play(list(customers(test)), "flawed", each, 5) for each in (reranked_by(reranker), highest))
    assert by_rule >= by_score - 0.02 > play(list(customers(test)), "flawed") + 0.2
