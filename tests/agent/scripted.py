"""A scripted language-model server on loopback, in three protocols. It shares no code with the proxy."""

import json
import select
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13, "prompt_tokens_details": {"cached_tokens": 2}}
HANG, TRICKLE = "hang", "trickle"


class Upstream(ThreadingHTTPServer):
    """It deals out `replies` in turn, unless `faults` has an answer left.

    A reply is a text, or a chat message that may hold its `finish_reason`. `replies` may be a function of the body.
    While `pauses` is set, a stream stops after its first words until `released` is.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies, self.most, self.refuses_n, self.delay, self.pauses = ["Hello."], 99, False, 0, False
        self.faults, self.bodies, self.keys, self.requests, self.dealt, self.hung_up = [], [], [], [], 0, 0
        self.lock, self.released = threading.Lock(), threading.Event()

    def answer(self, path, body):
        """Return a status, and a body or a list of events."""
        self.bodies.append(body)
        if self.faults and (fault := self.faults.pop(0)):
            return fault
        if self.refuses_n and "n" in body:
            return 400 if self.refuses_n is True else self.refuses_n, {"error": {"message": "n must be 1"}}
        replies = self.replies(body) if callable(self.replies) else self.replies
        dealt = []
        for _ in range(min(body.get("n") or 1, self.most)):
            reply = replies[self.dealt % len(replies)]
            self.dealt += 1
            dealt.append({"role": "assistant"} | ({"content": reply} if isinstance(reply, str) else reply))
        write = _responses if path.endswith("/responses") else _anthropic if path.endswith("/messages") else _chat
        return 200, write(body, dealt, f"r{self.dealt}")

    def handle_error(self, *_):
        """A client that timed out has hung up."""


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _chat(body, messages, name):
    reasons = [each.pop("finish_reason", "tool_calls" if "tool_calls" in each else "stop") for each in messages]
    head = {"id": name, "object": "chat.completion", "created": 1, "model": body.get("model")}
    if not body.get("stream"):
        choices = [{"index": i, "message": each, "finish_reason": reasons[i]} for i, each in enumerate(messages)]
        return head | {"choices": choices, "usage": USAGE}
    deltas = [{"role": "assistant"}, *({"content": half} for half in _halves(messages[0]["content"] or "") if half)]
    for index, call in enumerate(messages[0].get("tool_calls", ())):
        first, second = _halves(call["function"]["arguments"])
        deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": first}}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": second}}]})
    head["object"] = "chat.completion.chunk"
    events = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": reasons[0]}]})
    if (body.get("stream_options") or {}).get("include_usage"):
        events.append(head | {"choices": [], "usage": USAGE})
    return [*events, "[DONE]"]


def _responses(body, messages, name):
    (message,) = messages
    items = [{"id": f"rs_{name}", "type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}]
    if message["content"]:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        items.append(
            {"id": f"m_{name}", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
        )
    for call in message.get("tool_calls", ()):
        items.append({"id": f"fc_{name}", "type": "function_call", "call_id": call["id"], **call["function"]})
    usage = {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 1}
    response = {"id": name, "object": "response", "created_at": 1, "model": body["model"], "status": "completed"}
    response |= {"output": items, "usage": usage, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    if message.get("finish_reason") == "length":
        response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    if not body.get("stream"):
        return response
    events = [{"type": "response.created", "response": response | {"output": [], "status": "in_progress"}}]
    for index, item in enumerate(items):
        place = {"output_index": index, "item_id": item["id"]}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        if item["type"] == "message":
            place["content_index"] = 0
            events.append({"type": "response.content_part.added", "part": part | {"text": ""}} | place)
            for half in _halves(part["text"]):
                events.append({"type": "response.output_text.delta", "delta": half, "logprobs": []} | place)
        elif item["type"] == "function_call":
            events.append({"type": "response.function_call_arguments.delta", "delta": item["arguments"]} | place)
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": response})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def _anthropic(body, messages, name):
    (message,) = messages
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": f"signed {name}"}]
    blocks += [{"type": "text", "text": message["content"]}] if message["content"] else []
    for call in message.get("tool_calls", ()):
        arguments = json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments})
    reason = "max_tokens" if "finish_reason" in message else "tool_use" if "tool_calls" in message else "end_turn"
    answer = {"id": name, "type": "message", "role": "assistant", "model": body["model"], "content": blocks}
    answer |= {"stop_reason": reason, "stop_sequence": None, "usage": {"input_tokens": 10, "output_tokens": 3}}
    if not body.get("stream"):
        return answer
    begun = answer | {"content": [], "stop_reason": None, "usage": {"input_tokens": 10, "output_tokens": 1}}
    events = [{"type": "message_start", "message": begun}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": half} for half in _halves(block["text"])]
        elif block["type"] == "tool_use":
            halves = _halves(json.dumps(block["input"]))
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": half} for half in halves]
        else:
            empty, deltas = {"signature": ""}, [{"type": "signature_delta", "signature": block["signature"]}]
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 3}})
    return [*events, {"type": "message_stop"}]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        content, path = self.rfile.read(int(self.headers["Content-Length"])), self.path.partition("?")[0]
        with self.server.lock:
            self.server.keys.append(self.headers["Authorization"])
            self.server.requests.append((self.path, self.headers))
            if path.endswith(("/chat/completions", "/responses", "/messages")):
                answer = self.server.answer(path, json.loads(content))
            else:
                answer = self.server.faults.pop(0) if self.server.faults else (201, {"echo": content.decode()})
        time.sleep(self.server.delay)
        if answer in (HANG, TRICKLE):
            self.stall(answer == TRICKLE)
        elif isinstance(answer[1], list):
            self.stream(answer[1])
        else:
            self.send(*answer)

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        self.send(200, {"object": "list", "data": [{"id": "scripted", "object": "model"}]})

    def send(self, status, answer):
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        kind = "text/html" if isinstance(answer, str) else "application/json"
        self.begin(status, {"Content-Type": kind, "Content-Length": len(data)})
        self.wfile.write(data)

    def stream(self, events):
        """An event of None breaks the connection."""
        self.begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in events:
            if event is None:
                self.close_connection = True
                return
            name = f"event: {event['type']}\n" if "type" in event else ""
            text = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(text), text.encode()))
            if self.server.pauses and ("text_delta" in text or "text.delta" in text or '{"content": "' in text):
                self.wait()
        self.wfile.write(b"0\r\n\r\n")

    def stall(self, trickles):
        if trickles:
            self.begin(200, {"Content-Type": "application/json", "Content-Length": 10**6})
        self.wait(b" " * trickles)
        self.close_connection = True

    def wait(self, filler=b""):
        """Wait until the test releases the server, or the client hangs up."""
        while not self.server.released.is_set():
            if select.select([self.connection], [], [], 0.01)[0]:
                with self.server.lock:
                    self.server.hung_up += 1
                raise ConnectionError
            self.wfile.write(filler)

    def begin(self, status, headers):
        self.send_response(status)
        extra = {"Retry-After": 0.01, "X-Request-Id": "upstreams-own", "Set-Cookie": "user=first"}
        for name, value in (headers | extra).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
