"""Agents as `pair ab` plays them: where their candidates come from, and who picks one."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from xxhash import xxh32_intdigest

from pair_agent.agent.local import LocalGenerator
from pair_agent.dialogue import parse_rendered
from pair_agent.envs.agents import oracle_choice, sample
from pair_agent.envs.booking import Booking
from pair_agent.envs.config import AgentName
from pair_agent.envs.protocol import Environment, Episode
from pair_agent.errors import PairError
from pair_agent.evaluate.arms import Conversation
from pair_agent.evaluate.config import AbConfig, EvalConfig
from pair_agent.evaluate.held_out import read_for
from pair_agent.evaluate.sample import Sample
from pair_agent.logs.corpus import digest
from pair_agent.logs.messages import parse_candidate
from pair_agent.progress import progress
from pair_agent.rerank.reranker import Reranker

Source = Callable[[Sequence[Episode], int], list[list[str]]]
"""Up to n candidates for each episode. A larger n adds to the same ones, so that arms differ by their choices only."""
Chooser = Callable[[Sequence[Any], Sequence[list[str]]], Sequence[int]]

_BLOCK, _REQUESTS = 250, 8
_SEEDS_A_RUN = 100_003


def play(env: Environment, source: Source, choose: Chooser, n: int, config: AbConfig, title: str) -> list[Conversation]:
    conversations = []
    with progress(title, config.episodes) as advance:
        for start in range(0, config.episodes, _BLOCK):
            block = range(start, min(start + _BLOCK, config.episodes))
            episodes = env.start(config.seed * _SEEDS_A_RUN + index for index in block)
            turns = dict.fromkeys(episodes, 0)
            while active := [each for each in episodes if not each.done and turns[each] < config.max_turns]:
                candidates = source(active, n)
                env.step(
                    active, [row[index] for row, index in zip(candidates, choose(active, candidates), strict=True)]
                )
                turns |= {each: turns[each] + 1 for each in active}
                advance(sum(each.done for each in active))
            conversations += [Conversation(each.success, turns[each], each.measures) for each in episodes]
    return conversations


def scripted(agent: AgentName) -> Source:
    return lambda episodes, n: [sample(agent, booking, n) for booking in _bookings(episodes)]


class Sampled:
    """A language model as a `Source`. What it drew for a conversation is kept, and serves every arm that gets there."""

    def __init__(self, config: AbConfig) -> None:
        self._generator = config.generator(temperature=config.temperature, max_tokens=config.max_tokens)
        self._preamble = parse_rendered(f"[System]: {config.prompt}") if config.prompt else []
        self._greedy = not config.temperature
        self._drawn: dict[str, list[str]] = {}

    def __call__(self, episodes: Sequence[Episode], n: int) -> list[list[str]]:
        keys, n = [f"{each.seed} {digest(each.messages)}" for each in episodes], 1 if self._greedy else n
        rows = [self._drawn.setdefault(key, []) for key in keys]
        for count in sorted({len(row) for row in rows if len(row) < n}):
            short = [index for index, row in enumerate(rows) if len(row) == count]
            chats = [[*self._preamble, *episodes[index].messages] for index in short]
            seeds = [xxh32_intdigest(keys[index].encode(), count) >> 2 for index in short]
            for index, texts in zip(short, self._draw(chats, seeds, n - count), strict=True):
                rows[index] += texts
        return [row[:n] for row in rows]

    def _draw(self, chats: list[list[Any]], seeds: list[int], n: int) -> list[list[str]]:
        if isinstance(self._generator, LocalGenerator):
            return [draw.texts for draw in self._generator.generate_many(chats, n, seed=seeds[0])]
        with ThreadPoolExecutor(_REQUESTS) as pool:
            return list(pool.map(lambda chat, seed: self._generator.generate(chat, n, seed=seed).texts, chats, seeds))


def oracle(episodes: Sequence[Episode], candidates: Sequence[list[str]]) -> list[int]:
    return oracle_choice(_bookings(episodes), candidates)


def prefix_blind(reranker: Reranker, config: AbConfig) -> Chooser:
    settings = EvalConfig(seed=config.seed)
    logs = read_for(reranker.folder, config.blind_logs, settings)
    learned = Sample.draw(logs, np.ones(len(logs), bool), reranker, settings)
    if not learned.varies:
        raise PairError("The --blind-logs have no outcomes that differ, so no reward model can be trained on them.")
    return lambda _, rows: [int(learned.blind_scores(list(map(parse_candidate, row))).argmax()) for row in rows]


def _bookings(episodes: Sequence[Episode]) -> list[Booking]:
    bookings = [each.source for each in episodes if isinstance(each.source, Booking)]
    if len(bookings) < len(episodes):
        raise PairError("The scripted agents can only play the booking simulator. Name a language model with --llm.")
    return bookings
