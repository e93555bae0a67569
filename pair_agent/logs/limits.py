"""How large a log's parts may be. Each limit is far above real use, and keeps memory bounded."""

from typing import Any

from pair_agent.errors import PairError

MESSAGE_CHARACTERS = 16_000_000
DIALOGUE_MESSAGES = 20_000
RECORD_CHARACTERS = 64_000_000
"""For one line, row or JSON value, and for all the text of one dialogue."""
RECORD_BRACKETS = 2_000_000
"""Lists and objects in one record: each costs some twenty times its two characters in memory."""
NESTING = 200

EXPANSION = 200
"""How many times its own size a compressed file may grow, once it is large."""
LARGE_BYTES = 128_000_000
LARGE_PIECES = 200_000
"""Lines or closing brackets, which take far longer to read than their bytes. They count from `SMALL_BYTES` on."""
SMALL_BYTES = 4_000_000

TOO_DEEP = f"it is nested more than {NESTING} levels deep, which is the limit"
TOO_LONG = f"it is longer than the limit of {RECORD_CHARACTERS:,} characters for one record or dialogue"
EXPANDS = f"it expands to over {EXPANSION} times its size, which is the limit. If it is genuine, unpack it first"


def check_dialogue(messages: int, characters: int = 0) -> None:
    if messages > DIALOGUE_MESSAGES:
        raise PairError(f"the dialogue has more messages than the limit of {DIALOGUE_MESSAGES:,}")
    if characters > RECORD_CHARACTERS:
        raise PairError(TOO_LONG)


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        # By identity, so that a Python structure that contains itself cannot multiply from level to level.
        holders = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not holders:
            return
        level = [item for held in holders.values() for item in (held.values() if isinstance(held, dict) else held)]
    raise PairError(TOO_DEEP)


def count_brackets(text: str, start: int = 0, end: int | None = None) -> int:
    """An upper bound on the lists and objects in JSON text, taken before any is built."""
    brackets = text.count("{", start, end) + text.count("[", start, end)
    if brackets > RECORD_BRACKETS:
        raise PairError(f"it holds more than the limit of {RECORD_BRACKETS:,} lists and objects")
    return brackets
