"""A language model as the agent of an environment, and the choice among its samples by their likelihood."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any

from xxhash import xxh32_intdigest

from pair_agent.agent.generator import Draw, Generator
from pair_agent.agent.local import LocalGenerator
from pair_agent.agent.samples import read_sample
from pair_agent.dialogue import parse_rendered
from pair_agent.envs.protocol import Episode, Reply, tools_of
from pair_agent.errors import PairError
from pair_agent.logs.corpus import digest

REPLY_TOKENS = 96
"""A local model's reply is cut here by default, which leaves room for a tool call."""
EPISODES_AT_ONCE = 200
"""A small model can keep the keys and values of this many short dialogues from one turn to the next."""
_REQUESTS_AT_ONCE = 8


class LlmSampler:
    """What the language model drew for a conversation is kept, and serves every arm of a test that gets there."""

    def __init__(self, name: str, generator: Generator, prompt: str | None = None) -> None:
        self.name = name
        self._generator = generator
        self._preamble = parse_rendered(f"[System]: {prompt}") if prompt else []
        self._greedy = getattr(generator, "options", {}).get("temperature") == 0
        self._drawn: dict[str, list[Reply]] = {}

    def __call__(self, episodes: Sequence[Episode], n: int) -> list[list[Reply]]:
        n = 1 if self._greedy else n
        keys = [f"{episode.seed} {digest(episode.messages)}" for episode in episodes]
        rows = [self._drawn.setdefault(key, []) for key in keys]
        batches: dict[tuple[int, tuple[str, ...]], list[int]] = {}
        for index, row in enumerate(rows):
            if len(row) < n:
                batches.setdefault((len(row), episodes[index].tools), []).append(index)
        for (count, _), batch in batches.items():
            chats = [[*self._preamble, *episodes[index].messages] for index in batch]
            seeds = [xxh32_intdigest(keys[index].encode(), count) >> 2 for index in batch]
            draws = self._draw(chats, seeds, n - count, **tools_of(episodes[batch[0]]))
            for index, draw in zip(batch, draws, strict=True):
                rows[index] += draw.texts
        return [row[:n] for row in rows]

    def _draw(self, chats: list[list[Any]], seeds: list[int], n: int, **options: Any) -> list[Draw]:
        if isinstance(self._generator, LocalGenerator):
            return self._generator.generate_many(chats, n, seed=seeds[0], cache_prompt=True, **options)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(
                pool.map(lambda chat, seed: self._generator.generate(chat, n, seed=seed, **options), chats, seeds)
            )


def likeliest(episodes: Sequence[Episode], candidates: Sequence[list[Any]]) -> list[int]:
    """Choose the sound sample whose tokens have the highest mean log-probability."""
    indices = []
    for episode, samples in zip(episodes, candidates, strict=True):
        merits = []
        for sample in samples:
            tokens = (sample.choice.get("logprobs") or {}).get("content")
            if tokens is None:
                raise PairError("The language model gave no log-probabilities, which --reference likelihood needs.")
            is_sound = read_sample(sample.choice, tools_of(episode)).defect is None
            merits.append((is_sound, fmean([token["logprob"] for token in tokens] or [0])))
        indices.append(merits.index(max(merits)))
    return indices
