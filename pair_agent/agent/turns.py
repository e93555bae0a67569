"""Arrange a logged conversation into the turns that chat templates expect.

Logs hold greetings, messages in a row and results out of order. Templates refuse these, or silently drop them.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pair_agent.dialogue import Message, Record, ToolCall, answered_calls, render_message
from pair_agent.logs.content import tool_schemas
from pair_agent.logs.values import to_json


class Abilities(NamedTuple):
    """This lists what a template can show, beyond a user and an agent who take turns."""

    system: bool = True
    late_system: bool = True
    parallel_calls: bool = True
    text_beside_calls: bool = True


def arrange(messages: Sequence[Message], can: Abilities) -> list[Message]:
    """Return messages in which every agent turn answers a user or a tool, and results follow their calls in order."""
    turns: list[Message] = []
    for message in _with_results_in_place(messages, can.parallel_calls):
        last_role = turns[-1].role if turns else None
        if message.role == "staff":
            message = message._replace(role="agent", context=True)
        elif message.role == "system" and last_role not in (None, "system") and not can.late_system:
            message = Message("user", render_message(message))
        elif message.role == "system" and not can.system:
            message = Message("user", message.content)

        if message.role == last_role and last_role in ("system", "user"):
            message = Message(message.role, f"{turns.pop().content}\n\n{message.content}")
        elif message.role == "agent" and last_role not in ("user", "tool"):
            turns.append(Message("user", ""))
        turns.append(message)
    return turns


def _with_results_in_place(messages: Sequence[Message], parallel_calls: bool) -> Iterator[Message]:
    """Put each result straight after its call. One that answers no call, or comes late, is told by the user."""
    results: dict[tuple[int, int], list[str]] = defaultdict(list)
    placed = set()
    for index, (caller, call) in answered_calls(messages).items():
        if all(each.tool_calls or each.role == "tool" for each in messages[caller:index]):
            results[caller, call].append(messages[index].content)
            placed.add(index)

    for index, message in enumerate(messages):
        answers = [results[index, call] for call in range(len(message.tool_calls))]
        answered = [Message("tool", "\n".join(answer)) for answer in answers] if any(answers) else []
        if message.role == "tool":
            if index not in placed:
                yield Message("user", render_message(message))
        elif parallel_calls or len(message.tool_calls) < 2:
            yield message
            yield from answered
        else:
            for number, tool_call in enumerate(message.tool_calls):
                yield message._replace(content="" if number else message.content, tool_calls=(tool_call,))
                yield from answered[number : number + 1]


def template_messages(turns: Sequence[Message]) -> list[Record]:
    """Write arranged messages as templates take them: arguments are objects, and a result names its call."""
    written: list[Record] = []
    waiting: list[Record] = []
    for turn in turns:
        message: Record = {"role": "assistant" if turn.role == "agent" else turn.role, "content": turn.content}
        if turn.tool_calls:
            message["tool_calls"] = [_template_call(call, number) for number, call in enumerate(turn.tool_calls)]
            waiting = list(message["tool_calls"])
        elif turn.role == "tool":
            call = waiting.pop(0)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        written.append(message)
    return written


def _template_call(call: ToolCall, number: int) -> Record:
    arguments = arguments_of(call)
    function = {"name": call.name, "arguments": {"input": call.arguments} if arguments is None else arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}  # Mistral wants nine characters


def arguments_of(call: ToolCall) -> Record | None:
    """Return a call's arguments, or None if they are no JSON object."""
    try:
        arguments = json.loads(call.arguments)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def template_tools(tools: Any) -> list[Record]:
    """Spell tools in one way, so that those of a request make the same prompt as those of the logs."""
    functions = []
    for schema in tool_schemas(tools):
        if "name" in schema:  # a tool that the provider runs has none
            empty = {"name": "", "description": "", "parameters": {"properties": {}, "type": "object"}}
            functions.append({"type": "function", "function": empty | json.loads(to_json(schema))})
    return functions
