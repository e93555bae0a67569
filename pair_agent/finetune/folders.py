"""Output folders: only what the same command wrote is ever replaced, and only when asked."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import orjson

from pair_agent.errors import PairError
from pair_agent.files import atomic
from pair_agent.finetune.config import PolicyOptions

SETTINGS, SUMMARY = "settings.yaml", "summary.json"


def check_free(output: Path, config: PolicyOptions, own_setting: str, inputs: Iterable[str], advice: str = "") -> None:
    """A command knows its folders by `own_setting`, which only its settings have."""
    if not output.exists() or (output.is_dir() and not any(output.glob("[!.]*"))):
        return
    if not holds(output, own_setting):
        raise PairError(f"{output} exists and is not from this command. Choose a new or empty folder.")
    if not config.overwrite:
        raise PairError(f"{output} already holds a run. Choose another folder, or pass {advice}--overwrite.")
    for name in inputs:
        if (path := Path(name).expanduser()).exists() and path.resolve().is_relative_to(output.resolve()):
            raise PairError(f"{name} would be lost by overwriting {output}. Choose another folder.")


def holds(output: Path, own_setting: str) -> bool:
    return (output / SETTINGS).is_file() and f"\n{own_setting}:".encode() in (output / SETTINGS).read_bytes()


def save_summary(summary: NamedTuple, folder: Path) -> None:
    with atomic(folder / SUMMARY) as draft:
        draft.write_bytes(orjson.dumps({"format_version": 1} | summary._asdict(), option=orjson.OPT_INDENT_2))


def remove(folder: Path, patterns: Iterable[str]) -> None:
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
