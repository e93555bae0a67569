"""Where training's measurements go: a JSON Lines file, and accelerate's trackers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson

from pair_agent.errors import PairError

FILE, TRACKED = "metrics.jsonl", "trackers"


class Metrics:
    """Without a folder, as in every process but the first, it writes nothing."""

    def __init__(self, folder: Path | None, trackers: Sequence[str], rows: Sequence[dict[str, float]]) -> None:
        """`rows` are those up to the checkpoint. What an interrupted run measured after it is dropped from the file."""
        self._path = folder / FILE if folder else None
        self._trackers: list[Any] = []
        if folder:
            (folder / FILE).write_bytes(b"".join(map(_line, rows)))
            for kind in tracker_classes(trackers):
                self._trackers.append(
                    kind("pair", folder / TRACKED) if kind.requires_logging_directory else kind("pair")
                )
                self._trackers[-1].start()

    def add(self, row: dict[str, float]) -> None:
        if self._path:
            with self._path.open("ab") as file:
                file.write(_line(row))
        for tracker in self._trackers:
            tracker.log({name: value for name, value in row.items() if name != "step"}, step=row["step"])

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()


def tracker_classes(names: Sequence[str]) -> list[Any]:
    """accelerate itself passes over a tracker that is not installed, and a long run would then have no curves."""
    if not names:
        return []
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise PairError(f"--tracker {name!r} is not one of {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if name not in map(str, get_available_trackers()):
            raise PairError(f"--tracker {name} needs its package: pip install {name}")
    return [LOGGER_TYPE_TO_CLASS[name] for name in names]


def _line(row: dict[str, float]) -> bytes:
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
