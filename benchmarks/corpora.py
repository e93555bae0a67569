"""Train on a public corpus with `pair train`, and test on dialogues that were kept out of its file.

    python -m benchmarks.corpora sgd FOLDER [--dialogues N] [flags for pair train]

SGD has the tests of prefix awareness. The other corpora have selection among 10.
"""

import argparse
import importlib
import json
import random
import tempfile
from pathlib import Path

from xxhash import xxh3_64_intdigest

from benchmarks.common import accuracy, train_timed
from benchmarks.sgd_cases import TESTS, Turn, agent_turns, selection
from data.convert_sgd import raw_dialogues
from pair_agent import Reranker, load_logs


def part_of(name: str) -> str:
    """A fifth of the dialogues is held out: half to choose settings on, and half for the reported figures."""
    return {0: "test", 1: "development"}.get(xxh3_64_intdigest(name.encode(), seed=7) % 10, "train")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus", choices=["sgd", "star", "taubench", "crosswoz"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dialogues", type=int, help="train on a sample of this size")
    parser.add_argument("--part", choices=["test", "development"], default="test")
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--cached", action="store_true", help="use the usual vector cache, which spoils the timing")
    parser.add_argument("--keep", type=Path, help="a folder for the model; one that is already there is only tested")
    args, flags = parser.parse_known_args()

    records = list(importlib.import_module(f"data.convert_{args.corpus}").records(args.folder))
    parts = [part_of(str(record.get("group", record["id"]))) for record in records]
    training = [record for record, part in zip(records, parts, strict=True) if part == "train"]
    training = random.Random(0).sample(training, min(len(training), args.dialogues or len(training)))
    held_out = [record for record, part in zip(records, parts, strict=True) if part == args.part]
    if args.corpus == "sgd":
        names = {record["id"] for record in held_out}
        turns = list(agent_turns([raw for raw in raw_dialogues(args.folder) if raw["dialogue_id"] in names]))
        tests = TESTS
    else:
        dialogues = load_logs(held_out)
        turns = [Turn(list(d.messages[:index]), d.messages[index].text) for d in dialogues for index in d.actions]
        tests = {"selection": selection}

    with tempfile.TemporaryDirectory() as scratch:
        folder, result = args.keep or Path(scratch), {"dialogues": len(training)}
        if not (folder / "model").exists():
            result |= train_timed(training, folder, ["--expert", *flags], args.cached)
        reranker = Reranker.load(folder / "model")
        result |= {name: accuracy(reranker, test(turns, args.cases, random.Random(0))) for name, test in tests.items()}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
