"""One whole conversation, from histories that a client trims, edits and sends again."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import dropwhile

from pair_agent.dialogue import Message

_REACH = 100
"""How many of the newest messages are aligned. At worst, the work grows with the cube of this."""


def continued(known: Sequence[Message], history: Sequence[Message]) -> list[Message]:
    """What is `known` up to the newest message that `history` shares with it, and from there on `history`.

    So turns that the client no longer sends stay, and a reply that it discarded or rewrote goes. The first system
    prompt stays too: some clients change theirs at every turn.
    """
    old, new = ([(message.role, message.text) for message in messages] for messages in (known, history))
    if new[: len(old)] == old:
        return [*known, *history[len(old) :]]
    old_start, new_start = (len(messages) - len(_spoken(messages)) for messages in (known, history))
    # What follows the last reply is new, even where the user has said the same before.
    end = max((index + 1 for index, message in enumerate(history) if message.role == "agent"), default=new_start)
    # Backwards, so that of equal matches the newest wins.
    sides = old[old_start:][::-1][:_REACH], new[new_start:end][::-1][:_REACH]
    dropped, unmatched, size = SequenceMatcher(None, *sides, autojunk=False).get_matching_blocks()[0]
    if size:
        return [*known[: len(known) - dropped], *history[end - unmatched :]]
    # With no reply in common, this is the first request again, or else holds only what is new.
    is_again = old[old_start:-1] == new[new_start:]
    return [*(known[:old_start] if is_again else known), *history[new_start:]]


def _spoken(messages: Sequence[Message]) -> list[Message]:
    return list(dropwhile(lambda message: message.role == "system", messages))
