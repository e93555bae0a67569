"""`pair rerank`: score a file of rows, in order and in constant memory."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pair_agent.errors import PairError
from pair_agent.files import lines_to
from pair_agent.logs.containers import read_records
from pair_agent.progress import progress
from pair_agent.rerank.reranker import Request, Reranker

Row = dict[str, Any]

_BLOCK_ROWS, _BLOCK_CHARACTERS = 256, 4_000_000


def rerank_file(reranker: Reranker, source: str | Path, output: str | Path, details: bool = False) -> int:
    """Write each row back as JSON Lines, with `scores` and `best`. Either path may be "-". Returns the rows' count."""
    count = 0
    with lines_to(output) as file, progress("Reranking", None) as advance:
        for block in _blocks(read_records(source)):
            for (row, _), results in zip(block, reranker.details_many([request for _, request in block]), strict=True):
                scores = [result.score for result in results]
                row |= {"scores": scores, "best": scores.index(max(scores))}
                if details:
                    row["details"] = results
                # The standard library writes back what others would not, such as huge integers and half emoji.
                file.write(json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n")
            count += len(block)
            advance(len(block))
        if not count:
            raise PairError(f"{source} has no rows.")
    return count


def _blocks(records: Iterable[tuple[str, Row]]) -> Iterator[list[tuple[Row, Request]]]:
    block, characters = [], 0
    for where, row in records:
        try:
            if missing := [name for name in ("messages", "candidates") if row.get(name) is None]:
                raise PairError(f'no "{missing[0]}". A row is {{"messages": [...], "candidates": [...]}}')
            request = Request.parse(row["messages"], row["candidates"])
            if not request.candidates:
                raise PairError("there are no candidates to choose from")
        except PairError as error:
            raise PairError(f"{where}: {error}.") from None
        block.append((row, request))
        characters += sum(len(message.text) + 50 for message in (*request.messages, *request.candidates))
        if len(block) == _BLOCK_ROWS or characters > _BLOCK_CHARACTERS:
            yield block
            block, characters = [], 0
    if block:
        yield block
