"""A local model's chat template: from messages to a prompt, and from the sampled tokens back to a message.

Serving and training share it, so that a model is asked in the very form that it was taught.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib import resources
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from pair_agent.agent.turns import Abilities, arguments_of, arrange, template_messages, template_tools
from pair_agent.dialogue import Message, Role, ToolCall
from pair_agent.errors import PairError
from pair_agent.logs.content import read_calls, without_thinking
from pair_agent.logs.values import from_json

MARK = "PAIRMARK"
"""This stands for a text, to find where a template puts it."""
QUESTION, ANSWER = Message("user", "?"), Message("agent", MARK)
MARKED_ARGUMENTS = f'{{"key": "{MARK}"}}'
_CALL, _RESULT = Message("agent", "", (ToolCall("probe", MARKED_ARGUMENTS),)), Message("tool", "done")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"name": "probe", "description": MARK, "parameters": _PARAMETERS}]

_WRITTEN_CALL = re.compile(r"<tool_call>\s*(\{.*?\})\s*</tool_call>", re.DOTALL)
"""This is how Qwen and Hermes write a call, and so does tools.jinja."""
_TAG_OR_CHARACTER = re.compile(r"<[^<>]*>|.", re.DOTALL)
TAUGHT_CALLS, _FROM_TRL = "calls_without_tools", "response_template_from_trl"
"""These flags are saved in tokenizer_config.json."""


class TemplateRefusal(PairError):
    """A chat template cannot hold a conversation."""

    def __str__(self) -> str:
        return f"The model's chat template cannot hold this conversation: {self.args[0]}."


class ChatTemplate:
    """This finds out what a tokenizer's template can show, by trying it. `options` go to the template.

    Calls are read by the tokenizer's response template, or by TRL's for that model. If the template has no tools that
    can be read back, tools.jinja is put before it. Both changes are made to the tokenizer, and saved with it.
    """

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.options = dict(options or {})
        controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._reserved = re.compile(f"{self.control.pattern}|</?tool_response>")
        self._check_shape = lru_cache(4096)(self._check_shape_anew)
        self.can = Abilities()
        if not self._shows_in_order("user", "agent", "user"):
            raise PairError("The model's chat template does not show a conversation of plain text.")

        _add_response_template(tokenizer)
        self._has_schema = bool(getattr(tokenizer, "response_template", None))
        answer = _continuation(self._apply([QUESTION]), self._apply([QUESTION, ANSWER], prompt=False))
        self._lead_in = without_thinking(answer.partition(MARK)[0]).strip()
        """A reply begins with this, such as the name of a channel."""
        self.end_of_turn = self._find_end([ANSWER, QUESTION])
        if not self._has_readable_tools():
            preamble = resources.files(__package__).joinpath("tools.jinja").read_text(encoding="utf-8")
            tokenizer.chat_template = preamble + tokenizer.get_chat_template()
            tokenizer.response_template, self._has_schema = None, False
            self.end_of_call = self.end_of_turn
        self.can = Abilities(
            system=self._shows_in_order("system", "user", "agent", "user"),
            late_system=self._shows_in_order("user", "agent", "system", "user", "system"),
            parallel_calls=self._shows_in_order("user", "call call", "tool", "tool"),
            text_beside_calls=self._shows_in_order("user", "agent call", "tool", "agent", "user"),
        )

    @property
    def ends(self) -> list[int]:
        """These tokens end a turn of text, and a turn of calls."""
        return self.tokenizer.convert_tokens_to_ids([self.end_of_turn, self.end_of_call])

    @property
    def calls_without_tools(self) -> bool:
        """This says whether calls are read when no tool is offered: by the model's own schema, or as it was taught."""
        saved = self.tokenizer.init_kwargs
        return bool(saved.get(TAUGHT_CALLS)) or (self._has_schema and not saved.get(_FROM_TRL))

    def stops(self, model: Any) -> set[int]:
        """Return all the tokens at which sampling from a model stops."""
        own = model.generation_config.eos_token_id
        return {*self.ends, self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def prompt(self, messages: Sequence[Message], tools: Any = None, /, **options: Any) -> str:
        """Render a conversation up to the agent's next word. No message is ever left out in silence."""
        turns = arrange([*map(self._defused, messages), ANSWER], self.can)[:-1]
        if not self.can.text_beside_calls:
            turns = [turn._replace(content="") if turn.tool_calls else turn for turn in turns]
        self._check_shape(tuple(map(_shape, turns)))
        return self._apply(turns, tools, options=options)

    def reply(self, message: Message, after_result: bool = False, tools: Any = None) -> list[int]:
        """Return the tokens that a model would have sampled to say a message. They are checked to read back."""
        if any(arguments_of(call) is None for call in message.tool_calls):
            raise TemplateRefusal("the arguments of a tool call are not a JSON object")
        message = self._defused(message)
        before = [QUESTION, _CALL, _RESULT] if after_result else [QUESTION]
        asking = self._apply(before)
        text = _continuation(asking, self._apply([*before, message], prompt=False))
        end = self.end_of_call if message.tool_calls else self.end_of_turn
        text = text.rpartition(end)[0] if end in text else text
        if message.tool_calls and message.content.strip() not in text:  # Llama 3 and Gemma 4 have no place for it
            text = message.content + text

        prompt = self.encode(asking)
        for opening in ("", "</think>\n\n"):  # some prompts begin a thought, which the logs do not hold
            ids = self.encode(opening + text) + self.tokenizer.convert_tokens_to_ids([end])
            if _is_read_back(message, self._read(prompt, ids, tools, with_calls=True)):
                return ids
        raise TemplateRefusal("a reply, as the template writes it, does not read back")

    def read(self, prompt: Sequence[int], reply: Sequence[int], tools: Any = None) -> Message:
        """Return what sampled tokens say and call, without thinking. A malformed or unexpected call stays as text."""
        return self._read(prompt, reply, tools, with_calls=bool(template_tools(tools)) or self.calls_without_tools)

    def _read(self, prompt: Sequence[int], reply: Sequence[int], tools: Any, with_calls: bool) -> Message:
        text = self.tokenizer.decode(reply)
        if self.tokenizer.decode(prompt[-12:]).rstrip().endswith("<think>"):
            text = f"<think>{text}"
        text = content = without_thinking(text).lstrip().removeprefix(self._lead_in)
        try:
            if self._has_schema:
                parsed = self.tokenizer.parse_response(list(reply), prefix=list(prompt), tools=template_tools(tools))
                content, calls = parsed.get("content") or "", parsed.get("tool_calls")
            else:
                content, calls = _WRITTEN_CALL.sub("", text), list(map(from_json, _WRITTEN_CALL.findall(text)))
            tool_calls = tuple(read_calls(calls, padded=False))
        except (ValueError, TypeError, PairError):
            content, tool_calls = text, ()
        if tool_calls and not with_calls:
            content, tool_calls = text, ()
        return Message("agent", self.control.sub("", content).strip(), tool_calls)

    def closing(self, marked: Message) -> str:
        """Return what the template writes after the mark in a last reply."""
        return self._apply([QUESTION, marked], prompt=False).partition(MARK)[2]

    def _apply(self, turns: Sequence[Message], tools: Any = None, prompt: bool = True, options: Any = ()) -> str:
        given = {"tools": template_tools(tools) or None, "tokenize": False, "add_generation_prompt": prompt}
        try:
            return self.tokenizer.apply_chat_template(template_messages(turns), **self.options | dict(options) | given)
        except (TemplateError, TypeError) as error:
            raise TemplateRefusal(f"the template says {str(error)!r}") from None

    def _defused(self, message: Message) -> Message:
        """A zero-width space keeps text that spells a control token from becoming one."""

        def defuse(text: str) -> str:
            return self._reserved.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

        calls = tuple(ToolCall(*map(defuse, call)) for call in message.tool_calls)
        return message._replace(content=defuse(message.content), tool_calls=calls)

    def _find_end(self, exchange: list[Message]) -> str:
        """Return the token with which the model ends the first of two messages, an answer or a call."""
        closing = self.closing(exchange[0])
        following = _continuation(closing, self._apply([QUESTION, *exchange]).partition(MARK)[2])
        own, next_turns = self.control.findall(closing), self.control.findall(following)
        if not exchange[0].tool_calls:
            return next(iter(own + next_turns), self.tokenizer.eos_token)  # GLM stops at the next turn's first token
        if self.end_of_turn in own:
            return self.end_of_turn
        closes_turns = self.end_of_turn in self.closing(ANSWER)
        return next(iter(own[::-1] if closes_turns else next_turns), self.end_of_turn)

    def _has_readable_tools(self) -> bool:
        """Tell whether the template lists tools and shows results, and whether its calls can be read back."""
        try:
            self.end_of_call = self._find_end([_CALL, _RESULT])
            self.reply(_CALL, tools=_TOOLS)
            return MARK in self._apply([QUESTION], _TOOLS) and self._shows_in_order("user", "call", "tool")
        except TemplateRefusal:
            return False

    def _shows_in_order(self, *shape: str) -> bool:
        try:
            places = self._places(shape)
        except TemplateRefusal:
            return False
        return min(places) >= 0 and places == sorted(places)

    def _check_shape_anew(self, shape: tuple[str, ...]) -> None:
        if min(self._places(shape)) < 0:
            raise TemplateRefusal("the template leaves a message out")

    def _places(self, shape: Sequence[str]) -> list[int]:
        """Render a conversation of this shape, with a mark for each text and call. Return where each is, or -1."""
        marks: list[str] = []
        turns = []
        for parts in shape:
            role: Any = "agent"
            content, calls = "", []
            for part in parts.split():
                marks.append(f"{MARK}{len(marks)}X")
                if part == "call":
                    calls.append(ToolCall("probe", MARKED_ARGUMENTS.replace(MARK, marks[-1])))
                else:
                    role, content = part, marks[-1]
            turns.append(Message(role, content, tuple(calls)))
        return list(map(self._apply(turns).find, marks))


def _shape(turn: Message) -> str:
    """Name a message's parts: its role if it has text, and "call" for each call."""
    text: list[Role] = [turn.role] if turn.content or not turn.tool_calls else []
    return " ".join([*text, *["call"] * len(turn.tool_calls)])


def _continuation(start: str, whole: str) -> str:
    """Return what follows the beginning that two texts share. No tag is cut in two."""
    shared = commonprefix([_TAG_OR_CHARACTER.findall(text) for text in (start, whole)])  # noqa: RUF071
    return whole.removeprefix("".join(shared))


def _is_read_back(message: Message, read: Message) -> bool:
    if message.tool_calls:
        return [call.name for call in read.tool_calls] == [call.name for call in message.tool_calls]
    return bool(read.text) or not without_thinking(message.content).strip()


def _add_response_template(tokenizer: Any) -> None:
    """TRL is optional, and raises a ValueError for a template that it does not know."""
    if not getattr(tokenizer, "response_template", None):
        with suppress(ImportError, ValueError):
            from trl.chat_template_utils import add_response_schema

            add_response_schema(tokenizer)
            tokenizer.init_kwargs[_FROM_TRL] = True


def encode_within(
    messages: Sequence[Message], encode: Callable[[Sequence[Message]], list[int]], budget: int
) -> list[int]:
    """Encode as much of a conversation as fits a budget of tokens. The oldest exchanges go, but no system prompt.

    If not even the newest exchange fits, the tokens of the whole conversation are returned.
    """
    ids = encode(messages)
    if len(ids) <= budget:
        return ids
    system = [message for message in messages[:1] if message.role == "system"]
    starts = [index for index, message in enumerate(messages) if message.role == "user"]
    first = bisect_left(starts, True, key=lambda start: len(encode([*system, *messages[start:]])) <= budget)
    return encode([*system, *messages[starts[first] :]]) if first < len(starts) else ids
