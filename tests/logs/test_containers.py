import gzip
import io
import json
import math
import tracemalloc

import openpyxl
import pytest

from pair_agent.errors import PairError
from pair_agent.logs import containers
from pair_agent.logs.containers import read_records
from pair_agent.logs.options import LogOptions
from tests.logs.writers import chat, said, to_jsonl, to_parquet, to_xlsx

TABLE = 'id,role,text,reward\n1,user,"Café, 007\nNA",1\n1,bot,null,1\n'
EXPECTED = [("user", "Café, 007\nNA"), ("agent", "null")]


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        TABLE.encode("utf-32"),
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace("é", "e\u0301"),
        TABLE.replace("id,role,text,reward", "ID, Role, Text, Reward").replace(',"', ', "'),
        'sep=;\nid;role;text;reward\n1;user;"Café, 007\nNA";1,0\n1;bot;null;1,0\n',
        'Support chats\nDate,3 May\nUser,"admin\n\n' + TABLE + "\n,,,\n  \n",
        TABLE.replace("1,bot", "\ufeffid,role,text,reward\n1,bot"),
        TABLE.replace(",1\n", ",1,\n"),
        TABLE.removesuffix(",1\n"),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(saved, save, load):
    (dialogue,) = load(save("a.csv", saved))
    assert (said(dialogue), dialogue.outcome) == (EXPECTED, 1)


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "Café"), ("cp1253", "Γειά"), ("cp1256", "مرحبا"), ("cp874", "สวัสดี"), ("utf-16-le", "a")],
)
def test_another_encoding_is_never_guessed_and_the_flag_reads_it(encoding, word, save, load):
    save("a.csv", f"id,role,text\n1,user,{word}\n1,bot,b\n".encode(encoding))
    with pytest.raises(PairError, match="--file-encoding"):
        load("a.csv", skip_bad=True)
    assert said(load("a.csv", file_encoding=encoding)[0])[0] == ("user", word)


def test_utf8_after_a_long_ascii_start_is_not_taken_for_a_code_page(save, load):
    logs = load(save("a.csv", f"id,role,text\n1,user,\x1b{'a ' * 200_000}\n1,bot,é\n"))
    assert logs[0].messages[1].content == "é"


def test_a_stray_quote_stops_the_run_rather_than_swallow_rows(save, load):
    save("a.tsv", 'id\trole\ttext\n1\tuser\t"Hi\n1\tbot\tsay "no" now\n')
    with pytest.raises(PairError, match=r"a\.tsv, line 2.*--literal-quotes"):
        load("a.tsv", skip_bad=True)
    assert said(load("a.tsv", literal_quotes=True)[0]) == [("user", '"Hi'), ("agent", 'say "no" now')]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_values_come_through_exactly(name, save):
    record = {"big": 10**30 + 1, "text": "123", "float": 0.1, "null": None, "list": [{"a": 1}], "nan": math.nan}
    ((where, read),) = read_records(save(name, json.dumps(record if name == "a.jsonl" else [record])))
    assert where.startswith(f"{name}, line 1")
    assert json.dumps(read) == json.dumps(record)


def test_half_an_emoji_is_replaced(save, load):
    assert load(save("a.jsonl", [chat("cut \ud83d", "b", id="\udc00")]))[0].messages[0].content == "cut \ufffd"


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_a_json_array_reads_alike_wherever_its_chunks_end(chunk, save, monkeypatch):
    monkeypatch.setattr(containers, "_CHUNK", chunk)
    records = [{"n": -1.5e-7 * n, "text": "😀\\" * n, "flags": [True, None, -math.inf]} for n in range(20)]
    read = list(read_records(save("a.json", json.dumps(records, indent=1))))
    assert [record for _, record in read] == records
    assert read[2][0] == "a.json, line 20, record 3"


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_records_stream_in_constant_memory(name, save):
    records = [chat("x" * 5000, "y")] * 4000
    save(name, records if name == "a.jsonl" else json.dumps(records))
    next(read_records(name))
    tracemalloc.start()
    count = sum(1 for _ in read_records(name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < 8e6


@pytest.mark.parametrize("bad", [b'{"messages": [', b"oops", b"3", b'{"messages": "\xff"}'])
@pytest.mark.parametrize("line", [1, 2, 3])
def test_a_broken_line_is_named_and_can_be_stepped_over(bad, line, save, load):
    lines = to_jsonl([chat("a", "b"), chat("c", "d")]).splitlines()
    lines.insert(line - 1, bad)
    with pytest.raises(PairError, match=rf"^a\.jsonl, line {line}: "):
        load(save("a.jsonl", b"\n".join(lines)))
    assert len(load("a.jsonl", skip_bad=True)) == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps([chat("a", "b")])[:-1], "cut off"),
        ("a.json", '[\n{"a": 1},\n{"a" 2}]', "line 3, record 2: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(to_jsonl([chat("a", "b")]))[:-9], "damaged or cut off"),
        ("a.parquet", to_parquet([chat("a", "b")])[:-9], "not a readable Parquet"),
        ("a.xlsx", to_xlsx([chat("a", "b")])[:-90], "not a readable xlsx"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
        ("a.csv", "id,role,text,text\n1,bot,a,b\n", "two columns are named 'text'"),
        ("a.csv", "id,role,text\n", "No records"),
        ("a.jsonl", "", "No records"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(name, content, cause, save, load):
    with pytest.raises(PairError, match=cause):
        load(save(name, content), skip_bad=True)


def test_the_sheet_with_the_logs_is_found_and_two_need_the_flag(save):
    def workbook(**sheets):
        book, file = openpyxl.Workbook(), io.BytesIO()
        book.active["A1"] = "Notes on this export"
        for title, text in sheets.items():
            sheet = book.create_sheet(title)
            sheet.append([None, "id", "role", "text"])
            sheet.append([None, 1, "bot", text])
        book.save(file)
        return save("a.xlsx", file.getvalue())

    assert [(where, row["text"]) for where, row in read_records(workbook(May="a"))] == [
        ("a.xlsx, sheet May, row 2", "a")
    ]
    with pytest.raises(PairError, match="--sheet"):
        list(read_records(workbook(May="a", June="b")))
    assert [row["text"] for _, row in read_records("a.xlsx", LogOptions(sheet="june"))] == ["b"]
