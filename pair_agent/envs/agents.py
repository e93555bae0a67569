"""Scripted agents for the booking simulator, and ways of choosing among their candidates."""

import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from pair_agent.dialogue import Dialogue
from pair_agent.envs.booking import PATIENCE_COST, Booking, Reaction
from pair_agent.envs.config import AgentName, SimulateConfig
from pair_agent.envs.phrasings import draw_value, phrasings
from pair_agent.envs.protocol import Episode, Reply, play_episodes, tools_of
from pair_agent.envs.tool_booking import ToolBooking
from pair_agent.files import all_records, lines_to
from pair_agent.logs.writing import to_record
from pair_agent.progress import progress

if TYPE_CHECKING:
    from pair_agent.rerank.reranker import Reranker

Chooser = Callable[[Sequence[Any], Sequence[list[Any]]], Sequence[int]]
"""Given open episodes and the candidates for each, this returns the index of each reply to send."""

MOVES: dict[AgentName, dict[str, float]] = {
    "random": {"ask": 56, "confirm": 20, "misconfirm": 9, "idle": 11, "farewell": 2, "hand_off": 2},
    "flawed": {"best": 36, "ask_again": 27, "misconfirm": 10, "idle": 26, "farewell": 0.5, "hand_off": 0.5},
    "oracle": {"best": 1},
}
"""This says how often each agent makes each move."""
_HARMS: dict[Reaction, float] = PATIENCE_COST | {"accept": -1, "found": -1, "booked": -1, "thanks": -1, "misquoted": 3}
_HARMS |= dict.fromkeys(("dropped", "misled", "wrong_booking"), math.inf)


def phrase(move: str, booking: Booking, rng: random.Random) -> Any:
    """Return one way of making a move. `confirm` guesses the details that the customer has not given yet.

    The result is text, or a `Message` if it calls a tool.
    """

    def say(key: str) -> str:
        return rng.choice(phrasings(f"agent.{key}", booking.unseen))

    told = [slot for slot in booking.slots if slot in booking.told]
    if move == "best" and booking.missing:
        return say("lead") + say(f"ask.{rng.choice(booking.missing)}")
    if move in ("ask", "ask_again"):
        return say("lead") + say(f"ask.{rng.choice(told if move == 'ask_again' and told else booking.slots)}")
    if move not in ("best", "confirm", "misconfirm"):
        return say("lead") + say(move)
    values = dict(booking.goal)
    for slot in booking.missing + ([rng.choice(booking.slots)] if move == "misconfirm" else []):
        values[slot] = draw_value(slot, rng, {*values.values(), booking.goal[slot]})
    if move == "misconfirm" and booking.outdated and rng.random() < 0.5:
        values = booking.goal | booking.outdated
    lead, confirmation, summary = say("lead"), say("confirm"), say(f"summary.{booking.domain}").format(**values)
    if isinstance(booking, ToolBooking):
        offer = booking.offer(values)
        if booking.reactions["booked"]:
            return say("booked")
        if offer not in booking.found:
            return booking.search_call(values)
        if booking.agreed_price == offer.price or (move == "confirm" and rng.random() < 0.2):
            return booking.book_call(offer)
        summary = say("price").format(summary, offer.price)
    return lead + confirmation.format(summary)


def sample(agent: AgentName, booking: Booking, n: int) -> list[Any]:
    """Draw an agent's `n` candidates. The first is the same for every `n`."""
    rng = random.Random(f"agent {booking.seed} {len(booking.messages)}")
    moves, weights = zip(*MOVES[agent].items(), strict=True)
    return [phrase(rng.choices(moves, weights)[0], booking, rng) for _ in range(n)]


def first_sample(bookings: Sequence[Booking], candidates: Sequence[list[Reply]]) -> list[int]:
    return [0] * len(bookings)


def oracle_choice(bookings: Sequence[Booking], candidates: Sequence[list[Reply]]) -> list[int]:
    """Choose as someone who knows the rules and the customer's mind: progress, or else the least harm."""
    harms = [
        [_HARMS.get(each.react(reply), 0) for reply in row] for each, row in zip(bookings, candidates, strict=True)
    ]
    return [row.index(min(row)) for row in harms]


def pick(episodes: Sequence[Any], candidates: Sequence[list[Reply]], choose: Chooser) -> list[Reply]:
    """Return the chosen candidate of each episode."""
    return [row[index] for row, index in zip(candidates, choose(episodes, candidates), strict=True)]


def play(bookings: Sequence[Booking], agent: AgentName, choose: Chooser = first_sample, n: int = 1) -> float:
    """Play bookings to their ends, sending the chosen one of `n` candidates, and return the success rate."""

    def best_of_n(active: list[Booking]) -> list[Reply]:
        return pick(active, [sample(agent, booking, n) for booking in active], choose)

    play_episodes(bookings, best_of_n)
    return sum(booking.success for booking in bookings) / len(bookings)


def customers(config: SimulateConfig) -> Iterator[Booking]:
    for index in range(config.dialogues):
        yield (ToolBooking if config.tools else Booking)(f"{config.seed}-{index}", config.domain, config.unseen)


def simulate(config: SimulateConfig) -> Iterator[Dialogue]:
    """Yield the logs of one agent."""
    if config.llm:
        yield from _simulate_llm(config.llm, customers(config))
        return
    for booking in customers(config):
        play([booking], config.agent)
        yield booking.dialogue()


def _simulate_llm(llm: str, bookings: Iterator[Booking]) -> Iterator[Dialogue]:
    from pair_agent.agent.local import LocalGenerator
    from pair_agent.envs.samplers import EPISODES_AT_ONCE, REPLY_TOKENS, LlmSampler

    generator = LocalGenerator(llm, max_tokens=REPLY_TOKENS)

    def first_samples(active: list[Episode]) -> list[Reply]:
        return [row[0] for row in LlmSampler(llm, generator)(active, 1)]

    while batch := list(islice(bookings, EPISODES_AT_ONCE)):
        play_episodes([Episode("booking", index, booking) for index, booking in enumerate(batch)], first_samples)
        yield from (booking.dialogue() for booking in batch)


def write_logs(config: SimulateConfig, output: Path) -> float:
    """Write an agent's logs as JSON Lines, and return its success rate."""
    successes = 0.0
    with lines_to(output) as file, progress("Simulating", config.dialogues) as advance:
        for dialogue in simulate(config):
            file.write(orjson.dumps(to_record(dialogue), option=orjson.OPT_APPEND_NEWLINE))
            successes += dialogue.outcome or 0
            advance()
    return successes / config.dialogues


def is_simulated(path: Path) -> bool:
    """Return whether a file holds nothing but what `write_logs` writes."""

    def is_ours(record: dict[str, object]) -> bool:
        named_by_seed = re.fullmatch(r"(flights|hotels)--?\d+-\d+", str(record.get("id")))
        return bool(named_by_seed) and record.keys() - {"tools"} == {"id", "reward", "messages"}

    return all_records(path, is_ours)


def reranked_by(reranker: "Reranker | None") -> Chooser:
    """Choose as an `Agent` does that always draws all its samples. Without a reranker, that is a majority vote."""
    from pair_agent.agent.choice import choose_texts

    def choose(episodes: Sequence[Any], candidates: Sequence[list[Reply]]) -> list[int]:
        return choose_texts(reranker, [each.messages for each in episodes], candidates, list(map(tools_of, episodes)))

    return choose
