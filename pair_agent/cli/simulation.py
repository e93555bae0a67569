"""`pair simulate` and `pair demo`."""

from pathlib import Path
from typing import Annotated

import typer

from pair_agent.cli.options import Overwrite, with_config
from pair_agent.envs.config import DemoConfig, SimulateConfig
from pair_agent.files import check_replaceable


@with_config()
def simulate(
    output: Annotated[Path, typer.Option("--output", "-o", help="A JSON Lines file, or - for standard output.")],
    config: SimulateConfig,
    overwrite: Overwrite = False,
) -> None:
    from pair_agent.envs.agents import is_simulated, write_logs

    check_replaceable(output, "simulated logs", is_simulated, overwrite)
    success = write_logs(config, output)
    config.save_beside(output)
    typer.echo(f"Wrote {config.dialogues:,} simulated dialogues to {output}; {success:.0%} succeeded.", err=True)


@with_config()
def demo(
    config: DemoConfig,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new folder in which to keep the logs and the model.")
    ] = None,
) -> None:
    from pair_agent.demo import run_demo

    typer.echo(run_demo(config, output).describe())
