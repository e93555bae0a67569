"""Convert Taskmaster-4's rated replies to triples, whose advantage is 1 for a good reply and 0 for a bad one.

Contexts repeat, and longer ones hold shorter ones, so all that open with the same user message are one group.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from data.convert import Record, find_files, read_json, run


def records(folder: str | Path) -> Iterator[Record]:
    for path in find_files(folder, "reward_*.json", "reward_*.json.gz"):
        for row in read_json(path):
            context = json.loads(row["context"])
            opening = next((turn["text"] for turn in context if turn["role"] == "user"), "")
            yield {
                "dialogue_id": row["conversation_id"],
                "group": f"opening-{xxh3_64_hexdigest(opening.casefold().strip().encode())}",
                "prefix": [_message(turn) for turn in context],
                "action": _message(json.loads(row["generation"])),
                "advantage": row["reward"],
            }


def _message(turn: Record) -> Record:
    if turn["role"] == "api":
        return {"role": "tool", "content": json.dumps(turn["response"], ensure_ascii=False)}
    if "api" in turn:
        calls = [{"name": name or "unnamed", "arguments": arguments} for name, arguments in turn["api"].items()]
        return {"role": "assistant", "content": None, "tool_calls": [{"function": call} for call in calls]}
    return {"role": "user" if turn["role"] == "user" else "assistant", "content": turn["text"]}


if __name__ == "__main__":
    run(records, __doc__)
