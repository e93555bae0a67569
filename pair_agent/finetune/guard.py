"""The guard against reward hacking, which goes by true success on held-out episodes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pair_agent.dialogue import Dialogue
from pair_agent.logs.corpus import pack, unpack

_STANDARD_ERRORS = 2
"""How far success must fall for that not to be luck."""

Scorer = Callable[[Sequence[Dialogue]], list[list[float]]]


class HackingGuard:
    """Halves lambda whenever PAIR likes the policy more than it liked the most successful one, and success is down.

    That policy's dialogues are kept and scored anew, so that a refreshed PAIR is never compared with an older one.
    """

    def __init__(self) -> None:
        self.share = 1.0
        """Of the scheduled lambda."""
        self.best: list[Dialogue] = []

    def check(self, dialogues: Sequence[Dialogue], score: Scorer) -> str | None:
        """Given the held-out episodes of a check, the reason for which lambda was lowered, if it was."""
        then, now = (np.array([each.outcome for each in group]) for group in (self.best, dialogues))
        if not self.best or now.mean() >= then.mean():
            self.best = list(dialogues)
            return None
        if then.mean() - now.mean() <= _STANDARD_ERRORS * math.sqrt((then.var() + now.var()) / len(now)):
            return None
        scores = score(self.best), score(dialogues)
        # A dialogue's total can rise while its turns get worse: by having fewer of them, or more.
        for unit, mean in (("a turn", mean_score), ("a dialogue", _mean_total)):
            before, after = map(mean, scores)
            if after > before:
                self.share /= 2
                return (
                    f"PAIR's score rose from {before:.2f} to {after:.2f} {unit} while true success fell from "
                    f"{then.mean():.3f} to {now.mean():.3f}. The policy may be exploiting PAIR, so lambda is halved."
                )
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"share": self.share, "best": to_state(self.best)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.share, self.best = state["share"], from_state(state["best"])


def mean_score(scores: Sequence[Sequence[float]]) -> float:
    return float(np.concatenate(scores).mean())


def _mean_total(scores: Sequence[Sequence[float]]) -> float:
    return sum(map(sum, scores)) / len(scores)


def to_state(dialogues: Sequence[Dialogue]) -> list[Any]:
    return [(each.id, pack(each.messages), each.outcome) for each in dialogues]


def from_state(rows: list[Any]) -> list[Dialogue]:
    return [Dialogue(name, unpack(messages), outcome) for name, messages, outcome in rows]
