"""The base of every job's settings, from which its flags, its YAML recipe and its saved settings all come."""

from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from pair_agent.errors import PairError
from pair_agent.files import atomic, is_stream


class Config(BaseModel):
    """Flat, validated settings. A field `learning_rate` is the flag `--learning-rate`; its docstring is the help."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise PairError("; ".join(_explain(problem) for problem in error.errors())) from None

    @classmethod
    def load(cls, recipe: Path | None, **overrides: Any) -> Self:
        """Return the defaults, overridden by a YAML recipe, overridden by keywords."""
        try:
            values = (yaml.safe_load(recipe.read_bytes()) if recipe else None) or {}
        except (OSError, yaml.YAMLError) as error:
            raise PairError(f"Cannot read the recipe {recipe}: {error}") from None
        if not isinstance(values, dict):
            raise PairError(f"The recipe {recipe} must hold `name: value` lines.")
        return cls(**{str(name).replace("-", "_"): value for name, value in values.items()} | overrides)

    def save(self, path: Path) -> None:
        """Write the resolved settings as a recipe that `--config` accepts. `overwrite` and `resume` are left out."""
        values = self.model_dump(mode="json", exclude={"overwrite", "resume"})
        with atomic(path) as draft:
            draft.write_text(yaml.safe_dump(values, sort_keys=False), encoding="utf-8")

    def save_beside(self, output: Path) -> None:
        """Save them next to an output file, unless that went to a stream."""
        if not is_stream(output):
            self.save(output.expanduser().with_name(f"{output.name}.settings.yaml"))


def flag(name: str) -> str:
    """Return the command-line flag of a setting."""
    return "--" + name.replace("_", "-")


def _explain(problem: Any) -> str:
    if not problem["loc"]:
        return problem["msg"].removeprefix("Value error, ")
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return f"There is no setting {name!r}"
    if problem["type"] == "missing":
        return f"The setting {name!r} ({flag(name)}) is missing"
    return f"{flag(name)} {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}"
