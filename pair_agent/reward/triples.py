"""(prefix, action, advantage) triples: built from logs, and rendered only as they are written."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
import pyarrow as pa

from pair_agent.dialogue import failed_calls, render_message
from pair_agent.errors import PairError
from pair_agent.files import atomic, is_stream, lines_to
from pair_agent.logs.corpus import Logs
from pair_agent.logs.load import load_logs
from pair_agent.progress import progress, say
from pair_agent.reward.advantages import Advantages, estimate, step_rewards
from pair_agent.reward.cache import VectorCache
from pair_agent.reward.config import BuildConfig
from pair_agent.reward.encoded import Encoded, Turns, encode
from pair_agent.reward.language import choose_encoder

if TYPE_CHECKING:
    from datasets import DatasetDict

_SCHEMA = pa.schema(
    {
        "dialogue_id": pa.string(),
        "turn": pa.int64(),
        "split": pa.string(),
        "prefix": pa.string(),
        "action": pa.string(),
        "advantage": pa.float64(),
        "group": pa.string(),
        "failed_calls": pa.list_(pa.int64()),
    }
)
_BATCH_CHARACTERS = 16_000_000


@dataclass(frozen=True)
class Triples:
    logs: Logs
    advantages: Advantages
    labels: Sequence[str] = ()

    @cached_property
    def _schema(self) -> pa.Schema:
        """With `group` and `failed_calls` only if the logs have groups and tool calls, and a column for each label."""
        grouped = any(dialogue.group for dialogue in self.logs)
        schema = _SCHEMA if grouped else _SCHEMA.remove(_SCHEMA.get_field_index("group"))
        if not any(message.tool_calls for dialogue in self.logs for message in dialogue.messages):
            schema = schema.remove(schema.get_field_index("failed_calls"))
        return pa.schema([*schema, *(pa.field(name, pa.string()) for name in self.labels)])

    def __len__(self) -> int:
        return len(self.advantages.targets)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """One row for each agent turn. `turn` counts a dialogue's actions from 0."""
        names, targets = self._schema.names, iter(self.advantages.targets.tolist())
        for dialogue, split in zip(self.logs, self.logs.splits.tolist(), strict=True):
            rendered = [render_message(message) for message in dialogue.messages]
            failed = [[call for call, flag in enumerate(flags) if flag] for flags in failed_calls(dialogue.messages)]
            for turn, index in enumerate(dialogue.actions):
                prefix, action, target = " ".join(rendered[:index]), dialogue.messages[index].text, next(targets)
                row = (dialogue.id, turn, split, prefix, action, None if math.isnan(target) else target, dialogue.group)
                known = dict(dialogue.messages[index].labels) | dict(
                    zip(_SCHEMA.names, (*row, failed[index]), strict=True)
                )
                yield {name: known.get(name) for name in names}

    def write(self, path: Path) -> None:
        """As JSON Lines, gzipped JSON Lines or Parquet, by the file's name."""
        check_name(path)
        with progress("Writing triples", len(self)) as advance:
            if path.suffix.lower() == ".parquet":
                from pyarrow.parquet import ParquetWriter

                with atomic(path) as draft, ParquetWriter(draft, self._schema, compression="zstd") as writer:
                    for rows in self._batches():
                        writer.write_batch(pa.RecordBatch.from_pylist(rows, self._schema))
                        advance(len(rows))
            else:
                with lines_to(path) as file:
                    for rows in self._batches():
                        file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
                        advance(len(rows))

    def to_datasets(self) -> "DatasetDict":
        """`train`, `validation` and `test`, in memory."""
        from datasets import Dataset, DatasetDict

        table = pa.Table.from_batches(
            (pa.RecordBatch.from_pylist(rows, self._schema) for rows in self._batches()), self._schema
        )
        splits = table["split"].to_numpy()
        return DatasetDict({name: Dataset(table.filter(splits == name)) for name in ("train", "validation", "test")})

    def _batches(self) -> Iterator[list[dict[str, Any]]]:
        rows, characters = [], 0
        for row in self:
            rows.append(row)
            characters += len(row["prefix"]) + len(row["action"]) + 100
            if characters > _BATCH_CHARACTERS:
                yield rows
                rows, characters = [], 0
        yield rows


def check_name(path: Path) -> None:
    if not is_stream(path) and not path.name.lower().endswith((".jsonl", ".jsonl.gz", ".ndjson", ".parquet")):
        raise PairError(f"Triples are written as .jsonl, .jsonl.gz or .parquet, and {path} is none of these.")


def read_turns(sources: Any, config: BuildConfig) -> Turns:
    """Read logs or triples, and tell the user what was found."""
    logs = sources if isinstance(sources, Logs) else load_logs(sources, config)
    turns = Turns.of(logs)
    splits = ", ".join(f"{len(turns.split(name)):,} {name}" for name in ("train", "validation", "test"))
    say(f"Read {len(logs):,} dialogues ({splits}) with {len(turns.actions):,} agent turns.")
    for note in logs.notes:
        say(note)
    return turns


def build_triples(sources: Any, config: BuildConfig | None = None) -> Triples:
    """Triples from anything that `load_logs` reads."""
    config = config or BuildConfig()
    if taken := set(config.label_field) & set(_SCHEMA.names):
        raise PairError(f"--label-field {taken.pop()!r} has the name of one of the triples' own columns.")
    turns = read_turns(sources, config)

    def encoded() -> Encoded:
        return encode(turns, VectorCache(choose_encoder(turns.logs, config)[1], config.cache_dir))

    return Triples(turns.logs, estimate(turns, step_rewards(turns, config), encoded, config), config.label_field)
