"""Train on a public corpus with `pair train` or a peer, and test on dialogues that were kept out of its file.

    python -m benchmarks.corpora sgd FOLDER [--dialogues N] [--peer bi_encoder] [flags for pair train]

SGD has the tests of prefix awareness. The other corpora have selection among 10.
"""

import argparse
import importlib
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from benchmarks.common import accuracy, train_timed
from benchmarks.sgd_cases import TESTS, Turn, agent_turns, selection
from data.convert_sgd import raw_dialogues
from pair_agent import Reranker, load_logs
from pair_agent.reward.defaults import ENGLISH


def part_of(name: str) -> str:
    """A fifth of the dialogues is held out: half to choose settings on, and half for the reported figures."""
    return {0: "test", 1: "development"}.get(xxh3_64_intdigest(name.encode(), seed=7) % 10, "train")


def records_of(corpus: str, folder: Path, *parts: str) -> list[list[dict[str, Any]]]:
    records = list(importlib.import_module(f"data.convert_{corpus}").records(folder))
    return [[row for row in records if part_of(str(row.get("group", row["id"]))) == part] for part in parts]


def turns_of(records: list[dict[str, Any]]) -> list[Turn]:
    return [Turn(list(d.messages[:index]), d.messages[index].text) for d in load_logs(records) for index in d.actions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus", choices=["sgd", "star", "taubench", "crosswoz"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dialogues", type=int, help="train on a sample of this size")
    parser.add_argument("--part", choices=["test", "development"], default="test")
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--cached", action="store_true", help="use the usual vector cache, which spoils the timing")
    parser.add_argument("--keep", type=Path, help="a folder for the model; one that is already there is only tested")
    parser.add_argument("--peer", choices=["bi_encoder", "cross_encoder"], help="train this in PAIR's place")
    parser.add_argument("--peer-minutes", type=float, default=10)
    args, flags = parser.parse_known_args()

    training, held_out = records_of(args.corpus, args.folder, "train", args.part)
    training = random.Random(0).sample(training, min(len(training), args.dialogues or len(training)))
    if args.corpus == "sgd":
        names = {record["id"] for record in held_out}
        turns = list(agent_turns([raw for raw in raw_dialogues(args.folder) if raw["dialogue_id"] in names]))
        tests = {name: test for name, test in TESTS.items() if not (args.peer and name == "junk")}
    else:
        turns, tests = turns_of(held_out), {"selection": selection}

    with tempfile.TemporaryDirectory() as scratch:
        folder, result = args.keep or Path(scratch), {"dialogues": len(training)}
        if args.peer:
            peer, start = getattr(importlib.import_module("benchmarks.peers"), args.peer), time.perf_counter()
            score = peer(training, ENGLISH, 60 * args.peer_minutes)
            result |= {"seconds": round(time.perf_counter() - start), "cpu_seconds": round(time.process_time())}
        else:
            if not (folder / "model").exists():
                result |= train_timed(training, folder, ["--expert", *flags], args.cached)
            score = Reranker.load(folder / "model").score_many
        result |= {name: accuracy(score, test(turns, args.cases, random.Random(0))) for name, test in tests.items()}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
