"""Single turns from logged prefixes, for those who have logs and no user to answer."""

import random
from dataclasses import dataclass

import numpy as np

from pair_agent.dialogue import Message
from pair_agent.envs.protocol import Environment, Split
from pair_agent.errors import PairError
from pair_agent.logs.corpus import SPLITS, Logs


@dataclass
class _OneTurn:
    messages: list[Message]
    done: bool = False
    success: None = None

    def step(self, reply: str) -> None:
        self.messages.append(Message("agent", reply))
        self.done = True


def logged_prefixes(logs: Logs) -> Environment:
    """An episode is what preceded one agent turn of a dialogue in that split. It has no outcome."""
    members = {split: np.flatnonzero(logs.splits == split) for split in SPLITS}
    if not len(members["validation"]) and not len(members["test"]):
        raise PairError("These logs have no held-out dialogue to check the policy on. Raise --validation-share.")

    def make(seed: int, split: Split) -> _OneTurn:
        rng = random.Random(seed)
        pool = next(members[name] for name in (split, "validation", "test") if len(members[name]))
        dialogue = logs[pool[rng.randrange(len(pool))]]
        return _OneTurn(list(dialogue.messages[: rng.choice(dialogue.actions)]))

    return Environment("logged", make, judged=False)
