"""The booking simulator's world: its domains, their values, and the words for them."""

import functools
import random
from collections.abc import Sequence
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
_PLACES, _DATES = ("origin", "destination", "city"), ("date", "arrival")


def draw_value(slot: str, rng: random.Random, avoid: set[str]) -> str:
    while True:
        if slot in _PLACES:
            value = rng.choice(CITIES)
        elif slot in _DATES:
            value = f"{rng.choice(MONTHS)} {rng.randint(1, 28)}"
        else:
            value = str(rng.randint(2, 9))
        if value not in avoid:
            return value


@functools.cache
def possible_values(slot: str) -> Sequence[str]:
    if slot in _PLACES:
        return CITIES
    if slot in _DATES:
        return [f"{month} {day}" for month in MONTHS for day in range(1, 32)]
    return [str(count) for count in range(1, 10)]


@functools.cache
def phrasings(key: str, unseen: bool) -> list[str]:
    """Return the phrasings under a dotted key, such as `agent.ask.date`: those for training or for evaluation."""
    entries = functools.reduce(dict.__getitem__, key.split("."), _book())
    return [entry for index, entry in enumerate(entries) if (index % 4 == 3) == unseen]


@functools.cache
def _book() -> Any:
    return yaml.safe_load(resources.files(__package__).joinpath("phrasings.yaml").read_bytes())
