"""The account of a reading: which sources it saw, and which records it left out and why."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import orjson

from pair_agent.errors import DiskFullError, PairError
from pair_agent.files import all_records, atomic, check_replaceable
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import Origin, UnclearError
from pair_agent.logs.values import printable

_HOPELESS = 100_000


class LeftOut(NamedTuple):
    where: str
    reason: str
    bad: bool
    """False for a sound record that has nothing to learn from, which never stops a run."""


def _lists_skipped(path: Path) -> bool:
    return all_records(path, lambda record: record.keys() == {"where", "reason"})


class Audit:
    def __init__(self, options: LogOptions, keep_going: bool = False) -> None:
        self._options = options
        self._keep_going = keep_going or options.skip_bad
        self.origins: list[Origin] = []
        self.left_out: list[LeftOut] = []
        self.notes: list[str] = []
        self.records = 0
        self.bad = 0

    def reject(self, where: str, error: PairError) -> None:
        """Stop at a bad record, or list it."""
        if isinstance(error, DiskFullError):
            raise error
        if isinstance(error, UnclearError):
            raise PairError(f"{where}: {error}.") from None
        if not self._keep_going:
            raise PairError(f"{where}: {error}. To leave bad records out, pass --skip-bad.") from None
        self.left_out.append(LeftOut(where, str(error), bad=True))
        self.bad += 1
        if self.bad > _HOPELESS and self.bad > 0.9 * self.records:
            raise PairError(f"Gave up after {_HOPELESS:,} bad records. The last: {where}: {error}.") from None

    def pass_over(self, where: str, reason: str) -> None:
        self.left_out.append(LeftOut(where, reason, bad=False))

    def finish(self) -> list[str]:
        """Write the list of skipped records, if asked to skip, and return what a command should tell its user."""
        notes = [*dict.fromkeys(note for origin in self.origins for note in origin.notes), *self.notes]
        harmless = Counter(entry.reason for entry in self.left_out if not entry.bad)
        notes += [
            f"Left out {count:,} where {reason}; `pair inspect` lists them." for reason, count in harmless.items()
        ]
        if self.bad and self._options.skip_bad:
            check_replaceable(self._options.skipped_file, "a list of skipped records", _lists_skipped, overwrite=None)
            with atomic(self._options.skipped_file) as draft, draft.open("wb") as file:
                for where, reason, _ in self.left_out:
                    file.write(orjson.dumps({"where": where, "reason": printable(reason)}) + b"\n")
            path = printable(str(self._options.skipped_file))
            notes.append(f"Skipped {self.bad:,} bad record{'s' * (self.bad != 1)}, listed in {path}.")
        return notes
