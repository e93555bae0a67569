"""Our sampling loop against `generate` of transformers, in CPU seconds: python -m benchmarks.serve_decoder

Each draws 8 replies to a prompt of four bookings, of up to 40 tokens. Then a small model of random weights plays
128 dialogues of 8 turns, as PPO does, with our key-value cache and with the library's.
"""

import time
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

import torch
import typer
from transformers import LlamaConfig, LlamaForCausalLM

from pair_agent.agent import decoder
from pair_agent.agent.config import DEMO_LLM
from pair_agent.agent.generator import as_chat
from pair_agent.agent.local import LocalGenerator
from pair_agent.envs.agents import simulate
from pair_agent.envs.config import SimulateConfig

SAMPLES, TOKENS = 8, 40


def rollout_seconds() -> float:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 4}
    model, generator = LlamaForCausalLM(LlamaConfig(vocab_size=1000, **sizes)).eval(), torch.Generator().manual_seed(0)
    transcripts = [decoder.Transcript(list(range(20))) for _ in range(128)]
    start = time.process_time()
    for _ in range(8):
        decoder.add_replies(model, transcripts, 48, lambda logits, _: logits, lambda row: row.ids[-1] < 50, generator)
        for transcript in transcripts:
            transcript.ids += range(12)
    return time.process_time() - start


def main(llm: str = DEMO_LLM, repeats: int = 3) -> None:
    generator, examples = LocalGenerator(llm), simulate(SimulateConfig(dialogues=4, domain="flights", agent="oracle"))
    messages = as_chat([message for dialogue in examples for message in dialogue.messages])
    inputs = generator.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    model, sampling = generator.model, {"max_new_tokens": TOKENS, "do_sample": True, "top_k": 0}

    def ours(seed: int) -> None:
        generator.generate(messages, SAMPLES, max_tokens=TOKENS, seed=seed)

    def plain(seed: int) -> None:
        torch.manual_seed(seed)
        model.generate(**inputs, num_return_sequences=SAMPLES, **sampling)

    @torch.no_grad()
    def prefilled(seed: int) -> None:
        torch.manual_seed(seed)
        cache = model(inputs["input_ids"][:, :-1], logits_to_keep=1)[decoder.CACHE_NAME]
        cache.batch_repeat_interleave(SAMPLES)
        repeated = {name: row.repeat(SAMPLES, 1) for name, row in inputs.items()}
        model.generate(**repeated | {decoder.CACHE_NAME: cache}, **sampling)

    ways: dict[str, Callable[[int], None]] = {
        "Ours": ours,
        "generate, after reading the prompt once": prefilled,
        "generate": plain,
    }
    print(f"The prompt has {inputs['input_ids'].shape[1]} tokens.")
    for name, draw in ways.items():
        times = []
        for seed in range(repeats):
            start = time.process_time()
            draw(seed)
            times.append(time.process_time() - start)
        print(f"{name}: {median(times):.2f}", flush=True)
    print(f"Rollouts with our cache: {rollout_seconds():.2f}")
    with patch.object(decoder, "_preallocate"):
        print(f"Rollouts with the library's: {rollout_seconds():.2f}")


if __name__ == "__main__":
    typer.run(main)
