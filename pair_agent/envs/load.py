"""From what a user types after `--env` to an environment."""

import random
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pair_agent.dialogue import Message
from pair_agent.envs.booking import Booking
from pair_agent.envs.config import Domain
from pair_agent.envs.imports import import_object
from pair_agent.envs.protocol import Environment, Split, as_action
from pair_agent.envs.tool_booking import ToolBooking
from pair_agent.errors import PairError
from pair_agent.logs.corpus import SPLITS, Logs

DOMAINS: dict[str, Domain] = {"booking": "both", "flights": "flights", "hotels": "hotels"}
"""These name the simulator. With `-tools` after one, the agent books through tools. With `-unseen` at the end, the
customers use the phrasings kept for evaluation."""


def simulator_settings(name: str) -> dict[str, Any]:
    """Return the settings of `pair simulate` that an environment's name stands for, or none if it is another's."""
    match = re.fullmatch(rf"({'|'.join(DOMAINS)})(-tools)?(-unseen)?", name)
    return {"domain": DOMAINS[match[1]], "tools": bool(match[2]), "unseen": bool(match[3])} if match else {}


def load_environment(name: str) -> Environment:
    """Load the simulator by name, `file.py:Class`, `package.module:Class`, or the YAML of a model-played user."""
    if settings := simulator_settings(name):
        simulator = ToolBooking if settings.pop("tools") else Booking
        return Environment(name, partial(simulator, **settings))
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
    tools: list[str]
    done: bool = False
    success: None = None
    takes_calls: bool = True
    """PAIR must score a call as a call, also where the logs list no tools."""

    def step(self, reply: Any) -> None:
        self.messages.append(as_action(reply))
        self.done = True


def logged_prefixes(logs: Logs, tools: tuple[str, ...] = (), usable: NDArray[np.bool_] | bool = True) -> Environment:
    """Make an environment in which an episode is one reply to a logged prefix of that split, without an outcome.

    `tools` are offered in the dialogues that list none. `usable` says which dialogues may be drawn.
    """
    members = {split: np.flatnonzero((logs.splits == split) & usable) for split in SPLITS}
    if not len(members["validation"]) and not len(members["test"]):
        raise PairError("These logs have no held-out dialogue to check the policy on. Raise --validation-share.")

    def make(seed: int, split: Split) -> _OneTurn:
        rng = random.Random(seed)
        pool = next(members[name] for name in (split, "validation", "test") if len(members[name]))
        dialogue = logs[pool[rng.randrange(len(pool))]]
        return _OneTurn(list(dialogue.messages[: rng.choice(dialogue.actions)]), list(dialogue.tools or tools))

    return Environment("logged", make, judged=False)
