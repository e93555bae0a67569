import pytest

from pair_agent.dialogue import Dialogue, Message
from pair_agent.finetune.guard import HackingGuard
from pair_agent.finetune.run import ppo


def test_a_deliberately_wrong_reward_model_trips_the_guard(settings, taste, history, tmp_path, capsys):
    summary = ppo(tmp_path, settings(pair=taste(wrong=True), pair_weight=2, pair_final_share=1, check_episodes=96))
    rows = history(tmp_path)
    tripped = next(row for row in rows if "guard" in row)
    assert (tripped["lambda"], rows[tripped["iteration"] + 1]["lambda"]) == (2, 1)
    assert "while true success fell" in tripped["guard"] and tripped["guard"] in capsys.readouterr().err
    assert rows[-1]["held_out"]["pair_score"] > rows[0]["held_out"]["pair_score"]
    # True success picks the checkpoint, so the hacked policy is not the result.
    assert summary.chosen_at_episodes == 0 and summary.success_after == summary.success_before > 0.15


def check(successes, scores):
    """100 dialogues whose turns each say their own score."""
    return [Dialogue("", tuple(Message("agent", str(s)) for s in scores), float(i < successes)) for i in range(100)]


def score(dialogues):
    return [[float(message.content) for message in dialogue.messages] for dialogue in dialogues]


@pytest.mark.parametrize(
    ("successes", "scores", "share"),
    [
        pytest.param(30, [0, 0], 0.5, id="higher scores, less success"),
        pytest.param(30, [-1.5], 0.5, id="a higher total by leaving early"),
        pytest.param(30, [-2, -2], 1, id="PAIR agrees that it is worse"),
        pytest.param(55, [0, 0], 1, id="a fall within chance"),
        pytest.param(90, [0, 0], 1, id="both rise"),
    ],
)
def test_it_trips_only_when_pair_and_success_part_ways(successes, scores, share):
    guard = HackingGuard()
    guard.check(check(60, [-1, -1]), score)
    assert bool(guard.check(check(successes, scores), score)) == (share < 1)
    assert guard.share == share


def test_a_slow_decline_is_caught():
    guard = HackingGuard()
    reasons = [guard.check(check(80 - 5 * step, [step]), score) for step in range(4)]
    assert [bool(reason) for reason in reasons] == [False, False, False, True]
