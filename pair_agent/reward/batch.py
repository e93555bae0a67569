"""What the network takes: dialogues, the prefixes at which to stop in them, and candidates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pair_agent.dialogue import ROLES
from pair_agent.reward.texts import Index, TextTable, owners


def on(device: torch.device, array: NDArray[Any] | Tensor) -> Tensor:
    """A copy that does not wait for the device to finish its work, as indexing by an array would."""
    return torch.as_tensor(array).to(device, non_blocking=True)


class History(NamedTuple):
    """What the turn-wise network has made of M messages. Of one dialogue, it is all that a later turn needs."""

    states: Tensor
    """(M, width)"""
    directions: Tensor
    """(M, vector size)"""
    hashes: Index
    owners: Index
    """The messages' grams, and the message of each."""
    recurrent: Tensor
    """(2, 1, D, width) The LSTM's last output and cell."""
    peaks: Tensor
    """(D, features) The running maximum."""


@dataclass(frozen=True)
class Batch:
    """D dialogues with M messages in all, P prefixes and A candidates. Each text is in the table once."""

    table: TextTable
    starts: Index
    """(D + 1,) Dialogue d has the messages starts[d] to starts[d + 1]."""
    rows: Index
    """The text of each message, but for those of `past`."""
    roles: NDArray[np.int8]
    """(M,)"""
    dialogues: Index
    """(P,) The dialogue of each prefix. Prefixes are in the order of the messages."""
    ends: Index
    """(P,) The first message that each prefix does not hold."""
    candidates: Index
    """(A,) The text of each candidate."""
    past: History | None = None
    """Of a lone dialogue, its first messages. Each prefix holds at least one more."""

    @property
    def skipped(self) -> int:
        """How many messages `past` has."""
        return len(self.roles) - len(self.rows)

    def compacted(self) -> "Batch":
        """The same, with a table of only the texts that it uses. The network works on every row of its table."""
        texts, local = np.unique(np.concatenate([self.rows, self.candidates]), return_inverse=True)
        rows, candidates = np.split(local, [len(self.rows)])
        return replace(self, table=self.table.take(texts), rows=rows, candidates=candidates)

    def apart(self) -> "Batch":
        """As `compacted`, but candidates share no row with messages: theirs come last, from `candidates.min()`."""
        (said, rows), (offered, candidates) = (np.unique(x, return_inverse=True) for x in (self.rows, self.candidates))
        table = self.table.take(np.concatenate([said, offered]))
        return replace(self, table=table, rows=rows, candidates=len(said) + candidates)

    @cached_property
    def dialogue_of(self) -> Index:
        """(M,)"""
        return owners(self.starts)

    @cached_property
    def spoken(self) -> NDArray[np.bool_]:
        """(M,) True for the agent's side, with the staff who take over from it."""
        return (self.roles == ROLES.index("agent")) | (self.roles == ROLES.index("staff"))

    @cached_property
    def heard(self) -> NDArray[np.bool_]:
        """(M,) True for what the agent learns from: users and tools."""
        return (self.roles == ROLES.index("user")) | (self.roles == ROLES.index("tool"))
