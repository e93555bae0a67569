"""Time and peak memory of reading and splitting generated chat logs.

    python -m benchmarks.read_logs --dialogues 50000 500000 --forms jsonl rows.csv

`calls.jsonl` has a record for each model call: 5.8 for each dialogue, at the default length.

Each figure is from a fresh process, and includes starting Python and importing the package.
"""

import argparse
import csv
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

FORMS = ("jsonl", "jsonl.gz", "json", "parquet", "transcripts.csv", "rows.csv", "calls.jsonl", "rows.xlsx")
SYSTEM = "You run the desk of a bicycle repair shop. Be brief, and never guess a price. " * 6
READ = "import sys; from pair_agent.logs.load import load_logs; assert len(load_logs(sys.argv[1])) == int(sys.argv[2])"


def dialogues(count: int, messages: int) -> Iterator[dict[str, Any]]:
    """Dialogues of `messages` messages on average, each of about 70 characters."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=rng.randint(4, 20))) for _ in range(100_000)]
    for number in range(count):
        chosen = rng.choices(texts, k=rng.randint(messages // 2, messages * 3 // 2))
        turns = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(chosen)]
        yield {"id": f"c{number}", "reward": rng.randint(0, 1), "messages": turns}


def table(records: Iterator[dict[str, Any]], form: str) -> Iterator[list[Any]]:
    if form == "transcripts.csv":
        yield ["id", "transcript", "reward"]
        for record in records:
            text = "\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in record["messages"])
            yield [record["id"], text, record["reward"]]
        return
    yield ["conversation_id", "timestamp", "role", "text", "resolved"]
    clock = datetime(2024, 1, 1)
    while batch := list(islice(records, 100)):  # a hundred dialogues are going on at once
        turns = [(index, record, turn) for record in batch for index, turn in enumerate(record["messages"])]
        for _, record, turn in sorted(turns, key=lambda entry: entry[0]):
            clock += timedelta(seconds=3)
            yield [record["id"], clock.isoformat(), turn["role"], turn["content"], record["reward"]]


def calls(records: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield a gateway's record for each reply. Only request ids name them, so the histories must join them."""
    while batch := list(islice(records, 100)):  # a hundred dialogues are going on at once
        turns = [(turn, record) for record in batch for turn in range(1, len(record["messages"]), 2)]
        for turn, record in sorted(turns, key=lambda entry: entry[0]):
            request = {"model": "m", "messages": [{"role": "system", "content": SYSTEM}, *record["messages"][:turn]]}
            response = {"choices": [{"index": 0, "message": record["messages"][turn], "finish_reason": "stop"}]}
            yield {"id": f"{record['id']}-{turn}", "request": request, "response": response, "reward": record["reward"]}


def write(path: Path, form: str, count: int, messages: int) -> None:
    records = dialogues(count, messages)
    if form == "calls.jsonl":
        records = calls(records)
    if form == "parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        part = pa.Table.from_pylist(list(islice(records, 10_000)))
        with pq.ParquetWriter(path, part.schema) as writer:
            while len(part):
                writer.write_table(part)
                part = pa.Table.from_pylist(list(islice(records, 10_000)))
    elif form == "rows.xlsx":
        import openpyxl

        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in table(records, form):
            sheet.append(row)
        book.save(path)
    else:
        with gzip.open(path, "wt", 1) if form.endswith(".gz") else path.open("w", newline="") as file:
            if form.endswith(".csv"):
                csv.writer(file).writerows(table(records, form))
            elif form == "json":
                file.writelines(("," if index else "[") + json.dumps(record) for index, record in enumerate(records))
                file.write("]")
            else:
                file.writelines(json.dumps(record) + "\n" for record in records)


def measure(path: Path, count: int) -> str:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", READ, str(path), str(count)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Reading {path.name} failed.")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return f"{time.perf_counter() - started:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {peak:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dialogues", type=int, nargs="+", default=[50_000])
    parser.add_argument("--messages", type=int, default=12, help="the mean number of messages in a dialogue")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS[:-1])
    arguments = parser.parse_args()
    print("| Form | Dialogues | File, MB | Wall, s | CPU, s | Peak memory, MB |\n|---|---|---|---|---|---|")
    for form in arguments.forms:
        for count in arguments.dialogues:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / f"logs.{form}"
                # Written by another process, whose memory would otherwise count towards the reader's peak.
                with ProcessPoolExecutor(1) as writer:
                    writer.submit(write, path, form, count, arguments.messages).result()
                print(f"| {form} | {count:,} | {path.stat().st_size / 1e6:.0f} | {measure(path, count)} |", flush=True)


if __name__ == "__main__":
    main()
