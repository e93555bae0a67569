"""What an environment must offer, the checked view of it that training and evaluation use, and the rollout loop."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Protocol, TypeVar

from pair_agent.agent.generator import SampledText, as_chat
from pair_agent.agent.samples import read_sample
from pair_agent.dialogue import Dialogue, Message, Record
from pair_agent.errors import PairError
from pair_agent.logs.content import tool_schemas, tools_as_json
from pair_agent.logs.corpus import SPLITS
from pair_agent.logs.messages import parse_candidate, parse_messages

Split = Literal["train", "validation", "test"]
Reply = str | Message
"""A language model's sample is a `SampledText`, which keeps its tool calls in its `choice`."""
_SEEDS_PER_SPLIT = 2**29


class EpisodeProtocol(Protocol):
    """This is one conversation, made by `YourClass(seed)`. Equal seeds should give equal users.

    Optional: a `split` argument, by which a class with a fixed list of tasks keeps some out of training; `measures`,
    a dict of further numbers to report; `tools`, a list in OpenAI's form; and a class attribute `workers`, to play
    that many episodes in threads.
    """

    @property
    def messages(self) -> Sequence[Any]:
        """This is the conversation so far, in any form that logs have. An assistant message may carry a `reward`."""

    @property
    def done(self) -> bool: ...

    @property
    def success(self) -> float | None:
        """This is the true outcome, read at the end: a bool, or a number where higher is better."""

    def step(self, reply: Any) -> None:
        """Append the agent's reply to `messages`, and then whatever answers it.

        The reply is text or, for a class with `tools`, an assistant message in OpenAI's form.
        """


def as_action(reply: Reply | Record) -> Message:
    """Return what a reply says and calls."""
    if isinstance(reply, SampledText):
        return read_sample(reply.choice, {}).action
    return parse_candidate(reply)


def tools_of(episode: Any) -> Record:
    """Return the part of a request to a language model that offers an episode's tools. Without any, it is empty."""
    schemas = tool_schemas(list(episode.tools))
    return {"tools": [{"type": "function", "function": schema} for schema in schemas]} if episode.tools else {}


def worst_outcome(outcomes: Iterable[float | None]) -> float:
    """Return what a stalled episode earns: the lowest of these outcomes, or 0 if that is lower.

    With a fixed 0 and outcomes of -1 and 1, stalling until the limit on turns would beat failing.
    """
    return min([0.0, *filter(None, outcomes)])


class Episode:
    """This wraps an `EpisodeProtocol`, parses its messages, and names its mistakes."""

    def __init__(self, name: str, seed: int, source: EpisodeProtocol) -> None:
        self.name = name
        self.seed = seed
        self.source = source
        if missing := [each for each in ("messages", "done", "step") if not hasattr(source, each)]:
            raise PairError(f"The environment {name} has no `{missing[0]}`. See docs/simulator.md.")
        self.messages = self._read()
        self.tools = tools_as_json(getattr(source, "tools", None), named_only=True)
        if self.done:
            raise PairError(f"The environment {name} was done before the agent's first turn (seed {seed}).")

    @property
    def done(self) -> bool:
        return bool(self.source.done)

    @property
    def success(self) -> float:
        """An episode that was stopped before it had an outcome has failed."""
        declared = hasattr(type(self.source), "success")  # a default would hide the errors inside a property
        value: Any = self.source.success if declared else getattr(self.source, "success", None)
        return 0.0 if value is None and not self.done else self._number("success", value)

    @property
    def stalled(self) -> bool:
        """This says whether it was stopped before it had an outcome other than 0. It then earns `worst_outcome`."""
        return not (self.done or self.success)

    @property
    def measures(self) -> dict[str, float]:
        if not isinstance(given := getattr(self.source, "measures", {}), Mapping):
            raise PairError(f"In the environment {self.name}, `measures` must be a dict of numbers.")
        return {str(name): self._number(name, value) for name, value in given.items()}

    def step(self, reply: Reply) -> None:
        action = as_action(reply)
        takes_calls = self.tools or getattr(self.source, "takes_calls", False)
        self.source.step(as_chat([*self.messages, action])[-1] if takes_calls else action.text)
        known, self.messages = self.messages, self._read()
        if len(self.messages) <= len(known) or self.messages[len(known)].role != "agent":
            raise PairError(f"In the environment {self.name}, `step` must first append the reply to `messages`.")

    def dialogue(self) -> Dialogue:
        return Dialogue(str(self.seed), tuple(self.messages), self.success, tools=self.tools)

    def _number(self, name: str, value: Any) -> float:
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise PairError(f"The environment {self.name} has `{name}` {value!r}. It must be a bool or a number.")
        return float(value)

    def _read(self) -> list[Message]:
        try:
            return parse_messages(self.source.messages)
        except PairError as error:
            raise PairError(f"Cannot read the `messages` of the environment {self.name}: {error}") from None


class Environment:
    """This starts episodes, and steps them side by side."""

    def __init__(self, name: str, make: Callable[..., EpisodeProtocol], judged: bool = True) -> None:
        self.name = name
        self._make = make
        self.judged = judged
        """This says whether its episodes have a true outcome."""
        signature = inspect.signature(make)
        self._takes_split = "split" in signature.parameters
        try:
            signature.bind(0, **self._keywords("train"))
        except TypeError as error:
            raise PairError(f"The environment {name} must take a seed, and may take a `split`: {error}.") from None

    def start(self, seeds: Iterable[int], split: Split = "test") -> list[Episode]:
        """Start an episode for each seed. The splits have no seed in common."""

        def begin(seed: int) -> Episode:
            seed = seed % _SEEDS_PER_SPLIT + SPLITS.index(split) * _SEEDS_PER_SPLIT
            return Episode(self.name, seed, self._make(seed, **self._keywords(split)))

        return self._map(begin, seeds)

    def step(self, episodes: Sequence[Episode], replies: Sequence[Reply]) -> None:
        self._map(Episode.step, episodes, replies)

    def _keywords(self, split: Split) -> dict[str, Split]:
        return {"split": split} if self._takes_split else {}

    def _map(self, function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        if (workers := getattr(self._make, "workers", 1)) == 1:
            return list(map(function, *columns))
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(function, *columns))


AnyEpisode = TypeVar("AnyEpisode", bound=EpisodeProtocol)


def _step_each(episodes: Sequence[EpisodeProtocol], replies: Sequence[Reply]) -> None:
    for episode, reply in zip(episodes, replies, strict=True):
        episode.step(reply)


def play_episodes(
    episodes: Sequence[AnyEpisode],
    agent: Callable[[list[AnyEpisode]], Sequence[Reply | None]],
    max_turns: float = math.inf,
    step: Callable[[Sequence[AnyEpisode], Sequence[Reply]], None] = _step_each,
    on_ended: Callable[[int], None] = lambda count: None,
) -> list[int]:
    """Play episodes side by side to their ends, and return how many turns the agent took in each.

    At each turn, `agent` replies to all the episodes that are still open. A reply of None stops that episode.
    """
    turns = [0] * len(episodes)
    active = [index for index, episode in enumerate(episodes) if not episode.done]
    while active:
        replies = agent([episodes[index] for index in active])
        answered = {index: reply for index, reply in zip(active, replies, strict=True) if reply is not None}
        step([episodes[index] for index in answered], list(answered.values()))
        for index in answered:
            turns[index] += 1
        still_open = [index for index in answered if not episodes[index].done and turns[index] < max_turns]
        on_ended(len(active) - len(still_open))
        active = still_open
    return turns
