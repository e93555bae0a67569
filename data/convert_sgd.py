"""Convert Schema-Guided Dialogue to logs. It has no outcomes, so train on it with --expert."""

from collections.abc import Iterator
from pathlib import Path

from data.convert import Record, find_files, read_json, run

ROLES = {"USER": "user", "SYSTEM": "assistant"}


def raw_dialogues(folder: str | Path) -> Iterator[Record]:
    """SGD's own dicts. Of a whole clone, only `train`: the other splits use the same ids again."""
    train = Path(folder) / "train"
    for path in find_files(train if train.is_dir() else folder, "dialogues_*.json", "dialogues_*.json.gz"):
        yield from read_json(path)


def records(folder: str | Path) -> Iterator[Record]:
    for dialogue in raw_dialogues(folder):
        messages = [{"role": ROLES[turn["speaker"]], "content": turn["utterance"]} for turn in dialogue["turns"]]
        yield {"id": dialogue["dialogue_id"], "messages": messages}


if __name__ == "__main__":
    run(records, __doc__)
