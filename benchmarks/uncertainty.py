"""Does the uncertainty of a model trained on SGD rise on other corpora?

python -m benchmarks.uncertainty MODEL sgd=FOLDER crosswoz=FOLDER intercode=FOLDER star=FOLDER
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu

from benchmarks.corpora import records_of, turns_of
from pair_agent import Reranker
from pair_agent.rerank.reranker import Request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("corpora", nargs="+", help="NAME=FOLDER. The first is the one that the model was trained on")
    parser.add_argument("--dialogues", type=int, default=60)
    args = parser.parse_args()

    reranker, familiar = Reranker.load(args.model), None
    for name, folder in (corpus.split("=", 1) for corpus in args.corpora):
        [records] = records_of(name, Path(folder), "test")
        turns = turns_of(random.Random(0).sample(records, min(len(records), args.dialogues)))
        rows = reranker.details_many([Request.parse(turn.prefix, [turn.text]) for turn in turns])
        values = np.array([row[0].uncertainty for row in rows])
        familiar = values if familiar is None else familiar
        figures = {
            "median": np.median(values),
            "above_half": (values > 0.5).mean(),
            "auroc": mannwhitneyu(values, familiar).statistic / (len(values) * len(familiar)),
        }
        print(json.dumps({"corpus": name, "turns": len(values)} | {k: round(float(v), 3) for k, v in figures.items()}))


if __name__ == "__main__":
    main()
