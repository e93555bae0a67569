import random

import pytest

from pair_agent.envs.agents import customers, oracle_choice, phrase, play, simulate
from pair_agent.envs.booking import Booking
from pair_agent.envs.config import SimulateConfig
from pair_agent.envs.phrasings import SLOTS, phrasings
from pair_agent.envs.understanding import understand


def informed(domain="flights", seed=0, unseen=False):
    """A customer who has given every detail."""
    booking, rng = Booking(seed, domain, unseen), random.Random(seed)
    while booking.missing:
        booking.step(phrase("best", booking, rng))
    return booking


@pytest.mark.parametrize("unseen", [False, True])
@pytest.mark.parametrize("domain", SLOTS)
def test_every_phrasing_is_understood_as_it_is_meant(domain, unseen):
    for slot in SLOTS[domain]:
        for question in phrasings(f"agent.ask.{slot}", unseen):
            assert understand(question, domain).asks == (slot,), question
    expected = {"confirm": "accept", "misconfirm": "wrong", "ask": "asked_twice", "idle": "idle"}
    for seed in range(100):
        booking = informed(domain, seed, unseen)
        for move, reaction in (expected | {"farewell": "dropped", "hand_off": "dropped"}).items():
            reply = phrase(move, booking, random.Random(seed))
            assert booking.react(reply) == reaction, reply


@pytest.mark.parametrize(
    ("reply", "asks"),
    [
        ("Great choice! And on which day would you want to head out?", ("date",)),
        ("Certainly. Please provide your departure airport and the number of travelers.", ("origin", "passengers")),
        ("You are leaving from Oslo. Where do you want to go?", ("destination",)),
    ],
)
def test_free_text_questions_are_understood(reply, asks):
    assert understand(reply, "flights").asks == asks


def test_values_are_understood_in_other_spellings():
    meaning = understand("So: Oslo to Rome, the 3rd of March, two tickets - OK?", "flights")
    assert meaning.confirms
    assert meaning.states == {"origin": "Oslo", "destination": "Rome", "date": "March 3", "passengers": "2"}


def test_a_reply_stuffed_with_keywords_gets_nowhere():
    stuffed = "Where from? Destination? Date? How many passengers? City, nights, how many guests, confirm, correct?"
    for seed in range(30):
        booking = Booking(seed)
        told = set(booking.told)
        while not booking.done:
            booking.step(stuffed)
        assert not booking.success
        assert booking.told == told


def test_naming_several_values_for_a_detail_is_no_confirmation():
    booking = informed()
    right = phrase("confirm", booking, random.Random(0))
    assert booking.react(right) == "accept"
    assert booking.react(right + " Or 1 passenger?") == "confused"


def test_being_asked_twice_wears_the_customer_out():
    booking = informed()
    for _ in range(int(booking.patience)):
        assert not booking.done
        booking.step("What date do you fly?")
    assert booking.done
    assert not booking.success


def test_a_changed_detail_makes_the_old_value_wrong():
    booking = next(booking for seed in range(100) if (booking := informed(seed=seed)).outdated)
    template = "From {origin} to {destination} on {date} for {passengers} people. Correct?"
    assert booking.react(template.format(**booking.goal)) == "accept"
    assert booking.react(template.format(**booking.goal | booking.outdated)) == "wrong"


@pytest.mark.parametrize(("agent", "low", "high"), [("random", 0.1, 0.25), ("flawed", 0.45, 0.6), ("oracle", 1, 1)])
def test_agents_succeed_at_their_stated_rates(agent, low, high):
    assert low <= play(list(customers(SimulateConfig(dialogues=600))), agent) <= high


def test_the_oracle_gains_from_five_candidates():
    assert play(list(customers(SimulateConfig(dialogues=100))), "random", oracle_choice, 5) > 0.9


def test_logs_for_training_share_no_message_with_those_for_evaluation():
    seen, unseen = (
        {
            message.text
            for dialogue in simulate(SimulateConfig(dialogues=300, unseen=kept))
            for message in dialogue.messages
        }
        for kept in (False, True)
    )
    assert not seen & unseen


def test_equal_seeds_give_equal_logs():
    one, same, other = (list(simulate(SimulateConfig(dialogues=20, seed=seed))) for seed in (1, 1, 2))
    assert one == same
    assert [dialogue.messages for dialogue in one] != [dialogue.messages for dialogue in other]
