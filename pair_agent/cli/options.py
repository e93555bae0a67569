"""Turn a job's `Config` into command-line flags."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from pair_agent.config import Config, flag

Sources = Annotated[list[str], typer.Argument(help="Files, folders, globs, a Hub dataset, or - for standard input.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output file, whatever it holds.")]
Command = Callable[..., None]

LOG_SETTINGS = ("outcome_field", "outcome_file", "group_field", "skip_bad")
"""These are the settings for reading logs that most people need."""
_ALIASES = {"start_from": "--from"}
"""Python does not allow these flags as a field's name."""


def with_config(*common: str) -> Callable[[Command], Command]:
    """Replace a command's `config` parameter by `--config RECIPE` and one flag for each of its fields.

    Flags override the recipe. If any `common` settings are named, `--help` shows only those, and `--help-all` the
    rest. In the help, flags are grouped under the `title` of the class that defines them.
    """

    def decorate(command: Command) -> Command:
        own_parameters = dict(inspect.signature(command).parameters)
        kind: type[Config] = own_parameters.pop("config").annotation
        if unknown := set(common) - set(kind.model_fields):
            raise TypeError(f"{kind.__name__} has no setting {unknown.pop()!r} to show in --help.")

        @functools.wraps(command)
        def run(recipe: Path | None, help_all: bool | None, **values: Any) -> None:
            settings = {name: values.pop(name) for name in kind.model_fields}
            given = {name: value for name, value in settings.items() if value is not None}
            command(config=kind.load(recipe, **given), **values)

        signature = inspect.Signature([*own_parameters.values(), *_parameters(kind, common)])
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        return run

    return decorate


def _parameters(kind: type[Config], common: Collection[str]) -> list[inspect.Parameter]:
    recipe = typer.Option("--config", help="A YAML recipe with any of the settings. Flags override it.")
    help_all = typer.Option(
        "--help-all",
        help=f"Show all {len(kind.model_fields)} settings and exit.",
        hidden=not common,
        is_eager=True,
        callback=_show_all_help,
    )
    parameters = {"recipe": _optional("recipe", Path, recipe), "help_all": _optional("help_all", bool, help_all)}
    owners: tuple[Any, ...] = kind.__mro__
    for owner in owners:
        for name in inspect.get_annotations(owner):
            if name not in kind.model_fields or name in parameters:
                continue
            field = kind.model_fields[name]
            default = "required" if field.is_required() else field.get_default(call_default_factory=True)
            option = typer.Option(
                *([_ALIASES[name], flag(name)] if name in _ALIASES else []),
                help=field.description,
                show_default=False if default in (None, []) else str(default),
                rich_help_panel=owner.model_config.get("title"),
                hidden=bool(common) and name not in common,
            )
            parameters[name] = _optional(name, field.annotation, option)
    return list(parameters.values())


def _optional(name: str, annotation: Any, option: Any) -> inspect.Parameter:
    """A flag that is not given must be None, so that the recipe's value stands."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=None, annotation=Annotated[annotation | None, option])


def _show_all_help(context: typer.Context, wanted: bool | None) -> None:
    if wanted:
        for parameter in context.command.params:
            parameter.hidden = False  # type: ignore[attr-defined]
        typer.echo(context.get_help())
        raise typer.Exit
