"""The picture of a PPO run."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pair_agent.files import atomic

_TITLES = {
    "success": "True success",
    "external_reward": "External reward for an episode",
    "pair_score": "PAIR's score for a turn",
    "kl": "KL from the starting policy (nats a token)",
    "lambda": "Lambda, the weight of PAIR",
    "turns": "Agent turns in an episode",
}


def plot(history: list[dict[str, Any]], path: Path) -> None:
    """Draw the rows of `metrics.jsonl` against the episodes played."""
    figure = Figure((13, 6.6), layout="constrained")
    for (name, title), axes in zip(_TITLES.items(), figure.subplots(2, 3, sharex=True).flat, strict=True):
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
