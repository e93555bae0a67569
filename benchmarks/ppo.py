"""PPO on the booking simulator, from recipes/ppo_tiny.yaml. A run that has finished in FOLDER is not repeated.

python -m benchmarks.ppo tune FOLDER      # on seed 0, equally many settings with PAIR and with the outcome alone
python -m benchmarks.ppo compare FOLDER   # each one's best settings on seeds 1 to 3; writes FOLDER/compare.png
python -m benchmarks.ppo domains FOLDER   # flights, then hotels, with and without EWC

All seeds share one warm start and one PAIR model. The curves are those of the training episodes: each has a new
customer, and is played before it is learned from. Further flags go to every `pair ppo`.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

RECIPE = Path(__file__).parents[1] / "recipes/ppo_tiny.yaml"
Settings = dict[str, Any]

RATES = (1e-4, 3e-4)
TRIED: dict[str, list[Settings]] = {
    "pair": [{"learning_rate": rate, "pair_weight": weight} for rate in RATES for weight in (0.2, 0.6)],
    "outcome": [{"learning_rate": rate, "pair_weight": 0, "gae_lambda": lam} for rate in RATES for lam in (0.5, 0.9)],
}
SEEDS = (1, 2, 3)
PROTECTIONS: dict[str, Settings] = {
    "nothing": {"ewc_strength": 0},
    "ewc_100": {"ewc_strength": 100},
    "ewc_300": {"ewc_strength": 300},
    "ewc_10000": {"ewc_strength": 10_000},
}
UNCHECKED = {"check_every": 1000, "check_episodes": 1, "test_episodes": 1}
POINT = 128
"""Episodes for each point of a curve."""


class Bench:
    def __init__(self, folder: Path, jobs: int, flags: list[str]) -> None:
        self.folder, self.jobs, self.flags = folder, jobs, flags

    def run(self, runs: dict[str, Settings]) -> None:
        with ThreadPoolExecutor(self.jobs) as pool:
            list(pool.map(self._run, runs, runs.values()))

    def stages(self, env: str) -> Settings:
        """Make the logs, PAIR and warm start, and give the settings that reuse them."""
        self.run({env: UNCHECKED | {"episodes": 0, "env": env}})
        made = {"logs": "logs.jsonl", "pair": "pair", "model": "sft"}
        return {"simulate": 0, "sft_epochs": 0} | {flag: self.folder / env / name for flag, name in made.items()}

    def rows(self, name: str) -> list[dict[str, Any]]:
        return list(map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines()))

    def curve(self, name: str) -> np.ndarray:
        rows = self.rows(name)[1:]
        return np.reshape([row["success"] for row in rows], (rows[-1]["episodes"] // POINT, -1)).mean(1)

    def _run(self, name: str, settings: Settings) -> None:
        if (self.folder / name / "summary.json").exists():
            return
        if settings.get("pair_weight") == 0:
            settings = {key: value for key, value in settings.items() if key not in ("pair", "logs")}
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
        command = [sys.executable, "-m", "pair_agent", "ppo", "--config", RECIPE, "-o", self.folder / name, "--resume"]
        with (self.folder / f"{name}.log").open("w") as log:
            subprocess.run([*command, *self.flags, *flags], stdout=log, stderr=log, check=True)


def tune(bench: Bench) -> dict[str, Settings]:
    """The settings of each arm with the highest success in the second half of a short run."""
    start = bench.stages("flights") | UNCHECKED | {"episodes": 4 * POINT}
    bench.run({f"tune-{arm}-{i}": start | each for arm in TRIED for i, each in enumerate(TRIED[arm])})
    best = {}
    for arm, tried in TRIED.items():
        means = [bench.curve(f"tune-{arm}-{i}")[2:].mean() for i in range(len(tried))]
        for settings, mean in zip(tried, means, strict=True):
            print(json.dumps({"arm": arm, **settings, "success": round(mean, 3)}), flush=True)
        best[arm] = tried[np.argmax(means)]
    return best


def compare(bench: Bench) -> None:
    best, start = tune(bench), bench.stages("flights") | UNCHECKED | {"episodes": 8 * POINT}
    bench.run({f"{arm}-{seed}": start | best[arm] | {"seed": seed} for seed in SEEDS for arm in best})
    axes = (figure := Figure((7.5, 4.2), layout="constrained")).subplots()
    for arm, colour, label in (("pair", "C0", "With PAIR"), ("outcome", "C1", "Outcome alone")):
        curves = np.array([bench.curve(f"{arm}-{seed}") for seed in SEEDS])
        episodes = POINT * (np.arange(curves.shape[1]) + 0.5)
        axes.plot(episodes, curves.T, color=colour, alpha=0.3, linewidth=1)
        axes.plot(episodes, curves.mean(0), color=colour, linewidth=2, label=label)
        ends = {"mean": curves.mean(0).round(3).tolist(), "last": curves[:, -1].round(3).tolist()}
        print(json.dumps({"arm": arm, **best[arm], **ends}))
    axes.set(xlabel="Training episodes", ylabel="True success with new customers", xlim=0, ylim=(0, 1))
    axes.set_title("The booking simulator: three seeds, and their mean")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(bench.folder / "compare.png", dpi=100)


def domains(bench: Bench) -> None:
    """The warm start and PAIR know both domains. Success is the last check's, as choosing a check would protect too."""
    start = bench.stages("booking") | UNCHECKED
    bench.run({"first": start | {"env": "flights", "check_episodes": 64}})
    moved = start | {"model": bench.folder / "first/policy", "env": "hotels", "keep": "flights", "seed": 1}
    moved |= {"on_regression": "report", "check_episodes": 256}
    bench.run({name: moved | each for name, each in PROTECTIONS.items()})
    for name in PROTECTIONS:
        rows = [bench.rows(name)[index] for index in (0, -1)]
        flights, hotels = [row["kept"]["flights"] for row in rows], [row["held_out"]["success"] for row in rows]
        print(json.dumps({"protection": name, "flights": flights, "hotels": hotels}))


def main() -> None:
    jobs = {job.__name__: job for job in (tune, compare, domains)}
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go at once")
    args, flags = parser.parse_known_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    jobs[args.job](Bench(args.folder, args.jobs, flags))


if __name__ == "__main__":
    main()
