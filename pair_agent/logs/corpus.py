"""`Logs`: the dialogues that were read, kept on disk, with their splits."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import overload

import numpy as np
import orjson
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from pair_agent.dialogue import Dialogue, Message
from pair_agent.errors import PairError
from pair_agent.logs.audit import Audit
from pair_agent.logs.options import LogOptions
from pair_agent.logs.splits import SPLITS, Hashes, assign_splits, find_clusters
from pair_agent.logs.spool import Spool, pack, unpack
from pair_agent.logs.values import shown


@dataclass(eq=False, repr=False)
class Logs(Sequence[Dialogue]):
    """Dialogues in the order of their sources. Each array has one entry for each dialogue."""

    _spool: Spool
    _slots: NDArray[np.int64]
    ids: list[str]
    outcomes: NDArray[np.float64]
    """NaN is unknown."""
    splits: NDArray[np.str_]
    clusters: Hashes
    """Shared by dialogues that a group, an id or equal text ties together. Independent of the split."""
    digests: Hashes
    """Equal for exact duplicates."""
    from_triples: bool = False
    notes: list[str] = field(default_factory=list)
    """What a command should tell its user about the reading."""
    low_outcome: str | None = None
    """The best outcome as it was written, such as "'csat' is 1", if even that one is low on its scale."""

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, index: int) -> Dialogue: ...
    @overload
    def __getitem__(self, index: slice) -> list[Dialogue]: ...
    def __getitem__(self, index: int | slice) -> Dialogue | list[Dialogue]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        _, outcome, group, messages = self._spool[self._slots[index]]
        return Dialogue(self.ids[index], unpack(messages), outcome, group)

    def __iter__(self) -> Iterator[Dialogue]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Logs of {len(self):,} dialogues>"


def digest(messages: Iterable[Message]) -> int:
    """A hash of who said what, the same from every form and container."""
    return xxh3_64_intdigest(orjson.dumps([(m.role, m.text if m.tool_calls else m.content) for m in messages]))


class LogsBuilder:
    def __init__(self, options: LogOptions, audit: Audit) -> None:
        self._options, self._audit = options, audit
        self._spool = Spool()
        self._ids: list[str] = []
        self._positions, self._lengths, self._outcomes, self._given = array("q"), array("q"), array("d"), array("b")
        self._digests, self._groups = array("Q"), array("Q")
        self._owners, self._ties = array("q"), array("Q")

    def add(self, dialogue: Dialogue, where: str, position: int, split: str = "", ties: Iterable[int] = ()) -> None:
        """Keep a dialogue, at its `position` among the records. One with an empty id is named after its text."""
        if not any(message.role == "agent" and not message.context for message in dialogue.messages):
            self._audit.pass_over(where, "the dialogue has no agent turn")
            return
        if not any(message.text for message in dialogue.messages):
            self._audit.pass_over(where, "the dialogue has no text")
            return
        text = digest(dialogue.messages)
        slot = self._spool.append((where, dialogue.outcome, dialogue.group, pack(dialogue.messages)))
        group = xxh3_64_intdigest(dialogue.group.encode(), seed=1) if dialogue.group else 0
        name = xxh3_64_intdigest(dialogue.id.encode(), seed=2) if dialogue.id else 0
        links = [text, *filter(None, (group, name)), *ties]
        self._owners.extend([slot] * len(links))
        self._ties.extend(links)
        self._ids.append(dialogue.id)
        self._positions.append(position)
        self._lengths.append(len(dialogue.messages))
        self._outcomes.append(math.nan if dialogue.outcome is None else dialogue.outcome)
        self._given.append(SPLITS.index(split) if split else -1)
        self._digests.append(text)
        self._groups.append(group)

    def finish(self, from_triples: bool) -> Logs | None:
        """None if no dialogue is left."""
        ids, conflicting = self._unique_ids(quiet=from_triples)
        slots = np.argsort(self._positions, kind="stable")
        slots = slots[~np.isin(slots, conflicting)]
        if not len(slots):
            return None
        digests, groups = np.array(self._digests, np.uint64), np.array(self._groups, np.uint64)
        owners, ties = np.array(self._owners, np.int64), np.array(self._ties, np.uint64)
        clusters = find_clusters(np.where(groups > 0, groups, digests), groups > 0, owners, ties)[slots]
        shares = (self._options.validation_share, self._options.test_share)
        splits = assign_splits(clusters, np.array(self._given, np.int8)[slots], *shares)
        if "train" not in splits:
            raise PairError("No row's `split` is train, so there is nothing to train on.")
        largest = np.unique(clusters, return_counts=True)[1].max()
        if largest > max(20, len(slots) / 4):
            self._audit.notes.append(
                f"{largest:,} of the {len(slots):,} dialogues are tied by a group, an id or equal text and stay "
                "together, so the splits are uneven."
            )
        outcomes = np.array(self._outcomes)[slots]
        return Logs(
            self._spool, slots, [ids[s] for s in slots], outcomes, splits, clusters, digests[slots], from_triples
        )

    def _unique_ids(self, quiet: bool) -> tuple[list[str], list[int]]:
        """Ids with `#2`, `#3` after repeats, in an order that the files' order cannot change; and slots to drop."""
        ids = [name or f"{text:016x}" for name, text in zip(self._ids, self._digests, strict=True)]
        taken = Counter(ids)
        repeats: dict[str, list[int]] = defaultdict(list)
        for slot, name in enumerate(ids):
            if taken[name] > 1:
                repeats[name].append(slot)
        conflicting = []
        for name, slots in repeats.items():
            conflicting += self._conflicts(name, slots) if self._ids[slots[0]] else []
            slots.sort(key=lambda s: (-self._lengths[s], self._digests[s], self._groups[s], repr(self._outcomes[s])))
            number = 1
            for slot in slots[1:]:
                while ids[slot] in taken:
                    number += 1
                    ids[slot] = f"{name}#{number}"
        given = [name for name, slots in repeats.items() if self._ids[slots[0]]]
        if given and not quiet:
            self._audit.notes.append(
                f"Ids that more than one dialogue has: {len(given):,}, such as {shown(given[0])}. "
                "The repeats are numbered (#2) and stay in one split."
            )
        return ids, conflicting

    def _conflicts(self, name: str, slots: list[int]) -> list[int]:
        """Copies of one dialogue that disagree on its outcome. Neither can be trusted."""
        outcomes: dict[int, set[float]] = defaultdict(set)
        for slot in slots:
            if not math.isnan(self._outcomes[slot]):
                outcomes[self._digests[slot]].add(self._outcomes[slot])
        conflicting = [slot for slot in slots if len(outcomes[self._digests[slot]]) > 1]
        for slot in reversed(conflicting):
            low, *_, high = sorted(outcomes[self._digests[slot]])
            reason = f"conflicting outcomes: dialogue {shown(name)} is logged with both {low:g} and {high:g}"
            self._audit.reject(
                self._spool[slot][0], PairError(f"{reason}. If these are trials, pass another --id-field")
            )
        return conflicting
