"""The user's own classes and functions, by import path."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from pair_agent.errors import PairError


def import_object(path: str, folder: Path = Path()) -> Callable[..., Any]:
    """Import what `file.py:name` or `package.module:name` names, looked for from `folder`."""
    place, _, name = path.rpartition(":")
    if not place or (place.startswith(".") and not place.endswith(".py")):
        raise PairError(f"{path!r} is not of the form file.py:name or package.module:name.")
    try:
        if place.endswith(".py"):
            module = _run_file((folder / Path(place).expanduser()).resolve())
        else:
            _search(folder.resolve())
            module = importlib.import_module(place)
    except (ImportError, OSError, SyntaxError) as error:
        raise PairError(f"Cannot import {place}: {error}") from None
    if not callable(found := getattr(module, name, None)):
        raise PairError(f"{place} has no class or function {name!r}.")
    return found


@cache
def _run_file(file: Path) -> ModuleType:
    _search(file.parent)  # for its neighbours
    spec = importlib.util.spec_from_file_location(f"pair_user_{len(sys.modules)}_{file.stem}", file)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
