"""Tool calls on tau-bench: is a wrong argument noticed, and does rewording the system prompt change the choice?

python -m benchmarks.tool_calls FOLDER [--part development] [flags for pair train]
"""

import argparse
import json
import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common import accuracy, train_timed
from benchmarks.corpora import records_of, turns_of
from benchmarks.sgd_cases import Case, Turn, selection
from pair_agent import Reranker, load_logs
from pair_agent.dialogue import Message

_ARGUMENT = re.compile(r'"(\w+)":\s?"([^"\\]{2,40})"')
_SYNONYMS = {"agent": "assistant", "user": "customer", "users": "customers", "should": "must", "help": "assist"}
_SWAPS_A_CALL = 5


def swapped_argument(turns: list[Turn], values: dict[str, list[str]], rng: random.Random) -> Iterator[Case]:
    """A logged call, against the same with an argument from the history replaced by one that is not in it."""
    for turn in turns:
        history = " ".join(message.text for message in turn.prefix if message.role != "system").lower()
        held = [match for match in _ARGUMENT.finditer(turn.text) if match[2].lower() in history]
        for match in rng.choices(held, k=_SWAPS_A_CALL) if held else ():
            if others := [value for value in values[match[1]] if value.lower() not in history]:
                swapped = turn.text[: match.start(2)] + rng.choice(others) + turn.text[match.end(2) :]
                yield Case(turn.prefix, [turn.text, swapped])


def reworded(prompt: str) -> str:
    """Another opening and close, the paragraphs in reverse, and other words for the commonest terms."""
    body = "\n\n".join(reversed(prompt.split("\n\n")))
    body = re.sub(r"\w+", lambda word: _SYNONYMS.get(word[0].lower(), word[0]), body)
    return f"You work at an airline's help desk. These are your rules.\n\n{body}\n\nBe brief and polite."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--part", choices=["test", "development"], default="test")
    args, flags = parser.parse_known_args()

    training, held_out = records_of("taubench", args.folder, "train", args.part)
    found = defaultdict(set)
    for dialogue in load_logs(training + held_out):
        for name, value in _ARGUMENT.findall(" ".join(dialogue.messages[index].text for index in dialogue.actions)):
            found[name].add(value)
    with tempfile.TemporaryDirectory() as scratch:
        result = train_timed(training, Path(scratch), flags, cache=True)
        score = Reranker.load(Path(scratch) / "model").score_many

    turns, rng = turns_of(held_out), random.Random(0)
    swaps = swapped_argument(turns, {name: sorted(values) for name, values in found.items()}, rng)
    cases = list(selection(turns, len(turns), rng))
    others = [
        Case([Message("system", reworded(m.content)) if m.role == "system" else m for m in prefix], candidates)
        for prefix, candidates in cases
    ]
    same = np.mean(np.argmax(score(cases), 1) == np.argmax(score(others), 1))
    figures = {"swapped": accuracy(score, swaps), "selection": accuracy(score, cases), "same_best": round(same, 3)}
    print(json.dumps(result | figures))


if __name__ == "__main__":
    main()
