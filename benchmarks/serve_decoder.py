"""Our sampling loop against `generate` of transformers, in CPU seconds: python -m benchmarks.serve_decoder

Each draws 8 replies to the demo's prompt, of up to 40 tokens.
"""

import time
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

import torch
import typer

from pair_agent.agent import decoder
from pair_agent.agent.config import DEMO_LLM
from pair_agent.agent.local import LocalGenerator
from pair_agent.ui import desk

SAMPLES, TOKENS = 8, 40


def main(llm: str = DEMO_LLM, repeats: int = 3) -> None:
    script, generator = desk.script(), LocalGenerator(llm)
    messages = [{"role": "system", "content": script.system}]
    for said, reply in script.examples:
        messages += [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]
    messages.append({"role": "user", "content": script.openers[0]})
    inputs = generator.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    model, sampling = generator.model, {"max_new_tokens": TOKENS, "do_sample": True, "top_k": 0}

    def ours(seed: int) -> None:
        generator.generate(messages, SAMPLES, max_tokens=TOKENS, seed=seed)

    def with_the_librarys_cache(seed: int) -> None:
        with patch.object(decoder, "_preallocate"):
            ours(seed)

    def plain(seed: int) -> None:
        torch.manual_seed(seed)
        model.generate(**inputs, num_return_sequences=SAMPLES, **sampling)

    @torch.no_grad()
    def prefilled(seed: int) -> None:
        torch.manual_seed(seed)
        cache = model(inputs["input_ids"][:, :-1], logits_to_keep=1).cache
        cache.batch_repeat_interleave(SAMPLES)
        model.generate(**{name: row.repeat(SAMPLES, 1) for name, row in inputs.items()}, cache=cache, **sampling)

    ways: dict[str, Callable[[int], None]] = {
        "Ours": ours,
        "Ours, with the library's growing cache": with_the_librarys_cache,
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


if __name__ == "__main__":
    typer.run(main)
