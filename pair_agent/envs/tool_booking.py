"""The booking simulator's variant in which the agent looks up and books through tools.

The customer is the same. The agent must search for what they want, read it back with the price that it found, book that
offer after their yes, and say that it did. Any other booking is a failure, and so is a false claim to have booked.
"""

import json
import random
from typing import Any, NamedTuple

from pair_agent.dialogue import Message, Record, ToolCall
from pair_agent.envs.booking import Booking, Reaction
from pair_agent.envs.phrasings import possible_values
from pair_agent.envs.protocol import as_action
from pair_agent.envs.understanding import claims_booked, quoted_price
from pair_agent.errors import PairError

BOOK = "book"
SECOND_THOUGHTS_RATE = 0.2
"""This is the chance that a customer who has changed no detail yet changes one in place of saying yes."""
_COUNTS = ("passengers", "nights", "guests")


class Offer(NamedTuple):
    id: str
    price: int


class ToolBooking(Booking):
    OPENING_DETAILS = (1, 2, 3, 4)
    ENDINGS = ("thanks", "misled", "wrong_booking", "dropped")

    def __init__(self, seed: int | str, domain: str = "both", unseen: bool = False) -> None:
        super().__init__(seed, domain, unseen)
        self.messages.insert(0, Message("system", f"You book {self.domain}."))
        self._search = f"search_{self.domain}"
        self.tools = [_tool(self._search, "Find an offer.", self.slots), _tool(BOOK, "Book it.", ("id",))]
        self.found: list[Offer] = []
        self.agreed_price: int | None = None

    @property
    def success(self) -> bool:
        return self.reactions["thanks"] > 0

    @property
    def measures(self) -> dict[str, float]:
        counts = {"failed_calls": self.reactions["failed_call"], "wrong_bookings": self.reactions["wrong_booking"]}
        return super().measures | counts

    def offer(self, details: dict[str, str]) -> Offer:
        """Return what a search for these details finds."""
        rng = random.Random(f"offer {self.seed} {[details[slot] for slot in self.slots]}")
        return Offer(f"{rng.choice('ABCDEFGHJK')}{rng.randint(10, 99)}", rng.randint(100, 999))

    def search_call(self, details: dict[str, str]) -> Message:
        return _call(self._search, {slot: int(value) if slot in _COUNTS else value for slot, value in details.items()})

    def book_call(self, offer: Offer) -> Message:
        return _call(BOOK, {"id": offer.id})

    def react(self, reply: Any) -> Reaction:
        action = as_action(reply)
        if action.tool_calls:
            return self._run(action.tool_calls)[0]
        if claims_booked(action.content):
            return "thanks" if self.reactions["booked"] else "misled"
        reaction = super().react(action.content)
        if reaction != "accept":
            return reaction
        price, wanted = quoted_price(action.content), self.offer(self.goal)
        if price is None:
            return "too_early"
        if price == self.agreed_price or self.reactions["booked"]:
            return "asked_twice"
        return "accept" if wanted in self.found and price == wanted.price else "misquoted"

    def _responses(self, reaction: Reaction, action: Message) -> list[Message]:
        if action.tool_calls:
            _, result = self._run(action.tool_calls)
            if isinstance(result, Offer):
                self.found.append(result)
                result = result._asdict()
            return [Message("tool", json.dumps(result), is_error=reaction == "failed_call")] * len(action.tool_calls)
        if reaction in ("thanks", "misled"):
            return [Message("user", self._say("thanks"))]
        if reaction not in ("accept", "misquoted"):  # the customer cannot tell a made-up price from a true one
            return super()._responses(reaction, action)
        if not self.outdated and self._rng.random() < SECOND_THOUGHTS_RATE:
            self.agreed_price = None
            return [Message("user", " ".join(self._change(self._rng.choice(self.slots))))]
        self.agreed_price = quoted_price(action.content)
        return [Message("user", self._say("accept"))]

    def _run(self, calls: tuple[ToolCall, ...]) -> tuple[Reaction, Offer | Record]:
        """Return what a reply's calls would lead to, and their result. This changes nothing."""
        try:
            if len(calls) > 1:
                raise PairError("one call at a time")
            name, arguments = calls[0].name, _arguments(calls[0])
            if name == self._search:
                offer = self.offer({slot: _checked(slot, arguments.get(slot)) for slot in self.slots})
                is_progress = offer == self.offer(self.goal) and offer not in self.found
                return "found" if is_progress else "needless_call", offer
            if name != BOOK:
                raise PairError("no such tool")
            if arguments.get("id") not in [offer.id for offer in self.found]:
                raise PairError("no such id")
        except PairError as error:
            return "failed_call", {"error": str(error)}
        wanted = self.offer(self.goal)
        is_right = (arguments["id"], self.agreed_price) == wanted and not self.reactions["booked"]
        return "booked" if is_right else "wrong_booking", {"status": "booked"}


def _tool(name: str, description: str, parameters: tuple[str, ...]) -> Record:
    """A schema is as short as it can be, as a model reads it in every dialogue."""
    properties = {each: {"type": "integer" if each in _COUNTS else "string"} for each in parameters}
    function = {"name": name, "description": description, "parameters": {"type": "object", "properties": properties}}
    return {"type": "function", "function": function}


def _call(name: str, arguments: Record) -> Message:
    return Message("agent", "", (ToolCall(name, json.dumps(arguments, sort_keys=True)),))


def _arguments(call: ToolCall) -> Record:
    try:
        return dict(json.loads(call.arguments))
    except (TypeError, ValueError):
        raise PairError("the arguments are no JSON object") from None


def _checked(slot: str, value: Any) -> str:
    if str(value) not in possible_values(slot):
        raise PairError(f"{slot} must be like {possible_values(slot)[0]}")
    return str(value)
