"""Messages as the tokens of a model's chat template, a piece at a time.

A dialogue's tokens only ever grow: what was sampled is never decoded and tokenised again, and a template cannot
rewrite earlier turns. Supervised training uses the same pieces, so it teaches the very format that PPO then samples.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

from pair_agent.agent.templates import (
    ANSWER,
    MARK,
    MARKED_ARGUMENTS,
    QUESTION,
    TAUGHT_CALLS,
    ChatTemplate,
    TemplateRefusal,
    encode_within,
)
from pair_agent.agent.turns import arrange
from pair_agent.dialogue import Dialogue, Message, ToolCall
from pair_agent.logs.values import shown
from pair_agent.progress import say

IGNORED = -100
"""This labels the tokens that are not learned."""


class Chat(ChatTemplate):
    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(tokenizer, options)
        self._after = lru_cache(4096)(self._tokens_after)
        for name, value in self.options.items():
            _set_default(tokenizer, name, value)

    @property
    def calls_without_tools(self) -> bool:
        """An environment without tools gets the text as it was written, unless the model was taught such calls."""
        return bool(self.tokenizer.init_kwargs.get(TAUGHT_CALLS))

    def note_unlisted_calls(self, dialogue: Dialogue) -> bool:
        """Return whether a dialogue to train on calls tools and lists none. If so, such calls are read from now on."""
        unlisted = not dialogue.tools and any(message.tool_calls for message in dialogue.messages)
        if unlisted:
            self.tokenizer.init_kwargs[TAUGHT_CALLS] = True
        return unlisted

    def opening(self, messages: Sequence[Message], budget: int, tools: Any = None) -> list[int]:
        """Encode all up to the agent's next word. To fit the budget, the oldest exchanges go, and then any tokens.

        The list of tools always stays, as the model will have it when it serves.
        """
        ids = encode_within(messages, lambda kept: self.encode(self.prompt(kept, tools)), budget)
        if len(ids) <= budget:
            return ids
        head = self.head_length(messages, tools)
        if head >= budget:
            raise TemplateRefusal("its tools and system prompt leave no room. Raise --max-tokens")
        return ids[:head] + ids[head - budget :]

    def head_length(self, messages: Sequence[Message], tools: Any) -> int:
        """Count the tokens that the tools take at a prompt's start, with the system prompt that they are part of."""
        system = [message for message in messages[:1] if message.role == "system"]
        return len(self.encode(self.prompt(system, tools))) if tools else 0

    def between(self, reply: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """Return the tokens from a reply's end to the agent's next word. A reply that was cut off is closed first.

        `messages` start with the reply's own. A stand-in with the same calls takes its place, as some templates show a
        result only after its call.
        """
        said, *following = messages
        ids = self._after(tuple(call.name for call in said.tool_calls), tuple(following))
        return ids[1:] if reply[-1] in self.ends else ids[:]

    def _tokens_after(self, called: tuple[str, ...], following: tuple[Message, ...]) -> list[int]:
        """Encode the token that ends a reply which called these tools, and all that follows up to the next reply."""
        calls = [ToolCall(name, "{}") for name in called[:-1]]
        stand_in = Message("agent", "", (*calls, ToolCall(called[-1], MARKED_ARGUMENTS))) if called else ANSWER
        end = self.end_of_call if called else self.end_of_turn
        unsaid, closed, _ = self.closing(stand_in).partition(end)
        text = self.prompt([QUESTION, stand_in, *following]).partition(MARK)[2].removeprefix(unsaid)
        first = self.control.match(text)
        if first and (closed or first[0] == end):  # gpt-oss and OLMo close an earlier turn with another token
            text = text[first.end() :]
        return self.encode(end + text)


def _set_default(tokenizer: Any, name: str, value: Any) -> None:
    """Write an option's default into the chat template, so that the saved model is served as it was trained."""
    default = f"{{% if {name} is not defined %}}{{% set {name} = {json.dumps(value)} %}}{{% endif %}}"
    if isinstance(templates := tokenizer.chat_template, dict):
        tokenizer.chat_template = {use: default + text.removeprefix(default) for use, text in templates.items()}
    else:
        tokenizer.chat_template = default + templates.removeprefix(default)


class LeftOut(dict[str, list[str]]):
    """These are the ids of the dialogues that the chat template cannot hold, by reason."""

    @contextmanager
    def if_refused(self, dialogue: Dialogue) -> Iterator[None]:
        """Leave the block, and note the dialogue, if the template refuses it."""
        try:
            yield
        except TemplateRefusal as refusal:
            self.setdefault(refusal.args[0], []).append(dialogue.id)

    def report(self, kind: str) -> None:
        for reason, ids in self.items():
            say(f"Left out {len(ids):,} of the {kind} dialogues, such as {', '.join(map(shown, ids[:3]))}: {reason}.")


def sft_rows(dialogue: Dialogue, chat: Chat, max_tokens: int) -> Iterator[dict[str, list[int]]]:
    """Yield rows of `input_ids` and `labels`, in which each agent turn, and nothing else, is labelled once.

    A dialogue that is too long for one row goes on in another, which starts with the tools, and with as much history
    as fills half of the rest. A long reply of text is cut, but a part of a call would teach a broken one.
    """
    dialogue = replace(dialogue, messages=tuple(arrange(dialogue.messages, chat.can)))
    messages, tools = dialogue.messages, dialogue.tools
    head = chat.head_length(messages, tools)
    longest_reply = max(max_tokens - head, 0) * 3 // 4
    ids: list[int] = []
    labels: list[int] = []
    last_action = 0
    for action in dialogue.actions:
        reply = chat.reply(messages[action], messages[action - 1].role == "tool", tools)
        if messages[action].tool_calls and len(reply) > longest_reply:
            raise TemplateRefusal("a tool call would be cut off. Raise --max-tokens")
        reply = reply[:longest_reply]
        room = max_tokens - len(reply)
        if not ids:
            context = chat.opening(messages[:action], room, tools)
        else:
            context = chat.between(ids, messages[last_action:action])
            if len(ids) + len(context) > room:
                yield {"input_ids": ids, "labels": labels}
                ids, labels = [], []
                context = chat.opening(messages[:action], min(room, (max_tokens + head) // 2), tools)
        ids += context + reply
        labels += [IGNORED] * len(context) + reply
        last_action = action
    yield {"input_ids": ids, "labels": labels}
