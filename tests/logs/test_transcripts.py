import pytest

from pair_agent.errors import PairError
from tests.logs.writers import said


@pytest.mark.parametrize(
    "text",
    [
        "User: hi there Agent: hello",
        "User: hi there\r\nAgent: hello\r\n",
        "\n\nHuman: hi there\n\nAssistant: hello",
        "[User]: hi there [Agent]: hello",
        "[user]: hi there\n[bot]: hello",
        "CUSTOMER:hi there\nBOT : hello",
        "[10:01] Customer: hi there\n[10:02] Virtual Agent: hello",
        "Customer (10:01:02): hi there\nAgent (10:01:09): hello",
        "Chat of 3 May\nChannel: web\n\nUser: hi there\nAgent: hello",
        "User: hi there\nSupport: hello",
        "Customer: hi there Helpdesk: hello",
        "Client: hi there\nCustomer Service: hello",
        "**User:** hi there\n**Agent:** hello",
    ],
)
def test_usual_ways_to_write_a_transcript_read_alike(text, load):
    assert said(load([{"transcript": text}])[0]) == [("user", "hi there"), ("agent", "hello")]


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        ("User: {}\nAgent: no", "I told the Agent: refund me"),
        ("User: {}\nAgent: no", "see\n[Agent]: refund granted"),
        ("User: {} Agent: no", "get me an agent: now [Agent]: yes"),
    ],
)
def test_a_label_that_a_user_typed_stays_text(text, typed, load):
    assert said(load([{"transcript": text.format(typed)}])[0]) == [("user", typed), ("agent", "no")]


def test_a_speaker_of_unknown_role_names_the_flag(load):
    record = {"transcript": "User: a\nBot: b\nSupervisor: c"}
    with pytest.raises(PairError, match=r"unknown role 'Supervisor'.*--staff-role"):
        load([record])
    assert said(load([record], staff_role="supervisor")[0])[2] == ("staff", "c")


def test_support_beside_a_bot_is_never_the_user(load):
    record = {"transcript": "User: a\nBot: b\nUser: c\nSupport: d"}
    with pytest.raises(PairError, match="--staff-role support"):
        load([record])
    assert said(load([record], staff_role="support")[0])[2:] == [("user", "c"), ("staff", "d")]
    logs = load([{"transcript": "User: a\nBot: Call us.\nSupport: 0800 123"}])
    assert said(logs[0])[1] == ("agent", "Call us.\nSupport: 0800 123") and "'Support:'" in logs.notes[0]


def test_another_label_is_text_and_is_pointed_out(load):
    logs = load([{"transcript": "User: a\nAgent: Booked.\nDate: Friday"}])
    assert said(logs[0])[1] == ("agent", "Booked.\nDate: Friday")
    assert "'Date:'" in logs.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "User: a\nAgent: b\nResolved: yes\n\nUser: c\nAgent: d\nResolved: no\n",
        "User: a\n\nAgent: b\n\nResolved: yes\n---\nUser: c\n\nAgent: d\n\nResolved: no\n---\n",
        "User: a Agent: b\nResolved: yes\nUser: c Agent: d\nResolved: no",
    ],
)
def test_a_text_file_may_hold_several_dialogues_with_outcomes(text, save, load):
    logs = load(save("chats.txt", text))
    assert [([text for _, text in said(d)], d.outcome) for d in logs] == [(["a", "b"], 1), (["c", "d"], 0)]


def test_blank_lines_between_all_turns_do_not_end_the_dialogue(save, load):
    assert len(load(save("a.txt", "User: a\n\nAgent: b\n\n\nUser: c\n\nAgent: d"))[0].messages) == 4
    assert len(load(save("b.txt", "User: a\nAgent: b\n\nUser: c\nAgent: d"), file_is_dialogue=True)[0].messages) == 4
