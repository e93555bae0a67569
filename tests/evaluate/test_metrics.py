import numpy as np
import pytest

from benchmarks.eval_signal import with_outcomes
from pair_agent import load_logs
from pair_agent.dialogue import Dialogue, Message, ToolCall
from pair_agent.envs.agents import simulate
from pair_agent.envs.config import SimulateConfig
from pair_agent.evaluate.config import EvalConfig
from pair_agent.evaluate.held_out import closing_turns
from pair_agent.evaluate.metrics import MARGIN, agreement, beyond_prefix, rivals, selection
from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.scoring import score_turns
from pair_agent.evaluate.stats import correlation


def test_a_reply_gets_no_credit_for_repeating_what_the_prefix_told(reranker):
    logs = load_logs(with_outcomes("domain", list(simulate(SimulateConfig(dialogues=120))), seed=0))
    sample = Sample.draw(logs, np.ones(len(logs), bool), reranker, EvalConfig())
    scored = score_turns(reranker, sample, sample.chosen, seed=0, width=2)
    echoes = (
        np.array([any(word in reply.text for word in ("night", "guest", "stay")) for reply in sample.replies]) * 1.0
    )
    assert correlation(echoes, sample.targets, sample.clusters).low > 0.3
    assert beyond_prefix(scored, echoes, scored.is_open).low < MARGIN


def test_a_tie_is_a_share_of_a_hit():
    assert selection(np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0]]), np.arange(3)).value == pytest.approx(0.5)


def test_rivals_are_compared_within_their_prefix_only():
    prefixes = np.array([1, 1, 1, 2, 2, 3, 3, 4, 4, 5])
    replies = np.array([1, 2, 3, 4, 5, 6, 7, 8, 8, 9])
    ratings = np.array([1, 2, 3, 4, 5, 2, 2, 1, 5, np.nan])
    scores = np.array([0, 2, 1, 7, 7, 0, 1, 0, 1, 9.0])
    groups = rivals(prefixes, replies, ratings)
    assert [group.tolist() for group in groups] == [[0, 1, 2], [3, 4]]
    result = agreement(scores, ratings, groups, replies, prefixes)
    assert result.pairwise_within_prefix.value == pytest.approx((2 / 3 + 0.5) / 2)
    assert result.spearman_within_prefix.value == pytest.approx((0.5 + 0) / 2)


def dialogue(*replies):
    messages = [each for reply in replies for each in (Message("user", "ok"), Message("agent", reply))]
    return Dialogue("", tuple(messages))


def test_closing_turns_are_the_last_and_the_farewell_before_it():
    logs = [dialogue("Happy to help. Where to?", "When?", "Anything else?", "Ciao"), dialogue("When?", "Done")]
    assert closing_turns(logs).tolist() == [False, False, True, True, False, True]


def test_a_farewell_in_two_messages_is_closing_and_a_tool_call_is_not():
    call = Message("agent", "", (ToolCall("refund", "{}"),))
    messages = (Message("user", "Hola"), call, Message("agent", "Resuelto."), Message("agent", "Adiós."))
    assert closing_turns([Dialogue("", messages)]).tolist() == [False, True, True]


def test_a_lone_reply_is_closing_unless_the_logs_are_single_exchanges():
    assert closing_turns([dialogue("a"), dialogue("a", "b"), dialogue("a", "b")])[0]
    assert not closing_turns([dialogue("a"), dialogue("b"), dialogue("a", "b")])[0]
