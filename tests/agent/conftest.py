import threading

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from pair_agent.agent.config import DEMO_LLM
from tests.agent.scripted import Upstream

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


@pytest.fixture
def upstream():
    with Upstream() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.released.set()
        server.shutdown()
