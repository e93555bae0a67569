"""The picture of a run."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from pair_agent.files import atomic

_TITLES = {
    "success": "Success in training",
    "return": "Return",
    "length": "Episode length (steps)",
    "entropy": "Policy entropy (nats)",
    "level": "Level",
    "suite": "Regression suite: success on fixed maps",
}


def plot(metrics: list[dict[str, Any]], path: Path) -> None:
    """Draw the rows of `metrics.jsonl` against the step."""
    is_grid = any("suite" in row for row in metrics)
    names = list(_TITLES) if is_grid else ["return", "length", "entropy"]
    figure = Figure((13, 1.1 * len(names)), layout="constrained")
    for name, axes in zip(names, figure.subplots(len(names) // 3, 3, sharex=True).flat, strict=True):
        rows = [row for row in metrics if name in row]
        if name == "suite":
            _plot_suite(axes, rows)
        else:
            axes.plot([row["step"] for row in rows], [row[name] for row in rows], linewidth=1)
        if name in ("success", "suite"):
            axes.set_ylim(-0.03, 1.03)
        if name == "level":
            axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(title=_TITLES[name], xlabel="Environment steps")
        axes.tick_params(labelbottom=True)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.grid(alpha=0.3)
    with atomic(path) as draft:
        figure.savefig(draft, dpi=90)


def _plot_suite(axes: Axes, checks: list[dict[str, Any]]) -> None:
    for level in sorted({level for row in checks for level in row["suite"]}, key=int):
        points = [(row["step"], row["suite"][level]) for row in checks if level in row["suite"]]
        axes.plot(*zip(*points, strict=True), marker=".", linewidth=1, label=f"level {level}")
    for verdict, marker in (("rolled back", "x"), ("strengthened", "+"), ("accepted", "_")):
        rows = [row for row in checks if row["regression"] == verdict]
        if points := [(row["step"], row["suite"][str(level)]) for row in rows for level in row["dropped"]]:
            axes.plot(*zip(*points, strict=True), linestyle="", color="black", marker=marker, ms=9, label=verdict)
    axes.legend(fontsize="x-small", ncols=2)
