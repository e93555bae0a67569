"""Train on simulated flights, update on hotels, and see what is left of the gain on flights.

python -m benchmarks.updating [--agent random] [--dialogues 1500] [--seed 100]
"""

import argparse
import json
import tempfile
from pathlib import Path

from pair_agent import Reranker, TrainConfig, train
from pair_agent.envs.agents import customers, play, reranked_by, write_logs
from pair_agent.envs.config import SimulateConfig

DOMAINS = ("flights", "hotels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--agent", choices=["random", "flawed"], default="random")
    parser.add_argument("--dialogues", type=int, default=1500)
    parser.add_argument("--customers", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=100)
    args = parser.parse_args()

    tests = [SimulateConfig(dialogues=args.customers, domain=d, unseen=True, seed=args.seed + 1000) for d in DOMAINS]
    first = [play(list(customers(test)), args.agent) for test in tests]
    with tempfile.TemporaryDirectory() as scratch:
        flights, hotels, base = (Path(scratch) / name for name in ("flights.jsonl", "hotels.jsonl", "before"))
        for seed, (domain, path) in enumerate(zip(DOMAINS, (flights, hotels), strict=True), 2 * args.seed):
            write_logs(SimulateConfig(dialogues=args.dialogues, agent=args.agent, domain=domain, seed=seed), path)
        runs = {
            "before": (flights, {}),
            "ewc": (hotels, {"start_from": base}),
            "unprotected": (hotels, {"start_from": base, "ewc": 0}),
            "ewc_and_replay": (hotels, {"start_from": base, "replay": flights}),
        }
        for name, (logs, settings) in runs.items():
            train(logs, Path(scratch) / name, TrainConfig(seed=args.seed, **settings))
            choose = reranked_by(Reranker.load(Path(scratch) / name))
            success = [play(list(customers(test)), args.agent, choose, 5) for test in tests]
            gains = {f"{d}_gain": round(now - was, 3) for d, now, was in zip(DOMAINS, success, first, strict=True)}
            print(json.dumps({"model": name} | gains), flush=True)


if __name__ == "__main__":
    main()
