"""What an environment must offer, and the checked view of it that training and evaluation use."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Protocol

from pair_agent.dialogue import Dialogue, Message
from pair_agent.errors import PairError
from pair_agent.logs.corpus import SPLITS
from pair_agent.logs.messages import parse_messages

Split = Literal["train", "validation", "test"]
_SEEDS_PER_SPLIT = 2**29


class EpisodeProtocol(Protocol):
    """One conversation, made by `YourClass(seed)`. Equal seeds should give equal users.

    Optional: a `split` argument, by which a class with a fixed list of tasks keeps some out of training; `measures`,
    a dict of further numbers to report; and a class attribute `workers`, to play that many episodes in threads.
    """

    @property
    def messages(self) -> Sequence[Any]:
        """The conversation so far, in any form that logs have. An assistant message may carry its own `reward`."""

    @property
    def done(self) -> bool: ...

    @property
    def success(self) -> float | None:
        """The true outcome, read when the conversation is over: a bool, or a number where higher is better."""

    def step(self, reply: str) -> None:
        """Append the agent's reply to `messages`, and then whatever answers it."""


class Episode:
    """An `EpisodeProtocol`, with its messages parsed and its mistakes named."""

    def __init__(self, name: str, seed: int, source: EpisodeProtocol) -> None:
        self.name, self.seed, self.source = name, seed, source
        if missing := [each for each in ("messages", "done", "step") if not hasattr(source, each)]:
            raise PairError(f"The environment {name} has no `{missing[0]}`. See docs/simulator.md.")
        self.messages = self._read()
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
    def measures(self) -> dict[str, float]:
        if not isinstance(given := getattr(self.source, "measures", {}), Mapping):
            raise PairError(f"In the environment {self.name}, `measures` must be a dict of numbers.")
        return {str(name): self._number(name, value) for name, value in given.items()}

    def step(self, reply: str) -> None:
        self.source.step(reply)
        known, self.messages = self.messages, self._read()
        if len(self.messages) <= len(known) or self.messages[len(known)].role != "agent":
            raise PairError(f"In the environment {self.name}, `step` must first append the reply to `messages`.")

    def dialogue(self) -> Dialogue:
        return Dialogue(str(self.seed), tuple(self.messages), self.success)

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
    """Starts episodes, and plays them side by side."""

    def __init__(self, name: str, make: Callable[..., EpisodeProtocol], judged: bool = True) -> None:
        self.name, self._make = name, make
        self.judged = judged
        """Whether its episodes have a true outcome."""
        signature = inspect.signature(make)
        self._takes_split = "split" in signature.parameters
        try:
            signature.bind(0, **self._keywords("train"))
        except TypeError as error:
            raise PairError(f"The environment {name} must take a seed, and may take a `split`: {error}.") from None

    def start(self, seeds: Iterable[int], split: Split = "test") -> list[Episode]:
        """An episode for each seed. The splits have no seed in common."""

        def begin(seed: int) -> Episode:
            seed = seed % _SEEDS_PER_SPLIT + SPLITS.index(split) * _SEEDS_PER_SPLIT
            return Episode(self.name, seed, self._make(seed, **self._keywords(split)))

        return self._map(begin, seeds)

    def step(self, episodes: Sequence[Episode], replies: Sequence[str]) -> None:
        self._map(Episode.step, episodes, replies)

    def _keywords(self, split: Split) -> dict[str, Split]:
        return {"split": split} if self._takes_split else {}

    def _map(self, function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        if (workers := getattr(self._make, "workers", 1)) == 1:
            return list(map(function, *columns))
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(function, *columns))
