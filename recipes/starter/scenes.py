"""Read the model-written scenes that teach the meaning check. README.md describes their form."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pair_agent.dialogue import Message, ToolCall
from pair_agent.logs.messages import parse_candidate

FOLDER = Path(__file__).parent / "scenes"
SCENE_KINDS = sorted(path.stem for path in FOLDER.glob("*.txt"))
_ROLES = {"U": "user", "A": "agent", "T": "tool"}


class Example(NamedTuple):
    prefix: list[Message]
    replies: list[Message]
    sound: list[bool | None]


def read_scenes(kind: str) -> Iterator[list[Example]]:
    """Yield each scene of one kind as its one or two variants."""
    for scene in (FOLDER / f"{kind}.txt").read_text(encoding="utf-8").strip().split("\n\n"):
        lines = [line.split(": ", 1) for line in scene.splitlines()]
        has_variants = "<<" in scene or any(tag[0] in "12" for tag, _ in lines)
        yield [_variant(lines, number) for number in ("12" if has_variants else "1")]


def _variant(lines: list[list[str]], number: str) -> Example:
    example = Example([], [], [])
    for tag, text in lines:
        text = re.sub(r"<<(.*?)\|\|(.*?)>>", lambda match: match[int(number)], text).strip()
        if tag in ("1", "2", "+", "-"):
            example.replies.append(_message("C" if text.startswith("C: ") else "A", text.removeprefix("C: ")))
            example.sound.append(tag in (number, "+"))
        elif len(tag) == 1 or tag[0] == number:
            example.prefix.append(_message(tag[-1], text))
    return example


def _message(tag: str, text: str) -> Message:
    if tag != "C":
        return Message(_ROLES[tag], text.replace("\\n", "\n"))
    call = ToolCall(*text.removesuffix(")").split("(", 1))
    return parse_candidate({"role": "assistant", "content": None, "tool_calls": [{"function": call._asdict()}]})
