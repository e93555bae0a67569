"""From what a user types after `--env` to an environment."""

from functools import partial
from pathlib import Path

from pair_agent.envs.booking import Booking
from pair_agent.envs.config import Domain
from pair_agent.envs.imports import import_object
from pair_agent.envs.protocol import Environment
from pair_agent.errors import PairError

DOMAINS: dict[str, Domain] = {"booking": "both", "flights": "flights", "hotels": "hotels"}
"""The simulator's names. With `-unseen` after one, its customers use the phrasings that are kept for evaluation."""


def load_environment(name: str) -> Environment:
    """The simulator by name, `file.py:Class`, `package.module:Class`, or the YAML file of a model-played user."""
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
