import math

import pytest

from pair_agent import build_triples
from pair_agent.errors import PairError
from pair_agent.reward.config import BuildConfig
from tests.logs.writers import chat, to_xlsx


def labelled(*values, field="reward"):
    return [chat("a", str(number), id=number, **{field: value}) for number, value in enumerate(values)]


@pytest.mark.parametrize(
    ("values", "outcome"),
    [
        ([True, "TRUE", "Yes", " y ", "1", 1, "1.0", "resolved", "100%", "１", "1e0"], 1),
        ([False, "false", "No.", "0", 0.0, "Not resolved", "failed"], 0),
        ([4.5, "4.5", "4,5", "4.5/5", "4,5 out of 5", "4.5 stars"], 4.5),
        (["-0,125", "\u22120.125"], -0.125),
        (["1,234.5", "1.234,5"], 1234.5),
        ([None, "", " ", "NA", "n/a", "null", "NaN", math.nan, "unknown", "#N/A"], None),
    ],
)
def test_outcomes_are_read_as_people_write_them(values, outcome, load):
    logs = load(labelled(*values))
    assert [dialogue.outcome for dialogue in logs] == [outcome] * len(values)
    assert all(math.isnan(value) if outcome is None else value == outcome for value in logs.outcomes)


@pytest.mark.parametrize("value", ["escalated", math.inf, "1e999", 10**400, [1], {"score": 1}, "#DIV/0!"])
def test_what_is_no_outcome_is_never_guessed(value, load):
    with pytest.raises(PairError, match="record 1"):
        load(labelled(value))


def test_labels_are_mapped(load):
    logs = load(labelled("Handed Off", "open", 5, "4.0", "-4", "yes"), outcome_map="handed_off=0,open=,5=1,4=0.5")
    assert [dialogue.outcome for dialogue in logs] == [0, None, 1, 0.5, -4, 1]
    with pytest.raises(PairError, match="LABEL=NUMBER"):
        load(labelled(1), outcome_map="solved")


def test_a_comma_that_may_mark_thousands_needs_the_flag_or_semicolons(save, load):
    with pytest.raises(PairError, match="--decimal-mark"):
        load(labelled("1,234"))
    assert load(labelled("1,234"), decimal_mark="point")[0].outcome == 1234
    assert load(save("a.csv", "transcript;reward\nUser: a Agent: b;1,234\n"))[0].outcome == 1.234


def test_two_outcome_fields_need_the_flag_unless_one_is_empty(load):
    both = [chat("a", "b", resolved=True, rating=2)]
    with pytest.raises(PairError, match=r"'resolved' and 'rating'.*--outcome-field"):
        load(both, skip_bad=True)
    assert load(both, outcome_field="rating")[0].outcome == 2
    assert load([chat("a", "b", resolved=None, rating=2)])[0].outcome == 2


def test_copies_of_a_dialogue_that_disagree_are_both_bad(load):
    records = [chat("a", "b", id=1, reward=0), chat("a", "b", id=1, reward=1), chat("c", "d", id=2)]
    with pytest.raises(PairError, match="conflicting outcomes"):
        load(records)
    assert load(records, skip_bad=True).ids == ["2"]


def test_outcomes_join_from_a_second_file(save, load):
    save("export/logs.jsonl", labelled(None, None, None))
    save("export/survey.xlsx", to_xlsx([{"Ticket ID": 0, "CSAT": 5}, {"Ticket ID": 2.0, "CSAT": 1}, {"i": 9, "c": 3}]))
    logs = load("export", outcome_file="export/survey.xlsx")
    assert [dialogue.outcome for dialogue in logs] == [5, None, 1]
    assert "match no dialogue: 1 ('9')" in logs.notes[0]


def test_a_dialogue_in_its_own_file_joins_by_the_files_name(save, load):
    save("chats/c7.txt", "User: a\nAgent: b")
    options = {"outcome_file": save("o.csv", "file,happy\nc7,no\n"), "outcome_id_field": "file"}
    assert load("chats", outcome_field="happy", **options)[0].outcome == 0


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("id,reward\n1,1\n1,0\n", "line 3: conflicting outcomes"),
        ("id,reward\n0,0\n", "conflicting outcomes: 1 here and 0"),
        ("id,reward\nx,1\n", "No id in the outcome file matches"),
        ("ref,reward\n1,1\n", "--outcome-id-field"),
        ("id,mood\n1,1\n", "--outcome-field"),
    ],
)
def test_an_outcome_file_that_does_not_fit_says_why(table, cause, save, load):
    with pytest.raises(PairError, match=cause):
        load(labelled(1, None), outcome_file=save("o.csv", table))


def test_a_skipped_conflict_leaves_the_outcome_unknown(save, load):
    logs = load(labelled(None, None), outcome_file=save("o.csv", "id,reward\n0,1\n0,0\n1,1\n"), skip_bad=True)
    assert [dialogue.outcome for dialogue in logs] == [None, 1]
    assert not any("match no dialogue" in note for note in logs.notes)


@pytest.mark.parametrize(
    ("field", "value"), [("rating", "1/5"), ("csat", 1), ("csat", "2"), ("reward", "1 star"), ("outcome", "20%")]
)
def test_logs_with_nothing_but_one_low_rating_are_refused(field, value):
    records = labelled(value, value, field=field)
    with pytest.raises(PairError, match=f"same low outcome .'{field}' is .*--expert"):
        build_triples(records)
    assert len(build_triples(records, BuildConfig(expert=True))) == 2


@pytest.mark.parametrize(
    ("field", "value"), [("reward", 1), ("resolved", "1"), ("csat", 5), ("rating", "9/10"), ("rating", True)]
)
def test_logs_of_nothing_but_successes_are_demonstrations(field, value):
    assert [row["advantage"] for row in build_triples(labelled(value, value, field=field))] == [None, None]


def test_a_misspelt_field_in_a_condition_on_the_outcome_file_is_refused(load, save):
    outcomes = save("outcomes.csv", "id,kind,reward\na,test,1\n")
    with pytest.raises(PairError, match="--outcome-where 'knd!=test': no row"):
        load([chat("a", "b", id="a")], outcome_file=outcomes, outcome_where="knd!=test")


def test_a_skipped_record_says_nothing_of_whether_the_others_succeeded(load):
    records = [chat("a", "b", csat=1), {"csat": 5, "messages": [{"role": "?", "content": "c"}]}]
    assert load(records, skip_bad=True).low_outcome == "'csat' is 1"


def test_a_turn_reward_in_a_skipped_record_is_not_taken_for_an_outcome(load):
    records = [chat(*texts, reward=0) for texts in ("ab", "cdef")]
    logs = load(records, skip_bad=True, turn_reward_field="reward", outcome_map="yes=1")
    assert len(logs) == 1 and logs.low_outcome is None and not any("--outcome-map" in note for note in logs.notes)
