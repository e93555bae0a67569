"""The best-of-N agent: it draws samples until it is sure enough, and sends one."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pair_agent.agent.choice import Choice, Policy, Selection, VetoRule, checked_rule, samples_wanted
from pair_agent.agent.config import AgentConfig
from pair_agent.agent.generator import Draw, Generator, total_usage, with_seed_offset
from pair_agent.agent.local import LocalGenerator
from pair_agent.agent.remote import OpenAIGenerator
from pair_agent.dialogue import Record
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_messages
from pair_agent.rerank.reranker import Request, Reranker


class Agent:
    """It keeps no conversation, and threads may share one. `settings` are those of `AgentConfig`.

    A name or folder stands for `Reranker.load(name)`, or for `LocalGenerator(name)`. `veto(messages, reply)` is your
    own rule, which returns True for a reply that must not go out.
    """

    def __init__(
        self,
        reranker: Reranker | str | Path,
        generator: Generator | str | Path,
        veto: VetoRule | None = None,
        **settings: Any,
    ) -> None:
        self.config = AgentConfig(**settings)
        self.veto = None if veto is None else checked_rule(veto)
        self.reranker = Reranker.load(reranker) if isinstance(reranker, str | Path) else reranker
        self.generator = LocalGenerator(generator) if isinstance(generator, str | Path) else generator

    def reply(self, messages: Sequence[Any], n: int | None = None, **options: Any) -> Choice:
        """Choose a conversation's next reply. `options`, such as `temperature` and `tools`, go to the generator."""
        history = parse_messages(messages)  # first, so that nothing is paid for a conversation that cannot be scored
        config = self.config if n is None else AgentConfig.load(None, **self.config.model_dump() | {"n": n})
        request = getattr(self.generator, "options", {}) | options
        if request.get("temperature") == 0:
            config = config.model_copy(update={"n": 1})
        selection = Selection(Policy.of(self.reranker, config, self.veto), history, request)

        draw_more, asked, usages = self._rounds(messages, options), 0, []
        while count := samples_wanted(selection, asked):
            draw = draw_more(count, asked)
            if not (choices := draw.completion["choices"]):
                break
            asked += max(count, len(choices))
            usages.append(draw.usage)
            selection.add(choices)
            selection.set_details(self.reranker.details_many([Request(history, selection.unscored)])[0])
        if not selection.samples:
            raise PairError("The generator gave no sample.")
        return selection.choose(total_usage(usages))

    def _rounds(self, messages: Sequence[Any], options: Record) -> Callable[[int, int], Draw]:
        """Return a function that draws a number of samples, after a number of earlier ones."""
        if isinstance(self.generator, OpenAIGenerator):
            draw = self.generator.rounds(messages, **options)
            return lambda count, _: draw(count)
        return lambda count, earlier: self.generator.generate(messages, count, **with_seed_offset(options, earlier))
