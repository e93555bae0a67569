"""A simulated customer at a booking desk.

The customer wants a flight or a hotel with four details. The dialogue succeeds when the agent has learned all four
and reads them back correctly. It fails when the agent ends it, or when the customer's patience or time runs out.
"""

import random
from collections import Counter
from typing import Any, Literal

from pair_agent.dialogue import Dialogue, Message, Record
from pair_agent.envs.phrasings import SLOTS, draw_value, phrasings
from pair_agent.envs.protocol import as_action
from pair_agent.envs.understanding import Meaning, understand
from pair_agent.errors import PairError
from pair_agent.logs.values import to_json

Reaction = Literal[
    "accept", "answer", "idle", "confused", "asked_twice", "too_early", "wrong", "dropped",
    "found", "needless_call", "failed_call", "misquoted", "booked", "wrong_booking", "thanks", "misled",
]  # fmt: skip
"""Those of the second row happen only with tools."""

PATIENCE = (4, 7)
"""A customer's patience is drawn from this range."""
PATIENCE_COST: dict[Reaction, float] = {"idle": 0.5, "confused": 1, "asked_twice": 1, "too_early": 1, "wrong": 2}
PATIENCE_COST |= {"needless_call": 1, "failed_call": 1}
MAX_TURNS = 16
VOLUNTEER_RATE = 0.2
CHANGE_RATE = 0.1
"""This is the chance, at each answer, that the customer changes an earlier detail. It happens once at most."""


class Booking:
    """This is one dialogue. Equal seeds give equal customers, so that agents can be compared in pairs."""

    OPENING_DETAILS: tuple[int, ...] = (0, 1, 1, 2)
    """The number of details in the customer's first message is drawn from these."""
    ENDINGS: tuple[Reaction, ...] = ("accept", "dropped")

    def __init__(self, seed: int | str, domain: str = "both", unseen: bool = False) -> None:
        if domain not in (*SLOTS, "both"):
            raise PairError(f"The domain {domain!r} is not flights, hotels or both.")
        self.seed = seed
        self.unseen = unseen
        self._rng = random.Random(f"customer {seed}")
        self.domain = self._rng.choice(list(SLOTS)) if domain == "both" else domain
        self.slots = SLOTS[self.domain]
        self.goal: dict[str, str] = {}
        for slot in self.slots:
            self.goal[slot] = draw_value(slot, self._rng, set(self.goal.values()))
        self.told: set[str] = set()
        self.outdated: dict[str, str] = {}
        """This holds the value that a changed detail had before."""
        self.patience: float = self._rng.randint(*PATIENCE)
        self._first_patience = self.patience
        self.tools: list[Record] = []
        self.reactions: Counter[Reaction] = Counter()
        self.done = False
        details = self._rng.sample(self.slots, self._rng.choice(self.OPENING_DETAILS))
        self.messages = [Message("user", " ".join([self._say(f"open.{self.domain}"), *map(self._tell, details)]))]

    @property
    def success(self) -> bool:
        return self.reactions["accept"] > 0

    @property
    def measures(self) -> dict[str, float]:
        """Satisfaction is the share of patience that is left, and 0 without a booking."""
        return {
            "satisfaction": self.success * self.patience / self._first_patience,
            "redundant_questions": self.reactions["asked_twice"],
            "wrong_confirmations": self.reactions["wrong"],
        }

    @property
    def missing(self) -> list[str]:
        return [slot for slot in self.slots if slot not in self.told]

    def dialogue(self) -> Dialogue:
        """Return the text and the outcome, which is all that a model may see."""
        tools = tuple(to_json(tool["function"]) for tool in self.tools)
        return Dialogue(f"{self.domain}-{self.seed}", tuple(self.messages), float(self.success), tools=tools)

    def react(self, reply: Any) -> Reaction:
        """Return how the customer would take a reply. It changes nothing."""
        meaning = understand(as_action(reply).text, self.domain)
        if meaning.confusing:
            return "confused"
        if meaning.ends:
            return "dropped"
        if not self.told.issuperset(meaning.states):
            return "too_early"
        if self._mistakes(meaning):
            return "wrong"
        if meaning.confirms:
            return "accept" if len(meaning.states) == len(self.slots) else "too_early"
        if meaning.asks:
            return "answer" if self.told.isdisjoint(meaning.asks) else "asked_twice"
        return "idle"

    def step(self, reply: Any) -> None:
        """Add the agent's reply, which is text or an assistant message, and the response to `messages`."""
        if self.done:
            raise PairError("This dialogue has ended. Start a new Booking.")
        action = as_action(reply)
        reaction = self.react(action)
        self.reactions[reaction] += 1
        self.patience -= PATIENCE_COST.get(reaction, 0)
        self.done = reaction in self.ENDINGS
        gives_up = not self.done and (self.patience <= 0 or self.reactions.total() >= MAX_TURNS)
        self.messages.append(action)
        if action.tool_calls or not gives_up:
            self.messages += self._responses(reaction, action)
        if gives_up:
            self.done = True
            self.messages.append(Message("user", self._say("give_up")))

    def _responses(self, reaction: Reaction, action: Message) -> list[Message]:
        return [Message("user", " ".join(self._respond(reaction, understand(action.text, self.domain))))]

    def _respond(self, reaction: Reaction, meaning: Meaning) -> list[str]:
        if reaction != "answer":
            repeated = {"asked_twice": meaning.asks, "wrong": self._mistakes(meaning)}.get(reaction, ())
            return [self._say(reaction), *map(self._tell, repeated)]
        earlier = [slot for slot in self.slots if slot in self.told]
        response = [self._tell(slot) for slot in meaning.asks]
        if self.missing and self._rng.random() < VOLUNTEER_RATE:
            response.append(self._tell(self._rng.choice(self.missing)))
        elif earlier and not self.outdated and self._rng.random() < CHANGE_RATE:
            response += self._change(self._rng.choice(earlier))
        return response

    def _change(self, slot: str) -> list[str]:
        self.outdated[slot] = self.goal[slot]
        self.goal[slot] = draw_value(slot, self._rng, set(self.goal.values()))
        return [self._say("change"), self._tell(slot)]

    def _mistakes(self, meaning: Meaning) -> tuple[str, ...]:
        return tuple(slot for slot, value in meaning.states.items() if value != self.goal[slot])

    def _tell(self, slot: str) -> str:
        self.told.add(slot)
        return self._say(f"tell.{slot}").format(self.goal[slot])

    def _say(self, key: str) -> str:
        return self._rng.choice(phrasings(f"user.{key}", self.unseen))
