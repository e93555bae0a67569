"""The booking simulator's world: its domains, their values, and the words for them."""

import functools
import random
from importlib import resources
from typing import Any

import yaml

SLOTS = {
    "flights": ("origin", "destination", "date", "passengers"),
    "hotels": ("city", "arrival", "nights", "guests"),
}
CITIES = (
    "Amsterdam", "Athens", "Berlin", "Boston", "Cairo", "Chicago", "Denver", "Dublin", "Lima", "Lisbon", "London",
    "Madrid", "Miami", "Nairobi", "Oslo", "Paris", "Prague", "Rome", "Seattle", "Seoul", "Sydney", "Tokyo", "Vienna",
)  # fmt: skip
MONTHS = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November",
    "December",
)  # fmt: skip


def draw_value(slot: str, rng: random.Random, avoid: set[str]) -> str:
    while True:
        if slot in ("origin", "destination", "city"):
            value = rng.choice(CITIES)
        elif slot in ("date", "arrival"):
            value = f"{rng.choice(MONTHS)} {rng.randint(1, 28)}"
        else:
            value = str(rng.randint(2, 9))
        if value not in avoid:
            return value


@functools.cache
def phrasings(key: str, unseen: bool) -> list[str]:
    """Return the phrasings under a dotted key, such as `agent.ask.date`: those for training or for evaluation."""
    entries = functools.reduce(dict.__getitem__, key.split("."), _book())
    return [entry for index, entry in enumerate(entries) if (index % 4 == 3) == unseen]


@functools.cache
def _book() -> Any:
    return yaml.safe_load(resources.files(__package__).joinpath("phrasings.yaml").read_bytes())
