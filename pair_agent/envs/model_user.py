"""A user played by any OpenAI-compatible model, and judged by a function of your own."""

import os
import random
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from pair_agent.agent.remote import OpenAIGenerator
from pair_agent.config import Config
from pair_agent.envs.imports import import_object
from pair_agent.envs.protocol import Split
from pair_agent.errors import PairError

KEY_VARIABLE = "PAIR_USER_KEY"
END = "[END]"
_PROMPT = (
    "You are a customer who is writing to a company's assistant. Write only your own next message, and keep it short. "
    f"Give details when you are asked for them. Once you have what you came for, or give up, finish with {END}."
)
_GREETING = "Hello, how can I help?"
"""Only the user's model sees this. Many chat templates will not speak first."""
_GOALS_TO_SPLIT = 10


class ModelUserConfig(Config):
    model: str
    """The model that plays the user."""
    base_url: str | None = None
    """Its server. By default OpenAI's."""
    goals: list[str] = Field(min_length=1)
    """What users come for. An episode draws one. Of ten or more, a tenth each is kept for validation and test."""
    success: str
    """`file.py:function`, from this file's folder. It takes the messages and the goal, and gives the outcome."""
    prompt: str = _PROMPT
    """How the user behaves. The goal follows it."""
    system: str | None = None
    """The agent's system prompt."""
    max_turns: PositiveInt = 10
    """The user leaves after this many agent turns."""
    temperature: NonNegativeFloat | None = None
    max_tokens: PositiveInt | None = None
    workers: PositiveInt = 8
    """How many requests are sent at once."""


class ModelUsers:
    """This makes an episode of a seed, as an environment's class does."""

    def __init__(self, file: Path) -> None:
        try:
            self.config = config = ModelUserConfig.load(file)
        except PairError as error:
            raise PairError(f"In the environment {file}: {error}") from None
        self.workers, self.judge = config.workers, import_object(config.success, file.parent)
        # Always some key, or the generator would send this server the one that is meant for the agent's.
        key = os.environ.get(KEY_VARIABLE) or (None if config.base_url else os.environ.get("OPENAI_API_KEY")) or "none"
        self.generator = OpenAIGenerator(
            config.model, config.base_url, key, temperature=config.temperature, max_tokens=config.max_tokens
        )
        goals = random.Random(0).sample(distinct := sorted(set(config.goals)), len(distinct))
        held = len(goals) // _GOALS_TO_SPLIT
        self._goals = {"test": goals[:held], "validation": goals[held : 2 * held], "train": goals[2 * held :]}

    def __call__(self, seed: int, split: Split) -> "ModelUser":
        return ModelUser(self, random.Random(seed).choice(self._goals[split] or self._goals["train"]), seed)


class ModelUser:
    def __init__(self, users: ModelUsers, goal: str, seed: int) -> None:
        self._users = users
        self.goal = goal
        self._seed = seed
        self.messages = [{"role": "system", "content": users.config.system}] if users.config.system else []
        self._view = [{"role": "system", "content": f"{users.config.prompt}\n\nYour goal: {goal}"}]
        """This is the conversation as the user's model sees it, in which the agent is the user."""
        self.done = False
        self._turns = 0
        self._outcome: Any = None
        self._answer(_GREETING)

    @property
    def success(self) -> Any:
        if self._outcome is None:  # once only, as the function may ask a model too
            self._outcome = self._users.judge([dict(message) for message in self.messages], self.goal)
        return self._outcome

    def step(self, reply: str) -> None:
        self.messages.append({"role": "assistant", "content": reply})
        self._turns += 1
        self.done = self._answer(reply) or self._turns >= self._users.config.max_turns

    def _answer(self, heard: str) -> bool:
        """Add the user's next message, and say whether it is their last."""
        self._view.append({"role": "user", "content": heard or "(silence)"})
        text, ended, _ = self._users.generator.generate(self._view, seed=self._seed).texts[0].partition(END)
        self._view.append({"role": "assistant", "content": text})
        self.messages.append({"role": "user", "content": text.strip()})
        return bool(ended)
