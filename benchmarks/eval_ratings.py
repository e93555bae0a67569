"""What 500 ratings add to small simulated logs, by how the turns were picked. The rater is the simulator's oracle.

python -m benchmarks.eval_ratings [--seeds 5] [--dialogues 500] [--train NAME=VALUE ...]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import get_args

from benchmarks.eval_settings import parse
from pair_agent import Reranker, TrainConfig, load_logs, train
from pair_agent.dialogue import Dialogue, turn_keys
from pair_agent.envs.agents import customers, first_sample, oracle_choice, play, reranked_by, sample
from pair_agent.envs.config import SimulateConfig
from pair_agent.evaluate.config import Pick, ReviewConfig
from pair_agent.evaluate.review import choose_turns, write_sheet
from pair_agent.logs.ratings import row_id

RATINGS = {
    "accept": 5,
    "answer": 5,
    "idle": 3,
    "confused": 2,
    "asked_twice": 2,
    "too_early": 2,
    "wrong": 1,
    "dropped": 1,
}


def rated_logs(config: SimulateConfig) -> tuple[list[Dialogue], dict[str, int]]:
    """Logs, and the oracle's rating of every turn by its id on a sheet."""
    logs, ratings = [], {}
    for booking in customers(config):
        marks = []
        while not booking.done:
            marks.append(RATINGS[booking.react(reply := sample(config.agent, booking, 1)[0])])
            booking.step(reply)
        logs.append(booking.dialogue())
        ratings |= {row_id(key): mark for (_, key), mark in zip(turn_keys(logs[-1]), marks, strict=True)}
    return logs, ratings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--agent", choices=["random", "flawed"], default="random")
    parser.add_argument("--dialogues", type=int, default=500)
    parser.add_argument("--ratings", type=int, default=500)
    parser.add_argument("--customers", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=100)
    args, settings = parse(parser)

    for seed in range(args.first_seed, args.first_seed + args.seeds):
        dialogues, ratings = rated_logs(SimulateConfig(dialogues=args.dialogues, agent=args.agent, seed=seed))
        logs, choosers = load_logs(dialogues), {"first": first_sample, "oracle": oracle_choice}
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(scratch) / "unrated"
            trust = {"unrated": train(logs, model, TrainConfig(seed=seed, **settings)).trust}
            choosers["unrated"] = reranked_by(unrated := Reranker.load(model))
            for pick in get_args(Pick):
                review, sheet = ReviewConfig(pick=pick, turns=args.ratings, seed=seed), Path(scratch) / f"{pick}.csv"
                rows = choose_turns(unrated, logs, review, {}, among=logs.splits != "test")
                write_sheet([row._replace(rating=ratings[row.id]) for row in rows], sheet)
                model = Path(scratch) / pick
                trust[pick] = train(logs, model, TrainConfig(seed=seed, ratings=[sheet], **settings)).trust
                choosers[pick] = reranked_by(Reranker.load(model))
        test = SimulateConfig(dialogues=args.customers, unseen=True, seed=seed + 1000)
        success = {name: play(list(customers(test)), args.agent, choose, 5) for name, choose in choosers.items()}
        print(json.dumps({"seed": seed, "trust": trust} | success), flush=True)


if __name__ == "__main__":
    main()
