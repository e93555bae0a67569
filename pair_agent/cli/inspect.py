"""`pair inspect`: show how logs are read."""

import json
from typing import Annotated

import typer

from pair_agent.cli.options import LOG_SETTINGS, Sources, with_config
from pair_agent.errors import PairError
from pair_agent.logs.options import LogOptions


@with_config(
    "messages_field",
    "id_field",
    "role_field",
    "text_field",
    "user_role",
    "agent_role",
    "outcome_map",
    "where",
    *LOG_SETTINGS,
)
def inspect(
    logs: Sources,
    config: LogOptions,
    show: Annotated[str | None, typer.Option(metavar="ID", help="The dialogue to show, instead of the first.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the same as JSON.")] = False,
) -> None:
    from pair_agent.logs.summary import describe, summarise

    summary = summarise(logs, config, show)
    typer.echo(json.dumps(summary, indent=2) if as_json else describe(summary))
    if summary["error"]:
        raise PairError(summary["error"])
