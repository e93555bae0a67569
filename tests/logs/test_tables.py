"""Tables that were once misread, filters, and advice that must be right when followed."""

from pathlib import Path

import pytest

from pair_agent.errors import PairError
from pair_agent.logs.summary import describe, summarise
from tests.logs.writers import chat, said

CASES = Path(__file__).parent / "cases" / "tables"


def texts(logs):
    return [[message.text for message in dialogue.messages] for dialogue in logs]


def outcomes(logs):
    return [dialogue.outcome for dialogue in logs]


@pytest.mark.parametrize(
    ("name", "expected", "worth"),
    [
        (
            "messages_plus_response.jsonl",
            [["hi", "hello", "Refund?", reply] for reply in ("No way.", "Yes, done.")],
            [0, 1],
        ),
        ("alpaca.jsonl", [["Translate to French\n\nGood morning", "Bonjour"], ["Name a colour", "Blue"]], [1, 0]),
        (
            "exchange_system_id.csv",
            [["Never give refunds", "Refund?", "No.", "Why?", "Policy."], ["Always give refunds", "Refund?", "Yes."]],
            [1, 0],
        ),
        ("time_only_noon.csv", [["1", "2", "3", "4"]], [1]),
        ("repeated_rows.csv", [["Hi", "How can I help?"]], [None]),
        ("csat_mixed_scale.csv", [["q1", "r1"], ["q2", "r2"], ["q3", "r3"]], [1, 0.6, 1]),
        ("merged.xlsx", [["hi", "hello"], ["yo", "hey"]], [1, 0]),
    ],
)
def test_each_sample_table_has_its_right_reading(name, expected, worth, load):
    logs = load(CASES / name)
    assert (texts(logs), outcomes(logs)) == (expected, worth)


@pytest.mark.parametrize(
    ("name", "cause", "flags", "first"),
    [
        ("chat_logs.json", "--messages-field", {"messages_field": "chat_logs", "role_field": "id"}, ["Hi", "Hello"]),
        ("order_column.csv", "'order'.*--keep-row-order", {"keep_row_order": True}, ["1", "2", "3", "4"]),
        ("order_column.csv", "--turn-field 'order'", {"turn_field": "order"}, ["3", "4", "1", "2"]),
        ("time_vs_row.csv", "'timestamp'.*--keep-row-order", {"keep_row_order": True}, ["Where is it?", "On its way."]),
    ],
)
def test_a_table_in_doubt_names_the_flag_that_reads_it(name, cause, flags, first, load):
    with pytest.raises(PairError, match=cause):
        load(CASES / name, skip_bad=True)
    assert texts(load(CASES / name, **flags))[0] == first


@pytest.mark.parametrize("name", ["cp1253.csv", "utf8_one_bad_byte.csv"])
def test_text_that_is_not_utf8_is_refused_at_its_line(name, load):
    with pytest.raises(PairError, match=r"line \d+: the byte.*encoding.*--file-encoding"):
        load(CASES / name)


def test_a_skewed_clock_does_not_scramble_a_table_that_is_in_order(load):
    rows = [
        {"chat_id": n, "role": ("user", "bot")[turn % 2], "text": str(turn), "time": 10 * turn}
        for n in range(5)
        for turn in range(4)
    ]
    rows[2]["time"] = 5
    with pytest.raises(PairError, match=r"speak twice.*--keep-row-order"):
        load(rows)
    assert "reordered: 5" in load(rows[::-1]).notes[0]


def test_repeated_rows_are_counted_but_a_user_may_say_the_same_twice(load):
    assert "2 rows repeat another row" in describe(summarise(CASES / "repeated_rows.csv"))
    rows = [{"chat_id": 1, "role": role, "text": role, "time": "9:00"} for role in ("user", "user", "bot")]
    assert len(load(rows)[0].messages) == 3


def test_several_rows_for_an_id_cannot_be_skipped_and_the_advice_chooses_one(load):
    flags = {"outcome_file": CASES / "two_rows.csv", "outcome_field": "paid"}
    with pytest.raises(PairError, match="--where 'side=agent' or --where 'side=user'") as refusal:
        load(CASES / "chats.csv", skip_bad=True, **flags)
    assert "--skip-bad" not in str(refusal.value)
    assert outcomes(load(CASES / "chats.csv", where="side=user", **flags)) == [2, 0, 5]


@pytest.mark.parametrize(
    ("entries", "worth"),
    [("0=0,>0=1", [1, 0, 1]), (">=700=yes,<700=no", [0, 0, 1]), ("0-2=0,>2=unknown", [0, 0, None])],
)
def test_thresholds_map_outcomes(entries, worth, load):
    flags = {"outcome_file": CASES / "paid.csv", "outcome_field": "paid"}
    assert outcomes(load(CASES / "chats.csv", outcome_map=entries, **flags)) == worth


@pytest.mark.parametrize(
    ("entries", "cause"), [(">=4=1", "none of the thresholds"), (">=4", "write LABEL"), ("=>4=1", "write")]
)
def test_a_map_that_cannot_be_applied_is_refused(entries, cause, load):
    with pytest.raises(PairError, match=cause):
        load([chat("a", "b", csat="3/5")], outcome_map=entries, skip_bad=True)


def test_a_bare_number_among_several_scales_is_refused(load):
    with pytest.raises(PairError, match="several scales"):
        load([chat("a", str(value), csat=value) for value in ("4/5", "6/10", 5)])


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("env=PROD", "ac"),
        ("env!=prod", "bd"),
        ("env=test|prod", "abc"),
        (["env=prod", "meta.n>=1"], "c"),
        ("tags=x", "a"),
    ],
)
def test_where_keeps_the_records_that_meet_it(where, kept, load):
    records = [
        chat("q", "abc"[n], env=env, meta={"n": n}, tags=["xyz"[n]]) for n, env in enumerate(["prod", "test", "prod"])
    ]
    logs = load([*records, chat("q", "d")], where=where)
    assert "".join(said(dialogue)[1][1] for dialogue in logs) == kept


@pytest.mark.parametrize(
    ("where", "cause"),
    [("evn=prod", "no record has that field"), ("env", "write FIELD=VALUE"), ("env=x", "--where left out: 1")],
)
def test_a_filter_that_cannot_be_meant_says_why(where, cause, load):
    with pytest.raises(PairError, match=cause):
        load([chat("a", "b", env="prod")], where=where)


def test_equal_errors_are_shown_once_with_a_count_and_three_examples():
    records = [chat("a", "b", reward=f"label {number}") for number in range(500)]
    summary = summarise([*records, {"messages": 1}, chat("a", "b")])
    report = describe(summary).partition("Left out")[2]
    assert ("500 alike" in report, report.count("is not a finite number"), report.count("expected a list")) == (
        True,
        3,
        1,
    )
    assert len(summary["left_out"]) == 501
    assert "--skip-bad" not in summary["error"]


def test_skipping_says_how_it_changes_the_outcomes(load):
    records = [chat("a", str(n), reward=0) for n in range(6)] + [{"messages": 1, "reward": 1}] * 6
    assert "mean outcome of 1, and the others of 0" in load(records, skip_bad=True).notes[0]
