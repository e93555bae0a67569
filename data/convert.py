"""What the converters share: finding a corpus's files, and the command line."""

import argparse
import gzip
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pair_agent.errors import PairError
from pair_agent.files import atomic

Record = dict[str, Any]


def find_files(folder: str | Path, *patterns: str) -> list[Path]:
    """The files at any depth that match the first pattern that matches any."""
    for pattern in patterns:
        if files := sorted(Path(folder).rglob(pattern)):
            return files
    raise PairError(f"Found no {' or '.join(patterns)} in {folder}.")


def read_json(path: Path) -> Any:
    data = path.read_bytes()
    try:
        return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)
    except (ValueError, EOFError) as error:
        raise PairError(f"{path} is damaged: {error}") from None


def run(records: Callable[[Path], Iterator[Record]], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="a clone of the source, or a folder with its files")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the JSON Lines file to write")
    arguments = parser.parse_args()
    count = 0
    try:
        with atomic(arguments.output) as draft, draft.open("w", encoding="utf-8") as file:
            for record in records(arguments.folder):
                file.write(json.dumps(record, ensure_ascii=False) + "\n")
                count += 1
    except (PairError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"Wrote {count:,} dialogues to {arguments.output}")
