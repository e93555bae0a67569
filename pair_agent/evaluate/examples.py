"""The turns and dialogues that the page shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from pair_agent.dialogue import Message
from pair_agent.evaluate.scoring import ScoredTurns
from pair_agent.evaluate.stats import centred
from pair_agent.reward.text import Floats

_ERRORS, _DIALOGUES, _CONTEXT = 4, 6, 4


@dataclass(frozen=True)
class Error:
    dialogue: str
    turn: int
    context: Sequence[Message]
    reply: Message
    score: float
    value: float
    target: float
    rival: Message | None = None
    rival_score: float = np.nan


@dataclass(frozen=True)
class Line:
    message: Message
    turn: int | None = None
    score: float = np.nan
    rank: float = np.nan
    """From 0 to 1, among the scores of all held-out turns."""


@dataclass(frozen=True)
class Story:
    dialogue: str
    outcome: float | None
    lines: list[Line]
    values: list[float]
    """V before each agent turn. Empty without outcomes."""
    lost_at: int | None
    """In a dialogue that ended worse than expected, the turn after which V fell most."""


@dataclass(frozen=True)
class Examples:
    praised: list[Error]
    blamed: list[Error]
    outranked: list[Error]
    stories: list[Story]
    logged_scores: Floats
    other_scores: Floats


def at_odds(scored: ScoredTurns) -> Floats:
    """For each turn, how far the model's opinion and the outcome's surprise point opposite ways. NaN is unknown."""
    return -centred(scored.pair.predictor[:, 0]) * scored.sample.residuals[scored.actions]


def choose_examples(scored: ScoredTurns) -> Examples:
    odds, scores = np.where(scored.is_open, at_odds(scored), 0), scored.pair.score
    failed = scored.sample.residuals[scored.actions] < 0
    return Examples(
        _worst(scored, odds * failed),
        _worst(scored, odds * ~failed),
        _worst(scored, scores.max(1) - scores[:, 0], with_rival=True),
        _stories(scored),
        scores[:, 0],
        scores[:, 1:].ravel(),
    )


def _worst(scored: ScoredTurns, badness: Floats, with_rival: bool = False) -> list[Error]:
    """One from a dialogue at most."""
    sample, errors = scored.sample, []
    order = np.argsort(-badness, kind="stable")[: (badness > 0).sum()]
    firsts = np.unique(sample.turns.dialogue_of[scored.actions[order]], return_index=True)[1]
    for row in order[np.sort(firsts)[:_ERRORS]]:
        action, scores = scored.actions[row], scored.pair.score[row]
        errors.append(
            Error(
                sample.logs.ids[sample.turns.dialogue_of[action]],
                sample.turn_numbers[action] + 1,
                next(sample.prefixes([action]))[-_CONTEXT:],
                sample.replies[action],
                scores[0],
                sample.values[action],
                sample.targets[action],
                sample.replies[scored.candidates[row, scores.argmax()]] if with_rival else None,
                scores.max(),
            )
        )
    return errors


def _stories(scored: ScoredTurns) -> list[Story]:
    """The first dialogues, which are in random order: two that ended worse than expected for each that did not."""
    sample, stories = scored.sample, []
    lost = sample.has_outcomes & (sample.residuals[sample.turns.action_starts[scored.dialogues]] < 0)
    places = np.where(lost, lost.cumsum() / 2, (~lost).cumsum())
    ranks = (rankdata(scored.pair.score[:, 0]) - 0.5) / len(scored.actions)
    for place in np.argsort(places, kind="stable")[:_DIALOGUES]:
        dialogue = sample.logs[scored.dialogues[place]]
        rows = np.flatnonzero(sample.turns.dialogue_of[scored.actions] == scored.dialogues[place])
        lines = [Line(message) for message in dialogue.messages]
        for turn, (index, row) in enumerate(zip(dialogue.actions, rows, strict=True), 1):
            lines[index] = Line(dialogue.messages[index], turn, scored.pair.score[row, 0], ranks[row])
        actions = scored.actions[rows]
        values = sample.values[actions].tolist() if sample.has_outcomes and dialogue.outcome is not None else []
        # The step from the last V to the outcome is left out, as it is the largest in nearly every failure.
        lost_at = int(np.diff(values).argmin()) + 1 if lost[place] and len(values) > 1 else None
        if lost_at and values[lost_at] >= values[lost_at - 1]:
            lost_at = None
        stories.append(Story(dialogue.id, dialogue.outcome, lines, values, lost_at))
    return stories
