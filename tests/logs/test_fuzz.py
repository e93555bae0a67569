"""Damage sound logs at random. They are either read or refused with our own error."""

import contextlib
import copy
import json
import random
import time
from collections import Counter

import pytest

from pair_agent.errors import PairError
from pair_agent.logs.load import load_logs
from pair_agent.logs.messages import parse_candidate, parse_messages
from pair_agent.logs.options import LogOptions
from pair_agent.logs.summary import describe, summarise
from pair_agent.logs.writing import to_record
from tests.logs.test_triples import rows_of
from tests.logs.trace_writers import TRACERS, make_conversations, per_call
from tests.logs.writers import CONTAINERS, FORMS, make_dialogues, to_jsonl

NAMES = [
    *("role", "content", "type", "text", "name", "arguments", "function", "tool_calls", "messages", "id", "reward"),
    *("turn", "time", "date", "group", "system", "prefix", "action", "split", "query", "response", "choices", "a.b"),
    *(
        "input",
        "output",
        "parts",
        "attributes",
        "toolUse",
        "state",
        "toolCallId",
        "kwargs",
        "tools",
        "delta",
        "message",
    ),
]
VALUES = [
    "user\ud83d",
    *(None, True, 0, -1, 1.5, 10**400, float("nan"), float("inf"), "", " ", "\ud83d", "\x00", "\x1b[2J", "user", "bot"),
    *("tool", "function_call", "tool_result", "tool_use", "text", "[", "[{}]", "{'a': {1, 2}}", "[[1]]", "1,234", "²"),
    *("User:", "[Agent]: x", "31/02/2024", "99:99", "0001-01-01T00:00+23:00", "1e999", "9" * 5000, "[{'role': 1j}]"),
]
BYTES = [b"", *(bytes([byte]) for byte in b'"\\,;\t\r\n[]{}:\x00\xff\xe9 '), b"\xef\xbb\xbf", b"null", b"\nAgent: "]
OPTIONS = [
    *({}, {"skip_bad": True}, {"skip_bad": True, "date_order": "day-first"}, {"turn_reward_field": "reward"}),
    *({"outcome_field": "a.b", "role_field": "role"}, {"outcome_map": "yes=2,1=0"}, {"file_is_dialogue": True}),
]


def junk(rng, depth=0):
    kind = rng.random() + depth / 6
    if kind < 0.2:
        return {rng.choice(NAMES): junk(rng, depth + 1) for _ in range(rng.randint(0, 3))}
    return [junk(rng, depth + 1) for _ in range(rng.randint(0, 2))] if kind < 0.35 else rng.choice(VALUES)


def damage_value(value, rng):
    """Replace, add or delete one thing at a random depth."""
    while True:
        key = rng.choice([*value, rng.choice(NAMES)] if isinstance(value, dict) else range(len(value)))
        inner = value.get(key) if isinstance(value, dict) else value[key]
        if not (inner and isinstance(inner, dict | list) and rng.random() < 0.85):
            break
        value = inner
    value[key] = junk(rng)
    if rng.random() < 0.2 and len(value) > 1:
        del value[key]


def damage_bytes(data, rng):
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data = data[:at] + rng.choice(BYTES) + data[at + rng.choice([0, 0, 1, 1, 9, 10**6]) :]
    return data


def fuzz_once(seed, save):
    rng = random.Random(seed)
    records = copy.deepcopy(rng.choice([*FORMS, rows_of])(make_dialogues(seed, 3, tools=True)))
    if seed % 2:
        records = json.loads(json.dumps(per_call(make_conversations(seed, 2), *rng.choice(TRACERS))))
    if (way := rng.random()) < 0.55:
        for _ in range(rng.randint(1, 3)):
            damage_value(records, rng)
        for parse in (parse_messages, parse_candidate):
            with contextlib.suppress(PairError):
                parse(junk(rng))
        source = [iter(records)] if way < 0.3 else save("a.jsonl", to_jsonl(records))
    elif way < 0.6:
        source = save("a.txt", damage_bytes(b"User: a\nAgent: b\nResolved: no\n\nUser: c Agent: d\n---\n", rng))
    elif seed % 2:
        source = save("a.jsonl", damage_bytes(to_jsonl(records), rng))
    else:
        name = rng.choice(list(CONTAINERS))
        source = save(name, damage_bytes(CONTAINERS[name](records), rng))
    options = LogOptions(**rng.choice(OPTIONS))
    try:
        if seed % 5 == 0:
            describe(summarise(source, options)).encode()
        else:
            for dialogue in load_logs(source, options):
                str([to_record(dialogue), *(message.text.encode() for message in dialogue.messages)])
    except PairError as error:
        assert str(error).encode()
        assert "\x1b" not in str(error)
        return "refused"
    return "read"


def test_damaged_logs_raise_only_our_own_error(save):
    results = Counter(fuzz_once(seed, save) for seed in range(900))
    assert min(results["read"], results["refused"]) > 100


@pytest.mark.slow
def test_minutes_of_damaged_logs_raise_only_our_own_error(save):
    results, deadline = Counter(), time.process_time() + 180
    while time.process_time() < deadline:
        results[fuzz_once(900 + results.total(), save)] += 1
    print(results)
    assert min(results["read"], results["refused"]) > 1000
