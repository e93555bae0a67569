"""Simulate the demo model's logs, with customers who type freely and an agent that talks like a language model."""

import functools
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from typing import Any

import yaml

from pair_agent.dialogue import Dialogue
from pair_agent.envs.agents import phrase
from pair_agent.envs.booking import Booking, Reaction
from pair_agent.envs.phrasings import CITIES, MONTHS, draw_value
from pair_agent.envs.understanding import Meaning

_MOVES = {"best": 69, "ask_again": 12, "idle": 5, "misconfirm": 12, "invent": 1, "farewell": 0.5, "hand_off": 0.5}
_ALTERNATIVES = re.compile(r"\(([^()]*)\)")
_CITY = re.compile(rf"\b({'|'.join(CITIES)})\b")
_DATE = re.compile(rf"\b({'|'.join(MONTHS)}) (\d+)\b")
_COUNT = re.compile(rf"{_DATE.pattern}|\b(\d)\b")
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@functools.cache
def book() -> Any:
    return yaml.safe_load(resources.files(__package__).joinpath("desk.yaml").read_bytes())


def typed_logs(dialogues: int) -> Iterator[Dialogue]:
    for number in range(dialogues):
        rng = random.Random(number)
        visitor = _Visitor(f"desk {number}")
        while not visitor.done:
            visitor.step(_reply(visitor, rng))
        yield _retyped(visitor.dialogue(), rng)


class _Visitor(Booking):
    """This customer is less patient than the simulator's, and apt to say it all at once or to ignore a question."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed, "flights")
        rng = self._rng
        self.patience, self.told = rng.uniform(0.2, 1.3), set()
        slots = rng.sample(self.slots, rng.choice([0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4]))
        cut = rng.choice([len(slots), len(slots), rng.randint(0, len(slots))])
        wish, inline = _words("user.wish" if slots or rng.random() < 0.6 else "user.hello", rng), slots[:cut]
        if "passengers" in inline and rng.random() < 0.4:
            inline.remove("passengers")
            wish = _words("user.tickets", rng).format(self.goal["passengers"])
        opening = wish + _phrases(inline, self.goal, rng) + rng.choice([".", ".", ", please."])
        self.told.update(slots)
        self.messages = [self.messages[0]._replace(content=" ".join([opening, *map(self._tell, slots[cut:])]))]

    def _respond(self, reaction: Reaction, meaning: Meaning) -> list[str]:
        chance = self._rng.random()
        if self.missing and chance < 0.25:
            return [self._tell(self._rng.choice(self.missing))]
        if reaction == "answer" and len(meaning.asks) == 1 and chance < 0.45:
            self.told.update(meaning.asks)
            return [self.goal[meaning.asks[0]]]
        return super()._respond(reaction, meaning)

    def _tell(self, slot: str) -> str:
        stock = super()._tell(slot)
        return stock if self._rng.random() < 0.4 else _words(f"user.tell.{slot}", self._rng).format(self.goal[slot])


def _reply(visitor: Booking, rng: random.Random) -> str:
    """Make the right move two times in three. Otherwise ask again, stall, or get a detail wrong."""
    move = rng.choices(list(_MOVES), list(_MOVES.values()))[0]
    if visitor.missing == ["passengers"] and rng.random() < 0.3:  # a language model's commonest slip, and easy to miss
        move = "misconfirm"
    if move in ("farewell", "hand_off") or (move != "invent" and rng.random() < 0.2):
        return phrase(move, visitor, rng)
    told = [slot for slot in visitor.slots if slot in visitor.told]
    wrong = visitor.missing if move == "misconfirm" else []
    if move in ("misconfirm", "invent") and not wrong:
        wrong = [rng.choice(visitor.slots)]
    values = _mistaken(visitor.goal, wrong, rng)
    if move == "misconfirm" or (move == "best" and not visitor.missing):
        named = told if visitor.missing and told and rng.random() < 0.25 else list(visitor.slots)
        order = named if rng.random() < 0.6 else rng.sample(named, len(named))
        opening = _words("agent.lead", rng) + _words("agent.confirm", rng)
        return opening.format("a flight" + _phrases(order, values, rng))

    asked = rng.choice(told if move == "ask_again" and told else visitor.missing or visitor.slots)
    known = [slot for slot in told if slot != asked]
    echoed = [slot for slot in visitor.slots if slot in wrong or (slot in known and rng.random() < 0.6)]
    sentences = [_words("agent.lead", rng).strip()]
    if wrong or (echoed and rng.random() < 0.1):
        sentences.append(_words("agent.echo", rng).format("a flight" + _phrases(echoed, values, rng)))
    if move == "idle" or (wrong and rng.random() < 0.5):
        sentences += [_words("agent.idle", rng) for _ in range(rng.randint(1, 2))]
    else:
        sentences.append(_words(f"agent.ask.{asked}", rng))
    return " ".join(filter(None, sentences))


def _mistaken(goal: dict[str, str], wrong: list[str], rng: random.Random) -> dict[str, str]:
    """Made-up values, or a language model's other slips: one traveller, or a city at the wrong end of the trip."""
    values = dict(goal)
    for slot in wrong:
        values[slot] = draw_value(slot, rng, set(values.values()))
    if "passengers" in wrong and rng.random() < 0.15:
        values["passengers"] = "1"
    if wrong in (["origin"], ["destination"]) and rng.random() < 0.6:
        values["origin"], values["destination"] = goal["destination"], rng.choice([goal["origin"], goal["destination"]])
    return values


def _phrases(slots: list[str], values: dict[str, str], rng: random.Random) -> str:
    """Write details as the end of a sentence, such as " to Oslo on March 3"."""
    return "".join(" " + _words(f"phrase.{slot}", rng).format(values[slot]) for slot in slots)


def _words(key: str, rng: random.Random) -> str:
    """Draw a pattern from under a dotted key, and make one choice at each (this|that)."""
    text, found = rng.choice(functools.reduce(dict.__getitem__, key.split("."), book())), 1
    while found:
        text, found = _ALTERNATIVES.subn(lambda match: rng.choice(match[1].split("|")), text)
    return text


def _retyped(dialogue: Dialogue, rng: random.Random) -> Dialogue:
    """Rewrite a dialogue with places, dates and spellings that the simulator's keyword rules would not understand."""
    places = dict(zip(CITIES, rng.sample([*CITIES, *book()["places"].split(", ")], len(CITIES)), strict=True))

    @functools.cache
    def date(month: str, day: str) -> str:
        ending = {"1": "st", "2": "nd", "3": "rd", "21": "st", "22": "nd", "23": "rd"}.get(day, "th")
        return _words("dates", rng).format(month=month, short=month[:3], day=day, nth=day + ending)

    is_casual, in_words, messages = rng.random() < 0.35, rng.random() < 0.15, []
    for message in dialogue.messages:
        text = re.sub(r"\b1 people\b", "1 person", re.sub(r"\b(1 [a-z]+)s\b", r"\1", message.content))
        if in_words:
            text = _COUNT.sub(lambda match: _NUMBERS[int(match[3])] if match[3] else match[0], text)
        text = _CITY.sub(lambda match: places[match[0]], _DATE.sub(lambda match: date(*match.groups()), text))
        text = re.sub(r"\b[Oo]n (?=tomorrow|today|next|this)", "", text)
        casual = is_casual and message.role == "user"
        messages.append(message._replace(content=text.lower().rstrip(".") if casual else text[0].upper() + text[1:]))
    return replace(dialogue, messages=tuple(messages))
