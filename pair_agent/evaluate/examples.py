"""The turns and dialogues that the page shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pair_agent.dialogue import Message
from pair_agent.evaluate.failures import worst_credited
from pair_agent.evaluate.scoring import ScoredTurns, at_odds
from pair_agent.evaluate.stats import successes
from pair_agent.reward.text import Floats

_MISTAKES, _DIALOGUES, _CONTEXT = 4, 6, 4


@dataclass(frozen=True)
class Mistake:
    where: str
    before: Sequence[Message]
    reply: Message
    score: float
    expected: float
    result: float
    rival: Message | None = None
    rival_score: float = np.nan


@dataclass(frozen=True)
class ShownMessage:
    message: Message
    turn: int | None = None
    score: float = np.nan
    credit: float = np.nan
    blamed: bool = False


@dataclass(frozen=True)
class ShownDialogue:
    id: str
    outcome: float | None
    judged: bool
    """This is true if the outcome is a language model's."""
    messages: list[ShownMessage]
    values: list[float]
    """This is V before each agent turn. It is empty without an outcome."""


@dataclass(frozen=True)
class Examples:
    overrated: list[Mistake]
    underrated: list[Mistake]
    outranked: list[Mistake]
    logged_scores: Floats
    other_scores: Floats


def choose_examples(scored: ScoredTurns) -> Examples:
    disagreement = np.where(scored.is_open, at_odds(scored), 0)
    went_worse = scored.sample.residuals[scored.actions] < 0
    scores = scored.pair.score
    return Examples(
        overrated=_worst(scored, disagreement * went_worse),
        underrated=_worst(scored, disagreement * ~went_worse),
        outranked=_worst(scored, scores.max(1) - scores[:, 0], with_rival=True),
        logged_scores=scores[:, 0],
        other_scores=scores[:, 1:].ravel(),
    )


def _worst(scored: ScoredTurns, badness: Floats, with_rival: bool = False) -> list[Mistake]:
    """Return the worst turns, and at most one of each dialogue."""
    sample = scored.sample
    order = np.argsort(-badness, kind="stable")[: (badness > 0).sum()]
    _, firsts = np.unique(sample.turns.dialogue_of[scored.actions[order]], return_index=True)
    mistakes = []
    for row in order[np.sort(firsts)[:_MISTAKES]]:
        action, scores = scored.actions[row], scored.pair.score[row]
        mistakes.append(
            Mistake(
                where=sample.describe(action),
                before=next(sample.prefixes([action]))[-_CONTEXT:],
                reply=sample.replies[action],
                score=scores[0],
                expected=sample.values[action],
                result=sample.targets[action],
                rival=sample.replies[scored.candidates[row, scores.argmax()]] if with_rival else None,
                rival_score=scores.max(),
            )
        )
    return mistakes


def choose_dialogues(scored: ScoredTurns, credit: Floats) -> list[ShownDialogue]:
    """Take the first dialogues, which are in random order: two that failed for each that did not."""
    sample = scored.sample
    failed = successes(sample.logs.outcomes)[scored.dialogues] == 0
    places = np.where(failed, failed.cumsum() / 2, (~failed).cumsum())
    shown = []
    for place in np.argsort(places, kind="stable")[:_DIALOGUES]:
        index = int(scored.dialogues[place])
        dialogue, outcome = sample.logs[index], sample.logs.outcomes[index]
        rows = np.flatnonzero(sample.turns.dialogue_of[scored.actions] == index)
        blamed = worst_credited(credit[rows]) if failed[place] else []
        messages = [ShownMessage(message) for message in dialogue.messages]
        for turn, (at, row) in enumerate(zip(dialogue.actions, rows, strict=True)):
            messages[at] = ShownMessage(
                dialogue.messages[at], turn + 1, scored.pair.score[row, 0], max(credit[row], 0), turn in blamed
            )
        has_values = sample.has_outcomes and np.isfinite(outcome)
        values = sample.values[scored.actions[rows]].tolist() if has_values else []
        shown.append(
            ShownDialogue(
                dialogue.id, None if np.isnan(outcome) else outcome, dialogue.outcome is None, messages, values
            )
        )
    return shown
