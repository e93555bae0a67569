"""Train on a public corpus, and give the report's figures, each beside its baselines.

    python -m benchmarks.eval_corpora NAME FOLDER -o DIR [--train NAME=VALUE ...]

InterCode is trained on final outcomes, and also judged by its true step rewards. Taskmaster-4 has few contexts with
both a good and a bad reply, so it is trained five times and every context is held out once. Models in DIR are reused.
"""

import argparse
import importlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from xxhash import xxh3_64_intdigest

from benchmarks.eval_settings import parse
from pair_agent import Reranker, TrainConfig, load_logs, train
from pair_agent.evaluate.config import EvalConfig
from pair_agent.evaluate.metrics import agreement, rivals, scores_by_scorer
from pair_agent.evaluate.report import evaluate
from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.scoring import score_turns
from pair_agent.logs.corpus import Logs
from pair_agent.rerank.reranker import Request

Columns = dict[str, np.ndarray]
FOLDS = 5


def trained(records: list[dict[str, Any]], model: Path, config: TrainConfig) -> Logs:
    logs = load_logs(records, config)
    if not model.exists():
        train(logs, model, config)
    return logs


def held_out_turns(model: Path, logs: Logs) -> tuple[Sample, Columns]:
    """Of the test split: each turn's score by every scorer, and by the two parts of PAIR's; and where it belongs."""
    reranker = Reranker.load(model)
    sample = Sample.draw(logs, logs.splits == "test", reranker, EvalConfig())
    scored = score_turns(reranker, sample, sample.chosen, 0, width=1)
    scores = scores_by_scorer(scored, scored.with_shuffled_prefixes(reranker))
    scores |= {"advantage": scored.pair.advantage, "fit": scored.pair.fit}
    # The meaning check is too slow for every turn, so the whole score is valid only within a prefix.
    _, prefix_of, counts = np.unique(sample.prefix_keys[scored.actions], return_inverse=True, return_counts=True)
    rivalled = np.flatnonzero(counts[prefix_of] > 1)
    actions, scores["whole_score"] = scored.actions[rivalled], scored.pair.score.copy()
    requests = list(map(Request, sample.prefixes(actions), ([sample.replies[action]] for action in actions)))
    scores["whole_score"][rivalled, 0] = [row[0].score for row in reranker.details_many(requests)]
    places = {"prefix": sample.prefix_keys, "dialogue": sample.turns.dialogue_of, "key": sample.keys}
    places |= {"cluster": sample.clusters, "rating": sample.turns.given}
    return sample, {n: x[:, 0] for n, x in scores.items()} | {n: x[scored.actions] for n, x in places.items()}


def agreements(columns: Columns, within: Iterable[str]) -> dict[str, Any]:
    scores = dict(columns)
    places = {name: scores.pop(name) for name in ("prefix", "dialogue", "key", "cluster", "rating")}
    result = {}
    for place in within:
        groups = rivals(places[place], places["key"], places["rating"])
        rest = (places["rating"], groups, places["key"], places["cluster"])
        result[f"within_{place}"] = {"groups": len(groups)} | {name: agreement(x, *rest) for name, x in scores.items()}
    return result


def taskmaster(records: list[dict[str, Any]], output: Path, config: TrainConfig, folds: Iterable[int]) -> Columns:
    parts = defaultdict(list)
    tenths = [xxh3_64_intdigest(record["group"].encode()) % (2 * FOLDS) for record in records]
    for fold in folds:
        splits = {2 * fold: "test", 2 * fold + 1: "test", (2 * fold + 2) % (2 * FOLDS): "validation"}
        rows = [row | {"split": splits.get(tenth, "train")} for row, tenth in zip(records, tenths, strict=True)]
        model = output / f"model-{fold}"
        for name, column in held_out_turns(model, trained(rows, model, config))[1].items():
            parts[name].append(column)
    return {name: np.concatenate(columns) for name, columns in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus", choices=["star", "taubench", "intercode", "taskmaster4"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--test-share", type=float, default=0.25)
    parser.add_argument("--folds", type=int, nargs="+", default=range(FOLDS), help="of Taskmaster-4")
    args, settings = parse(parser)

    records = list(importlib.import_module(f"data.convert_{args.corpus}").records(args.folder))
    config, model = TrainConfig(test_share=args.test_share, **settings), args.output / "model"
    if args.corpus == "taskmaster4":
        result = agreements(taskmaster(records, args.output, config, args.folds), ["prefix"])
    else:
        logs = trained(records, model, config)
        report = evaluate(model, logs, args.output, EvalConfig(overwrite=True))
        result = {"verdict": report.describe(), "beyond_prefix": report.figures.beyond_prefix}
    if args.corpus == "intercode":
        sample, columns = held_out_turns(model, logs)
        steps = {row["id"]: [m["step_reward"] for m in row["messages"] if "step_reward" in m] for row in records}
        columns["rating"] = np.concatenate([steps[sample.logs.ids[dialogue]] for dialogue in sample.chosen])
        result |= agreements(columns, ["prefix", "dialogue"])
        # Looking at the schema helps, and never earns a step reward. Among queries, that reward is the right measure.
        queries = np.array([reply.text.upper().startswith("SELECT") for reply in sample.replies[: len(columns["key"])]])
        among_queries = agreements({name: x[queries] for name, x in columns.items()}, ["prefix", "dialogue"])
        result |= {f"queries_{name}": figures for name, figures in among_queries.items()}
    print(orjson.dumps(result).decode())


if __name__ == "__main__":
    main()
