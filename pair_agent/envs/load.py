"""From what a user types after `--env` to an environment."""

import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from pair_agent.dialogue import Message
from pair_agent.envs.booking import Booking
from pair_agent.envs.config import Domain
from pair_agent.envs.imports import import_object
from pair_agent.envs.protocol import Environment, Split
from pair_agent.errors import PairError
from pair_agent.logs.corpus import SPLITS, Logs

DOMAINS: dict[str, Domain] = {"booking": "both", "flights": "flights", "hotels": "hotels"}
"""These name the simulator. With `-unseen` after one, its customers use the phrasings kept for evaluation."""


def load_environment(name: str) -> Environment:
    """Load the simulator by name, `file.py:Class`, `package.module:Class`, or the YAML of a model-played user."""
    if domain := DOMAINS.get(name.removesuffix("-unseen")):
        return Environment(name, partial(Booking, domain=domain, unseen=name.endswith("-unseen")))
    if name.lower().endswith((".yaml", ".yml")):
        from pair_agent.envs.model_user import ModelUsers

        return Environment(name, ModelUsers(Path(name).expanduser()))
    if ":" in name:
        return Environment(name, import_object(name))
    raise PairError(
        f"There is no environment {name!r}. Give {', '.join(DOMAINS)}, your own class as file.py:Class or "
        "package.module:Class, or the .yaml file of a user played by a model."
    )


@dataclass
class _OneTurn:
    messages: list[Message]
    done: bool = False
    success: None = None

    def step(self, reply: str) -> None:
        self.messages.append(Message("agent", reply))
        self.done = True


def logged_prefixes(logs: Logs) -> Environment:
    """Make an environment in which an episode is one reply to a logged prefix of that split, without an outcome."""
    members = {split: np.flatnonzero(logs.splits == split) for split in SPLITS}
    if not len(members["validation"]) and not len(members["test"]):
        raise PairError("These logs have no held-out dialogue to check the policy on. Raise --validation-share.")

    def make(seed: int, split: Split) -> _OneTurn:
        rng = random.Random(seed)
        pool = next(members[name] for name in (split, "validation", "test") if len(members[name]))
        dialogue = logs[pool[rng.randrange(len(pool))]]
        return _OneTurn(list(dialogue.messages[: rng.choice(dialogue.actions)]))

    return Environment("logged", make, judged=False)
