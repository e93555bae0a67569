"""`pair grid`: train, measure and watch the GridWorld agent."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from pair_agent.cli.options import Overwrite, with_config
from pair_agent.grid.config import EvalConfig, GridConfig, MapConfig
from pair_agent.progress import console

grid = typer.Typer(no_args_is_help=True)

Run = Annotated[Path, typer.Argument(metavar="DIR", help="A folder made by `pair grid train`.")]


@grid.command()
@with_config("steps", "seed", "env", "size", "density", "curriculum", "controls", "replay", "ewc")
def train(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the policy, metrics and plot.")],
    config: GridConfig,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the folder's checkpoint, if any.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the folder.")] = False,
) -> None:
    """Train a policy with PPO, through a curriculum of levels."""
    from pair_agent.grid import run

    try:
        trainer = run.train(config, output, resume=resume, overwrite=overwrite)
    except KeyboardInterrupt:
        if (output / run.CHECKPOINT).exists():
            console.print(f"Interrupted. Go on with: pair grid train -o {output} --resume")
        raise
    level, last = trainer.curriculum.level, len(trainer.levels) - 1
    if level < last and trainer.config.scheduler != "progress":
        console.print(f"Warning: training ended at level {level}, short of the full task, level {last}. Raise --steps.")
    print(f"Trained for {trainer.steps:,} steps. See {output / run.PLOT}, and measure it with: pair grid eval {output}")


@grid.command("eval")
@with_config()
def evaluate(
    folder: Run,
    config: EvalConfig,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure success and SPL on unseen maps, and on the same maps with a few obstacles moved."""
    from pair_agent.grid.run import evaluate_run

    report = evaluate_run(folder, config)
    print(json.dumps(report) if as_json else _describe(report))


@grid.command()
@with_config()
def show(
    folder: Run,
    config: MapConfig,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The GIF to write.", show_default="DIR/episode.gif")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a GIF of one episode on an unseen map."""
    from pair_agent.grid.run import GIF, show_run

    path = output or folder / GIF
    print(f"{show_run(folder, config, path, overwrite)}. Wrote {path}")


def _describe(report: dict[str, Any]) -> str:
    if "env" in report:
        return "{episodes:,} episodes of {env}: return {return:.1f}, length {length:.1f}".format_map(report)
    lines = ["{episodes:,} unseen maps of {size}x{size} at density {density:g}".format_map(report)]
    for controls, task in report["tasks"].items():
        line = "success {success:.3f}, SPL {spl:.3f}, {length:.1f} steps an episode".format_map(task)
        if report["moved"]:
            line += f"; success {task['moved_success']:.3f} with {report['moved']} obstacles moved"
        if task.get("brittle"):
            line += f". WARNING: that is a drop of {task['moved_drop']:.0%}"
        lines.append(f"{controls} controls: {line}" if len(report["tasks"]) > 1 else line)
    return "\n".join(lines)
