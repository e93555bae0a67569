"""How often a model prefers the good reply in the tests of meaning, and in Taskmaster-4's rated replies.

python -m benchmarks.meaning MODEL [MODEL ...] [--sets development] [--taskmaster FOLDER]
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.meaning_cases import SETS, MeaningCase, load_cases, pairs_won
from data import convert_taskmaster4
from pair_agent import Reranker
from pair_agent.dialogue import Message
from pair_agent.rerank.reranker import Request


def on_cases(reranker: Reranker, cases: Sequence[MeaningCase]) -> dict[str, float]:
    requests = [Request(case.prefix, [case.good, case.bad]) for case in cases]
    scores: dict[tuple[Message, ...], float] = {}
    for (prefix, candidates), row in zip(requests, reranker.details_many(requests), strict=True):
        scores |= {(*prefix, reply): details.score for reply, details in zip(candidates, row, strict=True)}
    return {kind: round(won, 3) for kind, won in pairs_won(cases, lambda x, reply: scores[*x, reply]).items()}


def on_taskmaster(reranker: Reranker, folder: Path) -> dict[str, float]:
    """Each context with both a good and a bad reply counts once."""
    contexts = defaultdict(list)
    for row in convert_taskmaster4.records(folder):
        contexts[json.dumps(row["prefix"])].append(row)
    shares = []
    for rows in contexts.values():
        is_good = np.array([row["advantage"] > 0 for row in rows])
        if is_good.any() and not is_good.all():
            scores = np.array(reranker.score(rows[0]["prefix"], [row["action"] for row in rows]))
            shares.append((np.sign(scores[is_good, None] - scores[~is_good]).mean() + 1) / 2)
    return {"pairs_won": round(float(np.mean(shares)), 3), "contexts": len(shares)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--sets", nargs="*", choices=SETS, default=["development"], help="tune only on development")
    parser.add_argument("--taskmaster", type=Path)
    args = parser.parse_args()
    for model in args.models:
        reranker = Reranker.load(model)
        results = {name: on_cases(reranker, load_cases(name)) for name in args.sets}
        if args.taskmaster:
            results["taskmaster4"] = on_taskmaster(reranker, args.taskmaster)
        print(json.dumps({"model": model} | results), flush=True)


if __name__ == "__main__":
    main()
