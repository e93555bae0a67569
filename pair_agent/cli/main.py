"""The entry point: the list of commands, and how errors reach the user."""

import re
import signal
import sys

import typer

from pair_agent.cli import evaluate, finetune, grid, reward, serve, simulation
from pair_agent.cli.inspect import inspect
from pair_agent.errors import PairError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_FIRST = (simulation.demo, inspect, reward.build, reward.train, reward.rerank)
for command in (*_FIRST, *evaluate.COMMANDS, *serve.COMMANDS, *finetune.COMMANDS, simulation.simulate):
    app.command()(command)
app.add_typer(grid.app, name="grid")


@app.callback()
def pair() -> None:
    """Learn from a conversational agent's logs which replies work, and pick the best of N."""


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that half-written outputs are removed
    try:
        app()
    except (PairError, OSError) as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        if not (advice := _how_to_install(error.name or "")):
            raise
        sys.exit(f"Error: {advice}")


def _how_to_install(module: str) -> str | None:
    from importlib.metadata import requires

    for line in requires("pair_agent") or ():
        if found := re.fullmatch(rf'({re.escape(module)}[<>=][^;]*); extra == "(chat|finetune)"', line):
            return (
                f'This command needs the {found[2]} extra. Run pip install "{found[1]}", '
                f'or pip install ".[{found[2]}]" in a clone of pair_agent.'
            )
    return None
