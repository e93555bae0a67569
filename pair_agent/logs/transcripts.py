"""Dialogues written as one text: `User: ... Agent: ...`."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from pair_agent.dialogue import ROLES, parse_rendered
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.names import Roles
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import Origin, RecordStream
from pair_agent.logs.values import DIALOGUE_MESSAGES, check_dialogue, shown

RENDERED = re.compile(rf"\s*\[(?:{'|'.join(role.title() for role in ROLES)})\]:")
_TAG = re.compile(r"(?<!\\)\[[A-Z][a-z]{3,5}\]:")
_TIME = r"(?:[\[(]\d[\w :/.,+-]{2,38}[\])]|\d\d?:\d\d(?::\d\d)?)"
_LINE_LABEL = re.compile(
    rf"^[ \t]{{0,8}}(?:{_TIME} {{0,3}})?(?P<open>\[|\*\*|### |)(?P<name>[^\W\d][\w -]{{0,30}}?)(?:\]|\*\*)?"
    rf"(?: ?{_TIME})? ?[:：](?:\*\*)?",
    re.MULTILINE,
)
_INLINE_LABEL = re.compile(r"(?<!\S)(?P<open>\[?)(?P<name>[^\W\d][\w-]{0,30})\]?[:：]")
_PEOPLE = frozenset(["supervisor", "operator", "humanagent", "liveagent", "representative", "rep", "advisor"])
"""Labels that surely name a speaker, though not which role."""
_RULE = re.compile(r"\n[ \t]{0,8}(?:-{3,}|={3,}|\*{3,}|_{3,})[ \t]*(?=\n|\Z)")
_BLANK_LINE = re.compile(r"\n[ \t]*+\n\s*")
_START = re.compile(r"\S")


def opens_with_speaker(text: str, roles: Roles) -> bool:
    label = _LINE_LABEL.match(text.lstrip()[:200])
    return label is not None and roles.knows(label["name"])


def split_turns(text: str, roles: Roles, origin: Origin) -> list[tuple[str, str]]:
    """Return each turn's speaker and text.

    A label counts only if it is written like the first one, and only at the start of a line unless the turns share
    lines. So `[Agent]:` or `agent:` in what a user typed stays text.
    """
    text = text.replace("\r\n", "\n").replace("\r", "\n").strip()
    if RENDERED.match(text):
        return split_rendered(text)
    text = _without_title(text, roles, origin)
    opening = _LINE_LABEL.match(text)
    if opening is None:
        raise PairError(
            f"expected a list of messages or a transcript such as 'User: ... Agent: ...', found {shown(text)}. "
            "If each row is one message, name the speaker's column with --role-field"
        )
    roles.of(opening["name"])
    labels: list[re.Match[str]] = []
    for label in _LINE_LABEL.finditer(text):
        if label["open"] != opening["open"]:
            continue
        if _is_speaker(label["name"], labels[-1]["name"] if labels else "", roles):
            labels.append(label)
            check_dialogue(len(labels))
        elif len(origin.notes) < 3 and label["name"].istitle():
            origin.note(
                f"Transcript lines that start with {shown(label['name'] + ':')} were read as part of the message "
                "above them. If that is a speaker, name it with --user-role, --agent-role or --staff-role."
            )
    if len({roles.of(label["name"]) for label in labels}) == 1:
        inline = (label for label in _INLINE_LABEL.finditer(text, opening.end()) if _alike(label, opening, roles))
        labels = [opening, *islice(inline, DIALOGUE_MESSAGES)]
    ends = [label.start() for label in labels[1:]] + [len(text)]
    return [(label["name"], text[label.end() : end]) for label, end in zip(labels, ends, strict=True)]


def _is_speaker(name: str, speaking: str, roles: Roles) -> bool:
    """In the message of an agent with another name, a line such as `Support: 0800 123` is text."""
    if speaking and roles.is_support(name) and not roles.is_support(speaking):
        return roles.of(speaking) != "agent"
    return roles.knows(name) or names.fold(name) in _PEOPLE


def _without_title(text: str, roles: Roles, origin: Origin) -> str:
    """Lines above the first speaker are a title, if the rest is plainly a dialogue of both sides."""
    if opens_with_speaker(text, roles):
        return text
    labels = list(islice(_LINE_LABEL.finditer(text), 50))
    known = [label for label in labels if roles.knows(label["name"])]
    if not {"user", "agent"} <= {roles.of(label["name"]) for label in known}:
        return text
    if any(names.fold(label["name"]) in _PEOPLE for label in labels[: labels.index(known[0])]):
        return text
    origin.note("Lines above the first speaker of a transcript were taken for a title, and not read.")
    return text[known[0].start() :]


def split_rendered(text: str) -> list[tuple[str, str]]:
    """Return the turns of a prefix as `pair build` writes it."""
    if text.count("]:") > DIALOGUE_MESSAGES:
        check_dialogue(len(list(islice(_TAG.finditer(text), DIALOGUE_MESSAGES + 1))))
    return [(message.role, message.content) for message in parse_rendered(text)]


def _alike(label: re.Match[str], opening: re.Match[str], roles: Roles) -> bool:
    name = label["name"]
    same_style = label["open"] == opening["open"] and name.islower() == opening["name"].islower()
    return same_style and (roles.knows(name) or names.fold(name) in _PEOPLE)


def scan_text(text: str, origin: Origin, options: LogOptions) -> RecordStream:
    """Yield the dialogues of a text file. A last line such as `Resolved: yes` is a dialogue's outcome."""
    roles = Roles(options, origin)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    line, counted = 1, 0
    cuts = [] if options.file_is_dialogue else _cuts(text, roles, origin)
    for (_, start), (end, _) in pairwise([(0, 0), *cuts, (len(text), 0)]):
        if (content := _START.search(text, start, end)) is None:
            continue
        line, counted = line + text.count("\n", counted, content.start()), content.start()
        record = {"transcript": text[start:end].strip()}
        body, _, last_line = record["transcript"].rpartition("\n")
        name, colon, value = last_line.partition(":")
        if body and colon and len(name) < 100 and names.find([name], names.OUTCOME, options.outcome_field):
            record = {"transcript": body, name.strip(): value}
        yield f"{origin.name}, line {line}", record


def _cuts(text: str, roles: Roles, origin: Origin) -> list[tuple[int, int]]:
    """Return the spans between dialogues: ruled lines, else blank lines, unless those part every turn."""

    def before_speakers(gap: re.Pattern[str]) -> Iterator[tuple[int, int]]:
        for match in gap.finditer(text):
            following = text[match.end() : match.end() + 200]
            if opens_with_speaker(following, roles) or (gap is _RULE and not following.strip()):
                yield match.span()

    if rules := list(before_speakers(_RULE)):
        return rules
    lines = [label for label in _LINE_LABEL.finditer(text) if roles.knows(label["name"])]
    if len({roles.of(label["name"]) for label in lines}) == 1:  # one side opens every line: each is a whole dialogue
        cuts = [(label.start(), label.start()) for label in lines[1:]]
    else:
        blanks = [span for span in before_speakers(_BLANK_LINE) if span[0] > lines[0].start()] if lines else []
        cuts = blanks if len(blanks) + 1 < len(lines) else []
    if cuts:
        origin.note("A text file was read as several dialogues. If it is one, pass --file-is-dialogue.")
    return cuts
