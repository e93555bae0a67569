"""Time and memory at sizes that no public corpus has. Nothing is learned from these logs that is worth testing.

    python -m benchmarks.scale train LOGS 5000 50000 [flags for pair train]
    python -m benchmarks.scale rerank LOGS 2000 20000 --model MODEL

The dialogues of LOGS are drawn again and again. Each message, system prompts included, gains a number of its own, so
that no text is repeated and the cache saves nothing. Where there is no outcome, one is drawn.
"""

import argparse
import itertools
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import pair_timed, train_timed, write_records
from pair_agent import load_logs
from pair_agent.logs.writing import to_openai


def distinct(logs: str, most: int | None = None) -> Iterator[dict[str, Any]]:
    rng, numbers, dialogues = random.Random(0), itertools.count(), load_logs(logs)
    while True:
        dialogue = dialogues[rng.randrange(len(dialogues))]
        messages = [to_openai(m._replace(content=f"{m.content} {next(numbers)}")) for m in dialogue.messages[:most]]
        yield {"messages": messages, "reward": rng.randrange(2) if dialogue.outcome is None else dialogue.outcome}


def rows(logs: str) -> Iterator[dict[str, Any]]:
    """Every agent turn, with its logged reply as the only candidate."""
    for record in distinct(logs):
        for end, message in enumerate(messages := record["messages"]):
            if message["role"] == "assistant":
                yield {"messages": messages[:end], "candidates": [message]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("job", choices=["train", "rerank"])
    parser.add_argument("logs")
    parser.add_argument("sizes", type=int, nargs="+", help="in dialogues, or rows")
    parser.add_argument("--model")
    parser.add_argument("--messages", type=int, help="train on only this many of each dialogue")
    args, flags = parser.parse_known_args()
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            if args.job == "train":
                result = train_timed(
                    itertools.islice(distinct(args.logs, args.messages), size), Path(scratch), flags, cache=False
                )
            else:
                write_records(itertools.islice(rows(args.logs), size), source := Path(scratch, "in.jsonl"))
                result = pair_timed(["rerank", args.model, source, "-o", Path(scratch, "out.jsonl")])
        print(json.dumps({"size": size} | result), flush=True)


if __name__ == "__main__":
    main()
