import gzip
import json

import numpy as np

from data import convert_intercode, convert_taskmaster4
from pair_agent import load_logs
from pair_agent.logs.options import LogOptions


def test_intercode_groups_by_question_and_hides_step_rewards_unless_asked(tmp_path):
    steps = {"actions": ["SHOW TABLES", "SELECT 1", "blocked"], "observations": ["[]", "[1]"], "rewards": [0, 0.5, 0]}
    episodes = json.dumps({"7": {"task_id": 7, "query": "Q?", "turn_history": steps, "summary": {"max_reward": 0.5}}})
    for name in ("gpt-4_10_turns", "gpt-3.5_10_turns", "gpt-3.5_10_turns_handicap", "vicuna_10_turns"):
        (tmp_path / f"ic_sql_multiturn_{name}.json").write_text(episodes)
    logs = load_logs(convert_intercode.records(tmp_path))
    assert [(d.id, d.group, d.outcome) for d in logs] == [(f"{m}-7", "question-7", 0.5) for m in ("gpt-3.5", "gpt-4")]
    assert [m.role for m in logs[0].messages] == ["user", "agent", "tool", "agent", "tool", "agent"]
    assert {m.reward for m in logs[0].messages} == {None}
    stepwise = load_logs(convert_intercode.records(tmp_path), LogOptions(turn_reward_field="step_reward"))[0]
    assert [stepwise.messages[index].reward for index in stepwise.actions] == [0, 0.5, 0]


def test_taskmaster_rates_the_last_reply_only_and_keeps_an_opening_in_one_split(tmp_path):
    start = [{"role": "agent", "text": "Welcome"}, {"role": "user", "text": "A latte"}]
    call, result = {"role": "agent", "api": {"menu": {"q": "latte"}}}, {"role": "api", "response": {"menu": [1]}}
    cases = [(start, call, 1), (start, {"role": "agent", "api": {"": {}}}, 0), ([*start, call, result], start[0], 1)]
    rows = [
        {"conversation_id": str(n), "context": json.dumps(context), "generation": json.dumps(reply), "reward": reward}
        for n, (context, reply, reward) in enumerate(cases)
    ]
    (tmp_path / "reward_00.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode()))
    logs = load_logs(convert_taskmaster4.records(tmp_path))
    rated = [[(d.messages[index].text, d.messages[index].advantage) for index in d.actions] for d in logs]
    assert rated == [[('menu({"q": "latte"})', 1)], [("unnamed({})", 0)], [("Welcome", 1)]]
    assert len(np.unique(logs.clusters)) == 1
