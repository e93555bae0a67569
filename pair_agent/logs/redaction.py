"""Remove what must not be stored from a conversation: payment-card numbers, and whatever the user's function takes."""

import re
from collections.abc import Callable
from typing import Any

from pair_agent.dialogue import Message
from pair_agent.logs.values import clean, from_json, to_json

Redact = Callable[[str], str]

CARD = "[card]"
_DIGIT_GROUPS = re.compile(r"\d(?:(?:[^\S\n]{1,2}|[^\S\n]?[-.\u2010-\u2015][^\S\n]?)?\d){12,}")
_CARD_NUMBER = re.compile(
    r"4(\d{12}|\d{15}|\d{18})"  # Visa
    r"|(5\d|2[2-7])\d{14}"  # Mastercard, Maestro and Mir
    r"|3[47]\d{13}|3[0689]\d{12}"  # American Express and Diners Club
    r"|(35|6\d|81)\d{14,17}"  # JCB, Discover, UnionPay and RuPay
)
_MOST_GROUPS = 19


def mask_cards(text: str) -> str:
    """Replace each number that has a card's prefix, length and check digit, also if it is written in groups."""
    return _DIGIT_GROUPS.sub(_masked_run, text)


def redact_message(message: Message, redact: Redact) -> Message:
    """Apply `redact` to a message's content, and to each value among its calls' arguments."""
    calls = tuple(call._replace(arguments=_redact_arguments(call.arguments, redact)) for call in message.tool_calls)
    return message._replace(content=clean(redact(message.content)), tool_calls=calls)


def _masked_run(run: re.Match[str]) -> str:
    """Mask the cards in a run of digit groups, which may go on with an expiry date or a second card."""
    text = run[0]
    if re.match(r"\d{1,12}\.\d{13,}$", text):  # a decimal fraction
        return text
    groups = list(re.finditer(r"\d+", text))
    pieces, copied, first = [], 0, 0
    while first < len(groups):
        if last := _card_end(groups, first):
            pieces += [text[copied : groups[first].start()], CARD]
            copied = groups[last - 1].end()
        first = last or first + 1
    return "".join([*pieces, text[copied:]])


def _card_end(groups: list[re.Match[str]], first: int) -> int | None:
    """Return the index after the last group of a card that starts at `first`, if one does."""
    digits = ""
    for last, group in enumerate(groups[first : first + _MOST_GROUPS], first + 1):
        digits += "".join(str(int(digit)) for digit in group[0][:20])
        if len(digits) > 19:
            break
        if _CARD_NUMBER.fullmatch(digits) and _passes_luhn(digits):
            return last
    return None


def _passes_luhn(digits: str) -> bool:
    doubled = (sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0


def _redact_arguments(arguments: str, redact: Redact) -> str:
    try:
        value = from_json(arguments)
    except ValueError:
        return redact(arguments)
    return to_json(_redact_value(value, redact))


def _redact_value(value: Any, redact: Redact) -> Any:
    if isinstance(value, dict):
        return {redact(key): _redact_value(item, redact) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_value(item, redact) for item in value]
    if isinstance(value, str):
        return redact(value)
    if type(value) is int and (text := redact(str(value))) != str(value):
        return text
    return value
