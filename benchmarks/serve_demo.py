"""How many bookings the browser demo completes, with and without PAIR: python -m benchmarks.serve_demo

The demo's own language model, prompt and settings talk to simulated customers, who have the booking simulator's keyword
rules and patience, and the free wording of serve_demo.yaml. A booking is complete when the agent has read all four
details back correctly and, after the customer's yes, says that it is booked, naming no wrong detail.
"""

import random
import re
import time
from collections.abc import Callable
from pathlib import Path

import typer
import yaml
from scipy.stats import binomtest

from pair_agent.agent.choice import choose_texts
from pair_agent.agent.local import LocalGenerator
from pair_agent.dialogue import Message
from pair_agent.envs.booking import MAX_TURNS, PATIENCE_COST, Booking
from pair_agent.envs.phrasings import CITIES
from pair_agent.envs.protocol import play_episodes
from pair_agent.envs.understanding import claims_booked, understand
from pair_agent.rerank.reranker import Reranker
from pair_agent.ui.config import ChatConfig
from pair_agent.ui.desk import demo_generator

WORDING = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SWAPPED = dict(zip(CITIES, WORDING["cities"], strict=True)) | dict(zip(WORDING["cities"], CITIES, strict=True))
"""The rules know only the simulator's cities, which the demo has learned. The customers name others in their place."""
CITY = re.compile(rf"\b({'|'.join(SWAPPED)})\b", re.IGNORECASE)
OPEN_QUESTION = re.compile(r"\b(what|which|where|when|how)\b[^.!]*\?", re.IGNORECASE)
PLACE = re.compile(r"\b(?:from|to) ([A-Z]\w+)")


def swap_cities(text: str) -> str:
    return CITY.sub(lambda match: SWAPPED[match[0].title()], text)


class Customer(Booking):
    """This customer gives from none to all of the details at once, corrects wrong ones, and waits for the booking."""

    def __init__(self, seed: int, wording: str) -> None:
        super().__init__(f"{wording} {seed}", "flights")
        self.rng, self.wording = random.Random(f"{wording} {seed}"), WORDING[wording]
        self.is_casual = self.rng.random() < 0.4
        self.has_agreed = self.is_booked = self.is_annoyed = False
        given = self.rng.sample(self.slots, seed % 5)
        self.told, self.messages = set(given), []
        details = [self.detail("inline", slot) for slot in given]
        self.write([self.words("wish"), *details] if given else [self.words("hello")])

    def step(self, reply: str) -> None:
        self.messages.append(Message("agent", reply))
        reply = swap_cities(reply)
        reaction, meaning = self.react(reply), understand(reply, self.domain)
        if reaction == "accept" and OPEN_QUESTION.search(reply):  # it names every detail, and asks something else
            reaction = "idle"
        wrong = [slot for slot, value in meaning.states.items() if value != self.goal[slot] or slot not in self.told]
        if claims_booked(reply):
            is_right = not wrong and not meaning.confusing and set(PLACE.findall(reply)) <= set(self.goal.values())
            self.is_booked = is_right and (self.has_agreed or len(meaning.states) == len(self.slots))
            self.done = True
            return

        is_repeat = reaction == "accept" and self.has_agreed
        self.patience -= PATIENCE_COST.get("asked_twice" if is_repeat else reaction, 0)
        self.is_annoyed |= is_repeat or reaction in PATIENCE_COST
        self.done = reaction == "dropped" or self.patience <= 0 or len(self.messages) >= 2 * MAX_TURNS
        self.has_agreed = reaction == "accept" or (self.has_agreed and not wrong)
        if self.done:
            return
        if reaction == "answer":
            is_bare = len(meaning.asks) == 1 and self.rng.random() < 0.4
            self.told.update(meaning.asks)
            self.write([self.value(slot) if is_bare else self.detail("tell", slot) for slot in meaning.asks])
            return
        complaint, slots = reaction, {"asked_twice": meaning.asks, "wrong": wrong, "too_early": wrong}.get(reaction, [])
        if reaction == "too_early" and not wrong:
            left_out = [slot for slot in self.slots if slot not in meaning.states]
            complaint, slots = "incomplete", self.missing[:1] or left_out
        self.told.update(slots)
        self.write([self.words(complaint), *(self.detail("tell", slot) for slot in slots)])

    def write(self, parts: list[str]) -> None:
        text = swap_cities(" ".join(parts))
        self.messages.append(Message("user", text.lower().rstrip(".") if self.is_casual else text))

    def words(self, key: str) -> str:
        return self.rng.choice(self.wording[key])

    def detail(self, form: str, slot: str) -> str:
        return self.rng.choice(self.wording[form][slot]).format(self.value(slot))

    def value(self, slot: str) -> str:
        value = self.goal[slot]
        if slot == "passengers":
            return self.rng.choice([value, value, NUMBERS[int(value)]])
        if slot == "date":
            month, day = value.split()
            nth = day + {"1": "st", "2": "nd", "3": "rd", "21": "st", "22": "nd", "23": "rd"}.get(day, "th")
            return self.rng.choice([value, value, f"{month} {nth}", f"{day} {month}", f"the {nth} of {month}"])
        return value


def main(
    model: str = "starter",
    llm: str | None = None,
    customers: int = 40,
    wording: str = "test",
    seed: int = 0,
    show: bool = False,
) -> None:
    config, reranker = ChatConfig(llm=llm, seed=seed), Reranker.load(model)
    generator = demo_generator(config, is_desk=True)
    assert isinstance(generator, LocalGenerator)

    def draw(active: list[Customer], n: int, **options: float) -> list[list[str]]:
        return [each.texts for each in generator.generate_many([one.messages for one in active], n, **options)]

    def best_of_n(active: list[Customer]) -> list[str]:
        rows = draw(active, config.n)
        chosen = choose_texts(reranker, [customer.messages for customer in active], rows)
        return [row[index] for row, index in zip(rows, chosen, strict=True)]

    agents: dict[str, Callable[[list[Customer]], list[str]]] = {
        f"PAIR, best of {config.n}": best_of_n,
        "The first sample": lambda active: [row[0] for row in draw(active, 1)],
        "Temperature 0": lambda active: [row[0] for row in draw(active, 1, temperature=0)],
    }
    for name, agent in agents.items():
        played, start = [Customer(number, wording) for number in range(customers)], time.process_time()
        turns = sum(play_episodes(played, agent))
        for customer in played if show else ():
            print(*(f"  {message.role}: {message.text}" for message in customer.messages), customer.is_booked, sep="\n")
        booked = sum(customer.is_booked for customer in played)
        smooth = sum(customer.is_booked and not customer.is_annoyed for customer in played)
        low, high = binomtest(booked, customers).proportion_ci(method="wilson")
        print(
            f"{name}: {booked} of {customers} bookings ({low:.0%} to {high:.0%}), {smooth} without a slip, "
            f"{turns / customers:.1f} turns a chat, {(time.process_time() - start) / turns:.2f} CPU seconds a turn",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
