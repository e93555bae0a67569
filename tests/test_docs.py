"""Every import, command, flag, recipe and link that the docs show exists."""

import pkgutil
import re
from functools import cache
from pathlib import Path

import pytest
import typer

from pair_agent.cli.main import COMMANDS, _app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*|(?<= )-o\b")


@cache
def flags_by_command():
    found = {}
    for name in COMMANDS:
        command = typer.main.get_command(_app([name])).commands[name]
        for own_name, each in getattr(command, "commands", {"": command}).items():
            flags = {flag for parameter in each.params for flag in (*parameter.opts, *parameter.secondary_opts)}
            found[f"{name} {own_name}".strip()] = flags | {"--help"}
    return found | {"grid": {"--help"}}


def code_of(text):
    """The lines of shell blocks, and inline code."""
    blocks = re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    prose = re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)
    lines = [line.partition(" #")[0] for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return lines + [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]


def missing_commands_and_flags(text):
    commands = flags_by_command()
    scripts = "".join(path.read_text() for folder in ("benchmarks", "data") for path in (ROOT / folder).glob("*.py"))
    any_flag = set(FLAG.findall(scripts)).union(*commands.values(), {"-o"})
    missing = []
    for code in code_of(text):
        if call := re.search(r"(?:^|[ /])pair(?:_agent)? (grid [a-z]+|[a-z]+)\b([^|]*)", code):
            known = commands.get(call[1])
            missing += [call[1]] if known is None else sorted(set(FLAG.findall(call[2])) - known)
        elif code.startswith("--"):
            missing += sorted(set(FLAG.findall(code)) - any_flag)
    return missing


def missing_imports(text):
    names = re.findall(r"\bpair_agent(?:\.\w+)+", text)
    for module, imported in re.findall(r"from (pair_agent[\w.]*) import ([\w, ]+)", text):
        names += [f"{module}.{name.strip()}" for name in imported.split(",")]
    missing = []
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    return missing


def missing_files(page):
    text = page.read_text(encoding="utf-8")
    paths = re.findall(r"(?<![\w/])(?:recipes|pair_agent|benchmarks|data/samples)/[\w/]+\.\w+", text)
    missing = [path for path in paths if not (ROOT / path).exists()]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            missing.append(f"{path}#{anchor}")
    return missing


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_all_that_a_page_shows_exists(page):
    text = page.read_text(encoding="utf-8")
    assert missing_commands_and_flags(text) + missing_imports(text) + missing_files(page) == []


def test_what_does_not_exist_is_noticed():
    text = "`pair trian`, `pair build --epochs 2`, `--epoch`\n```python\nfrom pair_agent import train, fit\n```"
    assert missing_commands_and_flags(text) == ["trian", "--epochs", "--epoch"]
    assert missing_imports(text) == ["pair_agent.fit"]
