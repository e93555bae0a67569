"""Closing turns. They report an outcome and do not cause it, so they are no evidence that replies matter."""

import re
from collections.abc import Sequence

import numpy as np

from pair_agent.dialogue import Dialogue
from pair_agent.reward.text import Mask

_PLEASANTRY = re.compile(
    r"\b(good ?bye|bye|farewell|take care|you('re| are) (very |most )?welcome|my pleasure|no problem|all set"
    r"|(any|some)thing else|further (help|assistance|questions)|have an? \w+ (day|evening|night|weekend|trip|one)"
    r"|(glad|happy|pleased) (to|I|we|that|it)\b|thanks?( you)? for (contacting|calling|choosing|using|reaching)"
    r"|sorry (that )?(I|we) (could|was|were|can))",
    re.IGNORECASE,
)


def closing_turns(dialogues: Sequence[Dialogue]) -> Mask:
    """For each action: whether it is its dialogue's last, or part of the farewell that leads up to that.

    Where most dialogues are a single exchange, their one reply is the whole of the agent's work, and is not closing.
    """
    rows = [_closing(dialogue) for dialogue in dialogues]
    exchanges = 2 * sum(len(row) == 1 for row in rows) > len(rows)
    return np.array([closing and not (exchanges and len(row) == 1) for row in rows for closing in row], bool)


def _closing(dialogue: Dialogue) -> list[bool]:
    actions = dialogue.actions
    first = len(actions) - 1
    while first:
        before = dialogue.messages[actions[first - 1]]
        runs_on = actions[first - 1] + 1 == actions[first]
        if before.tool_calls or not (runs_on or _PLEASANTRY.search(before.content.replace("’", "'"))):
            break
        first -= 1
    return [turn >= first for turn in range(len(actions))]
