"""The same conversations as each API spells them, and as each tracing tool logs their calls."""

import json
import random
from itertools import groupby

from pair_agent.dialogue import Dialogue, Message, ToolCall
from tests.logs.writers import WORDS

SCHEMA = {"name": "find", "description": "Look up.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]
FAILURE = "no such order"


def make_conversations(seed, count=8):
    """Conversations with parallel calls and failures. Half of them open with the same greeting."""
    rng = random.Random(seed)

    def text():
        return f"{' '.join(rng.choices(WORDS, k=rng.randint(1, 4))).strip()} {rng.randrange(10**6)}"

    def call():
        return ToolCall("find", json.dumps({"n": rng.randrange(10**6), "q": text()}, ensure_ascii=False))

    dialogues = []
    for number in range(count):
        messages = [Message("system", f"You run the desk of shop {number % 2}")] if seed % 2 else []
        messages += [Message("user", "Hi"), Message("agent", "Hello")] * (number % 2)
        for _ in range(rng.randint(1, 3)):
            messages.append(Message("user", text()))
            for _ in range(rng.choice([0, 0, 1, 2])):
                calls = tuple(call() for _ in range(rng.choice([1, 1, 2])))
                messages.append(Message("agent", rng.choice(["", text()]), calls))
                failed = [rng.random() < 0.3 for _ in calls]
                messages += [Message("tool", f"Error: {FAILURE}" if bad else text(), is_error=bad) for bad in failed]
            messages.append(Message("agent", text()))
        dialogues.append(Dialogue(f"c{number}", tuple(messages), rng.choice([0.0, 1.0])))
    return dialogues


def _role(message, agent="assistant"):
    return agent if message.role == "agent" else message.role


def _calls(message):
    return [(call.name, json.loads(call.arguments)) for call in message.tool_calls]


def _as_blocks(messages, text, call, result, thought, agent="assistant", key="content", tool_role="user"):
    """Write messages as lists of parts. The results of parallel calls share a message."""
    written = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            written.append({"role": tool_role, key: [result(message) for message in run]})
            continue
        for m in run:
            parts = [thought] * (m.role == "agent") + [text(m.content)] * bool(m.content)
            written.append({"role": _role(m, agent), key: parts + [call(*pair) for pair in _calls(m)]})
    return written


def chat_completions(messages):
    def calls(message):
        listed = [{"type": "function", "function": call._asdict()} for call in message.tool_calls]
        return {"tool_calls": listed} if listed else {}

    return [{"role": _role(m), "content": m.content or None, **calls(m)} for m in messages]


def anthropic(messages):
    return _as_blocks(
        messages,
        lambda text: {"type": "text", "text": text},
        lambda name, arguments: {"type": "tool_use", "name": name, "input": arguments},
        lambda m: {"type": "tool_result", "content": m.content, "is_error": m.is_error},
        {"type": "thinking", "thinking": "hm"},
    )


def converse(messages):
    return _as_blocks(
        messages,
        lambda text: {"text": text},
        lambda name, arguments: {"toolUse": {"name": name, "input": arguments}},
        lambda m: {"toolResult": {"content": [{"text": m.content}], "status": "error" if m.is_error else "success"}},
        {"reasoningContent": {"reasoningText": {"text": "hm"}}},
    )


def gemini(messages):
    return _as_blocks(
        messages,
        lambda text: {"text": text},
        lambda name, arguments: {"functionCall": {"name": name, "args": arguments}},
        lambda m: {"functionResponse": {"name": "find", "response": {"output": m.content}}},
        {"text": "hm", "thought": True},
        agent="model",
        key="parts",
    )


def otel(messages):
    return _as_blocks(
        messages,
        lambda text: {"type": "text", "content": text},
        lambda name, arguments: {"type": "tool_call", "name": name, "arguments": arguments},
        lambda m: {"type": "tool_call_response", "response": m.content},
        {"type": "reasoning", "content": "hm"},
        key="parts",
        tool_role="tool",
    )


def vercel_model(messages):
    def result(message):
        output = {"type": "error-text" if message.is_error else "text", "value": message.content}
        return {"type": "tool-result", "toolCallId": "", "toolName": "find", "output": output}

    return _as_blocks(
        messages,
        lambda text: {"type": "text", "text": text},
        lambda name, arguments: {"type": "tool-call", "toolCallId": "", "toolName": name, "input": arguments},
        result,
        {"type": "reasoning", "text": "hm"},
        tool_role="tool",
    )


def vercel_ui(messages):
    written = []
    for index, m in enumerate(messages):
        if m.role == "tool":
            continue
        parts = [{"type": "step-start"}] * (m.role == "agent") + [{"type": "text", "text": m.content}] * bool(m.content)
        for (name, arguments), result in zip(_calls(m), messages[index + 1 :], strict=False):
            state, key = ("output-error", "errorText") if result.is_error else ("output-available", "output")
            parts.append(
                {"type": f"tool-{name}", "toolCallId": "", "state": state, "input": arguments, key: result.content}
            )
        if m.role == "agent" and written[-1]["role"] == "assistant":
            written[-1]["parts"] += parts
        else:
            written.append({"role": _role(m), "parts": parts})
    return written


def responses(messages):
    items = []
    for m in messages:
        items += [{"type": "reasoning", "id": "r", "summary": []}] * (m.role == "agent")
        if m.role == "tool":
            items.append({"type": "function_call_output", "call_id": "", "output": m.content})
        elif m.content:
            part = {"type": "output_text" if m.role == "agent" else "input_text", "text": m.content}
            items.append({"type": "message", "role": _role(m), "content": [part]})
        items += [{"type": "function_call", "call_id": "", **call._asdict()} for call in m.tool_calls]
    return items


def langchain(messages):
    classes = {"system": "SystemMessage", "user": "HumanMessage", "agent": "AIMessage", "tool": "ToolMessage"}
    return [
        {
            "lc": 1,
            "type": "constructor",
            "id": ["langchain", "schema", "messages", classes[m.role]],
            "kwargs": {"content": m.content, "tool_calls": [{"name": name, "args": args} for name, args in _calls(m)]},
        }
        for m in messages
    ]


MESSAGE_FORMS = [chat_completions, anthropic, converse, gemini, otel, vercel_model, vercel_ui, responses, langchain]


def _system_and_rest(history):
    return ([history[0].content], history[1:]) if history[0].role == "system" else ([], history)


def chat_api(history, reply):
    choice = {"index": 0, "message": chat_completions([reply])[0], "finish_reason": "stop"}
    return {"model": "m", "messages": chat_completions(history), "tools": TOOLS}, {"choices": [choice]}


def chat_stream(history, reply):
    deltas = [{"content": reply.content[:3]}, {"content": reply.content[3:]}]
    for index, (name, arguments) in enumerate(reply.tool_calls):
        pieces = ({"name": name, "arguments": arguments[:4]}, {"arguments": arguments[4:]})
        deltas += [{"tool_calls": [{"index": index, "function": piece}]} for piece in pieces]
    return chat_api(history, reply)[0], [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]


def responses_api(history, reply):
    system, rest = _system_and_rest(history)
    request = {"instructions": "".join(system), "input": responses(rest), "tools": [{"type": "function", **SCHEMA}]}
    return request, {"object": "response", "error": None, "output": responses([reply])}


def anthropic_api(history, reply):
    system, rest = _system_and_rest(history)
    tool = {"name": "find", "description": "Look up.", "input_schema": {"type": "object"}}
    request = {"system": "".join(system), "messages": anthropic(rest), "tools": [tool]}
    return request, {"type": "message", "stop_reason": "end_turn", **anthropic([reply])[0]}


def anthropic_stream(history, reply):
    events = [
        {"type": "message_start", "message": {"role": "assistant", "content": []}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "hm"}},
        *({"type": "content_block_delta", "index": 1, "delta": {"text": letter}} for letter in reply.content),
    ]
    for index, (name, arguments) in enumerate(reply.tool_calls, 2):
        events.append({"type": "content_block_start", "index": index, "content_block": {"name": name, "input": {}}})
        for piece in (arguments[:4], arguments[4:]):
            events.append({"type": "content_block_delta", "index": index, "delta": {"partial_json": piece}})
    return anthropic_api(history, reply)[0], [*events, {"type": "message_stop"}]


def converse_api(history, reply):
    system, rest = _system_and_rest(history)
    tool = {"toolSpec": {"name": "find", "description": "Look up.", "inputSchema": {"json": {"type": "object"}}}}
    request = {
        "system": [{"text": text} for text in system],
        "messages": converse(rest),
        "toolConfig": {"tools": [tool]},
    }
    return request, {"output": {"message": converse([reply])[0]}, "stopReason": "end_turn"}


def converse_stream(history, reply):
    events = [{"messageStart": {"role": "assistant"}}]
    events += [{"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": letter}}} for letter in reply.content]
    for index, (name, arguments) in enumerate(reply.tool_calls, 1):
        events.append({"contentBlockStart": {"contentBlockIndex": index, "start": {"toolUse": {"name": name}}}})
        events.append({"contentBlockDelta": {"contentBlockIndex": index, "delta": {"toolUse": {"input": arguments}}}})
    return converse_api(history, reply)[0], events


def gemini_api(history, reply):
    system, rest = _system_and_rest(history)
    request = {"contents": gemini(rest), "tools": [{"functionDeclarations": [SCHEMA]}]}
    if system:
        request["systemInstruction"] = {"parts": [{"text": system[0]}]}
    return request, {"candidates": [{"content": gemini([reply])[0], "finishReason": "STOP"}]}


def gateway(call, api):
    request, response = api(call["history"], call["reply"])
    return [{"id": call["id"], "session_id": call["session"], "request": request, "response": response}]


def bedrock(call, api):
    request, response = api(call["history"], call["reply"])
    record = {"schemaType": "ModelInvocationLog", "requestId": call["id"], "timestamp": call["time"]}
    record |= {"input": {"inputContentType": "application/json", "inputBodyJson": request}}
    record |= {"output": {"outputContentType": "application/json", "outputBodyJson": response}}
    return [record | {"requestMetadata": {"session_id": call["session"]}}]


def litellm(call, _):
    request, response = chat_api(call["history"], call["reply"])
    record = {"id": call["id"], "trace_id": f"t{call['id']}", "call_type": "acompletion", "status": "success"}
    record |= {
        "metadata": {"requester_metadata": {"session_id": call["session"]}},
        "model_parameters": {"tools": TOOLS},
    }
    return [record | {"messages": request["messages"], "response": response}]


def litellm_spend(call, _):
    """Unless a client names its session, each request is given one of its own."""
    request, response = chat_api(call["history"], call["reply"])
    record = {"request_id": call["id"], "call_type": "acompletion", "session_id": call["session"] or call["id"]}
    return [record | {"messages": {}, "response": response, "proxy_server_request": request}]


def langfuse(call, _):
    """A generation, and the span around it that holds the session."""
    request, response = chat_api(call["history"], call["reply"])
    common = {"trace_id": f"t{call['id']}", "start_time": call["time"], "input": json.dumps(request)}
    common["output"] = json.dumps(response["choices"][0]["message"])
    return [
        {"id": f"s{call['id']}", "type": "SPAN", "session_id": call["session"], **common},
        {"id": call["id"], "type": "GENERATION", "session_id": None, **common},
    ]


def langsmith(call, _):
    extra = {"metadata": {"thread_id": call["session"]}, "invocation_params": {"tools": TOOLS}}
    common = {"trace_id": f"t{call['id']}", "session_id": "project", "start_time": call["time"], "extra": extra}
    outputs = {"generations": [[{"text": call["reply"].content, "message": langchain([call["reply"]])[0]}]]}
    runs = {
        "chain": ({"question": call["history"][-1].content}, {"answer": call["reply"].content}),
        "llm": ({"messages": [langchain(call["history"])]}, outputs),
        "tool": ({"input": "{}"}, {"output": "done"}),
    }
    return [
        {"id": kind + call["id"], "run_type": kind, "inputs": inputs, "outputs": outputs, **common}
        for kind, (inputs, outputs) in runs.items()
    ]


def _genai_attributes(call):
    system, rest = _system_and_rest(call["history"])
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": call["session"],
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": text} for text in system]),
        "gen_ai.tool.definitions": json.dumps([{"type": "function", **SCHEMA}]),
        "gen_ai.input.messages": json.dumps(otel(rest)),
        "gen_ai.output.messages": json.dumps([otel([call["reply"]])[0] | {"finish_reason": "stop"}]),
    }


def _flattened(value, path):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, item in items for key, leaf in _flattened(item, f"{path}.{name}").items()}
    return {} if value is None else {path: value}


def _openinference_attributes(call):
    def wrapped(messages):
        written = chat_completions(messages)
        return [{"message": m | {"tool_calls": [{"tool_call": c} for c in m.get("tool_calls", [])]}} for m in written]

    llm = {"input_messages": wrapped(call["history"]), "output_messages": wrapped([call["reply"]])}
    llm["tools"] = [{"tool": {"json_schema": json.dumps(TOOLS[0])}}]
    return {"openinference.span.kind": "LLM", "session.id": call["session"], **_flattened(llm, "llm")}


def _openllmetry_attributes(call):
    messages = {"prompt": chat_completions(call["history"]), "completion": chat_completions([call["reply"]])}
    functions = _flattened([SCHEMA | {"parameters": json.dumps(SCHEMA["parameters"])}], "llm.request.functions")
    return {"session.id": call["session"], **_flattened(messages, "gen_ai"), **functions}


def span(call, attributes):
    context = {"trace_id": f"t{call['id']}", "span_id": call["id"]}
    return [{"name": "chat", "context": context, "start_time": call["time"], "attributes": attributes(call)}]


def otlp(call, attributes):
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes(call).items() if value]
    spans = [{"traceId": f"t{call['id']}", "spanId": call["id"], "attributes": pairs}, {"name": "POST", "spanId": "x"}]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}]


TRACERS = [
    *((gateway, api) for api in (chat_api, chat_stream, responses_api, anthropic_api, gemini_api)),
    *((bedrock, api) for api in (converse_api, converse_stream, anthropic_api, anthropic_stream)),
    *((tool, None) for tool in (litellm, litellm_spend, langfuse, langsmith)),
    *((tool, form) for tool in (span, otlp) for form in (_genai_attributes, _openinference_attributes)),
    (otlp, _openllmetry_attributes),
]


def per_call(dialogues, tool, form, sessions=True):
    """Write one record, or a few, for each action. All but OTLP's carry the dialogue's outcome."""
    records = []
    for dialogue in dialogues:
        for turn in dialogue.actions:
            call = {
                "history": dialogue.messages[:turn],
                "reply": dialogue.messages[turn],
                "id": f"{dialogue.id}-{turn}",
            }
            call |= {"session": dialogue.id if sessions else None, "time": f"2026-03-02T09:{turn:02}:01Z"}
            records += [record | {"reward": dialogue.outcome} for record in tool(call, form)]
    return records
