"""Convert CrossWOZ, which is in Chinese, to logs. It has no outcomes, so train on it with --expert."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from data.convert import Record, find_files, run

ROLES = {"usr": "user", "sys": "assistant"}


def records(folder: str | Path) -> Iterator[Record]:
    in_clone = Path(folder) / "data" / "crosswoz"
    for path in find_files(in_clone if in_clone.is_dir() else folder, "*.json.zip"):
        with zipfile.ZipFile(path) as archive:
            dialogues = json.loads(archive.read(path.stem))
        for name, dialogue in dialogues.items():
            messages = [{"role": ROLES[turn["role"]], "content": turn["content"]} for turn in dialogue["messages"]]
            yield {"id": f"crosswoz-{name}", "messages": messages}


if __name__ == "__main__":
    run(records, __doc__)
