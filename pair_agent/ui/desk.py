"""The demo's booking desk consists of a script for its language model, and a PAIR model that judges it."""

from pathlib import Path

from pydantic import BaseModel
from xxhash import xxh3_64_hexdigest

from pair_agent.agent.generator import Generator
from pair_agent.dialogue import Message, Record
from pair_agent.files import cache_folder
from pair_agent.progress import say
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.io import MANIFEST
from pair_agent.reward.train import train
from pair_agent.ui.config import TEMPERATURE, ChatConfig
from pair_agent.ui.desk_logs import book, typed_logs

_DIALOGUES = 6000
_SOURCE = "a simulated flight desk"
_TRAINING = TrainConfig(encoder_layers=2, epochs=6, width=128, description=_SOURCE, resume=True)


class Script(BaseModel):
    """What a page says and suggests. The defaults are for a user's own model."""

    advice: str = ""
    system: str = ""
    examples: list[tuple[str, str]] = []
    """A user's message and the reply, for the language model to follow."""
    sampling: Record = {}
    max_tokens: int = 256
    openers: list[str] = []
    answers: list[str] = []
    example: str = ""
    other_replies: str = ""

    def generator(self, config: ChatConfig) -> Generator:
        """A system prompt of the user's own replaces the script's, and its examples."""
        turns = [turn for said, reply in self.examples for turn in (Message("user", said), Message("agent", reply))]
        preamble = [Message("system", self.system), *turns] if self.system and not config.system else []
        local_defaults = {"temperature": TEMPERATURE, "max_tokens": self.max_tokens, **self.sampling}
        given = config.model_dump(include={"temperature", "max_tokens", "seed"})
        return config.generator(local_defaults, preamble=preamble, **given)


def script() -> Script:
    return Script(**book()["script"])


def trained_model() -> Path:
    """Return the model's folder in the cache. A change to its logs or its settings trains a new one."""
    sample = [message.text for dialogue in typed_logs(200) for message in dialogue.messages]
    recipe = repr((sample, _DIALOGUES, _TRAINING.model_dump(exclude_defaults=True)))
    folder = cache_folder() / f"demo-{xxh3_64_hexdigest(recipe.encode())}"
    if not (folder / MANIFEST).exists():
        say(f"Training the demo model on {_DIALOGUES:,} simulated chats. This takes about two minutes, once.")
        train(typed_logs(_DIALOGUES), folder, _TRAINING, alone=True)
    return folder
