import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from pair_agent.agent.config import DEMO_LLM

USAGE = {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13, "prompt_tokens_details": {"cached_tokens": 2}}
DATE_KNOWN = [
    {"role": "user", "content": "I need to book a flight. I'm flying to Oslo."},
    {"role": "assistant", "content": "When would you like to travel?"},
    {"role": "user", "content": "On March 3."},
]
ASKED_TWICE, USEFUL = "What date do you fly?", "How many people are flying?"


def call(arguments, name="call"):
    function = {"name": "find", "arguments": arguments}
    return {"content": None, "tool_calls": [{"id": name, "type": "function", "function": function}]}


@pytest.fixture(scope="session")
def tiny_llm(tmp_path_factory):
    """A real Llama with random weights, and SmolLM2's tokenizer and chat template."""
    folder, tokenizer = tmp_path_factory.mktemp("llm"), AutoTokenizer.from_pretrained(DEMO_LLM)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=256, initializer_range=0.5, **sizes)
    model = LlamaForCausalLM(config)
    model.generation_config.do_sample = True
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Upstream(ThreadingHTTPServer):
    """A scripted chat server on loopback. It deals out `replies` in turn, unless `faults` has an answer left."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies, self.most, self.refuses_n, self.delay = ["Hello."], 99, False, 0
        self.faults, self.bodies, self.keys, self.dealt = [], [], [], 0
        self.lock = threading.Lock()

    def answer(self, body):
        self.bodies.append(body)
        if self.faults and (fault := self.faults.pop(0)):
            return fault
        if self.refuses_n and "n" in body:
            return 400, {"error": {"message": "n must be 1"}}
        choices = []
        for index in range(min(body.get("n", 1), self.most)):
            reply = self.replies[self.dealt % len(self.replies)]
            self.dealt += 1
            message = {"role": "assistant"} | ({"content": reply} if isinstance(reply, str) else reply)
            reason = "tool_calls" if "tool_calls" in message else "stop"
            choices.append({"index": index, "message": message, "finish_reason": reason})
        head = {"id": "c1", "object": "chat.completion", "created": 1, "model": body["model"]}
        return 200, head | {"choices": choices, "usage": USAGE}

    def handle_error(self, *_):
        """A client that timed out has hung up."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.keys.append(self.headers["Authorization"])
            answer = self.server.answer(body)
        time.sleep(self.server.delay)
        self.send(*answer)

    def do_GET(self):
        self.send(200, {"object": "list", "data": [{"id": "scripted", "object": "model"}]})

    def send(self, status, answer):
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(answer, str) else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After", "0.01")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def upstream():
    with Upstream() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
