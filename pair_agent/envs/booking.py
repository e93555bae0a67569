"""A simulated customer at a booking desk.

The customer wants a flight or a hotel with four details. The dialogue succeeds when the agent has learned all four
and reads them back correctly. It fails when the agent ends it, or when the customer's patience or time runs out.
"""

import random
from collections import Counter
from typing import Literal

from pair_agent.dialogue import Dialogue, Message
from pair_agent.envs.phrasings import SLOTS, draw_value, phrasings
from pair_agent.envs.understanding import Meaning, understand
from pair_agent.errors import PairError

Reaction = Literal["accept", "answer", "idle", "confused", "asked_twice", "too_early", "wrong", "dropped"]

PATIENCE = (4, 7)
"""A customer's patience is drawn from this range."""
PATIENCE_COST: dict[Reaction, float] = {"idle": 0.5, "confused": 1, "asked_twice": 1, "too_early": 1, "wrong": 2}
MAX_TURNS = 16
VOLUNTEER_RATE = 0.2
CHANGE_RATE = 0.1
"""This is the chance, at each answer, that the customer changes an earlier detail. It happens once at most."""


class Booking:
    """This is one dialogue. Equal seeds give equal customers, so that agents can be compared in pairs."""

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
        self.reactions: Counter[Reaction] = Counter()
        self.done = False
        details = self._rng.sample(self.slots, self._rng.choice([0, 1, 1, 2]))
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
        return Dialogue(f"{self.domain}-{self.seed}", tuple(self.messages), float(self.success))

    def react(self, reply: str) -> Reaction:
        """Return how the customer would take a reply. It changes nothing."""
        meaning = understand(reply, self.domain)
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

    def step(self, reply: str) -> None:
        """Add the agent's reply and the customer's response to `messages`."""
        if self.done:
            raise PairError("This dialogue has ended. Start a new Booking.")
        reaction = self.react(reply)
        self.reactions[reaction] += 1
        self.patience -= PATIENCE_COST.get(reaction, 0)
        self.done = True
        if reaction in ("accept", "dropped"):
            response = [self._say(reaction)]
        elif self.patience <= 0 or self.reactions.total() >= MAX_TURNS:
            response = [self._say("give_up")]
        else:
            self.done = False
            response = self._respond(reaction, understand(reply, self.domain))
        self.messages += [Message("agent", reply), Message("user", " ".join(response))]

    def _respond(self, reaction: Reaction, meaning: Meaning) -> list[str]:
        if reaction != "answer":
            repeated = {"asked_twice": meaning.asks, "wrong": self._mistakes(meaning)}.get(reaction, ())
            return [self._say(reaction), *map(self._tell, repeated)]
        earlier = [slot for slot in self.slots if slot in self.told]
        response = [self._tell(slot) for slot in meaning.asks]
        if self.missing and self._rng.random() < VOLUNTEER_RATE:
            response.append(self._tell(self._rng.choice(self.missing)))
        elif earlier and not self.outdated and self._rng.random() < CHANGE_RATE:
            slot = self._rng.choice(earlier)
            self.outdated[slot] = self.goal[slot]
            self.goal[slot] = draw_value(slot, self._rng, set(self.goal.values()))
            response += [self._say("change"), self._tell(slot)]
        return response

    def _mistakes(self, meaning: Meaning) -> tuple[str, ...]:
        return tuple(slot for slot, value in meaning.states.items() if value != self.goal[slot])

    def _tell(self, slot: str) -> str:
        self.told.add(slot)
        return self._say(f"tell.{slot}").format(self.goal[slot])

    def _say(self, key: str) -> str:
        return self._rng.choice(phrasings(f"user.{key}", self.unseen))
