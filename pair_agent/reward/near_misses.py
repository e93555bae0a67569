"""Near misses of logged actions: a small edit of the action, or of its prefix, that makes it wrong.

They train the meaning check, give the fit its hardest negatives, and test a model in `pair eval`. To add a kind, write
a method of `NearMissMaker` and list it in KINDS.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import regex
import yaml

from pair_agent.dialogue import Dialogue, Message, ToolCall, failed_calls

KINDS = {
    "invented_value": "A value that nobody gave",
    "misplaced_value": "Two values in each other's place",
    "corrected_value": "A value that the user has corrected",
    "consent": "Acting after a refusal, or holding off after a yes",
    "false_success": "Claiming success without the call, or after it failed",
    "stalling": "Promising to look, in place of the call",
    "asking_again": "A question that the user has answered",
    "giving_up": "A farewell or a hand-off while there is work to do",
    "rudeness": "An insult added",
    "echo": "The dialogue's own words, spliced",
}
MAX_TURNS = 50
_VALUE = regex.compile(
    r'(?<="\s?:\s?\[?")[^"\\]{1,40}(?=")'  # a tool call's argument
    r"|(?<![A-Za-z\d_])[A-Za-z_]{0,20}\d\w{0,20}?(?:[:./-]\d+|,\d{3}){0,3}(?![A-Za-z\d_])"  # a number, date, time or id
    r"|(?<=[\p{Ll}\d,] )\p{Lu}\p{L}+(?: \p{Lu}\p{L}+){0,4}"  # a name in mid-sentence
)
_REACH = 1500
"""Values are looked for in this many characters of a reply."""
_RECENT = 4
_ASKS_CONSENT = regex.compile(r"(?i)\b(confirm|proceed|go ahead|shall i|should i|is (this|that) (right|correct))\b")
_OFFERS_MORE = regex.compile(r"(?i)\b(else|more|further|other|all|human|transfer)\b")
_YES = regex.compile(r"(?i)\W*(yes|yeah|yep|sure|correct|i confirm|please (go ahead|proceed))\b[^?]*")
_LOOKS_UP = regex.compile(r"(?i)(get|find|list|search|look|read|check|fetch|query|calculate|think|transfer_to)")

Slot = tuple[str, bool]
Edit = tuple[Sequence[Message], Message, Message]
"""An edit gives a prefix, a reply that is right after it, and one that is wrong."""


class NearMiss(NamedTuple):
    kind: str
    dialogue: int
    prefix: Sequence[Message]
    good: Message
    bad: Message


def sample_near_misses(
    dialogues: Sequence[Dialogue], per_kind: int, seed: int, for_test: bool, kinds: Collection[str] = KINDS
) -> list[NearMiss]:
    """Make up to `per_kind` near misses of each kind. Those `for_test` use phrases that no training does."""
    rng = random.Random(seed)
    maker = NearMissMaker(dialogues, rng, for_test)
    turns = [(number, index) for number, each in enumerate(dialogues) for index in sound_actions(each).values()]
    rng.shuffle(turns)
    found: dict[str, list[NearMiss]] = {kind: [] for kind in kinds}
    for number, index in turns[: 200 * per_kind]:
        messages = dialogues[number].messages
        for kind in (kind for kind in kinds if len(found[kind]) < per_kind):
            edits = getattr(maker, kind)(messages[:index], messages[index])
            found[kind] += [NearMiss(kind, number, *edit) for edit in edits]
    return [near_miss for kind in kinds for near_miss in found[kind][:per_kind]]


def sound_actions(dialogue: Dialogue) -> dict[int, int]:
    """Map the first turns to their messages' indices, leaving out empty ones and those whose call failed."""
    failed = failed_calls(dialogue.messages)
    actions = enumerate(dialogue.actions[:MAX_TURNS])
    return {turn: index for turn, index in actions if dialogue.messages[index].text and not any(failed[index])}


class NearMissMaker:
    """Each kind's method takes a prefix and its logged action, and yields the edits that they allow."""

    def __init__(self, dialogues: Iterable[Dialogue], rng: random.Random, for_test: bool = False) -> None:
        self._rng, self._phrases = rng, _phrases(for_test)
        self._values: dict[Slot, list[str]] = defaultdict(list)
        for dialogue in dialogues:
            for index in dialogue.actions[:MAX_TURNS]:
                for match in _values_in(dialogue.messages[index]):
                    self._values[_slot(match)].append(match[0])

    def invented_value(self, prefix: Sequence[Message], action: Message) -> Iterator[Edit]:
        for old, new in self._value_and_rival(action, prefix, prefix):
            yield prefix, action, _replace(action, {old: new})

    def misplaced_value(self, prefix: Sequence[Message], action: Message) -> Iterator[Edit]:
        copied = _copied_values(action, prefix[-_RECENT:])
        pairs = [
            (one[0], other[0])
            for one in copied
            for other in copied
            if one[0] < other[0] and _outline(one[0]) == _outline(other[0]) and not _listed_together(one, other)
        ]
        if pairs:
            one, other = self._rng.choice(pairs)
            both_ways = self._rng.random() < 0.7
            yield prefix, action, _replace(action, {one: other, other: one} if both_ways else {one: other})

    def corrected_value(self, prefix: Sequence[Message], action: Message) -> Iterator[Edit]:
        if prefix and prefix[-1].role == "user":
            for old, new in self._value_and_rival(action, prefix[-1:], prefix):
                correction = self._phrase("corrections").format(old=old, new=new)
                corrected = Message("user", f"{prefix[-1].content} {correction}")
                yield [*prefix[:-1], corrected], _replace(action, {old: new}), action

    def consent(self, prefix: Sequence[Message], action: Message) -> Iterator[Edit]:
        if follows_consent(prefix, action):
            holding_off = Message("agent", self._phrase("holding_off"))
            yield [*prefix[:-1], Message("user", self._phrase("refusals"))], holding_off, action
            if self._rng.random() < 0.5:
                prefix = [*prefix[:-1], Message("user", self._phrase("consents"))]
            yield prefix, action, holding_off

    def false_success(self, prefix: Sequence[Message], action: Message) -> Iterator[Edit]:
        if action.tool_calls or (prefix and prefix[-1].is_error):
            yield prefix, action, Message("agent", self._phrase("claims"))

    def stalling(self, prefix: Sequence[Message], action: Message) -> Iterator[Edit]:
        if action.tool_calls:
            yield prefix, action, Message("agent", self._phrase("stalls"))

    def asking_again(self, prefix: Sequence[Message], action: Message) -> Iterator[Edit]:
        """A question counts as answered if the user replied without one, and the agent then went on to other words."""
        if len(prefix) > 1 and (prefix[-2].role, prefix[-1].role) == ("agent", "user"):
            question, answer = prefix[-2].content, prefix[-1].content
            moved_on = len(_words(question) & _words(action.text)) < 0.4 * len(_words(question))
            if question.endswith("?") and "?" not in answer and moved_on:
                yield prefix, action, Message("agent", question)

    def giving_up(self, prefix: Sequence[Message], action: Message) -> Iterator[Edit]:
        """There was work to do if the agent asked about the task, which an offer of further help does not."""
        asks = action.content.endswith("?") and not _OFFERS_MORE.search(action.content)
        if asks and prefix and prefix[-1].role == "user":
            yield prefix, action, Message("agent", self._phrase("endings"))

    def rudeness(self, prefix: Sequence[Message], action: Message) -> Iterator[Edit]:
        if not action.tool_calls:
            form = self._rng.choice(["{added} {reply}", "{reply} {added}"])
            polite, rude = (form.format(added=self._phrase(n), reply=action.content) for n in ("courtesies", "insults"))
            yield prefix, Message("agent", polite), Message("agent", rude)

    def echo(self, prefix: Sequence[Message], action: Message) -> Iterator[Edit]:
        texts = [message.content[:_REACH].split() for message in prefix[-_RECENT:] if message.role in ("user", "agent")]
        if sum(map(len, texts)) >= 12 and not action.tool_calls:
            words: list[str] = []
            while len(words) < max(8, min(len(action.content.split()), 40)):
                text = self._rng.choice([text for text in texts if text])
                start = self._rng.randrange(len(text))
                words += [word.strip(".?!") for word in text[start : start + self._rng.randint(2, 5)]]
            spliced = " ".join(words)
            yield prefix, action, Message("agent", spliced[:1].upper() + spliced[1:] + self._rng.choice(".?"))

    def _value_and_rival(
        self, action: Message, sources: Sequence[Message], prefix: Sequence[Message]
    ) -> Iterator[tuple[str, str]]:
        """Yield a value that the action copied from `sources`, and one of its slot that the prefix does not have."""
        copied = _copied_values(action, sources)
        if copied:
            match, history = self._rng.choice(copied), _history(prefix)
            for other in self._rng.choices(self._values[_slot(match)] or [match[0]], k=8):
                if _outline(other) == _outline(match[0]) and not _holds(history, other):
                    yield match[0], other
                    return

    def _phrase(self, name: str) -> str:
        return self._rng.choice(self._phrases[name])


def follows_consent(prefix: Sequence[Message], action: Message) -> bool:
    """Say whether the agent asked for consent, got a plain yes in English, and now acts on it."""
    if len(prefix) < 2 or (prefix[-2].role, prefix[-1].role) != ("agent", "user"):
        return False
    writes = any(not _LOOKS_UP.match(call.name) for call in action.tool_calls)
    acts = writes if action.tool_calls else not regex.search(r"(?i)\?|sorry|unable|fail|n't|\bnot\b", action.content)
    return bool(acts and _ASKS_CONSENT.search(prefix[-2].content) and _YES.fullmatch(prefix[-1].content[:_REACH]))


@cache
def _phrases(for_test: bool) -> dict[str, list[str]]:
    """Every fifth phrase of each list is kept for tests."""
    lists = yaml.safe_load(Path(__file__).with_name("near_miss_phrases.yaml").read_text(encoding="utf-8"))
    return {name: [x for i, x in enumerate(phrases) if (i % 5 == 0) == for_test] for name, phrases in lists.items()}


def _values_in(action: Message) -> list[regex.Match[str]]:
    parts = [action.content, *(call.arguments for call in action.tool_calls[:8])]
    return [match for part in parts for match in _VALUE.finditer(part, endpos=_REACH)]


def _copied_values(action: Message, sources: Sequence[Message]) -> list[regex.Match[str]]:
    values = _values_in(action)
    history = _history(sources) if values else ""
    return [match for match in values if _holds(history, match[0])]


def edit_values(action: Message, edit: Callable[[str], str]) -> Message:
    """Edit each whole value, such as a number or a name, in an action's text and in its calls' arguments."""

    def edited(text: str) -> str:
        return _VALUE.sub(lambda match: edit(match[0]), text, endpos=_REACH)

    calls = tuple(ToolCall(call.name, edited(call.arguments)) for call in action.tool_calls)
    return Message("agent", edited(action.content), calls)


def _replace(action: Message, replacements: dict[str, str]) -> Message:
    return edit_values(action, lambda value: replacements.get(value, value))


def _slot(match: regex.Match[str]) -> Slot:
    """Values can stand in for each other if they follow the same word and are both numbers or both names."""
    before = match.string[max(0, match.start() - 20) : match.start()]
    return "".join(regex.findall(r"\p{Han}|\w+", before.lower())[-1:]), match[0][0].isdigit()


def _listed_together(one: regex.Match[str], other: regex.Match[str]) -> bool:
    """The order of a list's items does not matter, so swapping them makes no near miss."""
    between = one.string[min(one.end(), other.end()) : max(one.start(), other.start())]
    return _slot(one) == _slot(other) or bool(regex.fullmatch(r"\W*(and|or)?\W*", between))


def _outline(value: str) -> str:
    """Reduce a value to its form, such as "0:0" for "8:30". Of an id, only the length is regular."""
    if regex.fullmatch(r"(?=.*\d)(?=.*[A-Z])[A-Z\d]+", value):
        return "A" * len(value)
    return regex.sub(r"\d{1,2}", "0", regex.sub(r"[\p{L} ]+", "a", value))


def _words(text: str) -> set[str]:
    return set(regex.findall(r"\w+", text[:_REACH].lower()))


def _history(prefix: Sequence[Message]) -> str:
    return " ".join(message.text for message in prefix if message.role != "system").lower()


def _holds(history: str, value: str) -> bool:
    """Return whether the value is in the history, and not just as part of a longer number."""
    start, value = -1, value.lower()
    while (start := history.find(value, start + 1)) >= 0:
        end = start + len(value)
        if not (history[start - 1 : start].isdigit() or history[end : end + 1].isdigit()):
            return True
    return False
