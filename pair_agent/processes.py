"""The processes of one job: one, or those that `accelerate launch` or `torchrun` started."""

import atexit
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, distributed
from xxhash import xxh3_64_intdigest

from pair_agent.errors import PairError
from pair_agent.files import is_stream
from pair_agent.progress import console

Item = TypeVar("Item")


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def alone(cls, device: str | None = None) -> Self:
        """This process by itself, on a GPU if there is one, unless `device` says otherwise."""
        try:
            return cls(torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device)
        except (RuntimeError, AssertionError) as error:
            raise PairError(f"Cannot use the device {device!r}: {str(error).partition(chr(10))[0]}") from None

    @classmethod
    def launched(cls, device: str | None = None) -> Self:
        """All the processes that were launched together. Each gets its own GPU, and only the first one speaks."""
        alone = cls.alone(device)
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return alone
        from accelerate import PartialState

        state = PartialState(cpu=alone.device.type == "cpu")
        atexit.register(state.destroy_process_group)
        # Gloo's threads need the interpreter to free the last exchange's tensors, and abort if it has shut down.
        atexit.register(time.sleep, 0.2)
        console.quiet = not state.is_main_process
        return cls(torch.empty(0, device=state.device).device, state.process_index, state.num_processes)

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files."""
        return self.rank == 0

    def seed(self, *keys: int) -> None:
        """Set torch's noise on the CPU and on this device alone. `torch.manual_seed` is too slow for every batch."""
        seed = xxh3_64_intdigest(repr(keys).encode()) >> 1
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's part, which may be empty."""
        return items[self.rank :: self.size]

    def gather(self, item: Item) -> list[Item]:
        """Every process's item, in their order. All of them must call this."""
        items: list[Any] = [item] * self.size
        if self.size > 1:
            distributed.all_gather_object(items, item)
        return items

    def each(self, work: Callable[[], Item]) -> list[Item]:
        """What every process's `work` returned. If any was refused, all raise the first such error."""
        try:
            result: Any = work()
        except PairError as error:
            result = error
        results = self.gather(result)
        if errors := [result for result in results if isinstance(result, PairError)]:
            raise errors[0]
        return results

    def first(self, work: Callable[[], Item]) -> Item:
        """What the first process's `work` returned or raised. The others wait for it."""
        return self.each(work if self.leads else lambda: cast(Item, None))[0]

    def check_all_can_read(self, sources: Any) -> None:
        names = sources if isinstance(sources, list | tuple) else [sources]
        if self.size > 1 and any(isinstance(name, str | Path) and is_stream(Path(name)) for name in names):
            raise PairError("Several processes cannot share a pipe. Give them a file.")

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """A process that had nothing to learn from in this step adds zeros."""
        if self.size > 1:
            flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
            distributed.all_reduce(flat)
            for weight, gradient in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
                weight.grad = gradient.view_as(weight)
