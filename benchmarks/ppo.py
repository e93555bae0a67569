"""PPO on the booking simulator, from recipes/ppo_tiny.yaml. A run that has finished in FOLDER is not repeated.

python -m benchmarks.ppo tune FOLDER      # on seed 0, equally many settings with PAIR and with the outcome alone
python -m benchmarks.ppo compare FOLDER   # each one's best settings on seeds 1 to 3; writes FOLDER/compare.png
python -m benchmarks.ppo domains FOLDER   # flights, then hotels, with and without EWC

Further flags go to every `pair ppo`.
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

RATES = (1e-4, 2e-4, 4e-4)
TRIED: dict[str, list[Settings]] = {
    "pair": [{"learning_rate": rate, "pair_weight": weight} for rate in RATES for weight in (0.1, 0.5)],
    "outcome": [{"learning_rate": rate, "pair_weight": 0, "gae_lambda": lam} for rate in RATES for lam in (0.5, 0.95)],
}
SEEDS = (1, 2, 3)
PROTECTIONS: dict[str, Settings] = {
    "nothing": {"ewc_strength": 0, "on_regression": "report"},
    "ewc_100000": {"ewc_strength": 100_000, "on_regression": "report"},
    "ewc_1000": {"ewc_strength": 1000, "on_regression": "report"},
    "rehearsal": {"ewc_strength": 0, "rehearse": 0.25, "on_regression": "report"},
}


class Bench:
    def __init__(self, folder: Path, jobs: int, flags: list[str]) -> None:
        self.folder, self.jobs, self.flags = folder, jobs, flags

    def run(self, runs: dict[str, Settings]) -> None:
        with ThreadPoolExecutor(self.jobs) as pool:
            list(pool.map(self._run, runs, runs.values()))

    def stages(self, seeds: tuple[int, ...], env: str = "flights") -> dict[int, Settings]:
        """Make each seed's logs, PAIR and warm start, and give the settings that reuse them."""
        only = {"episodes": 0, "check_episodes": 1, "test_episodes": 1}
        self.run({f"{env}-{seed}": only | {"env": env, "seed": seed} for seed in seeds})
        return {
            seed: {"seed": seed, "simulate": 0, "sft_epochs": 0}
            | {"logs": made / "logs.jsonl", "pair": made / "pair", "model": made / "sft"}
            for seed in seeds
            for made in [self.folder / f"{env}-{seed}"]
        }

    def checks(self, name: str) -> list[dict[str, Any]]:
        rows = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        return [row for row in rows if "held_out" in row]

    def curve(self, name: str) -> np.ndarray:
        """(2, checks) Episodes, and held-out success."""
        return np.array([(row["episodes"], row["held_out"]["success"]) for row in self.checks(name)]).T

    def summary(self, name: str) -> dict[str, Any]:
        return json.loads((self.folder / name / "summary.json").read_text())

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
    """The settings of each arm with the highest mean success over its checks."""
    start = bench.stages((0,))[0] | {"test_episodes": 1}
    bench.run({f"tune-{arm}-{i}": start | each for arm in TRIED for i, each in enumerate(TRIED[arm])})
    best = {}
    for arm, tried in TRIED.items():
        means = [bench.curve(f"tune-{arm}-{i}")[1].mean() for i in range(len(tried))]
        for settings, mean in zip(tried, means, strict=True):
            print(json.dumps({"arm": arm, **settings, "mean_success": round(mean, 3)}))
        best[arm] = tried[np.argmax(means)]
    return best


def compare(bench: Bench) -> None:
    best, starts = tune(bench), bench.stages(SEEDS)
    bench.run({f"{arm}-{seed}": starts[seed] | best[arm] for arm in best for seed in SEEDS})
    curves = {arm: np.array([bench.curve(f"{arm}-{seed}") for seed in SEEDS]) for arm in best}
    episodes, means = curves["pair"][0, 0], {arm: curve[:, 1].mean(0) for arm, curve in curves.items()}
    axes = (figure := Figure((7.5, 4.2), layout="constrained")).subplots()
    for (arm, curve), colour, label in zip(curves.items(), ["C0", "C1"], ("With PAIR", "Outcome alone"), strict=True):
        axes.plot(episodes, curve[:, 1].T, color=colour, alpha=0.3, linewidth=1)
        axes.plot(episodes, means[arm], color=colour, linewidth=2, label=label)
        tests = [[bench.summary(f"{arm}-{seed}")[f"success_{when}"] for seed in SEEDS] for when in ("before", "after")]
        firsts = {level: _first(episodes, means[arm], level) for level in (0.7, 0.8, 0.9, max(means["outcome"]))}
        print(json.dumps({"arm": arm, **best[arm], "before": tests[0], "after": tests[1], "episodes_to": firsts}))
    axes.set(xlabel="Training episodes", ylabel="True success on held-out episodes")
    axes.set_title("The booking simulator: three seeds, and their mean")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(bench.folder / "compare.png", dpi=100)


def domains(bench: Bench) -> None:
    """The warm start and PAIR know both domains. Success is the last check's, as choosing a check would protect too."""
    start = bench.stages((0,), "booking")[0]
    bench.run({"first": start | {"env": "flights"}})
    moved = start | {"model": bench.folder / "first/policy", "env": "hotels", "keep": "flights", "test_episodes": 1}
    bench.run({f"{name}-{s}": moved | each | {"seed": s} for name, each in PROTECTIONS.items() for s in SEEDS})
    for name in PROTECTIONS:
        for when, index in (("before", 0), ("after", -1)):
            rows = [bench.checks(f"{name}-{seed}")[index] for seed in SEEDS]
            flights, hotels = [row["kept"]["flights"] for row in rows], [row["held_out"]["success"] for row in rows]
            print(json.dumps({"protection": name, "when": when, "flights": flights, "hotels": hotels}))


def _first(episodes: np.ndarray, success: np.ndarray, level: float) -> int | None:
    """The first check at or above a level."""
    return next((int(count) for count, value in zip(episodes, success, strict=True) if value >= level), None)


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
