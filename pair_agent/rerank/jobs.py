"""`pair rerank`: score a file of rows, in order and in constant memory."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from pair_agent.errors import PairError
from pair_agent.files import lines_to
from pair_agent.logs.containers import read_records
from pair_agent.processes import Team
from pair_agent.progress import progress
from pair_agent.rerank.reranker import Request, Reranker

Block = list[tuple[str, dict[str, Any]]]
"""Rows, and where each is."""

_BLOCK_ROWS, _BLOCK_CHARACTERS = 256, 4_000_000


def rerank_file(
    reranker: Reranker, source: str | Path, output: str | Path, details: bool = False, team: Team | None = None
) -> int:
    """Write each row back as JSON Lines, with `scores` and `best`. Either path may be "-". Returns the rows' count.

    The processes of a `team` take turns at blocks of rows, and the first writes them all.
    """
    team = team or Team.alone("cpu")
    team.check_all_can_read([source])
    count, blocks = 0, _blocks(read_records(source))
    with lines_to(output) if team.leads else nullcontext(io.BytesIO()) as file, progress("Reranking", None) as advance:
        while turn := list(islice(blocks, team.size)):
            lines = team.each(lambda: b"".join(_reranked(reranker, block, details) for block in team.share(turn)))
            file.writelines(lines if team.leads else ())
            count += (rows := sum(map(len, turn)))
            advance(rows)
        if not count:
            raise PairError(f"{source} has no rows.")
    return count


def _blocks(records: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[Block]:
    block, characters = [], 0
    for where, row in records:
        block.append((where, row))
        characters += len(repr((row.get("messages"), row.get("candidates"))))
        if len(block) == _BLOCK_ROWS or characters > _BLOCK_CHARACTERS:
            yield block
            block, characters = [], 0
    if block:
        yield block


def _reranked(reranker: Reranker, block: Block, details: bool) -> bytes:
    lines = []
    for (_, row), results in zip(block, reranker.details_many([_request(*entry) for entry in block]), strict=True):
        scores = [result.score for result in results]
        row |= {"scores": scores, "best": scores.index(max(scores))}
        if details:
            row["details"] = results
        # The standard library writes back what others would not, such as huge integers and half emoji.
        lines.append(json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n")
    return b"".join(lines)


def _request(where: str, row: dict[str, Any]) -> Request:
    try:
        if missing := [name for name in ("messages", "candidates") if row.get(name) is None]:
            raise PairError(f'no "{missing[0]}". A row is {{"messages": [...], "candidates": [...]}}')
        request = Request.parse(row["messages"], row["candidates"])
        if not request.candidates:
            raise PairError("there are no candidates to choose from")
    except PairError as error:
        raise PairError(f"{where}: {error}.") from None
    return request
