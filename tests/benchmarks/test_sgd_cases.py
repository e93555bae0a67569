import random

from benchmarks.sgd_cases import agent_turns, hit, redundant_question, swapped_value


def dialogue(said, filled, reply, act, slot, values=()):
    state, actions = {"slot_values": dict.fromkeys(filled)}, [{"act": act, "slot": slot, "values": list(values)}]
    return {
        "turns": [
            {"speaker": "USER", "utterance": said, "frames": [{"service": "Bus", "state": state}]},
            {"speaker": "SYSTEM", "utterance": reply, "frames": [{"service": "Bus", "actions": actions}]},
        ]
    }


def test_a_tie_is_a_share_of_a_hit():
    assert [hit([2, 1]), hit([1, 2]), hit([1, 1, 1, 1])] == [1, 0, 0.25]


def test_a_model_that_ignores_the_prefix_gets_half_of_the_redundant_questions():
    dialogues = [
        dialogue("To Oslo.", ["city"], "When?", "REQUEST", "date"),
        dialogue("On Monday.", ["date"], "Where to?", "REQUEST", "city"),
        dialogue("A bus, please.", [], "How many of you?", "REQUEST", "seats"),
    ]
    cases = list(redundant_question(list(agent_turns(dialogues)), 10, random.Random(0)))
    assert {(case.prefix[0].text, *case.candidates) for case in cases} == {
        ("To Oslo.", "When?", "Where to?"),
        ("On Monday.", "Where to?", "When?"),
    }
    assert sum(hit(list(map(len, case.candidates))) for case in cases) / len(cases) == 0.5


def test_a_swapped_value_is_one_that_the_history_does_not_hold():
    dialogues = [
        dialogue("To Oslo.", ["city"], "Oslo, yes?", "CONFIRM", "city", ["Oslo"]),
        dialogue("To Rome, not Oslo.", ["city"], "Rome, yes?", "CONFIRM", "city", ["Rome"]),
    ]
    [case] = swapped_value(list(agent_turns(dialogues)), 10, random.Random(0))
    assert case.candidates == ["Oslo, yes?", "Rome, yes?"]
