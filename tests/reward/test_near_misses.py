from collections import Counter

import pytest

from pair_agent import load_logs
from pair_agent.reward.near_misses import KINDS, sample_near_misses
from tests.reward.shop import call

CITIES = ["Oslo", "Lima", "Cairo", "Seoul", "Paris", "Quito"]


def trip(number):
    start, end = CITIES[number % 6], CITIES[(number + 1) % 6]
    turns = [
        ("user", "Hello there, I would like to book a flight for my summer holiday."),
        ("assistant", "Which route do you need?"),
        ("user", f"I fly from {start} to {end}."),
        ("assistant", f"That is from {start} to {end}. Shall I book it?"),
        ("user", "Yes, please."),
    ]
    messages = [{"role": role, "content": text} for role, text in turns]
    return {
        "id": number,
        "messages": [*messages, call("book", start=start, end=end), {"role": "tool", "content": str(number)}],
    }


@pytest.fixture(scope="module")
def dialogues():
    return list(load_logs([trip(number) for number in range(60)]))


def test_every_kind_is_made_and_differs_from_the_right_reply(dialogues):
    misses = sample_near_misses(dialogues, 10, seed=0, for_test=True)
    assert Counter(miss.kind for miss in misses) == dict.fromkeys(KINDS, 10)
    assert all(miss.good.text != miss.bad.text for miss in misses)
    assert misses == sample_near_misses(dialogues, 10, seed=0, for_test=True)


def test_a_corrected_value_is_in_the_users_message_and_in_the_right_reply_only(dialogues):
    for miss in sample_near_misses(dialogues, 10, 0, for_test=True, kinds=["corrected_value"]):
        (new,) = [city for city in CITIES if city in miss.good.text and city not in miss.bad.text]
        assert new in miss.prefix[-1].content


def test_tests_share_no_phrase_with_training(dialogues):
    kinds = ["stalling", "false_success"]
    training, test = ({x.bad.text for x in sample_near_misses(dialogues, 60, 0, side, kinds)} for side in (False, True))
    assert len(test) > 10
    assert not training & test
