"""`Logs`: the dialogues that were read, how they are kept on disk, and how they are split."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, overload

import numpy as np
import orjson
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from pair_agent.dialogue import Dialogue, Message
from pair_agent.errors import PairError
from pair_agent.logs.history import Extension, find_extensions, opening_key
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import ReadReport
from pair_agent.logs.values import grouped, shown
from pair_agent.logs.writing import Spool, pack, unpack

SPLITS = ("train", "validation", "test")
_TRAIN, _VALIDATION, _TEST = range(3)
Hashes = NDArray[np.uint64]
_CLUSTER_SALT, _SPLIT_SALT = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03


def find_clusters(names: Hashes, has_group: NDArray[np.bool_], owners: NDArray[np.int64], ties: Hashes) -> Hashes:
    """Return one hash for each dialogue, shared by all that are linked through common ties.

    Dialogue `owners[i]` holds `ties[i]`. A cluster is called after the least of its dialogues' `names`, those of
    groups first, so that it keeps its hash when the logs are reordered and when a group grows.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(names)
    distinct, tie_nodes = np.unique(ties, return_inverse=True)
    nodes = count + len(distinct)
    graph = coo_array((np.ones(len(ties), dtype=bool), (owners, count + tie_nodes)), shape=(nodes, nodes))
    components = connected_components(graph, directed=False)[1][:count]
    ranked = np.lexsort((names, ~has_group))
    labels, leaders = np.unique(components[ranked], return_index=True)
    return _mix(names[ranked[leaders]], _CLUSTER_SALT)[np.searchsorted(labels, components)]


def assign_splits(clusters: Hashes, given: NDArray[np.int8], validation: float, test: float) -> NDArray[np.str_]:
    """Return the splits. `given` is an index into SPLITS or -1, which follows the cluster or else its hash."""
    distinct, members, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    draw = _mix(distinct, _SPLIT_SALT) / 2.0**64
    codes = np.select([draw < test, draw >= 1 - validation], [_TEST, _VALIDATION], _TRAIN)
    # Holding out the cluster that is most of the logs, or every cluster, would leave nothing to train on.
    if 2 * sizes.max() > len(clusters) or not (codes == _TRAIN).any():
        codes[sizes.argmax()] = _TRAIN
    for code in (_TEST, _VALIDATION, _TRAIN):
        codes[members[given == code]] = code
    return np.array(SPLITS)[np.where(given >= 0, given, codes[members])]


def _mix(values: Hashes, salt: int) -> Hashes:
    """Apply SplitMix64's finaliser: the least of several hashes is small, and this spreads it evenly again."""
    mixed = values + np.uint64(salt)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


@dataclass(eq=False, repr=False)
class Logs(Sequence[Dialogue]):
    """This sequence holds dialogues in the order of their sources. Each array has one entry for each dialogue."""

    _spool: Spool
    _tools: list[tuple[str, ...]]
    _logged_outcomes: NDArray[np.float64]
    """These go by slot. They stay as the logs gave them, even where a copy gets other `outcomes`."""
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
        _, tools, group, messages, model = self._spool[self._slots[index]]
        outcome = float(self._logged_outcomes[self._slots[index]])
        known = None if math.isnan(outcome) else outcome
        return Dialogue(self.ids[index], unpack(messages), known, group, self._tools[tools], model)

    def rescale_outcomes(self, unit: float) -> None:
        self.outcomes = (self.outcomes / unit).round(10)
        self._logged_outcomes = (self._logged_outcomes / unit).round(10)

    def __iter__(self) -> Iterator[Dialogue]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Logs of {len(self):,} dialogues>"


def digest(messages: Iterable[Message]) -> int:
    """Return a hash of who said what, the same from every form and container."""
    return xxh3_64_intdigest(orjson.dumps([(m.role, m.text if m.tool_calls else m.content) for m in messages]))


class Snapshot(IntEnum):
    """Some logs write a dialogue again after each turn. This says of which dialogues a record may be a snapshot."""

    NEVER = 0
    OF_ITS_ID = 1
    OF_ANY_ID = 2


class Entry(NamedTuple):
    """This is a dialogue that has been read, with what is needed to place it among the others."""

    dialogue: Dialogue
    where: str
    position: int
    """Its place among the records."""
    names: Sequence[str] = ()
    """The ids by which an outcome file may know it, best first."""
    ties: Iterable[int] = ()
    """Dialogues that share one of these numbers stay in one split."""
    split: str = ""
    snapshot: Snapshot = Snapshot.NEVER


class LogsBuilder:
    """A builder takes dialogues one at a time. Their text goes to disk, and only their hashes stay in memory."""

    def __init__(self, options: LogOptions, report: ReadReport) -> None:
        self._options, self._report = options, report
        self._spool = Spool()
        self._ids: list[str] = []
        self._positions, self._lengths, self._outcomes, self._given = array("q"), array("q"), array("d"), array("b")
        self._digests, self._groups = array("Q"), array("Q")
        self._owners, self._ties = array("q"), array("Q")
        self._openings, self._snapshots = array("q"), array("b")
        self._tools: dict[tuple[str, ...], int] = {}

    def add(self, entry: Entry) -> None:
        """Keep a dialogue. One with an empty id is named after its text."""
        dialogue, where, position, _, ties, split, snapshot = entry
        if not any(message.role == "agent" and not message.context for message in dialogue.messages):
            self._report.ignore(where, "the dialogue has no agent turn")
            return
        if not any(message.content or message.tool_calls for message in dialogue.messages):
            self._report.ignore(where, "the dialogue has no text")
            return
        text = digest(dialogue.messages)
        tools = self._tools.setdefault(dialogue.tools, len(self._tools))
        slot = self._spool.append((where, tools, dialogue.group, pack(dialogue.messages), dialogue.model))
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
        self._openings.append(opening_key(dialogue.messages))
        self._snapshots.append(snapshot)

    def finish(self, from_triples: bool) -> Logs | None:
        """Cluster and split the dialogues that were added. Return None if there are none."""
        extensions = list(find_extensions(self._openings, self._messages))
        for number, (shorter, longer, is_greeting) in enumerate(extensions):
            members = [] if is_greeting else shorter + longer
            self._owners.extend(members)
            self._ties.extend([xxh3_64_intdigest(str(number).encode(), seed=3)] * len(members))
        snapshots = self._find_snapshots(extensions)
        ids, conflicting = self._unique_ids(snapshots, quiet=from_triples)
        slots = np.argsort(self._positions, kind="stable")
        slots = slots[~np.isin(slots, [*conflicting, *snapshots])]
        if not len(slots):
            return None
        digests, groups = np.array(self._digests, np.uint64), np.array(self._groups, np.uint64)
        owners, ties = np.array(self._owners, np.int64), np.array(self._ties, np.uint64)
        has_group = groups > 0
        names = np.where(has_group, groups, digests)
        names[[slot for slot in snapshots if not has_group[slot]]] = np.iinfo(np.uint64).max
        clusters = find_clusters(names, has_group, owners, ties)[slots]
        shares = (self._options.validation_share, self._options.test_share)
        splits = assign_splits(clusters, np.array(self._given, np.int8)[slots], *shares)
        if "train" not in splits:
            raise PairError("No row's `split` is train, so there is nothing to train on.")
        largest = np.unique(clusters, return_counts=True)[1].max()
        if largest > max(20, len(slots) / 4):
            self._report.notes.append(
                f"{largest:,} of the {len(slots):,} dialogues are tied by a group, an id or shared text and stay "
                "together, so the splits are uneven."
            )
        outcomes = np.array(self._outcomes)
        stored = (self._spool, list(self._tools), outcomes, slots)
        return Logs(*stored, [ids[s] for s in slots], outcomes[slots], splits, clusters, digests[slots], from_triples)

    def _messages(self, slot: int) -> tuple[Message, ...]:
        return unpack(self._spool[slot][3])

    def _find_snapshots(self, extensions: list[Extension]) -> set[int]:
        """Return the dialogues that are only earlier states of others, which take over their outcomes.

        Under one id, that is any that another extends. Across ids it may be chance, so a quarter of the logs must be
        such. Where a dialogue and its extension differ in outcome, each record was rated for itself, and all stay.
        """
        same_id: dict[int, list[int]] = {}
        any_id: dict[int, list[int]] = {}
        greetings: dict[int, list[int]] = {}
        for shorter, longer, is_greeting in extensions:
            by_id = grouped(longer, self._ids.__getitem__)
            unnamed = [slot for slot in longer if self._snapshots[slot] == Snapshot.OF_ANY_ID]
            for slot in shorter:
                kind = self._snapshots[slot]
                if kind == Snapshot.NEVER or any(m.reward is not None or m.labels for m in self._messages(slot)):
                    continue
                if self._ids[slot] and self._ids[slot] in by_id:
                    same_id[slot] = by_id[self._ids[slot]]
                elif kind == Snapshot.OF_ANY_ID and unnamed and self._groups[slot] == self._groups[unnamed[0]]:
                    (greetings if is_greeting else any_id)[slot] = unnamed
        is_the_rule = 4 * len(any_id) >= len(self._ids)
        snapshots = same_id | any_id if is_the_rule else same_id
        outcomes = self._outcomes
        if any(abs(outcomes[slot] - outcomes[other]) > 0 for slot, longer in snapshots.items() for other in longer):
            return set()
        for slot, longer in snapshots.items():
            for other in longer:
                outcomes[other] = outcomes[slot] if math.isnan(outcomes[other]) else outcomes[other]
        found = snapshots.keys() | (greetings if is_the_rule else {})
        self._report.counts["Records that a longer one of their dialogue repeats, and were merged into it"] = len(found)
        return found

    def _unique_ids(self, dropped: set[int], quiet: bool) -> tuple[list[str], list[int]]:
        """Number repeated ids (`#2`) in a way that the order of files cannot change. Also return the slots to drop."""
        ids = [name or f"{text:016x}" for name, text in zip(self._ids, self._digests, strict=True)]
        taken = Counter(name for slot, name in enumerate(ids) if slot not in dropped)
        repeated = (slot for slot, name in enumerate(ids) if taken[name] > 1 and slot not in dropped)
        repeats = grouped(repeated, ids.__getitem__)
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
            self._report.notes.append(
                f"Ids that more than one dialogue has: {len(given):,}, such as {shown(given[0])}. "
                "The repeats are numbered (#2) and stay in one split."
            )
        return ids, conflicting

    def _conflicts(self, name: str, slots: list[int]) -> list[int]:
        """Return copies of one dialogue that disagree on its outcome. Neither can be trusted."""
        outcomes: dict[int, set[float]] = defaultdict(set)
        for slot in slots:
            if not math.isnan(self._outcomes[slot]):
                outcomes[self._digests[slot]].add(self._outcomes[slot])
        conflicting = [slot for slot in slots if len(outcomes[self._digests[slot]]) > 1]
        for slot in reversed(conflicting):
            low, *_, high = sorted(outcomes[self._digests[slot]])
            reason = f"conflicting outcomes: dialogue {shown(name)} is logged with both {low:g} and {high:g}"
            error = PairError(f"{reason}. If these are trials, pass another --id-field")
            self._report.reject(self._spool[slot][0], error)
        return conflicting
