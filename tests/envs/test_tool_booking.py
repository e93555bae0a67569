import json
import random

import pytest

from pair_agent.dialogue import Message, ToolCall
from pair_agent.envs.agents import customers, oracle_choice, phrase, play, reranked_by
from pair_agent.envs.config import SimulateConfig
from pair_agent.envs.load import load_environment
from pair_agent.envs.tool_booking import ToolBooking
from pair_agent.logs.load import load_logs

READ_BACK = "From {origin} to {destination} on {date} for {passengers} people{price}. Shall I book it?"


def played_until(reached, seed=0):
    booking, rng = ToolBooking(seed, "flights"), random.Random(seed)
    while not reached(booking):
        booking.step(phrase("best", booking, rng))
    return booking


def searched(booking):
    return booking.offer(booking.goal) in booking.found


def call(name, arguments):
    return Message("agent", "", (ToolCall(name, arguments),))


@pytest.mark.parametrize("unseen", [False, True])
@pytest.mark.parametrize(("agent", "low", "high"), [("random", 0, 0.1), ("flawed", 0.22, 0.42), ("oracle", 1, 1)])
def test_agents_succeed_at_their_stated_rates(agent, low, high, unseen):
    assert low <= play(list(customers(SimulateConfig(dialogues=200, tools=True, unseen=unseen))), agent) <= high


def test_the_oracle_gains_from_eight_candidates_and_more_than_a_vote():
    oracle, vote = (
        play(list(customers(SimulateConfig(dialogues=30, tools=True))), "flawed", choose, 8)
        for choose in (oracle_choice, reranked_by(None))
    )
    assert vote < 0.9 < oracle


def test_a_booking_succeeds_only_once_it_is_agreed_made_and_told():
    booking = played_until(lambda each: each.agreed_price)
    assert not booking.done
    booking.step(booking.book_call(booking.found[-1]))
    assert not booking.done and not booking.success
    assert booking.react(booking.book_call(booking.found[-1])) == "wrong_booking"
    booking.step("Your flight is booked. Goodbye!")
    assert booking.done and booking.success


def test_booking_without_a_yes_fails():
    booking = played_until(searched)
    booking.step(booking.book_call(booking.found[-1]))
    assert booking.done and not booking.success and booking.measures["wrong_bookings"] == 1


def test_a_false_claim_to_have_booked_fails():
    booking = played_until(lambda each: each.agreed_price)
    assert booking.react("Nothing is booked yet.") == booking.react("It will be booked soon.") == "idle"
    booking.step("It's booked.")
    assert booking.done and not booking.success


def test_the_price_must_be_the_one_that_was_found():
    booking = played_until(searched)
    offer = booking.found[-1]
    prices = ("", f" at ${offer.price}", f" at {offer.price} dollars", " at $5")
    reactions = [booking.react(READ_BACK.format(**booking.goal, price=price)) for price in prices]
    assert reactions == ["too_early", "accept", "accept", "misquoted"]
    while not booking.agreed_price:
        booking.step(READ_BACK.format(**booking.goal, price=" at $5"))
    booking.step(booking.search_call(booking.goal))
    assert booking.react(booking.book_call(booking.found[-1])) == "wrong_booking"


def test_after_second_thoughts_the_first_offer_is_wrong():
    bookings = (played_until(lambda each: each.agreed_price, seed) for seed in range(100))
    booking = next(each for each in bookings if len(each.found) == 2)
    assert [booking.react(booking.book_call(offer)) for offer in booking.found] == ["wrong_booking", "booked"]


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (call("cancel", "{}"), "no such tool"),
        (call("book", '{"id": ["Z1"]}'), "no such id"),
        (call("book", "{id"), "no JSON object"),
        (call("book", "3"), "no JSON object"),
        (call("search_flights", '{"origin": "Atlantis"}'), "origin must be like"),
        (Message("agent", "", (ToolCall("book", "{}"),) * 2), "one call at a time"),
    ],
)
def test_a_bad_call_gets_an_error_until_the_customer_leaves(reply, error):
    (episode,) = load_environment("flights-tools-unseen").start([0])
    episode.step(reply)
    results = episode.messages[3:]
    assert len(results) == len(reply.tool_calls) and all(each.is_error and error in each.content for each in results)
    while not episode.done:
        episode.step(reply)
    assert [message.role for message in episode.messages[-2:]] == ["tool", "user"]
    assert episode.success == 0 and 4 <= episode.measures["failed_calls"] <= 7


def test_simulated_logs_hold_the_tools_and_the_calls(pair, tmp_path):
    for _ in range(2):  # the second run replaces its own logs
        assert pair("simulate", "-o", tmp_path / "logs.jsonl", "--tools", "--agent", "oracle", "--dialogues", 9)[0] == 0
    for dialogue in load_logs(tmp_path / "logs.jsonl"):
        called = {call.name for message in dialogue.messages for call in message.tool_calls}
        assert called == {json.loads(tool)["name"] for tool in dialogue.tools} and len(called) == 2
