import pytest

from pair_agent.errors import PairError
from tests.logs.writers import chat

ASK = "Is my bike ready? The ticket is B-41."


def call(*texts, system="You run the desk.", **fields):
    """The record of a call whose reply is the last of the texts."""
    history = [{"role": "system", "content": system}, *chat(*texts[:-1])["messages"]]
    return {"request": {"messages": history}, "response": {"role": "assistant", "content": texts[-1]}, **fields}


def calls(*texts, **fields):
    return [call(*texts[:end], **fields) for end in range(2, len(texts) + 1, 2)]


def timed(records):
    return [record | {"timestamp": second} for second, record in enumerate(records)]


def actions(logs):
    return [([d.messages[turn].text for turn in d.actions], d.outcome) for d in logs]


IDS = pytest.mark.parametrize("fields", [{"session_id": "s"}, {}], ids=["session", "no id"])


@IDS
@pytest.mark.parametrize("turn", [0, 1])
def test_a_regenerated_reply_is_an_alternative_that_did_not_earn_the_outcome(fields, turn, load):
    texts = [ASK, "b", "c", "d", "e", "f"]
    records = calls(*texts, reward=1, **fields)
    records.insert(turn, call(*texts[: 2 * turn + 1], "dropped", reward=1, **fields))
    logs = load(records)
    assert sorted(actions(logs), key=str) == [(["b", "d", "f"], 1), (["dropped"], None)]
    assert len(set(logs.clusters)) == 1


@IDS
def test_a_retry_and_a_failed_call_add_nothing(fields, load):
    records = calls(ASK, "b", "c", "d", **fields)
    failed = records[1] | {"response": {"error": {"message": "overloaded"}}}
    assert actions(load([records[0], records[0], failed, records[1], records[1]])) == [(["b", "d"], None)]


@IDS
def test_an_empty_reply_counts_only_where_the_conversation_went_on_from_it(fields, load):
    assert actions(load(calls(ASK, "", "c", "d", "e", "<think>So", **fields))) == [(["", "d"], None)]


def test_the_outcome_goes_to_the_branch_that_the_user_stayed_on(load):
    records = [*calls(ASK, "b", "c", "d", "e", "f"), call(ASK, "b", "edited", "g")]
    logs = load([record | {"session_id": "s", "reward": 1} for record in timed(records)][::-1])
    assert dict(zip(logs.ids, actions(logs), strict=True)) == {"s": (["b", "g"], 1), "s#2": (["d", "f"], None)}


def test_several_choices_of_one_response_are_alternatives(load):
    choices = [{"message": {"role": "assistant", "content": text}} for text in "bc"]
    logs = load([{"request": chat("Hi"), "response": {"choices": choices}, "reward": 1}])
    assert (actions(logs), len(set(logs.clusters))) == ([(["b"], 1), (["c"], None)], 1)


@pytest.mark.parametrize("shown", [[ASK], [f"Title this: {ASK}"], [ASK, "b", "c", "d", "Write a title."]])
def test_a_side_call_stays_apart(shown, load):
    records = [*calls(ASK, "b", "c", "d"), call(*shown, "Bike status", system="Name chats in three words.")]
    logs = load([record | {"session_id": "s", "reward": 1} for record in timed(records)])
    assert actions(logs) == [(["b", "d"], 1), (["Bike status"], None)]
    assert (logs.ids, len(set(logs.clusters))) == (["s", "s#2"], 1)


@IDS
def test_a_system_prompt_may_change_and_the_first_is_kept(fields, load):
    records = [
        call(ASK, "b", system="You run the desk. 9:00"),
        call(ASK, "b", "c", "d", system="You run the desk. 9:01"),
    ]
    (dialogue,) = load([record | fields for record in records])
    assert [message.text for message in dialogue.messages] == ["You run the desk. 9:00", ASK, "b", "c", "d"]


@IDS
def test_a_sliding_window_is_one_dialogue(fields, load):
    texts = [f"{ASK} {number}" for number in range(10)]
    (dialogue,) = load([call(*texts[max(0, end - 4) : end], **fields) for end in (6, 2, 10, 4, 8)])
    assert [message.text for message in dialogue.messages[1:]] == texts


@IDS
def test_a_missing_call_and_a_rewritten_reply_lose_no_action(fields, load):
    records = calls(ASK, "b", "c", "d", "e", "f", **fields)
    assert actions(load([records[0], records[2]])) == [(["b", "d", "f"], None)]
    assert actions(load([call(ASK, "**b**", **fields), *records[1:]])) == [(["b", "d", "f"], None)]


def test_requests_that_hold_only_what_is_new_follow_their_ids(load):
    def linked(number, asked, answer):
        request = {"input": asked, "previous_response_id": f"r{number - 1}" if number else None}
        return {"request": request, "response": {"id": f"r{number}", "output": chat("", answer)["messages"][1:]}}

    assert actions(load([linked(2, "yes", "f"), linked(0, "a", "b"), linked(1, "yes", "d")])) == [
        (["b", "d", "f"], None)
    ]
    stateless = timed(
        [call("a", "b", session_id="s"), call("yes", "d", session_id="s"), call("yes", "f", session_id="s")]
    )
    assert actions(load(stateless[::-1])) == [(["b", "d", "f"], None)]


def test_a_shared_greeting_ties_nothing_and_loses_no_conversation(load):
    records = [record for n in range(30) for record in calls("Hi", "Hello", f"q{n}", f"a{n}", reward=n % 2)]
    logs = load([*records, call("Hi", "Hello", reward=0)])
    assert sorted(actions(logs), key=str) == sorted(
        [(["Hello"], 0), *((["Hello", f"a{n}"], n % 2) for n in range(30))], key=str
    )
    assert len(set(logs.clusters)) == 31


def test_a_rating_of_each_call_is_refused_as_an_outcome_and_read_as_turn_rewards(load):
    records = [record | {"session_id": "s", "rating": n} for n, record in enumerate(calls("a", "b", "c", "d"))]
    with pytest.raises(PairError, match="--turn-reward-field"):
        load(records)
    (dialogue,) = load(records, turn_reward_field="rating")
    assert [dialogue.messages[turn].reward for turn in dialogue.actions] == [0, 1]


@pytest.mark.parametrize("fields", [lambda n: {"id": f"request {n}"}, lambda n: {"chat_id": "c"}, lambda n: {}])
def test_a_dialogue_written_again_after_each_turn_counts_once(fields, load):
    texts = [ASK, *map(str, range(19))]
    logs = load([chat(*texts[:end], reward=1 if end == 20 else None, **fields(end)) for end in range(2, 21, 2)])
    assert actions(logs) == [(texts[1::2], 1)]
    assert logs.clusters[0] == load([chat(*texts)]).clusters[0]


def test_a_dialogue_that_extends_another_shares_its_split(load):
    records = [
        chat(*[f"{ASK} {n}", "b", "c", "d"][:end], id=f"{n}-{end}", reward=end) for n in range(50) for end in (2, 4)
    ]
    logs = load(records)
    assert (len(logs), len(set(logs.clusters))) == (100, 50)
    assert (logs.splits[::2] == logs.splits[1::2]).all()


def test_whole_dialogues_that_share_a_greeting_stay_apart(load):
    logs = load([chat("Hi", "Hello"), chat("Hi", "Hello", "a", "b"), chat("Hi", "Hello", "c", "d")])
    assert len(set(logs.clusters)) == 3


@pytest.mark.parametrize(
    "wrap", [lambda history: {"request": {"messages": history}}, lambda history: {"messages": history}]
)
def test_the_agent_may_speak_first(wrap, load):
    history = chat("", "Welcome", ASK)["messages"][1:]
    assert actions(load([wrap([]) | {"response": "Welcome"}, wrap(history) | {"response": "b"}])) == [
        (["Welcome", "b"], None)
    ]


def test_a_dialogue_is_not_merged_into_one_that_has_another_conversation_id(load):
    logs = load([chat(ASK, "b", id=7), chat(ASK, "b", "c", "d", conversation_id="other")])
    assert (len(logs), len(set(logs.clusters))) == (2, 1)
