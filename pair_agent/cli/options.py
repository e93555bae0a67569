"""Turn a job's `Config` into command-line flags."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pair_agent.config import Config

Sources = Annotated[list[str], typer.Argument(help="Files, folders, globs, a Hub dataset, or - for standard input.")]

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_ALIASES = {"start_from": "--from"}
"""Flags that Python does not allow as a field's name."""


def with_config(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `config` parameter by `--config RECIPE` and one flag for each of its fields.

    Flags override the recipe. In the help, they are grouped under the `title` of the class that defines them.
    """
    parameters = dict(inspect.signature(command).parameters)
    kind: type[Config] = parameters.pop("config").annotation
    recipe_flag = typer.Option("--config", help="A YAML recipe with any of these settings. Flags override it.")
    flags = [inspect.Parameter("recipe", _KEYWORD, default=None, annotation=Annotated[Path | None, recipe_flag])]
    for owner in kind.__mro__:
        flags += [_flag(kind, owner, name) for name in inspect.get_annotations(owner) if name in kind.model_fields]

    @functools.wraps(command)
    def run(recipe: Path | None, **values: Any) -> None:
        given = {name: value for name in kind.model_fields if (value := values.pop(name)) is not None}
        command(config=kind.load(recipe, **given), **values)

    signature = inspect.Signature([*parameters.values(), *flags])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    return run


def _flag(kind: type[Config], owner: Any, name: str) -> inspect.Parameter:
    field = kind.model_fields[name]
    default = field.get_default(call_default_factory=True)
    option = typer.Option(
        *([alias, f"--{name.replace('_', '-')}"] if (alias := _ALIASES.get(name)) else []),
        help=field.description,
        show_default=False if default in (None, []) else str(default),
        rich_help_panel=owner.model_config.get("title"),
    )
    optional: Any = field.annotation | None  # type: ignore[operator]
    return inspect.Parameter(name, _KEYWORD, default=None, annotation=Annotated[optional, option])
