from datetime import datetime, timedelta

import pytest

from pair_agent.errors import PairError
from tests.logs.writers import to_csv, to_xlsx

HEADER = "conversation_id,role,text"


def texts(logs):
    return ["".join(message.content for message in dialogue.messages) for dialogue in logs]


def timed(*times):
    """Rows a, b, c... at these times, stored out of order."""
    rows = [{"chat_id": 1, "role": "bot", "text": "abcdef"[i], "time": time} for i, time in enumerate(times)]
    return rows[1:] + rows[:1]


@pytest.mark.parametrize(
    "spell",
    [
        *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p"),
        *("%d %b %Y %H:%M", "%B %d, %Y at %I:%M:%S %p", "%a, %d %b %Y %H:%M:%S GMT", "%d-%b-%y %H:%M", "%H:%M"),
        *("%Y-%m-%d %H:%M:%S UTC", "%Y年%m月%d日 %H:%M", "%d/%m/%Y, %H.%M"),
        lambda moment: moment.timestamp(),
        lambda moment: int(moment.timestamp() * 1000),
    ],
)
def test_times_order_rows_however_they_are_spelled(spell, save, load):
    moments = [datetime(2024, 1, 31, 23, 58) + timedelta(minutes=minutes) for minutes in (0, 1, 3, 65)]
    cells = [spell(moment) if callable(spell) else moment.strftime(spell) for moment in moments]
    assert texts(load(save("a.csv", to_csv(timed(*cells))))) == ["abcd"]


def test_time_zones_are_compared_as_instants(load):
    assert texts(load(timed("2024-03-01T12:00+05:30", "2024-03-01T07:00Z", "3 Mar 2024 1:00 AM EST"))) == ["abc"]


def test_a_workbooks_dates_and_times_order_rows(save, load):
    moments = [datetime(2024, 1, 1, 23), datetime(2024, 1, 2, 1), datetime(2024, 1, 2, 9)]
    assert texts(load(save("a.xlsx", to_xlsx(timed(*moments))))) == ["abc"]
    split = [row | {"date": row["time"].date(), "time": row["time"].time()} for row in timed(*moments)]
    assert texts(load(save("b.xlsx", to_xlsx(split)))) == ["abc"]


def test_day_and_month_matter_only_when_they_change_the_order(load):
    assert texts(load(timed("01/02/2024 10:00", "01/02/2024 10:05", "02/02/2024 09:00"))) == ["abc"]
    unclear = timed("02/01/2024 10:00", "01/02/2024 10:00")
    with pytest.raises(PairError, match="--date-order"):
        load(unclear, skip_bad=True)
    assert texts(load(unclear, date_order="day-first")) == ["ab"]
    assert texts(load(unclear, date_order="month-first")) == ["ba"]
    settled = [*unclear, {"chat_id": 2, "role": "bot", "text": "z", "time": "01/25/2024 10:00"}]
    assert texts(load(settled)) == ["ba", "z"]


def test_turns_are_compared_as_numbers_and_times_break_their_ties(save, load):
    table = f"{HEADER},turn,time\n1,bot,c,10,9:00\n1,bot,b,9,9:05\n1,user,a,9,9:01\n"
    assert texts(load(save("a.csv", table))) == ["abc"]
    assert texts(load("a.csv", keep_row_order=True)) == ["cba"]


def test_a_column_that_might_order_the_rows_is_pointed_out(save, load):
    logs = load(save("a.csv", f"{HEADER},utt_index\n1,bot,b,t10\n1,user,a,t9\n"))
    assert texts(logs) == ["ba"]
    assert "'utt_index'" in logs.notes[0]
    assert texts(load("a.csv", turn_field="utt_index")) == ["ab"]


def test_an_export_with_the_newest_row_first_is_turned_round_with_its_ties(save, load):
    assert texts(load(save("a.csv", f"{HEADER},time\n1,user,c,9:01\n1,bot,b,9:00\n1,user,a,9:00\n"))) == ["abc"]


def test_a_time_that_cannot_be_read_is_an_error_only_if_the_order_needs_it(save, load):
    with pytest.raises(PairError, match=r"line 3.*'soon'.*--keep-row-order"):
        load(save("a.csv", f"{HEADER},time\n1,user,a,9:00\n1,bot,b,soon\n"))
    assert texts(load(save("b.csv", f"{HEADER},time,turn\n1,user,a,9:00,1\n1,bot,b,soon,2\n"))) == ["ab"]


def test_a_row_without_a_time_keeps_its_place_unless_the_others_move(load):
    assert texts(load(sorted(timed("9:00", None, "9:05"), key=lambda row: row["text"]))) == ["abc"]
    with pytest.raises(PairError, match="has no time"):
        load(timed("9:00", None, "9:05"))


def test_a_bad_row_takes_its_whole_dialogue_with_it(save, load):
    save("a.csv", f"{HEADER}\n1,user,a\n2,user,x\n1,bot,b\n2,bot,y, z\n2,bot,w\n")
    with pytest.raises(PairError, match=r"a\.csv, line 5: the row has more cells"):
        load("a.csv")
    assert texts(load("a.csv", skip_bad=True)) == ["ab"]


def test_a_row_may_hold_only_the_outcome(save, load):
    (dialogue,) = load(save("a.csv", f"{HEADER},resolved\n1,user,a,\n1,bot,b,\n1,,,yes\n"))
    assert (len(dialogue.messages), dialogue.outcome) == (2, 1)


def test_an_event_log_may_report_the_outcome_and_lose_a_field(load):
    rows = [{"chat_id": n, "role": "bot", "text": text} for n in (1, 2) for text in "ab"]
    logs = load([*rows, {"chat_id": 1, "resolved": False}, {"chat_id": 2, "role": "user"}], skip_bad=True)
    assert [(dialogue.id, dialogue.outcome) for dialogue in logs] == [("1", 0)]


def test_rewards_that_differ_by_row_are_conflicting_unless_they_are_per_turn(save, load):
    save("a.csv", f"{HEADER},reward\n1,user,a,\n1,bot,b,0\n1,bot,c,1\n")
    with pytest.raises(PairError, match=r"conflicting outcomes.*line 3.*line 4.*--turn-reward-field"):
        load("a.csv")
    (dialogue,) = load("a.csv", turn_reward_field="reward")
    assert ([message.reward for message in dialogue.messages], dialogue.outcome) == ([None, 0, 1], None)


def test_a_dialogue_may_go_on_in_the_next_overlapping_export(save, load):
    save("monday.csv", f"{HEADER},turn\n1,user,a,1\n1,bot,b,2\n")
    save("tuesday.csv", f"{HEADER},turn\n1,bot,b,2\n1,bot,c,3\n")
    assert texts(load(["tuesday.csv", "monday.csv"])) == ["abc"]


@pytest.mark.parametrize("order", ["turn", "note"])
def test_files_that_each_count_from_one_hold_different_dialogues(order, save, load):
    save("a.csv", f"{HEADER},{order}\n1,user,a,1\n1,bot,b,2\n")
    save("b.csv", f"{HEADER},{order}\n1,user,c,1\n1,bot,d,2\n")
    assert texts(load("*.csv")) == ["ab", "cd"]


@pytest.mark.parametrize(
    ("table", "flag"),
    [
        ("ref,role,text\n1,user,a\n1,bot,b\n", "--id-field"),
        ("id,ref,role,text\n1,x,user,a\n2,x,bot,b\n", "--id-field"),
        ("session_id,ticket_id,role,text\n1,1,bot,a\n", "--id-field"),
        ("id,role,text,body\n1,bot,a,b\n", "--text-field"),
        ("id,role,text\n1,user,\n1,bot,\n", "--text-field"),
        ("id,role,text,time,created_at\n1,bot,a,3,2024-01-01\n", "--time-field"),
        ("id,who,text\n1,bot,a\n", "--role-field"),
        ("id,role,words\n1,bot,a\n", "--text-field"),
        ("id,role,text\n1,user,a\n1,system,b\n", "--agent-role"),
        ("id,role,text,turn\n1,user,a,1\n1,bot,b,2\n1,user,c,1\n1,bot,d,2\n", "--id-field"),
    ],
)
def test_a_table_that_could_mean_two_things_names_the_flag(table, flag, save, load):
    with pytest.raises(PairError, match=flag):
        load(save("a.csv", table))


def test_a_file_of_bare_messages_is_one_dialogue(save, load):
    save("chats/a.json", '[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]')
    save("chats/b.csv", "role,text\nuser,c\nbot,d\n")
    assert texts(load("chats")) == ["ab", "cd"]


def test_a_row_keeps_its_tool_calls_after_rows_that_lack_the_field(load):
    row = {"chat_id": 1, "role": "assistant", "content": "a"}
    logs = load([row, row | {"tool_calls": [{"function": {"name": "find", "arguments": "{}"}}]}, row])
    assert [message.text for message in logs[0].messages] == ["a", "a\nfind({})", "a"]


@pytest.mark.parametrize(
    ("early", "late"),
    [("20:30", "10:30"), ("20:30:00.123456+01:00", "10:30:00.123456+01:00"), ("1/13/2024 20:30", "1/14/2024 10:30")],
)
def test_a_date_column_completes_a_time_that_lacks_its_date(early, late, save, load):
    table = f"{HEADER},date,time\n1,bot,b,1/14/2024,{late}\n1,user,a,1/13/2024,{early}\n"
    assert texts(load(save("a.csv", table))) == ["ab"]
