"""Which dialogues a model has learned from, kept in its folder as hashes, so that evaluation can leave them out."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from safetensors import SafetensorError
from safetensors.numpy import load, save
from xxhash import xxh3_64, xxh3_64_intdigest

from pair_agent.dialogue import Dialogue
from pair_agent.errors import PairError
from pair_agent.logs.corpus import Hashes, Logs, assign_splits
from pair_agent.reward.text import Mask

SEEN, FORMAT_VERSION = "seen.safetensors", 1


def turn_keys(dialogue: Dialogue) -> list[tuple[int, int]]:
    """Return, for each action, a hash of its prefix and a hash of prefix and action.

    They are equal in logs and in their triples, and ignore what an export may change: spacing and system prompts.
    """
    running, keys = xxh3_64(), []
    for message in dialogue.messages:
        if message.role != "system":
            prefix = running.intdigest()
            running.update(f"{message.role} {' '.join(message.text.split())}\n".encode())
            if message.role == "agent" and not message.context:
                keys.append((prefix, running.intdigest()))
    return keys


@dataclass(frozen=True)
class Seen:
    hashes: Hashes
    test_share: float = 1.0
    """This is below 1 if the model, or one that it was updated from, kept no record. Only this share of any logs is
    then sure to be new to it, as splits go by hash.
    """

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / SEEN).is_file():
            return cls(np.empty(0, np.uint64), training_settings(folder).get("test_share", 0.0))
        try:
            arrays = load((folder / SEEN).read_bytes())
            if arrays["format_version"].item() > FORMAT_VERSION:
                raise PairError(f"{folder / SEEN} has a newer format. Upgrade pair_agent to open it.")
            return cls(arrays["hashes"], arrays["test_share"].item())
        except (SafetensorError, KeyError, ValueError) as error:
            raise PairError(f"{folder / SEEN} is damaged: {error}") from None

    def dialogues(self, logs: Logs) -> Mask:
        """Mark the dialogues with the text of one that was seen, or that have grown from one under the same id."""
        known = set(self.hashes.tolist())

        def is_known(dialogue: Dialogue) -> bool:
            texts = [text for _, text in turn_keys(dialogue)]
            return texts[-1] in known or any(_named(dialogue.id, text) in known for text in texts)

        return np.fromiter(map(is_known, logs), bool, len(logs))

    def groups(self, logs: Logs) -> Mask:
        """Mark the dialogues of groups that were seen."""
        names = np.fromiter((_named(d.group) if d.group else 0 for d in logs), np.uint64, len(logs))
        return np.isin(names, self.hashes)

    def unrecorded(self, logs: Logs) -> Mask:
        """Mark the dialogues that a model which kept no record would have learned from, given these logs."""
        if self.test_share == 1:
            return np.zeros(len(logs), bool)
        if logs.from_triples:
            return logs.splits != "test"
        return assign_splits(logs.clusters, np.full(len(logs), -1, np.int8), 0, self.test_share) != "test"


def save_seen(folder: Path, sources: Iterable[Logs], earlier: Path | None = None) -> None:
    """Record all but the test splits of `sources`, and all that the model in the folder `earlier` had seen."""
    before = Seen.load(earlier) if earlier else Seen(np.empty(0, np.uint64))
    hashes = set(before.hashes.tolist())
    for logs in sources:
        for index in np.flatnonzero(logs.splits != "test").tolist():
            dialogue = logs[index]
            text = turn_keys(dialogue)[-1][1]
            hashes.update([text, _named(dialogue.id, text)])
            if dialogue.group:
                hashes.add(_named(dialogue.group))
    arrays = {
        "format_version": np.array([FORMAT_VERSION]),
        "hashes": np.array(sorted(hashes), np.uint64),
        "test_share": np.array([before.test_share]),
    }
    (folder / SEEN).write_bytes(save(arrays))


def training_settings(folder: Path) -> dict[str, Any]:
    """Return the settings that a model was trained with, or none if its folder has lost them."""
    path = folder / "settings.yaml"
    try:
        return dict(yaml.safe_load(path.read_bytes())) if path.is_file() else {}
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise PairError(f"{path} is damaged: {error}") from None


def _named(name: str, text: int = 0) -> int:
    return xxh3_64_intdigest(name.encode(), seed=text)
