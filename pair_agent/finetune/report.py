"""What a PPO run tells its user: its progress, its summary and its plot."""

from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from pair_agent.files import atomic
from pair_agent.finetune.learner import Learner
from pair_agent.finetune.processes import get_processes
from pair_agent.progress import say

_NO_SUCCESS = "No true success was measured: logged prefixes have no user to answer, so PAIR alone judged the replies."
_PLOT_TITLES = {
    "success": "True success",
    "external_reward": "External reward for an episode",
    "pair_score": "PAIR's score for a turn",
    "kl": "KL from the starting policy (nats a token)",
    "lambda": "Lambda, the weight of PAIR",
    "turns": "Agent turns in an episode",
}


class PpoSummary(NamedTuple):
    """Before is the starting policy, and after is the chosen one, on test episodes that chose nothing."""

    success_before: float | None
    success_after: float | None
    pair_score_before: float | None
    pair_score_after: float | None
    """Both are by the run's last PAIR."""
    kept: dict[str, dict[str, float]]
    """This holds `success_before` and `success_after` in each kept environment."""
    test_episodes: int
    episodes: int
    chosen_at_episodes: int
    processes: int
    notes: list[str]
    left_out: dict[str, list[str]]
    """These are the ids of the logged dialogues that the chat template cannot hold, by reason."""

    def describe(self) -> str:
        name, before, after = "True success", self.success_before, self.success_after
        if before is None:
            name, before, after = "PAIR's score", self.pair_score_before, self.pair_score_after
        lines = [f"{name} on {self.test_episodes:,} held-out episodes: {before:.3f} before, {after:.3f} after."]
        for env, figures in self.kept.items():
            lines.append("In {}: {success_before:.3f} before, {success_after:.3f} after.".format(env, **figures))
        lines.append(f"The best check came after {self.chosen_at_episodes:,} of {self.episodes:,} episodes.")
        return "\n".join(lines + self.notes)


def summarise(learner: Learner, left_out: dict[str, list[str]]) -> PpoSummary:
    """Test the starting policy and the chosen one. Every process must call this."""

    envs = (learner.env, *learner.retention.envs)

    def test(weights: Any) -> list[dict[str, float]]:
        with learner.policy.with_weights(weights):
            return [learner.measure(env, learner.config.test_episodes, "test")[0] for env in envs]

    before = test(learner.starting_weights)
    after = test(learner.best_weights) if learner.best["iteration"] else before
    before = [  # The second test may have met a lower outcome than the first gave its stalled episodes.
        figures | {"success": learner.player.success_now(env.name, figures)} if env.judged else figures
        for env, figures in zip(envs, before, strict=True)
    ]
    notes = [] if learner.env.judged else [_NO_SUCCESS]
    if learner.iteration and not learner.best["iteration"]:
        notes.append("No later check was as good as the first, so the policy is the starting one.")
    trips = sum("guard" in row for row in learner.history)
    if trips:
        notes.append(f"The guard against reward hacking lowered lambda at {trips} of the checks.")
    if share := after[0]["cut_short"]:
        notes.append(f"--max-turns or --max-tokens stopped {share:.1%} of the test episodes before their end.")
    if count := sum(map(len, left_out.values())):
        notes.append(f"The chat template cannot hold {count:,} of the logged dialogues, which summary.json names.")
    kept = zip(learner.config.keep, before[1:], after[1:], strict=True)
    return PpoSummary(
        before[0].get("success"),
        after[0].get("success"),
        before[0].get("pair_score"),
        after[0].get("pair_score"),
        {name: {"success_before": old["success"], "success_after": new["success"]} for name, old, new in kept},
        learner.config.test_episodes,
        learner.history[-1]["episodes"],
        learner.best["episodes"],
        get_processes().world_size,
        notes,
        dict(left_out),
    )


def print_progress(row: dict[str, Any]) -> None:
    at = f"Episode {row['episodes']:,}:"
    if held_out := row.get("held_out"):
        figures = {"success": held_out.get("success"), "PAIR's score": held_out.get("pair_score"), "KL": row.get("kl")}
        figures |= {f"success in {name}": value for name, value in row.get("kept", {}).items()}
        measured = [f"{name} {value:.3f}" for name, value in figures.items() if value is not None]
        say(f"{at} held-out {', '.join(measured)}")
    if row.get("regression", "passed") != "passed":
        say(f"{at} success in a kept environment fell by more than the tolerance: {row['regression']}.")
    for event in ("guard", "refresh"):
        if event in row:
            say(f"{at} {row[event]}")


def plot(history: list[dict[str, Any]], path: Path) -> None:
    """Draw the rows of `metrics.jsonl` against the episodes played."""
    figure = Figure((13, 6.6), layout="constrained")
    for (name, title), axes in zip(_PLOT_TITLES.items(), figure.subplots(2, 3, sharex=True).flat, strict=True):
        lines = {
            "training": [row.get(name) for row in history],
            "held out": [row.get("held_out", {}).get(name) for row in history],
        }
        if name == "success":
            lines |= {env: [row.get("kept", {}).get(env) for row in history] for env in history[0].get("kept", {})}
        for label, values in lines.items():
            if points := [(row["episodes"], y) for row, y in zip(history, values, strict=True) if y is not None]:
                style: dict[str, Any] = {"linewidth": 1} if label == "training" else {"marker": "o"}
                axes.plot(*zip(*points, strict=True), label=label.replace("$", r"\$"), **style)
        if not axes.lines:
            axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
            axes.set_yticks([])
        events = {
            "success": ("rolled back", [row for row in history if row.get("regression") == "rolled back"]),
            "pair_score": ("refresh", [row for row in history if "refresh" in row]),
            "lambda": ("guard", [row for row in history if "guard" in row]),
        }
        label, rows = events.get(name, ("", []))
        for index, row in enumerate(rows):
            axes.axvline(row["episodes"], color="grey", linestyle=":", label=None if index else label)
        if len(axes.lines) > 1:
            axes.legend(fontsize="small")
        axes.set(title=title, xlabel="Episodes")
        axes.tick_params(labelbottom=True)
        axes.grid(alpha=0.3)
    with atomic(path) as draft:
        figure.savefig(draft, dpi=90)
