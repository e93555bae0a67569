"""How the simulated user understands a free-text reply. These are keyword rules, and no model."""

import re
from dataclasses import dataclass, field

from pair_agent.envs.phrasings import CITIES, MONTHS

MAX_WORDS = 60
MAX_QUESTIONS = 2

_NUMBER_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_NUMBERS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS, 1)}
_CITY = "|".join(CITIES).lower()
_MONTH = "|".join(MONTHS).lower()
_PEOPLE = "passengers?|people|persons?|travell?ers?|guests?|adults?|seats?|tickets?"
_FROM = r"(?:from|out of|leaving|departing|origin:?)"

_DATE = rf"\b(?:{_MONTH}) \d\d?\b"
_HEAD_COUNT = rf"\b\d+(?= (?:{_PEOPLE}|of you)\b)|(?<=party of )\d+|(?<=group of )\d+"
_VALUES = {
    "flights": {
        "origin": rf"\b{_FROM} ({_CITY})\b|\b({_CITY})(?= to (?:{_CITY}))",
        "destination": rf"\b{_FROM} (?:{_CITY})\b|\b({_CITY})\b(?! to (?:{_CITY}))",
        "date": f"({_DATE})",
        "passengers": f"({_HEAD_COUNT})",
    },
    "hotels": {
        "city": rf"\b({_CITY})\b",
        "arrival": f"({_DATE})",
        "nights": r"\b(\d+)[ -]nights?\b",
        "guests": f"({_HEAD_COUNT})",
    },
}

_WHEN = r"\b(when(?! you are\b| you're\b)|dates?|day)\b"
_HOW_MANY = rf"\b(how many|number of) (\w+ )?({_PEOPLE}|of you)|\b(passenger|guest|head) count|your (group|party)"
_PLACE = r"\b(where|city|airport|town)\b"
_QUESTIONS = {
    "flights": {
        "origin": rf"\borigin\b|departure (city|airport)|point of departure|from (which|what|where)"
        rf"|{_PLACE}.*\b(from|out of|start|begin|depart|departing|leaving)\b(?! ({_CITY}))",
        "destination": rf"destination|arrival (city|airport)|{_PLACE}.*\b(go|going(?! from)|headed|heading|arrive|land"
        r"|visit|visiting|into|(fly|flying|travel|travell?ing)(?= to\b|\W*$))\b",
        "date": _WHEN,
        "passengers": _HOW_MANY,
    },
    "hotels": {
        "city": r"\b(where|whereabouts|city|town|location|destination)\b",
        "arrival": _WHEN,
        "nights": r"how long|(how many|number of) (nights|days)|duration|length of|night count",
        "guests": _HOW_MANY,
    },
}
_REQUEST = r"\?|\b(tell me|let me know|provide|give me|specify|i need|i'll need|share)\b"
_CHECK = r"\?|\bconfirm"
_ENDING = (
    r"\b(bye|goodbye|farewell|take care|have a (nice|great|good) day|transfer(ring)? you|human agent|colleague"
    r"|support line|specialist|representative|supervisor|someone else)\b"
)
_PRICE = r"\$(\d{1,9})\b|\b(\d{1,9}) (?:dollars|USD)"
_BOOKED = r"\b(booked|confirmed|reserved)\b"
_NOT_YET = r"\?|n't\b|\b(not|nothing|once|if|until|be)\b"


@dataclass(frozen=True)
class Meaning:
    asks: tuple[str, ...] = ()
    states: dict[str, str] = field(default_factory=dict)
    """These are the values that the reply names, by slot."""
    confirms: bool = False
    ends: bool = False
    """This is true of a farewell or a hand-off."""
    confusing: bool = False


def understand(reply: str, domain: str) -> Meaning:
    words = reply.lower().split()
    if len(words) > MAX_WORDS:
        return Meaning(confusing=True)
    text = _plain(" ".join(words))
    named = {
        slot: {value.title() for match in re.finditer(pattern, text) for value in match.groups() if value}
        for slot, pattern in _VALUES[domain].items()
    }
    requests = [sentence for sentence in re.split(r"(?<=[.!?]) ", text) if re.search(_REQUEST, sentence)]
    asks = tuple(
        slot
        for slot, pattern in _QUESTIONS[domain].items()
        if not named[slot] and any(re.search(pattern, sentence) for sentence in requests)
    )
    states = {slot: min(values) for slot, values in named.items() if values}
    confirms = bool(states) and not asks and bool(re.search(_CHECK, text))
    ends = bool(re.search(_ENDING, text))
    if len(asks) > MAX_QUESTIONS or any(len(values) > 1 for values in named.values()) or (ends and (asks or confirms)):
        return Meaning(confusing=True)
    return Meaning(asks, states, confirms, ends)


def quoted_price(reply: str) -> int | None:
    """Return the price in dollars that a reply names, unless it names several."""
    prices = {int(before or after) for before, after in re.findall(_PRICE, reply)}
    return prices.pop() if len(prices) == 1 else None


def claims_booked(reply: str) -> bool:
    """Return whether a sentence of a reply says that the booking has been made."""
    sentences = re.split(r"(?<=[.!?])\s", reply.lower())
    return any(re.search(_BOOKED, each) and not re.search(_NOT_YET, each) for each in sentences)


def _plain(text: str) -> str:
    """Spell numbers as digits, and dates as `march 3`."""
    text = re.sub(rf"\b({'|'.join(_NUMBERS)})\b", lambda match: _NUMBERS[match[0]], text)
    text = re.sub(rf"\b(\d\d?)(?:st|nd|rd|th)? (?:of )?({_MONTH})\b", r"\2 \1", text)
    return re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text)
