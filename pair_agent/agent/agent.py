"""Draw N replies, score them, and send the best."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pair_agent.agent.choice import Choice, choose, distinct
from pair_agent.agent.config import AgentConfig
from pair_agent.agent.generator import Generator
from pair_agent.agent.local import LocalGenerator
from pair_agent.logs.messages import parse_messages
from pair_agent.rerank.reranker import Request, Reranker


class Agent:
    """It keeps no conversation, and threads may share one. `settings` are those of `AgentConfig`.

    A name or folder stands for `Reranker.load(name)`, or for `LocalGenerator(name)`.
    """

    def __init__(self, reranker: Reranker | str | Path, generator: Generator | str | Path, **settings: Any) -> None:
        self.config = AgentConfig(**settings)
        self.reranker = Reranker.load(reranker) if isinstance(reranker, str | Path) else reranker
        self.generator = LocalGenerator(generator) if isinstance(generator, str | Path) else generator

    def reply(self, messages: Sequence[Any], n: int | None = None, **options: Any) -> Choice:
        """The next reply to a conversation. `options`, such as `temperature` and `tools`, go to the generator."""
        prefix = parse_messages(messages)  # first, so that nothing is paid for a conversation that cannot be scored
        draw = self.generator.generate(messages, self.config.n if n is None else AgentConfig(n=n).n, **options)
        groups = distinct(draw)
        return choose(draw, groups, self.reranker.details_many([Request(prefix, list(groups))])[0], self.config)
