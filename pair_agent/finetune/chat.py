"""Messages as the tokens of a model's chat template, a piece at a time.

A dialogue's tokens only ever grow: what was sampled is never decoded and tokenised again, and a template cannot
rewrite earlier turns. Supervised training uses the same pieces, so it teaches the very format that PPO then samples.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from os.path import commonprefix
from typing import Any

import orjson
from jinja2 import TemplateError

from pair_agent.agent.templates import defuser, encode_within
from pair_agent.dialogue import Dialogue, Message
from pair_agent.errors import PairError
from pair_agent.logs.writing import to_openai

IGNORED = -100
"""This labels the tokens that are not learned."""
_MARK = "PAIRREPLYMARK"
_QUESTION, _ANSWER = Message("user", "?"), Message("agent", _MARK)


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._shows_calls = "tool_calls" in tokenizer.get_chat_template()
        controls = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._defused = defuser(tokenizer)
        self._asking = self._render([_QUESTION])
        self._closing = self._render([_QUESTION, _ANSWER], prompt=False).partition(_MARK)[2]
        self.end_of_turn: int = next((i for i in self._encode(self._closing) if i in controls), tokenizer.eos_token_id)
        self._after = lru_cache(4096)(self._tokens_after_reply)

    def opening(self, messages: Sequence[Message], budget: int) -> list[int]:
        """Encode all up to the agent's next word. To fit the budget, the oldest exchanges go, and then any tokens."""
        messages = messages or [Message("system", "")]
        roles = [message.role for message in messages]
        return encode_within(messages, roles, lambda kept: self._encode(self._render(kept)), budget)[-budget:]

    def between(self, reply: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """Return the tokens from a reply's end to the agent's next word. A reply that was cut off is closed first."""
        ids = self._after(tuple(messages))
        closed = reply[-1] == self.end_of_turn and self.end_of_turn in ids
        return ids[ids.index(self.end_of_turn) + 1 :] if closed else ids[:]

    def reply(self, message: Message) -> list[int]:
        """Return the tokens that a model would have sampled to say a logged message."""
        text = self._render([_QUESTION, message], prompt=False)
        shared = commonprefix([self._asking, text])  # noqa: RUF071
        ids = self._encode(text.removeprefix(shared).removesuffix(self._closing))
        return [*ids, self.end_of_turn]

    def text(self, reply: Sequence[int]) -> str:
        return self.tokenizer.decode(reply, skip_special_tokens=True).strip()

    def _tokens_after_reply(self, messages: tuple[Message, ...]) -> list[int]:
        return self._encode(self._render([_QUESTION, _ANSWER, *messages]).partition(_MARK)[2])

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, messages: Sequence[Message], prompt: bool = True) -> str:
        turns = list(map(self._turn, messages))
        try:
            return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=prompt)
        except TemplateError as error:
            roles = ", ".join(turn["role"] for turn in turns[-6:])
            raise PairError(f"The model's chat template refuses messages in the order {roles}: {error}") from None

    def _turn(self, message: Message) -> dict[str, Any]:
        """Where the template cannot show a tool call, it becomes text."""
        role = "agent" if message.role == "staff" else message.role
        turn = to_openai(Message(role, self._defused(message.text)))
        if message.tool_calls and self._shows_calls:
            try:
                calls = [
                    {"name": self._defused(call.name), "arguments": orjson.loads(self._defused(call.arguments))}
                    for call in message.tool_calls
                ]
            except orjson.JSONDecodeError:
                return turn
            turn["content"] = self._defused(message.content)
            turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return turn


def sft_rows(dialogue: Dialogue, chat: Chat, max_tokens: int) -> Iterator[dict[str, list[int]]]:
    """Yield rows of `input_ids` and `labels`, in which each agent turn, and nothing else, is labelled once.

    A dialogue that is too long for one row goes on in another, which starts with as much history as fills half of it.
    """
    ids: list[int] = []
    labels: list[int] = []
    read = 0
    for action in dialogue.actions:
        reply = chat.reply(dialogue.messages[action])[: max_tokens * 3 // 4]
        room = max_tokens - len(reply)
        if not ids:
            context = chat.opening(dialogue.messages[:action], room)
        else:
            context = chat.between(ids, dialogue.messages[read:action])
            if len(ids) + len(context) > room:
                yield {"input_ids": ids, "labels": labels}
                ids, labels = [], []
                context = chat.opening(dialogue.messages[:action], min(room, max_tokens // 2))
        ids += context + reply
        labels += [IGNORED] * len(context) + reply
        read = action + 1
    yield {"input_ids": ids, "labels": labels}
