"""The same dialogues in each form and container, written without the package's help."""

import csv
import gzip
import io
import json
import random
from datetime import datetime, timedelta

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from pair_agent.dialogue import Dialogue, Message, ToolCall, render

WORDS = [
    *(
        "hello",
        "order",
        "007",
        "NA",
        "null",
        "None",
        "true",
        "1,5",
        "2024-01-02",
        "a;b",
        'say "hi"',
        "it's",
        "tab\there",
    ),
    *(
        "line\nbreak",
        "blank\n\nline",
        "café",
        "你好",
        "😀",
        "[Agent]:",
        "\n[Agent]: ok",
        "\\[User]:",
        "{}",
        "[1, 2]",
        "x\\",
    ),
]


def chat(*texts, **fields):
    """A log record in which the user and the assistant take turns."""
    roles = ("user", "assistant")
    return {**fields, "messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]}


def said(dialogue):
    return [(message.role, message.text) for message in dialogue.messages]


def triples(dialogues):
    return {
        (dialogue.id, turn): (render(dialogue.messages[:turn]), dialogue.messages[turn].text, dialogue.outcome)
        for dialogue in dialogues
        for turn in dialogue.actions
    }


def make_dialogues(seed, count=12, tools=False):
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 4))).strip()

    dialogues = []
    for number in range(count):
        roles = ["user", "agent", *rng.choices(["user", "agent"], k=rng.randint(0, 5))]
        rng.shuffle(roles)
        messages = [Message("system", text())] if rng.random() < 0.3 else []
        for role in roles:
            if tools and role == "agent" and rng.random() < 0.4:
                arguments = {rng.choice("abc"): text(), "n": rng.randint(0, 9)}
                call = ToolCall(rng.choice(["find", "book"]), json.dumps(arguments, sort_keys=True, ensure_ascii=False))
                messages += [Message("agent", "", (call,)), Message("tool", text())]
            messages.append(Message(role, text()))
        dialogues.append(Dialogue(f"{number:03d}", tuple(messages), rng.choice([0.0, 1.0, 0.5, None])))
    return dialogues


def _openai_message(message, legacy=False):
    role = {"agent": "assistant", "tool": "function" if legacy else "tool"}.get(message.role, message.role)
    if not message.tool_calls:
        return {"role": role, "content": message.content}
    call = message.tool_calls[0]
    call = {"name": call.name, "arguments": json.dumps(dict(reversed(json.loads(call.arguments).items())), indent=1)}
    calls = {"function_call": call} if legacy else {"tool_calls": [{"id": "c", "type": "function", "function": call}]}
    return {"role": role, "content": None, **calls}


def openai(dialogues, legacy=False):
    return [
        {"id": d.id, "reward": d.outcome, "messages": [_openai_message(m, legacy) for m in d.messages]}
        for d in dialogues
    ]


def legacy_openai(dialogues):
    return openai(dialogues, legacy=True)


def anthropic(dialogues):
    def block(message):
        if message.tool_calls:
            return {
                "type": "tool_use",
                "name": message.tool_calls[0].name,
                "input": json.loads(message.tool_calls[0][1]),
            }
        text = {"type": "text", "text": message.content}
        return {"type": "tool_result", "content": [text]} if message.role == "tool" else text

    return [
        {
            "conversation_id": d.id,
            "success": d.outcome,
            "system": d.messages[0].content if d.messages[0].role == "system" else None,
            "messages": [
                {"role": "assistant" if m.role == "agent" else "user", "content": [block(m)]}
                for m in d.messages
                if m.role != "system"
            ],
        }
        for d in dialogues
    ]


def sharegpt(dialogues):
    def turn(message):
        for call in message.tool_calls:
            value = json.dumps({"name": call.name, "arguments": json.loads(call.arguments)})
            return {"from": "function_call", "value": value}
        names = {"user": "human", "agent": "gpt", "tool": "observation", "system": "system"}
        return {"from": names[message.role], "value": message.content}

    return [{"id": d.id, "conversations": [turn(m) for m in d.messages], "rating": d.outcome} for d in dialogues]


def transcripts(dialogues):
    return [
        {"id": d.id, "transcript": "\n".join(f"{m.role.title()}: {m.text}" for m in d.messages), "outcome": d.outcome}
        for d in dialogues
    ]


def rendered(dialogues):
    return [{"id": d.id, "text": render(d.messages), "reward": d.outcome} for d in dialogues]


def rows_by_turn(dialogues):
    rows = [
        {"conversation_id": d.id, "turn": turn, "role": m.role, "text": m.content, "reward": d.outcome}
        | {"tool_calls": json.dumps(_openai_message(m)["tool_calls"]) if m.tool_calls else None}
        for d in dialogues
        for turn, m in enumerate(d.messages, 7)
    ]
    random.Random(0).shuffle(rows)
    return rows


def rows_by_time(dialogues):
    names = {"user": "Customer", "agent": "BOT"}
    rows = [
        {
            "Ticket ID": d.id,
            "Speaker": names.get(m.role, m.role),
            "Timestamp": f"{datetime(2024, 12, 31, 23, 57) + timedelta(minutes=turn):%d/%m/%Y %I:%M %p}",
            "Message": m.content,
            "Resolved": {1.0: "yes", 0.0: "No", 0.5: "0,5"}.get(d.outcome) if turn == 0 else None,
        }
        for d in dialogues
        for turn, m in enumerate(d.messages)
    ]
    random.Random(1).shuffle(rows)
    return rows


FORMS_WITH_TOOLS = [openai, legacy_openai, anthropic, sharegpt, rendered, rows_by_turn]
FORMS = [*FORMS_WITH_TOOLS, transcripts, rows_by_time]


def _cells(records):
    cell = lambda value: json.dumps(value) if isinstance(value, list) else value  # noqa: E731
    return [list(records[0]), *([cell(value) for value in record.values()] for record in records)]


def to_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def to_csv(records, encoding="utf-8", title="", **dialect):
    text = io.StringIO(title, newline="")
    text.seek(len(title))
    csv.writer(text, **dialect).writerows(_cells(records))
    return text.getvalue().encode(encoding)


def to_xlsx(records):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in [["Chat export"], [], *_cells(records)]:
        book.active.append(row)
    book.save(file)
    return file.getvalue()


def to_parquet(records):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), file, row_group_size=5)
    return file.getvalue()


CONTAINERS = {
    "logs.jsonl": to_jsonl,
    "logs.jsonl.gz": lambda records: gzip.compress(to_jsonl(records)),
    "lines.json": to_jsonl,
    "logs.json": lambda records: json.dumps(records).encode(),
    "indented.json": lambda records: json.dumps(records, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "wrapped.json": lambda records: json.dumps({"exported": "today", "data": records}, indent=1).encode(),
    "logs.csv": to_csv,
    "logs.csv.gz": lambda records: gzip.compress(to_csv(records, quoting=csv.QUOTE_ALL)),
    "excel.csv": lambda records: to_csv(records, "utf-8-sig", "Chats, March;;\r\n;;\r\n", delimiter=";"),
    "logs.tsv": lambda records: to_csv(records, delimiter="\t", lineterminator="\n"),
    "unicode.txt": lambda records: to_csv(records, "utf-16", delimiter="\t"),
    "logs.xlsx": to_xlsx,
    "logs.parquet": to_parquet,
}
