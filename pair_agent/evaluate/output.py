"""A result as one self-contained HTML page, with its figures as JSON and its settings beside it."""

from pathlib import Path
from typing import Any

import orjson

from pair_agent.config import Config
from pair_agent.errors import PairError
from pair_agent.files import atomic

FORMAT_VERSION = 1
_SUFFIXES = (".html", ".json", ".settings.yaml")


def check_free(folder: Path, name: str, overwrite: bool) -> None:
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise PairError(f"{folder} is not a folder. The output is a folder for {name}.html and {name}.json.")
    if not overwrite and (taken := [name + suffix for suffix in _SUFFIXES if (folder / (name + suffix)).exists()]):
        raise PairError(f"{folder} already holds {taken[0]}. Choose another folder, or pass --overwrite.")


def write_page(folder: Path, name: str, result: Any, config: Config, **context: Any) -> None:
    """`result` is a dataclass, whose fields are the JSON's keys unless they begin with an underscore."""
    import jinja2  # with matplotlib, a second that the end of `pair train` need not spend

    from pair_agent.evaluate import plots
    from pair_agent.evaluate.figures import TITLES

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    pages.globals.update(plots=plots, titles=TITLES)
    html = pages.get_template(f"{name}.html").render(result=result, **context)
    fields = {"format_version": FORMAT_VERSION} | {key: value for key, value in vars(result).items() if key[0] != "_"}
    with atomic(folder) as draft:
        draft.mkdir()
        (draft / f"{name}.html").write_text(html, encoding="utf-8", errors="replace")
        options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
        (draft / f"{name}.json").write_bytes(orjson.dumps(fields, option=options))
        config.save(draft / f"{name}.settings.yaml")
